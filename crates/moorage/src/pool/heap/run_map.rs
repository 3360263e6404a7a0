//! A value for each of some disjoint runs of addresses.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::memory::Span;

/// The end and the value of each run, by start.
pub(in crate::pool) struct RunMap<V>(BTreeMap<u64, (u64, V)>);

impl<V> Default for RunMap<V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<V: Clone> RunMap<V> {
    #[inline]
    pub(in crate::pool) fn len(&self) -> usize {
        self.0.len()
    }

    /// The run that has `address`.
    pub(in crate::pool) fn get(&self, address: u64) -> Option<(Range<u64>, &V)> {
        let (&start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((start..*end, value))
    }

    /// The runs that overlap `run`, whole and from the highest down.
    pub(in crate::pool) fn overlapping(
        &self,
        run: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &V)> {
        (self.0.range(..run.end).rev())
            .take_while(move |(_, (end, _))| *end > run.start)
            .map(|(&start, (end, value))| (start..*end, value))
    }

    /// Replaces whatever `run` had.
    pub(in crate::pool) fn insert(&mut self, run: Range<u64>, value: V) {
        self.remove(run.clone());
        self.0.insert(run.start, (run.end, value));
    }

    /// What reaches past either end of `run` stays.
    pub(in crate::pool) fn remove(&mut self, Range { start, end }: Range<u64>) {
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

    pub(in crate::pool) fn retain(&mut self, mut keep: impl FnMut(&V) -> bool) {
        self.0.retain(|_, (_, value)| keep(value));
    }
}

/// A set of addresses. No two of its runs touch, if all came by [`add`](RunMap::add).
pub(in crate::pool) type Runs = RunMap<()>;

impl Runs {
    pub(in crate::pool) fn add(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            let start = self.get(run.start.wrapping_sub(1)).map_or(run.start, |(it, ())| it.start);
            self.insert(start..self.get(run.end).map_or(run.end, |(it, ())| it.end), ());
        }
    }

    /// From the lowest up.
    pub(in crate::pool) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(&start, &(end, ()))| start..end)
    }

    pub(in crate::pool) fn overlaps(&self, run: &Range<u64>) -> bool {
        self.overlapping(run.clone()).next().is_some()
    }

    /// The parts of `run` that it has, from the highest down.
    pub(in crate::pool) fn within(&self, run: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.overlapping(run.clone()).map(move |(own, ())| overlap(&own, &run))
    }

    /// The parts of `run` that it lacks, from the highest down.
    pub(in crate::pool) fn outside(&self, run: Range<u64>) -> Vec<Range<u64>> {
        let mut top = run.end;
        let bounds = self.within(run.clone()).chain(std::iter::once(run.start..run.start));
        let parts = bounds.map(|own| own.end..std::mem::replace(&mut top, own.start));
        parts.filter(|part| !part.is_empty()).collect()
    }
}

impl FromIterator<Range<u64>> for Runs {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(all: I) -> Self {
        let mut runs = Self::default();
        all.into_iter().for_each(|run| runs.add(run));
        runs
    }
}

pub(in crate::pool) fn size_of_run(run: &Range<u64>) -> usize {
    (run.end - run.start) as usize
}

pub(in crate::pool) fn run_of_span(span: Span) -> Range<u64> {
    span.address.0 as u64..(span.address.0 + span.len) as u64
}

/// The pages that `run` touches.
pub(in crate::pool) fn whole_pages(run: &Range<u64>, page: usize) -> Range<u64> {
    run.start & !(page as u64 - 1)..run.end.next_multiple_of(page as u64)
}

/// The addresses that both runs have.
pub(in crate::pool) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}
