//! Peers that die or stop in the middle of a transfer, on whichever transport.

use std::thread;
use std::time::{Duration, Instant};

use moorage::backend::ucx::{Link, Ucx};
use moorage::pool::{Batch, BlockPool};
use moorage::region::{Direction, ListDescriptor, Rma};
use moorage::{Access, Error, Peer};
use rustix::process::Signal;

use crate::blocks::*;
use crate::harness::*;
use crate::partner::*;

/// Lends all of a pool to `peer`, and keeps neither the buffers nor the ticket.
pub(crate) fn lend_all(pool: &BlockPool, peer: &Peer) -> ListDescriptor {
    let mut blocks = filled(pool, BLOCKS, 1);
    let (loan, ticket) = Batch::new().write(&mut blocks).lend(Access::REMOTE_ALL).unwrap();
    peer.owes(&ticket).unwrap();
    loan.descriptor().clone()
}

pub(crate) fn serve_for(ucx: &Ucx, time: Duration) {
    let start = Instant::now();
    drive(&[ucx], || start.elapsed() > time);
}

/// Takes the loan back from a peer that is disconnected, and sees that nothing lands `meanwhile`.
pub(crate) fn recall_and_watch(pool: &BlockPool, peer: &Peer, meanwhile: impl FnOnce()) {
    assert_eq!(free_blocks(pool), 0);
    // SAFETY: the peer has been disconnected.
    assert_eq!(unsafe { peer.recall() }, 1);
    let blocks = filled(pool, BLOCKS, 2);
    meanwhile();
    assert!(hold(&blocks, 2), "bytes landed after the disconnect");
}

/// Kills a new peer in the middle of a transfer, and gets the blocks back.
pub(crate) fn kill_a_borrower(ucx: &Ucx, pool: &BlockPool, direction: Direction) {
    let (link, peer) = (ucx.link().unwrap(), Peer::new());
    let (mut partner, _rma) = Partner::linked(&link);
    partner.repeat(ucx, direction, &lend_all(pool, &peer));
    serve_for(ucx, Duration::from_micros(fastrand::u64(..3000)));
    partner.kill();
    link.disconnect(LONG).unwrap();
    recall_and_watch(pool, &peer, || serve_for(ucx, SHORT / 10));
}

/// A writer that is stopped with puts on their way to us.
pub(crate) fn stopped_writer(ucx: &Ucx, pool: &BlockPool) -> (Partner, Link, Peer) {
    let (link, peer) = (ucx.link().unwrap(), Peer::new());
    let (partner, _) = Partner::linked(&link);
    partner.repeat(ucx, Direction::Put, &lend_all(pool, &peer));
    thread::sleep(SHORT);
    partner.stop();
    (partner, link, peer)
}

/// Stops a writer, disconnects it, and lets it go on.
pub(crate) fn cut_off_a_living_writer() {
    let ucx = detecting();
    let pool = block_pool(&ucx, Backing::Allocated, BLOCKS);
    let (partner, link, peer) = stopped_writer(&ucx, &pool);
    link.disconnect(Duration::ZERO).unwrap();
    recall_and_watch(&pool, &peer, || {
        partner.signal(Signal::CONT);
        drive(&[&ucx], || partner.has_answered());
        serve_for(&ucx, SHORT);
    });
}

/// Transfers until the partner's death makes one fail. Gives the pool of our blocks.
pub(crate) fn outlive_a_lender(
    ucx: &Ucx,
    mut partner: Partner,
    rma: &dyn Rma,
    backing: Backing,
    direction: Direction,
) -> BlockPool {
    let (pool, list) = (block_pool(ucx, Backing::Registered, BLOCKS), partner.lend(backing));
    let (mut blocks, start) = (filled(&pool, BLOCKS, 0), Instant::now());
    let failure = (0..).find_map(|round| {
        assert!(start.elapsed() < LONG, "the death went unnoticed");
        let batch = Batch::new().write(&mut blocks);
        // SAFETY: the partner keeps those blocks while it lives.
        let transfer = unsafe {
            if direction == Direction::Get { batch.get(&list, rma) } else { batch.put(&list, rma) }
        };
        if round == 2 {
            partner.kill();
        }
        let failure = transfer.and_then(|it| it.wait_timeout(LONG)).err();
        assert!(round >= 2 || failure.is_none(), "{failure:?}");
        // A transfer that needs no help from the peer makes no progress either.
        ucx.progress().unwrap();
        failure
    });
    assert!(matches!(failure, Some(Error::Driver { .. })), "{failure:?}");
    pool
}

pub(crate) fn outlive_linked_lenders(backing: Backing) {
    let ucx = detecting();
    for direction in [Direction::Get, Direction::Put] {
        let link = ucx.link().unwrap();
        let (partner, rma) = Partner::linked(&link);
        let pool = outlive_a_lender(&ucx, partner, &*rma, backing, direction);
        drive(&[&ucx], || free_blocks(&pool) == BLOCKS);
    }
}
