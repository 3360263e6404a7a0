//! Growing a block pool ahead of time.

use super::BlockPool;
use crate::error::{Result, byte_count};
use crate::pool::engine::Want;

impl BlockPool {
    /// Makes sure that the pool has `blocks` blocks, those that are out included, so that holding
    /// that many at once needs no driver call.
    ///
    /// It adds as few segments as the domains' largest registration and
    /// [`blocks_per_segment`](super::BlockPoolBuilder::blocks_per_segment) allow.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `blocks` is above the quota,
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if a budget or the driver is short, and
    /// [`Error::Refused`](crate::Error::Refused) if a required domain will not register them. No
    /// segment is added then.
    pub fn warm_up(&self, blocks: usize) -> Result<()> {
        let size = byte_count(blocks, self.stride)?;
        if size > 0 {
            self.engine.alloc_patiently(&Want::reserve(size, 1))?;
        }
        Ok(())
    }
}
