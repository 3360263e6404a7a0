//! Pinning host memory that the driver did not allocate.

use super::context::Context;
use crate::error::Result;
use crate::memory::{Address, MemoryType, Span};
use crate::region::{Access, Domain, Registration};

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
        Ok(Box::new(Pin { context: self.context, address }))
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }
}

#[derive(Debug)]
struct Pin {
    context: &'static Context,
    /// The start of what we pinned, if anything.
    address: Option<Address>,
}

impl Registration for Pin {
    fn key(&self) -> &[u8] {
        &[]
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        let Some(address) = self.address else { return Ok(()) };
        // SAFETY: we pinned this range, and this consumes the only record of it.
        self.context.call(|driver| unsafe { driver.unregister_host(address) })
    }
}
