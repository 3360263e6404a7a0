//! NVIDIA GPUs, through the CUDA driver. [`gpu`](super::gpu) describes what they offer.
//!
//! ```no_run
//! use moorage::backend::cuda::Cuda;
//!
//! for ordinal in 0..Cuda::count()? {
//!     let gpu = Cuda::open(ordinal)?;
//!     println!("{gpu}: {}, {} bytes", gpu.name(), gpu.total_memory());
//! }
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! The driver, of CUDA 12 or later, is loaded at run time; no toolkit is needed. Moorage works in
//! each device's primary context, as the runtime API and cudarc do, so pointers and streams pass
//! freely between them.

mod api;
mod device;
mod memory;
mod probe;
mod streams;
mod sys;

use self::api::{Api, call};
use self::device::Device;
use super::gpu::driver::{has_status, output, status};
use super::gpu::{Gpu, context};
use crate::error::Result;
use crate::memory::Vendor;

/// The CUDA driver. Its first use loads and starts it, which may block for seconds.
#[derive(Debug)]
#[non_exhaustive]
pub struct Cuda;

impl Cuda {
    /// How many GPUs it has. Without any, the error says why.
    pub fn count() -> Result<u32> {
        Ok(Api::get()?.devices)
    }

    /// The number of the GPU that is current on this thread. As in the runtime API, that is 0 until one
    /// is chosen. Calls the driver, and opens nothing.
    pub fn current() -> Result<u32> {
        let api = Api::get()?;
        api.life.check()?;
        // SAFETY: the pointer is to a local.
        match output(0, |out| unsafe { call!(api, cuCtxGetDevice(out)) }) {
            Err(cause) if has_status(&cause, status::INVALID_CONTEXT) => Ok(0),
            current => current.map(i32::cast_unsigned),
        }
    }

    /// The GPUs whose primary contexts anyone in the process has started.
    pub(crate) fn in_use() -> Result<Vec<u32>> {
        let api = Api::get()?;
        // SAFETY: the pointers are to locals, and the driver checks the number.
        context::in_use(&api.life, api.devices, |gpu, flags, active| unsafe {
            call!(api, cuDevicePrimaryCtxGetState(gpu, flags, active))
        })
    }

    /// Opens a GPU, and retains its primary context until the process ends. Calls the driver.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`](crate::Error::Unavailable), with the reason, if the driver is missing or
    /// older than CUDA 12, if it has no GPU of that number, or if that GPU lacks unified addressing.
    pub fn open(ordinal: u32) -> Result<Gpu> {
        let api = Api::get()?;
        context::open(Vendor::Cuda, &api.life, (ordinal, api.devices), |it| Device::open(api, it))
    }
}
