//! Other people's code that panics inside a pool's calls: wakers, questions and tracing subscribers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::Acquire;
use moorage::stream::GraphPool;
use moorage::{Access, Batch, Error, Result, Ticket, interruptible};

use crate::order::{blocks, ready};
use crate::support::*;

struct Panics;

impl Wake for Panics {
    fn wake(self: Arc<Self>) {
        panic!("a waker");
    }
}

fn wait_with_a_waker_that_panics<F: Future + Unpin>(mut future: F) -> F {
    let waker = Waker::from(Arc::new(Panics));
    assert!(Pin::new(&mut future).poll(&mut Context::from_waker(&waker)).is_pending());
    future
}

#[test]
fn a_waker_that_panics_harms_neither_a_drop_nor_a_ticket_nor_its_own_turn() -> Result<()> {
    let (pool, task) = (blocks(&Sim::new(), 64).quota(2).build()?, Task::new());
    let (held, (_, ticket)) = (pool.acquire()?, pool.acquire()?.lend(Access::LOCAL)?);
    let mut line = [(); 2].map(|()| wait_with_a_waker_that_panics(pool.acquire_async()));
    drop(held);
    complete(ticket);
    assert_disjoint(&line.each_mut().map(|future| ready(task.poll(future))));
    Ok(())
}

#[test]
fn a_waker_that_panics_harms_no_other_request_that_serves_or_leaves_the_queue() -> Result<()> {
    let (pool, task) = (blocks(&Sim::new(), 64).quota(4).build()?, Task::new());
    let held = [(); 4].map(|()| pool.acquire().unwrap());
    let mut line: Vec<Acquire> =
        (0..4).map(|_| wait_with_a_waker_that_panics(pool.acquire_async())).collect();
    drop(line.remove(0));
    drop(held);
    let last = pool.try_acquire()?.unwrap();
    let served: Vec<_> = line.iter_mut().map(|future| ready(task.poll(future))).collect();
    assert_disjoint(served.iter().chain([&last]));
    Ok(())
}

/// It panics with a payload whose destructor does the same.
struct PanicsAgain;

impl Drop for PanicsAgain {
    fn drop(&mut self) {
        std::panic::panic_any(Self);
    }
}

struct ThrowsThat;

impl Wake for ThrowsThat {
    fn wake(self: Arc<Self>) {
        std::panic::panic_any(PanicsAgain);
    }
}

#[test]
fn a_wakers_payload_that_panics_when_dropped_keeps_no_other_task_asleep() {
    let ((ticket, fence), task) = (Ticket::new(), Task::new());
    let [mut first, mut second] = [(); 2].map(|()| fence.clone().into_future());
    let waker = Waker::from(Arc::new(ThrowsThat));
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
    assert!(task.poll(&mut second).is_pending());
    let completed = catch_unwind(AssertUnwindSafe(|| complete(ticket))).map_err(std::mem::forget);
    assert!(completed.is_ok() && task.was_woken());
}

/// Checks that the question's panic stops `wait` each time, and comes out afterwards.
fn wait_with_a_question_that_panics(mut wait: impl FnMut() -> Result<()>) {
    let mut outcomes = Vec::new();
    let work = || outcomes.extend([wait(), wait()]);
    let panic = catch_unwind(AssertUnwindSafe(|| interruptible(|| panic!("a question"), work)));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"a question"));
    assert_eq!(outcomes, vec![Err(Error::Interrupted); 2]);
    interruptible(|| true, || ());
}

#[test]
fn a_question_that_panics_loses_no_ticket_of_a_buffer() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let mut buffer = pool.alloc(64)?;
    let (_, ticket) = Batch::new().write([&mut buffer]).lend(Access::LOCAL)?;
    let stall = sim.stall(&stream);
    buffer.hold_for_stream(&stream)?;
    wait_with_a_question_that_panics(|| buffer.hold_for_stream(&Host::stream()));
    drop(stall);
    stream.synchronize()?;
    assert!(matches!(buffer.try_as_mut_slice(), Err(Error::Busy(_))));
    complete(ticket);
    buffer.wait()
}

#[test]
fn a_question_that_panics_leaves_no_launch_guard_open() -> Result<()> {
    let (sim, graphs, (ticket, fence)) = (Sim::new(), GraphPool::new(), Ticket::new());
    let (pool, stream) = (on_pinned(&sim).build()?, sim.stream()?);
    let (mut buffer, _scope) = (pool.alloc(64)?, graphs.capture_on(&stream)?);
    sim.begin_capture(&stream)?;
    buffer.fill(1, &stream)?;
    let _graph = sim.end_capture(&stream)?;
    buffer.hold_until(fence);
    wait_with_a_question_that_panics(|| graphs.launch_on(&stream).map(drop));
    complete(ticket);
    buffer.wait()
}

#[cfg(feature = "tracing")]
mod subscriber {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use moorage::ByteSize;
    use moorage::pool::{Budget, Growth};

    use super::*;
    use crate::process::alone;

    /// The events until the subscriber panics, once.
    static FUSE: AtomicUsize = AtomicUsize::new(usize::MAX);

    /// Makes each kind of event, and checks every step that does not panic.
    fn grow_reclaim_fail_and_close(growth: Growth) {
        let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
        let pools = [(); 2].map(|()| on_device(&sim, growth).budget(&budget).build().unwrap());
        let survive = |step: &dyn Fn()| {
            let _ = catch_unwind(AssertUnwindSafe(step)).inspect_err(|cause| {
                assert_eq!(cause.downcast_ref(), Some(&"a subscriber"));
                step();
            });
        };
        for (pool, len) in [(0, 64), (0, 4 * MIB), (1, 6 * MIB), (1, 8 * MIB), (0, 8 * MIB)] {
            survive(&|| drop(pools[pool].alloc(len).unwrap()));
        }
        survive(&|| drop(out_of_memory(pools[0].alloc(10 * MIB))));
        survive(&|| _ = pools[0].trim().unwrap());
        survive(&|| drop(pools[1].alloc(64).unwrap()));
        let stats = pools.each_ref().map(|pool| pool.stats());
        assert_eq!(stats.map(|it| it.live + it.quarantined), [0; 2]);
        assert_eq!([stats[0].reserved + stats[1].reserved, budget.used()], [sim.device_bytes(); 2]);
        let _ = catch_unwind(AssertUnwindSafe(|| drop(pools)));
        survive(&|| assert_all_released(&sim));
    }

    #[test]
    fn a_subscriber_that_panics_at_any_event_leaves_the_books_in_order() {
        alone(|| {
            let writer = || match FUSE.fetch_sub(1, SeqCst) {
                0 => panic!("a subscriber"),
                _ => std::io::sink(),
            };
            let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
            subscriber.with_writer(writer).init();
            for growth in MODES {
                FUSE.store(usize::MAX, SeqCst);
                grow_reclaim_fail_and_close(growth);
                let events = usize::MAX - FUSE.load(SeqCst);
                assert!(events > 10);
                for event in 0..events {
                    FUSE.store(event, SeqCst);
                    grow_reclaim_fail_and_close(growth);
                }
            }
        });
    }
}
