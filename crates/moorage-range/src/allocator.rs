//! The allocator, with its two fast paths.

use alloc::collections::BTreeMap;
use core::fmt;
use core::num::NonZeroU32;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::bins::Bins;
use crate::edit::Edit;
use crate::error::Error;
use crate::nodes::{Id, Nodes, TOP, USED};

const QUICK_PROBES: usize = 32;

/// Places blocks in a range of `u64` offsets.
///
/// It takes nearly the smallest hole that fits, and the free run below the limit only when no hole
/// does. Sizes are not rounded, and padding stays free. A request fails only if nothing can hold it.
///
/// Each block and each hole costs 32 bytes, and the allocator itself has 17 KiB.
pub struct RangeAllocator {
    pub(crate) nodes: Nodes,
    pub(crate) bins: Bins,
    /// The bits of every offset and size so far. An alignment below the lowest comes free.
    pub(crate) offset_bits: u64,
    /// Blocks by offset, kept from the first call that needs it.
    pub(crate) index: Option<BTreeMap<u64, Id>>,
    /// The ends of the added spans, by start.
    pub(crate) spans: BTreeMap<u64, u64>,
    pub(crate) base: u64,
    stamp: u32,
    identity: NonZeroU32,
}

/// The handle of an allocated block.
///
/// The allocator refuses a handle that is another's or was freed, even after its range was reused.
/// The stamp that tells them apart repeats after 2<sup>32</sup> allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    offset: u64,
    node: Id,
    stamp: u32,
    owner: NonZeroU32,
}

impl Block {
    /// Where the block starts.
    #[inline(always)]
    pub fn offset(self) -> u64 {
        self.offset
    }
}

impl RangeAllocator {
    /// Allocators of one version place the same calls at the same offsets.
    pub const PLACEMENT_VERSION: u16 = 1;

    /// An allocator of the offsets below `limit`.
    pub fn new(limit: u64) -> Self {
        Self::over(0..limit)
    }

    /// An allocator of the offsets in `range`, whose end is its limit.
    pub fn over(range: Range<u64>) -> Self {
        static IDENTITIES: AtomicU32 = AtomicU32::new(0);
        let mut nodes = Nodes::new();
        (nodes[TOP].offset, nodes[TOP].size) = (range.start, range.end.saturating_sub(range.start));
        Self {
            nodes,
            bins: Bins::new(),
            offset_bits: range.start,
            index: None,
            spans: BTreeMap::new(),
            base: range.start,
            stamp: 0,
            identity: NonZeroU32::MIN.saturating_add(IDENTITIES.fetch_add(1, Ordering::Relaxed)),
        }
    }

    /// The sum of the sizes of all blocks. Linear in the blocks and holes.
    pub fn allocated(&self) -> u64 {
        self.nodes.iter().filter(|(_, node)| node.is_block()).map(|(_, node)| node.size).sum()
    }

    /// Allocates `size` offsets. Constant time, unless it is about to fail.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`] if no free range can hold it, and [`Error::ZeroSize`] if `size` is 0.
    #[inline(always)]
    pub fn alloc(&mut self, size: u64) -> Result<Block, Error> {
        self.alloc_aligned(size, 1)
    }

    /// Allocates at a multiple of the power of two `alignment`.
    ///
    /// Constant time, unless it is about to fail or the alignment is the largest yet.
    #[inline(always)]
    pub fn alloc_aligned(&mut self, size: u64, alignment: u64) -> Result<Block, Error> {
        self.alloc_probing(size, alignment, usize::MAX)
    }

    /// As [`alloc_aligned`](Self::alloc_aligned), but it fails in constant time too. Among many
    /// holes that nearly fit, it may overlook one that does.
    #[inline(always)]
    #[doc(hidden)]
    pub fn alloc_quick(&mut self, size: u64, alignment: u64) -> Result<Block, Error> {
        self.alloc_probing(size, alignment, QUICK_PROBES)
    }

