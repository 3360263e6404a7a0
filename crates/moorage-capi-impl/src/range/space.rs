//! Changing the offsets that a range allocator manages, and looking at what is free.

use std::mem::MaybeUninit;

use ::moorage_range::{Hole, RangeAllocator};

use super::moorage_range;
use crate::arguments::{give, required};
use crate::status::{Outcome, guard, invalid, moorage_status};

/// A run of free offsets.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_hole {
    /// Where it starts.
    pub offset: u64,
    /// Its size.
    pub size: u64,
}

fn hole_around(blocks: &RangeAllocator, offset: u64) -> Outcome<Hole> {
    let found =
        blocks.holes().find(|hole| (hole.offset..hole.offset + hole.size).contains(&offset));
    found.ok_or_else(|| invalid(format!("offset {offset} is not free")))
}

/// Raises or lowers the limit. It cannot cut off a block, or run into an added span.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_set_limit(
    range: Option<&mut moorage_range>,
    limit: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.blocks.set_limit(limit)?))
}

/// Where the main range ends. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_limit(range: Option<&moorage_range>) -> u64 {
    range.map_or(0, |range| range.blocks.limit())
}

/// The sum of the sizes of all blocks. Linear in the blocks and holes. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_allocated(range: Option<&moorage_range>) -> u64 {
    range.map_or(0, |range| range.blocks.allocated())
}

/// Lists the first `capacity` holes, in an order that depends on the calls so far alone. `*count` is
/// how many there are in all. With capacity 0, `holes` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_range_holes(
    range: Option<&moorage_range>,
    holes: *mut moorage_hole,
    capacity: usize,
    count: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(count, || {
        let blocks = &required(range, "range")?.blocks;
        if holes.is_null() && capacity != 0 {
            return Err(invalid("holes is null"));
        }
        for (at, Hole { offset, size, .. }) in blocks.holes().take(capacity).enumerate() {
            // SAFETY: `holes` has room for `capacity`.
            unsafe { holes.add(at).write(moorage_hole { offset, size }) };
        }
        Ok(blocks.holes().count())
    })
}

/// Allocates exactly `size` offsets from `offset`, which lie in one hole. Linear in the holes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_alloc_at(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
) -> moorage_status {
    guard(|| {
        let blocks = &mut required(range, "range")?.blocks;
        Ok(blocks.alloc_in(hole_around(blocks, offset)?, offset, size).map(drop)?)
    })
}

/// Adds offsets apart from the main range. No block reaches from one span into another, even where
/// they touch.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_add_span(
    range: Option<&mut moorage_range>,
    offset: u64,
    size: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.blocks.add_span(offset, size).map(drop)?))
}

/// Removes the added span in which `offset` lies. It must have no blocks. Linear in the holes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_remove_span(
    range: Option<&mut moorage_range>,
    offset: u64,
) -> moorage_status {
    guard(|| {
        let blocks = &mut required(range, "range")?.blocks;
        Ok(blocks.remove_span(hole_around(blocks, offset)?)?)
    })
}

/// Removes the hole in which `offset` lies from its added span. What is on either side becomes a
/// span of its own. Linear in the holes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_cut_out(
    range: Option<&mut moorage_range>,
    offset: u64,
) -> moorage_status {
    guard(|| {
        let blocks = &mut required(range, "range")?.blocks;
        Ok(blocks.cut_out(hole_around(blocks, offset)?)?)
    })
}

/// Turns the main range into an added span, and starts an empty main range at `start`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_move_main(
    range: Option<&mut moorage_range>,
    start: u64,
) -> moorage_status {
    guard(|| Ok(required(range, "range")?.blocks.move_main(start)?))
}
