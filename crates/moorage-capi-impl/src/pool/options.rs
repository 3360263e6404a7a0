//! A pool's options, and the part of them that block pools have too.

use std::ffi::c_char;
use std::time::Duration;

use moorage::ByteSize;
use moorage::pool::{Growth, PoolBuilder};

use super::moorage_budget;
use crate::arguments::{read_versioned, text, timeout, unknown_field, unless_zero};
use crate::domain::moorage_domains;
use crate::status::{Outcome, invalid};

/// Address ranges, committed on demand. Any free page can go back.
pub const MOORAGE_GROWTH_PAGES: u64 = 1;
/// Separate chunks, each registered once.
pub const MOORAGE_GROWTH_SEGMENTS: u64 = 2;
/// One allocation from the driver for each buffer, for sanitizers.
pub const MOORAGE_GROWTH_PASS_THROUGH: u64 = 3;

/// No thread keeps the buffers that it frees.
pub const MOORAGE_POOL_NO_THREAD_CACHE: u64 = 1;
/// Neither a request nor the pool's end waits for streams or tickets.
pub const MOORAGE_POOL_NO_PATIENCE: u64 = 2;
/// No request waits for tickets or graphs.
pub const MOORAGE_POOL_NO_TICKET_PATIENCE: u64 = 4;
/// Uses record no event, although a domain exposes the pool or it is shareable. Lending may then wait
/// for later work, unless the last use ended with moorage_use_finish.
pub const MOORAGE_POOL_LAZY_FENCES: u64 = 8;
/// Large requests get no pages of many MiB, which go back only whole. Not for a block pool.
pub const MOORAGE_POOL_NO_LARGE_PAGES: u64 = 16;
/// It can sleep, which costs each use a lock. Not for a block pool.
pub const MOORAGE_POOL_SUSPENDABLE: u64 = 32;
/// Other processes of this user can map its loans, and must touch only what is on loan to them. The
/// pool then has a thread. A forked child must not touch its memory. Not for a block pool.
pub const MOORAGE_POOL_SHAREABLE: u64 = 64;
/// It grows by pages that NCCL accepts as buffers and windows. Not for a block pool.
pub const MOORAGE_POOL_FOR_NCCL: u64 = 128;

/// The flags that a block pool takes too.
pub(crate) const COMMON_FLAGS: u64 = 2 * MOORAGE_POOL_LAZY_FENCES - 1;
const ALL_FLAGS: u64 = 2 * MOORAGE_POOL_FOR_NCCL - 1;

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
    /// Zero. Programs that were built against 0.1.0 may count on any other value being refused here.
    pub reserved: u64,
    /// MOORAGE_POOL flags. Combine them with |.
    pub flags: u64,
    /// The bytes of freed buffers that each thread may keep. The default is 4 MiB.
    pub thread_cache: usize,
    /// How long a request waits for streams, and the pool's end does: for ever if negative. By
    /// default a request waits 30 seconds, and the end 2.
    pub patience_ms: i64,
    /// How long within that a request waits for tickets and graphs. The default is 1 second.
    pub ticket_patience_ms: i64,
}

/// The options for which zero means something, and so takes a flag. `None` is the default.
pub(crate) struct Tuning {
    pub(crate) thread_cache: Option<ByteSize>,
    pub(crate) patience: Option<Duration>,
    pub(crate) ticket_patience: Option<Duration>,
}

impl Tuning {
    pub(crate) fn new(
        flags: u64,
        thread_cache: usize,
        patience_ms: i64,
        ticket_patience_ms: i64,
    ) -> Outcome<Self> {
        let is_set = |name: &str, has_value: bool, flag: u64| match (has_value, flags & flag != 0) {
            (true, true) => Err(invalid(format!("{name} is set, and so is the flag against it"))),
            (has_value, is_off) => Ok(has_value || is_off),
        };
        let time = |name, ms, flag| is_set(name, ms != 0, flag).map(|it| it.then(|| timeout(ms)));
        Ok(Self {
            thread_cache: is_set("thread_cache", thread_cache != 0, MOORAGE_POOL_NO_THREAD_CACHE)?
                .then_some(ByteSize(thread_cache)),
            patience: time("patience_ms", patience_ms, MOORAGE_POOL_NO_PATIENCE)?,
            ticket_patience: time(
                "ticket_patience_ms",
                ticket_patience_ms,
                MOORAGE_POOL_NO_TICKET_PATIENCE,
            )?,
        })
    }
}

fn apply_flags(builder: PoolBuilder, flags: u64) -> Outcome<PoolBuilder> {
    if flags & !ALL_FLAGS != 0 {
        return Err(invalid(format!("{flags} is no combination of MOORAGE_POOL flags")));
    }
    type Effect = fn(PoolBuilder) -> PoolBuilder;
    let effects: [(u64, Effect); 5] = [
        (MOORAGE_POOL_LAZY_FENCES, PoolBuilder::lazy_fences),
        (MOORAGE_POOL_NO_LARGE_PAGES, |it| it.large_pages(false)),
        (MOORAGE_POOL_SUSPENDABLE, PoolBuilder::suspendable),
        // SAFETY: the promises in that flag's comment.
        (MOORAGE_POOL_SHAREABLE, |it| unsafe { it.shareable() }),
        (MOORAGE_POOL_FOR_NCCL, PoolBuilder::for_nccl),
    ];
    let chosen = effects.into_iter().filter(|(flag, _)| flags & flag != 0);
    Ok(chosen.fold(builder, |it, (_, apply)| apply(it)))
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
    if options.reserved != 0 {
        return Err(unknown_field());
    }
    let moorage_pool_options { flags, thread_cache, patience_ms, ticket_patience_ms, .. } = options;
    let tuning = Tuning::new(flags, thread_cache, patience_ms, ticket_patience_ms)?;
    builder = apply_flags(builder, flags)?;
    builder = unless_zero(builder, options.limit, |it, limit| it.limit(ByteSize(limit)));
    builder = unless_zero(builder, options.alignment, PoolBuilder::alignment);
    builder = unless_zero(builder, options.step, |it, step| it.step(ByteSize(step)));
    builder = domains.into_iter().fold(builder, |it, domains| it.domains(domains.0.clone()));
    builder = budget.into_iter().fold(builder, |it, budget| it.budget(&budget.0));
    builder = trace.into_iter().fold(builder, PoolBuilder::trace);
    builder = tuning.thread_cache.into_iter().fold(builder, PoolBuilder::thread_cache);
    builder = tuning.patience.into_iter().fold(builder, PoolBuilder::patience);
    builder = tuning.ticket_patience.into_iter().fold(builder, PoolBuilder::ticket_patience);
    match options.growth {
        0 => Ok(builder),
        MOORAGE_GROWTH_PAGES => Ok(builder.growth(Growth::Pages)),
        MOORAGE_GROWTH_SEGMENTS => Ok(builder.growth(Growth::Segments)),
        MOORAGE_GROWTH_PASS_THROUGH => Ok(builder.growth(Growth::PassThrough)),
        other => Err(invalid(format!("{other} is no MOORAGE_GROWTH"))),
    }
}
