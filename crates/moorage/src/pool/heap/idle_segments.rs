//! The segments that have no block.
//!
//! They are kept apart from the holes, so that a pool chooses which one a request may open, and can
//! give them back without a search.

use std::collections::BTreeSet;
use std::ops::Range;

/// Who may open an idle segment, and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    /// Anyone.
    Common,
    /// Requests of about the size for which it was made.
    Sized,
    /// A loop added it, as its `n`th, and opens it only where all else has failed. Its next pass then
    /// places everything as this one did, and so needs no more memory.
    Late(u64),
}

/// The rank, the size and the start of each.
#[derive(Default)]
pub(super) struct IdleSegments(BTreeSet<(Rank, u64, u64)>);

fn run_of(&(_, size, start): &(Rank, u64, u64)) -> Range<u64> {
    start..start + size
}

impl IdleSegments {
    pub(super) fn insert(&mut self, rank: Rank, run: &Range<u64>) {
        self.0.insert((rank, run.end - run.start, run.start));
    }

    pub(super) fn remove(&mut self, rank: Rank, run: &Range<u64>) {
        self.0.remove(&(rank, run.end - run.start, run.start));
    }

    pub(super) fn all(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(run_of)
    }

    /// Those of one rank that have `size` or more, from the smallest up.
    pub(super) fn of_rank(
        &self,
        rank: Rank,
        size: u64,
    ) -> impl DoubleEndedIterator<Item = Range<u64>> {
        self.0.range((rank, size, 0)..=(rank, u64::MAX, u64::MAX)).map(run_of)
    }

    /// The late ones, in the order in which they were added.
    pub(super) fn late(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.range((Rank::Late(0), 0, 0)..).map(run_of)
    }

    pub(super) fn remove_late(&mut self) -> Vec<Range<u64>> {
        self.0.split_off(&(Rank::Late(0), 0, 0)).iter().map(run_of).collect()
    }
}
