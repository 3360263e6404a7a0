//! Spans that may overlap and repeat, and whether any of them meets another.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::runs::range_of;
use crate::memory::Span;

/// Keeps each span as two tiles of one power-of-two length, which together cover it exactly.
/// Whether a tile of a known length meets a span depends on its start alone, so a question takes
/// one look-up for each length in use.
#[derive(Debug, Default)]
pub(super) struct Cover {
    /// How often each tile is present, by its length and start.
    tiles: BTreeMap<(usize, usize), usize>,
}

impl Cover {
    pub(super) fn add(&mut self, span: Span) {
        for tile in tiles(span) {
            *self.tiles.entry(tile).or_default() += 1;
        }
    }

    /// Undoes one [`add`](Self::add) of the same span.
    pub(super) fn remove(&mut self, span: Span) {
        for tile in tiles(span) {
            if let Entry::Occupied(mut count) = self.tiles.entry(tile) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
        }
    }

    pub(super) fn meets(&self, span: Span) -> bool {
        let range = range_of(span);
        let next_len = |after| self.tiles.range((after + 1, 0)..).next().map(|(tile, _)| tile.0);
        let mut lens = std::iter::successors(next_len(0), |&len| next_len(len));
        !range.is_empty()
            && lens.any(|len| {
                let starts = (len, range.start.saturating_sub(len - 1))..(len, range.end);
                self.tiles.range(starts).next().is_some()
            })
    }
}

fn tiles(span: Span) -> impl Iterator<Item = (usize, usize)> {
    let range = range_of(span);
    let len = range.len().checked_ilog2().map(|power| 1 << power);
    len.into_iter().flat_map(move |len| [(len, range.start), (len, range.end - len)])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Cover;
    use crate::memory::{Address, MemoryType, Span};

    fn span((start, len): (usize, usize)) -> Span {
        Span { address: Address(start), len, memory: MemoryType::HOST }
    }

    proptest! {
        #[test]
        fn agrees_with_a_count_for_each_address(
            added in prop::collection::vec((0..100_usize, 0..28_usize), 0..8),
            (start, len) in (0..100_usize, 0..8_usize),
        ) {
            let (mut cover, mut model) = (Cover::default(), [0; 128]);
            for &(start, len) in &added {
                cover.add(span((start, len)));
                model[start..start + len].iter_mut().for_each(|count| *count += 1);
            }
            for (gone, gone_len) in added {
                let met = model[start..start + len].iter().any(|&count| count > 0);
                prop_assert_eq!(cover.meets(span((start, len))), met);
                cover.remove(span((gone, gone_len)));
                model[gone..gone + gone_len].iter_mut().for_each(|count| *count -= 1);
            }
            prop_assert!(cover.tiles.is_empty());
        }
    }
}
