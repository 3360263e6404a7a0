//! Meeting under a name.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use moorage::backend::shm::LocalGroup;
use moorage::symmetric::Group;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::contract::gather_and_compare;
use crate::ranks::LONG;
use crate::support::{SHORT, assert_blames, assert_invalid, in_threads, unique_name};

/// Where rank 0 of this user listens.
pub(crate) fn address(name: &str) -> SocketAddrUnix {
    let name = format!("moorage/{}/{name}", rustix::process::geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

pub(crate) fn socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .unwrap()
}

pub(crate) fn connect(address: &SocketAddrUnix) -> OwnedFd {
    let (socket, start) = (socket(), Instant::now());
    while net::connect(&socket, address).is_err() {
        assert!(start.elapsed() < LONG);
        std::thread::sleep(Duration::from_millis(1));
    }
    socket
}

#[test]
fn ranks_come_in_any_order_and_can_use_the_name_again() {
    let name = unique_name();
    in_threads(0..3, |rank| {
        for round in 0..12 {
            std::thread::sleep(Duration::from_millis((rank + round) as u64 % 3 * 4));
            let group = LocalGroup::join(&name, rank, 3, LONG).unwrap();
            assert_eq!((group.rank(), group.size()), (rank, 3));
            gather_and_compare(&group, 8, round);
        }
    });
}

#[test]
fn two_jobs_do_not_meet() {
    let names = [unique_name(), unique_name()];
    in_threads(0..6, |place| {
        let group = LocalGroup::join(&names[place % 2], place / 2, 3, LONG).unwrap();
        let mut all = [9; 3];
        group.all_gather(&[place as u8 % 2], &mut all, LONG.into()).unwrap();
        assert_eq!(all, [place as u8 % 2; 3]);
    });
}

#[test]
fn a_rank_that_never_comes_is_named() {
    for absent in 0..3 {
        let name = unique_name();
        in_threads((0..3).filter(|&rank| rank != absent), |rank| {
            let start = Instant::now();
            let outcome = LocalGroup::join(&name, rank, 3, Duration::from_secs(1));
            assert_blames(outcome, absent, "did not arrive within 1s");
            assert!(start.elapsed() < LONG / 2);
        });
    }
}

#[test]
fn ranks_must_agree_on_the_size() {
    let name = unique_name();
    in_threads([(0, 2), (1, 3)], |(rank, size)| {
        assert_blames(LocalGroup::join(&name, rank, size, LONG), 1, "expects 3 ranks");
    });
}

#[test]
fn a_rank_cannot_join_twice() {
    let name = unique_name();
    in_threads([0, 1, 1], |rank| {
        assert_blames(LocalGroup::join(&name, rank, 3, LONG), 1, "joined twice");
    });
}

#[test]
fn a_name_has_one_rank_0_and_outlives_idle_callers() {
    let name = unique_name();
    in_threads(0..2, |rank| {
        let _silent = (rank == 1).then(|| {
            drop(connect(&address(&name)));
            assert_invalid(LocalGroup::join(&name, 0, 2, LONG), "another rank 0");
            connect(&address(&name))
        });
        LocalGroup::join(&name, rank, 2, LONG).unwrap();
    });
}

#[test]
fn another_version_is_refused() {
    let name = unique_name();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_invalid(LocalGroup::join(&name, 0, 2, LONG), "different versions"));
        let hello = [*b"MOORhey0", 1_u64.to_le_bytes(), 2_u64.to_le_bytes()].concat();
        net::send(connect(&address(&name)), &hello, SendFlags::empty()).unwrap();
    });
}

#[test]
fn bad_arguments_are_refused() {
    assert_invalid(LocalGroup::join("a", 2, 2, SHORT), "2 is not below");
    assert_invalid(LocalGroup::join("", 0, 1, SHORT), "1 to 80");
    assert_invalid(LocalGroup::join(&"n".repeat(81), 1, 2, SHORT), "81 bytes");
    for size in [0, LocalGroup::MAX_SIZE + 1, usize::MAX] {
        assert_invalid(LocalGroup::join("a", 0, size, SHORT), "number of ranks");
        assert_invalid(LocalGroup::threads(size), "number of ranks");
    }
}
