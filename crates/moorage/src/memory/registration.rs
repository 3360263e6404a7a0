//! What a transport implements to register memory.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

use super::access::Access;
use super::{MemoryType, Span};
use crate::error::{Error, Result};

/// Something with which memory is registered: a network card, a ring, a GPU's copy engines.
///
/// Any thread may call it, and any call may block.
///
/// # Safety
///
/// Registering leaves the bytes as they are. Nothing reaches them through a registration after
/// it was deregistered. `name` always gives the same answer.
///
/// The domain answers for each [`Registration`] that it gives: its key opens that span alone, with
/// no rights beyond those asked for where the transport has rights, and `deregister` and `revoke`
/// succeed only once the registration has ended.
pub unsafe trait Domain: Send + Sync + Debug {
    /// The name under which descriptors carry its keys. It means the same in another process,
    /// and is 1 to 255 bytes long.
    fn name(&self) -> &str;

    /// Whether it can register memory of this type.
    fn supports(&self, memory: MemoryType) -> bool;

    /// The most bytes in one registration.
    fn max_registration(&self) -> usize {
        usize::MAX
    }

    /// Whether registrations may overlap, and each is used only through its own handle or key.
    ///
    /// A pool of pages then packs as if it had no domain, and replaces a registration that nobody was
    /// given when it needs to. Say no if the transport finds registrations by address.
    fn allows_overlap(&self) -> bool {
        false
    }

    /// Registers a span, which is not empty, is of a supported type and is within the maximum.
    ///
    /// Running out of keys or of lockable memory must be an error for which
    /// [`is_exhaustion`](crate::Error::is_exhaustion) holds, or nobody will evict and retry.
    ///
    /// # Safety
    ///
    /// The span is mapped. With remote rights, peers that hold the key can use them at any time.
    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>>;

    /// Whether the driver still runs. Once it does not, Moorage leaks rather than call it.
    fn is_alive(&self) -> bool {
        true
    }
}

/// One span's handle in one [`Domain`]. Downcast it for the transport's own values.
///
/// Dropping it without [`deregister`](Self::deregister) leaves the span registered.
pub trait Registration: Any + Send + Sync + Debug {
    /// What a peer needs to reach the span; empty if the domain has no peers.
    fn key(&self) -> &[u8];

    /// Ends the registration. If that fails, the memory's owner never releases it.
    fn deregister(self: Box<Self>) -> Result<()>;

    /// Whether it has [`revoke`](Self::revoke). Without that, its pool cannot sleep while a buffer
    /// that has given out this object lives.
    fn is_revocable(&self) -> bool {
        false
    }

    /// Ends the registration as `deregister` does, while others may still borrow the object.
    ///
    /// Moorage calls one of the two, once. Afterwards every safe method still works, and gives the
    /// values that it gave before, which the transport now refuses, except that a pointer to a freed
    /// handle becomes null. A second call does nothing.
    fn revoke(&self) -> Result<()> {
        Err(Error::Unsupported("this registration ends only with its object".into()))
    }
}

/// The registration that comes with memory which a transport allocated. It ends when the
/// allocation is released, so a region uses it and never deregisters it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Adopted {
    /// The domain that it belongs to.
    pub domain: Arc<dyn Domain>,
    /// The remote rights that its key gives.
    pub access: Access,
    /// The handle.
    pub registration: Box<dyn Registration>,
}

impl Adopted {
    /// A handle of `domain`, whose key gives `access`.
    pub fn new(
        domain: Arc<dyn Domain>,
        access: Access,
        registration: Box<dyn Registration>,
    ) -> Self {
        Self { domain, access, registration }
    }
}
