//! Buffers that a peer may still write.

use std::task::Poll;
use std::thread;

use moorage::backend::sim::Sim;
use moorage::memory::Span;
use moorage::pool::Growth;
use moorage::{Access, ByteSize, Descriptor, Error, Pool, Result};

use crate::support::*;

/// One segment of device memory, which the device's own domain may write.
fn exposed(sim: &Sim) -> Result<Pool> {
    let builder =
        on_device(sim, Growth::Segments).limit(ByteSize(2 * MIB)).ticket_patience(BRIEFLY);
    // SAFETY: the tests write only what is on loan.
    unsafe { builder.expose(sim.domain().domain(), Access::REMOTE_WRITE) }.build()
}

/// What a peer does with a descriptor that came over the wire.
fn write_as_peer(sim: &Sim, wire: &[u8], byte: u8) -> Result<()> {
    let descriptor = Descriptor::from_bytes(wire)?;
    let bytes = vec![byte; descriptor.len()];
    // SAFETY: the descriptor is the domain's own, whose keys it checks. The bytes outlive the flush.
    unsafe {
        let window = descriptor.open(&*sim.domain().rma())?;
        window.put(Span::host(&raw const bytes[..]), 0)?;
        window.flush(PATIENTLY)
    }
}

#[test]
fn a_peers_write_comes_back_with_the_buffer() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (exposed(&sim)?, sim.stream()?);
    let (below, buffer) = (filled(&pool, 256, 1, &stream), filled(&pool, 100, 2, &stream));
    let (loan, ticket) = buffer.lend(Access::REMOTE_WRITE)?;
    assert_eq!((sim.queued(&stream), loan.poll()?, loan.span().len), (0, false, 100));
    write_as_peer(&sim, &loan.descriptor().to_bytes(), 3)?;
    complete(ticket);
    assert!(loan.poll()? && holds(&sim, &loan.wait()?, 3) && holds(&sim, &below, 1));
    Ok(())
}

#[test]
fn a_write_that_lands_after_a_timeout_damages_nothing() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (exposed(&sim)?, sim.stream()?);
    let (loan, ticket) = pool.alloc(MIB)?.lend(Access::REMOTE_WRITE)?;
    let (wire, address) = (loan.descriptor().to_bytes(), loan.span().address);
    let late = loan.wait_timeout(BRIEFLY).unwrap_err();
    assert!(matches!(late.cause, Error::Timeout { after: BRIEFLY, .. }));
    drop(late.value);

    let mut other = filled(&pool, MIB, 1, &stream);
    other.wait()?;
    assert_eq!(out_of_memory(pool.alloc_on(1, &stream)).pending, MIB);
    write_as_peer(&sim, &wire, 2)?;
    assert!(holds(&sim, &other, 1));
    complete(ticket);
    assert_eq!(pool.alloc(MIB)?.address(), address);
    Ok(())
}

#[test]
fn a_loan_keeps_its_key_alive_past_the_pool_and_no_longer_than_its_ticket() -> Result<()> {
    let sim = Sim::new();
    let (loan, ticket) = exposed(&sim)?.alloc(64)?.lend(Access::REMOTE_WRITE)?;
    let wire = { loan }.descriptor().to_bytes();
    moorage::collect();
    write_as_peer(&sim, &wire, 1)?;
    complete(ticket);
    assert_all_released(&sim);
    assert_fails(write_as_peer(&sim, &wire, 1), "key");
    Ok(())
}

#[test]
fn an_abandoned_ticket_quarantines_its_buffer() -> Result<()> {
    let sim = Sim::new();
    let pool = exposed(&sim)?;
    let (loan, _) = pool.alloc(MIB)?.lend(Access::REMOTE_WRITE)?;
    assert_eq!(loan.poll(), Err(Error::Abandoned));
    let refused = loan.wait_timeout(PATIENTLY).unwrap_err();
    assert_eq!(refused.cause, Error::Abandoned);
    assert_eq!(refused.value.wait().unwrap_err(), Error::Abandoned);
    assert_eq!((pool.trim()?, out_of_memory(pool.alloc(2 * MIB)).quarantined), (0, MIB));
    drop(pool);
    assert_eq!((sim.allocated_bytes(), sim.registrations()), (2 * MIB, 1));
    Ok(())
}

