//! Calling the driver through cudarc's library and declarations, but never its wrappers.
//!
//! Those panic on a missing symbol, and return the status as a Rust enum, which a newer driver's
//! status would make undefined behaviour.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use libloading::Library;

use crate::backend::ffi;
use crate::backend::gpu::driver::{Life, has_status, status};
use crate::backend::gpu::unavailable;
use crate::error::{Error, Result};
use crate::memory::Vendor;

const STUB_LIBRARY: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;

/// A function whose signature we have forgotten. [`Api::function`] gives it back.
type Untyped = unsafe extern "C" fn();

macro_rules! symbols {
    (required: $($required:ident)*; optional: $($optional:ident)*;) => {
        /// The driver's functions, by the exact symbol that has the declared signature.
        #[allow(non_camel_case_types)]
        #[derive(Clone, Copy, Debug)]
        pub(super) enum Symbol { $($required,)* $($optional,)* }

        const NAMES: &[&str] = &[$(stringify!($required),)* $(stringify!($optional),)*];
        const REQUIRED: usize = [$(Symbol::$required),*].len();
    };
}

symbols! {
    required:
        cuInit cuGetErrorString cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetAttribute
        cuDeviceTotalMem_v2 cuDevicePrimaryCtxRetain cuCtxPushCurrent_v2 cuCtxPopCurrent_v2
        cuCtxGetFlags cuThreadExchangeStreamCaptureMode
        cuMemAlloc_v2 cuMemFree_v2 cuMemAllocManaged cuMemHostAlloc cuMemFreeHost
        cuMemHostRegister_v2 cuMemHostUnregister cuMemHostGetDevicePointer_v2
        cuPointerGetAttributes cuPointerSetAttribute cuMemGetAddressRange_v2
        cuStreamCreate cuStreamDestroy_v2 cuStreamGetCtx cuStreamSynchronize cuStreamWaitEvent
        cuStreamIsCapturing cuStreamGetCaptureInfo_v2 cuMemsetD8Async cuMemcpyAsync
        cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery cuEventSynchronize
        cuMemGetAllocationGranularity cuMemAddressReserve cuMemAddressFree cuMemCreate cuMemRelease
        cuMemMap cuMemUnmap cuMemSetAccess cuMemExportToShareableHandle
        cuMemImportFromShareableHandle cuIpcGetMemHandle cuIpcOpenMemHandle_v2 cuIpcCloseMemHandle;
    optional:
        cuMemAllocAsync cuMemFreeAsync cuUserObjectCreate cuUserObjectRelease
        cuGraphRetainUserObject cuMemGetHandleForAddressRange cuCtxSetFlags;
}

/// The type of one of cudarc's wrappers.
pub(super) trait Declared {
    /// The C function behind it.
    type Raw: Copy;
}

macro_rules! declared {
    ($(($($parameter:ident)*))*) => {$(
        impl<$($parameter),*> Declared for unsafe fn($($parameter),*) -> CUresult {
            type Raw = unsafe extern "C" fn($($parameter),*) -> u32;
        }
    )*};
}

declared!((A) (A B) (A B C) (A B C D) (A B C D E) (A B C D E F));

/// `call!(api, cuInit(0))` calls the driver, with the argument types that cudarc declares.
macro_rules! call {
    (@any $argument:expr) => { _ };
    (@status $api:expr, $name:ident($($argument:expr),*)) => {{
        let declared: unsafe fn($(call!(@any $argument)),*) -> _ = ::cudarc::driver::sys::$name;
        $api.function($crate::backend::cuda::api::Symbol::$name, declared)
            .map(|function| function($($argument),*))
    }};
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        call!(@status $api, $name($($argument),*))
            .and_then(|status| $api.check(stringify!($name), status))
    };
}
pub(super) use call;

/// The loaded and started driver.
#[derive(Debug)]
pub(super) struct Api {
    /// Indexed by [`Symbol`].
    functions: Vec<Option<Untyped>>,
    pub(super) life: Life,
    pub(super) devices: u32,
}

