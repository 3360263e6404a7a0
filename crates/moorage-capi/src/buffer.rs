//! Buffers, and the work on them.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::{Buffer, Error, Fence, Ticket};

use crate::arguments::{bytes, bytes_mut, give, required};
use crate::device::moorage_stream;
use crate::domain::{moorage_domain, native_handle};
use crate::status::{destroy, guard, invalid, moorage_status};

/// Bytes from a pool, together with the work that may still touch them.
#[derive(Debug)]
pub struct moorage_buffer(pub(crate) Buffer);

/// Frees a buffer without blocking. Its bytes are not reused before the work on them has finished.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_free(buffer: Option<Box<moorage_buffer>>) {
    destroy(buffer);
}

/// Where it starts. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_address(buffer: Option<&moorage_buffer>) -> *mut c_void {
    buffer.map_or(std::ptr::null_mut(), |buffer| buffer.0.address().as_ptr())
}

/// The bytes that were asked for. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_size(buffer: Option<&moorage_buffer>) -> usize {
    buffer.map_or(0, |buffer| buffer.0.len())
}

/// Waits for all work on it, and gives its address for the CPU. An error for device memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_data(
    buffer: Option<&mut moorage_buffer>,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(data, || Ok(required(buffer, "buffer")?.0.as_mut_slice()?.as_mut_ptr().cast()))
}

/// Orders `stream` after all earlier work on the buffer. Call it before you launch kernels.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_begin_use(
    buffer: Option<&mut moorage_buffer>,
    stream: Option<&moorage_stream>,
) -> moorage_status {
    guard(|| Ok(required(buffer, "buffer")?.0.use_on(&required(stream, "stream")?.0).map(drop)?))
}

/// Fences the work that `stream` has so far. Call it after you launch kernels, and before any other
/// call on the buffer. If the stream has failed, the buffer is quarantined.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_end_use(
    buffer: Option<&mut moorage_buffer>,
    stream: Option<&moorage_stream>,
) -> moorage_status {
    guard(|| {
        let buffer = &mut required(buffer, "buffer")?.0;
        let fenced = buffer.use_on(&required(stream, "stream")?.0).map(drop);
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
    buffer: Option<&mut moorage_buffer>,
    byte: u8,
    stream: Option<&moorage_stream>,
) -> moorage_status {
    guard(|| Ok(required(buffer, "buffer")?.0.fill(byte, &required(stream, "stream")?.0)?))
}

/// Copies between two different buffers, asynchronously.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_copy(
    target: *mut moorage_buffer,
    target_offset: usize,
    source: *const moorage_buffer,
    source_offset: usize,
    size: usize,
    stream: Option<&moorage_stream>,
) -> moorage_status {
    guard(|| {
        if std::ptr::eq(target, source) && !source.is_null() {
            return Err(invalid("the target and the source are the same buffer"));
        }
        // SAFETY: each is null or a handle, and they differ.
        let (target, source) =
            unsafe { (required(target.as_mut(), "target")?, required(source.as_ref(), "source")?) };
        source.0.span().part(source_offset, size)?;
        let range = source_offset..source_offset + size;
        Ok(target.0.copy_range_from(
            target_offset,
            &source.0,
            range,
            &required(stream, "stream")?.0,
        )?)
    })
}

/// Copies `size` bytes of `data`, which lie outside the buffer, to `offset`. Blocks until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_upload(
    buffer: Option<&mut moorage_buffer>,
    offset: usize,
    data: *const c_void,
    size: usize,
    stream: Option<&moorage_stream>,
) -> moorage_status {
    guard(|| {
        Ok(required(buffer, "buffer")?.0.upload(
            offset,
            // SAFETY: `data` has `size` bytes.
            unsafe { bytes(data, size) }?,
            &required(stream, "stream")?.0,
        )?)
    })
}

/// Copies `size` bytes from `offset` to `data`, which lies outside the buffer. Blocks until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_buffer_download(
    buffer: Option<&moorage_buffer>,
    offset: usize,
    data: *mut c_void,
    size: usize,
    stream: Option<&moorage_stream>,
) -> moorage_status {
    guard(|| {
        Ok(required(buffer, "buffer")?.0.download(
            offset,
            // SAFETY: `data` has `size` bytes.
            unsafe { bytes_mut(data, size) }?,
            &required(stream, "stream")?.0,
        )?)
    })
}

/// The handle in `domain` that covers it: your callback's handle, a ucp_mem_h, an ibv_mr pointer, or
/// an io_uring buffer index cast to a pointer. It is valid while the buffer lives.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_handle(
    buffer: Option<&moorage_buffer>,
    domain: Option<&moorage_domain>,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(handle, || {
        let buffer = &required(buffer, "buffer")?.0;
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
        let stream = moorage_stream(sim.foreign_stream()?);
        let mut buffer = moorage_buffer(pool.alloc(4096)?);
        let address = buffer.0.address();
        let began = moorage_buffer_begin_use(Some(&mut buffer), Some(&stream));
        assert_eq!(began, moorage_status::MOORAGE_OK);
        stream.0.synchronize()?;
        sim.enqueue(&stream.0, || ())?;

        sim.fail_nth(0);
        let ended = moorage_buffer_end_use(Some(&mut buffer), Some(&stream));
        assert_eq!(ended, moorage_status::MOORAGE_DRIVER);
        drop(buffer);
        assert_ne!(pool.alloc(4096)?.address(), address);
        assert_eq!(pool.stats().quarantined, 4096);
        Ok(())
    }
}
