//! How memory enters and leaves a heap: as pages, as segments, or as runs that another heap borrows.

use std::ops::Range;

use moorage_range::{Block, Hole};

use super::gaps::{Vacancy, run_of};
use super::marks::Mark;
use super::run_map::Runs;
use super::space::{Mixing, NewSegment, Place, ShelvedHole};
use super::{Effort, Heap, Need};
use crate::error::{Error, Result};
use crate::stream::Uses;

/// The holes or segments that a quick search for idle memory may look at in vain.
const PROBES: usize = 32;
/// The largest holes that are tried as the start of a larger one.
const HOLES_TO_EXTEND: usize = 4;
/// The uncommitted runs in one stretch.
const LONGEST_STRETCH: usize = 8;

/// Where a heap that grows by pages looks for a place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::pool) enum Reach {
    /// Only at the end of the committed part. Placement goes there last, so pages that are added there
    /// change nothing else: a loop's next pass is placed as this one was.
    Top,
    /// Also beside the largest holes, and in the gap that fits best.
    Promising,
    Everywhere,
}

/// Idle pages that no block can get any more, and that may be decommitted.
pub(in crate::pool) struct ClaimedPages {
    pub(in crate::pool) run: Range<u64>,
    block: Block,
}

/// Free bytes on their way from one heap to another.
pub(in crate::pool) struct MovingRun<K> {
    run: Range<u64>,
    key: Option<K>,
    marks: Vec<(Range<u64>, Mark)>,
}

/// The range allocator refuses a heap's calls only when its own records run out.
fn bookkeeping(cause: moorage_range::Error) -> Error {
    Error::invalid("pool bookkeeping", cause.to_string())
}

impl<K: Clone> Heap<K> {
    /// Places a block at `address` in memory that was just added, unless another has taken it.
    pub(in crate::pool) fn place_at(
        &mut self,
        (hole, address): (ShelvedHole, u64),
        need: &Need,
        uses: &mut Uses,
    ) -> Option<Place> {
        let place = self.space.alloc_in(hole, address..address + need.size as u64)?;
        self.inherit_or_set_aside(place, need, uses).then(|| self.count_issued(need.size))?;
        Some(place)
    }

    /// Whether the program has been just here before: with as much live, and asking for `size`.
    pub(in crate::pool) fn repeats(&mut self, size: usize) -> bool {
        self.history.repeats(size, self.issued)
    }

    /// The bytes that blocks or other heaps have.
    pub(in crate::pool) fn in_use(&self) -> usize {
        self.issued + self.lent_bytes
    }
}

/// Pages.
impl<K: Clone> Heap<K> {
    pub(in crate::pool) fn add_range(&mut self, range: Range<u64>) -> Result<()> {
        self.gaps.add_range(self.space.common_mut(), range).map_err(bookkeeping)
    }

    pub(in crate::pool) fn remove_range(&mut self, start: u64) -> Result<()> {
        self.gaps.remove_range(self.space.common_mut(), start).map_err(bookkeeping)
    }

    /// Makes pages that were just committed free, and gives the hole that has them.
    pub(in crate::pool) fn add_pages(
        &mut self,
        run: Range<u64>,
        large_pages: Vec<Range<u64>>,
    ) -> Result<ShelvedHole> {
        large_pages.into_iter().for_each(|large| self.gaps.large_pages.insert(large, ()));
        self.gaps.fill(self.space.common_mut(), run).map(ShelvedHole::common).map_err(bookkeeping)
    }

    /// Whether `run` has only a part of some large page.
    pub(in crate::pool) fn cuts_large_page(&self, run: &Range<u64>) -> bool {
        [run.start, run.end].into_iter().any(|end| self.gaps.boundary_below(end) != end)
    }

    /// Stretches of touching vacancies in which `need` could lie, once their pages are committed.
    pub(in crate::pool) fn stretches(
        &self,
        need: &Need,
        reach: Reach,
        page: u64,
    ) -> Vec<Vec<Vacancy>> {
        let ranges = self.space.common();
        let mut starts = vec![ranges.limit()];
        let aligned = (need.alignment as u64).saturating_sub(page);
        let best_gap = self.gaps.of_at_least((need.size as u64).saturating_add(aligned)).next();
        if reach == Reach::Everywhere {
            // Only a gap beside a hole can beat the best one, so look from whichever are fewer.
            if ranges.holes().nth(self.gaps.count()).is_some() {
                starts.extend(self.gaps.of_at_least(0));
            } else {
                let beside =
                    |hole: Hole| [self.gaps.ending_at(hole.offset), Some(run_of(hole).end)];
                starts.extend(ranges.holes().flat_map(beside).chain([best_gap]).flatten());
            }
        } else if reach == Reach::Promising {
            starts.extend(best_gap);
            let largest = ranges.largest_holes().take(HOLES_TO_EXTEND).chain([ranges.top()]);
            for hole in largest.filter(|hole| hole.size >= page) {
                starts.push(self.gaps.ending_at(hole.offset).unwrap_or(run_of(hole).end));
            }
        }
        starts.into_iter().map(|start| self.stretch_from(start, need)).collect()
    }

