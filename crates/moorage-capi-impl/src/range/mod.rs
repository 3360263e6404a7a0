//! The range allocator, by bare offsets.

pub mod indices;
pub mod space;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem::MaybeUninit;

use ::moorage_range::{Block, Error, RangeAllocator, Realloc};

use crate::arguments::{create, give, offer, required};
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// Places ranges of offsets. The same calls give the same offsets on every machine.
#[derive(Debug)]
pub struct moorage_range {
    blocks: RangeAllocator,
    /// How many empty blocks lie at each offset. A real block may start there too, so an offset
    /// stands for the empty ones first. That way, freeing an empty block never frees a real one.
    empty: BTreeMap<u64, usize>,
}

/// Where a block is after a reallocation.
struct Placed {
    offset: u64,
    moved: bool,
}

impl moorage_range {
    fn over(start: u64, limit: u64) -> Self {
        Self { blocks: RangeAllocator::over(start..limit), empty: BTreeMap::new() }
    }

    fn alloc(&mut self, size: u64, alignment: u64) -> Result<u64, Error> {
        let alignment = alignment.max(1);
        match self.blocks.alloc_aligned(size, alignment) {
            Err(Error::ZeroSize) => {
                let offset = self.blocks.limit() & !(alignment - 1);
                *self.empty.entry(offset).or_default() += 1;
                Ok(offset)
            }
            placed => placed.map(Block::offset),
        }
    }

    fn realloc(&mut self, offset: u64, size: u64, alignment: u64) -> Result<Placed, Error> {
        if !self.empty.contains_key(&offset) {
            let block = self.blocks.block_at(offset)?;
            if size != 0 {
                return Ok(match self.blocks.realloc(block, size, alignment.max(1))? {
                    Realloc::InPlace => Placed { offset, moved: false },
                    Realloc::Moved(new) => Placed { offset: new.offset(), moved: true },
                });
            }
        }
        Ok(Placed { offset: self.alloc(size, alignment)?, moved: true })
    }

    fn release(&mut self, offset: u64) -> Result<(), Error> {
        if self.release_empty(offset) { Ok(()) } else { self.blocks.free_at(offset) }
    }

    /// Frees an empty block, and says whether there was one.
    fn release_empty(&mut self, offset: u64) -> bool {
        let Entry::Occupied(mut count) = self.empty.entry(offset) else { return false };
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
        true
    }

    /// The block at `offset`, for a call that changes it in place.
    fn block_to_reshape(&mut self, offset: u64) -> Outcome<Block> {
        if self.empty.contains_key(&offset) {
            return Err(invalid(format!("the block at offset {offset} is empty; reallocate it")));
        }
        Ok(self.blocks.block_at(offset)?)
    }
}

/// Makes an allocator of the offsets below `limit`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_create(
    limit: u64,
    range: Option<&mut MaybeUninit<*mut moorage_range>>,
) -> moorage_status {
    create(range, || Ok(moorage_range::over(0, limit)))
}

/// Makes an allocator of the offsets from `start` that are below `limit`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_create_over(
    start: u64,
    limit: u64,
    range: Option<&mut MaybeUninit<*mut moorage_range>>,
) -> moorage_status {
    create(range, || match start <= limit {
        true => Ok(moorage_range::over(start, limit)),
        false => Err(invalid(format!("the start {start} is above the limit {limit}"))),
    })
}

/// Ends an allocator, with all its blocks.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_destroy(range: Option<Box<moorage_range>>) {
    destroy(range);
}

/// Allocates `size` offsets at a multiple of `alignment`, which is a power of two or 0. With size 0
/// the block takes no room, and lies at the last such multiple that is not above the limit.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_alloc(
    range: Option<&mut moorage_range>,
    size: u64,
    alignment: u64,
    offset: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(offset, || Ok(required(range, "range")?.alloc(size, alignment)?))
}

/// Resizes in place if it can. Otherwise the block moves, and the old one stays allocated for the
/// caller to copy and free. It always moves from or to size 0. `alignment` may be 0, and `moved` null.
/// For Open MPI's order of arguments, use moorage_range_realloc_index.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_realloc(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
    alignment: u64,
    new_offset: Option<&mut MaybeUninit<u64>>,
    moved: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(new_offset, || {
        let placed = required(range, "range")?.realloc(offset, size, alignment)?;
        offer(moved, placed.moved);
        Ok(placed.offset)
    })
}

/// Shrinks or grows a block in place, to at least 1 and at most its moorage_range_room.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_resize(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
) -> moorage_status {
    guard(|| {
        let range = required(range, "range")?;
        let block = range.block_to_reshape(offset)?;
        Ok(range.blocks.resize(block, size)?)
    })
}

/// The largest size to which the block at `offset` can grow in place.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_room(
    range: Option<&mut moorage_range>,
    offset: u64,
    room: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(room, || {
        let range = required(range, "range")?;
        let block = range.block_to_reshape(offset)?;
        Ok(range.blocks.room_of(block)?)
    })
}

/// Cuts a block in two. It keeps its first `size` offsets, and the rest is a block of its own.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_split_off(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
) -> moorage_status {
    guard(|| {
        let range = required(range, "range")?;
        let block = range.block_to_reshape(offset)?;
        Ok(range.blocks.split_off(block, size).map(drop)?)
    })
}

/// Has the block at `lower` take in the one at `higher`, which lies just above it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_join(
    range: Option<&mut moorage_range>,
    lower: u64,
    higher: u64,
) -> moorage_status {
    guard(|| {
        let range = required(range, "range")?;
        let (lower, higher) = (range.block_to_reshape(lower)?, range.block_to_reshape(higher)?);
        Ok(range.blocks.join(lower, higher)?)
    })
}

/// Frees the block that starts at `offset`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_release(
    range: Option<&mut moorage_range>,
    offset: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.release(offset)?))
}

/// Frees `size` offsets from `offset`, which may be a part of a block, or parts of several that
/// touch. Size 0 frees an empty block if one lies there, and otherwise nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_release_part(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
) -> moorage_status {
    guard(|| {
        let range = required(range, "range")?;
        match size {
            0 => _ = range.release_empty(offset),
            _ => range.blocks.free_range(offset, size)?,
        }
        Ok(())
    })
}

/// The size of the block that starts at `offset`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_size(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(size, || {
        let range = required(range, "range")?;
        match range.blocks.size_at(offset) {
            Err(_) if range.empty.contains_key(&offset) => Ok(0),
            size => Ok(size?),
        }
    })
}
