//! The pool against jemalloc and xalloc, and the shadow pool against a hash map.

use std::collections::HashMap;
use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::typed::ShadowPool;
use moorage::{Buffer, Kind, Pool};
use xalloc::SysTlsf;

use crate::ranges::{Placer, roomy, time_workload};
use crate::rounds::{Outcome, geometric_mean, interleave, time, time_threads};
use crate::workload::{Traces, Workload};

const HITS: usize = 2_000_000;
const SIZE: usize = 4096;

fn jemalloc(size: usize) {
    // SAFETY: the block is freed once, and never touched.
    unsafe { tikv_jemalloc_sys::free(black_box(tikv_jemalloc_sys::malloc(black_box(size)))) };
}

/// Each thread first caches 256 other sizes.
fn hits(threads: usize, pair: impl Fn(usize) -> Result<()> + Sync) -> Result<f64> {
    time_threads(threads, HITS, |_| {
        (1..=256).try_for_each(|size| pair(size * 256))?;
        for _ in 0..HITS {
            pair(SIZE)?;
        }
        Ok(())
    })
}

fn jemalloc_hits(threads: usize) -> Result<f64> {
    hits(
        threads,
        #[inline(always)]
        |size| {
            jemalloc(size);
            Ok(())
        },
    )
}

fn pool_hits(pool: &Pool, threads: usize) -> Result<f64> {
    hits(
        threads,
        #[inline(always)]
        move |size| {
            black_box(pool.alloc(black_box(size))?.address());
            Ok(())
        },
    )
}

pub(crate) fn hit(threads: usize) -> Result<Outcome> {
    let pool = Pool::builder(Host::source(Kind::Host)?).build()?;
    let times = interleave([&mut || pool_hits(&pool, threads), &mut || jemalloc_hits(threads)])?;
    Ok(Outcome::new("jemalloc", times))
}

/// Each buffer is used on the stream, so it is dropped with a pending fence and reused with it.
pub(crate) fn stream_hit() -> Result<Outcome> {
    let sim = Sim::builder().build()?;
    let (pool, stream) = (Pool::builder(sim.source(Kind::Device)?).build()?, sim.stream()?);
    let ours = |size| {
        black_box(pool.alloc_on(black_box(size), &stream)?.use_on(&stream)?.as_mut_ptr::<u8>());
        Ok(())
    };
    hits(1, ours)?;
    hits(1, ours)?;
    let warm = sim.calls().total();
    let times = interleave([&mut || hits(1, ours), &mut || jemalloc_hits(1)])?;
    Ok(Outcome::new("jemalloc", times).with("driver_calls", (sim.calls().total() - warm) as f64))
}

impl Placer for Pool {
    type Handle = Buffer;

    #[inline(always)]
    fn alloc(&mut self, size: u64, _: u32) -> Option<Buffer> {
        Pool::alloc(self, size as usize).ok()
    }

    #[inline(always)]
    fn free(&mut self, buffer: Buffer) {
        drop(buffer);
    }
}

fn device_pool(growth: Growth) -> Result<Pool> {
    let source = Sim::builder().address_only().build()?.source(Kind::Device)?;
    Ok(Pool::builder(source).growth(growth).build()?)
}

/// Reserved over live at their peaks, in one run from a cold start.
fn footprint(work: &Workload, growth: Growth) -> Result<f64> {
    let (pool, mut slots) = (device_pool(growth)?, Vec::from_iter((0..work.slots).map(|_| None)));
    for step in &work.steps {
        slots[step.slot as usize] =
            (step.size > 0).then(|| pool.alloc(step.size as usize)).transpose()?;
    }
    Ok(pool.stats().peak_reserved as f64 / work.peak_live as f64)
}

pub(crate) fn on_traces(Traces(traces): &Traces) -> Result<Outcome> {
    let measure = |work: &Workload| {
        let (mut pool, mut tlsf) = (device_pool(Growth::Pages)?, SysTlsf::new(roomy(work)));
        let [ours, theirs] = interleave([&mut || time_workload(&mut pool, work), &mut || {
            time_workload(&mut tlsf, work)
        }])?;
        Ok([ours, theirs, footprint(work, Growth::Pages)?, footprint(work, Growth::Segments)?])
    };
    let figures = traces.iter().map(measure).collect::<Result<Vec<_>>>()?;
    let [ours, theirs, pages, segments] =
        [0, 1, 2, 3].map(|it| geometric_mean(figures.iter().map(|all| all[it])));
    Ok(Outcome::new("xalloc", [ours, theirs])
        .with("footprint_pages", pages)
        .with("footprint_segments", segments))
}

pub(crate) fn shadow_lookup() -> Result<Outcome> {
    const OBJECTS: usize = 100_000;
    let sim = Sim::builder().build()?;
    let pool = |kind| Pool::builder(sim.source(kind)?).build();
    let (mut shadows, stream) =
        (ShadowPool::new(pool(Kind::Device)?, pool(Kind::Pinned)?)?, sim.stream()?);
    let mut map = HashMap::new();
    for _ in 0..OBJECTS {
        let address = shadows.alloc::<[u64; 8]>(&stream)?.address();
        map.insert(address, shadows.twin(address)?.as_ptr());
    }
    let mut addresses: Vec<_> = map.keys().copied().collect();
    fastrand::Rng::with_seed(1).shuffle(&mut addresses);
    ensure!(addresses.len() == OBJECTS, "two objects share an address");
    let lookups = || addresses.iter().cycle().take(10 * OBJECTS);
    let times = interleave([
        &mut || {
            time(10 * OBJECTS, || {
                lookups().try_for_each(|&it| Ok(_ = black_box(shadows.twin(it)?.as_ptr())))
            })
        },
        &mut || {
            time(10 * OBJECTS, || {
                lookups().try_for_each(|it| Ok(_ = black_box(*map.get(it).context("lost")?)))
            })
        },
    ])?;
    Ok(Outcome::new("HashMap", times))
}
