//! Buffers, and the work on them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::{Error, Fence, Ticket};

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
    give(data, || Ok(buffer.required("buffer")?.as_mut_slice()?.as_mut_ptr().cast()))
}

/// Orders `stream` after all earlier work on the buffer. Call it before you launch kernels.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_begin_use(
    mut buffer: BufferMut,
    stream: StreamRef,
) -> moorage_status {
    guard(|| Ok(buffer.required("buffer")?.use_on(stream.required()?).map(drop)?))
}

/// Fences the work that `stream` has so far. Call it after you launch kernels, and before any other
/// call on the buffer. If the stream has failed, the buffer is quarantined.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_end_use(
    mut buffer: BufferMut,
    stream: StreamRef,
) -> moorage_status {
    guard(|| {
        let buffer = buffer.required("buffer")?;
        let fenced = buffer.use_on(stream.required()?).map(drop);
        if leaves_work_unfenced(&fenced) {
            buffer.hold_until(abandoned_fence());
        }
        Ok(fenced?)
    })
}

/// The kernels are launched by the end of a use, and the fence from before them may have passed.
pub(crate) fn leaves_work_unfenced(ended: &moorage::Result<()>) -> bool {
    !matches!(ended, Ok(()) | Err(Error::WrongDevice { .. } | Error::WrongThread))
}

/// A fence that quarantines what it holds.
pub(crate) fn abandoned_fence() -> Fence {
    Ticket::new().1
}

/// Sets every byte, asynchronously.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_fill(
    mut buffer: BufferMut,
    byte: u8,
    stream: StreamRef,
) -> moorage_status {
    guard(|| Ok(buffer.required("buffer")?.fill(byte, stream.required()?)?))
}

/// Copies between two different buffers, asynchronously.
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
        let (target, source) = (target.required("target")?, source.required("source")?);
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
        Ok(buffer.required("buffer")?.upload(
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
        Ok(buffer.required("buffer")?.download(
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
        native_handle(domains, domain, |id| buffer.registration(id))
    })
}

#[cfg(test)]
mod tests {
    use moorage::backend::sim::Sim;
    use moorage::{Kind, Pool};

    use super::*;

    #[test]
    fn a_use_that_cannot_be_ended_quarantines_its_buffer() -> moorage::Result<()> {
        let sim = Sim::new();
        let pool = Pool::builder(sim.source(Kind::Device)?).build()?;
        let stream = sim.foreign_stream()?;
        let mut buffer = pool.alloc(4096)?;
        let address = buffer.address();
        let began = moorage_buffer_begin_use((&mut buffer).into(), StreamRef::leaked(&stream));
        assert_eq!(began, moorage_status::MOORAGE_OK);
        stream.synchronize()?;
        sim.enqueue(&stream, || ())?;

        sim.fail_nth(0);
        let ended = moorage_buffer_end_use((&mut buffer).into(), StreamRef::leaked(&stream));
        assert_eq!(ended, moorage_status::MOORAGE_DRIVER);
        drop(buffer);
        assert_ne!(pool.alloc(4096)?.address(), address);
        assert_eq!(pool.stats().quarantined, 4096);
        Ok(())
    }
}
