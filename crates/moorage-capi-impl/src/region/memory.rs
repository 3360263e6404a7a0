//! Memory types and spans, and asking a driver about a pointer.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::memory::{Inspector, Span, Vendor};
use moorage::{Address, Error, Kind, MemoryType};

use crate::arguments::{give, offer, required};
use crate::buffer_handle::BufferRef;
use crate::device::{KINDS, moorage_device, moorage_source};
use crate::status::{Outcome, invalid, moorage_status};

/// The operating system's memory.
pub const MOORAGE_VENDOR_SYSTEM: u32 = 0;
/// The simulated device's.
pub const MOORAGE_VENDOR_SIM: u32 = 1;
/// CUDA's.
pub const MOORAGE_VENDOR_CUDA: u32 = 2;
/// HIP's, which is ROCm's.
pub const MOORAGE_VENDOR_HIP: u32 = 3;
/// An OpenCL driver's.
pub const MOORAGE_VENDOR_OPENCL: u32 = 4;
/// Another backend's.
pub const MOORAGE_VENDOR_OTHER: u32 = 5;

/// Each is coded by its place.
const VENDORS: [Vendor; 6] =
    [Vendor::System, Vendor::Sim, Vendor::Cuda, Vendor::Hip, Vendor::OpenCl, Vendor::Other];

/// A kind of memory on one device. Zeros are ordinary host memory.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct moorage_memory_type {
    /// A MOORAGE_KIND.
    pub kind: u32,
    /// A MOORAGE_VENDOR: the driver that owns it.
    pub vendor: u32,
    /// The device's number within that driver.
    pub device: u32,
}

/// A run of bytes of one memory type. It owns nothing.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct moorage_span {
    /// The first byte. It may be null if there is none.
    pub address: *mut c_void,
    /// In bytes.
    pub size: usize,
    /// What the bytes are. It must be true: the CPU copies what is said to be the host's.
    pub memory: moorage_memory_type,
}

fn code_of<T: PartialEq>(table: &[T], value: T) -> u32 {
    table.iter().take_while(|known| **known != value).count() as u32
}

impl From<MemoryType> for moorage_memory_type {
    fn from(memory: MemoryType) -> Self {
        let (kind, vendor) = (code_of(&KINDS, memory.kind), code_of(&VENDORS, memory.vendor));
        Self { kind, vendor, device: memory.device }
    }
}

impl moorage_memory_type {
    pub(crate) fn checked(self) -> Outcome<MemoryType> {
        let Self { kind, vendor, device } = self;
        match (KINDS.get(kind as usize), VENDORS.get(vendor as usize)) {
            (Some(&kind), Some(&vendor)) => Ok(MemoryType::new(kind, vendor, device)),
            (None, _) => Err(invalid(format!("{kind} is no MOORAGE_KIND"))),
            (_, None) => Err(invalid(format!("{vendor} is no MOORAGE_VENDOR"))),
        }
    }
}

impl From<Span> for moorage_span {
    fn from(span: Span) -> Self {
        Self { address: span.address.as_ptr(), size: span.len, memory: span.memory.into() }
    }
}

impl moorage_span {
    pub(crate) fn checked(&self) -> Outcome<Span> {
        span_at(self.address, self.size, self.memory.checked()?)
    }
}

/// Refuses bytes at null, and bytes beyond the last address.
pub(crate) fn span_at(address: *const c_void, size: usize, memory: MemoryType) -> Outcome<Span> {
    if address.is_null() && size > 0 {
        return Err(invalid("address is null"));
    }
    if address.addr().checked_add(size).is_none() {
        return Err(invalid(format!("{size} bytes at {address:p} are no range of memory")));
    }
    Ok(Span { address: Address::of(address), len: size, memory })
}

/// Whether it lives in host memory, pageable or pinned. Like the next six, it is false for a type
/// that is not valid.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_host(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_host)
}

/// Whether the CPU may load from it and store to it. Unlike UCX, it counts CUDA's managed memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_cpu_accessible(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_cpu_accessible)
}

/// Whether it is a device's own memory. Managed memory is not.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_gpu(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_gpu)
}

/// Whether it is CUDA device memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_cuda(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_cuda)
}

/// Whether it is CUDA managed memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_cuda_managed(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_cuda_managed)
}

/// Whether it is ROCm device memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_rocm(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_rocm)
}

/// Whether it is ROCm managed memory.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_is_rocm_managed(memory: moorage_memory_type) -> bool {
    memory.checked().is_ok_and(MemoryType::is_rocm_managed)
}

/// Its ucs_memory_type_t, or -1 if UCX has none for it. Pinned memory is UCS_MEMORY_TYPE_HOST.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_memory_to_ucx(memory: moorage_memory_type) -> i32 {
    const IN_UCX_ORDER: [fn(MemoryType) -> bool; 5] = [
        MemoryType::is_host,
        MemoryType::is_cuda,
        MemoryType::is_cuda_managed,
        MemoryType::is_rocm,
        MemoryType::is_rocm_managed,
    ];
    let place = memory.checked().ok().and_then(|it| IN_UCX_ORDER.iter().position(|is| is(it)));
    place.map_or(-1, |place| place as i32)
}

/// The type of the memory that it supplies.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_source_memory_type(
    source: Option<&moorage_source>,
    memory: Option<&mut MaybeUninit<moorage_memory_type>>,
) -> moorage_status {
    give(memory, || Ok(required(source, "source")?.0.memory_type().into()))
}

/// Where it lives.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_memory_type(
    buffer: BufferRef,
    memory: Option<&mut MaybeUninit<moorage_memory_type>>,
) -> moorage_status {
    give(memory, || Ok(buffer.required("buffer")?.memory_type().into()))
}

/// Its address, size and memory type.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_buffer_span(
    buffer: BufferRef,
    span: Option<&mut MaybeUninit<moorage_span>>,
) -> moorage_status {
    give(span, || Ok(buffer.required("buffer")?.span().into()))
}

/// Asks the device's driver for the whole allocation that holds `address`. If the driver does not
/// know the address, `allocation` gets zeros: it is the host's, or another driver's. `id` may be null,
/// and gets a number that differs when the address is handed out again.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_device_inspect(
    device: Option<&moorage_device>,
    address: *const c_void,
    allocation: Option<&mut MaybeUninit<moorage_span>>,
    id: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(allocation, || {
        let inspector = required(device, "device")?.inspector()?;
        let found = inspector.map(|it| it.inspect(Address::of(address))).transpose()?.flatten();
        offer(id, found.map_or(0, |found| found.id));
        let unknown = Span { address: Address(0), len: 0, memory: MemoryType::HOST };
        Ok(found.map_or(unknown, |found| found.span).into())
    })
}

impl moorage_device {
    /// `None` for the host, which has no driver to ask.
    pub(super) fn inspector(&self) -> Outcome<Option<Arc<dyn Inspector>>> {
        match self.0.inspector() {
            None if self.0.native_kind() != Kind::Host => {
                let reason = format!("{} cannot tell its memory by address", self.0.name());
                Err(Error::Unsupported(reason).into())
            }
            inspector => Ok(inspector),
        }
    }
}
