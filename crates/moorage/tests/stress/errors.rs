//! Running out of memory names the limit that was met, and the setting that raises it.

use std::time::Duration;

use moorage::backend::sim::Sim;
use moorage::memory::Span;
use moorage::pool::{Budget, Growth};
use moorage::region::{Domains, RegistrationCache};
use moorage::{Access, Awaited, Buffer, ByteSize, Limit, Result};

use crate::latch::Latch;
use crate::order::blocks;
use crate::support::*;

/// Keeps what `alloc` gives until it fails, and checks how it does.
#[track_caller]
fn assert_meets(alloc: impl Fn() -> Result<Buffer>, met: Limit, setting: &str) {
    let mut held = Vec::new();
    let refusal = (0..100).try_for_each(|_| alloc().map(|buffer| held.push(buffer)));
    assert_fails(refusal.clone(), setting);
    let error = out_of_memory(refusal);
    assert_eq!((error.met, error.awaited, error.unreachable_caches), (met, None, 0));
}

#[test]
fn a_pool_names_the_lowest_of_its_limits() -> Result<()> {
    let (low, high) = (ByteSize(8 * MIB), ByteSize(64 * MIB));
    for growth in MODES {
        for (limit, budget, capacity, met, setting) in [
            (low, high, high, Limit::Pool, "`limit`"),
            (high, low, high, Limit::Budget, "`Budget::new`"),
            (high, high, low, Limit::Driver, "`SimBuilder::capacity`"),
        ] {
            let sim = Sim::builder().capacity(capacity).build()?;
            let pool = on_device(&sim, growth).limit(limit).budget(&Budget::new(budget)).build()?;
            assert_meets(|| pool.alloc(2 * MIB), met, setting);
            assert_meets(|| pool.alloc(16 * MIB), met, setting);
        }
    }
    Ok(())
}

#[test]
fn a_block_pool_names_its_quota_its_budget_or_its_domains_keys() -> Result<()> {
    let sim = Sim::new();
    let single = || blocks(&sim, 2 * MIB).blocks_per_segment(1);
    let card = Domains::new().require(sim.domain_builder().max_keys(3).build()?.domain());
    for (builder, met, setting) in [
        (single().quota(3), Limit::Quota(3), "`quota`"),
        (single().budget(&Budget::new(ByteSize(6 * MIB))), Limit::Budget, "`Budget::new`"),
        (single().domains(card), Limit::Driver, "`max_keys`"),
    ] {
        let pool = builder.build()?;
        assert_meets(|| pool.acquire(), met, setting);
    }
    Ok(())
}

#[test]
fn a_wait_that_ran_out_names_the_patience_that_ended_it() -> Result<()> {
    let (sim, latch) = (Sim::new(), Latch::default());
    let full = || on_device(&sim, Growth::Pages).limit(ByteSize(2 * MIB));
    let (on_stream, on_loan) = (full().patience(BRIEFLY), full().ticket_patience(BRIEFLY));
    let (on_stream, on_loan) = (on_stream.build()?, on_loan.build()?);
    latch.hold(on_stream.alloc(2 * MIB)?);
    let (_, ticket) = on_loan.alloc(2 * MIB)?.lend(Access::LOCAL)?;
    for (pool, awaited, setting) in [
        (&on_stream, Awaited::Streams, "`patience`"),
        (&on_loan, Awaited::Tickets, "`ticket_patience`"),
    ] {
        let error = out_of_memory(pool.alloc(64));
        assert_eq!((error.awaited, error.pending), (Some(awaited), 2 * MIB));
        assert!(error.to_string().contains(setting) && error.to_string().contains("`limit`"));
    }
    latch.open();
    complete(ticket);
    Ok(())
}

#[test]
fn quarantined_memory_is_reported_and_not_waited_for() -> Result<()> {
    let pool = blocks(&Sim::new(), 64).quota(1).ticket_patience(Duration::MAX).build()?;
    drop(pool.acquire()?.lend(Access::LOCAL)?);
    let error = out_of_memory(pool.acquire());
    assert_eq!((error.met, error.awaited, error.quarantined), (Limit::Quota(1), None, 64));
    Ok(())
}

#[test]
fn a_registration_cache_names_the_limit_that_its_held_entries_fill() -> Result<()> {
    let (memory, card) = (vec![0u8; 4 * MIB], Sim::new().domain());
    let builder = || RegistrationCache::builder(Domains::new().require(card.domain()));
    for (builder, setting) in [
        (builder().max_entries(1), "`max_entries`"),
        (builder().max_bytes(ByteSize(3 * MIB)), "`max_bytes`"),
    ] {
        let cache = builder.build()?;
        // SAFETY: the vector outlives the cache.
        let get = |half: &[u8]| unsafe { cache.get(Span::host(half)) };
        let _held = get(&memory[..2 * MIB])?;
        assert_fails(get(&memory[2 * MIB..]), setting);
    }
    Ok(())
}
