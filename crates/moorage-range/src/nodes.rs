//! The records of blocks and holes, each linked to its neighbours in offset order.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

use crate::bins::BINS;
use crate::error::Error;

pub(crate) type Id = u32;

/// Ends a list. Its record absorbs writes, which spares a branch.
pub(crate) const NIL: Id = 0;
/// The neighbour at either end of a span. It is never free, so nothing merges across it.
pub(crate) const EDGE: Id = 1;
/// The free run, perhaps empty, that ends at the limit. It is in no bin, and is the last resort.
pub(crate) const TOP: Id = 2;

/// [`Node::before`] of a block.
pub(crate) const USED: u32 = u32::MAX;
/// [`Node::before`] of a record that is neither a block nor a hole in a bin.
const IDLE: u32 = u32::MAX - 1;
/// [`Node::before`] of the first hole in a bin is this plus the bin. Every id is below it.
pub(crate) const HEAD: u32 = IDLE - BINS as u32;

/// Two fit in a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(align(32))]
pub(crate) struct Node {
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// The neighbours. Two holes never touch.
    pub(crate) lower: Id,
    pub(crate) higher: Id,
    /// For a hole, the previous one in its bin. Otherwise what the record is.
    pub(crate) before: u32,
    /// For a hole, the next one in its bin. For a block, its stamp. For a spare, the next spare.
    pub(crate) after: u32,
}

impl Node {
    pub(crate) const BLANK: Self =
        Self { offset: 0, size: 0, lower: EDGE, higher: EDGE, before: IDLE, after: NIL };

    #[inline(always)]
    pub(crate) fn is_hole(&self) -> bool {
        self.before < IDLE
    }

    #[inline(always)]
    pub(crate) fn is_block(&self) -> bool {
        self.before == USED
    }

    #[inline(always)]
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }

    /// The distance from its start to the next multiple of `mask + 1`.
    #[inline(always)]
    pub(crate) fn padding(&self, mask: u64) -> u64 {
        self.offset.wrapping_neg() & mask
    }

    /// `size` is not 0. One comparison, since a search cannot predict how it ends.
    #[inline(always)]
    pub(crate) fn holds(&self, size: u64, mask: u64) -> bool {
        self.size.saturating_sub(self.padding(mask)) >= size
    }
}

pub(crate) struct Nodes {
    records: Vec<Node>,
    spare: Id,
}

impl Nodes {
    pub(crate) fn new() -> Self {
        Self { records: alloc::vec![Node::BLANK; TOP as usize + 1], spare: NIL }
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: Id) -> Option<&Node> {
        self.records.get(id as usize)
    }

    /// Every record but the fixed three.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (Id, &Node)> {
        (0..).zip(&self.records).skip(TOP as usize + 1)
    }

    /// Makes sure of one spare, so that a call fails before it has changed anything.
    #[inline(always)]
    pub(crate) fn reserve_one(&mut self) -> Result<(), Error> {
        if self.spare != NIL || self.grow() { Ok(()) } else { Err(Error::Bookkeeping) }
    }

    #[inline(always)]
    pub(crate) fn reserve_two(&mut self) -> Result<(), Error> {
        let has_two = self.spare != NIL && self[self.spare].after != NIL;
        if has_two || self.grow() { Ok(()) } else { Err(Error::Bookkeeping) }
    }

    #[cold]
    fn grow(&mut self) -> bool {
        const STEP: u32 = 32;
        let first = self.records.len() as Id;
        if first > HEAD - STEP || self.records.try_reserve(STEP as usize).is_err() {
            return false;
        }
        self.records.resize((first + STEP) as usize, Node::BLANK);
        (first..first + STEP).rev().for_each(|id| self.edit().recycle(id));
        true
    }

    #[inline(always)]
    pub(crate) fn edit(&mut self) -> Records<'_> {
        Records { records: &mut self.records, spare: &mut self.spare }
    }
}

/// The records, for one change. A slice stays in registers, where a vector is read again and again.
pub(crate) struct Records<'a> {
    records: &'a mut [Node],
    spare: &'a mut Id,
}

impl Records<'_> {
    /// Stores `node` in a reserved spare, and points its neighbours at it.
    #[inline(always)]
    pub(crate) fn insert(&mut self, node: Node) -> Id {
        let id = *self.spare;
        *self.spare = core::mem::replace(&mut self[id], node).after;
        self[node.lower].higher = id;
        self[node.higher].lower = id;
        id
    }

    #[inline(always)]
    pub(crate) fn join(&mut self, lower: Id, higher: Id) {
        self[lower].higher = higher;
        self[higher].lower = lower;
    }

    /// Makes a spare of a record that nothing links to.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, id: Id) {
        let spare = core::mem::replace(self.spare, id);
        let node = &mut self[id];
        (node.before, node.after) = (IDLE, spare);
    }
}

impl Index<Id> for Nodes {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: Id) -> &Node {
        &self.records[id as usize]
    }
}

impl IndexMut<Id> for Nodes {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.records[id as usize]
    }
}

impl Index<Id> for Records<'_> {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: Id) -> &Node {
        &self.records[id as usize]
    }
}

impl IndexMut<Id> for Records<'_> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.records[id as usize]
    }
}
