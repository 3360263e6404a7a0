//! RDMA on buffers that a pool has lent to a peer.

use std::time::Duration;

use moorage::backend::host::Host;
use moorage::backend::verbs::Verbs;
use moorage::{Access, Error, Kind, Pool};

use crate::queue_pair::REFUSED;
use crate::{PAGE, peer, target};

fn exposed_pool(verbs: &Verbs) -> Pool {
    let builder = Pool::builder(Host::source(Kind::Host).unwrap());
    // SAFETY: the tests' peers write only to ranges on loan, or with keys that have ended.
    unsafe { builder.expose(verbs.domain(), Access::REMOTE_WRITE) }.build().unwrap()
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn writes_land_in_lent_buffers_that_share_one_registration() {
    let verbs = Verbs::open().unwrap();
    let (pool, mut peer) = (exposed_pool(&verbs), peer(&verbs));
    let contents = |round: u8| vec![round; 3000 * usize::from(round)];
    let buffers = [1, 2, 3].map(|round| {
        let buffer = pool.alloc(contents(round).len()).unwrap();
        let (loan, ticket) = buffer.lend(Access::REMOTE_WRITE).unwrap();
        let (address, key) = target(loan.descriptor());
        peer.write(address, key, &contents(round)).unwrap();
        // SAFETY: the write has completed.
        unsafe { ticket.complete() };
        (round, loan.wait().unwrap())
    });
    for (round, buffer) in &buffers {
        assert_eq!(buffer.as_slice().unwrap(), contents(*round));
    }
    assert_eq!(pool.stats().registrations, 1);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_write_that_outlasts_its_loan_harms_no_other_buffer() {
    let verbs = Verbs::open().unwrap();
    let (pool, mut peer) = (exposed_pool(&verbs), peer(&verbs));
    let (loan, ticket) = pool.alloc(PAGE).unwrap().lend(Access::REMOTE_WRITE).unwrap();
    let ((address, key), lent) = (target(loan.descriptor()), loan.span().address);

    let cause = Error::from(loan.wait_timeout(Duration::from_millis(20)).unwrap_err());
    assert!(matches!(cause, Error::Timeout { .. }), "{cause}");
    assert_eq!((pool.trim(), pool.stats().pending), (Ok(0), PAGE));
    let mut next = pool.alloc(PAGE).unwrap();
    next.as_mut_slice().unwrap().fill(7);

    peer.write(address, key, b"late").unwrap();
    // SAFETY: the ticket keeps the bytes mapped, and the write has completed.
    unsafe {
        assert_eq!(&lent.as_ptr::<[u8; 4]>().read_volatile(), b"late");
        ticket.complete();
    }
    assert_eq!(next.as_slice().unwrap(), [7; PAGE]);
    assert_eq!(pool.stats().pending, 0);
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_write_after_trim_is_refused() {
    let verbs = Verbs::open().unwrap();
    let pool = exposed_pool(&verbs);
    let (loan, ticket) = pool.alloc(PAGE).unwrap().lend(Access::REMOTE_WRITE).unwrap();
    let (address, key) = target(loan.descriptor());
    assert_eq!(peer(&verbs).write(address, key, b"soon"), Ok(()));
    // SAFETY: the write has completed.
    unsafe { ticket.complete() };
    drop(loan);
    pool.trim().unwrap();
    assert_eq!(pool.reserved(), 0);
    assert_eq!(peer(&verbs).write(address, key, b"late"), Err(REFUSED));

    // Nor does the old key open the pool's next segment.
    let mut next = pool.alloc(PAGE).unwrap();
    next.as_mut_slice().unwrap().fill(7);
    assert_eq!(peer(&verbs).write(next.address().0 as u64, key, b"late"), Err(REFUSED));
    assert_eq!(next.as_slice().unwrap(), [7; PAGE]);
}
