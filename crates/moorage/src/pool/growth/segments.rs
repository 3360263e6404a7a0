//! Growth by segments: separate chunks, each registered once. No buffer spans two.
//!
//! A chunk is an allocation from the driver. In a pool of pages whose keys must not overlap, it is a run
//! of pages instead, so that the pool can sleep.

use std::sync::Arc;

use super::accounts::{Accounts, Shortage};
use super::grid::Grid;
use super::headroom::spare_after;
use super::keys::ExtentRecord;
use super::paging::Paging;
use crate::error::{Error, Result, round_up};
use crate::memory::{Address, Chunk, MemoryType, Source, Span};
use crate::pool::heap::{Need, NewSegment, run_of_span};
use crate::region::{Domains, Region};

/// Drivers round to this themselves.
const SEGMENT_STEP: usize = 2 << 20;
/// A new segment adds between these shares to the segments for requests like its own.
const LEAST_GROWTH_DIVISOR: usize = 128;
const MOST_GROWTH_DIVISOR: usize = 8;
/// A remainder below this share of a segment is as good as none.
const REMAINDER_DIVISOR: usize = 64;
/// The sizes that are compared for a new segment.
const CANDIDATES: usize = 32;

pub(in crate::pool) struct Segments {
    source: Arc<dyn Source>,
    domains: Domains,
    sizing: Sizing,
    /// Where its segments come from, if they are runs of pages.
    pub(super) paging: Option<Paging>,
}

/// How large the next segment is.
pub(in crate::pool) enum Sizing {
    /// In proportion to what the pool has for such requests.
    Adaptive,
    AtLeast(usize),
    /// One buffer each.
    Exact,
    Grid(Grid),
}

/// The sizes between which the next segment may be.
#[derive(Clone, Copy)]
pub(in crate::pool) struct SegmentPlan {
    pub(in crate::pool) least: usize,
    pub(in crate::pool) preferred: usize,
}

/// A segment for requests of `size`, where those like it have `similar` bytes.
///
/// What is left over after a whole number of such requests serves only smaller ones. So this takes the
/// smallest size that leaves next to nothing, or else the one that leaves the least.
fn adaptive_size(size: usize, similar: usize) -> Option<usize> {
    let [fewest, most] = [LEAST_GROWTH_DIVISOR, MOST_GROWTH_DIVISOR]
        .map(|divisor| ((similar / divisor).max(SEGMENT_STEP) / size).max(1));
    let sized = |count: usize| {
        let segment = (count * size).checked_next_multiple_of(SEGMENT_STEP)?;
        Some(((segment - count * size) * REMAINDER_DIVISOR / segment, segment))
    };
    (fewest..=most).take(CANDIDATES).filter_map(sized).min().map(|(_, segment)| segment)
}

impl Segments {
    pub(in crate::pool) fn new(source: Arc<dyn Source>, domains: Domains, sizing: Sizing) -> Self {
        Self { source, domains, sizing, paging: None }
    }

    pub(in crate::pool) fn of_pages(paging: Paging, domains: Domains) -> Self {
        let source = Arc::clone(&paging.ranges.source);
        Self { source, domains, sizing: Sizing::Adaptive, paging: Some(paging) }
    }

    fn granularity(&self) -> usize {
        self.paging.as_ref().map_or_else(|| self.source.granularity(), |it| it.ranges.page())
    }

    /// Whether its segments differ in size, so that the choice among them matters.
    pub(in crate::pool) fn serves_any_size(&self) -> bool {
        matches!(self.sizing, Sizing::Adaptive | Sizing::AtLeast(_))
    }

    fn lead(&self) -> usize {
        if let Sizing::Grid(grid) = &self.sizing { grid.lead } else { 0 }
    }

    pub(in crate::pool) fn grant_access(&mut self, peer: MemoryType) -> Result<()> {
        match &mut self.paging {
            Some(Paging { ranges, .. }) => {
                // Only a range can say whether the driver allows it.
                let probe = ranges.reserve(ranges.page())?;
                let granted = ranges.grant_access(peer);
                ranges.release_if_empty(probe.start);
                granted
            }
            None if self.source.is_alive() => self.source.grant_access(peer),
            None => Err(Error::ShutDown),
        }
    }

    /// The most bytes in a segment that all its domains take.
    pub(in crate::pool) fn largest(&self) -> usize {
        self.domains.max_registration(self.source.memory_type()) & !(self.granularity() - 1)
    }

    /// If `need` is a reserve that is not to be one segment, the most bytes of it in each.
    pub(in crate::pool) fn part_for(&self, need: &Need) -> Option<usize> {
        let most = self.largest();
        let part = match &self.sizing {
            _ if !need.is_reserve => None,
            Sizing::Exact => None,
            Sizing::Grid(grid) => Some(grid.most_in_segment_of(most)),
            _ => Some(most & !(need.alignment - 1)).filter(|_| need.size > most),
        };
        part.filter(|&part| part > 0)
    }

    /// What a reserve of `size` lacks, before idle segments are counted.
    pub(in crate::pool) fn missing_of(&self, size: usize) -> Result<usize> {
        if let Sizing::Grid(grid) = &self.sizing { grid.missing_of(size) } else { Ok(size) }
    }

    /// How a block pool should add at least `missing` bytes of blocks: how many in all, and at most how
    /// many in each segment.
    pub(in crate::pool) fn plan_blocks(&self, missing: usize) -> Result<(usize, usize), Shortage> {
        let Sizing::Grid(grid) = &self.sizing else { return Ok((missing, self.largest())) };
        Ok((grid.growth_for(missing)?, grid.most_in_segment_of(self.largest()).max(grid.stride)))
    }

