//! Each of the [`MemoryCalls`], in HIP's terms.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, null_mut};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

use super::api::call;
use super::device::Device;
use super::rocr::Rocr;
use super::{Hip, sys};
use crate::backend::gpu::Gpu;
use crate::backend::gpu::driver::{
    Allocator, Facts, Handle, HandleTypes, IpcHandle, Located, MemoryCalls, Rights, Route,
    has_status, output,
};
use crate::error::{Error, Result};
use crate::memory::{Address, DmaBuf, Kind};

const PINNED: u32 = sys::PORTABLE | sys::MAPPED;

fn address(call: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<Address> {
    output(null_mut(), call).map(|pointer| Address::of(pointer))
}

pub(super) fn handle(call: impl FnOnce(*mut *mut c_void) -> Result<()>) -> Result<Handle> {
    output(null_mut(), call).map(Handle::of)
}

/// ROCm 7.2 maps each page for the CPU too, with no rights, and leaves that mapping when it unmaps the
/// page. The kernel then keeps the GPU's memory. This puts an empty mapping in its place, so that the
/// addresses stay reserved. Later versions do the same themselves, and doing it twice is harmless.
///
/// # Safety
///
/// The range is in a reservation of the caller's, and the GPU has nothing mapped there.
unsafe fn end_cpu_mapping(start: Address, size: usize) {
    let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
    // A failure only keeps the memory for longer. Reporting it would have the page unmapped twice.
    // SAFETY: HIP reserves addresses for the CPU and the GPU alike, so nothing else lies there.
    let _ = unsafe { mmap_anonymous(start.as_ptr(), size, ProtFlags::empty(), flags) };
}

impl MemoryCalls for Device {
    unsafe fn allocate(&self, allocator: Allocator, size: usize) -> Result<Address> {
        let (api, combined) = (self.api, PINNED | sys::WRITE_COMBINED);
        // SAFETY: the pointer is to a local, and a pool's stream is live.
        let base = address(|out| unsafe {
            match allocator {
                Allocator::Device => call!(api, hipMalloc(out, size)),
                Allocator::FineGrained => {
                    call!(api, hipExtMallocWithFlags(out, size, sys::FINE_GRAINED))
                }
                Allocator::Uncached => call!(api, hipExtMallocWithFlags(out, size, sys::UNCACHED)),
                Allocator::Pool(stream) => call!(api, hipMallocAsync(out, size, stream.as_ptr())),
                Allocator::Managed => call!(api, hipMallocManaged(out, size, sys::ATTACH_GLOBAL)),
                Allocator::Pinned => call!(api, hipHostMalloc(out, size, PINNED)),
                Allocator::WriteCombined => call!(api, hipHostMalloc(out, size, combined)),
            }
        })?;
        if base.0 == 0 {
            let detail = "it reported success, but gave a null pointer".to_owned();
            return Err(Error::Exhausted { call: "HIP's allocator", requested: size, detail });
        }
        Ok(base)
    }

    unsafe fn free(&self, allocator: Allocator, base: Address) -> Result<()> {
        let base = base.as_ptr();
        // SAFETY: the caller vouches that the memory came from this allocator.
        unsafe {
            match allocator {
                Allocator::Pool(stream) => call!(self.api, hipFreeAsync(base, stream.as_ptr())),
                Allocator::Pinned | Allocator::WriteCombined => call!(self.api, hipHostFree(base)),
                _ => call!(self.api, hipFree(base)),
            }
        }
    }

    fn free_memory(&self) -> Result<usize> {
        let mut total = 0;
        // SAFETY: both pointers are to locals.
        output(0, |out| unsafe { call!(self.api, hipMemGetInfo(out, &raw mut total)) })
    }

    unsafe fn register_host(&self, start: Address, len: usize) -> Result<()> {
        // Some versions register a range twice, and then lose track of one registration.
        if self.locate(start)?.is_some() || self.locate(start.offset(len - 1))?.is_some() {
            return self.api.check("hipHostRegister", sys::ALREADY_REGISTERED);
        }
        let flags = sys::REGISTER_PORTABLE | sys::REGISTER_MAPPED;
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, hipHostRegister(start.as_ptr(), len, flags)) }
    }

    unsafe fn unregister_host(&self, start: Address) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, hipHostUnregister(start.as_ptr())) }
    }

    fn device_address(&self, pinned: Address) -> Result<Address> {
        // SAFETY: the runtime only looks the address up.
        address(|out| unsafe { call!(self.api, hipHostGetDevicePointer(out, pinned.as_ptr(), 0)) })
    }

    fn locate(&self, asked: Address) -> Result<Option<Located>> {
        let (api, at) = (self.api, asked.as_ptr::<c_void>());
        // SAFETY: the pointer is to a local, and the address is only looked up.
        let found = match output(sys::PointerAttributes::default(), |out| unsafe {
            call!(api, hipPointerGetAttributes(out, at))
        }) {
            Err(error) if has_status(&error, sys::INVALID_VALUE) => return Ok(None),
            found => found?,
        };
        let kind = match (self.is_rocm_5(), found.place) {
            (false, sys::TYPE_UNREGISTERED) => return Ok(None),
            _ if found.is_managed != 0 => Kind::Managed,
            (true, sys::TYPE_HOST_5) | (false, sys::TYPE_HOST) => Kind::Pinned,
            _ => Kind::Device,
        };
        // The id and the size attribute have only 32 bits. The range query has the whole size, but
        // no base for registered memory.
        let (mut id, mut start, mut base, mut len) = (0u64, 0usize, null_mut(), 0);
        // SAFETY: each pointer is to a zeroed local of at least the size that the call fills.
        unsafe {
            call!(api, hipPointerGetAttribute((&raw mut id).cast(), sys::BUFFER_ID, at))?;
            call!(api, hipPointerGetAttribute((&raw mut start).cast(), sys::RANGE_START, at))?;
            call!(api, hipMemGetAddressRange(&raw mut base, &raw mut len, at))?;
        }
        let (device, device_address) = (found.device, Address::of(found.device_pointer));
        Ok(Some(Located { kind, device, device_address, start: Address(start), len, id }))
    }

    fn sync_memops(&self, at: Address) -> Result<()> {
        let on = 1u32;
        // SAFETY: the pointer is to a local, and the address is only looked up.
        unsafe {
            call!(
                self.api,
                hipPointerSetAttribute((&raw const on).cast(), sys::SYNC_MEMOPS, at.as_ptr())
            )
        }
    }

    fn sync_mapped_memops(&self) -> Result<()> {
        Err(Error::Unsupported("HIP orders memory operations only mapping by mapping".into()))
    }

    fn dma_buf(&self, start: Address, len: usize, _: Route) -> Result<DmaBuf> {
        let rocr =
            Rocr::of_hip().ok_or_else(|| Error::Unsupported("a dma-buf needs ROCr".into()))?;
        rocr.dma_buf(start, len, || self.locate(start))
    }

    fn reserve_addresses(&self, size: usize, alignment: usize) -> Result<Address> {
        // SAFETY: the pointer is to a local.
        address(|out| unsafe {
            call!(self.api, hipMemAddressReserve(out, size, alignment, null_mut(), 0))
        })
    }

    unsafe fn free_addresses(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, hipMemAddressFree(start.as_ptr(), size)) }
    }

    fn page_for_nccl(&self) -> Result<usize> {
        Err(Error::Unsupported(
            "pages for NCCL are CUDA's, and what RCCL asks differs by version; leave out `for_nccl`"
                .into(),
        ))
    }

    fn create_physical(&self, size: usize, types: HandleTypes) -> Result<Handle> {
        let properties = self.physical(types);
        // SAFETY: both pointers are to locals.
        handle(|out| unsafe { call!(self.api, hipMemCreate(out, size, &raw const properties, 0)) })
    }

    unsafe fn release_physical(&self, physical: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        unsafe { call!(self.api, hipMemRelease(physical.as_ptr())) }
    }

    unsafe fn map(&self, start: Address, size: usize, physical: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the range and the handle.
        unsafe { call!(self.api, hipMemMap(start.as_ptr(), size, 0, physical.as_ptr(), 0)) }
    }

    unsafe fn unmap(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, hipMemUnmap(start.as_ptr(), size)) }?;
        if self.api.version >= (7, 1) {
            // SAFETY: the range is in the caller's reservation, and has just been unmapped.
            unsafe { end_cpu_mapping(start, size) };
        }
        Ok(())
    }

    unsafe fn set_access(
        &self,
        at: Address,
        size: usize,
        gpus: &[u32],
        rights: Rights,
    ) -> Result<()> {
        let list: Vec<_> = gpus.iter().map(|&gpu| Self::access(gpu, rights)).collect();
        // SAFETY: the caller vouches for the range, and the list is that long.
        unsafe { call!(self.api, hipMemSetAccess(at.as_ptr(), size, list.as_ptr(), list.len())) }
    }

    unsafe fn export_physical(&self, physical: Handle) -> Result<OwnedFd> {
        let physical = physical.as_ptr();
        // SAFETY: the caller vouches for the handle. On success HIP leaves a new descriptor.
        unsafe {
            let file = output(-1, |out: *mut c_int| {
                call!(self.api, hipMemExportToShareableHandle(out.cast(), physical, sys::FILE, 0))
            })?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    unsafe fn import_physical(&self, file: BorrowedFd<'_>) -> Result<Handle> {
        let mut number = file.as_raw_fd();
        // From ROCm 7.1 the argument is the descriptor itself, and before that a pointer to it.
        let file = match self.api.version >= (7, 1) {
            true => ptr::without_provenance_mut(number as usize),
            false => (&raw mut number).cast(),
        };
        // SAFETY: the descriptor is open, and is passed as this version expects.
        handle(|out| unsafe {
            call!(self.api, hipMemImportFromShareableHandle(out, file, sys::FILE))
        })
    }

    fn open_sibling(&self, ordinal: u32) -> Result<Gpu> {
        Hip::open(ordinal)
    }

    fn can_reach(&self, owner: &Facts) -> Result<bool> {
        // SAFETY: the pointer is to a local.
        output(0, |out| unsafe {
            call!(self.api, hipDeviceCanAccessPeer(out, self.ordinal, owner.raw_device))
        })
        .map(|can| can != 0)
    }

    fn enable_peer_access(&self, owner: &Facts) -> Result<()> {
        // SAFETY: the runtime checks the number.
        match unsafe { call!(self.api, hipDeviceEnablePeerAccess(owner.raw_device, 0)) } {
            Err(error) if has_status(&error, sys::PEER_ALREADY_ENABLED) => Ok(()),
            outcome => outcome,
        }
    }

    fn open_pool_to(&self, peer: u32) -> Result<()> {
        let (api, access) = (self.api, Self::access(peer, Rights::ReadWrite));
        // SAFETY: the pointers are to locals, and the pool is the device's current one.
        unsafe {
            let pool = handle(|out| call!(api, hipDeviceGetMemPool(out, self.ordinal)))?;
            call!(api, hipMemPoolSetAccess(pool.as_ptr(), &raw const access, 1))
        }
    }

    unsafe fn export_ipc(&self, base: Address) -> Result<IpcHandle> {
        // SAFETY: the caller vouches for the allocation.
        output(sys::IpcMemory::default(), |out| unsafe {
            call!(self.api, hipIpcGetMemHandle(out, base.as_ptr()))
        })
        .map(|handle| handle.reserved)
    }

    unsafe fn open_ipc(&self, reserved: IpcHandle) -> Result<Address> {
        let flags = if self.is_rocm_5() { sys::LAZY_PEER_ACCESS_5 } else { sys::LAZY_PEER_ACCESS };
        // SAFETY: the caller vouches for the handle.
        address(|out| unsafe {
            call!(self.api, hipIpcOpenMemHandle(out, sys::IpcMemory { reserved }, flags))
        })
    }

    unsafe fn close_ipc(&self, base: Address) -> Result<()> {
        // SAFETY: the caller vouches that we opened it.
        unsafe { call!(self.api, hipIpcCloseMemHandle(base.as_ptr())) }
    }
}
