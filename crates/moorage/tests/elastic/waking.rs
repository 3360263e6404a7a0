//! Waking when memory is short or a call fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{Budget, Contents, Growth};
use moorage::{Access, ByteSize, Limit, Result};

use crate::registered::*;
use crate::sleep::{assert_numbered, numbered};
use crate::support::*;

#[test]
fn a_full_device_leaves_the_pool_asleep_until_a_rival_has_memory_idle() -> Result<()> {
    let rig = Rig::with(Sim::builder().capacity(ByteSize(100 * MIB)).build()?, |card| card);
    let (pool, rival) = (rig.sleeper(), on_device(&rig.sim, Growth::Pages).build()?);
    let buffers = numbered(&rig, &pool);
    pool.suspend(rig.keep())?;
    let (needed, hog) = (pool.stats().suspended, rival.alloc(80 * MIB)?);
    let refusal = out_of_memory(pool.resume());
    assert_eq!((refusal.met, refusal.requested), (Limit::Driver, needed));
    assert!(pool.is_suspended() && rig.keys().is_empty());
    assert_eq!((pool.reserved(), rig.sim.device_bytes()), (0, 80 * MIB));

    drop(hog);
    pool.resume()?;
    assert_numbered(&rig, &buffers);
    Ok(())
}

#[test]
fn a_sleeping_pool_lends_its_budget_and_must_fit_its_limits_to_wake() -> Result<()> {
    let (rig, budget) = (Rig::new(), Budget::new(ByteSize(100 * MIB)));
    let pool = rig.builder().suspendable().budget(&budget).build()?;
    let rival = on_host(Growth::Pages).budget(&budget).build()?;
    let mut buffers = numbered(&rig, &pool);
    pool.suspend(rig.keep())?;
    let hog = rival.alloc(100 * MIB)?;
    assert_eq!(out_of_memory(pool.resume()).met, Limit::Budget);
    drop(hog);
    pool.set_limit(ByteSize(20 * MIB))?;
    assert_eq!(out_of_memory(pool.resume()).met, Limit::Pool);

    buffers.truncate(3);
    pool.resume()?;
    assert_numbered(&rig, &buffers);
    assert_eq!(budget.used(), pool.reserved());
    Ok(())
}

#[test]
fn waking_can_be_tried_again_whichever_call_has_failed() -> Result<()> {
    for (call, n) in
        [Call::Commit, Call::Copy, Call::Register].into_iter().flat_map(|it| [(it, 0), (it, 1)])
    {
        for rig in Rig::both() {
            let pool = rig.sleeper();
            let buffers = numbered(&rig, &pool);
            pool.suspend(rig.keep())?;
            let failure = rig.sim.fail_nth_of(call, n);
            assert!(pool.resume().is_err() && failure.fired() && pool.is_suspended());
            assert_eq!((rig.sim.device_bytes(), rig.keys().len()), (0, 0));
            pool.resume()?;
            assert_numbered(&rig, &buffers);
        }
    }
    Ok(())
}

#[test]
fn what_will_not_go_is_reported_and_counted_and_the_pool_still_wakes() -> Result<()> {
    for call in [Call::Decommit, Call::Deregister] {
        for rig in Rig::both() {
            let pool = rig.sleeper();
            let buffers = numbered(&rig, &pool);
            rig.sim.finish_all();
            pool.trim()?;
            let (reserved, failure) = (pool.reserved(), rig.sim.fail_nth_of(call, 0));
            assert!(pool.suspend(rig.keep()).is_err() && failure.fired() && pool.is_suspended());
            assert!((1..reserved).contains(&pool.reserved()));
            assert_eq!(pool.reserved(), rig.sim.device_bytes());
            pool.resume()?;
            assert_eq!([pool.reserved(), rig.sim.device_bytes()], [reserved; 2]);
            assert_numbered(&rig, &buffers);
        }
    }
    Ok(())
}

#[test]
fn waking_a_pool_that_is_awake_does_nothing() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    pool.warm_up(ByteSize(4 * MIB))?;
    let calls = rig.sim.calls();
    pool.resume()?;
    assert_eq!(rig.sim.calls(), calls);
    Ok(())
}

#[test]
fn another_stream_can_copy_back_if_the_first_has_failed() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    let buffers = numbered(&rig, &pool);
    pool.suspend(rig.keep())?;
    let _failure = rig.sim.fail_nth_of(Call::Record, 0);
    assert!(pool.resume().is_err() && pool.resume().is_err());
    pool.resume_on(&rig.sim.stream()?)?;
    assert_numbered(&rig, &buffers);
    Ok(())
}

#[test]
fn pages_that_a_failed_copy_may_still_touch_stay_and_are_reported() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.sleeper();
    let _buffer = pool.alloc(8 * MIB)?;
    // The first event is for the stream's earlier work.
    let _failure = rig.sim.fail_nth_of(Call::Record, 1);
    assert!(pool.suspend(rig.keep()).is_err() && !pool.is_suspended());
    assert_fails(pool.suspend(Contents::Discard), "a stream that has failed");
    assert_eq!(pool.reserved(), 8 * MIB);
    assert_clean(&rig.sim);
    Ok(())
}

#[test]
fn a_domain_with_fewer_keys_to_spare_does_without_the_nested_ones() -> Result<()> {
    let rig = Rig::with(Sim::new(), |card| card.max_keys(3));
    let (pool, rival) = (rig.sleeper(), rig.builder().build()?);
    let wide = pool.alloc(60 * MIB)?;
    wide.describe(Access::REMOTE_READ)?;
    let apart = pool.alloc(2 * MIB)?;
    drop(wide);
    let inside = [48 * MIB, 8 * MIB, 4 * MIB].map(|len| pool.alloc(len).unwrap());
    pool.suspend(Contents::Discard)?;
    let _takes_a_key = rival.alloc(KIB)?;
    pool.resume()?;
    rig.assert_keyed(inside.iter().chain([&apart]));
    Ok(())
}

#[test]
fn a_domain_that_panics_during_the_wake_leaves_the_pool_asleep_with_its_contents() -> Result<()> {
    let (rig, domain) =
        (Rig::new(), Arc::new(PlainDomain { overlaps: true, ..PlainDomain::default() }));
    let pool = rig.builder().require(domain.clone()).suspendable().build()?;
    let buffers = numbered(&rig, &pool);
    pool.suspend(rig.keep())?;
    domain.panics_once.store(true, SeqCst);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.resume())).is_err() && pool.is_suspended());
    pool.resume()?;
    assert_numbered(&rig, &buffers);
    assert_eq!(pool.reserved(), rig.sim.device_bytes());
    Ok(())
}

#[test]
fn no_new_buffer_lies_in_a_segment_that_woke_without_its_key() -> Result<()> {
    let rig = Rig::with(Sim::new(), |card| card.exclusive());
    let pool = rig.sleeper();
    let old = pool.alloc(KIB)?;
    let _failure = rig.sim.fail_nth_of(Call::Deregister, 0);
    assert!(pool.suspend(Contents::Discard).is_err());
    pool.resume()?;
    assert_fails(old.describe(Access::REMOTE_READ), "could not be ended");
    rig.put(&pool.alloc(KIB)?.describe(Access::REMOTE_WRITE)?, 1)?;
    assert_eq!(pool.stats().quarantined, 2 * MIB - KIB);
    drop(old);
    rig.put(&pool.alloc(KIB)?.describe(Access::REMOTE_WRITE)?, 1)?;
    Ok(())
}
