//! Buffers, and the work on them.

pub mod adoption;
pub mod uses;

use std::ffi::c_void;
use std::mem::MaybeUninit;

pub(crate) use self::uses::{abandoned_fence, leaves_work_unfenced};
use crate::arguments::{bytes, bytes_mut, give};
use crate::buffer_handle::{BufferMut, BufferRef};
use crate::domain::{moorage_domain, native_handle};
use crate::status::{guard, invalid, moorage_status};
use crate::stream_handle::StreamRef;

/// Where it starts. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_address(buffer: BufferRef) -> *mut c_void {
    buffer.optional().map_or(std::ptr::null_mut(), |buffer| buffer.address().as_ptr())
}

/// The bytes that were asked for. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_size(buffer: BufferRef) -> usize {
    buffer.optional().map_or(0, |buffer| buffer.len())
}

/// Waits for all work on it, and gives its address for the CPU. An error for device memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_data(
    mut buffer: BufferMut,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(data, || Ok(buffer.writable("buffer")?.as_mut_slice()?.as_mut_ptr().cast()))
}

/// As moorage_buffer_data, but returns MOORAGE_BUSY rather than wait.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_try_data(
    mut buffer: BufferMut,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(data, || Ok(buffer.writable("buffer")?.try_as_mut_slice()?.as_mut_ptr().cast()))
}

/// As moorage_buffer_data, for the CPU to read. It waits only for the work that may write.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_const_data(
    buffer: BufferRef,
    data: Option<&mut MaybeUninit<*const c_void>>,
) -> moorage_status {
    give(data, || Ok(buffer.readable("buffer")?.as_slice()?.as_ptr().cast()))
}

/// As moorage_buffer_const_data, but returns MOORAGE_BUSY rather than wait.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_try_const_data(
    buffer: BufferRef,
    data: Option<&mut MaybeUninit<*const c_void>>,
) -> moorage_status {
    give(data, || Ok(buffer.readable("buffer")?.try_as_slice()?.as_ptr().cast()))
}

/// Blocks until all work on it has finished, in any kind of memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_wait(mut buffer: BufferMut) -> moorage_status {
    guard(|| Ok(buffer.writable("buffer")?.wait()?))
}

/// Sets every byte, asynchronously.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_fill(
    mut buffer: BufferMut,
    byte: u8,
    stream: StreamRef,
) -> moorage_status {
    guard(|| Ok(buffer.writable("buffer")?.fill(byte, stream.required()?)?))
}

/// Sets `size` bytes from `offset`, asynchronously.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_fill_range(
    mut buffer: BufferMut,
    offset: usize,
    size: usize,
    byte: u8,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let buffer = buffer.writable("buffer")?;
        buffer.span().part(offset, size)?;
        Ok(buffer.fill_range(offset..offset + size, byte, stream.required()?)?)
    })
}

/// Copies between two different buffers, asynchronously. Between GPUs, the stream may be of either.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_copy(
    mut target: BufferMut,
    target_offset: usize,
    source: BufferRef,
    source_offset: usize,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        if target.is(&source) {
            return Err(invalid("the target and the source are the same buffer"));
        }
        let (target, source) = (target.writable("target")?, source.readable("source")?);
        source.span().part(source_offset, size)?;
        let range = source_offset..source_offset + size;
        Ok(target.copy_range_from(target_offset, source, range, stream.required()?)?)
    })
}

/// Copies `size` bytes of `data`, which lie outside the buffer, to `offset`. Blocks until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_upload(
    mut buffer: BufferMut,
    offset: usize,
    data: *const c_void,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        Ok(buffer.writable("buffer")?.upload(
            offset,
            // SAFETY: `data` has `size` bytes.
            unsafe { bytes(data, size) }?,
            stream.required()?,
        )?)
    })
}

/// Copies `size` bytes from `offset` to `data`, which lies outside the buffer. Blocks until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_download(
    buffer: BufferRef,
    offset: usize,
    data: *mut c_void,
    size: usize,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        Ok(buffer.readable("buffer")?.download(
            offset,
            // SAFETY: `data` has `size` bytes.
            unsafe { bytes_mut(data, size) }?,
            stream.required()?,
        )?)
    })
}

/// The handle in `domain` that covers it: your callback's handle, a ucp_mem_h, an ibv_mr pointer, or
/// an io_uring buffer index cast to a pointer. It is valid while the buffer lives.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_handle(
    buffer: BufferRef,
    domain: Option<&moorage_domain>,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(handle, || {
        let buffer = buffer.required("buffer")?;
        let domains = buffer.domains().ok_or_else(|| invalid("the buffer is not registered"))?;
        native_handle(domains, buffer.refusals(), domain, |id| buffer.registration(id))
    })
}
