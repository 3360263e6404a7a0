//! A reserved range that leaves its driver alone once that has shut down.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{Address, Reservation, Source};

pub(in crate::pool) struct Reserved {
    source: Arc<dyn Source>,
    pub(in crate::pool) address: Address,
    /// `None` only while it is dropped.
    range: Option<Box<dyn Reservation>>,
}

impl Reserved {
    pub(in crate::pool) fn new(source: &Arc<dyn Source>, size: usize, page: usize) -> Result<Self> {
        if !source.is_alive() {
            return Err(Error::ShutDown);
        }
        let range = source.reserve(size, page)?;
        Ok(Self { source: Arc::clone(source), address: range.address(), range: Some(range) })
    }

    /// The range, for a call that reaches the driver.
    pub(in crate::pool) fn live(&self) -> Result<&dyn Reservation> {
        self.range.as_deref().filter(|_| self.source.is_alive()).ok_or(Error::ShutDown)
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        if !self.source.is_alive() {
            // Their destructors could call the driver.
            std::mem::forget((self.range.take(), Arc::clone(&self.source)));
        }
    }
}
