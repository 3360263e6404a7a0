//! `moorage.Use`: the time in which a stream is given kernels on some buffers.
//!
//! A Rust guard cannot stay open between Python's calls. So a use is two empty guards: one that orders the
//! stream, and one that fences its work. Between them, `open_uses` refuses what would conflict.

use std::sync::Mutex;

use moorage::{Batch, Error, MemoryType};
use pyo3::prelude::*;

use super::state::{Locked, Touch, lock_all, lock_when_ready};
use super::{Buffer, unseen};
use crate::fence::Fence;
use crate::interpreter::{blocking, lock, with_interpreter};
use crate::pool::Awake;
use crate::stream::Stream;

/// Buffers that one stream may use. Launch kernels on their addresses inside `with`, or before `finish`.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct Use {
    buffers: Vec<Py<Buffer>>,
    touches: Vec<Touch>,
    stream: Py<Stream>,
    /// What keeps the buffers' pools awake. `None` once it has ended.
    open: Mutex<Option<Vec<Awake>>>,
}

fn batch_of<'a>(locked: &'a mut [Locked], touches: &[Touch]) -> moorage::Result<Batch<'a>> {
    locked.iter_mut().zip(touches).try_fold(Batch::new(), |batch, (buffer, touch)| {
        Ok(match touch {
            Touch::Read => batch.read([&*buffer.own()?]),
            Touch::Write => batch.write([buffer.own()?]),
        })
    })
}

/// Orders `stream` after the earlier work on `buffers`. With `writes`, it may write those that are not frozen.
#[pyfunction]
pub(crate) fn begin_use(
    buffers: Vec<Py<Buffer>>,
    stream: &Bound<'_, PyAny>,
    writes: bool,
) -> PyResult<Use> {
    let (py, all): (_, Vec<_>) = (stream.py(), buffers.iter().map(Py::get).collect());
    let memory = all.iter().map(|it| it.span.memory).max_by_key(|it| it.is_gpu());
    let stream = Stream::of(stream, memory.unwrap_or(MemoryType::HOST))?.unbind();
    let (touches, awake) = blocking(py, || {
        let stream = &*stream.get().stream;
        let touch_of =
            |it: &Locked| if writes && !it.is_frozen { Touch::Write } else { Touch::Read };
        let mut locked = lock_when_ready(&all, Some(stream), |_, buffer| {
            buffer.check_allows(touch_of(buffer)).map(|()| touch_of(buffer))
        })?;
        let touches: Vec<_> = locked.iter().map(touch_of).collect();
        drop(batch_of(&mut locked, &touches)?.use_on(stream)?);
        for (buffer, &touch) in locked.iter_mut().zip(&touches) {
            buffer.open_uses.get_or_insert((touch, 0)).1 += 1;
        }
        Ok((touches, locked.iter_mut().filter_map(|it| it.awake.take()).collect()))
    })?;
    Ok(Use { buffers, touches, stream, open: Mutex::new(Some(awake)) })
}

impl Use {
    fn end(&self) -> moorage::Result<Option<moorage::Fence>> {
        let mut locked = lock_all(&self.buffers.iter().map(Py::get).collect::<Vec<_>>())?;
        let Some(_awake) = lock(&self.open).take() else { return Ok(None) };
        for buffer in &mut locked {
            buffer.open_uses =
                buffer.open_uses.filter(|it| it.1 > 1).map(|(touch, count)| (touch, count - 1));
        }
        let guard = batch_of(&mut locked, &self.touches)?.use_on(&self.stream.get().stream);
        let cause = match guard.map(|guard| guard.finish()) {
            // Captured work has no fence, and its graph holds the buffers.
            Ok(Err(Error::Busy(_))) => return Ok(None),
            Ok(finished) => return finished.map(Some),
            Err(cause) => cause,
        };
        for buffer in &mut locked {
            buffer.memory()?.hold_until(unseen::abandoned_fence());
        }
        Err(cause)
    }
}

#[pymethods]
impl Use {
    /// Ends it, and returns the `Fence` of the stream's work so far. That is None during a graph capture,
    /// and if it had ended already.
    fn finish(&self, py: Python<'_>) -> PyResult<Option<Fence>> {
        Ok(blocking(py, || self.end())?.map(|fence| Fence::after([fence])))
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyAny>) -> PyResult<()> {
        self.finish(py).map(drop)
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        // The work of a use that a forked child has inherited is its parent's.
        let is_here = || self.buffers.iter().any(|it| it.get().origin.is_here());
        if lock(&self.open).is_some() && is_here() {
            with_interpreter(|py| {
                self.finish(py).map_err(|error| error.write_unraisable(py, None))
            });
        }
    }
}

#[pymethods]
impl Buffer {
    /// Orders `stream` after all earlier work on it, and gives a `Use` in which the stream may read and write.
    fn use_on(slf: &Bound<'_, Self>, stream: &Bound<'_, PyAny>) -> PyResult<Use> {
        let this = slf.get();
        blocking(slf.py(), || this.lock(Touch::Write).map(drop))?;
        begin_use(vec![slf.clone().unbind()], stream, true)
    }

    /// As `use_on`, for a stream that only reads. It waits for no other reader.
    fn read_on(slf: Py<Self>, stream: &Bound<'_, PyAny>) -> PyResult<Use> {
        begin_use(vec![slf], stream, false)
    }
}
