//! A block pool's options.

use std::ffi::{c_int, c_void};

use moorage::pool::{BlockPool, BlockPoolBuilder};

use crate::arguments::{read_versioned, unless_zero};
use crate::buffer::adoption::Release;
use crate::buffer_handle::BufferMut;
use crate::domain::moorage_domains;
use crate::pool::moorage_budget;
use crate::pool::options::{COMMON_FLAGS, MOORAGE_POOL_LAZY_FENCES, Tuning};
use crate::status::{Outcome, call_back, invalid};

/// A block pool's options.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_block_pool_options {
    /// sizeof(moorage_block_pool_options).
    pub struct_size: usize,
    /// The default is 64, and 1 in adopted memory.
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
    /// An errno is no status: see moorage_set_callback_error.
    pub initialise: Option<
        unsafe extern "C" fn(context: *mut c_void, block: *mut c_void, size: usize) -> c_int,
    >,
    /// The first argument of each callback. Keep it until the pool is destroyed.
    pub context: *mut c_void,
    /// In place of `initialise`: it gets the block as a buffer, so it can ask for its registration
    /// with moorage_buffer_handle, or fill it on a stream. It must not free, lend or keep the buffer.
    pub initialise_block:
        Option<unsafe extern "C" fn(context: *mut c_void, block: BufferMut) -> c_int>,
    /// Called once no other callback will be, unless the pool could not be made. May be null.
    pub release: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// MOORAGE_POOL flags. Combine them with |.
    pub flags: u64,
    /// As in moorage_pool_options.
    pub thread_cache: usize,
    /// As in moorage_pool_options.
    pub patience_ms: i64,
    /// As in moorage_pool_options.
    pub ticket_patience_ms: i64,
}

impl moorage_block_pool_options {
    fn tune(&self, mut builder: BlockPoolBuilder) -> Outcome<BlockPoolBuilder> {
        let Self { flags, thread_cache, patience_ms, ticket_patience_ms, .. } = *self;
        if flags & !COMMON_FLAGS != 0 {
            return Err(invalid(format!(
                "{flags} has MOORAGE_POOL flags that no block pool takes"
            )));
        }
        if flags & MOORAGE_POOL_LAZY_FENCES != 0 {
            builder = builder.lazy_fences();
        }
        let tuning = Tuning::new(flags, thread_cache, patience_ms, ticket_patience_ms)?;
        builder = tuning.thread_cache.into_iter().fold(builder, BlockPoolBuilder::thread_cache);
        builder = tuning.patience.into_iter().fold(builder, BlockPoolBuilder::patience);
        Ok(tuning.ticket_patience.into_iter().fold(builder, BlockPoolBuilder::ticket_patience))
    }

    fn add_initialiser(
        &self,
        builder: BlockPoolBuilder,
        owner: Release,
    ) -> Outcome<BlockPoolBuilder> {
        let (by_address, by_buffer) = match (self.initialise, self.initialise_block) {
            (None, None) => return Ok(builder),
            (Some(_), Some(_)) => {
                return Err(invalid("set only one of initialise and initialise_block"));
            }
            one => one,
        };
        Ok(builder.initialiser(move |block| {
            block.wait()?;
            let (context, address, size) = (owner.context(), block.address().as_ptr(), block.len());
            // SAFETY: the user's own callback, with its context and a block that is idle.
            call_back("initialise", size, || unsafe {
                (by_address.map(|initialise| initialise(context, address, size)))
                    .or_else(|| by_buffer.map(|initialise| initialise(context, block.into())))
                    .unwrap_or(0)
            })
        }))
    }
}

/// `options` is null, or has the size that it states and valid pointers.
pub(super) unsafe fn build(
    mut builder: BlockPoolBuilder,
    default_alignment: usize,
    options: *const moorage_block_pool_options,
) -> Outcome<BlockPool> {
    // SAFETY: the caller's promise.
    let (domains, budget, options) = unsafe {
        let options = read_versioned(options)?;
        (options.domains.as_ref(), options.budget.as_ref(), options)
    };
    let alignment = if options.alignment == 0 { default_alignment } else { options.alignment };
    builder = options.tune(builder)?.alignment_at(alignment, options.aligned_offset);
    builder = unless_zero(builder, options.quota, BlockPoolBuilder::quota);
    builder =
        unless_zero(builder, options.blocks_per_segment, BlockPoolBuilder::blocks_per_segment);
    builder = domains.into_iter().fold(builder, |it, domains| it.domains(domains.0.clone()));
    builder = budget.into_iter().fold(builder, |it, budget| it.budget(&budget.0));
    let owner = Release::of(options.context);
    let pool = options.add_initialiser(builder, owner.clone())?.build()?;
    owner.arm(options.release);
    Ok(pool)
}
