//! When a shared loan can be mapped, and when its buffer comes back.

use std::time::Duration;

use moorage::backend::host::Host;
use moorage::pool::Growth;
use moorage::{Access, Error, Ticket};

use crate::support::*;

#[test]
fn a_loan_that_nobody_mapped_comes_back_with_its_ticket() {
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    assert_eq!(loan.poll(), Ok(false));
    complete(ticket);
    assert_eq!(loan.poll(), Ok(true));
}

#[test]
fn a_loan_waits_for_its_ticket_and_for_every_mapping() {
    let peer = Peer::start(|link| {
        let descriptor = link.receive();
        let imports = [open(&descriptor).unwrap(), open(&descriptor).unwrap()];
        for import in imports {
            link.meet("mapped");
            link.meet("counted");
            assert!(!import.is_owner_gone());
        }
        link.meet("unmapped");
    });
    let pool = host_pool();
    let (loan, ticket) = lend(&pool, 100, ALL);
    peer.link.send(loan.descriptor());
    let mut ticket = Some(ticket);
    for mappings in [2, 1] {
        peer.link.meet("mapped");
        ticket.take().into_iter().for_each(complete);
        assert_eq!((loan.mappings(), loan.poll()), (mappings, Ok(false)));
        peer.link.meet("counted");
    }
    peer.link.meet("unmapped");
    assert_eq!((loan.mappings(), loan.poll()), (0, Ok(true)));
    peer.finish();
}

#[test]
fn a_loan_can_be_mapped_again_until_its_ticket_is_completed() {
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    for _ in 0..3 {
        drop(open(loan.descriptor()).unwrap());
        assert_eq!((loan.mappings(), loan.poll()), (0, Ok(false)));
    }
    let _last = open(loan.descriptor()).unwrap();
    complete(ticket);
    assert_fails(open(loan.descriptor()), "its loan has ended");
}

#[test]
fn the_bytes_of_a_dropped_loan_are_not_reused_under_a_mapping() {
    let pool = host_pool();
    let (loan, ticket) = lend(&pool, 4 * MIB, ALL);
    let (address, import) = (loan.span().address, open(loan.descriptor()).unwrap());
    complete(ticket);
    drop(loan);
    pool.trim().unwrap();
    let mut other = pool.alloc(4 * MIB).unwrap();
    other.as_mut_slice().unwrap().fill(0);
    assert!(contents(&import) == pattern(4 * MIB));
    drop(import);
    assert_eq!(pool.alloc(4 * MIB).unwrap().address(), address);
}

#[test]
fn an_abandoned_ticket_fails_the_loan_and_leaves_its_mapping() {
    let pool = host_pool();
    let (loan, ticket) = lend(&pool, 100, ALL);
    let import = open(loan.descriptor()).unwrap();
    drop(ticket);
    assert_eq!((loan.mappings(), loan.poll()), (1, Err(Error::Abandoned)));
    assert_fails(open(loan.descriptor()), "its loan has ended");
    assert_eq!(contents(&import), pattern(100));
    drop(import);
    assert_eq!((loan.mappings(), loan.poll()), (0, Err(Error::Abandoned)));
}

#[test]
fn a_mapping_keeps_its_bytes_when_the_owner_abandons_everything() {
    for growth in [Growth::Pages, Growth::Segments] {
        let pool = shareable(host(), growth);
        let (loan, ticket) = lend(&pool, 3 * MIB, ALL);
        let import = open(loan.descriptor()).unwrap();
        drop((ticket, loan, pool));
        moorage::collect();
        eventually(|| import.is_owner_gone());
        assert!(contents(&import) == pattern(3 * MIB));
    }
}

#[test]
fn an_import_keeps_to_its_rights_and_its_range() {
    let (loan, ticket) = lend(&host_pool(), 100, Access::REMOTE_WRITE);
    let mut import = open(loan.descriptor()).unwrap();
    assert_fails(import.read(0, &mut [0]), "needs remote read");
    assert_eq!(import.write(99, b"ab"), Err(Error::OutOfBounds { offset: 99, len: 2, bound: 100 }));
    assert_fails(import.write(usize::MAX, b"ab"), "out of bounds");
    import.upload(98, b"ab", &Host::stream()).unwrap();
    drop(import);
    complete(ticket);
    assert_eq!(&loan.wait().unwrap().as_slice().unwrap()[98..], b"ab");
}

#[test]
fn a_drop_waits_for_the_work_that_it_was_told_of() {
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    let mut import = open(loan.descriptor()).unwrap();
    complete(ticket);
    let (work, fence) = Ticket::new();
    import.hold_until(fence);
    let dropping = std::thread::spawn(|| drop(import));
    let loan = loan.wait_timeout(Duration::from_millis(50)).unwrap_err().value;
    complete(work);
    dropping.join().unwrap();
    assert_eq!(loan.poll(), Ok(true));
}

#[test]
fn completing_races_with_opening_and_no_import_sees_a_later_owner() {
    let (pool, source) = (host_pool(), host());
    for round in 0..200 {
        let (loan, ticket) = lend(&pool, 100, ALL);
        let descriptor = loan.descriptor().clone();
        std::thread::scope(|scope| {
            scope.spawn(|| match open_on(&descriptor, &source) {
                Ok(import) => assert_eq!(contents(&import), pattern(100)),
                refused => assert_fails(refused, "its loan has ended"),
            });
            std::thread::sleep(Duration::from_micros(round));
            complete(ticket);
            loan.wait().unwrap().as_mut_slice().unwrap().fill(0);
        });
    }
}

#[test]
fn a_frozen_buffer_is_mapped_for_reading_and_written_only_once_the_mappings_are_gone() {
    let mut buffer = host_pool().alloc(100).unwrap();
    buffer.as_mut_slice().unwrap().fill(7);
    let frozen = buffer.freeze();
    let [(descriptor, first), (_, second)] = [(); 2].map(|()| frozen.lend().unwrap());
    let import = open(&descriptor).unwrap();
    [first, second].into_iter().for_each(complete);
    let mut buffer = frozen.thaw().unwrap();
    assert!(buffer.try_as_slice().is_ok() && buffer.try_as_mut_slice().is_err());
    drop(import);
    assert_eq!(buffer.as_mut_slice().unwrap(), [7; 100]);
}

#[test]
fn an_imports_drop_is_not_interrupted() {
    let pool = host_pool();
    let (loan, ticket) = lend(&pool, 100, ALL);
    let (mut import, (work, fence)) = (open(loan.descriptor()).unwrap(), moorage::Ticket::new());
    complete(ticket);
    import.hold_until(fence);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(300));
            assert_eq!(loan.mappings(), 1);
            complete(work);
        });
        moorage::interruptible(|| true, || drop(import));
    });
    eventually(|| loan.poll() == Ok(true));
}
