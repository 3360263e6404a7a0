//! Devices, their sources of memory, and their streams.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::memory::Source;
use moorage::{Device, Error, Kind};

use crate::arguments::{create, give, required, text};
use crate::status::{destroy, guard, invalid, moorage_status};
use crate::stream_handle::{StreamRef, moorage_stream, stream_handle, take_stream};

/// Pageable host memory.
pub const MOORAGE_KIND_HOST: u32 = 0;
/// Host memory that is locked in place.
pub const MOORAGE_KIND_PINNED: u32 = 1;
/// A device's own memory, which the CPU cannot reach.
pub const MOORAGE_KIND_DEVICE: u32 = 2;
/// Memory that moves between the host and a device on demand.
pub const MOORAGE_KIND_MANAGED: u32 = 3;

pub(crate) const KINDS: [Kind; 4] = [Kind::Host, Kind::Pinned, Kind::Device, Kind::Managed];

/// A GPU, the host, or the simulator.
#[derive(Debug)]
pub struct moorage_device(pub(crate) Device, CString);

/// One kind of memory of one device.
#[derive(Debug)]
pub struct moorage_source(pub(crate) Arc<dyn Source>);

/// Opens "host", "sim", "cuda:N", "hip:N" or "opencl:N". Null takes the one that MOORAGE_DEVICE
/// names, or else the best.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_device_open(
    name: *const c_char,
    device: Option<&mut MaybeUninit<*mut moorage_device>>,
) -> moorage_status {
    create(device, || {
        // SAFETY: `name` is null or a C string.
        let device = unsafe { text(name) }?.map_or_else(Device::best, Device::open)?;
        let name = CString::new(device.name()).unwrap_or_default();
        Ok(moorage_device(device, name))
    })
}

/// Ends a device's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_destroy(device: Option<Box<moorage_device>>) {
    destroy(device);
}

/// Its name, which lasts as long as the handle. Null gives "".
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_name(device: Option<&moorage_device>) -> *const c_char {
    device.map_or(c"".as_ptr(), |device| device.1.as_ptr())
}

/// The device's memory of one MOORAGE_KIND.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_source_create(
    device: Option<&moorage_device>,
    kind: u32,
    source: Option<&mut MaybeUninit<*mut moorage_source>>,
) -> moorage_status {
    create(source, || {
        let kind = KINDS
            .get(kind as usize)
            .ok_or_else(|| invalid(format!("{kind} is no MOORAGE_KIND")))?;
        Ok(moorage_source(required(device, "device")?.0.source(*kind)?))
    })
}

/// Ends a source's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_source_destroy(source: Option<Box<moorage_source>>) {
    destroy(source);
}

/// Makes a stream that Moorage owns.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_create(
    device: Option<&moorage_device>,
    stream: Option<&mut MaybeUninit<*mut moorage_stream>>,
) -> moorage_status {
    give(stream, || Ok(stream_handle(required(device, "device")?.0.stream()?)))
}

/// Wraps your cudaStream_t, hipStream_t or cl_command_queue, which must outlive the handle. On a
/// GPU, null is the default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_stream_wrap(
    device: Option<&moorage_device>,
    raw: *mut c_void,
    stream: Option<&mut MaybeUninit<*mut moorage_stream>>,
) -> moorage_status {
    give(stream, || {
        let device = &required(device, "device")?.0;
        // SAFETY: `raw` is a stream of this device that outlives the handle.
        let wrapped = unsafe {
            match (device.as_gpu(), device.as_opencl()) {
                (Some(gpu), _) => gpu.foreign_stream(raw as usize),
                (_, Some(opencl)) => opencl.foreign_stream(raw as usize),
                _ => Err(Error::Unsupported(format!("{} has no streams to wrap", device.name()))),
            }
        };
        Ok(stream_handle(wrapped?))
    })
}

/// Ends a stream's handle. Work that is on it still runs, and its buffers stay fenced.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_stream_destroy(stream: *mut moorage_stream) {
    // SAFETY: a call that takes a handle without const has it to itself.
    destroy(unsafe { take_stream(stream) });
}

/// The driver's handle, to launch kernels on. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_raw(stream: StreamRef) -> *mut c_void {
    stream.required().map_or(0, |stream| stream.raw()) as *mut c_void
}

/// Blocks until the work that the stream has so far is done.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_stream_synchronize(stream: StreamRef) -> moorage_status {
    guard(|| Ok(stream.required()?.synchronize()?))
}
