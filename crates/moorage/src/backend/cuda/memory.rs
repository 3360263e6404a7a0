//! Each of the [`MemoryCalls`], in CUDA's terms.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::api::call;
use super::device::Device;
use super::{Cuda, sys};
use crate::backend::gpu::Gpu;
use crate::backend::gpu::driver::{
    Allocator, Facts, Handle, HandleTypes, IpcHandle, Located, MemoryCalls, Rights, Route,
    has_status, output,
};
use crate::error::{Error, Result};
use crate::memory::{Address, DmaBuf, Kind};

const PINNED: u32 = sys::PORTABLE | sys::MAPPED;

pub(super) fn raw(address: Address) -> sys::DevicePointer {
    address.0 as sys::DevicePointer
}

fn address(raw: sys::DevicePointer) -> Address {
    Address(raw as usize)
}

/// Whether `error` means that this process gets no fabric handles, as without an IMEX channel.
fn denies_fabric(error: &Error) -> bool {
    matches!(error, Error::Unsupported(_)) || has_status(error, sys::NOT_PERMITTED)
}

impl MemoryCalls for Device {
    unsafe fn allocate(&self, allocator: Allocator, size: usize) -> Result<Address> {
        let api = self.api;
        let global = sys::ATTACH_GLOBAL;
        let combined = PINNED | sys::WRITE_COMBINED;
        // SAFETY: the pointer is to a local of a pointer's size, and a pool's stream is live.
        output(0, |out| unsafe {
            match allocator {
                Allocator::Device => call!(api, cuMemAlloc_v2(out, size)),
                Allocator::Pool(stream) => call!(api, cuMemAllocAsync(out, size, stream.as_ptr())),
                Allocator::Managed => call!(api, cuMemAllocManaged(out, size, global)),
                Allocator::Pinned => call!(api, cuMemHostAlloc(out.cast(), size, PINNED)),
                Allocator::WriteCombined => call!(api, cuMemHostAlloc(out.cast(), size, combined)),
                Allocator::FineGrained | Allocator::Uncached => {
                    Err(Error::Unsupported(format!("CUDA has no {allocator:?} memory")))
                }
            }
        })
        .map(address)
    }

    unsafe fn free(&self, allocator: Allocator, base: Address) -> Result<()> {
        // SAFETY: the caller vouches that the memory came from this allocator.
        unsafe {
            match allocator {
                Allocator::Pool(stream) => {
                    call!(self.api, cuMemFreeAsync(raw(base), stream.as_ptr()))
                }
                Allocator::Pinned | Allocator::WriteCombined => {
                    call!(self.api, cuMemFreeHost(base.as_ptr()))
                }
                _ => call!(self.api, cuMemFree_v2(raw(base))),
            }
        }
    }

    fn free_memory(&self) -> Result<usize> {
        let mut total = 0;
        // SAFETY: both pointers are to locals.
        output(0, |out| unsafe { call!(self.api, cuMemGetInfo_v2(out, &raw mut total)) })
    }

