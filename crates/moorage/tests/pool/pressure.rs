//! Out of memory is the last resort.

use std::thread;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::{Access, ByteSize, Result};

use crate::support::*;

#[test]
fn the_error_says_where_the_memory_is() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let pool = fixed(&sim, growth, 16 * MIB);
        let live = pool.alloc(2 * MIB)?;
        let (pending, ticket) = pool.alloc(4 * MIB)?.lend(Access::LOCAL)?;
        drop((pending, pool.alloc(9 * MIB)?.lend(Access::LOCAL)?));

        let error = out_of_memory(pool.alloc(3 * MIB));
        let figures = [error.requested, error.live, error.pending, error.quarantined];
        assert_eq!(figures, [3 * MIB, 2 * MIB, 4 * MIB, 9 * MIB]);
        assert_eq!((error.reserved, error.largest_gap), (16 * MIB, MIB));
        assert_eq!((error.limit, error.cause), (Some(16 * MIB), None));
        complete(ticket);
        assert_disjoint([&live, &pool.alloc(3 * MIB)?]);
    }
    Ok(())
}

#[test]
fn blocks_freed_on_two_streams_merge_into_the_whole_pool() -> Result<()> {
    for (growth, len) in GROWTHS.into_iter().flat_map(|it| [(it, 64 * KIB), (it, 2 * MIB)]) {
        let sim = Sim::new();
        let (pool, streams) = (fixed(&sim, growth, 8 * MIB), [sim.stream()?, sim.stream()?]);
        let all = (0..8 * MIB / len).map(|index| filled(&pool, len, 1, &streams[index % 2]));
        drop(all.collect::<Vec<_>>());
        assert!(sim.finish_all());
        let before = pool.stats().driver_calls;
        assert_eq!(pool.alloc(8 * MIB)?.len(), 8 * MIB);
        assert_eq!(pool.stats().driver_calls, before);
    }
    Ok(())
}

#[test]
fn the_first_request_gets_the_block_that_awaited_an_event() -> Result<()> {
    for growth in MODES {
        let sim = Sim::builder().capacity(ByteSize(4 * MIB)).build()?;
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        drop(filled(&pool, 4 * MIB, 1, &stream));
        assert_eq!(pool.alloc(4 * MIB)?.len(), 4 * MIB);
        assert_eq!(sim.queued(&stream), 0);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_stalled_stream_does_not_hide_one_that_can_finish() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let pool = on_device(&sim, growth).limit(ByteSize(4 * MIB)).build()?;
        let (stalled, running) = (sim.stream()?, sim.stream()?);
        let _stall = sim.stall(&stalled);
        let both = [&stalled, &running].map(|stream| filled(&pool, 2 * MIB, 1, stream));
        let address = both[1].address();
        drop(both);
        assert_eq!(pool.alloc(2 * MIB)?.address(), address);
    }
    Ok(())
}

#[test]
fn a_stalled_stream_holds_back_only_the_bytes_that_it_uses() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let (pool, stream) = (fixed(&sim, growth, 8 * MIB), sim.stream()?);
        let _stall = sim.stall(&stream);
        drop(filled(&pool, 2 * MIB, 1, &stream));
        let _rest = pool.alloc(6 * MIB)?;
        assert_eq!(pool.stats().pending, 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_failed_stream_quarantines_only_the_bytes_that_it_used() -> Result<()> {
    for growth in GROWTHS {
        let sim = Sim::new();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        pool.warm_up(ByteSize(64 * MIB))?;
        let below = pool.alloc(16 * MIB)?;
        drop((filled(&pool, 2 * MIB, 1, &stream), below));
        sim.fail_nth_of(Call::Wait, 0);
        assert_fails(stream.synchronize(), "an injected failure");
        drop(pool.alloc(40 * MIB)?);
        assert_eq!(pool.stats().quarantined, 2 * MIB);
    }
    Ok(())
}

#[test]
fn a_full_device_takes_idle_memory_back_and_is_asked_again() -> Result<()> {
    for growth in MODES {
        let sim = Sim::builder().capacity(ByteSize(8 * MIB)).build()?;
        let pool = on_device(&sim, growth).build()?;
        let use_all = || (0..8).map(|_| pool.alloc(MIB)).collect::<Result<Vec<_>>>().map(drop);
        thread::scope(|scope| scope.spawn(use_all).join().unwrap())?;
        let whole = pool.alloc(8 * MIB)?;
        let error = out_of_memory(pool.alloc(1));
        assert!(error.cause.is_some_and(|cause| cause.is_exhaustion()) && error.limit.is_none());
        drop((whole, pool));
        assert_all_released(&sim);
    }
    Ok(())
}

#[test]
fn a_full_device_takes_idle_memory_from_its_other_pools() -> Result<()> {
    let sim = Sim::builder().capacity(ByteSize(8 * MIB)).build()?;
    let (idle, stream) = (on_device(&sim, Growth::Segments).build()?, sim.stream()?);
    drop(filled(&idle, 8 * MIB, 1, &stream));
    let _taken = on_device(&sim, Growth::Pages).build()?.alloc(8 * MIB)?;
    assert_eq!(idle.reserved(), 0);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn scattered_free_pages_serve_one_large_request() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (fixed(&sim, Growth::Pages, 16 * MIB), sim.stream()?);
    let all: Vec<_> = (0..8).map(|index| filled(&pool, 2 * MIB, index, &stream)).collect();
    let kept: Vec<_> = all.into_iter().step_by(2).collect();
    filled(&pool, 8 * MIB, 9, &stream).wait()?;
    assert!(kept.iter().zip([0, 2, 4, 6]).all(|(buffer, byte)| holds(&sim, buffer, byte)));
    assert_eq!(pool.stats().peak_reserved, 16 * MIB);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn a_domain_that_is_out_of_keys_gets_back_those_of_idle_segments() -> Result<()> {
    let sim = Sim::new();
    let card = sim.domain_builder().max_keys(2).build()?;
    let pool = on_device(&sim, Growth::Segments).require(card.domain()).build()?;
    let _first = pool.alloc(2 * MIB)?;
    for len in [4 * MIB, 6 * MIB] {
        drop(pool.alloc(len)?);
    }
    let _second = pool.alloc(8 * MIB)?;
    assert_fails(pool.alloc(2 * MIB), "domain sim refused");
    assert_eq!((card.live_keys(), sim.allocated_bytes()), (2, 10 * MIB));
    Ok(())
}

#[test]
fn a_buffer_above_the_largest_registration_is_refused_and_smaller_ones_fit() -> Result<()> {
    let sim = Sim::new();
    let card = sim.domain_builder().max_registration(ByteSize(MIB)).build()?;
    let pool = on_device(&sim, Growth::Segments).require(card.domain()).build()?;
    assert_fails(pool.alloc(MIB + 1), "domain sim refused");
    let _both = [pool.alloc(MIB)?, pool.alloc(100)?];
    assert!(card.registered().iter().map(|(span, _)| span.len).eq([MIB, MIB]));
    Ok(())
}
