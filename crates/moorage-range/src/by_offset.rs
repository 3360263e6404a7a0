//! Calls for those who keep offsets and no handles.

use alloc::collections::BTreeMap;

use crate::allocator::{Block, RangeAllocator};
use crate::error::{Error, end_of};
use crate::nodes::Id;

/// The first of these calls builds an index of all blocks. From then on they, and every
/// allocation and free, take logarithmic time.
impl RangeAllocator {
    /// The block that starts at `offset`.
    pub fn block_at(&mut self, offset: u64) -> Result<Block, Error> {
        let id = self.index().get(&offset).copied().ok_or(Error::NotAllocated { offset })?;
        Ok(self.handle(id))
    }

    /// The size of the block that starts at `offset`.
    pub fn size_at(&mut self, offset: u64) -> Result<u64, Error> {
        self.block_at(offset).and_then(|block| self.size_of(block))
    }

    /// Frees the block that starts at `offset`.
    pub fn free_at(&mut self, offset: u64) -> Result<(), Error> {
        self.block_at(offset).and_then(|block| self.free(block))
    }

    /// Frees any allocated range: part of a block, or parts of several that touch.
    ///
    /// What is left before the range keeps its handle. What is left after it is a new block.
    ///
    /// # Errors
    ///
    /// [`Error::NotAllocated`], with the first such offset, if any of the range is not allocated. None
    /// of it is freed then. [`Error::ZeroSize`] if `size` is 0.
    pub fn free_range(&mut self, offset: u64, size: u64) -> Result<(), Error> {
        let end = end_of(offset, size)?;
        let mut last = self.block_holding(offset)?;
        while self.nodes[last].end() < end {
            last = self.block_holding(self.nodes[last].end())?;
        }
        self.nodes.reserve_two()?;
        if self.nodes[last].end() > end {
            self.split(last, end);
        }
        let mut next = offset;
        while next < end {
            let mut id = self.block_holding(next)?;
            if self.nodes[id].offset < next {
                id = self.split(id, next);
            }
            next = self.nodes[id].end();
            self.release(id);
        }
        Ok(())
    }

    fn block_holding(&mut self, offset: u64) -> Result<Id, Error> {
        let candidate = self.index().range(..=offset).next_back().map(|(_, &id)| id);
        candidate.filter(|&id| self.nodes[id].end() > offset).ok_or(Error::NotAllocated { offset })
    }

    fn index(&mut self) -> &mut BTreeMap<u64, Id> {
        self.index.get_or_insert_with(|| {
            let blocks = self.nodes.iter().filter(|(_, node)| node.is_block());
            blocks.map(|(id, node)| (node.offset, id)).collect()
        })
    }

    #[cold]
    pub(crate) fn index_block(&mut self, offset: u64, id: Id) {
        self.index().insert(offset, id);
    }

    #[cold]
    pub(crate) fn unindex_block(&mut self, offset: u64) {
        self.index().remove(&offset);
    }
}
