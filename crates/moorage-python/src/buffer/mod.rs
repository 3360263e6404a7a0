//! `moorage.Buffer`.
//!
//! Python has no borrow checker, so `state.rs` checks at run time what Rust's would, under a lock. The
//! other files each add some of the methods.

mod copy;
mod dlpack;
mod import;
mod layout;
mod lending;
mod state;
pub(crate) mod unseen;
mod uses;
mod views;

use std::borrow::Cow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use moorage::Error;
use moorage::memory::Span;
use moorage::stream::FenceSet;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

pub(crate) use self::copy::copy_batch;
pub(crate) use self::import::import_buffer;
pub(crate) use self::layout::Layout;
pub(crate) use self::lending::{BufferRange, add_to_loan};
use self::state::{Exposure, Memory, State, Touch};
use self::unseen::GpuMemory;
pub(crate) use self::uses::{Use, begin_use};
use crate::arguments::name_of_device;
use crate::fence::Fence;
use crate::fork::Origin;
use crate::interpreter::blocking;
use crate::pool::Wakefulness;
use crate::stream::Stream;

/// Memory from a pool, with a shape and a type, and the work that may still touch it.
///
/// `memoryview`, DLPack and `__cuda_array_interface__` give views of it with no copy. It goes back to its
/// pool when it and its last view are gone, and is reused only after that work.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct Buffer {
    span: Span,
    /// `None` for plain bytes.
    layout: Option<Box<Layout>>,
    wakefulness: Option<Arc<Wakefulness>>,
    gpu_memory: GpuMemory,
    origin: Origin,
    /// It rises only under the lock of `state`.
    views: AtomicUsize,
    state: Mutex<State>,
}

impl Buffer {
    #[inline]
    pub(crate) fn own(
        buffer: moorage::Buffer,
        layout: Option<Box<Layout>>,
        wakefulness: Option<Arc<Wakefulness>>,
        gpu_memory: GpuMemory,
        origin: Origin,
    ) -> Self {
        let (span, state) = (buffer.span(), State::new(Memory::Own(buffer)).into());
        Self { span, layout, wakefulness, gpu_memory, origin, views: AtomicUsize::new(0), state }
    }

    fn layout(&self) -> Cow<'_, Layout> {
        self.layout
            .as_deref()
            .map_or_else(|| Cow::Owned(Layout::of_bytes(self.span.len)), Cow::Borrowed)
    }

    /// Call it under the lock.
    fn check_has_no_views(&self) -> moorage::Result<()> {
        match self.views.load(Ordering::Acquire) {
            0 => Ok(()),
            _ => Err(Error::Busy("a view of the buffer")),
        }
    }

    fn all_work(&self) -> moorage::Result<FenceSet> {
        let mut locked = self.lock(Touch::Read)?;
        locked.note_unseen_work(None)?;
        locked.earlier_work(Touch::Write)
    }

    fn set_frozen(&self, is_frozen: bool) -> moorage::Result<()> {
        let mut locked = self.lock(Touch::Read)?;
        self.check_has_no_views()?;
        locked.check_no_use_conflicts(Touch::Write)?;
        if locked.has_endless_view {
            return Err(Error::Busy("a view through `__cuda_array_interface__`"));
        }
        locked.own()?;
        locked.note_unseen_work(None)?;
        locked.is_frozen = is_frozen;
        Ok(())
    }
}

#[pymethods]
impl Buffer {
    /// Where it starts. Give that to a kernel only inside `use_on` or `read_on`.
    #[getter]
    fn address(&self) -> usize {
        self.span.address.0
    }

