//! The passes over all of a heap's free bytes. Only statistics, failures and long waits need them.

use std::ops::Range;

use super::Heap;
use super::gaps::run_of;
use super::marks::Mark;
use super::pending::{Cause, Holder};
use crate::stream::State;

/// A heap's bytes, by what they wait for.
pub(in crate::pool) struct Tally {
    pub(in crate::pool) pending: usize,
    pub(in crate::pool) quarantined: usize,
    pub(in crate::pool) largest_gap: usize,
}

impl<K: Clone> Heap<K> {
    pub(in crate::pool) fn free_runs(&self) -> impl Iterator<Item = Range<u64>> {
        self.space.holes().map(|it| run_of(it.hole)).chain(self.space.idle_segments())
    }

    /// Constant time, unless free bytes have marks. Then it is linear in the holes, and `note` is told
    /// what holds those bytes.
    pub(in crate::pool) fn tally(&self, mut note: impl FnMut(Holder, usize)) -> Tally {
        let (pending, quarantined) = (self.pending.bytes(), self.pending.quarantined());
        if self.marks.is_empty() {
            return Tally { pending, quarantined, largest_gap: self.space.largest_free() as usize };
        }
        let mut tally = Tally { pending, quarantined, largest_gap: 0 };
        let size_of = |run: Range<u64>| (run.end - run.start) as usize;
        for run in self.free_runs() {
            for (marked, mark) in self.marks.within(run.clone()) {
                let (size, point) = (size_of(marked), mark.obstacle(None));
                if mark.state() == State::Failed {
                    tally.quarantined += size;
                    note(Holder::Quarantine(Cause::Stream), size);
                } else {
                    tally.pending += size;
                    note(Holder::Stream(&point.unwrap_or(mark.any_point()).timeline), size);
                }
            }
            tally.largest_gap =
                self.marks.idle_parts(run).map(size_of).fold(tally.largest_gap, usize::max);
        }
        tally
    }

    /// Tells `note` what holds the pending and quarantined bytes that a tally does not name. Linear in
    /// the blocks that await streams.
    pub(in crate::pool) fn name_holders_of_blocks(&self, note: impl FnMut(Holder, usize)) {
        self.pending.name_holders(note);
    }

    /// The bytes that no wait will free.
    pub(in crate::pool) fn unavailable(&self) -> usize {
        self.issued + self.pending.quarantined()
    }

    /// The bytes in quarantine, but for those whose stream nobody has yet seen to fail.
    pub(in crate::pool) fn quarantined(&self) -> usize {
        self.pending.quarantined()
    }

    /// The pending bytes that only a peer can free. Linear in the blocks that await tickets.
    pub(in crate::pool) fn stranded(&self) -> usize {
        self.pending.stranded()
    }

    /// The pending bytes that wait for one ticket, though another of their fences has failed. Linear too.
    pub(in crate::pool) fn doomed(&self) -> usize {
        self.pending.doomed()
    }

    /// Forgets the marks under live blocks, so that every awaited stream really holds back memory.
    pub(in crate::pool) fn forget_stale_marks(&mut self) {
        if self.marks.is_empty() {
            return self.pending.forget_marks();
        }
        let on_free_bytes = self.free_runs().flat_map(|run| self.marks.within(run));
        let kept: Vec<(_, Mark)> = on_free_bytes.map(|(run, mark)| (run, mark.clone())).collect();
        self.marks.clear();
        self.pending.forget_marks();
        kept.into_iter().for_each(|(run, mark)| self.set_mark(run, mark));
    }

    /// Takes the holes of the segment that has `address` out of the heap for good.
    pub(in crate::pool) fn quarantine_holes_of_segment(&mut self, address: u64) {
        let segment = self.space.segment_at(address).unwrap_or_default();
        let holes = self.space.holes().filter(|it| segment.contains(&it.hole.offset));
        for hole in holes.collect::<Vec<_>>() {
            if self.space.alloc_in(hole, run_of(hole.hole)).is_some() {
                self.pending.quarantine(hole.hole.size as usize, Cause::Driver);
            }
        }
    }

    /// Takes the free bytes that a failed stream may touch out of the heap for good.
    pub(super) fn quarantine_failed_marks(&mut self) {
        let failed_in = |heap: &Self, run| {
            let failed = heap.marks.within(run).filter(|(_, mark)| mark.state() == State::Failed);
            failed.map(|(marked, _)| marked).collect::<Vec<_>>()
        };
        let spoiled =
            self.space.idle_segments().filter(|it| !failed_in(self, it.clone()).is_empty());
        for segment in spoiled.collect::<Vec<_>>() {
            self.space.open_segment(segment.start, false);
        }
        for hole in self.space.holes().collect::<Vec<_>>() {
            for run in failed_in(self, run_of(hole.hole)).into_iter().rev() {
                if self.space.alloc_in(hole, run.clone()).is_some() {
                    self.pending.quarantine((run.end - run.start) as usize, Cause::Stream);
                }
            }
        }
        self.forget_stale_marks();
    }
}
