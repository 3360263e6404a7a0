//! Pinning host memory that the driver did not allocate.

use std::sync::Mutex;

use super::context::Context;
use crate::error::Result;
use crate::memory::{Address, MemoryType, Span};
use crate::region::{Access, Domain, Registration};
use crate::sync::lock;

#[derive(Debug)]
pub(super) struct HostDomain {
    context: &'static Context,
    name: String,
}

impl HostDomain {
    pub(super) fn new(context: &'static Context) -> Self {
        Self { context, name: context.vendor.to_string() }
    }
}

// SAFETY: pinning leaves the bytes alone, and only work that the owner enqueues reaches them.
unsafe impl Domain for HostDomain {
    fn name(&self) -> &str {
        &self.name
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory.is_host()
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Box<dyn Registration>> {
        // The driver's own pinned memory needs nothing, and it would refuse to pin it again.
        let address = (span.memory.vendor != self.context.vendor).then_some(span.address);
        self.context.acquire(span.len, |driver| {
            // SAFETY: the caller vouches that the span is mapped.
            address.map_or(Ok(()), |address| unsafe { driver.register_host(address, span.len) })
        })?;
        Ok(Box::new(Pin { context: self.context, address: Mutex::new(address) }))
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }
}

#[derive(Debug)]
struct Pin {
    context: &'static Context,
    /// The start of what we pinned, for as long as it is pinned.
    address: Mutex<Option<Address>>,
}

impl Registration for Pin {
    fn key(&self) -> &[u8] {
        &[]
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> Result<()> {
        let mut pinned = lock(&self.address);
        let Some(address) = *pinned else { return Ok(()) };
        // SAFETY: we pinned this range, and forget it under the same lock once it is unpinned.
        self.context.call(|driver| unsafe { driver.unregister_host(address) })?;
        *pinned = None;
        Ok(())
    }
}
