//! Kernels and other work on all the objects of a shadow pool.

use std::mem::MaybeUninit;

use moorage::typed::ShadowGuard;

use super::moorage_shadow_pool;
use crate::arguments::required;
use crate::buffer::{abandoned_fence, leaves_work_unfenced};
use crate::status::{Outcome, guard, moorage_status};
use crate::stream::fence::{moorage_fence, offer_fence};
use crate::stream_handle::StreamRef;

/// Has `end` end a use. If that leaves its kernels unfenced, the objects are quarantined.
fn end_use<T>(
    pool: Option<&mut moorage_shadow_pool>,
    stream: StreamRef,
    end: impl FnOnce(ShadowGuard) -> T,
) -> Outcome<T> {
    let pool = required(pool, "pool")?;
    let stream = pool.stream_or_default(stream)?;
    let ended = pool.objects.use_on(&stream).map(end);
    pool.knows_of_kernels = ended.is_ok();
    match &ended {
        Ok(_) => pool.objects.keep_awake(false)?,
        Err(cause) if leaves_work_unfenced(cause) => pool.objects.hold_until(&abandoned_fence()),
        Err(_) => {}
    }
    Ok(ended?)
}

/// As moorage_buffer_begin_use, for every object. It orders kernels after the allocations and
/// transfers of other streams. The objects' pool cannot sleep until the use or the shadow pool ends.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_begin_use(
    pool: Option<&mut moorage_shadow_pool>,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let pool = required(pool, "pool")?;
        let stream = pool.stream_or_default(stream)?;
        drop(pool.objects.use_on(&stream)?);
        pool.knows_of_kernels = false;
        Ok(pool.objects.keep_awake(true)?)
    })
}

/// As moorage_buffer_end_use, for every object.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_end_use(
    pool: Option<&mut moorage_shadow_pool>,
    stream: StreamRef,
) -> moorage_status {
    guard(|| end_use(pool, stream, |using| drop(using)))
}

/// As moorage_shadow_end_use, but it ends as moorage_use_finish does. `fence` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_finish_use(
    pool: Option<&mut moorage_shadow_pool>,
    stream: StreamRef,
    fence: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    guard(|| {
        offer_fence(fence, end_use(pool, stream, |using| using.finish())??);
        Ok(())
    })
}

/// As moorage_buffer_hold_until, for every object.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_hold_until(
    pool: Option<&mut moorage_shadow_pool>,
    fence: Option<&moorage_fence>,
) -> moorage_status {
    guard(|| {
        required(pool, "pool")?.objects.hold_until(&required(fence, "fence")?.0);
        Ok(())
    })
}

/// Blocks until the pool's transfers and uses have finished, and the fences that it was given have passed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shadow_wait(pool: Option<&mut moorage_shadow_pool>) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.objects.wait()?))
}
