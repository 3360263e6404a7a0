//! Registering memory with UCX.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::NAME;
use super::context::Mapping;
use super::worker::Worker;
use crate::backend::ending::Ending;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::region::{Access, Domain, Registration};

#[derive(Debug)]
pub(super) struct UcxDomain(pub(super) Arc<Worker>);

// SAFETY: `ucp_mem_map` leaves the bytes alone, and the name is a constant. After `ucp_mem_unmap`
// no request of ours uses the handle. With UCX's caches off a card refuses the key from then on,
// and on other transports a peer's unsafe put or get is no longer allowed.
unsafe impl Domain for UcxDomain {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, memory: MemoryType) -> bool {
        self.0.memory_type(memory).is_ok()
    }

    fn allows_overlap(&self) -> bool {
        self.0.allows_overlap
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        if span.len == 0 || span.address.0 == 0 {
            return Err(Error::invalid("span", "it is empty, or starts at address 0"));
        }
        let memory_type = self.0.memory_type(span.memory)?;
        let mut state = self.0.lock()?;
        let _current = state.prepare_to_register(span.memory)?;
        // SAFETY: the caller vouches that the span is mapped.
        let (mapping, key) =
            unsafe { state.context.map(Some(span.address), span.len, memory_type, access) }?;
        Ok(Box::new(UcxRegistration::new(Some(self.0.clone()), mapping, key)))
    }
}

/// What a [`Registration`] of [`Ucx::domain`](super::Ucx::domain) downcasts to.
#[derive(Debug)]
pub struct UcxRegistration {
    /// `None` if the handle belongs to an allocation, whose release ends it.
    worker: Option<Arc<Worker>>,
    mapping: Mapping,
    key: Box<[u8]>,
    ending: Ending,
}

impl UcxRegistration {
    pub(super) fn new(worker: Option<Arc<Worker>>, mapping: Mapping, key: Box<[u8]>) -> Self {
        Self { worker, mapping, key, ending: Ending::default() }
    }

    /// The `ucp_mem_h`, for the `memh` of your own requests on the same context. It is valid until
    /// the memory is deregistered or released. Do not unmap it.
    ///
    /// It is null once the registration is [revoked](Registration::revoke), as when its pool sleeps.
    pub fn as_raw(&self) -> *mut c_void {
        if self.ending.has_ended() { ptr::null_mut() } else { self.mapping.handle.as_ptr() }
    }
}

impl Registration for UcxRegistration {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        self.worker.is_some()
    }

    fn revoke(&self) -> Result<()> {
        let Some(worker) = &self.worker else {
            return Err(Error::invalid("registration", "it ends when its allocation is released"));
        };
        // SAFETY: the mapping is of the caller's bytes on this worker, and no earlier call ended it.
        self.ending.once(|| unsafe { worker.deregister(self.mapping) })
    }
}
