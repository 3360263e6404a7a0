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

use crate::interpreter::{call_python, lock};

/// Only a thread that has the interpreter locks it, so no `fork` finds it locked.
static DROPPED: Mutex<Vec<(Buffer, GpuMemory)>> = Mutex::new(Vec::new());
static HAS_DROPPED: AtomicBool = AtomicBool::new(false);

/// The type under which a GPU knows some memory. `None` if no GPU can touch it behind the CPU's back.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct GpuMemory(pub(crate) Option<MemoryType>);

impl GpuMemory {
    pub(crate) fn of(memory: MemoryType) -> Self {
        Self(matches!(memory.vendor, Vendor::Cuda | Vendor::Hip).then_some(memory))
    }

    /// The ends of all the work so far on the GPUs that can touch it.
    pub(crate) fn fences(self) -> moorage::Result<Vec<Fence>> {
        self.0.map_or(Ok(Vec::new()), fences_of_unseen_work)
    }

    /// The same for memory that is being dropped. If nobody can tell, it goes into quarantine.
    pub(super) fn fences_for_drop(self) -> Vec<Fence> {
        match self.fences() {
            Err(Error::ShutDown | Error::Forked) => Vec::new(),
            fences => fences.unwrap_or_else(|_| vec![abandoned_fence()]),
        }
    }
}

pub(super) fn abandoned_fence() -> Fence {
    Ticket::new().1
}

pub(super) fn drop_later(buffer: Buffer, memory: GpuMemory) {
    lock(&DROPPED).push((buffer, memory));
    HAS_DROPPED.store(true, Relaxed);
}

#[inline]
pub(crate) fn has_dropped() -> bool {
    HAS_DROPPED.load(Relaxed)
}

/// Gives the dropped buffers back to their pools, behind their GPUs' work, unless a capture is known of.
pub(crate) fn release_dropped(py: Python<'_>) -> PyResult<()> {
    if !has_dropped() || call_python(py, "moorage._frameworks", "is_capturing", ())?.is_truthy()? {
        return Ok(());
    }
    HAS_DROPPED.store(false, Relaxed);
    let dropped = std::mem::take(&mut *lock(&DROPPED));
    py.detach(|| {
        let mut by_memory = HashMap::new();
        for (buffer, memory) in dropped {
            let ends = by_memory.entry(memory).or_insert_with(|| memory.fences_for_drop());
            buffer.drop_after(ends.clone());
        }
    });
    Ok(())
}
