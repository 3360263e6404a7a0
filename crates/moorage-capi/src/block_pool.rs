//! Pools of one size.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::pool::{BlockPool, BlockPoolBuilder};

use crate::arguments::{Context, create, offer, read_versioned, required, unless_zero};
use crate::device::moorage_source;
use crate::domain::moorage_domains;
use crate::pool::{moorage_budget, moorage_stats, write_stats};
use crate::status::{callback_outcome, destroy, guard, moorage_status};

/// Hands out buffers of one size.
#[derive(Debug)]
pub struct moorage_block_pool(pub(crate) BlockPool);

/// A block pool's options.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_block_pool_options {
    /// sizeof(moorage_block_pool_options).
    pub struct_size: usize,
    /// The default is 64.
    pub alignment: usize,
    /// The byte of each block that is aligned, such as the first after a header.
    pub aligned_offset: usize,
    /// The most blocks that may exist. The default is no limit.
    pub quota: usize,
    /// The default starts at 64 KiB and doubles.
    pub blocks_per_segment: usize,
    /// What each segment is registered with.
    pub domains: *const moorage_domains,
    /// A budget to share.
    pub budget: *const moorage_budget,
    /// Prepares each block once, before it is first handed out, and returns 0.
    pub initialise: Option<
        unsafe extern "C" fn(context: *mut c_void, block: *mut c_void, size: usize) -> c_int,
    >,
    /// The first argument of `initialise`. Keep it until the pool is destroyed.
    pub context: *mut c_void,
}

/// Makes a pool of blocks of `size` bytes. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_create(
    source: Option<&moorage_source>,
    size: usize,
    options: *const moorage_block_pool_options,
    pool: Option<&mut MaybeUninit<*mut moorage_block_pool>>,
) -> moorage_status {
    create(pool, || {
        // SAFETY: `options` is null, or has the size that it states and valid pointers.
        let (domains, budget, options) = unsafe {
            let options = read_versioned(options)?;
            (options.domains.as_ref(), options.budget.as_ref(), options)
        };
        let alignment = if options.alignment == 0 { 64 } else { options.alignment };
        let mut builder = BlockPool::builder(Arc::clone(&required(source, "source")?.0), size)
            .alignment_at(alignment, options.aligned_offset);
        builder = unless_zero(builder, options.quota, BlockPoolBuilder::quota);
        builder =
            unless_zero(builder, options.blocks_per_segment, BlockPoolBuilder::blocks_per_segment);
        builder = domains.into_iter().fold(builder, |it, domains| it.domains(domains.0.clone()));
        builder = budget.into_iter().fold(builder, |it, budget| it.budget(&budget.0));
        if let (Some(initialise), context) = (options.initialise, Context(options.context)) {
            builder = builder.initialiser(move |block| {
                block.wait()?;
                // SAFETY: the user's own callback, with its context and a block that is idle.
                let code = unsafe { initialise(context.get(), block.address().as_ptr(), size) };
                callback_outcome("initialise", size, code)
            });
        }
        Ok(moorage_block_pool(builder.build()?))
    })
}

/// Ends a block pool. Its blocks may outlive it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_destroy(pool: Option<Box<moorage_block_pool>>) {
    destroy(pool);
}

/// As moorage_pool_trim.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_trim(
    pool: Option<&moorage_block_pool>,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| Ok(required(pool, "pool")?.0.trim().map(|bytes| offer(released, bytes))?))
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
