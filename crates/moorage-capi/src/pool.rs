//! Pools of any size, and budgets.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::pool::{Budget, Growth, PoolBuilder, Stats};
use moorage::{ByteSize, Pool};

use crate::arguments::{
    create, offer, read_versioned, required, text, unless_zero, write_versioned,
};
use crate::by_address::ByAddress;
use crate::device::moorage_source;
use crate::domain::moorage_domains;
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// Address ranges, committed on demand. They cannot be registered.
pub const MOORAGE_GROWTH_PAGES: u64 = 1;
/// Separate chunks, each registered once.
pub const MOORAGE_GROWTH_SEGMENTS: u64 = 2;
/// One allocation from the driver for each buffer, for sanitizers.
pub const MOORAGE_GROWTH_PASS_THROUGH: u64 = 3;

/// Hands out buffers of any size, and reuses each only when that is safe.
#[derive(Debug)]
pub struct moorage_pool {
    /// Before the pool, so that its drop finds them free.
    pub(crate) by_address: ByAddress,
    pub(crate) pool: Pool,
}

/// A cap on the memory that several pools reserve together.
#[derive(Debug)]
pub struct moorage_budget(pub(crate) Budget);

/// A pool's options.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_pool_options {
    /// sizeof(moorage_pool_options).
    pub struct_size: usize,
    /// The most bytes to reserve. The default is no limit.
    pub limit: usize,
    /// Of every buffer. The default is 256.
    pub alignment: usize,
    /// A MOORAGE_GROWTH. The default is pages where that is possible.
    pub growth: u64,
    /// The least by which it grows.
    pub step: usize,
    /// What each segment is registered with.
    pub domains: *const moorage_domains,
    /// A budget to share.
    pub budget: *const moorage_budget,
    /// A file in which to record allocations and frees.
    pub trace: *const c_char,
}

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
}

/// `out` is null, or has the size that it states.
pub(crate) unsafe fn write_stats(out: *mut moorage_stats, stats: Stats) -> Outcome {
    let Stats {
        live,
        pending,
        quarantined,
        reserved,
        peak_reserved,
        largest_gap,
        allocations,
        driver_calls,
        registrations,
        ..
    } = stats;
    let stats = moorage_stats {
        struct_size: 0,
        live,
        pending,
        quarantined,
        reserved,
        peak_reserved,
        largest_gap,
        allocations,
        driver_calls,
        registrations,
    };
    // SAFETY: the caller's promise.
    unsafe { write_versioned(out, &stats) }
}

/// `options` is null, or has the size that it states and valid pointers.
pub(crate) unsafe fn configure(
    mut builder: PoolBuilder,
    options: *const moorage_pool_options,
) -> Outcome<PoolBuilder> {
    // SAFETY: the caller's promise.
    let (domains, budget, trace, options) = unsafe {
        let options = read_versioned(options)?;
        (options.domains.as_ref(), options.budget.as_ref(), text(options.trace)?, options)
    };
    builder = unless_zero(builder, options.limit, |it, limit| it.limit(ByteSize(limit)));
    builder = unless_zero(builder, options.alignment, PoolBuilder::alignment);
    builder = unless_zero(builder, options.step, |it, step| it.step(ByteSize(step)));
    builder = domains.into_iter().fold(builder, |it, domains| it.domains(domains.0.clone()));
    builder = budget.into_iter().fold(builder, |it, budget| it.budget(&budget.0));
    builder = trace.into_iter().fold(builder, PoolBuilder::trace);
    match options.growth {
        0 => Ok(builder),
        MOORAGE_GROWTH_PAGES => Ok(builder.growth(Growth::Pages)),
        MOORAGE_GROWTH_SEGMENTS => Ok(builder.growth(Growth::Segments)),
        MOORAGE_GROWTH_PASS_THROUGH => Ok(builder.growth(Growth::PassThrough)),
        other => Err(invalid(format!("{other} is no MOORAGE_GROWTH"))),
    }
}

/// Makes a budget of `limit` bytes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_create(
    limit: usize,
    budget: Option<&mut MaybeUninit<*mut moorage_budget>>,
) -> moorage_status {
    create(budget, || Ok(moorage_budget(Budget::new(ByteSize(limit)))))
}

/// Ends a budget's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_destroy(budget: Option<Box<moorage_budget>>) {
    destroy(budget);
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
        Ok(moorage_pool {
            by_address: ByAddress::default(),
            // SAFETY: `options` is null or valid.
            pool: unsafe { configure(builder, options) }?.build()?,
        })
    })
}

/// Ends a pool, and the memory that came from moorage_pool_malloc, on which your work must have
/// finished. Buffers may outlive it. It waits up to two seconds for streams.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_destroy(pool: Option<Box<moorage_pool>>) {
    destroy(pool);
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

/// Fills `stats`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_pool_stats(
    pool: Option<&moorage_pool>,
    stats: *mut moorage_stats,
) -> moorage_status {
    // SAFETY: `stats` is null or has the size that it states.
    guard(|| unsafe { write_stats(stats, required(pool, "pool")?.pool.stats()) })
}

/// Releases idle memory that outlived its pool or region. `released` may be null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_collect(released: Option<&mut MaybeUninit<usize>>) -> moorage_status {
    guard(|| {
        offer(released, moorage::collect());
        Ok(())
    })
}
