//! Finding room for many blocks of one size, in as few runs as possible. Only for a block pool, all of
//! whose holes are whole blocks.

use std::ops::Range;

use super::gaps::run_of;
use super::marks::Mark;
use super::run_map::size_of_run;
use super::space::ShelvedHole;
use super::{Effort, Heap, Need};

/// A batch that is short of room counts the marks again for each block that comes back.
const MOST_COUNTED_MARKS: usize = 16;

impl<K: Clone> Heap<K> {
    /// The bytes of its segments that no block has, marked ones included. Constant time.
    pub(in crate::pool) fn free_bytes(&self) -> usize {
        self.space.bytes_of_segments() - self.in_use() - self.pending.held()
    }

    /// Whether none of its memory is in use, pending or in quarantine.
    pub(in crate::pool) fn is_all_free(&self) -> bool {
        self.in_use() + self.pending.held() == 0
    }

    /// The bytes under marks that keep `need` out. Unless [stale](Self::forget_stale_marks) marks were
    /// just forgotten, some of them may not be free.
    pub(in crate::pool) fn barred_bytes(&self, need: &Need) -> usize {
        self.barred_in(0..u64::MAX, need).map(|(run, _)| size_of_run(&run)).sum()
    }

    fn barred_in(&self, run: Range<u64>, need: &Need) -> impl Iterator<Item = (Range<u64>, &Mark)> {
        self.marks.within(run).filter(|(_, mark)| mark.obstacle(need.stream).is_some())
    }

    /// If many marks keep `need` out, makes their bytes pending, so that later counts need not go
    /// through them. That is a pass over all holes.
    pub(in crate::pool) fn set_aside_if_many(&mut self, need: &Need) {
        if self.barred_in(0..u64::MAX, need).nth(MOST_COUNTED_MARKS).is_none() {
            return;
        }
        let holes = self.space.holes().map(|it| (Some(it), run_of(it.hole)));
        let free: Vec<_> = holes.chain(self.space.idle_segments().map(|run| (None, run))).collect();
        for (mut hole, run) in free {
            let barred = self.barred_in(run.clone(), need).map(|(it, mark)| (it, mark.clone()));
            // A hole's handle stands for what is above a part that was taken, so go from the bottom up.
            for (marked, mark) in barred.collect::<Vec<_>>().into_iter().rev() {
                hole = hole.or_else(|| self.space.open_segment(run.start, false));
                if let Some(place) = hole.and_then(|it| self.space.alloc_in(it, marked.clone())) {
                    self.pending.await_stream(place, size_of_run(&marked), mark, need.stream);
                    self.marks.remove(marked);
                }
            }
        }
    }

    /// The hole that fits `run` best, of those that start with as many bytes which it may have.
    pub(in crate::pool) fn hole_for(&mut self, run: &Need) -> Option<(ShelvedHole, Range<u64>)> {
        let place = self.find_unbarred(run, Effort::Thorough)?;
        self.space.undo(place).map(|it| (it, run_of(it.hole)))
    }

    /// The largest hole, or one that is nearly as large.
    pub(in crate::pool) fn largest_hole(&mut self) -> Option<(ShelvedHole, Range<u64>)> {
        self.space.open_largest().map(|it| (it, run_of(it.hole)))
    }
}
