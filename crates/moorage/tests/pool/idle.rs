//! A pool with no limit does not grow while it has idle memory, and can give that back.

use std::thread;

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{Buffer, Pool, Result};

use crate::support::*;

fn pool(growth: Growth) -> Result<Pool> {
    on_device(&Sim::builder().address_only().build()?, growth).build()
}

fn bytes_of(buffers: &[Buffer]) -> usize {
    buffers.iter().map(Buffer::len).sum()
}

#[test]
fn creeping_sizes_leave_nothing_behind() -> Result<()> {
    for (growth, step) in GROWTHS.into_iter().flat_map(|it| [(it, 300 * KIB), (it, 7 * MIB)]) {
        let pool = pool(growth)?;
        for round in 1..=300 {
            drop([pool.alloc(round * step)?, pool.alloc(round * step / 3)?]);
        }
        let (peak, reserved) = (400 * step, pool.stats().peak_reserved);
        assert!(reserved < 2 * peak, "{reserved} for {peak} by {growth:?}");
    }
    Ok(())
}

#[test]
fn a_growing_buffer_that_outlives_its_predecessor_leaves_nothing_behind() -> Result<()> {
    for growth in GROWTHS {
        let (pool, step) = (pool(growth)?, 5 * MIB);
        let mut cache = pool.alloc(step)?;
        for round in 2..=200 {
            cache = pool.alloc(round * step)?;
        }
        let reserved = pool.stats().peak_reserved;
        assert!(reserved < 3 * cache.len(), "{reserved} by {growth:?}");
    }
    Ok(())
}

#[test]
fn small_results_between_large_temporaries_cost_few_pages() -> Result<()> {
    let (pool, mut random) = (pool(Growth::Pages)?, fastrand::Rng::with_seed(1));
    let (mut results, mut peak) = (Vec::new(), 0);
    for step in 1..=100 {
        let mut temporary = || pool.alloc(random.usize(100 * MIB..(100 + 20 * step) * MIB));
        let temporaries = [temporary()?, temporary()?];
        results.push(pool.alloc(random.usize(KIB..8 * MIB))?);
        peak = peak.max(bytes_of(&temporaries) + bytes_of(&results));
    }
    let reserved = pool.stats().peak_reserved;
    assert!(reserved < peak + peak / 20, "{reserved} for {peak}");
    Ok(())
}

#[test]
fn threads_that_come_and_go_leave_their_caches_to_the_others() -> Result<()> {
    for growth in GROWTHS {
        let (pool, barrier) = (pool(growth)?, std::sync::Barrier::new(32));
        let turn = std::sync::Mutex::new(());
        let work = |id: usize| {
            let in_turn = turn.lock().unwrap();
            drop([(); 4].map(|()| pool.alloc(512 * KIB + id * 16 * KIB).unwrap()));
            drop(in_turn);
            // While all are alive, each has a cache of its own.
            barrier.wait();
        };
        for _ in 0..3 {
            thread::scope(|scope| (0..32).for_each(|id| drop(scope.spawn(move || work(id)))));
        }
        let reserved = pool.stats().peak_reserved;
        assert!(reserved <= 8 * MIB, "{reserved} by {growth:?}");
    }
    Ok(())
}

#[test]
fn a_trim_after_a_spike_gives_back_three_quarters() -> Result<()> {
    for (growth, scale) in GROWTHS.into_iter().flat_map(|it| [1, 8, 64].map(|scale| (it, scale))) {
        let (pool, mut random) = (pool(growth)?, fastrand::Rng::with_seed(scale as u64));
        let (mut spike, mut results) = (Vec::new(), Vec::new());
        for _ in 0..80 {
            spike.push(pool.alloc(random.usize(8 * MIB..16 * scale * MIB))?);
            if random.bool() {
                spike.swap_remove(random.usize(..spike.len()));
            }
            results.push(pool.alloc(random.usize(KIB..64 * scale * KIB))?);
        }
        drop(spike);
        let (reserved, released) = (pool.reserved(), pool.trim()?);
        assert!(released >= reserved / 4 * 3, "{released} of {reserved} by {growth:?}");
    }
    Ok(())
}

#[test]
fn a_limit_gets_idle_segments_from_behind_many_busy_ones() -> Result<()> {
    let sim = Sim::builder().address_only().build()?;
    let builder = on_device(&sim, Growth::Segments).limit(moorage::ByteSize(100 * MIB));
    let (pool, stream) = (builder.patience(std::time::Duration::ZERO).build()?, sim.stream()?);
    let idle = [pool.alloc(10 * MIB)?, pool.alloc(10 * MIB)?];
    drop((Vec::from_iter((0..40).map(|_| filled(&pool, 2 * MIB, 1, &stream))), idle));
    assert_eq!(pool.alloc(20 * MIB)?.len(), 20 * MIB);
    assert!(sim.finish_all());
    Ok(())
}

#[test]
fn the_largest_request_is_refused_beside_a_large_buffer() -> Result<()> {
    for growth in MODES {
        let pool = pool(growth)?;
        let _live = pool.alloc(2 * MIB)?;
        assert!(pool.alloc(usize::MAX).is_err());
    }
    Ok(())
}
