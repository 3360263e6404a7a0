//! The owner's side: the loans that other processes may map.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::Source;
use crate::region::Descriptor;
use crate::stream::Fence;

/// Hands the loans of one pool to the processes that ask for them.
#[derive(Debug)]
pub(crate) enum Exporter {}

impl Exporter {
    pub(crate) fn start(_source: &Arc<dyn Source>) -> Result<Self> {
        Err(Error::Unsupported("sharing between processes".into()))
    }

    /// Lets other processes map a loan until `ticket` settles. Returns the descriptor with the key for
    /// that, and a fence that passes once the ticket is completed and every mapping has ended.
    ///
    /// # Safety
    ///
    /// The descriptor's bytes are the source's, and stay mapped until that fence has passed.
    pub(crate) unsafe fn offer(
        &self,
        _: Descriptor,
        _ticket: Fence,
    ) -> Result<(Descriptor, Fence)> {
        match *self {}
    }

    /// The mappings of one loan.
    pub(crate) fn mappings_of(&self, _: &Descriptor) -> usize {
        match *self {}
    }

    /// The mappings of all loans.
    pub(crate) fn mappings(&self) -> usize {
        match *self {}
    }

    /// Ends its thread, and lets go of the source.
    pub(crate) fn stop(&self) {
        match *self {}
    }
}
