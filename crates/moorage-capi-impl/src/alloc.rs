//! Allocating and freeing: the calls whose every instruction counts.
//!
//! Each tries its [`Warm`] case first, which cannot fail or panic. Anything else is a jump to a twin with
//! the same arguments, so that the warm case saves no registers and sets up no frame for errors.

use std::mem::MaybeUninit;

use moorage::Buffer;
use moorage::pool::{Request, Warm};

use crate::arguments::{give, required, timeout, unless_zero};
use crate::block_pool::moorage_block_pool;
use crate::buffer_handle::OwnedBuffer;
use crate::pool::moorage_pool;
use crate::status::{Outcome, end, invalid, moorage_status};
use crate::stream_handle::StreamRef;
use crate::this_thread::{remember, warm};

/// Fill the new memory with zeros: on the stream if there is one, or else by the CPU. A stream's fill is
/// asynchronous and would land over what the CPU writes meanwhile, so for memory that the CPU uses first,
/// give no stream or call moorage_buffer_data.
pub const MOORAGE_ALLOC_ZEROED: u32 = 1;
/// For contents that must last from one launch of a graph to the next, as those of an input do.
/// The buffer is then no temporary: see moorage_pool_alloc.
pub const MOORAGE_ALLOC_LASTING: u32 = 2;

/// Tells the compiler that a branch is the rare one, without making it optimise the callee for size.
macro_rules! rarely {
    ($call:expr) => {{
        #[cold]
        fn mark() {}
        mark();
        $call
    }};
}
pub(crate) use rarely;

impl moorage_pool {
    #[inline(always)]
    pub(crate) fn alloc(
        &self,
        size: usize,
        alignment: usize,
        stream: StreamRef,
        flags: u32,
    ) -> Outcome<Buffer> {
        remember();
        let request = unless_zero(Request::new(size), alignment, Request::aligned);
        let request = stream.optional()?.into_iter().fold(request, Request::on);
        // C writes such memory through a bare pointer, which a graph's temporaries would overwrite.
        let lasts =
            flags & MOORAGE_ALLOC_LASTING != 0 || self.pool.memory_type().is_cpu_accessible();
        let request = if lasts { request.lasting() } else { request };
        let request = match flags & !MOORAGE_ALLOC_LASTING {
            0 => request,
            MOORAGE_ALLOC_ZEROED => request.zeroed(),
            _ => return Err(invalid(format!("{flags} is no combination of MOORAGE_ALLOC flags"))),
        };
        Ok(self.pool.alloc_with(request)?)
    }
}

#[inline(always)]
pub(crate) fn alloc_warm(
    thread: Warm,
    pool: &moorage_pool,
    size: usize,
    alignment: usize,
    stream: StreamRef,
) -> Option<Buffer> {
    match stream.is_null() {
        true => thread.alloc(&pool.pool, size, alignment, None),
        false => thread.alloc(&pool.pool, size, alignment, Some(stream.in_table()?)),
    }
}

/// Allocates a buffer. `alignment` may be 0. With a `stream`, which may be null, it can reuse bytes
/// on which that stream still has work.
///
/// While `stream` captures a graph, device memory is a temporary: later requests of that capture get
/// its bytes once it is freed, and each launch may overwrite them before the graph gets to the buffer.
/// So allocate a graph's inputs before the capture, or with MOORAGE_ALLOC_LASTING.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_alloc(
    pool: Option<&moorage_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    flags: u32,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    match (pool, flags, buffer) {
        (Some(pool), 0, Some(out)) => match warm().and_then(
            #[inline(always)]
            |it| alloc_warm(it, pool, size, alignment, stream),
        ) {
            Some(buffer) => hand_over(buffer, out),
            None => rarely!(alloc_slowly(Some(pool), size, alignment, stream, 0, Some(out))),
        },
        (pool, flags, out) => rarely!(alloc_slowly(pool, size, alignment, stream, flags, out)),
    }
}

#[inline(always)]
fn hand_over(buffer: Buffer, out: &mut MaybeUninit<OwnedBuffer>) -> moorage_status {
    out.write(buffer.into());
    moorage_status::MOORAGE_OK
}

#[inline(never)]
extern "C" fn alloc_slowly(
    pool: Option<&moorage_pool>,
    size: usize,
    alignment: usize,
    stream: StreamRef,
    flags: u32,
    buffer: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    give(
        buffer,
        #[inline(always)]
        || required(pool, "pool")?.alloc(size, alignment, stream, flags).map(Into::into),
    )
}

/// Takes a block. At the quota it waits for one: not at all with 0, and for ever if negative. It
/// returns MOORAGE_TIMEOUT if none comes. It waits likewise where a budget or the driver is short
/// and memory may yet come back, and then returns MOORAGE_OUT_OF_MEMORY.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_block_pool_acquire(
    pool: Option<&moorage_block_pool>,
    timeout_ms: i64,
    block: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    match (pool, block) {
        (Some(pool), Some(out)) => match warm().and_then(
            #[inline(always)]
            |thread| thread.acquire(&pool.0),
        ) {
            Some(block) => hand_over(block, out),
            None => rarely!(acquire_slowly(Some(pool), timeout_ms, Some(out))),
        },
        (pool, out) => rarely!(acquire_slowly(pool, timeout_ms, out)),
    }
}

#[inline(never)]
extern "C" fn acquire_slowly(
    pool: Option<&moorage_block_pool>,
    timeout_ms: i64,
    block: Option<&mut MaybeUninit<OwnedBuffer>>,
) -> moorage_status {
    remember();
    give(block, || Ok(required(pool, "pool")?.0.acquire_timeout(timeout(timeout_ms))?.into()))
}

/// Frees a buffer without blocking. Its bytes are not reused before the work on them has finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_free(buffer: OwnedBuffer) {
    match (buffer.0, warm()) {
        (Some(buffer), Some(thread)) => _ = free(thread, buffer),
        (Some(buffer), None) => _ = rarely!(free_slowly(buffer.into())),
        (None, _) => {}
    }
}

#[inline(always)]
pub(crate) fn free(thread: Warm, buffer: Buffer) -> moorage_status {
    match thread.free(buffer) {
        Some(refused) => rarely!(free_slowly(refused.into())),
        None => moorage_status::MOORAGE_OK,
    }
}

#[inline(never)]
extern "C" fn free_slowly(buffer: OwnedBuffer) -> moorage_status {
    end(buffer)
}
