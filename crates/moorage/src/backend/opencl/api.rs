//! What the backend uses of OpenCL 2.0's C interface.

use std::ffi::{c_char, c_void};
use std::ptr;

use crate::backend::ffi::{self, bindings::bindings};
use crate::error::{Error, Result};

/// The loader, which forwards each call to the driver that made its first argument.
pub(super) const LIBRARY: &str = "libOpenCL.so.1";

/// 0, or a negative error code.
pub(super) type Status = i32;

type Notify = unsafe extern "C" fn(*const c_char, *const c_void, usize, *mut c_void);

type EventCallback = unsafe extern "C" fn(RawEvent, Status, *mut c_void);

/// The shape of the `clGet…Info` functions.
type GetInfo<H> = unsafe extern "C" fn(H, u32, usize, *mut c_void, *mut usize) -> Status;

/// Only the driver follows a handle, so each is kept as a word, which C passes in the same way.
macro_rules! handles {
    ($($name:ident = $c_type:literal;)*) => {$(
        #[doc = concat!("A `", $c_type, "`, by default null. It owns nothing.")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub(crate) struct $name(pub(super) usize);

        #[cfg(test)]
        impl ffi::headers::CType for $name {
            fn spelling() -> String {
                $c_type.to_owned()
            }
        }
    )*};
}

handles! {
    Platform = "cl_platform_id";
    DeviceId = "cl_device_id";
    RawContext = "cl_context";
    RawQueue = "cl_command_queue";
    RawEvent = "cl_event";
}

bindings! {
    /// The loader's functions. Any thread may call them.
    table Api;
    constants {
        const CL_FALSE: u32 = 0;
        const CL_COMPLETE: Status = 0;

        const CL_SUCCESS: Status = 0;
        const CL_DEVICE_NOT_FOUND: Status = -1;
        const CL_DEVICE_NOT_AVAILABLE: Status = -2;
        const CL_MEM_OBJECT_ALLOCATION_FAILURE: Status = -4;
        const CL_OUT_OF_RESOURCES: Status = -5;
        const CL_OUT_OF_HOST_MEMORY: Status = -6;
        const CL_MEM_COPY_OVERLAP: Status = -8;
        const CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST: Status = -14;
        const CL_INVALID_VALUE: Status = -30;
        const CL_INVALID_PLATFORM: Status = -32;
        const CL_INVALID_DEVICE: Status = -33;
        const CL_INVALID_CONTEXT: Status = -34;
        const CL_INVALID_COMMAND_QUEUE: Status = -36;
        const CL_INVALID_EVENT_WAIT_LIST: Status = -57;
        const CL_INVALID_EVENT: Status = -58;
        const CL_INVALID_OPERATION: Status = -59;
        const CL_PLATFORM_NOT_FOUND_KHR: Status = -1001;

        const CL_DEVICE_TYPE: u32 = 0x1000;
        const CL_DEVICE_MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
        const CL_DEVICE_GLOBAL_MEM_SIZE: u32 = 0x101f;
        const CL_DEVICE_NAME: u32 = 0x102b;
        const CL_DEVICE_VERSION: u32 = 0x102f;
        const CL_DEVICE_SVM_CAPABILITIES: u32 = 0x1053;
        const CL_CONTEXT_PLATFORM: isize = 0x1084;
        const CL_QUEUE_CONTEXT: u32 = 0x1090;
        const CL_QUEUE_PROPERTIES: u32 = 0x1093;
        const CL_EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11d3;

        const CL_DEVICE_TYPE_CPU: u64 = 1 << 1;
        const CL_DEVICE_TYPE_GPU: u64 = 1 << 2;
        const CL_DEVICE_TYPE_ALL: u64 = 0xffff_ffff;
        const CL_DEVICE_SVM_COARSE_GRAIN_BUFFER: u64 = 1 << 0;
        const CL_DEVICE_SVM_FINE_GRAIN_BUFFER: u64 = 1 << 1;
        const CL_MEM_READ_WRITE: u64 = 1 << 0;
        const CL_MEM_SVM_FINE_GRAIN_BUFFER: u64 = 1 << 10;
        const CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE: u64 = 1 << 0;
    }
    structs {}
    required {
        fn clGetPlatformIDs(room: u32, list: *mut Platform, count: *mut u32) -> Status;
        fn clGetDeviceIDs(
            platform: Platform, types: u64, room: u32, list: *mut DeviceId, count: *mut u32,
        ) -> Status;
        fn clGetDeviceInfo(
            device: DeviceId, name: u32, room: usize, value: *mut c_void, len: *mut usize,
        ) -> Status;
        fn clCreateContext(
            properties: *const isize, count: u32, devices: *const DeviceId,
            notify: Option<Notify>, user_data: *mut c_void, status: *mut Status,
        ) -> RawContext;

        fn clSVMAlloc(context: RawContext, flags: u64, size: usize, alignment: u32) -> *mut c_void;
        fn clSVMFree(context: RawContext, base: *mut c_void);

        fn clCreateCommandQueueWithProperties(
            context: RawContext, device: DeviceId, properties: *const u64, status: *mut Status,
        ) -> RawQueue;
        fn clGetCommandQueueInfo(
            queue: RawQueue, name: u32, room: usize, value: *mut c_void, len: *mut usize,
        ) -> Status;
        fn clRetainCommandQueue(queue: RawQueue) -> Status;
        fn clReleaseCommandQueue(queue: RawQueue) -> Status;
        fn clFlush(queue: RawQueue) -> Status;

        fn clEnqueueSVMMemFill(
            queue: RawQueue, target: *mut c_void, pattern: *const c_void, width: usize, len: usize,
            wait_count: u32, waits: *const RawEvent, event: *mut RawEvent,
        ) -> Status;
        fn clEnqueueSVMMemcpy(
            queue: RawQueue, blocking: u32, target: *mut c_void, source: *const c_void, len: usize,
            wait_count: u32, waits: *const RawEvent, event: *mut RawEvent,
        ) -> Status;
        fn clEnqueueMarkerWithWaitList(
            queue: RawQueue, wait_count: u32, waits: *const RawEvent, event: *mut RawEvent,
        ) -> Status;
        fn clEnqueueBarrierWithWaitList(
            queue: RawQueue, wait_count: u32, waits: *const RawEvent, event: *mut RawEvent,
        ) -> Status;

        fn clGetEventInfo(
            event: RawEvent, name: u32, room: usize, value: *mut c_void, len: *mut usize,
        ) -> Status;
        fn clWaitForEvents(count: u32, events: *const RawEvent) -> Status;
        fn clSetEventCallback(
            event: RawEvent, state: Status, callback: Option<EventCallback>, data: *mut c_void,
        ) -> Status;
        fn clReleaseEvent(event: RawEvent) -> Status;
    }
    optional {}
}

