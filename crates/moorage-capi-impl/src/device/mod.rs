//! Devices, and their sources of memory.

pub mod callbacks;
pub mod gpu;
pub mod host;
pub mod source;
pub mod survey;

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use moorage::{Device, Error, Kind, MemoryType};

pub use self::source::moorage_source;
use crate::arguments::{create, give, required, text, write_versioned};
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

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
pub struct moorage_device(pub(crate) Device, Names);

#[derive(Debug)]
struct Names {
    name: CString,
    model: CString,
}

/// What does not change about a device.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_device_info {
    /// sizeof(moorage_device_info).
    pub struct_size: usize,
    /// What its driver calls it. It lasts as long as the handle.
    pub model: *const c_char,
    /// The bytes of its own memory, or 0 if it has no fixed amount.
    pub total_memory: usize,
    /// The MOORAGE_KIND of its own memory.
    pub native_kind: u64,
    /// The CUdevice, hipDevice_t or cl_device_id, or 0 if it has none.
    pub raw_device: usize,
    /// The primary CUcontext or the cl_context, or null if it has none.
    pub raw_context: *mut c_void,
    /// The most bytes in one of the driver's allocations, or 0 if it sets no such limit.
    pub largest_allocation: usize,
}

pub(crate) fn kind_of(kind: u64) -> Outcome<Kind> {
    KINDS.get(kind as usize).copied().ok_or_else(|| invalid(format!("{kind} is no MOORAGE_KIND")))
}

impl moorage_device {
    pub(crate) fn new(device: Device) -> Self {
        let [name, model] =
            [device.name(), device.model()].map(|text| CString::new(text).unwrap_or_default());
        Self(device, Names { name, model })
    }

    /// The type of its memory of one kind. A kind that it lacks is an error.
    pub(crate) fn memory_type(&self, kind: Kind) -> Outcome<MemoryType> {
        // A source of host memory reads the system's limits, which takes long.
        Ok(if kind == Kind::Host { MemoryType::HOST } else { self.0.source(kind)?.memory_type() })
    }

    /// The type by which a pool knows it as a peer.
    pub(crate) fn own_memory(&self) -> Outcome<MemoryType> {
        self.memory_type(self.0.native_kind())
    }
}

/// Opens "host", "sim", "cuda:N", "hip:N" or "opencl:N". Null takes the one that MOORAGE_DEVICE
/// names, or else the best.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_device_open(
    name: *const c_char,
    device: Option<&mut MaybeUninit<*mut moorage_device>>,
) -> moorage_status {
    create(device, || {
        // SAFETY: `name` is null or a C string.
        Ok(moorage_device::new(unsafe { text(name) }?.map_or_else(Device::best, Device::open)?))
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
    device.map_or(c"".as_ptr(), |device| device.1.name.as_ptr())
}

/// Fills `info`, whose struct_size you set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_device_describe(
    device: Option<&moorage_device>,
    info: *mut moorage_device_info,
) -> moorage_status {
    guard(|| {
        let moorage_device(device, names) = required(device, "device")?;
        let (raw_device, raw_context) = match (device.as_gpu(), device.as_opencl()) {
            (Some(gpu), _) => (gpu.raw_device() as usize, gpu.raw_context().unwrap_or(0)),
            (_, Some(opencl)) => (opencl.raw_device(), opencl.raw_context()),
            _ => (0, 0),
        };
        let is_host = device.native_kind() == Kind::Host;
        let described = moorage_device_info {
            struct_size: 0,
            model: names.model.as_ptr(),
            total_memory: device.total_memory().unwrap_or(0),
            native_kind: if is_host { MOORAGE_KIND_HOST } else { MOORAGE_KIND_DEVICE }.into(),
            raw_device,
            raw_context: raw_context as *mut c_void,
            largest_allocation: device.as_opencl().map_or(0, |it| it.largest_allocation()),
        };
        // SAFETY: `info` is null or has the size that it states.
        unsafe { write_versioned(info, &described) }
    })
}

/// Asks the driver how many bytes of the device's own memory are free. What pools hold idle is not.
/// It returns MOORAGE_UNSUPPORTED where the driver cannot tell, as for the host or an integrated GPU.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_free_memory(
    device: Option<&moorage_device>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(size, || {
        let device = &required(device, "device")?.0;
        let unknown = || Error::Unsupported(format!("{} does not say what is free", device.name()));
        Ok(device.source(device.native_kind())?.free_memory().ok_or_else(unknown)?)
    })
}