    /// Its size in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.span.len
    }

    /// The length of each dimension. A buffer from `alloc` has one.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.layout().shape)
    }

    /// The name of its elements' type. A buffer from `alloc` has "uint8".
    #[getter]
    fn dtype(&self) -> String {
        self.layout().dtype.clone()
    }

    /// The name of its device, such as "cuda:0".
    #[getter]
    fn device(&self) -> String {
        name_of_device(self.span.memory)
    }

    /// "host", "pinned", "device" or "managed".
    #[getter]
    fn kind(&self) -> String {
        self.span.memory.kind.to_string()
    }

    /// Whether it can only be read.
    #[getter]
    fn is_frozen(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || Ok(self.origin.lock(&self.state)?.is_frozen))
    }

    /// Makes it read-only, so that any number of holders can share it, and returns it. Streams, views and
    /// peers then read it side by side. Raises `Busy` while it has a view.
    fn freeze(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        let this = slf.get();
        blocking(slf.py(), || this.set_frozen(true)).map(|()| slf)
    }

    /// Undoes `freeze`. The next write waits for the reads and the loans that have not ended.
    fn thaw(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.set_frozen(false))
    }

    /// A `Fence` after all work on it so far, loans included.
    fn fence(&self, py: Python<'_>) -> PyResult<Fence> {
        blocking(py, || self.all_work()).map(|it| Fence::after(it.unfinished()))
    }

    /// Blocks until all work on it is over, loans included.
    fn wait(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, || self.all_work()?.unfinished().try_for_each(|fence| fence.wait()))
    }

    /// Notes work that Moorage did not see, and that ends with `fence`. Later work and reuse come after it.
    fn hold_until(&self, py: Python<'_>, fence: &Fence) -> PyResult<()> {
        blocking(py, || {
            let mut locked = self.lock(Touch::Read)?;
            locked.check_no_use_conflicts(Touch::Write)?;
            let memory = locked.memory()?;
            fence.parts().iter().for_each(|part| memory.hold_until(part.clone()));
            Ok(())
        })
    }

    /// Gives it back now, and not when the object goes, as the end of `with buffer:` does. Raises `Busy`
    /// while it has a view. A second call does nothing.
    ///
    /// With a `stream`, it is reused only after the work that this has so far.
    #[pyo3(signature = (stream = None))]
    fn free(&self, py: Python<'_>, stream: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let stream = Stream::optional(stream, self.span.memory)?;
        let (memory, exposure) = blocking(py, || {
            let mut state = self.origin.lock(&self.state)?;
            self.check_has_no_views()?;
            state.check_no_use_conflicts(Touch::Write)?;
            if let (Some(stream), Some(memory)) = (&stream, &mut state.memory)
                && let Err(cause) = memory.hold_for_stream(&stream.get().stream)
            {
                // The caller is about to drop it all the same.
                state.exposure = state.exposure.max(Exposure::ToCopies);
                return Err(cause);
            }
            let may_go = !state.has_endless_view;
            Ok((state.memory.take_if(|_| may_go), state.exposure))
        })?;
        memory.into_iter().for_each(|memory| memory.release(exposure, self.gpu_memory));
        Ok(())
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (exception_type, *_details))]
    fn __exit__(
        &self,
        py: Python<'_>,
        exception_type: Option<&Bound<'_, PyAny>>,
        _details: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        // A view that an exception has left behind must not hide that exception.
        self.free(py, None)
            .or_else(|error| if exception_type.is_some() { Ok(()) } else { Err(error) })
    }

    fn __len__(&self) -> PyResult<usize> {
        let length = self.layout().shape.first().map(|&length| length as usize);
        length.ok_or_else(|| PyTypeError::new_err("a buffer with no dimensions has no length"))
    }

    fn __bool__(&self) -> bool {
        self.span.len > 0
    }

    fn __repr__(&self) -> String {
        let (Layout { dtype, shape, .. }, memory) = (&*self.layout(), self.span.memory);
        format!("<moorage.Buffer of {dtype}{shape:?} in {memory} memory at {}>", self.span.address)
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
        match (state.memory.take(), state.exposure) {
            (Some(Memory::Own(_)), Exposure::None) | (None, _) => {}
            (Some(memory), exposure) => memory.release(exposure, self.gpu_memory),
        }
    }
}