    /// The hole below the uncommitted run at `start`, that run, and what follows, as far as `need`
    /// may use it.
    fn stretch_from(&self, mut start: u64, need: &Need) -> Vec<Vacancy> {
        let usable_top = |hole: Hole| {
            let mut marks = self.marks.within(run_of(hole));
            let busy = marks.find(|(_, mark)| mark.obstacle(need.stream).is_some());
            busy.map_or(hole.offset, |(marked, _)| marked.end)..run_of(hole).end
        };
        let mut stretch = Vec::new();
        for step in 0..LONGEST_STRETCH {
            let Some((run, [below, above])) = self.gaps.at(self.space.common(), start) else {
                break;
            };
            let below = below.filter(|_| step == 0).map(usable_top).filter(|run| !run.is_empty());
            stretch.extend(below.map(|run| Vacancy { run, committed: true }));
            stretch.push(Vacancy { run, committed: false });
            let Some(above) = above.filter(|&hole| usable_top(hole) == run_of(hole)) else { break };
            stretch.push(Vacancy { run: run_of(above), committed: true });
            start = run_of(above).end;
        }
        stretch
    }

    /// Runs of whole idle pages outside `spared`, each with its hole, from the largest holes first.
    /// None has only a part of a large page.
    fn idle_pages(
        &self,
        page: u64,
        spared: &Runs,
        effort: Effort,
    ) -> impl Iterator<Item = (Hole, Range<u64>)> {
        let ranges = self.space.common();
        let large = ranges.largest_holes().take_while(move |hole| hole.size >= page);
        let mut probes = if effort == Effort::Quick { PROBES } else { usize::MAX };
        let runs_of = move |hole: Hole| {
            let runs: Vec<_> = (self.marks.idle_parts(run_of(hole)))
                .flat_map(|part| spared.outside(part))
                .map(|part| {
                    let start = self.gaps.boundary_above(part.start.next_multiple_of(page));
                    (hole, start..self.gaps.boundary_below(part.end & !(page - 1)))
                })
                .filter(|(_, run)| !run.is_empty())
                .collect();
            probes = probes.checked_sub(runs.is_empty().into())?;
            Some(runs)
        };
        std::iter::once(ranges.top()).chain(large).map_while(runs_of).flatten()
    }

    pub(in crate::pool) fn has_idle_pages(&self, page: u64, spared: &Runs, effort: Effort) -> bool {
        self.idle_pages(page, spared, effort).next().is_some()
    }

    /// Claims `wanted` bytes of idle pages outside `spared`, or as many as there are.
    pub(in crate::pool) fn claim_idle_pages(
        &mut self,
        page: u64,
        mut wanted: usize,
        spared: &Runs,
        effort: Effort,
    ) -> Vec<ClaimedPages> {
        let enough = |(hole, run): (Hole, Range<u64>)| {
            let start = run.start.max(run.end.saturating_sub(wanted as u64) & !(page - 1));
            let start = self.gaps.boundary_below(start);
            wanted = wanted.checked_sub(1)?.saturating_sub((run.end - start) as usize - 1);
            Some((hole, start..run.end))
        };
        let runs: Vec<_> = self.idle_pages(page, spared, effort).map_while(enough).collect();
        // A hole's handle stands for what is above a part that was taken, so go from the bottom up.
        let claim = |(hole, run): (Hole, Range<u64>)| {
            let block =
                self.space.common_mut().alloc_in(hole, run.start, run.end - run.start).ok()?;
            Some(ClaimedPages { run, block })
        };
        runs.into_iter().rev().filter_map(claim).collect()
    }

    /// Makes claimed pages free again.
    pub(in crate::pool) fn unclaim_pages(&mut self, pages: ClaimedPages) {
        let freed = self.space.common_mut().free(pages.block);
        debug_assert!(freed.is_ok(), "pages are claimed once");
    }

    /// Notes that claimed pages were decommitted. Without this call they are never used again.
    pub(in crate::pool) fn remove_pages(&mut self, pages: ClaimedPages) -> Result<()> {
        self.gaps.open(self.space.common_mut(), pages.block, pages.run.end).map_err(bookkeeping)
    }
}

/// Segments.
impl<K: Clone> Heap<K> {
    /// Adds a segment, and gives its hole. The caller places a block there at once.
    pub(in crate::pool) fn add_segment(
        &mut self,
        segment: NewSegment<K>,
        in_loop: bool,
    ) -> Result<ShelvedHole> {
        let start = segment.run.start;
        self.space.add_segment(segment, in_loop);
        self.space.open_segment(start, false).ok_or(bookkeeping(moorage_range::Error::Bookkeeping))
    }

    pub(in crate::pool) fn add_idle_segment(&mut self, segment: NewSegment<K>) {
        self.space.add_segment(segment, false);
    }

    /// Removes an idle segment of at least `size`. Added again, it serves any size.
    pub(in crate::pool) fn claim_idle_segment_of(&mut self, size: usize) -> Option<NewSegment<K>> {
        let is_unmarked = |run: &Range<u64>| self.marks.within(run.clone()).next().is_none();
        let start = self.space.idle_segments_of(size as u64).find(is_unmarked)?.start;
        self.space.remove_segment(start).map(|(run, key)| NewSegment { run, key, made_for: None })
    }

