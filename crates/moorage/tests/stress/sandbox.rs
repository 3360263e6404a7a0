//! A process that loses `membarrier`, as by sandboxing itself.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};

use moorage::pool::Growth;
use moorage::{ByteSize, Pool};

use crate::process::alone;
use crate::support::*;

const LIMIT: usize = 2 * MIB;

/// Makes `membarrier` fail on this thread, and on those that it starts.
fn deny_membarrier() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_membarrier as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, which copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

/// A thread that uses a pool when it is told to, and otherwise sleeps with a block in its cache.
struct Worker(Sender<(usize, Sender<()>)>, JoinHandle<()>);

impl Worker {
    /// It has used its cache often enough to count on `membarrier`.
    fn warm(pool: &Pool) -> Self {
        let (pool, (orders, inbox)) = (pool.clone(), channel::<(usize, Sender<()>)>());
        let work = move || {
            for (times, done) in inbox {
                (0..times).for_each(|_| drop(pool.alloc(MIB).unwrap()));
                done.send(()).unwrap();
            }
        };
        let worker = Self(orders, thread::spawn(work));
        worker.allocate(1000);
        worker
    }

    fn allocate(&self, times: usize) {
        let (done, outcome) = channel();
        self.0.send((times, done)).unwrap();
        outcome.recv().unwrap();
    }

    fn end(self) {
        drop(self.0);
        self.1.join().unwrap();
    }
}

fn small_pool() -> Pool {
    on_host(Growth::Pages).limit(ByteSize(LIMIT)).build().unwrap()
}

#[test]
#[ignore = "needs seccomp filters and membarrier"]
fn a_cache_that_is_out_of_reach_is_named_and_comes_back_when_its_thread_next_uses_it() {
    alone(|| {
        let pool = small_pool();
        let worker = Worker::warm(&pool);
        deny_membarrier();
        let error = out_of_memory(pool.alloc(LIMIT));
        assert_eq!((error.unreachable_caches, error.live), (1, MIB));
        assert!(error.to_string().contains("membarrier"));
        for times in [1, 1000] {
            worker.allocate(times);
            assert_eq!(pool.stats().cached, MIB);
            pool.alloc(LIMIT).unwrap();
        }
        assert_eq!(out_of_memory(pool.alloc(2 * LIMIT)).unreachable_caches, 0);
        worker.end();
    });
}

#[test]
#[ignore = "needs seccomp filters and membarrier"]
fn the_cache_of_a_thread_that_has_ended_needs_no_membarrier() {
    alone(|| {
        let pool = small_pool();
        Worker::warm(&pool).end();
        deny_membarrier();
        assert_eq!(pool.stats().cached, MIB);
        assert_eq!(pool.alloc(LIMIT).unwrap().len(), LIMIT);
    });
}

#[test]
#[ignore = "needs seccomp filters and membarrier"]
fn a_process_that_never_had_membarrier_reaches_every_cache() {
    alone(|| {
        deny_membarrier();
        let pool = small_pool();
        let worker = Worker::warm(&pool);
        assert_eq!(pool.alloc(LIMIT).unwrap().len(), LIMIT);
        worker.end();
    });
}

#[test]
#[ignore = "needs seccomp filters and membarrier"]
fn a_pool_that_closed_with_a_cache_out_of_reach_is_released_once_that_thread_ends() {
    alone(|| {
        let budget = moorage::pool::Budget::new(ByteSize(LIMIT));
        let pool = on_host(Growth::Pages).budget(&budget).build().unwrap();
        let (warm, is_warm) = channel::<()>();
        let (end, must_end) = channel::<()>();
        let clone = pool.clone();
        let sleeper = thread::spawn(move || {
            (0..1000).for_each(|_| drop(clone.alloc(MIB).unwrap()));
            drop((clone, warm));
            must_end.recv().unwrap_err();
        });
        is_warm.recv().unwrap_err();
        deny_membarrier();
        drop(pool);
        assert_eq!((moorage::collect(), budget.used()), (0, MIB));
        drop(end);
        sleeper.join().unwrap();
        assert_eq!((moorage::collect(), budget.used()), (MIB, 0));
    });
}
