//! Growth by pages: one range of addresses, committed where it is needed.
//!
//! The allocator's limit is the end of the committed part. A run that was given back below that
//! stays allocated, as an absent block, so the fast path never meets an uncommitted page.

use std::collections::BTreeMap;
use std::ops::Range;

use moorage_range::Block;

use crate::error::{Error, Result};
use crate::pool::engine::Shared;
use crate::pool::growth::accounts::Shortage;
use crate::pool::growth::reservation::Reserved;
use crate::pool::heap::{Heap, Need};

pub(in crate::pool) struct Pages {
    reservation: Reserved,
    range: Range<u64>,
    page: u64,
    /// Uncommitted runs below the limit: the block and the end of each, by start.
    absent: BTreeMap<u64, (Block, u64)>,
}

/// A run of addresses that no buffer has.
struct Vacancy {
    range: Range<u64>,
    committed: bool,
}

fn size_of_run(run: &Range<u64>) -> usize {
    (run.end - run.start) as usize
}

impl Pages {
    pub(in crate::pool) fn new(reservation: Reserved, size: usize, page: usize) -> Self {
        let base = reservation.address.0 as u64;
        let range = base..base + size as u64;
        Self { reservation, range, page: page as u64, absent: BTreeMap::new() }
    }

    pub(in crate::pool) fn base(&self) -> u64 {
        self.range.start
    }

    /// Commits the fewest pages that make a hole for `need`.
    pub(in crate::pool) fn grow(&mut self, pool: &Shared, need: &Need) -> Result<(), Shortage> {
        let vacancies = self.vacancies(&*pool.heap.lock()?);
        let runs = self.cheapest(&vacancies, need).ok_or_else(|| Error::Exhausted {
            call: "placing a buffer in the pool's address range",
            requested: need.size,
            detail: format!("the range has {} bytes", size_of_run(&self.range)),
        })?;
        let mut charge = pool.ledger.charge(runs.iter().map(size_of_run).sum())?;
        for run in runs {
            pool.ledger.count_call();
            // SAFETY: the run is absent or above the limit, and the growth lock keeps it so.
            unsafe { self.reservation.live()?.commit(self.offset_of(&run), size_of_run(&run)) }?;
            charge.spend(size_of_run(&run));
            self.admit(&mut *pool.heap.lock()?, run).map_err(crate::pool::bookkeeping)?;
        }
        Ok(())
    }

    fn offset_of(&self, run: &Range<u64>) -> usize {
        (run.start - self.range.start) as usize
    }

    /// In address order. Holes matter only where they touch uncommitted pages.
    fn vacancies(&self, heap: &Heap) -> Vec<Vacancy> {
        let holes: Vec<_> = match self.absent.is_empty() {
            true => vec![heap.ranges.top()],
            false => heap.ranges.holes().collect(),
        };
        let free = holes.iter().map(|hole| (hole.offset..hole.offset + hole.size, true));
        let absent = self.absent.iter().map(|(&start, &(_, end))| (start..end, false));
        let mut all: Vec<_> = (free.chain(absent))
            .chain([(heap.ranges.limit()..self.range.end, false)])
            .filter(|(range, _)| !range.is_empty())
            .map(|(range, committed)| Vacancy { range, committed })
            .collect();
        all.sort_unstable_by_key(|vacancy| vacancy.range.start);
        all
    }

    /// The runs to commit. Among equals it takes the shortest stretch, as best fit would.
    fn cheapest(&self, vacancies: &[Vacancy], need: &Need) -> Option<Vec<Range<u64>>> {
        let (size, alignment) = (need.size as u64, need.alignment as u64);
        let stretches = vacancies.chunk_by(|lower, upper| lower.range.end == upper.range.start);
        let candidates = stretches.flat_map(|stretch| {
            let bounds = stretch[0].range.start..stretch[stretch.len() - 1].range.end;
            let length = size_of_run(&bounds);
            let starts = stretch.iter().flat_map(move |Vacancy { range, committed }| {
                let flush_with_end = range.end.checked_sub(size).filter(|_| *committed);
                let from_end = flush_with_end.map(|start| start & !(alignment - 1));
                [range.start.checked_next_multiple_of(alignment), from_end]
            });
            (starts.flatten())
                .filter_map(move |start| Some(start..start.checked_add(size)?))
                .filter(move |place| bounds.start <= place.start && place.end <= bounds.end)
                .map(move |place| (self.missing(stretch, place), length))
        });
        let cost = |runs: &[Range<u64>]| runs.iter().map(size_of_run).sum::<usize>();
        candidates.min_by_key(|(runs, length)| (cost(runs), *length)).map(|(runs, _)| runs)
    }

