//! The range allocator with the arguments of Open MPI's shadow allocator.

use std::ffi::{c_int, c_uint};
use std::mem::MaybeUninit;

use super::moorage_range;
use crate::arguments::{give, required};
use crate::status::{Outcome, invalid, moorage_status};

/// The offset of a new block as an index. A block that lies too high is freed again.
fn index_of_new(range: &mut moorage_range, offset: u64) -> Outcome<c_uint> {
    offset.try_into().or_else(|_| {
        range.release(offset)?;
        Err(invalid(format!("offset {offset} does not fit an unsigned index")))
    })
}

/// As sshmem_ucx_shadow_alloc: moorage_range_alloc with no alignment, and an unsigned result.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_alloc_index(
    range: Option<&mut moorage_range>,
    count: c_uint,
    index: Option<&mut MaybeUninit<c_uint>>,
) -> moorage_status {
    give(index, || {
        let range = required(range, "range")?;
        let offset = range.alloc(count.into(), 1)?;
        index_of_new(range, offset)
    })
}

/// As sshmem_ucx_shadow_realloc: the new size comes before the block. `*inplace` is 1 if the block
/// stayed. If it is 0, copy the old block and then free it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_range_realloc_index(
    range: Option<&mut moorage_range>,
    count: c_uint,
    old_index: c_uint,
    index: Option<&mut MaybeUninit<c_uint>>,
    inplace: Option<&mut MaybeUninit<c_int>>,
) -> moorage_status {
    give(index, || {
        let (range, inplace) = (required(range, "range")?, required(inplace, "inplace")?);
        let placed = range.realloc(old_index.into(), count.into(), 1)?;
        let index = if placed.moved { index_of_new(range, placed.offset)? } else { old_index };
        inplace.write((!placed.moved).into());
        Ok(index)
    })
}
