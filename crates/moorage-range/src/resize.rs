//! Changing the size of a block.

use crate::allocator::{Block, RangeAllocator};
use crate::error::{Error, end_of};
use crate::nodes::{Id, Node, TOP};

/// What [`RangeAllocator::realloc`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a block that moved must be copied, and the old one freed"]
pub enum Realloc {
    /// The block has the new size, and its handle still holds.
    InPlace,
    /// This is the new block. The old one is still allocated, for the caller to copy and free.
    Moved(Block),
}

impl RangeAllocator {
    /// The largest size to which a block can grow in place. Constant time.
    pub fn room_of(&self, block: Block) -> Result<u64, Error> {
        let node = &self.nodes[self.check(block)?];
        let above = &self.nodes[node.higher];
        Ok(node.size + if above.is_hole() || node.higher == TOP { above.size } else { 0 })
    }

    /// Shrinks or grows a block in place. Its handle still holds. Constant time.
    ///
    /// # Errors
    ///
    /// [`Error::Occupied`] if `size` is above the block's [room](Self::room_of).
    /// [`realloc`](Self::realloc) then finds another place. [`Error::ZeroSize`] if it is 0.
    pub fn resize(&mut self, block: Block, size: u64) -> Result<(), Error> {
        let id = self.check(block)?;
        let end = end_of(block.offset(), size)?;
        let room = self.room_of(block)?;
        let Node { size: old_size, higher, .. } = self.nodes[id];
        if size > room {
            return Err(Error::Occupied { offset: block.offset() + room, size: size - room });
        }
        if size < old_size {
            self.nodes.reserve_one()?;
            let tail = self.split(id, end);
            self.release(tail);
        } else if size > old_size {
            if size == room && higher != TOP {
                let beyond = self.nodes[higher].higher;
                self.nodes.edit().join(id, beyond);
                self.edit().remove_hole(higher);
            } else {
                self.edit().move_start(higher, end);
            }
            self.nodes[id].size = size;
            self.offset_bits |= size;
        }
        Ok(())
    }

    /// Resizes in place if it can, and otherwise allocates a new block at `alignment`.
    pub fn realloc(&mut self, block: Block, size: u64, alignment: u64) -> Result<Realloc, Error> {
        if !alignment.is_power_of_two() {
            return Err(Error::Alignment(alignment));
        }
        if size <= self.room_of(block)? && block.offset().is_multiple_of(alignment) {
            return self.resize(block, size).map(|()| Realloc::InPlace);
        }
        self.alloc_aligned(size, alignment).map(Realloc::Moved)
    }

    /// Cuts a block in two. It keeps its first `size` offsets, and the rest is the block returned.
    ///
    /// # Errors
    ///
    /// [`Error::ZeroSize`] if either part would be empty, which includes a `size` beyond the block's.
    pub fn split_off(&mut self, block: Block, size: u64) -> Result<Block, Error> {
        let id = self.check(block)?;
        let at = end_of(block.offset(), size)?;
        if at >= self.nodes[id].end() {
            return Err(Error::ZeroSize);
        }
        self.nodes.reserve_one()?;
        let rest = self.split(id, at);
        Ok(self.handle(rest))
    }

    /// Undoes [`split_off`](Self::split_off): `lower` takes in `higher`, which lies just above it.
    ///
    /// # Errors
    ///
    /// [`Error::NotAllocated`] unless `higher` starts where `lower` ends, in the same span.
    pub fn join(&mut self, lower: Block, higher: Block) -> Result<(), Error> {
        let (id, above) = (self.check(lower)?, self.check(higher)?);
        if self.nodes[id].higher != above {
            return Err(Error::NotAllocated { offset: self.nodes[id].end() });
        }
        let Node { offset, size, higher: beyond, .. } = self.nodes[above];
        self.nodes[id].size += size;
        let mut nodes = self.nodes.edit();
        nodes.join(id, beyond);
        nodes.recycle(above);
        if self.index.is_some() {
            self.unindex_block(offset);
        }
        Ok(())
    }

    /// Makes a block of its own of the part of a block from `at` on. Needs a spare.
    pub(crate) fn split(&mut self, id: Id, at: u64) -> Id {
        let node = &mut self.nodes[id];
        let tail = Node { offset: at, size: node.end() - at, lower: id, ..*node };
        node.size -= tail.size;
        self.offset_bits |= at;
        let tail = self.nodes.edit().insert(tail);
        self.issue(tail);
        tail
    }
}
