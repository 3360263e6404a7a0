//! Finding room for many blocks of one size, in as few runs as possible. Only for a block pool, all of
//! whose holes are whole blocks.

use std::ops::Range;

use super::gaps::run_of;
use super::run_map::size_of_run;
use super::space::ShelvedHole;
use super::{Effort, Heap, Need};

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
        let marks = self.marks.within(0..u64::MAX);
        let barred = marks.filter(|(_, mark)| mark.obstacle(need.stream).is_some());
        barred.map(|(run, _)| size_of_run(&run)).sum()
    }

    /// The hole that fits `run` best, of those that start with as many bytes which it may have.
    pub(in crate::pool) fn hole_for(&mut self, run: &Need) -> Option<(ShelvedHole, Range<u64>)> {
        loop {
            let place = self.space.alloc(run, Effort::Thorough)?;
            match self.marks.barring(place.run(run.size), run.stream) {
                Some(barring) => self.set_aside(place, run, barring),
                None => return self.space.undo(place).map(|it| (it, run_of(it.hole))),
            }
        }
    }

    /// The largest hole, or one that is nearly as large.
    pub(in crate::pool) fn largest_hole(&mut self) -> Option<(ShelvedHole, Range<u64>)> {
        self.space.open_largest().map(|it| (it, run_of(it.hole)))
    }
}
