//! `moorage.Pool`.

mod budget;
mod figures;
mod making;
mod sleep;

use std::sync::Arc;
use std::time::Duration;

use moorage::memory::Vendor;
use moorage::pool::Request;
use moorage::{ByteSize, Kind};
use moorage_capi_impl::pool::moorage_pool;
use pyo3::prelude::*;

pub(crate) use self::budget::Budget;
pub(crate) use self::sleep::{Awake, Wakefulness};
use crate::arguments::{DeviceName, Size, name_of_device, open_device};
use crate::buffer::unseen::{self, GpuMemory};
use crate::buffer::{Buffer, Layout};
use crate::descriptor::Descriptor;
use crate::error::OrRaise;
use crate::fork::Origin;
use crate::interpreter::{DropsDetached, blocking, with_interpreter};
use crate::stream::Stream;

/// Hands out buffers of any size, and reuses each only when no stream and no transfer can touch it.
///
/// A size is an integer or text such as "64MiB", and a time is in seconds. Buffers may outlive the pool.
///
/// device: "host", "cuda:0", "hip:0", "opencl:0" or "sim". By default, the best one.
/// kind: "host", "pinned", "device" or "managed". By default, the device's own memory.
/// limit: The most that it may reserve.
/// budget: A `Budget` that it shares with other pools.
/// domains: What all its memory is registered with: `Domain`s, or names such as "cuda".
/// suspendable: Lets it sleep.
/// shareable: Lets other processes map its loans with `import_buffer`. They must touch only what is on
///     loan to them, and a forked child must not touch the views and tensors that it inherits.
/// for_nccl: Grows by pages that NCCL can register.
/// alignment: Of every buffer; 256 by default.
/// growth: "pages", "segments" or "pass-through".
/// step: The least by which it grows.
/// patience: How long a request waits for streams before it fails; 30 by default.
/// ticket_patience: How long it waits for tickets; 1 by default.
/// trace: A file in which to record allocations, for `moorage replay`.
#[pyclass(frozen, weakref, module = "moorage")]
pub(crate) struct Pool {
    handle: DropsDetached<Box<moorage_pool>>,
    /// `None` if it cannot sleep.
    wakefulness: Option<Arc<Wakefulness>>,
    gpu_memory: GpuMemory,
    origin: Origin,
    patience: Option<Duration>,
}

impl Pool {
    fn pool(&self) -> &moorage::Pool {
        (**self.handle).as_ref()
    }

    /// Runs a call that may block, once the pool has back what was dropped.
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&moorage::Pool) -> moorage::Result<T> + Send,
    ) -> PyResult<T> {
        unseen::release_dropped(py)?;
        blocking(py, || work(self.pool()))
    }

    #[inline]
    fn allocate(
        &self,
        py: Python<'_>,
        (len, layout): (usize, Option<Box<Layout>>),
        stream: Option<&Bound<'_, PyAny>>,
        zeroed: bool,
    ) -> PyResult<Buffer> {
        // Letting go of the interpreter would cost more than the allocation.
        let is_plain = stream.is_none() && !zeroed && !unseen::has_dropped();
        let buffer = match is_plain.then(|| self.pool().alloc_if_warm(len)).flatten() {
            Some(buffer) => buffer,
            None => self.allocate_slowly(py, len, stream, zeroed)?,
        };
        Ok(Buffer::own(buffer, layout, self.wakefulness.clone(), self.gpu_memory, self.origin))
    }

    fn allocate_slowly(
        &self,
        py: Python<'_>,
        len: usize,
        stream: Option<&Bound<'_, PyAny>>,
        zeroed: bool,
    ) -> PyResult<moorage::Buffer> {
        let memory = self.pool().memory_type();
        let stream = Stream::optional(stream, memory)?;
        self.call(py, |pool| {
            self.origin.check_has_memory()?;
            let _awake = zeroed.then(|| Wakefulness::stay_awake(&self.wakefulness)).transpose()?;
            let Some(stream) = stream.as_ref().map(|it| &*it.get().stream) else {
                let mut buffer = pool.alloc(len)?;
                if zeroed {
                    buffer.fill(0, &crate::stream::own_stream(memory)?)?;
                    buffer.wait()?;
                }
                return Ok(buffer);
            };
            // Views write such memory unseen, and a graph's temporaries would overwrite that.
            let request = Request::new(len).on(stream);
            let mut buffer = pool.alloc_with(if memory.is_cpu_accessible() {
                request.lasting()
            } else {
                request
            })?;
            if zeroed {
                buffer.fill(0, stream)?;
            } else if stream.is_capturing()? {
                // The graph must hold it, even if its kernels get only the bare address.
                buffer.hold_for_stream(stream)?;
            }
            Ok(buffer)
        })
    }
}

