//! Putting a pool to sleep, and waking it.

use std::mem::MaybeUninit;

use moorage::pool::Contents;

use super::moorage_pool;
use crate::arguments::{offer, required};
use crate::status::{guard, invalid, moorage_status};
use crate::stream_handle::StreamRef;

/// Ends the keys of a pool that has MOORAGE_POOL_SUSPENDABLE, and gives all its memory back, but keeps
/// its addresses. With a `store`, which should be pinned, `stream` copies the contents there and later
/// back. If both are null the contents are lost. `released` may be null.
///
/// It first waits for the work on the pool's buffers, within its patience. It returns MOORAGE_BUSY,
/// with their counts, while there are loans or uses that have not ended. It does not see the CPU, or
/// work on what moorage_pool_malloc gave: finish that first, and touch nothing until the pool has woken.
/// Meanwhile memory may be freed, by address with no stream. Any use or allocation returns
/// MOORAGE_SUSPENDED.
///
/// If a domain or the driver will not let go of something, the pool sleeps although this fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_pool_suspend(
    pool: Option<&moorage_pool>,
    store: Option<&moorage_pool>,
    stream: StreamRef,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        let contents = match (store, stream.optional()?) {
            (Some(store), Some(stream)) => Contents::Keep { store: &store.pool, stream },
            (None, None) => Contents::Discard,
            _ => return Err(invalid("keeping the contents takes both a store and a stream")),
        };
        // SAFETY: the promise in the comment above.
        let slept = unsafe { required(pool, "pool")?.pool.suspend_unchecked(contents) };
        offer(released, slept?);
        Ok(())
    })
}

/// Maps memory at the same addresses, copies back what was kept, and registers it with new keys. A
/// `stream`, which may be null, makes that copy in place of the one that made the first. After a
/// failure the pool is still asleep, with its contents. It does nothing if the pool is awake.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_resume(
    pool: Option<&moorage_pool>,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let pool = &required(pool, "pool")?.pool;
        Ok(stream.optional()?.map_or_else(|| pool.resume(), |stream| pool.resume_on(stream))?)
    })
}

/// Whether it is asleep, or on its way there. Null gives false.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_is_suspended(pool: Option<&moorage_pool>) -> bool {
    pool.is_some_and(|pool| pool.pool.is_suspended())
}