impl Api {
    pub(super) fn open() -> Result<Self> {
        // SAFETY: the name means the OpenCL loader, and a test checks the declarations against
        // its headers.
        unsafe { Self::load("opencl", ffi::open("opencl", &[LIBRARY])?) }
    }
}

pub(super) fn check(call: &'static str, status: Status) -> Result<()> {
    let detail = match status {
        CL_SUCCESS => return Ok(()),
        CL_DEVICE_NOT_AVAILABLE => "the device is not available",
        CL_MEM_OBJECT_ALLOCATION_FAILURE => "the device could not back some memory",
        CL_OUT_OF_RESOURCES => "the device is out of resources, or a kernel faulted",
        CL_OUT_OF_HOST_MEMORY => "the driver is out of host memory",
        CL_MEM_COPY_OVERLAP => "the ranges overlap",
        CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST => "a command that it waited for failed",
        CL_INVALID_VALUE => "invalid value",
        CL_INVALID_PLATFORM => "invalid platform",
        CL_INVALID_DEVICE => "invalid device",
        CL_INVALID_CONTEXT => "invalid context",
        CL_INVALID_COMMAND_QUEUE => "invalid command queue",
        CL_INVALID_EVENT | CL_INVALID_EVENT_WAIT_LIST => "invalid event",
        CL_INVALID_OPERATION => "the device does not support this",
        _ => "see CL/cl.h for the code",
    };
    Err(Error::Driver { call, code: status.into(), detail: detail.to_owned() })
}

/// Reads a property of fixed size.
///
/// # Safety
///
/// `object` is live, and `T` is the type of its property `name`.
pub(super) unsafe fn info<H, T: Default>(
    call: &'static str,
    get: GetInfo<H>,
    object: H,
    name: u32,
) -> Result<T> {
    let mut value = T::default();
    // SAFETY: the caller's promise, and `value` has the room that the call is told of.
    let status =
        unsafe { get(object, name, size_of::<T>(), (&raw mut value).cast(), ptr::null_mut()) };
    check(call, status).map(|()| value)
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs the OpenCL headers"]
    fn declarations_match_the_headers() {
        let flags = ["-DCL_TARGET_OPENCL_VERSION=200"];
        super::Api::declarations().check(&["CL/cl.h", "CL/cl_ext.h"], &flags);
    }
}
