//! AMD GPUs, through the HIP runtime. [`gpu`](super::gpu) describes what they offer.
//!
//! ```no_run
//! use moorage::backend::gpu::Variant;
//! use moorage::backend::hip::Hip;
//!
//! let gpu = Hip::open(0)?;
//! let flags = gpu.variant(Variant::FineGrained)?;
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! The runtime, of ROCm 5, 6 or 7, is loaded at run time. Moorage takes the `libamdhip64` that the
//! process has loaded already, else the newest on the library path, else the one under
//! `$ROCM_PATH` or `/opt/rocm`.
//!
//! An error that Moorage receives from HIP is cleared, so `hipGetLastError` does not show it later.

mod api;
mod device;
mod memory;
mod rocr;
mod streams;
mod sys;

use self::api::{Api, call};
use self::device::Device;
use super::gpu::driver::output;
use super::gpu::{Gpu, context};
use crate::error::Result;
use crate::memory::Vendor;

/// The HIP runtime. Its first use loads and starts it, which may block for seconds.
#[derive(Debug)]
#[non_exhaustive]
pub struct Hip;

impl Hip {
    /// How many GPUs it has. Without any, the error says why.
    pub fn count() -> Result<u32> {
        Ok(Api::get()?.devices)
    }

    /// The number of the GPU that is current on this thread. Calls the driver, and opens nothing.
    pub fn current() -> Result<u32> {
        let api = Api::get()?;
        api.life.check()?;
        // SAFETY: the pointer is to a local.
        output(0, |out| unsafe { call!(api, hipGetDevice(out)) }).map(i32::cast_unsigned)
    }

    /// The GPUs that anyone in the process has chosen, or given work.
    pub(crate) fn in_use() -> Result<Vec<u32>> {
        let api = Api::get()?;
        // SAFETY: the pointers are to locals, and the runtime checks the number.
        context::in_use(&api.life, api.devices, |gpu, flags, active| unsafe {
            call!(api, hipDevicePrimaryCtxGetState(gpu, flags, active))
        })
    }

    /// Opens a GPU. Calls the driver.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`](crate::Error::Unavailable), with the reason, if the runtime is missing or
    /// is not ROCm 5, 6 or 7, or has no GPU of that number.
    pub fn open(ordinal: u32) -> Result<Gpu> {
        let api = Api::get()?;
        context::open(Vendor::Hip, &api.life, (ordinal, api.devices), |it| Device::open(api, it))
    }
}
