//! Sleep and wake by hand, on a GPU: one handle under one reservation, and a pinned backup.

use std::ptr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::driver::{CudaContext, result, sys};

use super::Bare;

const GPU: sys::CUmemLocation =
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };

pub(super) struct BareCuda {
    context: Arc<CudaContext>,
    start: sys::CUdeviceptr,
    len: usize,
    /// `len` bytes of pinned memory.
    backup: *mut u8,
}

impl BareCuda {
    /// `len` is a multiple of the driver's granularity.
    pub(super) fn new(len: usize) -> Result<Self> {
        let (context, mut start) = (CudaContext::new(0)?, 0);
        // SAFETY: the context is current, and the new reservation has no memory.
        unsafe {
            sys::cuMemAddressReserve(&mut start, len, 0, 0, 0).result()?;
            let bare = Self { context, start, len, backup: result::malloc_host(len, 0)?.cast() };
            bare.map()?;
            Ok(bare)
        }
    }

    /// # Safety
    ///
    /// The context is current, and the reservation has no memory.
    unsafe fn map(&self) -> Result<()> {
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: GPU,
            win32HandleMetaData: ptr::null_mut(),
            // SAFETY: the flags are integers.
            allocFlags: unsafe { std::mem::zeroed() },
        };
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let (access, mut handle) = (sys::CUmemAccessDesc { location: GPU, flags }, 0);
        // SAFETY: the caller's promise. The mapping keeps the memory once its handle is released.
        unsafe {
            sys::cuMemCreate(&mut handle, self.len, &properties, 0).result()?;
            let mapped = sys::cuMemMap(self.start, self.len, 0, handle, 0).result();
            mapped.and(sys::cuMemRelease(handle).result())?;
            Ok(sys::cuMemSetAccess(self.start, self.len, &access, 1).result()?)
        }
    }

    /// Makes the context current, and gives the address of `len` bytes at `offset`.
    fn locate(&self, offset: usize, len: usize) -> Result<sys::CUdeviceptr> {
        ensure!(offset + len <= self.len, "{len} bytes at {offset} are out of bounds");
        self.context.bind_to_thread()?;
        Ok(self.start + offset as u64)
    }
}

impl Bare for BareCuda {
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the target is in bounds and mapped.
        Ok(unsafe { result::memcpy_htod_sync(self.locate(offset, bytes.len())?, bytes) }?)
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the source is in bounds and mapped.
        Ok(unsafe { result::memcpy_dtoh_sync(bytes, self.locate(offset, bytes.len())?) }?)
    }

    fn sleep_and_wake(&mut self) -> Result<()> {
        let start = self.locate(0, self.len)?;
        // SAFETY: both ranges have `len` bytes, and a copy to or from pinned memory is over on return.
        unsafe {
            sys::cuMemcpyDtoH_v2(self.backup.cast(), start, self.len).result()?;
            sys::cuMemUnmap(start, self.len).result()?;
            self.map()?;
            Ok(sys::cuMemcpyHtoD_v2(start, self.backup.cast(), self.len).result()?)
        }
    }
}

impl Drop for BareCuda {
    fn drop(&mut self) {
        let _ = self.context.bind_to_thread();
        // SAFETY: all three are ours, and nothing uses them again.
        unsafe {
            let _ = sys::cuMemUnmap(self.start, self.len);
            let _ = sys::cuMemAddressFree(self.start, self.len);
            let _ = result::free_host(self.backup.cast());
        }
    }
}
