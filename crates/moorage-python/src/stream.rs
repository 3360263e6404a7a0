//! `moorage.Stream`, and the streams of other libraries.

use std::sync::Mutex;

use moorage::backend::cuda::Cuda;
use moorage::backend::gpu::Gpu;
use moorage::backend::hip::Hip;
use moorage::memory::Vendor;
use moorage::{Device, MemoryType};
use pyo3::prelude::*;

use crate::arguments::{DeviceName, converted, name_of_device, open_device};
use crate::fence::Fence;
use crate::interpreter::{DropsDetached, ProgramObject, blocking, call_python, lock};

/// A new line of asynchronous work on a device: by default, the best one.
///
/// Wherever a call takes a stream, one of PyTorch or CuPy does as well, or any object with
/// `__cuda_stream__`.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct Stream {
    pub(crate) stream: DropsDetached<moorage::Stream>,
    /// The other library's object, which keeps the driver's stream alive. It is dropped second.
    _lender: Option<ProgramObject>,
}

/// Lets a stream capture a graph until its `with` block ends.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct CaptureScope {
    scope: Mutex<Option<DropsDetached<moorage::stream::CaptureScope>>>,
    _stream: Py<Stream>,
}

/// The GPU of a stream that is given for `memory`. A stream need not say which GPU it is of.
fn gpu_for(memory: MemoryType, ordinal: Option<u32>) -> moorage::Result<Gpu> {
    match memory.vendor {
        Vendor::Cuda => Cuda::open(ordinal.unwrap_or(memory.device)),
        Vendor::Hip => Hip::open(ordinal.unwrap_or(memory.device)),
        _ if Cuda::count().is_err() && Hip::count().is_ok() => {
            Hip::open(ordinal.map_or_else(Hip::current, Ok)?)
        }
        _ => Cuda::open(ordinal.map_or_else(Cuda::current, Ok)?),
    }
}

/// A driver's stream, for work on `memory`.
///
/// # Safety
///
/// `handle` is a stream that outlives the result.
pub(crate) unsafe fn foreign_stream(
    memory: MemoryType,
    handle: usize,
) -> moorage::Result<moorage::Stream> {
    // SAFETY: the caller's promise.
    unsafe { gpu_for(memory, None)?.foreign_stream(handle) }
}

/// The stream for calls that name none. Each waits for its own work, so none holds up another.
pub(crate) fn own_stream(memory: MemoryType) -> moorage::Result<moorage::Stream> {
    static STREAMS: Mutex<Vec<(MemoryType, moorage::Stream)>> = Mutex::new(Vec::new());
    if memory.is_cpu_accessible() {
        return Device::host().stream();
    }
    let streams = &mut *lock(&STREAMS);
    if let Some((_, known)) = streams.iter().find(|(of, _)| *of == memory) {
        return Ok(known.clone());
    }
    let stream = Device::open(&name_of_device(memory))?.stream()?;
    streams.push((memory, stream.clone()));
    Ok(stream)
}

impl Stream {
    /// Any library's stream, for work on `memory`.
    pub(crate) fn of<'py>(
        stream: &Bound<'py, PyAny>,
        memory: MemoryType,
    ) -> PyResult<Bound<'py, Self>> {
        if let Ok(ours) = stream.cast::<Self>() {
            return Ok(ours.clone());
        }
        let py = stream.py();
        let described = call_python(py, "moorage._frameworks", "describe_stream", (stream,))?;
        let (handle, ordinal, is_permanent): (usize, Option<u32>, bool) = converted(&described)?;
        let borrowed = blocking(py, || {
            let gpu = gpu_for(memory, ordinal)?;
            if !is_permanent {
                // SAFETY: the result holds the object whose stream it is.
                return unsafe { gpu.foreign_stream(handle) };
            }
            // SAFETY: the stream is never destroyed, and PyTorch waits for the GPU before it captures.
            let kept = unsafe { gpu.kept_stream(handle) }?;
            // With a clone alive for good, each later call gets the same stream.
            std::mem::forget(kept.clone());
            Ok(kept)
        })?;
        Bound::new(py, Self { stream: borrowed.into(), _lender: Some(stream.clone().into()) })
    }

    /// As [`of`](Self::of), for an argument that may be `None`.
    pub(crate) fn optional(
        stream: Option<&Bound<'_, PyAny>>,
        memory: MemoryType,
    ) -> PyResult<Option<Py<Self>>> {
        stream.map(|stream| Self::of(stream, memory).map(Bound::unbind)).transpose()
    }
}

#[pymethods]
impl Stream {
    #[new]
    #[pyo3(signature = (device = None))]
    fn new(py: Python<'_>, device: Option<DeviceName>) -> PyResult<Self> {
        Ok(Self { stream: blocking(py, || open_device(device)?.stream())?.into(), _lender: None })
    }

    /// Another library's stream as Moorage's. Passing the result is quicker than passing the original
    /// each time, and lets a pool reuse memory in that stream's order.
    #[staticmethod]
    fn wrap<'py>(stream: &Bound<'py, PyAny>) -> PyResult<Bound<'py, Self>> {
        Self::of(stream, MemoryType::HOST)
    }

    /// The driver's handle, to launch kernels on.
    #[getter]
    fn raw(&self) -> usize {
        self.stream.raw()
    }

    /// A number that no other stream of the process ever has. A `Census` gives it.
    #[getter]
    fn id(&self) -> u64 {
        self.stream.id()
    }

    fn __cuda_stream__(&self) -> (u32, usize) {
        (0, self.raw())
    }

    /// A fence after the work that it has so far.
    fn fence(&self, py: Python<'_>) -> PyResult<Fence> {
        blocking(py, || self.stream.fence()).map(|fence| Fence::after([fence]))
    }

    /// Makes its later work wait for a fence. For a ticket's, this call does the waiting.
    fn wait(&self, py: Python<'_>, fence: &Fence) -> PyResult<()> {
        blocking(py, || fence.parts().iter().try_for_each(|part| self.stream.wait(part)))
    }

    /// Blocks until the work that it has so far is over.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.stream.synchronize())
    }

    /// Capture a graph on a stream that Moorage made only inside `with stream.capture_scope():`.
    fn capture_scope(slf: &Bound<'_, Self>) -> PyResult<CaptureScope> {
        let stream = &slf.get().stream;
        let scope = blocking(slf.py(), || stream.capture_scope())?;
        Ok(CaptureScope { scope: Some(scope.into()).into(), _stream: slf.clone().unbind() })
    }
}

#[pymethods]
impl CaptureScope {
    fn __enter__(&self) {}

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Bound<'_, PyAny>) {
        let scope = lock(&self.scope).take();
        drop(scope);
    }
}
