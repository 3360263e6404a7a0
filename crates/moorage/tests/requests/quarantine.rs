//! Waits that only quarantined memory could serve.

use std::task::Poll;
use std::thread;
use std::time::Duration;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Budget, Growth};
use moorage::{Access, Batch, Buffer, ByteSize, Error, Kind, Peer, Quarantine, Result};

use crate::support::*;

fn with_quota(sim: &Sim, quota: usize) -> Result<BlockPool> {
    BlockPool::builder(sim.source(Kind::Pinned)?, 64).quota(quota).ticket_patience(BRIEFLY).build()
}

fn abandon(buffer: Buffer) {
    drop(buffer.lend(Access::LOCAL).unwrap());
}

fn strand(buffer: Buffer, peer: &Peer) -> u64 {
    peer.owes(&buffer.lend(Access::LOCAL).unwrap().1).unwrap()
}

#[track_caller]
fn assert_blames<T: std::fmt::Debug>(outcome: Result<T>, quarantine: Quarantine) {
    let error = out_of_memory(outcome);
    let words = if quarantine == Quarantine::ForGood { "for good" } else { "`Peer::recall`" };
    assert_eq!(error.quarantine, Some(quarantine));
    assert!(
        error.to_string().contains(words) && !error.to_string().contains("patience"),
        "{error}"
    );
}

#[test]
fn every_wait_fails_at_once_when_too_much_is_in_quarantine_for_good() -> Result<()> {
    let (pool, task) = (with_quota(&Sim::new(), 3)?, Task::new());
    abandon(pool.acquire()?);
    let held = pool.acquire()?;
    assert_blames(pool.acquire_batch(3), Quarantine::ForGood);
    assert_blames(pool.acquire_batch_timeout(3, Duration::MAX), Quarantine::ForGood);
    assert_blames(task.run(pool.acquire_batch_async(3)), Quarantine::ForGood);
    [held, pool.acquire()?].into_iter().for_each(abandon);
    assert_blames(pool.acquire(), Quarantine::ForGood);
    assert_blames(pool.acquire_timeout(Duration::MAX), Quarantine::ForGood);
    assert_blames(task.run(pool.acquire_async()), Quarantine::ForGood);
    assert!(pool.try_acquire()?.is_none());
    Ok(())
}

#[test]
fn a_wait_that_a_holder_could_serve_is_a_plain_timeout() -> Result<()> {
    let (pool, peer) = (with_quota(&Sim::new(), 3)?, Peer::new());
    abandon(pool.acquire()?);
    strand(pool.acquire()?, &peer);
    let _held = pool.acquire()?;
    assert!(matches!(pool.acquire_timeout(BRIEFLY), Err(Error::Timeout { .. })));
    // This one waits for no holder, so the peer's block was its only hope.
    assert_blames(pool.acquire(), Quarantine::LeftToPeer);
    Ok(())
}

#[test]
fn a_wait_ends_as_soon_as_its_last_hope_is_abandoned() -> Result<()> {
    for loan_ends_first in [false, true] {
        let (pool, task) = (with_quota(&Sim::new(), 1)?, Task::new());
        let ((loan, ticket), mut waiting) =
            (pool.acquire()?.lend(Access::LOCAL)?, pool.acquire_async());
        let (mut loan, mut ticket) = (Some(loan), Some(ticket));
        drop((loan.take_if(|_| loan_ends_first), ticket.take_if(|_| !loan_ends_first)));
        assert!(task.poll(&mut waiting).is_pending() && !task.was_woken());
        thread::scope(|scope| {
            let blocked = scope.spawn(|| pool.acquire_timeout(Duration::MAX));
            thread::sleep(BRIEFLY);
            drop((loan, ticket));
            assert!(task.was_woken());
            assert_blames(task.run(waiting), Quarantine::ForGood);
            assert_blames(blocked.join().unwrap(), Quarantine::ForGood);
        });
    }
    Ok(())
}

#[test]
fn a_failed_stream_ends_the_wait() -> Result<()> {
    let (sim, task) = (Sim::new(), Task::new());
    let (pool, stream) = (with_quota(&sim, 2)?, sim.stream()?);
    pool.acquire()?.fill(1, &stream)?;
    let mut waiting = pool.acquire_batch_async(2);
    assert!(task.poll(&mut waiting).is_pending());
    let _fault = sim.fail_nth_of(Call::Record, 0);
    assert!(stream.fence().is_err());
    eventually(|| task.was_woken());
    assert_blames(task.run(waiting), Quarantine::ForGood);
    Ok(())
}

#[test]
fn a_request_that_can_never_fit_does_not_wait_for_its_turn() -> Result<()> {
    let (pool, task) = (with_quota(&Sim::new(), 2)?, Task::new());
    abandon(pool.acquire()?);
    let (held, mut head) = (pool.acquire()?, pool.acquire_async());
    assert!(task.poll(&mut head).is_pending());
    assert_blames(pool.acquire_batch_timeout(2, Duration::MAX), Quarantine::ForGood);
    assert_blames(Task::new().run(pool.acquire_batch_async(2)), Quarantine::ForGood);
    drop(held);
    task.run(head).map(drop)
}

