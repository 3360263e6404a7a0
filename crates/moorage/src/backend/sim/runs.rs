//! A set of addresses, kept as runs.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::memory::Span;

/// Disjoint runs, each with a tag. Neighbours merge if their tags are equal.
#[derive(Debug, Default)]
pub(super) struct Runs {
    /// The end and the tag of each run, by its start.
    runs: BTreeMap<usize, (usize, u64)>,
}

impl Runs {
    /// Adds a range that is not empty, and none of which is in the set. Returns its run.
    pub(super) fn insert(&mut self, mut range: Range<usize>, tag: u64) -> Range<usize> {
        let like = |(run, other): (Range<usize>, u64)| (other == tag).then_some(run);
        if let Some(before) = range.start.checked_sub(1).and_then(|at| self.at(at)).and_then(like) {
            range.start = before.start;
        }
        if let Some(after) = self.at(range.end).and_then(like) {
            self.runs.remove(&after.start);
            range.end = after.end;
        }
        self.runs.insert(range.start, (range.end, tag));
        range
    }

    /// Takes out whatever lies in `range`, and returns the pieces.
    pub(super) fn remove(&mut self, range: Range<usize>) -> Vec<Range<usize>> {
        let met: Vec<_> = self.meeting(range.clone()).collect();
        let mut pieces = Vec::new();
        for (run, tag) in met {
            self.runs.remove(&run.start);
            for rest in [run.start..range.start, range.end..run.end] {
                if !rest.is_empty() {
                    self.runs.insert(rest.start, (rest.end, tag));
                }
            }
            pieces.push(common(&run, &range));
        }
        pieces
    }

    /// How many addresses of `range` are in the set.
    pub(super) fn count(&self, range: Range<usize>) -> usize {
        self.meeting(range.clone()).map(|(run, _)| common(&run, &range).len()).sum()
    }

    /// The run that holds `address`.
    pub(super) fn at(&self, address: usize) -> Option<(Range<usize>, u64)> {
        let (&start, &(end, tag)) = self.runs.range(..=address).next_back()?;
        (address < end).then_some((start..end, tag))
    }

    fn meeting(&self, range: Range<usize>) -> impl Iterator<Item = (Range<usize>, u64)> {
        let below = self.runs.range(..range.end).rev();
        below
            .map(|(&start, &(end, tag))| (start..end, tag))
            .take_while(move |(run, _)| !common(run, &range).is_empty())
    }
}

fn common(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// The addresses of a span, cut short if it would wrap.
pub(super) fn range_of(span: Span) -> Range<usize> {
    span.address.0..span.address.0.saturating_add(span.len)
}

pub(super) fn overlap(a: Span, b: Span) -> bool {
    !common(&range_of(a), &range_of(b)).is_empty()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Runs;

    proptest! {
        #[test]
        fn agrees_with_a_tag_for_each_address(
            steps in prop::collection::vec((0..48_usize, 1..16_usize, 0..3_u64), 0..40),
        ) {
            let (mut runs, mut model) = (Runs::default(), [None; 64]);
            for (start, len, tag) in steps {
                let range = start..start + len;
                let held = model[range.clone()].iter().flatten().count();
                prop_assert_eq!(runs.count(range.clone()), held);
                let removed: usize = runs.remove(range.clone()).into_iter().map(|r| r.len()).sum();
                prop_assert_eq!(removed, held);
                model[range.clone()].fill((tag > 0).then_some(tag));
                if tag > 0 {
                    runs.insert(range, tag);
                }
                for (address, &tag) in model.iter().enumerate() {
                    prop_assert_eq!(runs.at(address).map(|(_, tag)| tag), tag);
                }
                let merged = model.chunk_by(|a, b| a == b).filter(|run| run[0].is_some()).count();
                prop_assert_eq!(runs.runs.len(), merged);
            }
        }
    }
}