    /// The uncommitted pages under `place`.
    fn missing(&self, stretch: &[Vacancy], place: Range<u64>) -> Vec<Range<u64>> {
        let (start, end) = (place.start & !(self.page - 1), place.end.next_multiple_of(self.page));
        let first = stretch.partition_point(|vacancy| vacancy.range.end <= start);
        (stretch[first..].iter())
            .take_while(|vacancy| vacancy.range.start < end)
            .filter(|vacancy| !vacancy.committed)
            .map(|vacancy| vacancy.range.start.max(start)..vacancy.range.end.min(end))
            .collect()
    }

    /// Makes a committed run free.
    fn admit(&mut self, heap: &mut Heap, run: Range<u64>) -> Result<(), moorage_range::Error> {
        let limit = heap.ranges.limit();
        if run.start >= limit {
            heap.ranges.set_limit(run.end)?;
            if run.start > limit {
                let skipped = heap.ranges.alloc_in(heap.ranges.top(), limit, run.start - limit)?;
                self.absent.insert(limit, (skipped, run.start));
            }
            return Ok(());
        }
        let Some((&start, &(mut block, end))) = self.absent.range(..=run.start).next_back() else {
            return Ok(());
        };
        self.absent.remove(&start);
        if start < run.start {
            self.absent.insert(start, (block, run.start));
            block = heap.ranges.split_off(block, run.start - start)?;
        }
        if run.end < end {
            self.absent.insert(run.end, (heap.ranges.split_off(block, run.end - run.start)?, end));
        }
        heap.ranges.free(block)
    }

    /// Gives back idle pages, from the smallest holes first, until `wanted` bytes are gone.
    pub(in crate::pool) fn give_back(&mut self, pool: &Shared, wanted: usize) -> Result<usize> {
        let claimed = self.claim_idle(&mut *pool.heap.lock()?, wanted);
        let claimed = claimed.into_iter().map(|(block, run)| (size_of_run(&run), (block, run)));
        let released = pool.ledger.release_each(claimed, |(block, run)| {
            // SAFETY: the pages were free and untainted, and the block keeps buffers off them.
            unsafe { self.reservation.live()?.decommit(self.offset_of(&run), size_of_run(&run)) }?;
            self.absent.insert(run.start, (block, run.end));
            Ok(())
        });
        self.retract(&mut *pool.heap.lock()?).map_err(crate::pool::bookkeeping)?;
        released
    }

    fn claim_idle(&self, heap: &mut Heap, mut wanted: usize) -> Vec<(Block, Range<u64>)> {
        heap.park_tainted();
        let mut holes: Vec<_> = heap.ranges.holes().filter(|hole| hole.size >= self.page).collect();
        holes.sort_unstable_by_key(|hole| hole.size);
        let mut claimed = Vec::new();
        for hole in holes {
            let end = (hole.offset + hole.size) & !(self.page - 1);
            let start = hole.offset.next_multiple_of(self.page);
            let start = start.max(end.saturating_sub(wanted as u64) & !(self.page - 1));
            if start < end
                && heap.tainted(start..end).next().is_none()
                && let Ok(block) = heap.ranges.alloc_in(hole, start, end - start)
            {
                wanted = wanted.saturating_sub((end - start) as usize);
                claimed.push((block, start..end));
            }
        }
        claimed
    }

    /// Lowers the limit past the absent runs that touch it.
    fn retract(&mut self, heap: &mut Heap) -> Result<(), moorage_range::Error> {
        while let Some(last) = self.absent.last_entry()
            && last.get().1 == heap.ranges.limit()
        {
            let (start, (block, _)) = last.remove_entry();
            heap.ranges.free(block)?;
            heap.ranges.set_limit(start)?;
        }
        Ok(())
    }
}
