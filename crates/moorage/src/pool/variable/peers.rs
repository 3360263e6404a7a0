//! Letting other GPUs into a pool's memory.

use super::Pool;
use crate::error::Result;
use crate::memory::MemoryType;

impl Pool {
    /// Lets another GPU's streams use every buffer of the pool, live ones and later ones.
    ///
    /// `peer` is a `&Gpu`, or a memory type of that GPU. It calls the driver, in time that is linear
    /// in the pool's pages, and cannot be undone. Memory that the CPU can reach needs no grant.
    ///
    /// ```
    /// use moorage::{Kind, Pool, backend::sim::Sim};
    ///
    /// let (gpu, peer) = (Sim::new(), Sim::new());
    /// let (pool, stream) = (Pool::builder(gpu.source(Kind::Device)?).build()?, peer.stream()?);
    /// let buffer = pool.alloc(4096)?;
    /// assert!(buffer.read_on(&stream).is_err());
    /// pool.grant_access(&peer)?;
    /// let _for_a_kernel_of_the_peer: *const f32 = buffer.read_on(&stream)?.as_ptr();
    /// # Ok::<(), moorage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`](crate::Error::Unsupported) if the peer has another driver, or no path
    /// to this GPU. After any error the pool is as it was.
    pub fn grant_access(&self, peer: impl Into<MemoryType>) -> Result<()> {
        self.engine.grant_access(peer.into())
    }
}
