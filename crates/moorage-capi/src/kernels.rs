//! Memory for kernels that Moorage is not told of, such as those of Thrust and RMM.

use std::mem::MaybeUninit;

use crate::arguments::{give, required};
use crate::buffer_handle::BufferMut;
use crate::by_address::hold_for_device;
use crate::pool::moorage_pool;
use crate::region::memory::moorage_memory_type;
use crate::status::{guard, moorage_status};

/// The type of the memory that it hands out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_memory_type(
    pool: Option<&moorage_pool>,
    memory: Option<&mut MaybeUninit<moorage_memory_type>>,
) -> moorage_status {
    give(memory, || Ok(required(pool, "pool")?.pool.memory_type().into()))
}

/// Notes the work that every stream has so far as work on the buffer. A moorage_buffer_free after it is as
/// safe as cudaFree and hipFree. moorage_pool_release_after_device says which streams count, and the cost.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_hold_for_device(mut buffer: BufferMut) -> moorage_status {
    guard(|| hold_for_device(buffer.required("buffer")?))
}
