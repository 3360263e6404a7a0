//! The range allocator, by bare offsets.

use std::mem::MaybeUninit;

use ::moorage_range::{RangeAllocator, Realloc};

use crate::arguments::{create, give, offer, required};
use crate::status::{destroy, guard, moorage_status};

/// Places ranges of offsets. The same calls give the same offsets on every machine.
#[derive(Debug)]
pub struct moorage_range(RangeAllocator);

/// Makes an allocator of the offsets below `limit`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_create(
    limit: u64,
    range: Option<&mut MaybeUninit<*mut moorage_range>>,
) -> moorage_status {
    create(range, || Ok(moorage_range(RangeAllocator::new(limit))))
}

/// Ends an allocator, with all its blocks.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_destroy(range: Option<Box<moorage_range>>) {
    destroy(range);
}

/// Raises or lowers the limit. It cannot cut off a block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_set_limit(
    range: Option<&mut moorage_range>,
    limit: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.0.set_limit(limit)?))
}

/// Allocates `size` offsets at a multiple of the power of two `alignment`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_alloc(
    range: Option<&mut moorage_range>,
    size: u64,
    alignment: u64,
    offset: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(offset, || Ok(required(range, "range")?.0.alloc_aligned(size, alignment)?.offset()))
}

/// Resizes in place if it can. Otherwise the block moves, and the old one stays allocated for the
/// caller to copy and free. `moved` may be null.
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
        let range = &mut required(range, "range")?.0;
        let block = range.block_at(offset)?;
        let placed = if let Realloc::Moved(new) = range.realloc(block, size, alignment)? {
            new
        } else {
            block
        };
        offer(moved, placed != block);
        Ok(placed.offset())
    })
}

/// Frees the block that starts at `offset`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_release(
    range: Option<&mut moorage_range>,
    offset: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.0.free_at(offset)?))
}

/// Frees `size` offsets from `offset`, which may be a part of a block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_release_part(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.0.free_range(offset, size)?))
}

/// The size of the block that starts at `offset`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_size(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(size, || Ok(required(range, "range")?.0.size_at(offset)?))
}