#[test]
fn a_wait_for_what_a_peer_owes_goes_on_and_then_names_the_remedy() -> Result<()> {
    let (pool, peer, task) = (with_quota(&Sim::new(), 2)?, Peer::new(), Task::new());
    let number = strand(pool.acquire()?, &peer);
    assert_blames(pool.acquire_batch(2), Quarantine::LeftToPeer);
    assert_blames(pool.acquire_batch_timeout(2, BRIEFLY), Quarantine::LeftToPeer);
    strand(pool.acquire()?, &peer);
    assert_blames(pool.acquire_timeout(BRIEFLY), Quarantine::LeftToPeer);
    let mut waiting = pool.acquire_batch_async(2);
    assert!(task.poll(&mut waiting).is_pending());
    // SAFETY: nobody was told of the loans.
    assert!(unsafe { peer.complete(number) } && task.poll(&mut waiting).is_pending());
    task.was_woken();
    // SAFETY: as above.
    unsafe { peer.recall() };
    assert!(task.was_woken() && matches!(task.poll(&mut waiting), Poll::Ready(Ok(_))));
    Ok(())
}

#[test]
fn a_ticket_that_its_holder_still_has_is_no_quarantine() -> Result<()> {
    let (pool, peer) = (with_quota(&Sim::new(), 1)?, Peer::new());
    let (_, ticket) = pool.acquire()?.lend(Access::LOCAL)?;
    peer.owes(&ticket)?;
    assert!(matches!(pool.acquire_timeout(BRIEFLY), Err(Error::Timeout { .. })));
    drop((ticket, peer));
    assert_blames(pool.acquire_timeout(Duration::MAX), Quarantine::ForGood);
    Ok(())
}

#[test]
fn a_pool_of_any_size_blames_the_quarantine_too() -> Result<()> {
    // By segments, the one small buffer holds all the pool's memory.
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| [(it, 256), (it, 4 * MIB)]) {
        let builder = on_device(&Sim::new(), growth).limit(ByteSize(4 * MIB));
        let (pool, peer) = (builder.ticket_patience(BRIEFLY).build()?, Peer::new());
        strand(pool.alloc(len)?, &peer);
        assert_blames(pool.alloc(4 * MIB), Quarantine::LeftToPeer);
        drop(peer);
        assert_blames(pool.alloc(4 * MIB), Quarantine::ForGood);
        assert_eq!(out_of_memory(pool.alloc(5 * MIB)).quarantine, None);
    }
    Ok(())
}

#[test]
fn a_rivals_quarantine_counts_against_the_budget() -> Result<()> {
    let (sim, budget, peer) = (Sim::new(), Budget::new(ByteSize(8 * MIB)), Peer::new());
    let builder = || BlockPool::builder(sim.source(Kind::Pinned).unwrap(), 2 * MIB).budget(&budget);
    let (pool, rival) = (builder().build()?, builder().build()?);
    let _held = pool.acquire()?;
    strand(rival.acquire()?, &peer);
    assert_blames(pool.acquire_batch_timeout(4, BRIEFLY), Quarantine::LeftToPeer);
    let (task, mut waiting) = (Task::new(), pool.acquire_batch_async(4));
    assert!(task.poll(&mut waiting).is_pending());
    drop(peer);
    assert!(task.was_woken());
    assert_blames(task.run(waiting), Quarantine::ForGood);
    Ok(())
}

#[test]
fn so_does_what_a_closed_rival_has_left_in_quarantine() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
    let builder = || BlockPool::builder(sim.source(Kind::Pinned).unwrap(), 2 * MIB).budget(&budget);
    abandon(builder().build()?.acquire()?);
    let pool = builder().build()?;
    assert_blames(pool.acquire_batch_timeout(4, PATIENTLY), Quarantine::ForGood);
    pool.acquire_batch(3).map(drop)
}

#[test]
fn a_block_with_two_tickets_is_lost_whichever_is_abandoned() -> Result<()> {
    for owed in 0..2 {
        let (pool, peer) = (with_quota(&Sim::new(), 1)?, Peer::new());
        let block = pool.acquire()?;
        let tickets = [(); 2].map(|()| Batch::new().read([&block]).lend(Access::LOCAL).unwrap().1);
        peer.owes(&tickets[owed])?;
        drop((block, tickets));
        assert_blames(pool.acquire_timeout(BRIEFLY), Quarantine::ForGood);
    }
    Ok(())
}

#[test]
fn memory_that_the_driver_would_not_take_back_is_blamed_too() -> Result<()> {
    let sim = Sim::new();
    let pool = on_device(&sim, Growth::Segments).limit(ByteSize(8 * MIB)).build()?;
    drop(pool.alloc(4 * MIB)?);
    let _failure = sim.fail_nth_of(Call::Release, 0);
    assert!(pool.trim().is_err());
    assert_blames(pool.alloc(8 * MIB), Quarantine::ForGood);
    Ok(())
}

#[test]
fn a_peer_is_blamed_for_the_segment_that_it_holds_only_if_nobody_else_does() -> Result<()> {
    let builder = on_device(&Sim::new(), Growth::Segments).limit(ByteSize(4 * MIB));
    let (pool, peer) = (builder.ticket_patience(BRIEFLY).build()?, Peer::new());
    strand(pool.alloc(256)?, &peer);
    assert_blames(pool.alloc(3 * MIB), Quarantine::LeftToPeer);
    let _neighbour = pool.alloc(256)?;
    assert_eq!(out_of_memory(pool.alloc(3 * MIB)).quarantine, None);
    Ok(())
}
