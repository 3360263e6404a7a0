//! Another process's loan, as a buffer of this one.

use std::sync::atomic::AtomicUsize;

use moorage::share::Import;
use moorage::{Access, Device, Kind};
use pyo3::prelude::*;

use super::state::{Memory, State};
use super::unseen::GpuMemory;
use super::{Buffer, Layout};
use crate::arguments::{DeviceName, Seconds, name_of_device, open_device};
use crate::descriptor::Descriptor;
use crate::error::{OrRaise, invalid};
use crate::fork::Origin;
use crate::interpreter::blocking;

/// Maps a loan of another process's shareable pool, with no copy. The loan does not end before the result
/// and its views are gone. It is frozen unless the loan lets peers write.
///
/// It has bytes, unless you give a `dtype`, and one dimension, unless you give a `shape` too. `device` is
/// this process's name for the GPU. It waits for the owner for `timeout` seconds.
#[pyfunction]
#[pyo3(
    signature = (descriptor, dtype = None, shape = None, *, device = None, timeout = Seconds(std::time::Duration::from_secs(10))),
    text_signature = "(descriptor, dtype=None, shape=None, *, device=None, timeout=10)"
)]
pub(crate) fn import_buffer(
    py: Python<'_>,
    descriptor: &Descriptor,
    dtype: Option<&Bound<'_, PyAny>>,
    shape: Option<&Bound<'_, PyAny>>,
    device: Option<DeviceName>,
    timeout: Seconds,
) -> PyResult<Buffer> {
    let (descriptor, len) = (&descriptor.0, descriptor.0.len());
    let layout = match (dtype, shape) {
        (None, None) => None,
        (Some(dtype), None) => Some(Layout::filling(len, dtype)?),
        (Some(dtype), Some(shape)) => Some(Layout::of(shape, dtype)?),
        (None, Some(_)) => return Err(invalid("shape", "it needs a dtype")).or_raise(py),
    };
    if let Some(nbytes) = layout.as_ref().map(|it| it.nbytes()).filter(|&nbytes| nbytes != len) {
        return Err(invalid("shape", format!("it has {nbytes} bytes, and the loan {len}")))
            .or_raise(py);
    }
    let import = blocking(py, || {
        let theirs = descriptor.memory_type();
        let device = match device {
            None => Device::open(&name_of_device(theirs)),
            named => open_device(named),
        }?;
        let source =
            device.source(if device.name() == "host" { Kind::Host } else { theirs.kind })?;
        // SAFETY: the owner refuses a range that is not on loan. The rest is the program's promise, as for
        // any memory that processes share.
        unsafe { Import::open_timeout(descriptor, &source, timeout.0) }
    })?;
    let (span, is_frozen) = (import.span(), !import.access().contains(Access::REMOTE_WRITE));
    let state = State { is_frozen, ..State::new(Memory::Imported(Box::new(import))) };
    Ok(Buffer {
        span,
        layout,
        wakefulness: None,
        gpu_memory: GpuMemory::of(span.memory),
        origin: Origin::here(true),
        views: AtomicUsize::new(0),
        state: state.into(),
    })
}
