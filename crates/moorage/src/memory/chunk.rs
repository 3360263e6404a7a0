//! The unit of allocation, registration and release.

use std::sync::Arc;

use super::registration::Adopted;
use super::{Allocation, Source, Span};
use crate::error::{Error, Result, check_alignment, round_up};
use crate::process::Origin;

/// One allocation from a [`Source`]. Dropping it releases the memory, which may block.
#[derive(Debug)]
pub struct Chunk {
    span: Span,
    /// `None` only once released.
    held: Option<(Arc<dyn Source>, Allocation)>,
    origin: Origin,
}

impl Chunk {
    /// Allocates at least `size` bytes, rounded up to the source's granularity. Calls the driver.
    pub fn new(source: Arc<dyn Source>, size: usize, alignment: usize) -> Result<Self> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "a chunk cannot be empty"));
        }
        if !source.is_alive() {
            return Err(Error::ShutDown);
        }
        let len = round_up(size, source.granularity())?;
        let allocation = source.allocate(len, alignment)?;
        let span = Span { address: allocation.address, len, memory: source.memory_type() };
        Ok(Self { span, held: Some((source, allocation)), origin: Origin::here() })
    }

    /// Its bytes.
    pub fn span(&self) -> Span {
        self.span
    }

    /// The registration that came with the memory, if a transport allocated it.
    pub(crate) fn adopted(&self) -> Option<&Adopted> {
        self.held.as_ref()?.1.registration.as_ref()
    }

    /// Releases the memory as dropping would, but reports a failure.
    pub fn release(mut self) -> Result<()> {
        self.release_once()
    }

    fn release_once(&mut self) -> Result<()> {
        let Some((source, allocation)) = self.held.take() else { return Ok(()) };
        if !self.origin.is_here() || !source.is_alive() {
            // Their destructors could call the driver too.
            std::mem::forget((source, allocation));
            return self.origin.check().and(Err(Error::ShutDown));
        }
        // SAFETY: the allocation came from this source and was just taken, so this is its only
        // release. A chunk gives out no references to its bytes.
        unsafe { source.release(allocation) }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        let _ = self.release_once();
    }
}
