//! Other users, who cannot import, and namespaces that hide a user or a process.

use std::time::Duration;

use moorage::Pool;

use crate::nobody::as_nobody;
use crate::protocol::{Caller, close_without_a_word};
use crate::support::*;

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

#[test]
#[ignore = "needs root"]
fn a_user_whom_its_namespace_cannot_tell_from_others_is_refused() {
    // SAFETY: nothing is lent.
    let build = || unsafe { Pool::builder(host()).shareable() }.build();
    Peer::start_under(&["unshare", "--user"], |_| assert_fails(build(), "user namespace")).finish();
    // Outside a namespace, that number is one user's alone.
    as_nobody(build).unwrap();
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn an_owner_watches_an_importer_outside_its_pid_namespace() {
    let play = |link: Link| {
        if std::process::id() != 1 {
            return close_without_a_word(link);
        }
        let (loan, ticket) = lend(&host_pool(), 100, ALL);
        link.send(loan.descriptor());
        link.meet("closed");
        complete(ticket);
        let loan = loan.wait_timeout(Duration::from_secs(3)).unwrap_err().value;
        link.meet("still lent");
        loan.wait_timeout(LONG).unwrap();
    };
    let owner = Peer::start_under(&["unshare", "--pid", "--kill-child"], play);
    let mut importer = Peer::start(play);
    importer.link.send(&owner.link.receive());
    importer.link.meet("closed");
    owner.link.meet("closed");
    owner.link.meet("still lent");
    importer.kill();
    owner.finish();
}
