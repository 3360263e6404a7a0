//! A pool's figures.

use moorage::pool::Stats;

use super::moorage_pool;
use crate::arguments::{required, write_versioned};
use crate::status::{Outcome, guard, moorage_status};

/// A pool's figures. Sizes are in bytes.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_stats {
    /// sizeof(moorage_stats).
    pub struct_size: usize,
    /// In buffers and loans.
    pub live: usize,
    /// Freed, and still waiting for a stream or a ticket.
    pub pending: usize,
    /// Never to be reused.
    pub quarantined: usize,
    /// Held from the driver.
    pub reserved: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
    /// The largest free run.
    pub largest_gap: usize,
    /// The buffers handed out.
    pub allocations: u64,
    /// The calls that got or released memory.
    pub driver_calls: u64,
    /// The registrations made.
    pub registrations: u64,
    /// Idle in threads' caches.
    pub cached: usize,
    /// What a pool that is asleep needs to wake, at most.
    pub suspended: usize,
    /// The allocations that a thread's cache served.
    pub cache_hits: u64,
    /// The most that `live` has been. It may be too high by what threads' caches can hold.
    pub peak_live: usize,
}

/// `out` is null, or has the size that it states.
pub(crate) unsafe fn write_stats(out: *mut moorage_stats, stats: Stats) -> Outcome {
    let stats = moorage_stats {
        struct_size: 0,
        live: stats.live,
        pending: stats.pending,
        quarantined: stats.quarantined,
        reserved: stats.reserved,
        peak_reserved: stats.peak_reserved,
        largest_gap: stats.largest_gap,
        allocations: stats.allocations,
        driver_calls: stats.driver_calls,
        registrations: stats.registrations,
        cached: stats.cached,
        suspended: stats.suspended,
        cache_hits: stats.cache_hits,
        peak_live: stats.peak_live,
    };
    // SAFETY: the caller's promise.
    unsafe { write_versioned(out, &stats) }
}

/// Fills `stats`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_pool_stats(
    pool: Option<&moorage_pool>,
    stats: *mut moorage_stats,
) -> moorage_status {
    // SAFETY: `stats` is null or has the size that it states.
    guard(|| unsafe { write_stats(stats, required(pool, "pool")?.pool.stats()) })
}

/// Starts peak_live and peak_reserved afresh, from what it has now.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_reset_peaks(pool: Option<&moorage_pool>) -> moorage_status {
    guard(|| required(pool, "pool").map(|pool| pool.pool.reset_peaks()))
}

/// The bytes that it holds from the driver, at the cost of one load. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_reserved(pool: Option<&moorage_pool>) -> usize {
    pool.map_or(0, |pool| pool.pool.reserved())
}
