//! Pools of one size.

pub mod adopted;
pub mod options;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::ByteSize;
use moorage::pool::BlockPool;

use self::options::build;
pub use self::options::moorage_block_pool_options;
use crate::arguments::{bytes, bytes_mut, create, give, offer, required};
use crate::buffer_handle::{BufferMut, BufferRef, OwnedBuffer};
use crate::device::{moorage_device, moorage_source};
use crate::pool::{moorage_census, moorage_stats, write_stats};
use crate::status::{destroy, guard, moorage_status};
use crate::stream_handle::StreamRef;

/// Hands out buffers of one size.
#[derive(Debug)]
pub struct moorage_block_pool(pub(crate) BlockPool);

/// Makes a pool of blocks of `size` bytes. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_create(
    source: Option<&moorage_source>,
    size: usize,
    options: *const moorage_block_pool_options,
    pool: Option<&mut MaybeUninit<*mut moorage_block_pool>>,
) -> moorage_status {
    create(pool, || {
        let builder = BlockPool::builder(Arc::clone(&required(source, "source")?.0), size);
        // SAFETY: `options` is null or valid.
        unsafe { build(builder, 64, options) }.map(moorage_block_pool)
    })
}

/// Ends a block pool. Its blocks may outlive it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_destroy(pool: Option<Box<moorage_block_pool>>) {
    destroy(pool);
}

/// The bytes of each block. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_block_size(pool: Option<&moorage_block_pool>) -> usize {
    pool.map_or(0, |pool| pool.0.block_len())
}

/// The most blocks that may exist, or SIZE_MAX if it has no quota and no adopted memory. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_quota(pool: Option<&moorage_block_pool>) -> usize {
    pool.map_or(0, |pool| pool.0.quota().unwrap_or(usize::MAX))
}

/// How many blocks their holders must free before the quota has room for all who wait, and then for
/// `count` more. A cache evicts that many. Pending blocks count as on their way back. It costs as much
/// as a census.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_shortfall(
    pool: Option<&moorage_block_pool>,
    count: usize,
    blocks: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(blocks, || Ok(required(pool, "pool")?.0.shortfall(count)))
}

/// Takes a block as moorage_pool_alloc would. With a `stream`, which may be null, it can reuse one on
/// which that stream still has work. At the quota it waits for streams and tickets, within the pool's
/// patience, but for no holder, and then returns MOORAGE_OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_acquire_on(
    pool: Option<&moorage_block_pool>,
    stream: StreamRef,
    block: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(block, || {
        let pool = &required(pool, "pool")?.0;
        let block = match stream.optional()? {
            // C writes such memory through a bare pointer, which a graph's temporaries would overwrite.
            Some(stream)
                if !(pool.memory_type().is_cpu_accessible() && stream.is_capturing()?) =>
            {
                pool.acquire_on(stream)
            }
            _ => pool.acquire(),
        };
        Ok(block?.into())
    })
}

/// Makes sure that the pool has `blocks` blocks, those that are out included: all or none.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_warm_up(
    pool: Option<&moorage_block_pool>,
    blocks: usize,
) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.0.warm_up(blocks)?))
}

/// As moorage_pool_trim.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_trim(
    pool: Option<&moorage_block_pool>,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.0.trim().map(|bytes| offer(released, bytes))?))
}

/// As moorage_pool_trim_to.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_trim_to(
    pool: Option<&moorage_block_pool>,
    keep: usize,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        offer(released, required(pool, "pool")?.0.trim_to(ByteSize(keep))?);
        Ok(())
    })
}

/// As moorage_pool_stats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_stats(
    pool: Option<&moorage_block_pool>,
    stats: *mut moorage_stats,
) -> moorage_status {
    // SAFETY: `stats` is null or has the size that it states.
    guard(|| unsafe { write_stats(stats, required(pool, "pool")?.0.stats()) })
}

/// As moorage_pool_reset_peaks.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_reset_peaks(
    pool: Option<&moorage_block_pool>,
) -> moorage_status {
    guard(|| required(pool, "pool").map(|pool| pool.0.reset_peaks()))
}

/// As moorage_pool_census.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_census(
    pool: Option<&moorage_block_pool>,
    census: Option<&mut MaybeUninit<*mut moorage_census>>,
) -> moorage_status {
    create(census, || Ok(required(pool, "pool")?.0.census().into()))
}

/// As moorage_pool_grant_access.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_grant_access(
    pool: Option<&moorage_block_pool>,
    peer: Option<&moorage_device>,
) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.0.grant_access(required(peer, "peer")?.own_memory()?)?))
}

/// Copies `size` bytes of `data` to `offset` in `target`, through the pool's blocks, which should be
/// pinned. It returns once `data` is read, with the last blocks still on their way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_stage_upload(
    pool: Option<&moorage_block_pool>,
    mut target: BufferMut,
    offset: usize,
    data: *const c_void,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        // SAFETY: `data` has `size` bytes.
        let (pool, data) = (&required(pool, "pool")?.0, unsafe { bytes(data, size) }?);
        Ok(pool.stage_upload(target.writable("target")?, offset, data, stream.required()?)?)
    })
}

/// Copies `size` bytes from `offset` in `source` to `data`, likewise. Blocks until all have arrived.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_stage_download(
    pool: Option<&moorage_block_pool>,
    source: BufferRef,
    offset: usize,
    data: *mut c_void,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        // SAFETY: `data` has `size` bytes.
        let (pool, data) = (&required(pool, "pool")?.0, unsafe { bytes_mut(data, size) }?);
        Ok(pool.stage_download(source.readable("source")?, offset, data, stream.required()?)?)
    })
}
