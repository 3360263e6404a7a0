//! A loop that repeats its sizes calls no driver from its third pass on.

use std::collections::BTreeMap;
use std::ops::Range;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::Growth;
use moorage::{ByteSize, Pool, Result, Stream};

use crate::support::*;

/// Allocates into a slot, or with no size frees it.
type Step = (usize, Option<usize>);

/// Log-uniform sizes, of which most are freed on the way, in random order.
fn random_pass(seed: u64, requests: usize, sizes: &Range<usize>) -> Vec<Step> {
    let (mut random, mut live, mut steps) =
        (fastrand::Rng::with_seed(seed), Vec::new(), Vec::new());
    let (least, most) = (sizes.start as f64, sizes.end as f64);
    for slot in 0..requests {
        steps.push((slot, Some((least * (most / least).powf(random.f64())) as usize)));
        live.push(slot);
        while !live.is_empty() && random.f64() < 0.45 {
            steps.push((live.swap_remove(random.usize(..live.len())), None));
        }
    }
    steps
}

fn run(pool: &Pool, pass: &[Step], stream: Option<&Stream>) -> Result<()> {
    let mut live = BTreeMap::new();
    for &(slot, size) in pass {
        match (size, stream) {
            (Some(size), None) => drop(live.insert(slot, pool.alloc(size)?)),
            (Some(size), Some(stream)) => {
                let mut buffer = pool.alloc_on(size, stream)?;
                drop(buffer.use_on(stream)?);
                live.insert(slot, buffer);
            }
            (None, _) => drop(live.remove(&slot)),
        }
    }
    Ok(())
}

#[track_caller]
fn assert_settles(requests: usize, sizes: Range<usize>, on_stream: bool) -> Result<()> {
    for (growth, seed) in GROWTHS.into_iter().flat_map(|it| (0..20).map(move |seed| (it, seed))) {
        let sim = Sim::builder().address_only().build()?;
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        let pass = random_pass(seed, requests, &sizes);
        let calls_after = |passes| -> Result<u64> {
            (0..passes).try_for_each(|_| run(&pool, &pass, on_stream.then_some(&stream)))?;
            Ok(pool.stats().driver_calls)
        };
        assert_eq!(calls_after(2)?, calls_after(4)?, "pass {seed} by {growth:?}");
    }
    Ok(())
}

#[test]
fn a_loop_of_a_few_large_buffers_settles() -> Result<()> {
    assert_settles(12, MIB..200 * MIB, false)
}

#[test]
fn a_loop_of_many_large_buffers_settles() -> Result<()> {
    assert_settles(400, 2 * MIB..200 * MIB, false)
}

#[test]
fn a_loop_of_large_and_small_buffers_settles() -> Result<()> {
    assert_settles(400, 256..100 * MIB, false)
}

#[test]
fn a_loop_of_many_small_buffers_settles() -> Result<()> {
    assert_settles(2000, 256..MIB, false)
}

#[test]
fn a_loop_on_a_stream_settles() -> Result<()> {
    assert_settles(400, 256..100 * MIB, true)
}

#[test]
fn churn_among_small_sizes_is_served_by_the_cache() -> Result<()> {
    let pool = on_device(&Sim::new(), GROWTHS[0]).build()?;
    let (mut random, mut live) = (fastrand::Rng::with_seed(1), BTreeMap::new());
    for _ in 0..100_000 {
        let slot = random.usize(..200);
        live.remove(&slot);
        live.insert(slot, pool.alloc((256.0 * 128f64.powf(random.f64())) as usize)?);
    }
    let stats = pool.stats();
    assert!(stats.cache_hits > 95_000 && stats.reserved <= 8 * MIB, "{stats:?}");
    Ok(())
}

#[test]
fn an_empty_buffer_ends_no_pass() -> Result<()> {
    let pool = on_device(&Sim::new(), GROWTHS[0]).build()?;
    for _ in 0..100 {
        drop([pool.alloc(64)?, pool.alloc(0)?]);
    }
    assert_eq!(pool.stats().cache_hits, 99);
    Ok(())
}

#[test]
fn a_first_pass_reserves_the_addresses_that_a_second_may_need() -> Result<()> {
    let sim = Sim::builder().address_only().capacity(ByteSize(64 * GIB)).build()?;
    let pool = on_device(&sim, Growth::Pages).build()?;
    let mut held = vec![pool.alloc(5 * GIB)?];
    assert_eq!(sim.calls().of(Call::Reserve), 1);
    // This still fits in the first range, but half as much again would not.
    held.push(pool.alloc(2 * GIB)?);
    assert_eq!(sim.calls().of(Call::Reserve), 2);
    Ok(())
}