    unsafe fn register_host(&self, start: Address, len: usize) -> Result<()> {
        let flags = sys::REGISTER_PORTABLE | sys::REGISTER_MAPPED;
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, cuMemHostRegister_v2(start.as_ptr(), len, flags)) }
    }

    unsafe fn unregister_host(&self, start: Address) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, cuMemHostUnregister(start.as_ptr())) }
    }

    fn device_address(&self, pinned: Address) -> Result<Address> {
        // SAFETY: the driver only looks the address up.
        output(0, |out| unsafe {
            call!(self.api, cuMemHostGetDevicePointer_v2(out, pinned.as_ptr(), 0))
        })
        .map(address)
    }

    fn locate(&self, asked: Address) -> Result<Option<Located>> {
        let mut attributes = [
            sys::MEMORY_TYPE,
            sys::IS_MANAGED,
            sys::DEVICE_ORDINAL,
            sys::DEVICE_POINTER,
            sys::RANGE_START,
            sys::RANGE_SIZE,
            sys::BUFFER_ID,
        ];
        let (mut place, mut managed, mut device) = (0u32, 0u32, 0 as c_int);
        let (mut seen, mut start, mut len, mut id) = (0u64, 0u64, 0usize, 0u64);
        let mut values: [*mut c_void; 7] = [
            (&raw mut place).cast(),
            (&raw mut managed).cast(),
            (&raw mut device).cast(),
            (&raw mut seen).cast(),
            (&raw mut start).cast(),
            (&raw mut len).cast(),
            (&raw mut id).cast(),
        ];
        let (count, attributes) = (attributes.len() as u32, attributes.as_mut_ptr());
        // SAFETY: each value is a local of its attribute's size. The address is only looked up.
        unsafe {
            call!(
                self.api,
                cuPointerGetAttributes(count, attributes, values.as_mut_ptr(), raw(asked))
            )
        }?;
        let kind = match place {
            0 => return Ok(None),
            _ if managed != 0 => Kind::Managed,
            sys::TYPE_HOST => Kind::Pinned,
            _ => Kind::Device,
        };
        if kind == Kind::Device {
            // For mapped memory the range above is the whole reservation, holes included, while
            // the id is one mapping's.
            let (mut base, mut size) = (0, 0);
            // SAFETY: both pointers are to locals.
            let narrowed = unsafe {
                call!(self.api, cuMemGetAddressRange_v2(&raw mut base, &raw mut size, raw(asked)))
            };
            if narrowed.is_ok() {
                (start, len) = (base, size);
            }
        }
        let (device_address, start) = (address(seen), address(start));
        Ok(Some(Located { kind, device, device_address, start, len, id }))
    }

    fn sync_memops(&self, at: Address) -> Result<()> {
        let (on, attribute) = (1u32, sys::SYNC_MEMOPS);
        // SAFETY: the pointer is to a local, and the address is only looked up.
        let outcome = unsafe {
            call!(self.api, cuPointerSetAttribute((&raw const on).cast(), attribute, raw(at)))
        };
        match outcome {
            Err(Error::Unsupported(_)) => self.sync_mapped_memops(),
            other => other,
        }
    }

    /// Mapped memory takes the setting only from its context.
    fn sync_mapped_memops(&self) -> Result<()> {
        // SAFETY: the pointer is to a local.
        let flags = output(0, |out| unsafe { call!(self.api, cuCtxGetFlags(out)) })?;
        if flags & sys::CONTEXT_SYNC_MEMOPS != 0 {
            return Ok(());
        }
        // The driver reports this flag, but does not let it be set.
        let fixed = sys::CONTEXT_MAP_HOST;
        // SAFETY: it takes no pointer.
        unsafe { call!(self.api, cuCtxSetFlags(flags & !fixed | sys::CONTEXT_SYNC_MEMOPS)) }
    }

    fn dma_buf(&self, start: Address, len: usize, route: Route) -> Result<DmaBuf> {
        let (api, start, sort) = (self.api, raw(start), sys::DMA_BUF);
        let flags = if route == Route::Pcie { sys::THROUGH_PCIE } else { 0 };
        // SAFETY: the driver checks the range, and on success leaves a new descriptor.
        unsafe {
            let file = output(-1, |out: *mut c_int| {
                call!(api, cuMemGetHandleForAddressRange(out.cast(), start, len, sort, flags))
            })?;
            Ok(DmaBuf::new(OwnedFd::from_raw_fd(file), 0))
        }
    }

    fn reserve_addresses(&self, size: usize, alignment: usize) -> Result<Address> {
        // SAFETY: the pointer is to a local.
        output(0, |out| unsafe { call!(self.api, cuMemAddressReserve(out, size, alignment, 0, 0)) })
            .map(address)
    }

    unsafe fn free_addresses(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, cuMemAddressFree(raw(start), size)) }
    }

    /// A size that suits pages with and without fabric handles, since the driver may yet refuse those.
    fn page_for_nccl(&self) -> Result<usize> {
        let page = |types| self.page(types, sys::RECOMMENDED_GRANULARITY);
        let without_fabric = page(sys::FILE)?;
        if !self.fabric.load(Relaxed) {
            return Ok(without_fabric);
        }
        match page(sys::FILE | sys::FABRIC) {
            Err(cause) if denies_fabric(&cause) => Ok(without_fabric),
            with_fabric => Ok(with_fabric?.max(without_fabric)),
        }
    }

    fn create_physical(&self, size: usize, types: HandleTypes) -> Result<Handle> {
        let create = |types| {
            let properties = self.physical(types);
            // SAFETY: both pointers are to locals.
            output(0, |out| unsafe {
                call!(self.api, cuMemCreate(out, size, &raw const properties, 0))
            })
            .map(|handle| Handle(handle as usize))
        };
        match types {
            HandleTypes::None => create(sys::NO_HANDLE),
            HandleTypes::FileAndFabric if self.fabric.load(Relaxed) => {
                match create(sys::FILE | sys::FABRIC) {
                    Err(cause) if denies_fabric(&cause) => {
                        create(sys::FILE).inspect(|_| self.fabric.store(false, Relaxed))
                    }
                    created => created,
                }
            }
            HandleTypes::File | HandleTypes::FileAndFabric => create(sys::FILE),
        }
    }

    unsafe fn release_physical(&self, physical: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handle.
        unsafe { call!(self.api, cuMemRelease(physical.0 as u64)) }
    }

    unsafe fn map(&self, start: Address, size: usize, physical: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the range and the handle.
        unsafe { call!(self.api, cuMemMap(raw(start), size, 0, physical.0 as u64, 0)) }
    }

    unsafe fn unmap(&self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { call!(self.api, cuMemUnmap(raw(start), size)) }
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
        unsafe { call!(self.api, cuMemSetAccess(raw(at), size, list.as_ptr(), list.len())) }
    }

    unsafe fn export_physical(&self, physical: Handle) -> Result<OwnedFd> {
        // SAFETY: the caller vouches for the handle. On success the driver leaves a new descriptor.
        unsafe {
            let file = output(-1, |out: *mut c_int| {
                call!(
                    self.api,
                    cuMemExportToShareableHandle(out.cast(), physical.0 as u64, sys::FILE, 0)
                )
            })?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    unsafe fn import_physical(&self, file: BorrowedFd<'_>) -> Result<Handle> {
        let file = ptr::without_provenance_mut(file.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and the driver takes it in place of a pointer.
        output(0, |out| unsafe {
            call!(self.api, cuMemImportFromShareableHandle(out, file, sys::FILE))
        })
        .map(|handle| Handle(handle as usize))
    }

    fn open_sibling(&self, ordinal: u32) -> Result<Gpu> {
        Cuda::open(ordinal)
    }

    fn can_reach(&self, owner: &Facts) -> Result<bool> {
        // SAFETY: the pointer is to a local.
        output(0, |out| unsafe {
            call!(self.api, cuDeviceCanAccessPeer(out, self.raw, owner.raw_device))
        })
        .map(|can| can != 0)
    }

    fn enable_peer_access(&self, owner: &Facts) -> Result<()> {
        let context = Handle(owner.raw_context.unwrap_or(0));
        // SAFETY: a primary context is never released.
        match unsafe { call!(self.api, cuCtxEnablePeerAccess(context.as_ptr(), 0)) } {
            Err(error) if has_status(&error, sys::PEER_ALREADY_ENABLED) => Ok(()),
            outcome => outcome,
        }
    }

    fn open_pool_to(&self, peer: u32) -> Result<()> {
        let (api, access) = (self.api, Self::access(peer, Rights::ReadWrite));
        // SAFETY: the pointers are to locals, and the pool is the device's current one.
        unsafe {
            let pool =
                output(ptr::null_mut(), |out| call!(api, cuDeviceGetMemPool(out, self.raw)))?;
            call!(api, cuMemPoolSetAccess(pool, &raw const access, 1))
        }
    }

    unsafe fn export_ipc(&self, base: Address) -> Result<IpcHandle> {
        // SAFETY: the caller vouches for the allocation, and the local has the handle's size.
        output([0; 64], |out| unsafe { call!(self.api, cuIpcGetMemHandle(out.cast(), raw(base))) })
    }

    unsafe fn open_ipc(&self, handle: IpcHandle) -> Result<Address> {
        let handle = sys::IpcMemory { reserved: handle };
        let flags = sys::LAZY_PEER_ACCESS;
        // SAFETY: the caller vouches for the handle.
        output(0, |out| unsafe { call!(self.api, cuIpcOpenMemHandle_v2(out, handle, flags)) })
            .map(address)
    }

    unsafe fn close_ipc(&self, base: Address) -> Result<()> {
        // SAFETY: the caller vouches that we opened it.
        unsafe { call!(self.api, cuIpcCloseMemHandle(raw(base))) }
    }
}
