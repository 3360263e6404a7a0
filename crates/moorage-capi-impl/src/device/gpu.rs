//! What only CUDA and HIP devices need.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::Error;
use moorage::backend::gpu::{CurrentGpu, Gpu};

use super::moorage_device;
use crate::arguments::{create, give, required};
use crate::buffer_handle::BufferRef;
use crate::status::{Outcome, guard, invalid, moorage_status};

/// While this lives, a GPU is current on the thread that made it.
#[derive(Debug)]
pub struct moorage_current_gpu {
    /// `None` for a device that is no GPU.
    gpu: Option<CurrentGpu>,
}

fn gpu_of(device: Option<&moorage_device>) -> Outcome<Option<&Gpu>> {
    Ok(required(device, "device")?.0.as_gpu())
}

/// Makes a CUDA or HIP device current on this thread, for launching kernels. Other devices need
/// nothing. Destroy the results on this thread, in the opposite order.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_make_current(
    device: Option<&moorage_device>,
    current: Option<&mut MaybeUninit<*mut moorage_current_gpu>>,
) -> moorage_status {
    create(current, || {
        Ok(moorage_current_gpu { gpu: gpu_of(device)?.map(Gpu::make_current).transpose()? })
    })
}

/// Makes current again what was so before. On another thread it changes neither thread's GPU.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_current_gpu_destroy(current: Option<Box<moorage_current_gpu>>) {
    guard(|| match current.and_then(|current| current.gpu) {
        Some(gpu) if !gpu.is_for_this_thread() => {
            std::mem::forget(gpu);
            Err(invalid("another thread made that GPU current, and it stays so there"))
        }
        _ => Ok(()),
    });
}

/// Gives back what Moorage keeps for a GPU outside any pool: the pinned blocks of uploads and
/// downloads, and helper streams. It may block as freeing does. Other devices keep nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_trim(device: Option<&moorage_device>) -> moorage_status {
    guard(|| Ok(gpu_of(device)?.map_or(Ok(()), Gpu::trim)?))
}

/// Blocks until kernels that are running already can see what network cards have finished writing to
/// the GPU's memory. Only CUDA has this.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_flush_remote_writes(
    device: Option<&moorage_device>,
) -> moorage_status {
    guard(|| {
        let lacking = || Error::Unsupported("only a GPU can flush a card's writes".into());
        Ok(gpu_of(device)?.ok_or_else(lacking)?.flush_remote_writes()?)
    })
}

/// The address at which the device's kernels see the buffer. For write-combined memory, and host
/// memory that a GPU's domain has pinned, that may not be the CPU's. Host memory that the GPU has not
/// pinned is an error.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_device_address(
    buffer: BufferRef,
    device: Option<&moorage_device>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        let span = buffer.required("buffer")?.span();
        Ok(gpu_of(device)?.map_or(Ok(span.address), |gpu| gpu.device_address(span))?.as_ptr())
    })
}
