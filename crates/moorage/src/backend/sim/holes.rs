//! The free pages of a space, and which of them an allocation gets.

use std::collections::BTreeSet;
use std::ops::Range;

use super::runs::Runs;

/// How many holes are tried that may prove too short once aligned.
const PROBES: usize = 16;

/// Best fit in logarithmic time. Among holes of one length, the lowest comes first.
#[derive(Debug, Default)]
pub(super) struct Holes {
    /// Tagged with their arena, so that none spans two.
    runs: Runs,
    /// The length and the start of each run.
    by_len: BTreeSet<(usize, usize)>,
}

impl Holes {
    pub(super) fn add(&mut self, range: Range<usize>, arena: u64) {
        let hole = self.runs.insert(range.clone(), arena);
        for neighbour in [hole.start..range.start, range.end..hole.end] {
            self.by_len.remove(&(neighbour.len(), neighbour.start));
        }
        self.by_len.insert((hole.len(), hole.start));
    }

    /// Takes `len` addresses. It succeeds if some hole has `len + alignment - 1`.
    pub(super) fn take(&mut self, len: usize, alignment: usize) -> Option<Range<usize>> {
        let snug = self.by_len.range((len, 0)..).take(PROBES);
        let roomy = self.by_len.range((len.saturating_add(alignment - 1), 0)..).take(1);
        let (hole, range) = snug.chain(roomy).find_map(|&(room, first)| {
            let start = first.checked_next_multiple_of(alignment)?;
            let end = start.checked_add(len).filter(|&end| end <= first + room)?;
            Some((first..first + room, start..end))
        })?;
        self.by_len.remove(&(hole.len(), hole.start));
        let rests = [hole.start..range.start, range.end..hole.end].into_iter();
        self.by_len.extend(rests.filter(|rest| !rest.is_empty()).map(|r| (r.len(), r.start)));
        self.runs.remove(range.clone());
        Some(range)
    }

    /// Takes `range` if it is exactly one hole.
    pub(super) fn take_whole(&mut self, range: Range<usize>) -> bool {
        let found = self.by_len.remove(&(range.len(), range.start));
        if found {
            self.runs.remove(range);
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Holes;

    proptest! {
        #[test]
        fn hands_out_each_address_once_and_gets_all_back(
            steps in prop::collection::vec((1..12_usize, 0..4_u32, any::<bool>()), 0..80),
        ) {
            let (mut holes, mut used, mut live) = (Holes::default(), [false; 128], Vec::new());
            holes.add(0..128, 0);
            for (len, power, free) in steps {
                let alignment = 1 << power;
                match holes.take(len, alignment) {
                    Some(range) => {
                        prop_assert_eq!((range.len(), range.start % alignment), (len, 0));
                        prop_assert!(!used[range.clone()].contains(&true));
                        used[range.clone()].fill(true);
                        live.push(range);
                    }
                    None => {
                        prop_assert!(used.windows(len + alignment - 1).all(|w| w.contains(&true)));
                    }
                }
                if free && !live.is_empty() {
                    let range = live.swap_remove(len % live.len());
                    used[range.clone()].fill(false);
                    holes.add(range, 0);
                }
            }
            live.into_iter().for_each(|range| holes.add(range, 0));
            prop_assert!(holes.take_whole(0..128) && holes.by_len.is_empty());
        }
    }
}
