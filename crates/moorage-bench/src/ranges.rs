//! The range allocator against offset-allocator and xalloc.

use std::hint::black_box;

use anyhow::{Context, Result};
use moorage_range::{Block, RangeAllocator};
use xalloc::{SysTlsf, SysTlsfRegion};

use crate::rounds::{Outcome, geometric_mean, interleave, time};
use crate::workload::{Step, Traces, UNIT, Workload};

pub(crate) trait Placer {
    type Handle;

    fn alloc(&mut self, size: u64, alignment: u32) -> Option<Self::Handle>;
    fn free(&mut self, handle: Self::Handle);
}

impl Placer for RangeAllocator {
    type Handle = Block;

    #[inline(always)]
    fn alloc(&mut self, size: u64, alignment: u32) -> Option<Block> {
        if alignment == 1 { self.alloc(size) } else { self.alloc_aligned(size, alignment.into()) }
            .ok()
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        assert!(self.free(block).is_ok());
    }
}

impl Placer for SysTlsf<u64> {
    type Handle = SysTlsfRegion;

    #[inline(always)]
    fn alloc(&mut self, size: u64, _: u32) -> Option<SysTlsfRegion> {
        self.alloc(size).map(|(region, _)| region)
    }

    #[inline(always)]
    fn free(&mut self, region: SysTlsfRegion) {
        // SAFETY: the region came from this allocator.
        unsafe { self.dealloc_unchecked(region) };
    }
}

/// It counts in 32 bits, so its units are at least 256 bytes. It aligns by allocating more.
struct Offsets {
    inner: offset_allocator::Allocator,
    shift: u32,
}

impl Offsets {
    fn new(capacity: u64, work: &Workload) -> Self {
        let shift = (capacity.ilog2() + 1).saturating_sub(32).max(UNIT.ilog2());
        let nodes = 2 * work.slots as u32 + 16;
        Self {
            inner: offset_allocator::Allocator::with_max_allocs((capacity >> shift) as u32, nodes),
            shift,
        }
    }
}

impl Placer for Offsets {
    type Handle = offset_allocator::Allocation;

    #[inline(always)]
    fn alloc(&mut self, size: u64, alignment: u32) -> Option<Self::Handle> {
        let padded = size + u64::from(alignment).saturating_sub(UNIT);
        self.inner.allocate(((padded - 1) >> self.shift) as u32 + 1)
    }

    #[inline(always)]
    fn free(&mut self, allocation: Self::Handle) {
        self.inner.free(allocation);
    }
}

#[inline(never)]
fn run<P: Placer>(placer: &mut P, slots: &mut [Option<P::Handle>], steps: &[Step]) -> Option<()> {
    for step in steps {
        let slot = &mut slots[step.slot as usize];
        match slot.take() {
            Some(handle) => placer.free(handle),
            None => *slot = Some(placer.alloc(step.size, step.alignment)?),
        }
    }
    Some(())
}

/// Nanoseconds for each allocation and its free.
pub(crate) fn time_workload<P: Placer>(placer: &mut P, work: &Workload) -> Result<f64> {
    let mut slots: Vec<_> = (0..work.slots).map(|_| None).collect();
    let timed = run(placer, &mut slots, &work.setup).context("out of space").and_then(|()| {
        time(work.repeats() * work.steps.len() / 2, || {
            (0..work.repeats())
                .try_for_each(|_| run(placer, black_box(&mut slots), &work.steps))
                .context("out of space")
        })
    });
    slots.into_iter().flatten().for_each(|handle| placer.free(handle));
    timed
}

/// The smallest capacity that works, found by bisection, over the peak of live bytes.
fn capacity<P: Placer>(work: &Workload, make: impl Fn(u64) -> P) -> f64 {
    let (mut fails, mut works) = (work.peak_live - 1, roomy(work));
    while works - fails > work.peak_live / 2000 + 1 {
        let middle = fails.midpoint(works);
        let (mut placer, mut slots) = (make(middle), Vec::from_iter((0..work.slots).map(|_| None)));
        match [&work.setup, &work.steps]
            .into_iter()
            .try_for_each(|it| run(&mut placer, &mut slots, it))
        {
            Some(()) => works = middle,
            None => fails = middle,
        }
    }
    works as f64 / work.peak_live as f64
}

pub(crate) fn roomy(work: &Workload) -> u64 {
    2 * work.peak_live + 2 * UNIT * work.slots as u64
}

fn race(work: &Workload) -> Result<[f64; 3]> {
    let (mut ours, mut offsets) =
        (RangeAllocator::new(roomy(work)), Offsets::new(roomy(work), work));
    let mut tlsf = SysTlsf::new(roomy(work));
    interleave([
        &mut || time_workload(&mut ours, work),
        &mut || time_workload(&mut offsets, work),
        &mut || time_workload(&mut tlsf, work),
    ])
}

fn against_faster([ours, offsets, tlsf]: [f64; 3]) -> Outcome {
    Outcome::new(
        if offsets < tlsf { "offset-allocator" } else { "xalloc" },
        [ours, offsets.min(tlsf)],
    )
}

pub(crate) fn on_traces(Traces(traces): &Traces) -> Result<Outcome> {
    let times = traces.iter().map(race).collect::<Result<Vec<_>>>()?;
    let means = [0, 1, 2].map(|contender| geometric_mean(times.iter().map(|it| it[contender])));
    let ours = geometric_mean(traces.iter().map(|work| capacity(work, RangeAllocator::new)));
    let theirs = traces.iter().map(|work| match means[1] < means[2] {
        true => capacity(work, |size| Offsets::new(size, work)),
        false => capacity(work, SysTlsf::new),
    });
    Ok(against_faster(means).with("capacity", ours).with("peer_capacity", geometric_mean(theirs)))
}

pub(crate) fn churn(live: usize) -> Result<Outcome> {
    race(&Workload::churn(live, &[1])).map(against_faster)
}

pub(crate) fn aligned() -> Result<Outcome> {
    let work = &Workload::churn(10_000, &[256, 4 << 10, 64 << 10, 2 << 20]);
    let (mut ours, mut offsets) =
        (RangeAllocator::new(roomy(work)), Offsets::new(roomy(work), work));
    let times = interleave([&mut || time_workload(&mut ours, work), &mut || {
        time_workload(&mut offsets, work)
    }])?;
    Ok(Outcome::new("offset-allocator", times)
        .with("capacity", capacity(work, RangeAllocator::new))
        .with("peer_capacity", capacity(work, |size| Offsets::new(size, work))))
}