#[test]
fn a_refused_loan_hands_the_buffer_back() -> Result<()> {
    let sim = Sim::new();
    let local = on_device(&sim, Growth::Segments).require(sim.domain().domain()).build()?;
    let (plain, stream) = (on_device(&sim, Growth::Pages).build()?, sim.stream()?);
    let (write, read) = (Access::REMOTE_WRITE, Access::REMOTE_READ);
    for (pool, access) in [(local, write), (plain, write), (exposed(&sim)?, read)] {
        let unexposed = filled(&pool, 64, 5, &stream).lend(access).unwrap_err();
        assert!(unexposed.cause.to_string().contains("expose"), "{}", unexposed.cause);
        let busy = unexposed.value.try_lend(Access::LOCAL).unwrap_err();
        assert!(matches!(busy.cause, Error::Busy(_)) && sim.finish_all());
        assert!(holds(&sim, &busy.value, 5));
        complete(busy.value.try_lend(Access::LOCAL)?.1);
    }
    Ok(())
}

#[test]
fn a_blocked_thread_learns_of_completion_and_of_abandonment() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    for (settle, outcome) in [(complete as fn(_), Ok(64)), (drop, Err(Error::Abandoned))] {
        let (loan, ticket) = pool.alloc(64)?.lend(Access::LOCAL)?;
        let waiter = thread::spawn(|| loan.wait().map(|buffer| buffer.len()));
        thread::sleep(BRIEFLY);
        assert!(!waiter.is_finished());
        settle(ticket);
        assert_eq!(waiter.join().unwrap(), outcome);
    }
    Ok(())
}

#[test]
fn an_awaited_loan_wakes_the_task_that_polled_it_last() -> Result<()> {
    let pool = on_host(Growth::Pages).build()?;
    for (settle, outcome) in [(complete as fn(_), Ok(64)), (drop, Err(Error::Abandoned))] {
        let (loan, ticket) = pool.alloc(64)?.lend(Access::LOCAL)?;
        let (mut future, first, last) = (loan.into_future(), Task::new(), Task::new());
        assert!(first.poll(&mut future).is_pending() && last.poll(&mut future).is_pending());
        assert!(!last.was_woken());
        settle(ticket);
        assert!(last.was_woken());
        assert_eq!(last.poll(&mut future).map_ok(|buffer| buffer.len()), Poll::Ready(outcome));
        assert_fails(last.run(future), "already finished");
    }
    Ok(())
}

#[test]
fn a_cancelled_future_keeps_the_bytes_until_the_ticket_completes() -> Result<()> {
    let pool = exposed(&Sim::new())?;
    let (loan, ticket) = pool.alloc(2 * MIB)?.lend(Access::REMOTE_WRITE)?;
    assert!(Task::new().poll(&mut loan.into_future()).is_pending());
    assert_eq!(out_of_memory(pool.alloc(1)).pending, 2 * MIB);
    complete(ticket);
    assert_eq!(pool.alloc(2 * MIB)?.len(), 2 * MIB);
    Ok(())
}

#[test]
fn a_completion_that_races_with_a_poll_is_never_missed() -> Result<()> {
    let (pool, task) = (on_host(Growth::Pages).build()?, Task::new());
    let (tickets, arrivals) = std::sync::mpsc::channel();
    let transport = thread::spawn(|| arrivals.into_iter().for_each(complete));
    for _ in 0..300 {
        let (loan, ticket) = pool.alloc(64)?.lend(Access::LOCAL)?;
        tickets.send(ticket).unwrap();
        task.run(loan.into_future())?;
    }
    drop(tickets);
    transport.join().unwrap();
    assert_eq!(pool.stats().cache_hits, 299);
    Ok(())
}

#[test]
fn a_preferred_domains_refusal_is_noted_and_the_other_key_still_works() -> Result<()> {
    let sim = Sim::new();
    let full = sim.domain_builder().name("full").max_keys(0).build()?;
    let builder = on_device(&sim, Growth::Segments).prefer(full.domain());
    // SAFETY: nothing writes.
    let pool = unsafe { builder.expose(sim.domain().domain(), Access::REMOTE_WRITE) }.build()?;
    let buffer = pool.alloc(64)?;
    assert!(matches!(buffer.refusals(), [only] if only.domain == "full"));
    let (loan, ticket) = buffer.lend(Access::REMOTE_WRITE)?;
    assert!(loan.descriptor().domains().eq(["sim"]));
    complete(ticket);
    Ok(())
}