    /// `probes` bounds the holes that are tried one by one, after the usual search has failed.
    #[inline(always)]
    fn alloc_probing(&mut self, size: u64, alignment: u64, probes: usize) -> Result<Block, Error> {
        let mask = alignment.wrapping_sub(1);
        if alignment == 0 || alignment & mask != 0 {
            return Err(Error::Alignment(alignment));
        }
        if size == 0 {
            return Err(Error::ZeroSize);
        }
        // Calls give back an id, never the result, which so stays in registers.
        let id = if self.offset_bits & mask == 0 {
            self.nodes.reserve_one()?;
            match self.search(size) {
                Some(hole) => Some(self.edit().take_front(hole, size)),
                None if self.nodes[TOP].size >= size => Some(self.edit().take_top(size)),
                None => self.take_anywhere(size, 0, probes),
            }
        } else {
            self.nodes.reserve_two()?;
            self.take_padded(size, mask, probes)
        };
        Ok(self.issue(id.ok_or(Error::Exhausted { size, alignment })?))
    }

    #[inline(never)]
    fn take_padded(&mut self, size: u64, mask: u64, probes: usize) -> Option<Id> {
        if mask > self.bins.boundary_mask() {
            self.bins.widen_boundary(&mut self.nodes.edit(), mask);
        }
        let hole = match self.search_aligned(size, mask) {
            Some(found) => found,
            None if self.nodes[TOP].holds(size, mask) => TOP,
            None => return self.take_anywhere(size, mask, probes),
        };
        Some(self.edit().take_aligned(hole, mask, size))
    }

    #[cold]
    fn take_anywhere(&mut self, size: u64, mask: u64, probes: usize) -> Option<Id> {
        let hole = self.search_all(size, mask, probes)?;
        Some(self.edit().take_aligned(hole, mask, size))
    }

    /// Frees a block and merges it with its free neighbours. Constant time.
    ///
    /// # Errors
    ///
    /// [`Error::Stale`] if the block was freed already, and [`Error::Foreign`] if it is another
    /// allocator's. Every call that takes a [`Block`] checks it in this way.
    #[inline(always)]
    pub fn free(&mut self, block: Block) -> Result<(), Error> {
        let id = self.check(block)?;
        self.release(id);
        Ok(())
    }

    /// The size of a block. Constant time.
    pub fn size_of(&self, block: Block) -> Result<u64, Error> {
        self.check(block).map(|id| self.nodes[id].size)
    }

    #[inline(always)]
    pub(crate) fn check(&self, block: Block) -> Result<Id, Error> {
        if block.owner != self.identity {
            return Err(Error::Foreign);
        }
        match self.nodes.get(block.node) {
            Some(node) if node.is_block() && node.after == block.stamp => Ok(block.node),
            _ => Err(Error::Stale { offset: block.offset }),
        }
    }

    #[inline(always)]
    pub(crate) fn handle(&self, id: Id) -> Block {
        let node = &self.nodes[id];
        Block { offset: node.offset, node: id, stamp: node.after, owner: self.identity }
    }

    /// Makes a block of a record that is in no bin.
    #[inline(always)]
    pub(crate) fn issue(&mut self, id: Id) -> Block {
        let stamp = self.stamp.wrapping_add(1);
        let node = &mut self.nodes[id];
        (node.before, node.after) = (USED, stamp);
        let (offset, size) = (node.offset, node.size);
        (self.stamp, self.offset_bits) = (stamp, self.offset_bits | size);
        if self.index.is_some() {
            self.index_block(offset, id);
        }
        Block { offset, node: id, stamp, owner: self.identity }
    }

    #[inline(always)]
    pub(crate) fn release(&mut self, id: Id) {
        let offset = self.nodes[id].offset;
        self.edit().release(id);
        if self.index.is_some() {
            self.unindex_block(offset);
        }
    }

    #[inline(always)]
    pub(crate) fn edit(&mut self) -> Edit<'_> {
        Edit { nodes: self.nodes.edit(), bins: &mut self.bins }
    }
}

impl fmt::Debug for RangeAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeAllocator")
            .field("range", &(self.base..self.limit()))
            .field("spans", &self.spans)
            .finish_non_exhaustive()
    }
}