impl Api {
    pub(super) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Clone::clone)
    }

    fn load() -> Result<Self> {
        // SAFETY: both names mean NVIDIA's driver. cudarc tries them too, so now that one has
        // loaded it cannot panic.
        let (probed, shared) =
            unsafe { (ffi::open("cuda", &["libcuda.so.1", "libcuda.so"])?, sys::culib()) };
        // cudarc prefers the name without a number, which may be a stub in front of a real driver.
        let started = match Self::start(shared) {
            Err(error) if has_status(&error, STUB_LIBRARY) => Self::start(probed),
            other => other,
        };
        started.map_err(|error| match error {
            Error::Unavailable { .. } => error,
            _ if has_status(&error, STUB_LIBRARY) => unavailable(
                Vendor::Cuda,
                "no device: the only libcuda is a toolkit's stub library (cuInit gave code 34)",
            ),
            _ if has_status(&error, status::NO_DEVICE) => {
                unavailable(Vendor::Cuda, format_args!("no device: {error}"))
            }
            _ => unavailable(Vendor::Cuda, error),
        })
    }

    fn start(library: &'static Library) -> Result<Self> {
        let mut api = Self { functions: look_up(library), life: Life::new(), devices: 0 };
        if let Some(missing) = api.functions[..REQUIRED].iter().position(Option::is_none) {
            let reason = format!("its library lacks {}; CUDA 12 is needed", NAMES[missing]);
            return Err(unavailable(Vendor::Cuda, reason));
        }
        let mut count: c_int = 0;
        // SAFETY: the flags must be 0, and the pointer is to a local.
        unsafe {
            call!(api, cuInit(0))?;
            call!(api, cuDeviceGetCount(&raw mut count))?;
        }
        api.devices = count.try_into().unwrap_or(0);
        if api.devices == 0 {
            return Err(unavailable(Vendor::Cuda, "no device: the driver lists none"));
        }
        Ok(api)
    }

    pub(super) fn has(&self, symbols: &[Symbol]) -> bool {
        symbols.iter().all(|&symbol| self.functions[symbol as usize].is_some())
    }

    /// The driver's function, unless the driver lacks it or has shut down.
    ///
    /// # Safety
    ///
    /// The second argument is cudarc's wrapper of the same name.
    pub(super) unsafe fn function<F: Declared>(&self, symbol: Symbol, _: F) -> Result<F::Raw> {
        if !self.life.is_alive() {
            return Err(Error::ShutDown);
        }
        let function = self.functions[symbol as usize]
            .ok_or_else(|| Error::Unsupported(format!("this CUDA driver lacks {symbol:?}")))?;
        // SAFETY: both are function pointers, and cudarc's declaration comes from cuda.h.
        Ok(unsafe { std::mem::transmute_copy::<Untyped, F::Raw>(&function) })
    }

    pub(super) fn check(&self, call: &'static str, status: u32) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        type Describe = unsafe extern "C" fn(u32, *mut *const c_char) -> u32;
        // SAFETY: that is the signature of cuGetErrorString, with the status as a plain number.
        // It leaves null or a static string.
        Err(unsafe {
            self.life.failure(call, status, || {
                let mut text = ptr::null();
                if let Some(describe) = self.functions[Symbol::cuGetErrorString as usize] {
                    std::mem::transmute::<Untyped, Describe>(describe)(status, &raw mut text);
                }
                text
            })
        })
    }
}

fn look_up(library: &'static Library) -> Vec<Option<Untyped>> {
    // SAFETY: each name is a function, which is called only once its type is restored.
    NAMES.iter().map(|&name| unsafe { library.get(name) }.ok().map(|symbol| *symbol)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a CUDA toolkit's stub library"]
    fn the_stub_has_every_symbol_and_no_device() {
        // SAFETY: the name means NVIDIA's stub.
        let functions = look_up(unsafe { ffi::open("cuda", &["libcuda.so"]) }.unwrap());
        let missing = NAMES.iter().zip(functions).filter(|(_, found)| found.is_none());
        assert_eq!(missing.map(|(name, _)| *name).collect::<Vec<_>>(), [""; 0]);

        let error = crate::backend::cuda::Cuda::open(0).unwrap_err().to_string();
        assert!(error.starts_with("cuda is not available: no device: "), "{error}");
        assert!(error.contains("stub"), "{error}");
    }
}
