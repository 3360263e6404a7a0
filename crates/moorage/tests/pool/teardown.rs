//! Drops in every order, with the driver running and after it has gone.

use std::any::Any;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::{Access, Error, Result};

use crate::support::*;

const PARTS: usize = 5;

/// A pool, a stream, a buffer with queued work, a fence, and a loan whose ticket is completed.
fn parts(sim: &Sim, growth: Growth) -> Result<[Box<dyn Any>; PARTS]> {
    let pool = match growth {
        Growth::Pages => on_device(sim, growth),
        _ => on_device(sim, growth).require(sim.domain().domain()),
    };
    let (pool, stream) = (pool.build()?, sim.stream()?);
    let (loan, ticket) = pool.alloc(2 * MIB)?.lend(Access::LOCAL)?;
    complete(ticket);
    drop((filled(&pool, 64, 1, &stream), pool.alloc(4 * MIB)?));
    let fence = stream.fence()?;
    assert!(!fence.poll()?);
    let mut buffer = filled(&pool, 256, 2, &stream);
    // This fence is lazy, so it needs an event from whichever part is dropped first.
    buffer.use_on(&stream).and_then(|_guard| sim.enqueue(&stream, || ()))?;
    Ok([Box::new(pool), Box::new(stream), Box::new(buffer), Box::new(fence), Box::new(loan)])
}

/// Drops the parts in the permutation numbered `order`, and calls `before` ahead of each.
fn drop_in_order(parts: [Box<dyn Any>; PARTS], mut order: usize, mut before: impl FnMut(usize)) {
    let mut parts = Vec::from(parts);
    for left in (1..=PARTS).rev() {
        before(PARTS - left);
        drop(parts.remove(order % left));
        order /= left;
    }
}

#[test]
fn every_order_of_drops_releases_everything() -> Result<()> {
    for growth in MODES {
        let sim = Sim::builder().address_only().build()?;
        for order in 0..(1..=PARTS).product() {
            drop_in_order(parts(&sim, growth)?, order, |_| ());
            assert!(sim.finish_all());
            assert_all_released(&sim);
        }
    }
    Ok(())
}

#[test]
fn no_order_of_drops_calls_a_driver_that_has_shut_down() {
    // Another test's pool could be collecting this one's memory just as the driver stops.
    crate::process::alone(|| {
        for (growth, moment) in MODES.into_iter().flat_map(|it| (0..PARTS).map(move |n| (it, n))) {
            for order in 0..(1..=PARTS).product() {
                let sim = Sim::builder().address_only().build()?;
                drop_in_order(parts(&sim, growth)?, order, |dropped| {
                    if dropped == moment {
                        sim.shut_down();
                    }
                });
                moorage::collect();
                assert_clean(&sim);
            }
        }
        Ok(())
    });
}

#[test]
fn calls_after_shutdown_are_errors_that_never_reach_the_driver() -> Result<()> {
    for growth in MODES {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let unused = on_device(&sim, growth).build()?;
        let mut buffer = filled(&pool, 2 * MIB, 1, &stream);
        sim.shut_down();
        assert_eq!(pool.alloc(8 * MIB).unwrap_err(), Error::ShutDown);
        assert_eq!(buffer.fill(0, &stream), Err(Error::ShutDown));
        assert_eq!(buffer.wait(), Err(Error::ShutDown));
        let late = on_device(&sim, growth).build().and_then(|pool| pool.alloc(1));
        assert_eq!(late.unwrap_err(), Error::ShutDown);
        drop((buffer, stream, pool, unused));
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn dropping_a_buffer_calls_no_driver_even_as_the_last_of_its_pool_and_stream() {
    crate::process::alone(|| {
        for growth in MODES {
            let sim = Sim::new();
            let buffer = filled(&on_device(&sim, growth).build()?, 64, 1, &sim.stream()?);
            assert!(sim.finish_all());
            let (calls, held) = (sim.calls(), sim.allocated_bytes());
            drop(buffer);
            assert_eq!((sim.calls(), sim.allocated_bytes()), (calls, held));
            assert_eq!(moorage::collect(), held);
            assert_all_released(&sim);
        }
        Ok(())
    });
}

#[test]
fn dropping_an_empty_buffer_leaves_its_closed_pools_addresses_to_a_collection() {
    crate::process::alone(|| {
        let sim = Sim::new();
        let pool = on_device(&sim, Growth::Pages).build()?;
        let (used, empty) = (pool.alloc(1)?, pool.alloc(0)?);
        drop((used, pool));
        let ranges = sim.allocations();
        drop(empty);
        assert_eq!([ranges, sim.allocations()], [1; 2]);
        assert_all_released(&sim);
        Ok(())
    });
}

#[test]
fn a_pool_that_grows_releases_what_outlived_another() -> Result<()> {
    let sim = Sim::new();
    let mut survivor = on_pinned(&sim).build()?.alloc(64)?;
    survivor.as_mut_slice()?.fill(4);
    assert_eq!(survivor.as_slice()?, [4; 64]);
    drop(survivor);
    on_host(Growth::Pages).build()?.alloc(1)?;
    eventually(|| sim.allocations() == 0);
    Ok(())
}

#[test]
fn a_pool_gives_up_on_a_stalled_stream_and_leaves_its_memory_mapped() -> Result<()> {
    for growth in MODES {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).patience(BRIEFLY).build()?, sim.stream()?);
        let stall = sim.stall(&stream);
        drop((filled(&pool, 2 * MIB, 1, &stream), pool));
        assert_eq!(sim.allocated_bytes(), 2 * MIB);
        drop(stall);
        assert!(sim.finish_all());
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn a_closed_pool_releases_all_but_its_quarantine() -> Result<()> {
    for growth in MODES {
        let sim = Sim::new();
        let pool = on_device(&sim, growth).build()?;
        let [(_, abandoned), (_, late)] =
            [(); 2].map(|()| pool.alloc(2 * MIB).unwrap().lend(Access::LOCAL).unwrap());
        let survivor = pool.alloc(2 * MIB)?;
        drop((abandoned, pool));
        let collects_down_to = |bytes| {
            eventually(|| {
                moorage::collect();
                sim.allocated_bytes() == bytes
            });
        };
        collects_down_to(6 * MIB);
        drop(survivor);
        collects_down_to(4 * MIB);
        complete(late);
        collects_down_to(2 * MIB);
        moorage::collect();
        assert_eq!(sim.allocated_bytes(), 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_release_that_fails_in_a_drop_is_not_tried_again() -> Result<()> {
    let sim = Sim::new();
    let pool = fixed(&sim, Growth::Segments, 2 * MIB);
    let failure = sim.fail_nth_of(Call::Release, 0);
    drop(pool);
    moorage::collect();
    assert!(failure.fired() && sim.calls().of(Call::Release) == 1);
    assert_clean(&sim);
    Ok(())
}
