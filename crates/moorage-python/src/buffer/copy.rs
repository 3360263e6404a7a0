//! Fills and copies. With a stream they are asynchronous, and with none they are over when they return.

use moorage::{Error, MemoryType};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Buffer;
use super::state::{Locked, Memory, Touch, lock_when_ready};
use crate::arguments::{Bytes, Size, converted};
use crate::error::{OrRaise, invalid};
use crate::interpreter::blocking;
use crate::stream::{Stream, own_stream};

/// Has `enqueue` write `targets` and read `sources`.
fn transfer(
    py: Python<'_>,
    (targets, sources): (&[&Buffer], &[&Buffer]),
    stream: Option<&Bound<'_, PyAny>>,
    enqueue: impl FnOnce(&mut [Locked], &mut [Locked], &moorage::Stream) -> moorage::Result<()> + Send,
) -> PyResult<()> {
    let all = [targets, sources].concat();
    // The stream must be of a device that has some of the memory.
    let memory =
        all.iter().map(|it| it.span.memory).max_by_key(|it| (it.is_gpu(), *it != MemoryType::HOST));
    let memory = memory.unwrap_or(MemoryType::HOST);
    let given = Stream::optional(stream, memory)?;
    blocking(py, || {
        all.iter().try_for_each(|it| it.origin.check_has_memory())?;
        let given = given.as_ref().map(|it| &*it.get().stream);
        let stream = given.map_or_else(|| own_stream(memory), |it| Ok(it.clone()))?;
        let mut locked = lock_when_ready(&all, given, |place, buffer| {
            let touch = if place < targets.len() { Touch::Write } else { Touch::Read };
            buffer.check_allows(touch).map(|()| touch)
        })?;
        let (targets, sources) = locked.split_at_mut(targets.len());
        enqueue(targets, sources, &stream)?;
        drop(locked);
        if given.is_none() { stream.synchronize() } else { Ok(()) }
    })
}

#[pymethods]
impl Buffer {
    /// Sets every byte.
    #[pyo3(signature = (byte, stream = None))]
    fn fill(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = converted)] byte: u8,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        transfer(py, (&[self], &[]), stream, |targets, _, stream| {
            targets[0].own()?.fill(byte, stream)
        })
    }

    /// Copies all of `source`, which has as many bytes.
    #[pyo3(signature = (source, stream = None))]
    fn copy_from(
        &self,
        py: Python<'_>,
        source: &Buffer,
        stream: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let len = self.span.len;
        if source.span.len != len {
            let reason = format!("it has {} bytes and the target {len}", source.span.len);
            return Err(invalid("source", reason)).or_raise(py);
        }
        transfer(py, (&[self], &[source]), stream, |targets, sources, stream| {
            match (targets[0].memory()?, sources[0].memory()?) {
                (Memory::Own(to), Memory::Own(from)) => to.copy_from(from, stream),
                (Memory::Own(to), Memory::Imported(from)) => {
                    to.copy_from_import(0, from, 0..len, stream)
                }
                (Memory::Imported(to), Memory::Own(from)) => {
                    from.copy_to_import(0..len, to, 0, stream)
                }
                _ => Err(Error::Unsupported(
                    "one side of a copy must be of this process's pools".into(),
                )),
            }
        })
    }

    /// Copies `data`, which is any object with the buffer protocol, to `offset`. Blocks until then.
    #[pyo3(signature = (data, *, offset = Size(0)), text_signature = "($self, data, *, offset=0)")]
    fn upload(&self, py: Python<'_>, data: Bytes, offset: Size) -> PyResult<()> {
        let bytes = data.as_slice();
        let (start, theirs) = (self.span.address.0, bytes.as_ptr().addr());
        if theirs < start + self.span.len && start < theirs + bytes.len() {
            return Err(invalid("data", "it is a view of the buffer itself")).or_raise(py);
        }
        transfer(py, (&[self], &[]), None, |targets, _, stream| match targets[0].memory()? {
            Memory::Own(buffer) => buffer.upload(offset.0, bytes, stream),
            Memory::Imported(import) => import.upload(offset.0, bytes, stream),
        })
    }

    /// Its bytes from `offset`, or `nbytes` of them, once all work that may write is over.
    #[pyo3(signature = (*, offset = Size(0), nbytes = None), text_signature = "($self, *, offset=0, nbytes=None)")]
    fn download<'py>(
        &self,
        py: Python<'py>,
        offset: Size,
        nbytes: Option<Size>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let len = self.len_from(offset, nbytes).or_raise(py)?;
        PyBytes::new_with(py, len, |bytes| {
            transfer(py, (&[], &[self]), None, |_, sources, stream| match sources[0].memory()? {
                Memory::Own(buffer) => buffer.download(offset.0, bytes, stream),
                Memory::Imported(import) => import.download(offset.0, bytes, stream),
            })
        })
    }
}

impl Buffer {
    /// The length of a range that lies inside it. With no `nbytes`, that is the rest.
    pub(super) fn len_from(&self, offset: Size, nbytes: Option<Size>) -> moorage::Result<usize> {
        let len = nbytes.map_or(self.span.len.saturating_sub(offset.0), |it| it.0);
        self.span.part(offset.0, len).map(|part| part.len)
    }
}

/// Copies each of `sources` to the buffer at its place in `targets`, at the driver's cost of one copy.
#[pyfunction]
pub(crate) fn copy_batch(
    py: Python<'_>,
    targets: Vec<Py<Buffer>>,
    sources: Vec<Py<Buffer>>,
    stream: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let [targets, sources]: [Vec<_>; 2] =
        [&targets, &sources].map(|all| all.iter().map(Py::get).collect());
    transfer(py, (&targets, &sources), stream, |targets, sources, stream| {
        let targets = targets.iter_mut().map(|it| it.own()).collect::<moorage::Result<Vec<_>>>()?;
        let sources = sources.iter_mut().map(|it| it.own()).collect::<moorage::Result<Vec<_>>>()?;
        moorage::Buffer::copy_batch(targets, sources.iter().map(|it| &**it), stream)
    })
}