    /// Lets more requests into segments that are too large for them.
    pub(in crate::pool) fn allow(&mut self, mixing: Mixing) {
        self.space.allow(mixing);
    }

    /// Undoes [`allow`](Self::allow).
    pub(in crate::pool) fn sort_strictly(&mut self) {
        self.space.sort_strictly();
    }

    /// The bytes of the segments that were made for requests of about this size.
    pub(in crate::pool) fn bytes_made_for(&self, size: usize) -> usize {
        self.space.bytes_made_for(size)
    }

    fn unmarked_segments(&self, effort: Effort) -> impl Iterator<Item = Range<u64>> {
        let mut probes = if effort == Effort::Quick { PROBES } else { usize::MAX };
        let unless_marked = move |run: Range<u64>| {
            let is_marked = self.marks.within(run.clone()).next().is_some();
            probes = probes.checked_sub(is_marked.into())?;
            Some((!is_marked).then_some(run))
        };
        self.space.idle_segments().map_while(unless_marked).flatten()
    }

    pub(in crate::pool) fn has_idle_segments(&self) -> bool {
        self.unmarked_segments(Effort::Quick).next().is_some()
    }

    /// Removes idle segments of `wanted` bytes, or as many as there are. Each comes with the bytes of
    /// it in which blocks could lie.
    pub(in crate::pool) fn claim_idle_segments(
        &mut self,
        mut wanted: usize,
        effort: Effort,
    ) -> Vec<(K, usize)> {
        let size_of = |run: &Range<u64>| (run.end - run.start) as usize;
        let is_wanted = |run: &Range<u64>| {
            let left = wanted.saturating_sub(size_of(run));
            std::mem::replace(&mut wanted, left) > 0
        };
        let runs: Vec<_> = self.unmarked_segments(effort).take_while(is_wanted).collect();
        let removed = runs.into_iter().filter_map(|run| self.space.remove_segment(run.start));
        removed.map(|(run, key)| (key, size_of(&run))).collect()
    }
}

/// Runs that one heap lends to another.
impl<K: Clone> Heap<K> {
    /// Lends a run that holds a whole number of blocks for `need`: `most` of them if it can.
    pub(in crate::pool) fn lend(&mut self, need: &Need, most: usize) -> Option<MovingRun<K>> {
        let mut counts =
            std::iter::successors(Some(most), |&count| (count > 1).then_some(count / 2));
        let (place, size) = counts.find_map(|count| {
            let need = Need { size: need.size.checked_mul(count)?, is_reserve: true, ..*need };
            Some((self.find_unbarred(&need, Effort::Quick)?, need.size))
        })?;
        let run = place.run(size);
        // Each mark stays on its own bytes. A graph's would otherwise keep the whole run from a trim.
        let marks = self.marks.within(run.clone()).map(|(run, it)| (run, it.clone())).collect();
        self.marks.remove(run.clone());
        self.lent.insert(run.start, (place, run.end));
        self.lent_bytes += size;
        Some(MovingRun { key: self.key_at(run.start).cloned(), marks, run })
    }

    pub(in crate::pool) fn borrow(
        &mut self,
        MovingRun { run, key, marks }: MovingRun<K>,
    ) -> Result<()> {
        self.space.add_borrowed(run.clone(), key).map_err(bookkeeping)?;
        self.borrowed_bytes += (run.end - run.start) as usize;
        marks.into_iter().for_each(|(marked, mark)| self.set_mark(marked, mark));
        Ok(())
    }

    /// The bytes that it has borrowed and not returned.
    pub(in crate::pool) fn borrowed(&self) -> usize {
        self.borrowed_bytes
    }

    /// Returns every hole of the runs that it has borrowed from `lender`.
    pub(in crate::pool) fn return_holes(&mut self, lender: &mut Self) {
        for hole in self.space.common().holes().collect::<Vec<_>>() {
            let run = run_of(hole);
            let Some(place) = lender.recall(run.clone()) else { continue };
            let removed = self.space.remove_borrowed(hole);
            debug_assert!(removed.is_ok(), "each hole lies in a span");
            self.borrowed_bytes -= hole.size as usize;
            for (marked, mark) in self.marks.within(run.clone()) {
                lender.set_mark(marked, mark.clone());
            }
            self.marks.remove(run);
            lender.space.free(place);
        }
    }

    /// Makes a block of its own of a part of a lent run, which is then no longer lent.
    fn recall(&mut self, run: Range<u64>) -> Option<Place> {
        let (&start, &(mut place, end)) = self.lent.range(..=run.start).next_back()?;
        if run.end < end {
            self.lent.insert(run.end, (self.space.split(place, run.end)?, end));
            self.lent.insert(start, (place, run.end));
        }
        if start < run.start {
            let lower = place;
            place = self.space.split(lower, run.start)?;
            self.lent.insert(start, (lower, run.start));
        } else {
            self.lent.remove(&start);
        }
        self.lent_bytes -= (run.end - run.start) as usize;
        Some(place)
    }
}
