//! What we use of `hip_runtime_api.h`, as ROCm 6 and 7 have it. Names in `_5` are ROCm 5's.

use std::ffi::{c_char, c_int, c_uint, c_void};

use crate::backend::ffi::bindings::bindings;
use crate::backend::gpu::driver::{Callback, StatusCallback};

/// An address, or a handle of any sort.
type Pointer = *mut c_void;
type Status = c_uint;

bindings! {
    /// The runtime's functions.
    table Functions;
    constants {
        const INVALID_VALUE: Status = 1 => "hipErrorInvalidValue";
        const PEER_ALREADY_ENABLED: Status = 704 => "hipErrorPeerAccessAlreadyEnabled";
        const ALREADY_REGISTERED: Status = 712 => "hipErrorHostMemoryAlreadyRegistered";

        const CONCURRENT_MANAGED: c_uint = 9 => "hipDeviceAttributeConcurrentManagedAccess";
        const INTEGRATED: c_uint = 16 => "hipDeviceAttributeIntegrated";
        const POOLS: c_uint = 88 => "hipDeviceAttributeMemoryPoolsSupported";
        const VIRTUAL_MEMORY: c_uint = 89 => "hipDeviceAttributeVirtualMemoryManagementSupported";

        const FINE_GRAINED: c_uint = 1 => "hipDeviceMallocFinegrained";
        const UNCACHED: c_uint = 3 => "hipDeviceMallocUncached";
        const PORTABLE: c_uint = 1 => "hipHostMallocPortable";
        const MAPPED: c_uint = 2 => "hipHostMallocMapped";
        const WRITE_COMBINED: c_uint = 4 => "hipHostMallocWriteCombined";
        const REGISTER_PORTABLE: c_uint = 1 => "hipHostRegisterPortable";
        const REGISTER_MAPPED: c_uint = 2 => "hipHostRegisterMapped";
        const ATTACH_GLOBAL: c_uint = 1 => "hipMemAttachGlobal";

        const TYPE_UNREGISTERED: c_uint = 0 => "hipMemoryTypeUnregistered";
        const TYPE_HOST: c_uint = 1 => "hipMemoryTypeHost";
        const TYPE_HOST_5: c_uint = 0 => "(hipMemoryTypeHost)";
        const SYNC_MEMOPS: c_uint = 6 => "HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS";
        const BUFFER_ID: c_uint = 7 => "HIP_POINTER_ATTRIBUTE_BUFFER_ID";
        const RANGE_START: c_uint = 11 => "HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR";

        const NON_BLOCKING: c_uint = 1 => "hipStreamNonBlocking";
        const COPY_DEFAULT: c_uint = 4 => "hipMemcpyDefault";
        const NO_TIMING: c_uint = 2 => "hipEventDisableTiming";
        const RELEASE_TO_SYSTEM: c_uint = 0x8000_0000 => "hipEventReleaseToSystem";
        const NO_DESTRUCTOR_SYNC: c_uint = 1 => "hipUserObjectNoDestructorSync";
        const MOVE_TO_GRAPH: c_uint = 1 => "hipGraphUserObjectMove";

        const ALLOCATION_PINNED: c_uint = 1 => "hipMemAllocationTypePinned";
        const LOCATION_DEVICE: c_uint = 1 => "hipMemLocationTypeDevice";
        const NO_ACCESS: c_uint = 0 => "hipMemAccessFlagsProtNone";
        const READ: c_uint = 1 => "hipMemAccessFlagsProtRead";
        const READ_WRITE: c_uint = 3 => "hipMemAccessFlagsProtReadWrite";
        const LEAST_GRANULARITY: c_uint = 0 => "hipMemAllocationGranularityMinimum";
        const NO_HANDLE: c_uint = 0 => "hipMemHandleTypeNone";
        const FILE: c_uint = 1 => "hipMemHandleTypePosixFileDescriptor";
        const LAZY_PEER_ACCESS: c_uint = 1 => "hipIpcMemLazyEnablePeerAccess";
        const LAZY_PEER_ACCESS_5: c_uint = 0 => "(hipIpcMemLazyEnablePeerAccess)";
    }
    structs {
        struct PointerAttributes == "hipPointerAttribute_t" {
            place: c_uint => "type",
            device: c_int,
            device_pointer: Pointer => "devicePointer",
            _host_pointer: Pointer,
            is_managed: c_int => "isManaged",
            _flags: c_uint,
        }
        struct Location == "hipMemLocation" { sort: c_uint => "type", id: c_int }
        struct AccessDescription == "hipMemAccessDesc" { location: Location, flags: c_uint }
        /// ROCm 5.2 orders these fields differently, so it is never given one.
        struct Properties == "hipMemAllocationProp" {
            sort: c_uint => "type",
            handle: c_uint => "requestedHandleType",
            location: Location,
            _windows: Pointer,
            _flags: [u8; 4],
        }
        struct IpcMemory == "hipIpcMemHandle_t" { reserved: [u8; 64] }
    }
    required {
        fn hipRuntimeGetVersion(version: *mut c_int) -> Status;
        fn hipGetErrorString(status: Status) -> *const c_char;
        fn hipPeekAtLastError() -> Status;
        fn hipGetLastError() -> Status;
        fn hipGetDeviceCount(count: *mut c_int) -> Status;
        fn hipDeviceSynchronize() -> Status;
        fn hipGetDevice(device: *mut c_int) -> Status;
        fn hipSetDevice(device: c_int) -> Status;
        fn hipDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> Status;
        fn hipDeviceTotalMem(bytes: *mut usize, device: c_int) -> Status;
        fn hipDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int) -> Status;
        fn hipThreadExchangeStreamCaptureMode(mode: *mut c_uint) -> Status;

        fn hipDeviceCanAccessPeer(can: *mut c_int, device: c_int, owner: c_int) -> Status;
        fn hipDeviceEnablePeerAccess(owner: c_int, flags: c_uint) -> Status;
        fn hipMemGetInfo(free: *mut usize, total: *mut usize) -> Status;
        fn hipMalloc(out: *mut Pointer, size: usize) -> Status;
        fn hipExtMallocWithFlags(out: *mut Pointer, size: usize, flags: c_uint) -> Status;
        fn hipMallocManaged(out: *mut Pointer, size: usize, flags: c_uint) -> Status;
        fn hipFree(base: Pointer) -> Status;
        fn hipHostMalloc(out: *mut Pointer, size: usize, flags: c_uint) -> Status;
        fn hipHostFree(base: Pointer) -> Status;
        fn hipHostRegister(start: Pointer, len: usize, flags: c_uint) -> Status;
        fn hipHostUnregister(start: Pointer) -> Status;
        fn hipHostGetDevicePointer(out: *mut Pointer, host: Pointer, flags: c_uint) -> Status;
        fn hipPointerGetAttributes(out: *mut PointerAttributes, at: *const c_void) -> Status;
        fn hipPointerGetAttribute(out: Pointer, attribute: c_uint, at: Pointer) -> Status;
        fn hipMemGetAddressRange(base: *mut Pointer, size: *mut usize, at: Pointer) -> Status;

        fn hipStreamCreateWithFlags(out: *mut Pointer, flags: c_uint) -> Status;
        fn hipStreamCreateWithPriority(out: *mut Pointer, flags: c_uint, priority: c_int) -> Status;
        fn hipStreamQuery(stream: Pointer) -> Status;
        fn hipStreamDestroy(stream: Pointer) -> Status;
        fn hipStreamSynchronize(stream: Pointer) -> Status;
        fn hipStreamWaitEvent(stream: Pointer, event: Pointer, flags: c_uint) -> Status;
        fn hipStreamIsCapturing(stream: Pointer, state: *mut c_uint) -> Status;
        fn hipStreamGetCaptureInfo_v2(
            stream: Pointer,
            state: *mut c_uint,
            id: *mut u64,
            graph: *mut Pointer,
            dependencies: *mut Pointer,
            count: *mut usize,
        ) -> Status;
        fn hipMemsetAsync(target: Pointer, value: c_int, len: usize, stream: Pointer) -> Status;
        fn hipMemcpyAsync(
            target: Pointer,
            source: *const c_void,
            len: usize,
            direction: c_uint,
            stream: Pointer,
        ) -> Status;
        fn hipMemcpyPeerAsync(
            target: Pointer,
            target_device: c_int,
            source: *const c_void,
            source_device: c_int,
            len: usize,
            stream: Pointer,
        ) -> Status;
        fn hipEventCreateWithFlags(out: *mut Pointer, flags: c_uint) -> Status;
        fn hipEventDestroy(event: Pointer) -> Status;
        fn hipEventRecord(event: Pointer, stream: Pointer) -> Status;
        fn hipEventQuery(event: Pointer) -> Status;
        fn hipEventSynchronize(event: Pointer) -> Status;

        fn hipIpcGetMemHandle(out: *mut IpcMemory, base: Pointer) -> Status;
        fn hipIpcOpenMemHandle(out: *mut Pointer, handle: IpcMemory, flags: c_uint) -> Status;
        fn hipIpcCloseMemHandle(base: Pointer) -> Status;
    }
    optional {
        fn hipDevicePrimaryCtxGetState(device: c_int, flags: *mut c_uint, active: *mut c_int) -> Status;
        fn hipGetStreamDeviceId(stream: Pointer) -> c_int;
        fn hipMallocAsync(out: *mut Pointer, size: usize, stream: Pointer) -> Status;
        fn hipFreeAsync(base: Pointer, stream: Pointer) -> Status;
        fn hipPointerSetAttribute(value: *const c_void, attribute: c_uint, at: Pointer) -> Status;
        fn hipDeviceGetMemPool(pool: *mut Pointer, device: c_int) -> Status;
        fn hipMemPoolSetAccess(pool: Pointer, list: *const AccessDescription, count: usize) -> Status;

        fn hipLaunchHostFunc(stream: Pointer, function: Option<Callback>, data: Pointer) -> Status;
        fn hipStreamAddCallback(
            stream: Pointer,
            function: Option<StatusCallback>,
            data: Pointer,
            flags: c_uint,
        ) -> Status;
        fn hipUserObjectCreate(
            out: *mut Pointer,
            data: Pointer,
            destroy: Option<Callback>,
            references: c_uint,
            flags: c_uint,
        ) -> Status;
        fn hipUserObjectRelease(object: Pointer, references: c_uint) -> Status;
        fn hipGraphRetainUserObject(
            graph: Pointer,
            object: Pointer,
            references: c_uint,
            flags: c_uint,
        ) -> Status;

        fn hipMemGetAllocationGranularity(
            out: *mut usize,
            properties: *const Properties,
            which: c_uint,
        ) -> Status;
        fn hipMemAddressReserve(
            out: *mut Pointer,
            size: usize,
            alignment: usize,
            hint: Pointer,
            flags: u64,
        ) -> Status;
        fn hipMemAddressFree(start: Pointer, size: usize) -> Status;
        fn hipMemCreate(
            out: *mut Pointer,
            size: usize,
            properties: *const Properties,
            flags: u64,
        ) -> Status;
        fn hipMemRelease(physical: Pointer) -> Status;
        fn hipMemMap(
            start: Pointer,
            size: usize,
            offset: usize,
            physical: Pointer,
            flags: u64,
        ) -> Status;
        fn hipMemUnmap(start: Pointer, size: usize) -> Status;
        fn hipMemSetAccess(
            start: Pointer,
            size: usize,
            list: *const AccessDescription,
            count: usize,
        ) -> Status;
        fn hipMemExportToShareableHandle(
            out: Pointer,
            physical: Pointer,
            sort: c_uint,
            flags: u64,
        ) -> Status;
        fn hipMemImportFromShareableHandle(
            out: *mut Pointer,
            file: Pointer,
            sort: c_uint,
        ) -> Status;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::ffi::headers::Declarations;
    use crate::backend::gpu::driver::{RELAXED, status};

    /// Brackets give ROCm 5's values names of their own.
    const ONLY_5: &[&str] = &["(hipMemoryTypeHost)", "(hipIpcMemLazyEnablePeerAccess)"];
    const AFTER_5_2: &[&str] = &[
        "hipDeviceAttributeVirtualMemoryManagementSupported",
        "hipDeviceMallocUncached",
        "hipGraphRetainUserObject",
        "hipGraphUserObjectMove",
        "hipIpcMemLazyEnablePeerAccess",
        "hipMemAllocationProp",
        "hipMemoryTypeHost",
        "hipMemoryTypeUnregistered",
        "hipPointerSetAttribute",
        "hipUserObjectCreate",
        "hipUserObjectNoDestructorSync",
        "hipUserObjectRelease",
    ];
    const HEADERS: &[&str] = &["hip/hip_runtime_api.h"];

    /// With the numbers that the code shared with CUDA relies on.
    fn declarations() -> Declarations {
        let mut all = Functions::declarations();
        for (name, value) in [
            ("hipErrorOutOfMemory", status::OUT_OF_MEMORY),
            ("hipErrorDeinitialized", status::DEINITIALIZED),
            ("hipErrorNoDevice", status::NO_DEVICE),
            ("hipErrorInvalidValue", status::INVALID_VALUE),
            ("hipErrorInvalidContext", status::INVALID_CONTEXT),
            ("hipErrorStreamCaptureUnsupported", status::CAPTURE_UNSUPPORTED),
            ("hipErrorStreamCaptureIsolation", status::CAPTURE_ISOLATION),
            ("hipErrorNotReady", status::NOT_READY),
            ("hipErrorNotSupported", status::NOT_SUPPORTED),
            ("hipErrorStreamCaptureImplicit", status::CAPTURE_IMPLICIT),
            ("hipStreamCaptureModeRelaxed", RELAXED),
            ("hipStreamCaptureStatusNone", 0),
            ("hipStreamCaptureStatusActive", 1),
            ("hipStreamPerThread", 2),
        ] {
            all.constant(name, value.into());
        }
        all
    }

    #[test]
    #[ignore = "needs the headers of ROCm 5.2"]
    fn declarations_match_rocm_5() {
        // The first field of a pointer's attributes was renamed, so the two names are made one.
        let flags = ["-D__HIP_PLATFORM_AMD__", "-DmemoryType=type"];
        declarations().without(AFTER_5_2).check(HEADERS, &flags);
    }

    #[test]
    #[ignore = "needs the headers of ROCm 7 in $ROCM_PATH/include"]
    fn declarations_match_rocm_7() {
        let include = format!("-I{}/include", crate::backend::hip::api::rocm_path().display());
        declarations().without(ONLY_5).check(HEADERS, &["-D__HIP_PLATFORM_AMD__", &include]);
    }

    #[test]
    #[ignore = "needs the headers of ROCm 7 in $ROCM_PATH/include"]
    fn declarations_of_rocr_match_rocm_7() {
        let include = format!("-I{}/include", crate::backend::hip::api::rocm_path().display());
        crate::backend::hip::rocr::Rocr::declarations().check(&["hsa/hsa_ext_amd.h"], &[&include]);
    }
}