#[pymethods]
impl Pool {
    /// A `Buffer` of `nbytes` with unspecified contents, or with zeros.
    ///
    /// With a `stream`, it may reuse bytes on which that stream still has work, so give its address only
    /// to that stream. When memory is short it waits, and then raises `OutOfMemory`.
    #[pyo3(signature = (nbytes, *, stream = None, zeroed = false))]
    fn alloc(
        &self,
        py: Python<'_>,
        nbytes: Size,
        stream: Option<&Bound<'_, PyAny>>,
        zeroed: bool,
    ) -> PyResult<Buffer> {
        self.allocate(py, (nbytes.0, None), stream, zeroed)
    }

    /// As `alloc`, for an array in C order. `dtype` is a name, or a type of NumPy or PyTorch.
    #[pyo3(signature = (shape, dtype, *, stream = None))]
    fn empty(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Buffer> {
        let layout = Layout::of(shape, dtype)?;
        self.allocate(shape.py(), (layout.nbytes(), Some(layout)), stream, false)
    }

    /// As `empty`, filled with zeros.
    #[pyo3(signature = (shape, dtype, *, stream = None))]
    fn zeros(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: &Bound<'_, PyAny>,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Buffer> {
        let layout = Layout::of(shape, dtype)?;
        self.allocate(shape.py(), (layout.nbytes(), Some(layout)), stream, true)
    }

    /// The name of its device, such as "cuda:0".
    #[getter]
    fn device(&self) -> String {
        name_of_device(self.pool().memory_type())
    }

    /// "host", "pinned", "device" or "managed".
    #[getter]
    fn kind(&self) -> String {
        self.pool().memory_type().kind.to_string()
    }

    /// Whether CUDA can touch its memory, as it can host memory that a domain has pinned.
    #[getter]
    fn _is_of_cuda(&self) -> bool {
        self.gpu_memory.0.is_some_and(|memory| memory.vendor == Vendor::Cuda)
    }

    /// The most that it may reserve, or None.
    #[getter]
    fn limit(&self) -> Option<usize> {
        self.pool().limit()
    }

    /// Changes its limit, and returns the bytes that went back to the driver. No live buffer is taken, so
    /// it may stay above the limit for a while.
    fn set_limit(&self, py: Python<'_>, limit: Option<Size>) -> PyResult<usize> {
        self.call(py, |pool| pool.set_limit(limit.map_or(ByteSize(usize::MAX), Into::into)))
    }

    /// Its figures, as `Stats`.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        figures::of_stats(py, self.call(py, |pool| Ok(pool.stats()))?)
    }

    /// What holds its memory, as a `Census`.
    fn census<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        figures::of_census(py, self.call(py, |pool| Ok(pool.census()))?)
    }

    /// Starts `peak_live` and `peak_reserved` afresh, from what it has now.
    fn reset_peaks(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |pool| {
            pool.reset_peaks();
            Ok(())
        })
    }

    /// Makes sure that a run of `nbytes` is free, so that requests up to that total call no driver.
    fn warm_up(&self, py: Python<'_>, nbytes: Size) -> PyResult<()> {
        self.call(py, |pool| pool.warm_up(nbytes.into()))
    }

    /// Gives idle memory back to the driver until it reserves at most `keep`, and returns how much.
    #[pyo3(signature = (keep = Size(0)), text_signature = "($self, keep=0)")]
    fn trim(&self, py: Python<'_>, keep: Size) -> PyResult<usize> {
        self.call(py, |pool| pool.trim_to(keep.into()))
    }

    /// Lets the kernels of another GPU use all its memory, for good. Copies need no grant.
    fn grant_access(&self, py: Python<'_>, device: DeviceName) -> PyResult<()> {
        self.call(py, |pool| {
            pool.grant_access(open_device(Some(device))?.source(Kind::Device)?.memory_type())
        })
    }

    /// Whether a descriptor of its memory still has keys that work. A sleep ends them all.
    fn is_current(&self, py: Python<'_>, descriptor: &Descriptor) -> PyResult<bool> {
        blocking(py, || Ok(self.pool().is_current(&descriptor.0)))
    }

    /// The pool as a `const moorage_pool *`, for the C API. It is valid while this object lives.
    #[getter]
    fn c_handle(&self, py: Python<'_>) -> PyResult<usize> {
        self.origin.check_has_memory().or_raise(py)?;
        Ok((&raw const **self.handle).expose_provenance())
    }

    fn __repr__(&self) -> String {
        let (memory, reserved) = (self.pool().memory_type(), ByteSize(self.pool().reserved()));
        let asleep = if self.pool().is_suspended() { "suspended, " } else { "" };
        format!("<moorage.Pool of {memory} memory, {asleep}{reserved} reserved>")
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // Its last buffers may be among them. After a failure they wait for the next call.
        with_interpreter(|py| drop(unseen::release_dropped(py)));
    }
}

/// Releases the idle memory that has outlived its pool, and returns its size.
#[pyfunction]
pub(crate) fn collect(py: Python<'_>) -> PyResult<usize> {
    unseen::release_dropped(py)?;
    blocking(py, || Ok(moorage::collect()))
}
