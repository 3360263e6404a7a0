//! Views, and two of the protocols that give them: Python's buffers, and CUDA's array interface.

use std::ffi::c_int;
use std::sync::atomic::Ordering;

use moorage::memory::Vendor;
use moorage::{Error, Kind, Stream};
use pyo3::exceptions::PyAttributeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyTuple};

use super::state::{Exposure, Locked, Memory, Touch, lock_when_ready};
use super::{Buffer, Layout};
use crate::error::exception_of_class;
use crate::interpreter::blocking;
use crate::pool::Awake;

/// Who gets a view, and so how that is ordered after the earlier work.
#[derive(Clone, Copy)]
pub(super) enum Viewer<'a> {
    Cpu,
    /// A GPU, through the array interface. Its streams are not known, so the CPU waits.
    ArrayInterface,
    GpuStream(&'a Stream),
    /// A GPU whose program orders its work by itself.
    UnorderedGpu,
}

/// Keeps a buffer for whoever has its address. Drop it with the interpreter.
pub(super) struct View {
    buffer: Py<Buffer>,
    pub(super) is_read_only: bool,
    _awake: Option<Awake>,
}

impl View {
    /// It is read-only if the buffer is frozen, or if it is on loan for reading and need not be written.
    pub(super) fn of(
        buffer: &Bound<'_, Buffer>,
        viewer: Viewer,
        must_write: bool,
    ) -> PyResult<Self> {
        let this = buffer.get();
        let (touch, awake) = blocking(buffer.py(), || this.begin_view(viewer, must_write))?;
        Ok(Self {
            buffer: buffer.clone().unbind(),
            is_read_only: touch == Touch::Read,
            _awake: awake,
        })
    }
}

impl Drop for View {
    fn drop(&mut self) {
        self.buffer.get().views.fetch_sub(1, Ordering::Release);
    }
}

impl Buffer {
    fn begin_view(
        &self,
        viewer: Viewer,
        must_write: bool,
    ) -> moorage::Result<(Touch, Option<Awake>)> {
        let (memory_type, is_for_cpu) = (self.span.memory, matches!(viewer, Viewer::Cpu));
        if is_for_cpu && !memory_type.is_cpu_accessible() {
            return Err(Error::NotCpuAccessible(memory_type));
        }
        let touch_of = |it: &Locked| if must_write { Touch::Write } else { it.touch_of_view() };
        let mut locked = match viewer {
            Viewer::Cpu | Viewer::ArrayInterface => lock_when_ready(&[self], None, |_, buffer| {
                buffer.check_allows(touch_of(buffer)).map(|()| touch_of(buffer))
            })?
            .remove(0),
            // It may be for the kernels of a use that is open.
            Viewer::GpuStream(stream) => {
                lock_when_ready(&[self], Some(stream), |_, buffer| Ok(touch_of(buffer)))?.remove(0)
            }
            Viewer::UnorderedGpu => self.lock_unchecked()?,
        };
        let touch = touch_of(&locked);
        match (locked.memory()?, viewer, touch) {
            // Each of these also refuses a pool that is asleep.
            (Memory::Own(buffer), Viewer::Cpu, Touch::Read) => _ = buffer.as_slice()?,
            (Memory::Own(buffer), Viewer::Cpu, Touch::Write) => _ = buffer.as_mut_slice()?,
            (Memory::Own(buffer), Viewer::GpuStream(it), Touch::Read) => drop(buffer.read_on(it)?),
            (Memory::Own(buffer), Viewer::GpuStream(it), Touch::Write) => drop(buffer.use_on(it)?),
            (Memory::Own(buffer), ..) => {
                buffer.keep_awake(true).and_then(|()| buffer.keep_awake(false))?
            }
            (Memory::Imported(import), ..) => import.wait()?,
        }
        if self.gpu_memory.0.is_some() {
            locked.exposure = locked.exposure.max(if is_for_cpu {
                Exposure::ToCopies
            } else {
                Exposure::ToKernels
            });
        }
        match viewer {
            Viewer::ArrayInterface => locked.has_endless_view = true,
            _ => _ = self.views.fetch_add(1, Ordering::Relaxed),
        }
        Ok((touch, locked.awake.take().filter(|_| is_for_cpu)))
    }
}

