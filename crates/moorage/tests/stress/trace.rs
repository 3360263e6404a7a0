//! Every form of request writes the trace, so a program that is killed loses none of its allocations.

use std::{env, fs};

use moorage::backend::sim::Sim;

use crate::order::{blocks, ready};
use crate::process::alone_with;
use crate::support::*;

#[test]
fn each_way_to_acquire_a_block_flushes_the_trace() {
    let path = env::temp_dir().join(format!("moorage-stress-{}.csv", std::process::id()));
    let record = || {
        let path = env::var("MOORAGE_TRACE").unwrap();
        let (pool, task) = (blocks(&Sim::new(), 64).quota(1).build().unwrap(), Task::new());
        let forms: [&dyn Fn() -> _; 4] = [
            &|| pool.acquire().unwrap(),
            &|| pool.try_acquire().unwrap().unwrap(),
            &|| pool.acquire_timeout(PATIENTLY).unwrap(),
            &|| ready(task.poll(&mut pool.acquire_async())),
        ];
        let assert_ends_with = |id: usize| {
            let rows = fs::read_to_string(&path).unwrap();
            assert!(rows.ends_with(&format!("alloc,{id},64,0\n")), "{rows}");
            assert_eq!(rows.lines().count(), 2 * id + 2);
        };
        for (id, form) in forms.into_iter().enumerate() {
            drop(form());
            assert_ends_with(id);
        }
        let (held, mut queued) = (pool.acquire().unwrap(), pool.acquire_async());
        assert!(task.poll(&mut queued).is_pending());
        drop(held);
        drop(ready(task.poll(&mut queued)));
        assert_ends_with(5);
        fs::remove_file(path).unwrap();
    };
    alone_with(|command| _ = command.env("MOORAGE_TRACE", &path), record);
}
