//! Keeping a window to the rights of its descriptor.
//!
//! A key often gives more than one loan does, and some transports ignore rights altogether. This
//! catches a peer's mistakes. It does not stop a peer that unpacks the key itself.

use std::time::Duration;

use super::{Access, Atomic, Width, Window};
use crate::error::{Error, Result};
use crate::memory::{Address, Span};

#[derive(Debug)]
pub(super) struct Restricted {
    access: Access,
    window: Box<dyn Window>,
}

impl Restricted {
    pub(super) fn to(access: Access, window: Box<dyn Window>) -> Box<dyn Window> {
        if access == Access::REMOTE_ALL { window } else { Box::new(Self { access, window }) }
    }

    fn allowing(&self, right: Access) -> Result<&dyn Window> {
        if self.access.contains(right) {
            return Ok(&*self.window);
        }
        Err(Error::invalid("access", format!("the descriptor gives {}, not {right}", self.access)))
    }
}

// SAFETY: each call is refused or passed on unchanged.
unsafe impl Window for Restricted {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.allowing(Access::REMOTE_WRITE)?.put(local, offset) }
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.allowing(Access::REMOTE_READ)?.get(local, offset) }
    }

    unsafe fn fetch_add(&self, offset: usize, value: u64, timeout: Duration) -> Result<u64> {
        // SAFETY: the caller's promise.
        unsafe { self.allowing(Access::REMOTE_ATOMIC)?.fetch_add(offset, value, timeout) }
    }

    unsafe fn compare_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
        timeout: Duration,
    ) -> Result<u64> {
        let window = self.allowing(Access::REMOTE_ATOMIC)?;
        // SAFETY: the caller's promise.
        unsafe { window.compare_swap(offset, expected, new, timeout) }
    }

    unsafe fn atomic(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        timeout: Duration,
    ) -> Result<u64> {
        let window = self.allowing(Access::REMOTE_ATOMIC)?;
        // SAFETY: the caller's promise.
        unsafe { window.atomic(offset, width, operation, timeout) }
    }

    fn flush(&self, timeout: Duration) -> Result<()> {
        self.window.flush(timeout)
    }

    fn mapped(&self) -> Option<Address> {
        self.window.mapped()
    }
}
