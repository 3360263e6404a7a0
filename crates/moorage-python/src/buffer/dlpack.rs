//! DLPack, in its versioned form and the earlier one.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;

use moorage::memory::Vendor;
use moorage::{Kind, MemoryType};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::views::{View, Viewer};
use super::{Buffer, Layout};
use crate::arguments::converted;
use crate::error::{OrRaise, exception_of_class, invalid};
use crate::interpreter::{DropsDetached, blocking, with_interpreter};
use crate::stream::foreign_stream;

/// A `DLDevice`: its type and its number.
type DeviceId = (i32, i32);

const CPU: DeviceId = (1, 0);
const CUDA: i32 = 2;
const ROCM: i32 = 10;
/// The first that has the float8 types.
const VERSION: [u32; 2] = [1, 1];
const READ_ONLY: u64 = 1;
/// In place of a stream: the consumer orders its work by itself.
const NO_STREAM: isize = -1;
/// Up to here a handle is a default stream. No address lies in the first page.
const LAST_DEFAULT_STREAM: isize = 2;
const FIRST_ADDRESS: isize = 4096;

/// A `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    type_code: u8,
    type_bits: u8,
    type_lanes: u16,
    shape: *const isize,
    strides: *const isize,
    byte_offset: u64,
}

/// A `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// A `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Managed: Sized {
    /// That of its capsule, until a consumer takes it over.
    const NAME: &CStr;

    fn new(tensor: Tensor, is_read_only: bool) -> Self;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";

    fn new(tensor: Tensor, _: bool) -> Self {
        Self { tensor, context: std::ptr::null_mut(), deleter: delete }
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn new(tensor: Tensor, is_read_only: bool) -> Self {
        let flags = if is_read_only { READ_ONLY } else { 0 };
        Self { version: VERSION, context: std::ptr::null_mut(), deleter: delete, flags, tensor }
    }
}

/// It starts with what the consumer gets, so one pointer is both.
#[repr(C)]
struct Exported<M> {
    managed: M,
    /// What the tensor's shape and strides point into.
    layout: Layout,
    view: View,
}

/// Any thread may call it, with the interpreter or without.
unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the start of a box that `export` made, and its owner deletes it once.
    with_interpreter(|_| drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) }));
}

unsafe extern "C" fn delete_unless_taken<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a capsule that `export` made. With that name, it still owns its pointer.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) == 1 {
            delete::<M>(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast());
        }
    }
}

fn export<'py, M: Managed>(
    py: Python<'py>,
    buffer: &Buffer,
    device: DeviceId,
    view: View,
) -> PyResult<Bound<'py, PyCapsule>> {
    let layout = buffer.layout().into_owned();
    let tensor = Tensor {
        data: if buffer.span.len == 0 {
            std::ptr::null_mut()
        } else {
            buffer.span.address.as_ptr()
        },
        device: device.into(),
        dimensions: layout.shape.len() as i32,
        type_code: layout.element.dlpack_code,
        type_bits: 8 * layout.element.size,
        type_lanes: 1,
        shape: layout.shape.as_ptr(),
        strides: layout.strides.as_ptr(),
        byte_offset: 0,
    };
    let exported = Exported { managed: M::new(tensor, view.is_read_only), layout, view };
    let pointer = NonNull::from(Box::leak(Box::new(exported))).cast();
    // SAFETY: the pointer is valid until it is deleted, which the destructor does on any thread.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(
            py,
            pointer,
            M::NAME,
            Some(delete_unless_taken::<M>),
        )
    }
}

/// Pinned memory is the CPU's, and managed memory the GPU's, since not all consumers know their own types.
fn device_of(memory: MemoryType) -> Option<DeviceId> {
    match (memory.vendor, memory.kind) {
        (Vendor::Cuda, Kind::Device | Kind::Managed) => Some((CUDA, memory.device as i32)),
        (Vendor::Hip, Kind::Device | Kind::Managed) => Some((ROCM, memory.device as i32)),
        _ => memory.is_cpu_accessible().then_some(CPU),
    }
}

fn view_for_gpu(buffer: &Bound<'_, Buffer>, stream: Option<isize>) -> PyResult<View> {
    let (py, memory) = (buffer.py(), buffer.get().span.memory);
    match stream.unwrap_or(0) {
        NO_STREAM => View::of(buffer, Viewer::UnorderedGpu, false),
        handle @ (0..=LAST_DEFAULT_STREAM | FIRST_ADDRESS..) => {
            // SAFETY: by the protocol it is the consumer's live stream, and it is dropped before this returns.
            let stream = DropsDetached::from(blocking(py, || unsafe {
                foreign_stream(memory, handle as usize)
            })?);
            View::of(buffer, Viewer::GpuStream(&stream), false)
        }
        other => Err(invalid("stream", format!("{other} is no stream's handle"))).or_raise(py),
    }
}

#[pymethods]
impl Buffer {
    fn __dlpack_device__(&self, py: Python<'_>) -> PyResult<DeviceId> {
        let memory = self.span.memory;
        let refusal =
            || exception_of_class(py, "NotViewable", format!("DLPack has no {memory} memory"));
        device_of(memory).ok_or_else(refusal)
    }

    /// A view for `from_dlpack`. A GPU's `stream` is ordered after the earlier work, without blocking.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        slf: &Bound<'py, Self>,
        #[pyo3(from_py_with = converted)] stream: Option<isize>,
        #[pyo3(from_py_with = converted)] max_version: Option<(u32, u32)>,
        #[pyo3(from_py_with = converted)] dl_device: Option<DeviceId>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let (py, this) = (slf.py(), slf.get());
        let refuse = |reason: &str| Err(exception_of_class(py, "NotViewable", reason));
        let own_device = this.__dlpack_device__(py)?;
        let device = dl_device.unwrap_or(own_device);
        if copy == Some(true) || (device != own_device && device != CPU) {
            return refuse("a buffer gives only views of its own memory; copy or move the view");
        }
        let view = if device == CPU {
            View::of(slf, Viewer::Cpu, false)
        } else {
            view_for_gpu(slf, stream)
        }?;
        match max_version {
            Some((1.., _)) => export::<Versioned>(py, this, device, view),
            _ if view.is_read_only => {
                refuse("the view is read-only, which needs DLPack 1.0 or later")
            }
            _ => export::<Unversioned>(py, this, device, view),
        }
    }
}
