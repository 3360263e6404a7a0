//! Ranks that are processes.

use std::sync::Arc;
use std::time::Instant;
use std::{env, fs, thread};

use moorage::ByteSize;
use moorage::backend::shm::LocalGroup;

use crate::ranks::{die, in_processes, is_copy, launch_copies, this_test};
use crate::support::*;

#[test]
fn one_two_four_and_eight_processes_allocate_grow_and_exchange() {
    in_processes(&[1, 2, 4, 8], |group| {
        run(on_shm(Arc::new(group)).grow_to(ByteSize(GIB)), |heap| {
            let (rank, ranks) = (heap.rank(), heap.ranks());
            let table = heap.calloc::<usize>(ranks).unwrap();
            let large = heap.malloc::<u8>(3 * MIB).unwrap();
            for peer in 0..ranks {
                heap.put(table.view(rank..).unwrap(), &[rank + 1], peer).unwrap();
            }
            heap.put(large, &vec![rank as u8 + 1; 3 * MIB], next(heap)).unwrap();
            let table = heap.realloc(table, MIB).unwrap().view(..ranks).unwrap();
            assert!(heap.to_vec(table, rank).unwrap().into_iter().eq(1..=ranks));
            assert!(heap.to_vec(large, rank).unwrap() == vec![previous(heap) as u8 + 1; 3 * MIB]);
            (0..100).for_each(|_| pass_round(heap));
        });
    });
}

#[test]
fn two_jobs_on_one_machine_do_not_meet() {
    if !is_copy() {
        let job = || thread::Builder::new().name(thread::current().name().unwrap().into());
        let jobs = [(); 2].map(|()| job().spawn(|| launch_copies(2)).unwrap());
        return jobs.into_iter().for_each(|job| assert_eq!(job.join().unwrap(), (Ok(()), 2)));
    }
    run(on_shm(Arc::new(LocalGroup::from_env().unwrap())), |heap| {
        let name = env::var("MOORAGE_JOB").unwrap().into_bytes();
        let (inbox, count) = (heap.malloc(name.len()).unwrap(), heap.calloc(1).unwrap());
        for _ in 0..500 {
            heap.put(inbox, &name, next(heap)).unwrap();
            heap.fetch_add(count, 1, 0).unwrap();
            heap.barrier().unwrap();
            assert_eq!(heap.to_vec(inbox, heap.rank()).unwrap(), name);
        }
        assert_eq!(heap.to_vec(count, 0).unwrap(), [1000]);
    });
}

/// The files that this process maps or has open, and that a folder could still list.
fn files_in_folders() -> Vec<String> {
    let open = fs::read_dir("/proc/self/fd").unwrap().flatten();
    let open =
        open.filter_map(|entry| Some(fs::read_link(entry.path()).ok()?.to_str()?.to_owned()));
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mapped = maps.lines().filter_map(|line| Some(line[line.find('/')?..].to_owned()));
    let temporary = env::temp_dir().to_str().unwrap().to_owned();
    open.chain(mapped)
        .filter(|it| it.starts_with("/dev/shm") || it.starts_with(&temporary))
        .collect()
}

#[test]
fn the_survivors_of_a_killed_rank_get_an_error_and_nothing_stays_behind() {
    if is_copy() {
        let victim = env::var("VICTIM").unwrap().parse().unwrap();
        let before = files_in_folders();
        let mut heap = on_shm(Arc::new(LocalGroup::from_env().unwrap())).build().unwrap();
        let word = heap.calloc::<u64>(1).unwrap();
        assert_eq!(files_in_folders(), before);
        if heap.rank() == victim {
            die();
        }
        let start = Instant::now();
        heap.put(word, &[1], victim).unwrap();
        assert_blames(heap.malloc::<u8>(1), victim, "died");
        assert_blames(heap.put(word, &[1], victim), victim, "died");
        assert_blames(heap.destroy(), victim, "died");
        return assert!(start.elapsed() < LONG);
    }
    // No launcher, since it would end the survivors.
    for victim in 0..3 {
        let name = format!("moorage-killed-{}-{victim}", std::process::id());
        let folder = env::temp_dir().join(&name);
        fs::create_dir(&folder).unwrap();
        let ranks = [0, 1, 2].map(|rank| {
            let mut command = this_test();
            command.env("MOORAGE_JOB", &name).env("MOORAGE_SIZE", "3").env("TMPDIR", &folder);
            command.env("MOORAGE_RANK", rank.to_string()).env("VICTIM", victim.to_string());
            thread::spawn(move || command.output().unwrap())
        });
        for (rank, output) in ranks.map(|rank| rank.join().unwrap()).iter().enumerate() {
            assert_eq!(output.status.code(), (rank != victim).then_some(0), "{output:?}");
        }
        // This fails unless the folder is empty.
        fs::remove_dir(folder).unwrap();
    }
}

#[test]
fn a_forked_child_that_drops_the_heap_leaves_it_whole() {
    in_processes(&[2], |group| {
        let mut heap = on_shm(Arc::new(group)).build().unwrap();
        // SAFETY: the only other thread is the harness's, which holds no lock while it waits. The
        // child ends without the parent's exit handlers.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                drop(heap);
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
        }
        pass_round(&mut heap);
        heap.destroy().unwrap();
    });
}
