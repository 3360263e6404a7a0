//! Which free bytes a stream may still be using.
//!
//! A block with one pending stream goes straight back to the allocator, so that it merges with its
//! neighbours and that stream can reuse it at once. A taint remembers the fence. Taints stay when
//! their bytes are reused, so a steady loop on one stream only reads this map.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::stream::Point;

#[derive(Debug, Default)]
pub(in crate::pool) struct Taints {
    /// Disjoint ranges, by start.
    ranges: BTreeMap<u64, Taint>,
    /// The count at which passed taints are next swept out.
    sweep_at: usize,
}

#[derive(Debug)]
struct Taint {
    end: u64,
    point: Point,
}

impl Taint {
    fn is(&self, point: &Point) -> bool {
        self.point.epoch == point.epoch && self.point.is_on(&point.timeline)
    }
}

impl Taints {
    #[inline]
    pub(in crate::pool) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    /// Makes `point`, which is ordered after whatever was there, the fence of `range`.
    pub(in crate::pool) fn set(&mut self, range: Range<u64>, point: Point) {
        let Range { mut start, mut end } = range;
        let below = self.ranges.range(..=start).next_back();
        if below.is_some_and(|(_, taint)| taint.end >= end && taint.is(&point)) {
            return;
        }
        self.clear(start..end);
        if let Some((&lower, taint)) = self.ranges.range(..start).next_back()
            && taint.end == start
            && taint.is(&point)
        {
            start = lower;
        }
        if self.ranges.get(&end).is_some_and(|taint| taint.is(&point)) {
            end = self.ranges.remove(&end).map_or(end, |taint| taint.end);
        }
        self.ranges.insert(start, Taint { end, point });
        if self.ranges.len() > self.sweep_at {
            self.sweep();
        }
    }

    fn clear(&mut self, Range { start, end }: Range<u64>) {
        while let Some((&first, taint)) = self.ranges.range_mut(..end).next_back()
            && taint.end > start
        {
            let rest = (taint.end > end).then(|| Taint { point: taint.point.clone(), ..*taint });
            if first < start {
                taint.end = start;
            } else {
                self.ranges.remove(&first);
            }
            self.ranges.extend(rest.map(|rest| (end, rest)));
        }
    }

    /// Forgets the taints that have passed.
    pub(in crate::pool) fn sweep(&mut self) {
        self.ranges.retain(|_, taint| !taint.point.has_passed());
        self.sweep_at = 2 * self.ranges.len() + 32;
    }

    /// The unpassed taints that overlap `range`, whole and from the highest down.
    pub(in crate::pool) fn within(
        &self,
        range: Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &Point)> {
        (self.ranges.range(..range.end).rev())
            .take_while(move |(_, taint)| taint.end > range.start)
            .filter(|(_, taint)| !taint.point.has_passed())
            .map(|(&start, taint)| (start..taint.end, &taint.point))
    }

    pub(in crate::pool) fn points(&self) -> impl Iterator<Item = &Point> {
        self.ranges.values().map(|taint| &taint.point)
    }
}
