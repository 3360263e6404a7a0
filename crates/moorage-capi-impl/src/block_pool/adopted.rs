//! Block pools over memory that a framework owns, and the numbers of their blocks.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::Fence;
use moorage::pool::{BlockPool, BlockPoolBuilder};

use super::options::build;
use super::{moorage_block_pool, moorage_block_pool_options};
use crate::arguments::{create, give, required};
use crate::buffer::adoption::{adopt_with, moorage_adoption};
use crate::buffer_handle::BufferRef;
use crate::status::{invalid, moorage_status};

/// Makes a pool whose blocks of `size` bytes lie in memory that you own. Block i starts i * size bytes
/// into it, unless `options`, which may be null, has an alignment. The pool never writes a block, and
/// no trim gives one back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_adopt(
    adoption: *const moorage_adoption,
    size: usize,
    options: *const moorage_block_pool_options,
    pool: Option<&mut MaybeUninit<*mut moorage_block_pool>>,
) -> moorage_status {
    // SAFETY: the promises of `moorage_adoption`, and `options` is null or valid.
    let adopt = |span, owner, after: Option<Fence>| unsafe {
        let builder = BlockPool::adopt(span, owner, size);
        build(after.into_iter().fold(builder, BlockPoolBuilder::after), 1, options)
    };
    // SAFETY: `adoption` is null or valid.
    create(pool, || unsafe { adopt_with(adoption, adopt) }.map(moorage_block_pool))
}

/// How many blocks it has, if it adopted its memory. Other pools, and null, give 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_block_count(pool: Option<&moorage_block_pool>) -> usize {
    pool.and_then(|pool| pool.0.block_count()).unwrap_or(0)
}

/// The number of the adopted block in which `buffer` starts, for a kernel's block table. Numbers count
/// from 0 in order of address.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_number_of(
    pool: Option<&moorage_block_pool>,
    buffer: BufferRef,
    number: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(number, || {
        let number = required(pool, "pool")?.0.number_of(buffer.required("buffer")?);
        number.ok_or_else(|| invalid("the buffer is not in memory that this pool adopted"))
    })
}

/// Where the adopted block of this number starts.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_address_of(
    pool: Option<&moorage_block_pool>,
    number: usize,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        let pool = &required(pool, "pool")?.0;
        let count = pool.block_count().unwrap_or(0);
        let beyond = || invalid(format!("there is no block {number} among the {count} adopted"));
        Ok(pool.span_of(number).ok_or_else(beyond)?.address.as_ptr())
    })
}
