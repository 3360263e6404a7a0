//! Blocks in other threads' caches, or on their way between them, never make a request fail.
//!
//! Each limit is exactly what the threads can hold at once, and no pool has any patience.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::{BlockPool, Budget, Growth, PoolBuilder};
use moorage::{Buffer, ByteSize, Kind, Pool, Result};

use crate::support::*;

const THREADS: usize = 8;
const BLOCK: usize = 16 * KIB;
/// What all threads may hold together.
const LIMIT: usize = 8 * MIB;

pub(crate) fn on_threads(count: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|id| scope.spawn(move || work(id))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn many(count: usize, alloc: impl Fn() -> Result<Buffer>) -> Result<Vec<Buffer>> {
    (0..count).map(|_| alloc()).collect()
}

type Alloc = Box<dyn Fn() -> Result<Buffer> + Sync>;

/// Each kind of pool that has room for exactly [`LIMIT`] in blocks of [`BLOCK`].
fn tight_pools(thread_cache: usize) -> [Alloc; 5] {
    let (cache, limit) = (ByteSize(thread_cache), ByteSize(LIMIT));
    let pool = |builder: PoolBuilder| -> Alloc {
        let pool = builder.thread_cache(cache).patience(Duration::ZERO).build().unwrap();
        Box::new(move || pool.alloc(BLOCK))
    };
    let blocks = BlockPool::builder(Host::source(Kind::Host).unwrap(), BLOCK).thread_cache(cache);
    let blocks = blocks.quota(LIMIT / BLOCK).patience(Duration::ZERO).build().unwrap();
    [
        pool(on_host(Growth::Pages).limit(limit)),
        pool(on_host(Growth::Segments).limit(limit)),
        pool(on_host(Growth::Pages).budget(&Budget::new(limit))),
        pool(on_device(&Sim::builder().capacity(limit).build().unwrap(), Growth::Segments)),
        Box::new(move || blocks.acquire()),
    ]
}

#[test]
fn one_thread_gets_all_that_sleeping_threads_have_cached() -> Result<()> {
    for alloc in tight_pools(4 * MIB) {
        let asleep = Barrier::new(THREADS + 1);
        on_threads(THREADS + 1, |id| {
            // The repeats earn a cache its bias, which is the harder case for a visitor.
            let cache = || (0..20).try_for_each(|_| many(32, &alloc).map(drop));
            let cached = if id < THREADS { cache() } else { Ok(()) };
            asleep.wait();
            let all = many(if id == THREADS { LIMIT / BLOCK } else { 0 }, &alloc);
            asleep.wait();
            cached.and(all.map(|all| assert_disjoint(&all)))
        })?;
    }
    Ok(())
}

#[test]
fn one_thread_gets_all_that_ended_threads_left_cached() -> Result<()> {
    for alloc in tight_pools(4 * MIB) {
        let together = Barrier::new(THREADS);
        on_threads(THREADS, |_| {
            let cached = many(LIMIT / BLOCK / THREADS, &alloc).map(drop);
            together.wait();
            cached
        })?;
        assert_disjoint(&many(LIMIT / BLOCK, &alloc)?);
    }
    Ok(())
}

#[test]
fn a_limit_that_exactly_suffices_refuses_no_thread() -> Result<()> {
    // Without caches the threads meet at the heap's lock, which spreads a pool over arenas.
    for alloc in [4 * MIB, 32 * BLOCK, 0].into_iter().flat_map(tight_pools) {
        on_threads(THREADS, |id| {
            let (mut random, mut held) = (fastrand::Rng::with_seed(id as u64), Vec::new());
            for _ in 0..60 {
                held.append(&mut many(LIMIT / BLOCK / THREADS - held.len(), &alloc)?);
                thread::yield_now();
                held.truncate(random.usize(..held.len()));
            }
            Ok(())
        })?;
        assert_disjoint(&many(LIMIT / BLOCK, &alloc)?);
    }
    Ok(())
}

#[test]
fn a_producer_gets_back_all_that_its_consumers_drop() -> Result<()> {
    const PAIRS: usize = 4;
    const PARCEL: usize = LIMIT / BLOCK / PAIRS / 2;
    // The smaller cache overflows, and so sends its blocks back in bundles.
    for alloc in [4 * MIB, 40 * BLOCK].into_iter().flat_map(tight_pools) {
        on_threads(PAIRS, |_| {
            // The producer has one parcel at most, and so has the consumer.
            let (outbox, inbox) = mpsc::sync_channel(0);
            let consumer = thread::spawn(move || inbox.into_iter().for_each(drop));
            let sent = (0..60).try_for_each(|_| many(PARCEL, &alloc).map(|it| _ = outbox.send(it)));
            drop(outbox);
            consumer.join().unwrap();
            sent
        })?;
    }
    Ok(())
}

/// Keeps `share` bytes live in buffers of changing sizes, each a multiple of `unit`.
pub(crate) fn churn(pool: &Pool, share: usize, unit: usize, seed: usize) -> Result<()> {
    let (mut random, mut held) = (fastrand::Rng::with_seed(seed as u64), Vec::<Buffer>::new());
    for _ in 0..3000 {
        let left = share - held.iter().map(Buffer::len).sum::<usize>();
        match left {
            0 => drop(held.drain(random.usize(..held.len())..)),
            _ => held.push(pool.alloc(unit * random.usize(1..=left / unit))?),
        }
    }
    Ok(())
}

#[test]
fn sizes_that_keep_changing_fit_a_limit_that_exactly_suffices() -> Result<()> {
    let (page, share) = (64 * KIB, 2 * MIB);
    let builder = on_host(Growth::Pages).step(ByteSize(page)).patience(Duration::ZERO);
    let pool = builder.limit(ByteSize(THREADS * share)).build()?;
    on_threads(THREADS, |id| churn(&pool, share, page, id))?;
    assert_eq!(pool.stats().live, 0);
    Ok(())
}

#[test]
fn no_block_has_two_owners_while_another_thread_keeps_flushing_the_caches() -> Result<()> {
    const OWNERS: usize = 2;
    let pool = on_host(Growth::Pages).build()?;
    // It keeps the one page mapped, so that a trim only flushes.
    let _anchor = pool.alloc(256)?;
    let (start, is_over) = (Instant::now(), AtomicBool::new(false));
    let own = |id: u8| {
        while !is_over.load(SeqCst) {
            // Enough entries to win the bias back, so that the next flush needs the kernel.
            for _ in 0..100 {
                let mut pair = [pool.alloc(64)?, pool.alloc(64)?];
                pair[0].as_mut_slice()?.fill(2 * id);
                pair[1].as_mut_slice()?.fill(2 * id + 1);
                assert!(pair[0].as_slice()? == [2 * id; 64]);
                assert!(pair[1].as_slice()? == [2 * id + 1; 64]);
            }
        }
        Ok(())
    };
    let flush = || {
        // With optimisation, a missing barrier shows about once in this long.
        while !is_over.load(SeqCst) && start.elapsed() < Duration::from_secs(4) {
            thread::sleep(Duration::from_micros(50));
            pool.trim()?;
            let mut flushed = many(4, || pool.alloc(64))?;
            assert_disjoint(&flushed);
            flushed.iter_mut().try_for_each(|it| it.as_mut_slice().map(|it| it.fill(u8::MAX)))?;
        }
        Ok(())
    };
    on_threads(OWNERS + 1, |id| {
        let _end = SetOnDrop(&is_over);
        if id < OWNERS { own(id as u8) } else { flush() }
    })?;
    assert_eq!(pool.stats().live, 256);
    Ok(())
}

/// Stops other threads, even if this one panics.
pub(crate) struct SetOnDrop<'a>(pub(crate) &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
