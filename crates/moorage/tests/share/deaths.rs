//! Either process is killed or stopped, and the other goes on.

use std::time::Duration;

use moorage::Error;
use moorage::share::Import;

use crate::support::*;

#[test]
fn a_killed_importers_loan_comes_back_with_what_it_wrote() {
    let mut peer = Peer::start(|link| {
        let mut import = open(&link.receive()).unwrap();
        import.write(0, b"last words").unwrap();
        link.meet("mapped");
        link.idle();
    });
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    peer.link.send(loan.descriptor());
    peer.link.meet("mapped");
    complete(ticket);
    assert_eq!(loan.poll(), Ok(false));
    peer.kill();
    let buffer = loan.wait_timeout(LONG).unwrap();
    assert_eq!(&buffer.as_slice().unwrap()[..10], b"last words");
}

#[test]
fn an_importer_may_be_killed_at_any_moment() {
    let start = || {
        Peer::start(|link| {
            let (descriptor, source) = (link.receive(), host());
            link.meet("started");
            while let Ok(mut import) = open_on(&descriptor, &source) {
                import.write(0, &[1; 100]).unwrap();
            }
        })
    };
    for delay in 0..20 {
        let mut peer = start();
        let (loan, ticket) = lend(&host_pool(), 100, ALL);
        peer.link.send(loan.descriptor());
        peer.link.meet("started");
        std::thread::sleep(Duration::from_micros(delay * 97));
        peer.kill();
        complete(ticket);
        let mut buffer = loan.wait_timeout(LONG).unwrap();
        buffer.as_mut_slice().unwrap().fill(2);
        drop(peer);
        assert_eq!(buffer.as_slice().unwrap(), [2; 100]);
    }
}

#[test]
fn a_mapping_outlives_its_killed_owner() {
    let mut owner = Peer::start(|link| {
        let (loan, _ticket) = lend(&host_pool(), 3 * MIB, ALL);
        link.send(loan.descriptor());
        link.idle();
    });
    let descriptor = owner.link.receive();
    let mut import = open(&descriptor).unwrap();
    assert!(!import.is_owner_gone());
    owner.kill();
    eventually(|| import.is_owner_gone());
    drop(owner);
    assert!(contents(&import) == pattern(3 * MIB));
    import.write(0, b"still mapped").unwrap();
    drop(import);
    assert_fails(open(&descriptor), "its pool or process has ended");
}

#[test]
fn a_stopped_owner_holds_up_no_importer_for_long() {
    let owner = Peer::start(|link| {
        let (loan, ticket) = lend(&host_pool(), 100, ALL);
        link.send(loan.descriptor());
        link.meet("continued");
        complete(ticket);
        loan.wait_timeout(LONG).unwrap();
    });
    let descriptor = owner.link.receive();
    let import = open(&descriptor).unwrap();
    owner.while_stopped(|| {
        let after = Duration::from_millis(30);
        // SAFETY: the descriptor is a pool's.
        let outcome = unsafe { Import::open_timeout(&descriptor, &host(), after) };
        assert_eq!(
            outcome.unwrap_err(),
            Error::Timeout { what: "the answer of a loan's owner", after }
        );
        assert!(!import.is_owner_gone());
        assert_eq!(contents(&import), pattern(100));
        drop(import);
    });
    owner.link.meet("continued");
    owner.finish();
}

#[test]
fn a_stopped_importer_keeps_its_mapping() {
    let peer = Peer::start(|link| {
        let import = open(&link.receive()).unwrap();
        link.meet("mapped");
        link.meet("continued");
        assert_eq!(contents(&import), pattern(100));
    });
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    peer.link.send(loan.descriptor());
    peer.link.meet("mapped");
    peer.while_stopped(|| {
        // The owner looks its importers over once a second.
        std::thread::sleep(Duration::from_millis(1200));
        drop(open(loan.descriptor()).unwrap());
        complete(ticket);
        assert_eq!((loan.mappings(), loan.poll()), (1, Ok(false)));
    });
    peer.link.meet("continued");
    peer.finish();
}