/// What a `Py_buffer` points into, until it is released.
struct Exported {
    _view: View,
    shape: Vec<isize>,
    /// In bytes.
    strides: Vec<isize>,
}

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(
        slf: &Bound<'_, Self>,
        out: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (this, has) = (slf.get(), |wanted| flags & wanted == wanted);
        // SAFETY: Python passes a struct to fill, and wants no object in it after a failure.
        unsafe { (*out).obj = std::ptr::null_mut() };
        let mut layout = this.layout().into_owned();
        if layout.element.format.is_none() || !has(ffi::PyBUF_ND) {
            layout = Layout::of_bytes(this.span.len);
        }
        if has(ffi::PyBUF_F_CONTIGUOUS) && layout.shape.iter().filter(|&&it| it > 1).count() > 1 {
            return Err(exception_of_class(slf.py(), "NotViewable", "a buffer is in C order"));
        }
        let view = View::of(slf, Viewer::Cpu, has(ffi::PyBUF_WRITABLE))?;
        let (is_read_only, item_size) = (view.is_read_only, isize::from(layout.element.size));
        let strides = layout.strides.iter().map(|stride| stride * item_size).collect();
        let mut exported = Box::new(Exported { _view: view, shape: layout.shape, strides });
        let format = layout.element.format.filter(|_| has(ffi::PyBUF_FORMAT));
        let if_wanted = |wanted, all: &mut Vec<isize>| {
            if has(wanted) && !all.is_empty() { all.as_mut_ptr() } else { std::ptr::null_mut() }
        };
        let filled = ffi::Py_buffer {
            buf: this.span.address.as_ptr(),
            obj: slf.clone().into_ptr(),
            len: this.span.len as isize,
            itemsize: item_size,
            readonly: is_read_only.into(),
            ndim: exported.shape.len() as c_int,
            format: format.map_or(std::ptr::null_mut(), |it| it.as_ptr().cast_mut()),
            shape: if_wanted(ffi::PyBUF_ND, &mut exported.shape),
            strides: if_wanted(ffi::PyBUF_STRIDES, &mut exported.strides),
            suboffsets: std::ptr::null_mut(),
            internal: Box::into_raw(exported).cast(),
        };
        // SAFETY: as above. What it points to lives until `__releasebuffer__`.
        unsafe { out.write(filled) };
        Ok(())
    }

    unsafe fn __releasebuffer__(&self, filled: *mut ffi::Py_buffer) {
        // SAFETY: Python passes what `__getbuffer__` filled, once.
        drop(unsafe { Box::from_raw((*filled).internal.cast::<Exported>()) });
    }

    /// NumPy asks this only when it got no view, and would otherwise hide the reason.
    #[pyo3(signature = (*arguments, **options))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        arguments: &Bound<'py, PyTuple>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let array =
            slf.py().import("numpy")?.call_method1("asarray", (PyMemoryView::from(slf)?,))?;
        array.call_method("__array__", arguments, options)
    }

    /// For the memory of CUDA and HIP. Reading it waits for the earlier work, which DLPack does not.
    ///
    /// This protocol has no end, so the memory then lasts as long as this object, even after `free`.
    #[getter]
    fn __cuda_array_interface__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyDict>> {
        let (py, this, memory) = (slf.py(), slf.get(), slf.get().span.memory);
        if !matches!(
            (memory.vendor, memory.kind),
            (Vendor::Cuda | Vendor::Hip, Kind::Device | Kind::Managed)
        ) {
            return Err(PyAttributeError::new_err(format!(
                "{memory} memory has no __cuda_array_interface__"
            )));
        }
        let (touch, _) = blocking(py, || this.begin_view(Viewer::ArrayInterface, false))?;
        let (layout, interface) = (this.layout(), PyDict::new(py));
        let address = if this.span.len == 0 { 0 } else { this.span.address.0 };
        interface.set_item("version", 3)?;
        interface.set_item("shape", this.shape(py)?)?;
        interface.set_item("typestr", layout.element.typestr())?;
        interface.set_item("data", (address, touch == Touch::Read))?;
        interface.set_item("strides", py.None())?;
        interface.set_item("stream", py.None())?;
        Ok(interface)
    }
}
