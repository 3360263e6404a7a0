//! What we use of `cuda.h`. Each function has the name of the symbol with its signature.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::backend::ffi::bindings::bindings;
use crate::backend::gpu::driver::{Callback, StatusCallback};

/// A host address, or a handle of any sort but physical memory.
type Pointer = *mut c_void;
pub(super) type DevicePointer = u64;
type Physical = u64;
type Status = c_uint;

bindings! {
    /// The driver's functions.
    table Functions;
    constants {
        const STUB_LIBRARY: Status = 34 => "CUDA_ERROR_STUB_LIBRARY";
        const PEER_ALREADY_ENABLED: Status = 704 => "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED";
        const NOT_PERMITTED: Status = 800 => "CUDA_ERROR_NOT_PERMITTED";

        const INTEGRATED: c_uint = 18 => "CU_DEVICE_ATTRIBUTE_INTEGRATED";
        const UNIFIED_ADDRESSING: c_uint = 41 => "CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING";
        const MANAGED: c_uint = 83 => "CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY";
        const CONCURRENT_MANAGED: c_uint = 89 => "CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS";
        const VIRTUAL_MEMORY: c_uint = 102
            => "CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED";
        const SHARES_FILES: c_uint = 103
            => "CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED";
        const MAPPED_RDMA: c_uint = 110
            => "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED";
        const POOLS: c_uint = 115 => "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED";
        const RDMA: c_uint = 116 => "CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED";
        const EXPORTS_DMA_BUF: c_uint = 124 => "CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED";
        const HAS_FABRIC: c_uint = 128 => "CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED";

        const PORTABLE: c_uint = 1 => "CU_MEMHOSTALLOC_PORTABLE";
        const MAPPED: c_uint = 2 => "CU_MEMHOSTALLOC_DEVICEMAP";
        const WRITE_COMBINED: c_uint = 4 => "CU_MEMHOSTALLOC_WRITECOMBINED";
        const REGISTER_PORTABLE: c_uint = 1 => "CU_MEMHOSTREGISTER_PORTABLE";
        const REGISTER_MAPPED: c_uint = 2 => "CU_MEMHOSTREGISTER_DEVICEMAP";
        const ATTACH_GLOBAL: c_uint = 1 => "CU_MEM_ATTACH_GLOBAL";

        const TYPE_HOST: c_uint = 1 => "CU_MEMORYTYPE_HOST";
        const MEMORY_TYPE: c_uint = 2 => "CU_POINTER_ATTRIBUTE_MEMORY_TYPE";
        const DEVICE_POINTER: c_uint = 3 => "CU_POINTER_ATTRIBUTE_DEVICE_POINTER";
        const SYNC_MEMOPS: c_uint = 6 => "CU_POINTER_ATTRIBUTE_SYNC_MEMOPS";
        const BUFFER_ID: c_uint = 7 => "CU_POINTER_ATTRIBUTE_BUFFER_ID";
        const IS_MANAGED: c_uint = 8 => "CU_POINTER_ATTRIBUTE_IS_MANAGED";
        const DEVICE_ORDINAL: c_uint = 9 => "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL";
        const RANGE_START: c_uint = 11 => "CU_POINTER_ATTRIBUTE_RANGE_START_ADDR";
        const RANGE_SIZE: c_uint = 12 => "CU_POINTER_ATTRIBUTE_RANGE_SIZE";
        const CONTEXT_MAP_HOST: c_uint = 8 => "CU_CTX_MAP_HOST";
        const CONTEXT_SYNC_MEMOPS: c_uint = 0x80 => "CU_CTX_SYNC_MEMOPS";
        const DMA_BUF: c_uint = 1 => "CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD";
        const THROUGH_PCIE: u64 = 1 => "CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE";

        const NON_BLOCKING: c_uint = 1 => "CU_STREAM_NON_BLOCKING";
        const NO_TIMING: c_uint = 2 => "CU_EVENT_DISABLE_TIMING";
        const IN_STREAM_ORDER: c_uint = 1 => "CU_MEMCPY_SRC_ACCESS_ORDER_STREAM";
        const FLUSH_CURRENT_CONTEXT: c_uint = 0
            => "CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX";
        const FLUSH_TO_OWNER: c_uint = 100 => "CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER";
        const NO_DESTRUCTOR_SYNC: c_uint = 1 => "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC";
        const MOVE_TO_GRAPH: c_uint = 1 => "CU_GRAPH_USER_OBJECT_MOVE";

        const ALLOCATION_PINNED: c_uint = 1 => "CU_MEM_ALLOCATION_TYPE_PINNED";
        const LOCATION_DEVICE: c_uint = 1 => "CU_MEM_LOCATION_TYPE_DEVICE";
        const NO_ACCESS: c_uint = 0 => "CU_MEM_ACCESS_FLAGS_PROT_NONE";
        const READ: c_uint = 1 => "CU_MEM_ACCESS_FLAGS_PROT_READ";
        const READ_WRITE: c_uint = 3 => "CU_MEM_ACCESS_FLAGS_PROT_READWRITE";
        const LEAST_GRANULARITY: c_uint = 0 => "CU_MEM_ALLOC_GRANULARITY_MINIMUM";
        const RECOMMENDED_GRANULARITY: c_uint = 1 => "CU_MEM_ALLOC_GRANULARITY_RECOMMENDED";
        const NO_HANDLE: c_uint = 0 => "CU_MEM_HANDLE_TYPE_NONE";
        const FILE: c_uint = 1 => "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR";
        const FABRIC: c_uint = 8 => "CU_MEM_HANDLE_TYPE_FABRIC";
        const LAZY_PEER_ACCESS: c_uint = 1 => "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS";
    }
    structs {
        struct Location == "CUmemLocation" { sort: c_uint => "type", id: c_int }
        struct AccessDescription == "CUmemAccessDesc" { location: Location, flags: c_uint }
        struct Properties == "CUmemAllocationProp" {
            sort: c_uint => "type",
            handle: c_uint => "requestedHandleTypes",
            location: Location,
            _windows: Pointer,
            _compression: u8,
            rdma: u8 => "allocFlags.gpuDirectRDMACapable",
            _reserved: [u8; 6],
        }
        struct CopyAttributes == "CUmemcpyAttributes" {
            source_order: c_uint => "srcAccessOrder",
            source_hint: Location => "srcLocHint",
            target_hint: Location => "dstLocHint",
            flags: c_uint,
        }
        struct IpcMemory == "CUipcMemHandle" { reserved: [u8; 64] }
    }
    required {
        fn cuInit(flags: c_uint) -> Status;
        fn cuGetErrorString(status: Status, text: *mut *const c_char) -> Status;
        fn cuDeviceGetCount(count: *mut c_int) -> Status;
        fn cuDeviceGet(device: *mut c_int, ordinal: c_int) -> Status;
        fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> Status;
        fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int) -> Status;
        fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) -> Status;
        fn cuDevicePrimaryCtxRetain(context: *mut Pointer, device: c_int) -> Status;
        fn cuDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int) -> Status;
        fn cuCtxSynchronize() -> Status;
        fn cuCtxGetCurrent(context: *mut Pointer) -> Status;
        fn cuCtxGetDevice(device: *mut c_int) -> Status;
        fn cuCtxPushCurrent_v2(context: Pointer) -> Status;
        fn cuCtxPopCurrent_v2(context: *mut Pointer) -> Status;
        fn cuCtxGetFlags(flags: *mut c_uint) -> Status;
        fn cuThreadExchangeStreamCaptureMode(mode: *mut c_uint) -> Status;

        fn cuDriverGetVersion(version: *mut c_int) -> Status;
        fn cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, owner: c_int) -> Status;
        fn cuCtxEnablePeerAccess(owner: Pointer, flags: c_uint) -> Status;
        fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> Status;
        fn cuMemAlloc_v2(out: *mut DevicePointer, size: usize) -> Status;
        fn cuMemAllocManaged(out: *mut DevicePointer, size: usize, flags: c_uint) -> Status;
        fn cuMemFree_v2(base: DevicePointer) -> Status;
        fn cuMemHostAlloc(out: *mut Pointer, size: usize, flags: c_uint) -> Status;
        fn cuMemFreeHost(base: Pointer) -> Status;
        fn cuMemHostRegister_v2(start: Pointer, len: usize, flags: c_uint) -> Status;
        fn cuMemHostUnregister(start: Pointer) -> Status;
        fn cuMemHostGetDevicePointer_v2(
            out: *mut DevicePointer,
            host: Pointer,
            flags: c_uint,
        ) -> Status;
        fn cuPointerGetAttributes(
            count: c_uint,
            attributes: *mut c_uint,
            values: *mut Pointer,
            at: DevicePointer,
        ) -> Status;
        fn cuPointerSetAttribute(
            value: *const c_void,
            attribute: c_uint,
            at: DevicePointer,
        ) -> Status;
        fn cuMemGetAddressRange_v2(
            base: *mut DevicePointer,
            size: *mut usize,
            at: DevicePointer,
        ) -> Status;

        fn cuStreamCreate(out: *mut Pointer, flags: c_uint) -> Status;
        fn cuStreamDestroy_v2(stream: Pointer) -> Status;
        fn cuStreamGetCtx(stream: Pointer, context: *mut Pointer) -> Status;
        fn cuStreamQuery(stream: Pointer) -> Status;
        fn cuStreamSynchronize(stream: Pointer) -> Status;
        fn cuStreamWaitEvent(stream: Pointer, event: Pointer, flags: c_uint) -> Status;
        fn cuStreamIsCapturing(stream: Pointer, state: *mut c_uint) -> Status;
        fn cuStreamGetCaptureInfo_v2(
            stream: Pointer,
            state: *mut c_uint,
            id: *mut u64,
            graph: *mut Pointer,
            dependencies: *mut Pointer,
            count: *mut usize,
        ) -> Status;
        fn cuMemsetD8Async(target: DevicePointer, value: u8, len: usize, stream: Pointer) -> Status;
        fn cuMemcpyAsync(
            target: DevicePointer,
            source: DevicePointer,
            len: usize,
            stream: Pointer,
        ) -> Status;
        fn cuMemcpyPeerAsync(
            target: DevicePointer,
            target_context: Pointer,
            source: DevicePointer,
            source_context: Pointer,
            len: usize,
            stream: Pointer,
        ) -> Status;
        fn cuLaunchHostFunc(stream: Pointer, function: Option<Callback>, data: Pointer) -> Status;
        fn cuEventCreate(out: *mut Pointer, flags: c_uint) -> Status;
        fn cuEventDestroy_v2(event: Pointer) -> Status;
        fn cuEventRecord(event: Pointer, stream: Pointer) -> Status;
        fn cuEventQuery(event: Pointer) -> Status;
        fn cuEventSynchronize(event: Pointer) -> Status;

        fn cuMemGetAllocationGranularity(
            out: *mut usize,
            properties: *const Properties,
            which: c_uint,
        ) -> Status;
        fn cuMemAddressReserve(
            out: *mut DevicePointer,
            size: usize,
            alignment: usize,
            hint: DevicePointer,
            flags: u64,
        ) -> Status;
        fn cuMemAddressFree(start: DevicePointer, size: usize) -> Status;
        fn cuMemCreate(
            out: *mut Physical,
            size: usize,
            properties: *const Properties,
            flags: u64,
        ) -> Status;
        fn cuMemRelease(physical: Physical) -> Status;
        fn cuMemMap(
            start: DevicePointer,
            size: usize,
            offset: usize,
            physical: Physical,
            flags: u64,
        ) -> Status;
        fn cuMemUnmap(start: DevicePointer, size: usize) -> Status;
        fn cuMemSetAccess(
            start: DevicePointer,
            size: usize,
            list: *const AccessDescription,
            count: usize,
        ) -> Status;
        fn cuMemExportToShareableHandle(
            out: Pointer,
            physical: Physical,
            sort: c_uint,
            flags: u64,
        ) -> Status;
        fn cuMemImportFromShareableHandle(
            out: *mut Physical,
            file: Pointer,
            sort: c_uint,
        ) -> Status;

        fn cuIpcGetMemHandle(out: *mut IpcMemory, base: DevicePointer) -> Status;
        fn cuIpcOpenMemHandle_v2(
            out: *mut DevicePointer,
            handle: IpcMemory,
            flags: c_uint,
        ) -> Status;
        fn cuIpcCloseMemHandle(base: DevicePointer) -> Status;
    }
    optional {
        fn cuCtxRecordEvent(context: Pointer, event: Pointer) -> Status;
        fn cuCtxSetFlags(flags: c_uint) -> Status;
        fn cuMemAllocAsync(out: *mut DevicePointer, size: usize, stream: Pointer) -> Status;
        fn cuMemFreeAsync(base: DevicePointer, stream: Pointer) -> Status;
        fn cuDeviceGetMemPool(pool: *mut Pointer, device: c_int) -> Status;
        fn cuMemPoolSetAccess(pool: Pointer, list: *const AccessDescription, count: usize) -> Status;
        fn cuMemGetHandleForAddressRange(
            out: Pointer,
            start: DevicePointer,
            len: usize,
            sort: c_uint,
            flags: u64,
        ) -> Status;

        fn cuStreamGetGreenCtx(stream: Pointer, green: *mut Pointer) -> Status;
        fn cuStreamAddCallback(
            stream: Pointer,
            function: Option<StatusCallback>,
            data: Pointer,
            flags: c_uint,
        ) -> Status;
        // From CUDA 12.8. CUDA 13 keeps this symbol, and its header gives the name to `_v2`, which
        // lacks `failed`.
        fn cuMemcpyBatchAsync(
            targets: *mut DevicePointer,
            sources: *mut DevicePointer,
            lens: *mut usize,
            count: usize,
            attributes: *mut CopyAttributes,
            first_copies: *mut usize,
            attribute_count: usize,
            failed: *mut usize,
            stream: Pointer,
        ) -> Status;
        fn cuFlushGPUDirectRDMAWrites(target: c_uint, scope: c_uint) -> Status;
        fn cuUserObjectCreate(
            out: *mut Pointer,
            data: Pointer,
            destroy: Option<Callback>,
            references: c_uint,
            flags: c_uint,
        ) -> Status;
        fn cuUserObjectRelease(object: Pointer, references: c_uint) -> Status;
        fn cuGraphRetainUserObject(
            graph: Pointer,
            object: Pointer,
            references: c_uint,
            flags: c_uint,
        ) -> Status;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::gpu::driver::{RELAXED, status};

    #[test]
    #[ignore = "needs cuda.h in $MOORAGE_CUDA_HEADERS"]
    fn declarations_match_the_header() {
        let mut all = Functions::declarations();
        // The numbers that the code shared with HIP relies on.
        for (name, value) in [
            ("CUDA_ERROR_INVALID_VALUE", status::INVALID_VALUE),
            ("CUDA_ERROR_OUT_OF_MEMORY", status::OUT_OF_MEMORY),
            ("CUDA_ERROR_DEINITIALIZED", status::DEINITIALIZED),
            ("CUDA_ERROR_NO_DEVICE", status::NO_DEVICE),
            ("CUDA_ERROR_INVALID_CONTEXT", status::INVALID_CONTEXT),
            ("CUDA_ERROR_NOT_READY", status::NOT_READY),
            ("CUDA_ERROR_NOT_SUPPORTED", status::NOT_SUPPORTED),
            ("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", status::CAPTURE_UNSUPPORTED),
            ("CUDA_ERROR_STREAM_CAPTURE_ISOLATION", status::CAPTURE_ISOLATION),
            ("CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", status::CAPTURE_IMPLICIT),
            ("CU_STREAM_CAPTURE_MODE_RELAXED", RELAXED),
            ("CU_STREAM_CAPTURE_STATUS_NONE", 0),
            ("CU_STREAM_CAPTURE_STATUS_ACTIVE", 1),
            ("CU_STREAM_LEGACY", 1),
            ("CU_STREAM_PER_THREAD", 2),
        ] {
            all.constant(name, value.into());
        }
        let include = format!("-I{}", std::env::var("MOORAGE_CUDA_HEADERS").unwrap());
        // The first flag declares every symbol under its own name, older versions of a call included.
        all.check(&["cuda.h"], &["-D__CUDA_API_VERSION_INTERNAL", &include]);
    }
}
