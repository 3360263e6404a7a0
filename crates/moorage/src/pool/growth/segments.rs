//! Growth by segments: separate chunks, each registered once. No buffer spans two.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result, round_up};
use crate::memory::{Chunk, Source};
use crate::pool::engine::Shared;
use crate::pool::engine::lease::Record;
use crate::pool::growth::accounts::Shortage;
use crate::pool::growth::grid::Grid;
use crate::pool::heap::{Heap, Need};
use crate::region::{Domains, Region};

const SMALLEST_SEGMENT: usize = 2 << 20;

pub(in crate::pool) struct Segments {
    pub(in crate::pool) source: Arc<dyn Source>,
    pub(in crate::pool) domains: Domains,
    pub(in crate::pool) sizing: Sizing,
}

/// How large the next segment is.
pub(in crate::pool) enum Sizing {
    /// In proportion to what the pool has.
    Adaptive,
    AtLeast(usize),
    /// One buffer each.
    Exact,
    Grid(Grid),
}

impl Segments {
    /// Adds a segment, and takes `need` from its start.
    pub(in crate::pool) fn grow(
        &mut self,
        pool: &Arc<Shared>,
        need: &Need,
    ) -> Result<Box<Record>, Shortage> {
        let lead = if let Sizing::Grid(grid) = &self.sizing { grid.lead } else { 0 };
        let granularity = self.source.granularity();
        let least = round_up(need.size.saturating_add(lead), granularity)?;
        self.domains.check_size(pool.memory, least)?;
        let most = pool.ledger.room().min(self.domains.max_registration(pool.memory));
        let preferred = self.preferred_size(pool, need.size)?.min(most & !(granularity - 1));
        let preferred = round_up(preferred, granularity)?.max(least);
        let alignment = need.alignment.max(pool.alignment);
        let region = match self.obtain(pool, preferred, alignment) {
            Err(Shortage::Budget | Shortage::Driver(_)) if least < preferred => {
                self.obtain(pool, least, alignment)
            }
            outcome => outcome,
        }?;
        let span = region.span();
        let usable = match &mut self.sizing {
            Sizing::Exact => need.size,
            Sizing::Grid(grid) => grid.add_segment(span.len),
            _ => span.len,
        };
        let (start, mut heap) = ((span.address.0 + lead) as u64, pool.heap.lock()?);
        heap.segments.insert(start, Arc::new(region));
        if let Some(fresh) = &mut heap.fresh {
            fresh.extend((start..start + usable as u64).step_by(need.size));
        }
        let block = (heap.ranges.add_span(start, usable as u64))
            .and_then(|hole| heap.ranges.alloc_in(hole, start, need.size as u64))
            .map_err(crate::pool::bookkeeping)?;
        Ok(pool.issue(&mut heap, block, need))
    }

    fn preferred_size(&self, pool: &Shared, size: usize) -> Result<usize, Shortage> {
        Ok(match &self.sizing {
            Sizing::Exact => size,
            Sizing::AtLeast(least) => size.max(*least),
            Sizing::Grid(grid) => grid.next_size()?,
            Sizing::Adaptive => {
                let wanted = size.max(pool.ledger.reserved() / 16);
                wanted.checked_next_multiple_of(SMALLEST_SEGMENT).unwrap_or(size)
            }
        })
    }

    /// Allocates and registers `size` bytes, a multiple of the granularity.
    fn obtain(&self, pool: &Shared, size: usize, alignment: usize) -> Result<Region, Shortage> {
        let mut charge = pool.ledger.charge(size)?;
        pool.ledger.count_call();
        let chunk = Chunk::new(Arc::clone(&self.source), size, alignment)?;
        match Region::new(chunk, &self.domains) {
            Ok(region) => {
                charge.spend(size);
                pool.ledger.registrations.fetch_add(region.registrations().count() as u64, Relaxed);
                Ok(region)
            }
            Err(refused) => {
                pool.ledger.count_call();
                if refused.value.is_none_or(|chunk| chunk.release().is_err()) {
                    charge.spend(size);
                    pool.ledger.lost.fetch_add(size, Relaxed);
                }
                Err(refused.cause.into())
            }
        }
    }

    /// Releases idle segments, the smallest first, until `wanted` bytes are gone.
    pub(in crate::pool) fn give_back(&mut self, pool: &Shared, wanted: usize) -> Result<usize> {
        let idle = take_idle(&mut *pool.heap.lock()?, wanted);
        if let Sizing::Grid(grid) = &mut self.sizing {
            grid.blocks -= idle.iter().map(|(_, usable)| usable / grid.stride).sum::<usize>();
        }
        let regions = idle.into_iter().map(|(region, _)| (region.span().len, region));
        pool.ledger.release_each(regions, |region| {
            Arc::into_inner(region).map_or(Err(Error::Busy("a buffer")), Region::release)
        })
    }
}

/// Each comes with the bytes of it that the pool gave out.
fn take_idle(heap: &mut Heap, mut wanted: usize) -> Vec<(Arc<Region>, usize)> {
    let starts_segment = |offset| heap.segments.contains_key(&offset);
    let mut holes: Vec<_> =
        heap.ranges.holes().filter(|hole| starts_segment(hole.offset)).collect();
    holes.sort_unstable_by_key(|hole| hole.size);
    let mut idle = Vec::new();
    for hole in holes {
        if wanted > 0
            && heap.tainted(hole.offset..hole.offset + hole.size).next().is_none()
            && heap.ranges.remove_span(hole).is_ok()
        {
            wanted = wanted.saturating_sub(hole.size as usize);
            idle.extend(heap.segments.remove(&hole.offset).map(|it| (it, hole.size as usize)));
            if let Some(fresh) = &mut heap.fresh {
                fresh.retain(|block| !(hole.offset..hole.offset + hole.size).contains(block));
            }
        }
    }
    idle
}
