//! Each [`Driver`] call, in CUDA's terms.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{self, null_mut};

use cudarc::driver::sys::{self, CUdeviceptr, CUpointer_attribute as Pointer};

use super::api::call;
use super::device::{Device, FILE};
use crate::backend::gpu::driver::{
    Allocator, Capturing, Destructor, Driver, Handle, IpcHandle, Located, output, status,
};
use crate::error::{Error, Result};
use crate::memory::{Address, Kind};

const PINNED: u32 = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
const HOST: u32 = sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32;

fn raw(address: Address) -> CUdeviceptr {
    address.0 as CUdeviceptr
}

fn address(raw: CUdeviceptr) -> Address {
    Address(raw as usize)
}

impl Driver for Device {
    fn enter(&self) -> Result<i32> {
        // SAFETY: the context is retained for good.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.context.as_ptr())) }.map(|()| 0)
    }

    fn leave(&self, _: i32) -> Result<()> {
        // SAFETY: the pointer is to a local.
        output(null_mut(), |out| unsafe { call!(self.api, cuCtxPopCurrent_v2(out)) }).map(drop)
    }

    fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        // SAFETY: the pointer is to a local of the enum's size.
        output(mode, |out| unsafe {
            call!(self.api, cuThreadExchangeStreamCaptureMode(out.cast()))
        })
    }

    unsafe fn allocate(&self, allocator: Allocator, size: usize) -> Result<Address> {
        let api = self.api;
        let global = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        let combined = PINNED | sys::CU_MEMHOSTALLOC_WRITECOMBINED;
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

    unsafe fn register_host(&self, start: Address, len: usize) -> Result<()> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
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
            Pointer::CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            Pointer::CU_POINTER_ATTRIBUTE_IS_MANAGED,
            Pointer::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            Pointer::CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
            Pointer::CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            Pointer::CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            Pointer::CU_POINTER_ATTRIBUTE_BUFFER_ID,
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
            HOST => Kind::Pinned,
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
        let (on, attribute) = (1u32, Pointer::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
        // SAFETY: the pointers are to locals, and the address is only looked up.
        unsafe {
            match call!(self.api, cuPointerSetAttribute((&raw const on).cast(), attribute, raw(at)))
            {
                // Mapped memory takes the setting only from its context.
                Err(Error::Unsupported(_)) => {
                    let flags = output(0, |out| call!(self.api, cuCtxGetFlags(out)))?;
                    let sync = sys::CUctx_flags::CU_CTX_SYNC_MEMOPS as u32;
                    // The driver reports this flag, but does not let it be set.
                    let fixed = sys::CUctx_flags::CU_CTX_MAP_HOST as u32;
                    call!(self.api, cuCtxSetFlags(flags & !fixed | sync))
                }
                other => other,
            }
        }
    }

    fn dma_buf(&self, start: Address, len: usize) -> Result<OwnedFd> {
        let sort = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the driver checks the range, and on success leaves a new descriptor.
        unsafe {
            let file = output(-1, |out: *mut c_int| {
                call!(self.api, cuMemGetHandleForAddressRange(out.cast(), raw(start), len, sort, 0))
            })?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    fn create_stream(&self) -> Result<Handle> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a local.
        output(null_mut(), |out| unsafe { call!(self.api, cuStreamCreate(out, flags)) })
            .map(Handle::of)
    }

    unsafe fn destroy_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.api, cuStreamDestroy_v2(stream.as_ptr())) }
    }

    unsafe fn owns_stream(&self, stream: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the stream.
        output(null_mut(), |out| unsafe { call!(self.api, cuStreamGetCtx(stream.as_ptr(), out)) })
            .map(|context| Handle::of(context) == self.context)
    }

    unsafe fn synchronize_stream(&self, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the stream.
        unsafe { call!(self.api, cuStreamSynchronize(stream.as_ptr())) }
    }

    unsafe fn fill(&self, stream: Handle, target: Address, len: usize, value: u8) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the range.
        unsafe { call!(self.api, cuMemsetD8Async(raw(target), value, len, stream.as_ptr())) }
    }

    unsafe fn copy(&self, stream: Handle, to: Address, from: Address, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { call!(self.api, cuMemcpyAsync(raw(to), raw(from), len, stream.as_ptr())) }
    }

    fn create_event(&self) -> Result<Handle> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a local.
        output(null_mut(), |out| unsafe { call!(self.api, cuEventCreate(out, flags)) })
            .map(Handle::of)
    }

    unsafe fn destroy_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.api, cuEventDestroy_v2(event.as_ptr())) }
    }

    unsafe fn record_event(&self, event: Handle, stream: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.api, cuEventRecord(event.as_ptr(), stream.as_ptr())) }
    }

    unsafe fn query_event(&self, event: Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the event.
        match unsafe { call!(@status self.api, cuEventQuery(event.as_ptr())) }? {
            status::NOT_READY => Ok(false),
            status => self.api.check("cuEventQuery", status).map(|()| true),
        }
    }

    unsafe fn synchronize_event(&self, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the event.
        unsafe { call!(self.api, cuEventSynchronize(event.as_ptr())) }
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self.api, cuStreamWaitEvent(stream.as_ptr(), event.as_ptr(), 0)) }
    }

    unsafe fn capturing(&self, stream: Handle) -> Result<Capturing> {
        // SAFETY: the caller vouches for the stream, and the local has the enum's size.
        output(0u32, |out| unsafe {
            call!(self.api, cuStreamIsCapturing(stream.as_ptr(), out.cast()))
        })
        .map(Capturing::from_raw)
    }

    unsafe fn capture_graph(&self, stream: Handle) -> Result<(u64, Handle)> {
        let (mut state, mut id, mut graph) = (0u32, 0, null_mut());
        // SAFETY: the caller vouches for the stream. The outputs are locals, or optional and null.
        unsafe {
            call!(
                self.api,
                cuStreamGetCaptureInfo_v2(
                    stream.as_ptr(),
                    (&raw mut state).cast(),
                    &raw mut id,
                    &raw mut graph,
                    null_mut(),
                    null_mut(),
                )
            )
        }?;
        Ok((id, Handle::of(graph)))
    }

    unsafe fn on_release(&self, graph: Handle, destroy: Destructor, data: Address) -> Result<()> {
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let moved = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the caller vouches for the graph and the destructor. The object's one reference
        // goes to the graph, or else is released.
        unsafe {
            let object = output(null_mut(), |out| {
                call!(self.api, cuUserObjectCreate(out, data.as_ptr(), Some(destroy), 1, no_sync))
            })?;
            call!(self.api, cuGraphRetainUserObject(graph.as_ptr(), object, 1, moved))
                .inspect_err(|_| drop(call!(self.api, cuUserObjectRelease(object, 1))))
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

    fn create_physical(&self, size: usize, exportable: bool) -> Result<Handle> {
        let properties = self.physical(exportable);
        // SAFETY: both pointers are to locals.
        output(0, |out| unsafe {
            call!(self.api, cuMemCreate(out, size, &raw const properties, 0))
        })
        .map(|handle| Handle(handle as usize))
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

    unsafe fn grant_access(&self, start: Address, size: usize) -> Result<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: self.location(), flags };
        // SAFETY: the caller vouches for the range, and the list is one local.
        unsafe { call!(self.api, cuMemSetAccess(raw(start), size, &raw const access, 1)) }
    }

    unsafe fn export_physical(&self, physical: Handle) -> Result<OwnedFd> {
        // SAFETY: the caller vouches for the handle. On success the driver leaves a new descriptor.
        unsafe {
            let file = output(-1, |out: *mut c_int| {
                call!(
                    self.api,
                    cuMemExportToShareableHandle(out.cast(), physical.0 as u64, FILE, 0)
                )
            })?;
            Ok(OwnedFd::from_raw_fd(file))
        }
    }

    unsafe fn import_physical(&self, file: BorrowedFd<'_>) -> Result<Handle> {
        let file = ptr::without_provenance_mut(file.as_raw_fd() as usize);
        // SAFETY: the descriptor is open, and the driver takes it in place of a pointer.
        output(0, |out| unsafe { call!(self.api, cuMemImportFromShareableHandle(out, file, FILE)) })
            .map(|handle| Handle(handle as usize))
    }

    unsafe fn export_ipc(&self, base: Address) -> Result<IpcHandle> {
        // SAFETY: the caller vouches for the allocation, and the local has the handle's size.
        output([0; 64], |out| unsafe { call!(self.api, cuIpcGetMemHandle(out.cast(), raw(base))) })
    }

    unsafe fn open_ipc(&self, handle: IpcHandle) -> Result<Address> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the caller vouches for the handle.
        output(0, |out| unsafe { call!(self.api, cuIpcOpenMemHandle_v2(out, handle, flags)) })
            .map(address)
    }

    unsafe fn close_ipc(&self, base: Address) -> Result<()> {
        // SAFETY: the caller vouches that we opened it.
        unsafe { call!(self.api, cuIpcCloseMemHandle(raw(base))) }
    }
}
