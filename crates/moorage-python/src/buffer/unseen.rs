//! GPU work that Moorage is not told of: that of the libraries which were given a view.
//!
//! A view may go to any stream, and that stream may be destroyed before the view is. So only a fence of
//! the whole GPU is sure to follow such work. That fence would spoil a graph capture, and a buffer can be
//! dropped at any moment. So a dropped buffer waits here for the next call on any pool.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use moorage::device::fences_of_unseen_work;
use moorage::memory::Vendor;
use moorage::{Buffer, Error, Fence, MemoryType, Ticket};
use pyo3::prelude::*;

use crate::interpreter::{lock, python_item};

/// Only a thread that has the interpreter locks it, so no `fork` finds it locked.
static DROPPED: Mutex<Vec<Buffer>> = Mutex::new(Vec::new());
static HAS_DROPPED: AtomicBool = AtomicBool::new(false);

pub(super) fn is_of_gpu(memory: MemoryType) -> bool {
    matches!(memory.vendor, Vendor::Cuda | Vendor::Hip)
}

/// The ends of all the work so far on the GPUs that can touch `memory`.
pub(crate) fn fences(memory: MemoryType) -> moorage::Result<Vec<Fence>> {
    if is_of_gpu(memory) { fences_of_unseen_work(memory) } else { Ok(Vec::new()) }
}

/// As [`fences`], for memory that is being dropped. If nobody can tell, it goes into quarantine.
pub(super) fn fences_for_drop(memory: MemoryType) -> Vec<Fence> {
    match fences(memory) {
        Err(Error::ShutDown | Error::Forked) => Vec::new(),
        fences => fences.unwrap_or_else(|_| vec![abandoned_fence()]),
    }
}

pub(super) fn abandoned_fence() -> Fence {
    Ticket::new().1
}

pub(super) fn drop_later(buffer: Buffer) {
    lock(&DROPPED).push(buffer);
    HAS_DROPPED.store(true, Relaxed);
}

#[inline]
pub(crate) fn has_dropped() -> bool {
    HAS_DROPPED.load(Relaxed)
}

/// Gives the dropped buffers back to their pools, behind their GPUs' work, unless a capture is known of.
pub(crate) fn release_dropped(py: Python<'_>) -> PyResult<()> {
    if !has_dropped()
        || python_item(py, "moorage._frameworks", "is_capturing")?.call0()?.is_truthy()?
    {
        return Ok(());
    }
    HAS_DROPPED.store(false, Relaxed);
    let dropped = std::mem::take(&mut *lock(&DROPPED));
    py.detach(|| {
        let mut by_memory = HashMap::new();
        for buffer in dropped {
            let ends =
                by_memory.entry(buffer.memory_type()).or_insert_with_key(|it| fences_for_drop(*it));
            buffer.drop_after(ends.clone());
        }
    });
    Ok(())
}
