//! The allocator, with its two fast paths.

use alloc::collections::BTreeMap;
use core::fmt;
use core::num::NonZeroU32;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::bins::Bins;
use crate::error::Error;
use crate::nodes::{Id, Node, Nodes, TOP, USED};

/// Places blocks in a range of `u64` offsets.
///
/// It takes nearly the smallest hole that fits, and the free run below the limit only when no hole
/// does. Sizes are not rounded, and padding stays free. A request fails only if nothing can hold it.
///
/// Each block and each hole costs 32 bytes, and an empty allocator 17 KiB.
pub struct RangeAllocator {
    pub(crate) nodes: Nodes,
    pub(crate) bins: Bins,
    /// The bits of every offset and size so far. An alignment below the lowest comes free.
    pub(crate) offset_bits: u64,
    pub(crate) allocated: u64,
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
    #[inline]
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
            allocated: 0,
            index: None,
            spans: BTreeMap::new(),
            base: range.start,
            stamp: 0,
            identity: NonZeroU32::MIN.saturating_add(IDENTITIES.fetch_add(1, Ordering::Relaxed)),
        }
    }

    /// The sum of the sizes of all blocks.
    pub fn allocated(&self) -> u64 {
        self.allocated
    }

    /// Allocates `size` offsets. Constant time, unless it is about to fail.
    #[inline]
    pub fn alloc(&mut self, size: u64) -> Result<Block, Error> {
        if size == 0 {
            return Err(Error::ZeroSize);
        }
        self.nodes.reserve_one()?;
        let id = match self.search(size) {
            Some((hole, bin)) => self.take_front(hole, bin, size),
            None if self.nodes[TOP].size >= size => self.take_top(size),
            None => return self.alloc_anywhere(size, 0, 1),
        };
        Ok(self.issue(id))
    }

    /// Allocates at a multiple of the power of two `alignment`.
    ///
    /// Constant time, unless it is about to fail or the alignment is the largest yet.
    #[inline]
    pub fn alloc_aligned(&mut self, size: u64, alignment: u64) -> Result<Block, Error> {
        let mask = alignment.wrapping_sub(1);
        if alignment == 0 || alignment & mask != 0 {
            return Err(Error::Alignment(alignment));
        }
        if self.offset_bits & mask != 0 {
            return self.alloc_padded(size, mask);
        }
        self.alloc(size).map_err(|error| match error {
            Error::Exhausted { .. } => Error::Exhausted { size, alignment },
            other => other,
        })
    }

    fn alloc_padded(&mut self, size: u64, mask: u64) -> Result<Block, Error> {
        if size == 0 {
            return Err(Error::ZeroSize);
        }
        self.nodes.reserve_two()?;
        if mask > self.bins.boundary_mask() {
            self.bins.widen_boundary(&mut self.nodes, mask);
        }
        let (hole, bin) = match self.search_aligned(size, mask) {
            Some(found) => found,
            None if self.nodes[TOP].holds(size, mask) => (TOP, 0),
            None => return self.alloc_anywhere(size, mask, mask + 1),
        };
        let id = self.take(hole, bin, self.nodes[hole].padding(mask), size);
        Ok(self.issue(id))
    }

    #[cold]
    fn alloc_anywhere(&mut self, size: u64, mask: u64, alignment: u64) -> Result<Block, Error> {
        let (hole, bin) =
            self.search_all(size, mask).ok_or(Error::Exhausted { size, alignment })?;
        let id = self.take(hole, bin, self.nodes[hole].padding(mask), size);
        Ok(self.issue(id))
    }

    /// Frees a block and merges it with its free neighbours. Constant time.
    #[inline]
    pub fn free(&mut self, block: Block) -> Result<(), Error> {
        let id = self.check(block)?;
        self.release(id);
        Ok(())
    }

    /// The size of a block. Constant time.
    pub fn size_of(&self, block: Block) -> Result<u64, Error> {
        self.check(block).map(|id| self.nodes[id].size)
    }

    #[inline]
    pub(crate) fn check(&self, block: Block) -> Result<Id, Error> {
        if block.owner != self.identity {
            return Err(Error::Foreign);
        }
        match self.nodes.get(block.node) {
            Some(node) if node.is_block() && node.after == block.stamp => Ok(block.node),
            _ => Err(Error::Stale { offset: block.offset }),
        }
    }

    #[inline]
    pub(crate) fn handle(&self, id: Id) -> Block {
        let node = &self.nodes[id];
        Block { offset: node.offset, node: id, stamp: node.after, owner: self.identity }
    }

    /// Makes a block of a record that is in no bin.
    #[inline]
    pub(crate) fn issue(&mut self, id: Id) -> Block {
        self.stamp = self.stamp.wrapping_add(1);
        let node = &mut self.nodes[id];
        (node.before, node.after) = (USED, self.stamp);
        self.offset_bits |= node.size;
        self.allocated += node.size;
        let block =
            Block { offset: node.offset, node: id, stamp: self.stamp, owner: self.identity };
        if self.index.is_some() {
            self.index_block(block.offset, id);
        }
        block
    }

    /// Cuts `size` from the start of a hole, which keeps its record.
    #[inline]
    fn take_front(&mut self, hole: Id, bin: usize, size: u64) -> Id {
        let node = self.nodes[hole];
        if node.size == size {
            self.bins.unlink(&mut self.nodes, hole);
            return hole;
        }
        self.bins.reshape(&mut self.nodes, hole, bin, node.offset + size, node.size - size);
        self.nodes.insert(Node { size, higher: hole, ..node })
    }

    #[inline]
    fn take_top(&mut self, size: u64) -> Id {
        let top = &mut self.nodes[TOP];
        let node = Node { size, higher: TOP, ..*top };
        (top.offset, top.size) = (top.offset + size, top.size - size);
        self.nodes.insert(node)
    }

    /// Cuts `size` from a hole or the top, after `padding` that stays free. Needs two spares.
    #[inline]
    pub(crate) fn take(&mut self, hole: Id, bin: usize, padding: u64, size: u64) -> Id {
        let id = match hole {
            TOP => self.take_top(padding + size),
            _ => self.take_front(hole, bin, padding + size),
        };
        if padding != 0 {
            let node = &mut self.nodes[id];
            let gap = Node { size: padding, higher: id, ..*node };
            (node.offset, node.size) = (node.offset + padding, size);
            self.add_hole(gap);
        }
        id
    }

    /// Adds a hole whose neighbours are not free. Needs a spare.
    #[inline]
    pub(crate) fn add_hole(&mut self, hole: Node) -> Id {
        let id = self.nodes.insert(hole);
        let bin = self.bins.bin_of(hole.offset, hole.size);
        self.bins.link(&mut self.nodes, id, bin);
        id
    }

    /// Frees a block. A neighbouring hole takes over its range, and so often stays in its bin.
    #[inline]
    pub(crate) fn release(&mut self, id: Id) {
        let Node { offset, size, lower, higher, .. } = self.nodes[id];
        self.allocated -= size;
        if self.index.is_some() {
            self.unindex_block(offset);
        }
        let (below, above) = (self.nodes[lower], self.nodes[higher]);
        if above.is_hole() || higher == TOP {
            let (mut start, mut lowest) = (offset, lower);
            if below.is_hole() {
                (start, lowest) = (below.offset, below.lower);
                self.bins.unlink(&mut self.nodes, lower);
                self.nodes.recycle(lower);
            }
            self.nodes.join(lowest, higher);
            self.move_start(higher, start);
        } else if below.is_hole() {
            self.nodes.join(lower, higher);
            let bin = self.bins.bin_of(below.offset, below.size);
            self.bins.reshape(&mut self.nodes, lower, bin, below.offset, below.size + size);
        } else {
            let bin = self.bins.bin_of(offset, size);
            return self.bins.link(&mut self.nodes, id, bin);
        }
        self.nodes.recycle(id);
    }

    /// Moves the start of a hole or the top, and leaves its end. A hole must not become empty.
    #[inline]
    pub(crate) fn move_start(&mut self, id: Id, start: u64) {
        let node = &mut self.nodes[id];
        let size = node.end() - start;
        if id == TOP {
            (node.offset, node.size) = (start, size);
        } else {
            let bin = self.bins.bin_of(node.offset, node.size);
            self.bins.reshape(&mut self.nodes, id, bin, start, size);
        }
    }
}

impl fmt::Debug for RangeAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeAllocator")
            .field("range", &(self.base..self.limit()))
            .field("spans", &self.spans)
            .field("allocated", &self.allocated)
            .finish_non_exhaustive()
    }
}
