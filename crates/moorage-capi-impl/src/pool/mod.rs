//! Pools of any size.

pub mod budget;
pub mod census;
pub mod options;
mod registered;
pub mod shortage;
pub mod sleep;
pub mod stats;

use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::{ByteSize, Pool};

pub use self::budget::moorage_budget;
pub use self::census::moorage_census;
pub(crate) use self::options::configure;
pub use self::options::{MOORAGE_GROWTH_PAGES, moorage_pool_options};
use self::registered::RegisteredRuns;
pub use self::stats::moorage_stats;
pub(crate) use self::stats::write_stats;
use crate::arguments::{create, give, offer, required};
use crate::by_address::ByAddress;
use crate::default_pool::moorage_pool_is_default;
use crate::device::{moorage_device, moorage_source};
use crate::region::memory::moorage_memory_type;
use crate::status::{destroy, guard, moorage_status};

/// Hands out buffers of any size, and reuses each only when that is safe.
#[derive(Debug)]
pub struct moorage_pool {
    /// Before the pool, so that its drop finds them free.
    pub(crate) by_address: ByAddress,
    pub(crate) pool: Pool,
    pub(crate) registered: RegisteredRuns,
}

impl From<Pool> for moorage_pool {
    fn from(pool: Pool) -> Self {
        Self { by_address: ByAddress::default(), pool, registered: RegisteredRuns::default() }
    }
}

impl AsRef<Pool> for moorage_pool {
    fn as_ref(&self) -> &Pool {
        &self.pool
    }
}

/// Makes a pool. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_pool_create(
    source: Option<&moorage_source>,
    options: *const moorage_pool_options,
    pool: Option<&mut MaybeUninit<*mut moorage_pool>>,
) -> moorage_status {
    create(pool, || {
        let builder = Pool::builder(Arc::clone(&required(source, "source")?.0));
        // SAFETY: `options` is null or valid.
        Ok(unsafe { configure(builder, options) }?.build()?.into())
    })
}

/// Ends a pool, and the memory that came from moorage_pool_malloc, on which your work must have
/// finished. Buffers may outlive it. It waits for streams: by default, up to two seconds. A default
/// pool is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_pool_destroy(pool: *mut moorage_pool) {
    if !pool.is_null() && !moorage_pool_is_default(pool) {
        // SAFETY: any other pool is a box that `create` made, and this call has it to itself.
        destroy(unsafe { Box::from_raw(pool) });
    }
}

/// The type of the memory that it hands out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_memory_type(
    pool: Option<&moorage_pool>,
    memory: Option<&mut MaybeUninit<moorage_memory_type>>,
) -> moorage_status {
    give(memory, || Ok(required(pool, "pool")?.pool.memory_type().into()))
}

/// Makes sure that a run of `size` bytes is free.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_warm_up(pool: Option<&moorage_pool>, size: usize) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.pool.warm_up(ByteSize(size))?))
}

/// Gives all idle memory back to the driver, which may block. It does not wait for pending memory.
/// `released` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_trim(
    pool: Option<&moorage_pool>,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.pool.trim().map(|bytes| offer(released, bytes))?))
}

/// As moorage_pool_trim, but stops once no more than `keep` bytes are reserved.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_trim_to(
    pool: Option<&moorage_pool>,
    keep: usize,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        offer(released, required(pool, "pool")?.pool.trim_to(ByteSize(keep))?);
        Ok(())
    })
}

/// The most bytes that it may reserve, or SIZE_MAX if it has no limit of its own. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_limit(pool: Option<&moorage_pool>) -> usize {
    pool.map_or(0, |pool| pool.pool.limit().unwrap_or(usize::MAX))
}

/// Changes its limit. Here 0 is a limit of no bytes, and SIZE_MAX is no limit. What is idle above it
/// goes back at once. No live buffer is taken, so the pool may stay above it, and does not grow
/// meanwhile. The limit is changed even if the driver refuses memory. `released` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_set_limit(
    pool: Option<&moorage_pool>,
    limit: usize,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        offer(released, required(pool, "pool")?.pool.set_limit(ByteSize(limit))?);
        Ok(())
    })
}

/// Lets the kernels and fills of another GPU of the same driver use all of the pool's memory, now and
/// later, for good. Copies between GPUs need no grant.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_grant_access(
    pool: Option<&moorage_pool>,
    peer: Option<&moorage_device>,
) -> moorage_status {
    guard(|| {
        Ok(required(pool, "pool")?.pool.grant_access(required(peer, "peer")?.own_memory()?)?)
    })
}

/// Writes the latest frees to its trace, and reports any write that has failed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_flush_trace(pool: Option<&moorage_pool>) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.pool.flush_trace()?))
}

/// Releases idle memory that outlived its pool or region, and ends the registrations that a cache let
/// go while they were on loan, if those loans are over. `released`, which may be null, gets the bytes
/// that came from pools.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_collect(released: Option<&mut MaybeUninit<usize>>) -> moorage_status {
    guard(|| {
        offer(released, moorage::collect());
        Ok(())
    })
}
