//! Dma-bufs from ROCr, the runtime below HIP.
//!
//! HIP's own export gives the whole object around an address, and does not say how far in the
//! address lies. For mapped memory it also keeps a reference that it never drops.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::backend::ffi::Loaded;
use crate::backend::ffi::bindings::bindings;
use crate::backend::gpu::driver::{Located, output};
use crate::error::{Error, Result};
use crate::memory::{Address, DmaBuf};

/// ROCr itself, and then the HIP runtimes, through which the linker finds it under any name.
const FILES: [&str; 4] =
    ["libhsa-runtime64.so.1", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

type Status = c_uint;

bindings! {
    /// What we use of `hsa_ext_amd.h`.
    table Rocr;
    constants {
        const OUT_OF_RESOURCES: Status = 0x1008 => "HSA_STATUS_ERROR_OUT_OF_RESOURCES";
    }
    structs {
        struct Physical == "hsa_amd_vmem_alloc_handle_t" { handle: u64 }
    }
    required {
        fn hsa_amd_portable_export_dmabuf(
            start: *const c_void,
            len: usize,
            file: *mut c_int,
            offset: *mut u64,
        ) -> Status;
        fn hsa_amd_vmem_retain_alloc_handle(out: *mut Physical, at: *mut c_void) -> Status;
        fn hsa_amd_vmem_export_shareable_handle(
            file: *mut c_int,
            physical: Physical,
            flags: u64,
        ) -> Status;
        fn hsa_amd_vmem_handle_release(physical: Physical) -> Status;
    }
    optional {}
}

fn check(call: &'static str, requested: usize, status: Status) -> Result<()> {
    let detail = "ROCr could not export a dma-buf".into();
    match status {
        0 => Ok(()),
        OUT_OF_RESOURCES => Err(Error::Exhausted { call, requested, detail }),
        _ => Err(Error::Driver { call, code: status.into(), detail }),
    }
}

impl Rocr {
    /// The one that HIP has started. Any other would not know its memory, so none is loaded here.
    pub(super) fn of_hip() -> Option<&'static Self> {
        static ROCR: OnceLock<Option<Rocr>> = OnceLock::new();
        // SAFETY: with this flag nothing is loaded, so no initialiser runs. The names mean AMD's
        // libraries, whose header the declarations match.
        let find = |file| unsafe {
            let library = Library::open(Some(file), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            Self::load("hip", Loaded::for_good(library.into())).ok()
        };
        ROCR.get_or_init(|| FILES.into_iter().find_map(find)).as_ref()
    }

    /// `locate` gives HIP's record of the allocation or the mapping around `start`.
    pub(super) fn dma_buf(
        &self,
        start: Address,
        len: usize,
        locate: impl FnOnce() -> Result<Option<Located>>,
    ) -> Result<DmaBuf> {
        let (mut file, mut offset) = (-1, 0);
        // SAFETY: ROCr checks the range, and both pointers are to locals.
        let status = unsafe {
            (self.hsa_amd_portable_export_dmabuf)(
                start.as_ptr(),
                len,
                &raw mut file,
                &raw mut offset,
            )
        };
        let Err(refusal) = check("hsa_amd_portable_export_dmabuf", len, status) else {
            // SAFETY: the call left a new descriptor.
            return Ok(DmaBuf::new(unsafe { OwnedFd::from_raw_fd(file) }, offset as usize));
        };
        // That call does not know mapped memory.
        let Some(mapping) = locate()? else { return Err(refusal) };
        let Some(offset) = start.0.checked_sub(mapping.start.0) else { return Err(refusal) };
        if len > mapping.len.saturating_sub(offset) {
            return Err(Error::Unsupported(format!(
                "a dma-buf of ROCm has one allocation or mapping, and {len} bytes at {start} have \
                 more; register each by itself, or use `Growth::Segments`"
            )));
        }
        // ROCr knows a mapping only by its first byte.
        let (mut physical, base) = (Physical::default(), mapping.start.as_ptr());
        // SAFETY: the address is only looked up, and the pointers are to locals. The handle is
        // released once, and on success the export leaves a new descriptor.
        unsafe {
            if (self.hsa_amd_vmem_retain_alloc_handle)(&raw mut physical, base) != 0 {
                return Err(refusal);
            }
            let file = output(-1, |out| {
                let status = (self.hsa_amd_vmem_export_shareable_handle)(out, physical, 0);
                check("hsa_amd_vmem_export_shareable_handle", len, status)
            });
            (self.hsa_amd_vmem_handle_release)(physical);
            Ok(DmaBuf::new(OwnedFd::from_raw_fd(file?), offset))
        }
    }
}
