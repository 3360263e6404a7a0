//! A value for each of some disjoint runs of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end and the value of each run, by start.
pub(super) struct RunMap<V>(BTreeMap<u64, (u64, V)>);

impl<V> Default for RunMap<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V: Clone> RunMap<V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The run that has `address`.
    pub(super) fn get(&self, address: u64) -> Option<(Range<u64>, &V)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The runs that overlap `run`, whole and from the highest down.
    pub(super) fn overlapping(&self, run: Range<u64>) -> impl Iterator<Item = (Range<u64>, &V)> {
        (self.0.range(..run.end).rev())
            .take_while(move |(_, (end, _))| *end > run.start)
            .map(|(&start, (end, value))| (start..*end, value))
    }

    /// Replaces whatever `run` had.
    pub(super) fn insert(&mut self, run: Range<u64>, value: V) {
        self.remove(run.clone());
        self.0.insert(run.start, (run.end, value));
    }

    /// What reaches past either end of `run` stays.
    pub(super) fn remove(&mut self, Range { start, end }: Range<u64>) {
        while let Some((&first, (last, value))) = self.0.range_mut(..end).next_back()
            && *last > start
        {
            let above = (*last > end).then(|| (end, (*last, value.clone())));
            if first < start {
                *last = start;
            } else {
                self.0.remove(&first);
            }
            self.0.extend(above);
            if first <= start {
                return;
            }
        }
    }

    pub(super) fn retain(&mut self, mut keep: impl FnMut(&V) -> bool) {
        self.0.retain(|_, (_, value)| keep(value));
    }
}

/// The addresses that both runs have.
pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
