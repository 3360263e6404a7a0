//! A forked child may drop whatever it inherited, whatever the parent's threads were doing.

use std::fmt::{self, Debug, Write};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use moorage::backend::sim::Sim;
use moorage::pool::{Budget, Growth, RangeLending};
use moorage::{Access, ByteSize, Peer, Ticket};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::caches::SetOnDrop;
use crate::order::{blocks, ready};
use crate::process::alone;
use crate::support::*;

/// Has a forked child drop its copy of `inherited`, and returns the parent's.
fn drop_in_a_child<T>(inherited: T) -> T {
    // SAFETY: the child only drops, which the library allows, and the C library keeps `malloc` usable.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        // SAFETY: neither call takes a pointer. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| drop(inherited))).is_err().into());
        }
    }
    // If the child hung in that drop, so would the parent's panic.
    let inherited = ManuallyDrop::new(inherited);
    let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
    ManuallyDrop::into_inner(inherited)
}

#[test]
fn a_child_drops_buffers_and_waiters_while_the_parents_threads_hold_the_pools_locks() {
    alone(|| {
        let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(16 * MIB)), Task::new());
        let pool = on_device(&sim, Growth::Pages).budget(&budget).build().unwrap();
        let full = blocks(&sim, 64).quota(1).budget(&budget).build().unwrap();
        let (stream, is_over) = (sim.stream().unwrap(), AtomicBool::new(false));
        thread::scope(|scope| {
            let _end = SetOnDrop(&is_over);
            scope.spawn(|| {
                while !is_over.load(SeqCst) {
                    drop((pool.alloc(64), pool.alloc(2 * MIB), pool.stats(), pool.trim()));
                    let _ = (full.stats(), moorage::collect(), sim.finish(&stream));
                }
            });
            for _ in 0..100 {
                let (held, mut waiter) = (full.acquire().unwrap(), full.acquire_async());
                assert!(task.poll(&mut waiter).is_pending());
                let buffers = (filled(&pool, 64, 1, &stream), pool.alloc(2 * MIB).unwrap());
                let (loan, ticket) = pool.alloc(64).unwrap().lend(Access::LOCAL).unwrap();
                let (_, dropped) = pool.alloc(64).unwrap().lend(Access::LOCAL).unwrap();
                let (held, mut waiter, _, tickets) =
                    drop_in_a_child((held, waiter, (buffers, loan), [ticket, dropped]));
                tickets.into_iter().for_each(complete);
                drop(held);
                ready(task.poll(&mut waiter));
            }
        });
        assert_eq!((pool.stats().live, pool.stats().quarantined), (0, 0));
        assert_clean(&sim);
    });
}

/// As [`drop_in_a_child`], under the lock that `shown` holds while it prints `word`.
fn drop_in_a_child_under_a_lock<T>(shown: &impl Debug, word: &str, inherited: T) {
    struct Forks<'a, T>(&'a str, Option<T>);

    impl<T> Write for Forks<'_, T> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            // The parent's drop would need the lock too.
            std::mem::forget(self.1.take_if(|_| text == self.0).map(drop_in_a_child));
            Ok(())
        }
    }

    let mut forks = Forks(word, Some(inherited));
    write!(forks, "{shown:?}").unwrap();
    assert!(forks.1.is_none(), "it never printed {word}");
}

#[test]
fn a_child_drops_tickets_without_their_locks() {
    alone(|| {
        let (ticket, fence) = Ticket::new();
        drop_in_a_child_under_a_lock(&fence, "Listeners", ticket);

        let (peer, (ticket, fence)) = (Peer::new(), Ticket::new());
        peer.owes(&ticket).unwrap();
        drop(ticket);
        drop_in_a_child_under_a_lock(&fence, "Listeners", peer);

        let lending = RangeLending::new(0);
        drop_in_a_child_under_a_lock(&lending.fence().clone(), "Listeners", lending);
    });
}

#[test]
fn a_child_drops_a_read_guard_without_its_buffers_lock() {
    alone(|| {
        let sim = Sim::new();
        let (pool, stream) = (on_pinned(&sim).build().unwrap(), sim.stream().unwrap());
        let buffer = pool.alloc(64).unwrap();
        let [shown, guard] = [(); 2].map(|()| buffer.read_on(&stream).unwrap());
        drop_in_a_child_under_a_lock(&shown, "readers", guard);
    });
}

#[test]
fn a_child_drops_a_prompt_guard_without_its_streams_alarms() {
    alone(|| {
        let (sim, task) = (Sim::new(), Task::new());
        let (pool, stream) = (on_pinned(&sim).build().unwrap(), sim.foreign_stream().unwrap());
        let (mut buffer, _stall) = (pool.alloc(64).unwrap(), sim.stall(&stream));
        let mut awaited = stream.fence().unwrap().into_future();
        assert!(task.poll(&mut awaited).is_pending());
        drop_in_a_child_under_a_lock(&stream, "rung", buffer.use_on(&stream).unwrap());
    });
}

#[cfg(feature = "allocator-api2")]
#[test]
fn a_child_drops_a_collection_whose_memory_it_did_not_inherit() {
    use moorage::Pool;
    use moorage::backend::shm::Shm;
    use moorage::interop::PoolAllocator;

    alone(|| {
        let allocator = PoolAllocator::new(Pool::builder(Shm::source())).unwrap();
        let mut numbers = allocator_api2::vec::Vec::new_in(allocator.clone());
        numbers.extend(0..1000u32);
        assert!(drop_in_a_child(numbers).into_iter().eq(0..1000));
        assert_eq!(allocator.stats().live, 0);
    });
}
