//! Only the owner's user can import.

use std::thread;

use rustix::process::Uid;

use crate::protocol::Caller;
use crate::support::*;

/// On Linux, each thread has its own user.
fn as_nobody<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let change_and_run = || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        body()
    };
    thread::scope(|scope| scope.spawn(change_and_run).join().unwrap())
}

#[test]
#[ignore = "needs root"]
fn each_end_turns_another_user_away() {
    let peer = Peer::start(|link| {
        let (descriptor, source) = (link.receive(), host());
        assert_fails(as_nobody(|| open_on(&descriptor, &source)), "its owner is another user");
        let caller = as_nobody(|| Caller::new(&descriptor));
        caller.ask(&descriptor);
        assert_eq!(caller.receive(), []);
        assert_eq!(contents(&open(&descriptor).unwrap()), pattern(100));
    });
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    peer.link.send(loan.descriptor());
    peer.finish();
    complete(ticket);
    assert_eq!(loan.poll(), Ok(true));
}
