//! The pool against the fastest of snmalloc, mimalloc and jemalloc, on patterns of sizes and threads.
//!
//! No byte of a block is touched by the benchmark.

use std::ffi::c_void;
use std::hint::black_box;
use std::ops::RangeInclusive;
use std::ptr::NonNull;

use anyhow::{Context, Result};
use libmimalloc_sys::{mi_free, mi_malloc};
use moorage::backend::host::Host;
use moorage::{Buffer, Kind, Pool};
use snmalloc_sys::{sn_rust_alloc, sn_rust_dealloc};
use tikv_jemalloc_sys::{free, malloc};

use crate::rounds::{Outcome, hand_over, interleave, time, time_threads};

pub(crate) const SMALL: Churn = Churn { live: 200, sizes: 256..=32 << 10, steps: 1_000_000 };
pub(crate) const MEDIUM: Churn = Churn { live: 200, sizes: 32 << 10..=1 << 20, steps: 200_000 };
const LARGE: Churn = Churn { live: 50, sizes: 1400 << 10..=16 << 20, steps: 200_000 };

pub(crate) trait Allocator: Sync {
    /// Dropping it frees.
    type Block: Send;

    fn alloc(&self, size: usize) -> Result<Self::Block>;
}

impl Allocator for Pool {
    type Block = Buffer;

    #[inline(always)]
    fn alloc(&self, size: usize) -> Result<Buffer> {
        Ok(Pool::alloc(self, size)?)
    }
}

/// Defines an [`Allocator`] over a C library's two functions, of which the second gets the size too.
macro_rules! general_allocator {
    ($name:ident, $block:ident, $malloc:expr, $free:expr) => {
        struct $name;
        struct $block(NonNull<c_void>, usize);

        // SAFETY: the library frees on any thread.
        unsafe impl Send for $block {}

        impl Allocator for $name {
            type Block = $block;

            #[inline(always)]
            fn alloc(&self, size: usize) -> Result<$block> {
                // SAFETY: any size may be asked for.
                let start = NonNull::new(unsafe { $malloc(size) }).context("out of memory")?;
                Ok($block(start, size))
            }
        }

        impl Drop for $block {
            #[inline(always)]
            fn drop(&mut self) {
                // SAFETY: the block came from this library, and is freed once.
                unsafe { $free(self.0.as_ptr(), self.1) };
            }
        }
    };
}

// The `malloc` that snmalloc-sys declares is the C library's, so this takes its other entry points.
general_allocator!(Snmalloc, SnmallocBlock, |size| sn_rust_alloc(16, size), |start, size| {
    sn_rust_dealloc(start, 16, size)
});
general_allocator!(Mimalloc, MimallocBlock, mi_malloc, |start, _| mi_free(start));
general_allocator!(Jemalloc, JemallocBlock, malloc, |start, _| free(start));

pub(crate) trait Pattern {
    /// Nanoseconds for each allocation and its free.
    fn time(&self, allocator: &impl Allocator) -> Result<f64>;
}

fn host_pool() -> Result<Pool> {
    Ok(Pool::builder(Host::source(Kind::Host)?).build()?)
}

pub(crate) fn against_fastest(pattern: impl Pattern) -> Result<Outcome> {
    let pool = host_pool()?;
    let [ours, theirs @ ..] = interleave([
        &mut || pattern.time(&pool),
        &mut || pattern.time(&Snmalloc),
        &mut || pattern.time(&Mimalloc),
        &mut || pattern.time(&Jemalloc),
    ])?;
    let peers = ["snmalloc", "mimalloc", "jemalloc"].into_iter().zip(theirs);
    let (peer, fastest) = peers.min_by(|a, b| a.1.total_cmp(&b.1)).context("no peer")?;
    Ok(Outcome::new(peer, [ours, fastest]))
}

/// General allocators go to the kernel at these sizes, so the peer is a pool for each thread.
pub(crate) fn large_churn_on_two_threads() -> Result<Outcome> {
    let (steps, shared, apart) = (LARGE.on(2), host_pool()?, [host_pool()?, host_pool()?]);
    let times =
        interleave([&mut || steps.time(&shared), &mut || steps.time_on(|thread| &apart[thread])])?;
    Ok(Outcome::new("a pool for each thread", times))
}

/// 4 KiB, again and again.
pub(crate) struct Pair;

impl Pattern for Pair {
    fn time(&self, allocator: &impl Allocator) -> Result<f64> {
        const PAIRS: usize = 2_000_000;
        time(PAIRS, || {
            for _ in 0..PAIRS {
                drop(black_box(allocator.alloc(black_box(4096))?));
            }
            Ok(())
        })
    }
}

/// Keeps `live` blocks, and replaces a random one with a log-uniform size.
pub(crate) struct Churn {
    live: usize,
    sizes: RangeInclusive<usize>,
    steps: usize,
}

/// For each thread, the slot and the size of each step.
pub(crate) struct ChurnSteps(usize, Vec<Vec<(u32, u32)>>);

impl Churn {
    pub(crate) fn on(self, threads: u64) -> ChurnSteps {
        let (least, most) = (*self.sizes.start() as f64, *self.sizes.end() as f64);
        let steps_of = |thread| {
            let mut random = fastrand::Rng::with_seed(thread + 1);
            let step = |_| {
                let size = least * (most / least).powf(random.f64());
                (random.u32(..self.live as u32), size as u32)
            };
            (0..self.steps).map(step).collect()
        };
        ChurnSteps(self.live, (0..threads).map(steps_of).collect())
    }
}

impl Pattern for ChurnSteps {
    fn time(&self, allocator: &impl Allocator) -> Result<f64> {
        self.time_on(|_| allocator)
    }
}

impl ChurnSteps {
    fn time_on<'a, A: Allocator + 'a>(
        &self,
        allocator_of: impl Fn(usize) -> &'a A + Sync,
    ) -> Result<f64> {
        let Self(live, threads) = self;
        time_threads(threads.len(), threads[0].len(), |thread| {
            let allocator = allocator_of(thread);
            let mut slots = Vec::from_iter((0..*live).map(|_| None));
            for &(slot, size) in &threads[thread] {
                let slot = &mut slots[slot as usize];
                drop(slot.take());
                *slot = Some(allocator.alloc(size as usize)?);
            }
            Ok(())
        })
    }
}

/// 2000 blocks of 16 KiB, dropped in the order in which they came.
pub(crate) struct Burst;

impl Pattern for Burst {
    fn time(&self, allocator: &impl Allocator) -> Result<f64> {
        let (rounds, count) = (250, 2000);
        let mut blocks = Vec::with_capacity(count);
        time(rounds * count, || {
            for _ in 0..rounds {
                for _ in 0..count {
                    blocks.push(allocator.alloc(black_box(16 << 10))?);
                }
                blocks.clear();
            }
            Ok(())
        })
    }
}

/// Batches of 8 KiB blocks, dropped on another thread.
pub(crate) struct Handoff;

impl Pattern for Handoff {
    fn time(&self, allocator: &impl Allocator) -> Result<f64> {
        hand_over(500_000, || allocator.alloc(black_box(8 << 10)), drop)
    }
}
