//! A limit that several pools share.

use std::thread;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Budget, Growth};
use moorage::{Awaited, ByteSize, Kind, Result};

use crate::support::*;

#[test]
fn a_pool_takes_the_idle_memory_of_the_others_but_not_the_live() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
    let (device, stream) = (on_device(&sim, Growth::Pages).budget(&budget).build()?, sim.stream()?);
    let host = on_host(Growth::Segments).budget(&budget).patience(PATIENTLY).build()?;
    let bystander = fixed(&sim, Growth::Pages, 2 * MIB);
    let held = filled(&device, 6 * MIB, 1, &stream);
    assert_eq!(out_of_memory(host.alloc(4 * MIB)).limit, Some(8 * MIB));
    drop(held);
    let _taken = host.alloc(4 * MIB)?;
    assert_eq!((device.reserved(), budget.used()), (0, 4 * MIB));
    assert_eq!(bystander.reserved(), 2 * MIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn the_error_names_whichever_limit_refused() -> Result<()> {
    let budget = Budget::new(ByteSize(8 * MIB));
    for (own, refusing) in [(4 * MIB, 4 * MIB), (16 * MIB, 8 * MIB)] {
        let pool = on_host(Growth::Pages).budget(&budget).limit(ByteSize(own)).build()?;
        assert_eq!(out_of_memory(pool.alloc(10 * MIB)).limit, Some(refusing));
    }
    Ok(())
}

#[test]
fn a_failed_driver_call_and_a_dropped_pool_cost_nothing() -> Result<()> {
    for (growth, call) in GROWTHS.into_iter().zip([Call::Commit, Call::Allocate]) {
        let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
        let pool = on_device(&sim, growth).budget(&budget).build()?;
        sim.fail_nth_of(call, 0);
        assert_fails(pool.alloc(8 * MIB), "an injected failure");
        assert_eq!(budget.used(), 0);
        drop(pool.alloc(8 * MIB)?);
        assert_eq!(budget.used(), 8 * MIB);
        drop(pool);
        assert_eq!(budget.used(), 0);
    }
    Ok(())
}

#[test]
fn a_buffer_that_outlived_its_pool_gives_its_share_to_a_block_pool() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(2 * MIB)));
    let orphan = on_device(&sim, Growth::Pages).budget(&budget).build()?.alloc(2 * MIB)?;
    let blocks = BlockPool::builder(sim.source(Kind::Device)?, MIB).budget(&budget).build()?;
    assert_eq!(out_of_memory(blocks.try_acquire()).limit, Some(2 * MIB));
    drop(orphan);
    assert!(blocks.try_acquire()?.is_some());
    assert_eq!(budget.used(), MIB);
    Ok(())
}

#[test]
fn pools_that_squeeze_each_other_neither_deadlock_nor_overspend() -> Result<()> {
    // The device is as large as the budget, so overspending would show as its refusal.
    let size = ByteSize(8 * MIB);
    let (sim, budget) = (Sim::builder().capacity(size).build()?, Budget::new(size));
    thread::scope(|scope| {
        for growth in MODES {
            let pool = on_device(&sim, growth).budget(&budget).build().unwrap();
            scope.spawn(move || {
                for outcome in (0..300).map(|round| pool.alloc((1 + round % 6) * MIB)) {
                    assert!(outcome.is_ok() || out_of_memory(outcome).cause.is_none());
                }
            });
        }
    });
    assert_all_released(&sim);
    assert_eq!(budget.used(), 0);
    Ok(())
}

#[test]
fn a_request_that_lacks_budget_and_then_device_memory_gets_both_from_rivals() -> Result<()> {
    let sim = Sim::builder().capacity(ByteSize(5 * MIB)).build()?;
    let (budget, stream) = (Budget::new(ByteSize(4 * MIB)), sim.stream()?);
    let member = || on_device(&sim, Growth::Pages).budget(&budget).build();
    let (asker, member, outsider) = (member()?, member()?, on_device(&sim, Growth::Pages).build()?);
    drop(member.alloc(2 * MIB)?);
    // The block is small, so it waits for its stream in a thread cache, where no heap knows of it.
    drop(filled(&outsider, 256, 1, &stream));
    assert_eq!(asker.alloc(4 * MIB)?.len(), 4 * MIB);
    assert_eq!((member.reserved(), outsider.reserved()), (0, 0));
    Ok(())
}

#[test]
fn a_refusal_names_the_stream_whose_memory_would_just_have_sufficed() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(8 * MIB)));
    let pool = on_device(&sim, Growth::Pages).budget(&budget).patience(BRIEFLY).build()?;
    let (_live, stream) = (pool.alloc(4 * MIB)?, sim.stream()?);
    let _stall = sim.stall(&stream);
    drop(filled(&pool, 4 * MIB, 1, &stream));
    assert_eq!(out_of_memory(pool.alloc(4 * MIB)).awaited, Some(Awaited::Streams));
    Ok(())
}
