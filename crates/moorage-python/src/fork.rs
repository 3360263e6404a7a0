//! What a forked child may do with the pools and buffers of its parent.
//!
//! It has its own copy of private host memory, and may go on using that, as a `DataLoader`'s worker does.

use std::sync::{Mutex, MutexGuard};

use moorage::Error;

use crate::interpreter::lock_unless;

/// Where a pool or an import was made.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    process: u32,
    /// A child has nothing at the addresses of shared memory, or something else by now.
    is_shared: bool,
}

impl Origin {
    pub(crate) fn here(is_shared: bool) -> Self {
        Self { process: std::process::id(), is_shared }
    }

    pub(crate) fn is_here(self) -> bool {
        self.process == std::process::id()
    }

    /// Call it before anything that may touch the memory.
    pub(crate) fn check_has_memory(self) -> moorage::Result<()> {
        if self.is_shared && !self.is_here() { Err(Error::Forked) } else { Ok(()) }
    }

    /// As `lock_interruptibly`. A child does not wait, since the holder may be a thread that it lacks.
    pub(crate) fn lock<T>(self, mutex: &Mutex<T>) -> moorage::Result<MutexGuard<'_, T>> {
        lock_unless(mutex, || (!self.is_here()).then_some(Error::Forked))
    }
}
