//! Collectives that succeed, among threads and among processes.

use std::cell::Cell;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use moorage::Error;
use moorage::backend::shm::LocalGroup;
use moorage::symmetric::{Group, Patience};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::contract;
use crate::ranks::{LONG, in_processes};
use crate::support::in_threads;

fn exchange_and_read(group: &LocalGroup, round: usize) {
    let mut mine = File::from(memfd_create("test", MemfdFlags::CLOEXEC).unwrap());
    mine.write_all(&[group.rank() as u8, round as u8]).unwrap();
    let mut seen = Vec::new();
    let mut read = |rank, file| {
        assert_eq!(fcntl_getfd(&file), Ok(FdFlags::CLOEXEC));
        let mut bytes = [0; 2];
        File::from(file).read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(bytes, [rank as u8, round as u8]);
        seen.push(rank);
    };
    group.exchange_files(mine.as_fd(), &mut read, LONG.into()).unwrap();
    assert!(seen.into_iter().eq((0..group.size()).filter(|&rank| rank != group.rank())));
}

fn limit_files(most: u64) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(most), maximum: Some(most) }).unwrap();
}

#[test]
fn processes_keep_the_contract() {
    in_processes(&[1, 2, 4, 8], |group| {
        contract::check(&group);
        (0..5).for_each(|round| exchange_and_read(&group, round));
    });
}

#[test]
fn threads_keep_the_contract() {
    for size in [1, 2, 5] {
        in_threads(LocalGroup::threads(size).unwrap(), |group| {
            contract::check(&group);
            (0..5).for_each(|round| exchange_and_read(&group, round));
        });
    }
}

#[test]
fn a_process_holds_256_ranks_within_the_usual_file_limit() {
    in_processes(&[1], |_| {
        limit_files(1024);
        in_threads(LocalGroup::threads(256).unwrap(), |group| {
            [8, 48, 49].into_iter().for_each(|len| contract::gather_and_compare(&group, len, len));
            exchange_and_read(&group, 0);
        });
    });
}

#[test]
fn an_exchange_needs_few_files_at_once() {
    in_processes(&[16], |group| {
        limit_files(64);
        exchange_and_read(&group, 0);
    });
}

#[test]
fn a_barrier_holds_every_rank_and_orders_memory() {
    let arrivals = AtomicUsize::new(0);
    in_threads(LocalGroup::threads(4).unwrap(), |group| {
        for round in 1..=300 {
            arrivals.fetch_add(1, Relaxed);
            group.barrier(LONG.into()).unwrap();
            assert_eq!(arrivals.load(Relaxed), round * 4);
            group.barrier(Duration::MAX.into()).unwrap();
        }
    });
}

#[test]
fn a_waiting_rank_makes_progress_and_refuses_a_second_collective() {
    let was_served = AtomicBool::new(false);
    in_threads(LocalGroup::threads(2).unwrap(), |group| {
        if group.rank() == 1 {
            while !was_served.load(Relaxed) {
                std::thread::yield_now();
            }
            return group.barrier(LONG.into()).unwrap();
        }
        let nested = Cell::new(Ok(()));
        let serve = || {
            nested.set(group.barrier(LONG.into()));
            was_served.store(true, Relaxed);
        };
        let mut patience = Patience::from(LONG);
        patience.progress = Some(&serve);
        group.barrier(patience).unwrap();
        assert!(matches!(nested.into_inner(), Err(Error::Busy(_))));
    });
}

#[test]
fn a_long_wait_leaves_the_core_free() {
    fn busy_time() -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a live value.
        assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
    let ranks = LocalGroup::threads(2).unwrap();
    let before = busy_time();
    ranks[0].barrier(Duration::from_secs(1).into()).unwrap_err();
    assert!(busy_time() - before < Duration::from_millis(200));
}
