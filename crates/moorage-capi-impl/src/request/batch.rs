//! Many buffers at once: naming them, acquiring them and copying them.

use std::ptr::NonNull;

use moorage::{Batch, Buffer};

use super::handles::{Listed, check_room, hand_out, moorage_buffer};
use crate::arguments::{read_versioned, required, timeout};
use crate::block_pool::moorage_block_pool;
use crate::buffer_handle::OwnedBuffer;
use crate::status::{Outcome, guard, moorage_status};
use crate::stream_handle::StreamRef;

/// Buffers of any pools and sizes, which cost the driver or the transport what one would. They stay
/// yours. Their order is that of `read`, and then that of `write`.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_batch {
    /// sizeof(moorage_batch).
    pub struct_size: usize,
    /// Buffers that are only read, such as frozen ones. Other threads may read them meanwhile.
    pub read: *const *const moorage_buffer,
    /// How many those are.
    pub read_count: usize,
    /// Buffers that may be written. A call needs them to itself, and none may be in the batch twice.
    pub write: *const *mut moorage_buffer,
    /// How many those are.
    pub write_count: usize,
}

/// The buffers of a batch, checked so that Rust may borrow them.
#[derive(Debug)]
pub(crate) struct Members {
    read: Listed,
    write: Listed,
}

impl Members {
    /// `batch` is null, or has the size that it states and valid arrays.
    pub(crate) unsafe fn of(batch: *const moorage_batch) -> Outcome<Self> {
        required(NonNull::new(batch.cast_mut()), "batch")?;
        // SAFETY: the caller's promise.
        let (read, write) = unsafe {
            let batch = read_versioned(batch)?;
            let read = Listed::new(batch.read, batch.read_count, "read")?;
            (read, Listed::new(batch.write.cast(), batch.write_count, "write")?)
        };
        write.check_writable(&read)?;
        Ok(Self { read, write })
    }

    pub(crate) fn batch(&mut self) -> Batch<'_> {
        // SAFETY: `of` has checked them, and the header gives them to the call.
        Batch::new().read(self.read.iter()).write(unsafe { self.write.iter_mut() })
    }
}

/// Takes `count` blocks: all or none, in rising order of address, and adjacent where it can. It waits
/// as moorage_block_pool_acquire does, and holds no block meanwhile. So take all that a request needs
/// in one call. More than the quota is MOORAGE_INVALID.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_acquire_batch(
    pool: Option<&moorage_block_pool>,
    count: usize,
    timeout_ms: i64,
    blocks: *mut OwnedBuffer,
) -> moorage_status {
    guard(|| {
        check_room(blocks, count, "blocks")?;
        let acquired =
            required(pool, "pool")?.0.acquire_batch_timeout(count, timeout(timeout_ms))?;
        // SAFETY: `blocks` has room for `count`.
        unsafe { hand_out(blocks, acquired) };
        Ok(())
    })
}

/// As moorage_block_pool_acquire_batch, but it takes `stream`, which may be null, and waits, as
/// moorage_block_pool_acquire_on does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_block_pool_acquire_batch_on(
    pool: Option<&moorage_block_pool>,
    count: usize,
    stream: StreamRef,
    blocks: *mut OwnedBuffer,
) -> moorage_status {
    guard(|| {
        check_room(blocks, count, "blocks")?;
        let pool = &required(pool, "pool")?.0;
        let acquired = match stream.optional()? {
            // C writes such memory through a bare pointer, which a graph's temporaries would overwrite.
            Some(stream)
                if !(pool.memory_type().is_cpu_accessible() && stream.is_capturing()?) =>
            {
                pool.acquire_batch_on(count, stream)
            }
            _ => pool.acquire_batch(count),
        }?;
        // SAFETY: `blocks` has room for `count`.
        unsafe { hand_out(blocks, acquired) };
        Ok(())
    })
}

/// Copies each of `sources` to the buffer at its place in `targets`, which is as long, asynchronously.
/// Pairs that are neighbours on both sides become one copy, and one event ends all of it. After
/// MOORAGE_DRIVER, any of the targets may have been written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_copy_batch(
    targets: *const *mut moorage_buffer,
    sources: *const *const moorage_buffer,
    count: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        // SAFETY: each array has `count` handles.
        let (mut targets, sources) = unsafe {
            (
                Listed::new(targets.cast(), count, "targets")?,
                Listed::new(sources, count, "sources")?,
            )
        };
        targets.check_writable(&sources)?;
        // SAFETY: that check has passed, and the call has the targets to itself.
        let targets = unsafe { targets.iter_mut() };
        Ok(Buffer::copy_batch(targets, sources.iter(), stream.required()?)?)
    })
}
