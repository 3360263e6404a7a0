//! Holes by size: 32 bins to an octave, with bitmaps to find the next that has any.
//!
//! There are two shelves of bins. A hole is on the [`WITH_BOUNDARY`] shelf if it holds a multiple
//! of the largest alignment seen so far, and so all are until someone asks for an alignment.

use crate::nodes::{HEAD, Id, NIL, Nodes, Records};

const STEP_BITS: u32 = 5;
const SHELF: usize = 2048;
pub(crate) const BINS: usize = 2 * SHELF;

/// The first bin of each shelf.
pub(crate) const WITHOUT_BOUNDARY: usize = 0;
pub(crate) const WITH_BOUNDARY: usize = SHELF;

/// The bin, within a shelf, of a hole of this size. Holes in later bins are all larger.
#[inline(always)]
pub(crate) fn class_of(size: u64) -> usize {
    let shift = (size | 1 << STEP_BITS).ilog2() - STEP_BITS;
    ((shift as usize) << STEP_BITS) + (size >> shift) as usize
}

pub(crate) struct Bins {
    heads: [Id; BINS],
    /// A bit for each bin that has a hole.
    words: [u64; BINS / 64],
    /// A bit for each word that is not 0.
    summary: u64,
    /// The largest alignment seen, less one.
    boundary_mask: u64,
}

impl Bins {
    pub(crate) fn new() -> Self {
        Self { heads: [NIL; BINS], words: [0; BINS / 64], summary: 0, boundary_mask: 0 }
    }

    #[inline(always)]
    pub(crate) fn boundary_mask(&self) -> u64 {
        self.boundary_mask
    }

    /// Sorts all holes again for a larger alignment, which can happen 63 times at most.
    #[cold]
    pub(crate) fn widen_boundary(&mut self, nodes: &mut Records, mask: u64) {
        self.boundary_mask = mask;
        let mut from = WITH_BOUNDARY;
        while let Some(bin) = self.first_from(from) {
            let mut hole = self.head(bin);
            while hole != NIL {
                let node = nodes[hole];
                self.reshape(nodes, hole, node.offset, node.size);
                hole = node.after;
            }
            from = bin + 1;
        }
    }

    #[inline(always)]
    pub(crate) fn bin_of(&self, offset: u64, size: u64) -> usize {
        if self.boundary_mask == 0 {
            return class_of(size) + WITH_BOUNDARY;
        }
        let has_boundary = offset.wrapping_neg() & self.boundary_mask < size;
        class_of(size) + if has_boundary { WITH_BOUNDARY } else { WITHOUT_BOUNDARY }
    }

    #[inline(always)]
    pub(crate) fn head(&self, bin: usize) -> Id {
        self.heads[bin % BINS]
    }

    #[inline(always)]
    pub(crate) fn any_without_boundary(&self) -> bool {
        self.summary as u32 != 0
    }

    /// The first bin with a hole, from `bin` to the end of its shelf.
    #[inline(always)]
    pub(crate) fn first_from(&self, bin: usize) -> Option<usize> {
        let word = bin % BINS / 64;
        let here = self.words[word] >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let shelf = word & (SHELF / 64);
        let later = (self.summary >> shelf) as u32 & (!1 << (word - shelf));
        if later == 0 {
            return None;
        }
        let word = shelf + later.trailing_zeros() as usize;
        Some(word * 64 + self.words[word % 64].trailing_zeros() as usize)
    }

    /// The holes of one bin, newest first.
    #[inline(always)]
    pub(crate) fn members<'a>(
        &self,
        nodes: &'a Nodes,
        bin: usize,
    ) -> impl Iterator<Item = Id> + use<'a> {
        let some = |id| (id != NIL).then_some(id);
        core::iter::successors(some(self.head(bin)), move |&id| some(nodes[id].after))
    }

    /// The bins with a hole, from `bin` to the end of its shelf.
    pub(crate) fn occupied_from(&self, bin: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(self.first_from(bin), |bin| self.first_from(bin + 1))
    }

    /// The bins with a hole, on both shelves, from the largest size down.
    pub(crate) fn occupied_descending(&self) -> impl Iterator<Item = usize> {
        let without_highest = |bits: &u64| Some(bits ^ 1 << bits.checked_ilog2()?);
        let descending = move |bits: u64| {
            core::iter::successors(Some(bits), without_highest)
                .map_while(|bits| Some(bits.checked_ilog2()? as usize))
        };
        descending((self.summary | self.summary >> 32) & u64::from(u32::MAX))
            .flat_map(move |word| {
                let on_either = self.words[word] | self.words[word + SHELF / 64];
                descending(on_either).map(move |bit| word * 64 + bit)
            })
            .flat_map(|class| [WITHOUT_BOUNDARY + class, WITH_BOUNDARY + class])
    }

    #[inline(always)]
    pub(crate) fn link(&mut self, nodes: &mut Records, id: Id, bin: usize) {
        let bin = bin % BINS;
        let first = core::mem::replace(&mut self.heads[bin], id);
        let node = &mut nodes[id];
        (node.before, node.after) = (HEAD + bin as u32, first);
        if first == NIL {
            self.words[bin / 64] |= 1 << (bin % 64);
            self.summary |= 1 << (bin / 64);
        } else {
            nodes[first].before = id;
        }
    }

    #[inline(always)]
    pub(crate) fn unlink(&mut self, nodes: &mut Records, id: Id) {
        let (before, after) = (nodes[id].before, nodes[id].after);
        if before < HEAD {
            nodes[before].after = after;
            nodes[after].before = before;
            return;
        }
        let bin = (before - HEAD) as usize % BINS;
        self.heads[bin] = after;
        if after == NIL {
            let word = &mut self.words[bin / 64];
            *word &= (!1u64).rotate_left(bin as u32);
            self.summary ^= u64::from(*word == 0) << (bin / 64);
        } else {
            nodes[after].before = before;
        }
    }

    /// Changes the extent of a hole, and makes it the first of its bin. Often it already is.
    #[inline(always)]
    pub(crate) fn reshape(&mut self, nodes: &mut Records, id: Id, offset: u64, size: u64) {
        let (node, bin) = (&mut nodes[id], self.bin_of(offset, size));
        (node.offset, node.size) = (offset, size);
        if node.before != HEAD + bin as u32 {
            self.unlink(nodes, id);
            self.link(nodes, id, bin);
        }
    }
}