    /// Fails if the source is known to lack the room for `size` more bytes.
    pub(in crate::pool) fn check_headroom(&self, size: usize) -> Result<()> {
        spare_after(&*self.source, size).map(drop)
    }

    /// Allocates and registers a segment for `size` bytes of a reserve.
    pub(in crate::pool) fn obtain_part(
        &mut self,
        size: usize,
        alignment: usize,
        accounts: &Accounts,
    ) -> Result<NewSegment<Arc<Region>>, Shortage> {
        let len = round_up(size.saturating_add(self.lead()), self.granularity())?;
        let region = self.allocate(len, alignment, accounts)?;
        Ok(self.segment_of(region, size, None))
    }

    /// `similar` is the bytes of the segments that were made for requests of about this size.
    pub(in crate::pool) fn plan(
        &self,
        need: &Need,
        similar: usize,
    ) -> Result<SegmentPlan, Shortage> {
        let (granularity, memory) = (self.granularity(), self.source.memory_type());
        let least = round_up(need.size.saturating_add(self.lead()), granularity)?;
        self.domains.check_size(memory, least)?;
        let preferred = match &self.sizing {
            Sizing::Exact => least,
            Sizing::AtLeast(step) => least.max(*step),
            Sizing::Grid(grid) => grid.next_size()?,
            Sizing::Adaptive => adaptive_size(need.size, similar).unwrap_or(least),
        };
        Ok(SegmentPlan { least, preferred: preferred.min(self.domains.max_registration(memory)) })
    }

    /// Allocates and registers a segment, as large as the plan prefers if the limits allow.
    pub(in crate::pool) fn obtain(
        &mut self,
        need: &Need,
        SegmentPlan { least, preferred }: SegmentPlan,
        alignment: usize,
        accounts: &Accounts,
    ) -> Result<NewSegment<Arc<Region>>, Shortage> {
        let granularity = self.granularity();
        let most = accounts.room().min(self.domains.max_registration(self.source.memory_type()));
        let preferred = round_up(preferred.min(most & !(granularity - 1)), granularity)?.max(least);
        let region = match self.allocate(preferred, alignment, accounts) {
            Err(Shortage::Budget | Shortage::Driver(_)) if least < preferred => {
                self.allocate(least, alignment, accounts)
            }
            outcome => outcome,
        }?;
        Ok(self.segment_of(region, need.size, Some(need.size).filter(|_| !need.is_reserve)))
    }

    /// What the heap gets of a new region, which was allocated for `size` bytes.
    fn segment_of(
        &mut self,
        region: Region,
        size: usize,
        made_for: Option<usize>,
    ) -> NewSegment<Arc<Region>> {
        let (start, len) = ((region.span().address.0 + self.lead()) as u64, region.span().len);
        let (usable, made_for) = match &mut self.sizing {
            Sizing::Adaptive => (len, made_for),
            Sizing::AtLeast(step) => (len, made_for.filter(|size| size > step)),
            Sizing::Exact => (size, None),
            Sizing::Grid(grid) => (grid.add_segment(len), None),
        };
        NewSegment { run: start..start + usable as u64, key: Arc::new(region), made_for }
    }

    /// `size` is a multiple of the granularity.
    fn allocate(
        &mut self,
        size: usize,
        alignment: usize,
        accounts: &Accounts,
    ) -> Result<Region, Shortage> {
        if let Some(paging) = &mut self.paging {
            let address = Address(paging.map_segment(size, alignment, accounts)?.start as usize);
            let span = Span { address, len: size, memory: self.source.memory_type() };
            // SAFETY: it has no domain, since sleep replaces the keys. So nothing reaches the span.
            return Ok(unsafe { Region::borrow(span, &Domains::new()) }?);
        }
        let mut charge = accounts.charge(size)?;
        accounts.count_call();
        let chunk = Chunk::new(Arc::clone(&self.source), size, alignment)?;
        match Region::new(chunk, &self.domains) {
            Ok(region) => {
                charge.spend(size);
                accounts.count_registrations(region.registrations().count());
                if !self.domains.is_empty() {
                    accounts.extents.insert(ExtentRecord::of(&region, true));
                }
                Ok(region)
            }
            Err(refused) => {
                accounts.count_call();
                if refused.value.is_none_or(|chunk| chunk.release().is_err()) {
                    charge.spend(size);
                    accounts.lose(size);
                }
                Err(refused.cause.into())
            }
        }
    }

    /// Releases segments that have left the heap, each with the bytes of it that the heap had.
    pub(in crate::pool) fn release(
        &mut self,
        idle: Vec<(Arc<Region>, usize)>,
        accounts: &Accounts,
    ) -> Result<usize> {
        if let Sizing::Grid(grid) = &mut self.sizing {
            grid.blocks -= idle.iter().map(|(_, usable)| usable / grid.stride).sum::<usize>();
        }
        if let Some(paging) = &mut self.paging {
            let runs = idle.iter().map(|(region, _)| run_of_span(region.span()));
            let runs: Vec<_> = runs.map(|run| (paging.ranges.reserved_in(&run), run)).collect();
            // SAFETY: each is a segment of these pages that has no block and no mark.
            return accounts
                .release_each(runs, |run| unsafe { paging.unmap_segment(&run, accounts) });
        }
        let regions = idle.into_iter().map(|(region, _)| (region.span().len, region));
        accounts.release_each(regions, |region| {
            accounts.extents.remove(region.generation());
            Arc::into_inner(region).map_or(Err(Error::Busy("a buffer")), Region::release)
        })
    }
}
