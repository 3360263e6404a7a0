//! A forked child of either process disturbs neither.

use std::panic::{AssertUnwindSafe, catch_unwind};

use moorage::backend::host::Host;
use moorage::{Buffer, Error, Pool};
use rustix::process::{Pid, WaitOptions, waitpid};

use crate::support::*;

/// Runs `body` in a forked child, on its copy of `inherited`. Returns the parent's.
fn in_a_child<T>(inherited: T, body: impl FnOnce(T)) -> T {
    // SAFETY: the child takes no lock of the parent's, and the C library keeps `malloc` usable.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        // SAFETY: neither call takes a pointer. The alarm ends a child that hangs.
        unsafe {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| body(inherited))).is_err().into());
        }
    }
    let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
    inherited
}

/// Leaves a child that has all of this process's files, until the test closes its link.
fn fork_a_bystander() {
    // SAFETY: the child makes only system calls, on memory of its own stack.
    unsafe {
        if libc::fork() == 0 {
            let mut link = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
            libc::poll(&raw mut link, 1, -1);
            libc::_exit(0);
        }
    }
}

#[test]
fn a_child_has_no_shared_page_and_its_drops_change_nothing() {
    alone(|| {
        let pool = host_pool();
        let (loan, ticket) = lend(&pool, 5000, ALL);
        let import = open(loan.descriptor()).unwrap();
        assert_eq!(shared_mappings().len(), 2);
        let (_pool, loan, ticket, import) = in_a_child((pool, loan, ticket, import), |all| {
            assert_eq!(shared_mappings(), [""; 0]);
            assert_eq!(all.3.read(0, &mut [0]), Err(Error::Forked));
        });
        assert_eq!((loan.mappings(), import.is_owner_gone()), (1, false));
        assert_eq!(contents(&import), pattern(5000));
        assert_eq!(contents(&open(loan.descriptor()).unwrap()), pattern(5000));
        drop(import);
        complete(ticket);
        assert_eq!(loan.poll(), Ok(true));
    });
}

#[test]
fn an_importers_child_does_not_keep_the_loan() {
    let mut peer = Peer::start(|link| {
        let [dropped, _kept] = [(); 2].map(|()| open(&link.receive()).unwrap());
        fork_a_bystander();
        drop(dropped);
        link.meet("dropped one");
        link.idle();
    });
    let pool = host_pool();
    let [(dropped, first), (kept, second)] = [(); 2].map(|()| lend(&pool, 100, ALL));
    peer.link.send(dropped.descriptor());
    peer.link.send(kept.descriptor());
    peer.link.meet("dropped one");
    [first, second].into_iter().for_each(complete);
    assert_eq!((dropped.poll(), kept.poll()), (Ok(true), Ok(false)));
    peer.kill();
    kept.wait_timeout(LONG).unwrap();
}

#[test]
fn an_owners_child_does_not_hide_its_death() {
    let mut owner = Peer::start(|link| {
        let (loan, _ticket) = lend(&host_pool(), 100, ALL);
        link.send(loan.descriptor());
        link.meet("mapped");
        fork_a_bystander();
        link.meet("forked");
        link.idle();
    });
    let descriptor = owner.link.receive();
    let import = open(&descriptor).unwrap();
    owner.link.meet("mapped");
    owner.link.meet("forked");
    owner.kill();
    eventually(|| import.is_owner_gone());
    assert_fails(open(&descriptor), "its owner ended");
}

#[test]
fn a_childs_own_stream_refuses_a_buffer_whose_pages_it_did_not_inherit() {
    alone(|| {
        let pool = host_pool();
        in_a_child(pool.alloc(64).unwrap(), |mut shared| {
            let (pool, stream) = (Pool::builder(host()).build().unwrap(), Host::stream());
            let mut own = pool.alloc(64).unwrap();
            let outcomes = [
                shared.fill(1, &stream),
                shared.copy_from(&own, &stream),
                own.copy_from(&shared, &stream),
                Buffer::copy_batch([&mut shared], [&own], &stream),
                Buffer::copy_batch([&mut own], [&shared], &stream),
            ];
            assert_eq!(outcomes.to_vec(), vec![Err(Error::Forked); 5]);
        });
    });
}
