//! A buffer that many may read, and nobody may write.

use std::borrow::Borrow;
use std::ops::Deref;
use std::sync::Arc;

use super::lending::Lending;
use super::{Buffer, Unfinished};
use crate::error::{Error, Rejected, Result};
use crate::region::{Access, Descriptor};
use crate::stream::{FenceSet, Ticket, Touch};

/// A read-only [`Buffer`] with any number of holders. Clones are the same buffer.
///
/// Streams, peers and the CPU read it side by side. Each waits only for the last write, and none for
/// another. When the last holder drops it, its bytes go back to the pool behind all of them.
///
/// ```
/// use moorage::{Kind, Pool, backend::sim::Sim};
///
/// let gpu = Sim::new();
/// let (pool, stream) = (Pool::builder(gpu.source(Kind::Pinned)?).build()?, gpu.stream()?);
/// let mut block = pool.alloc(4096)?;
/// block.fill(7, &stream)?;
/// let prefix = block.freeze();
/// let shared = prefix.clone();
/// assert_eq!(shared.as_slice()?[0], 7);
/// let prefix = prefix.thaw().unwrap_err().value;
/// drop(shared);
/// prefix.thaw()?.fill(8, &stream)?;
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Frozen(Arc<Buffer>);

impl Buffer {
    /// Makes it read-only and shared. It does not block, and records an event if the last write has
    /// none yet.
    pub fn freeze(mut self) -> Frozen {
        self.lease.uses.record_before(Touch::Read);
        Frozen(Arc::new(self))
    }
}

impl Frozen {
    /// Gives the buffer to its last holder. It does not block: the next write waits for the reads
    /// and the loans that have not ended.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while it has other holders.
    pub fn thaw(self) -> Result<Buffer, Rejected<Frozen>> {
        let cause = Error::Busy("other holders of the frozen buffer");
        Arc::try_unwrap(self.0).map_err(|shared| Rejected { value: Self(shared), cause })
    }

    /// How many clones of it there are, this one included.
    pub fn holders(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// Blocks until the last write has finished, and lends it out for [`Access::REMOTE_READ`].
    ///
    /// The loan is not a holder. Until its ticket is completed, the bytes are neither written nor
    /// reused, and the keys stay. To lend many at once, use a [`Batch`](super::Batch).
    pub fn lend(&self) -> Result<(Descriptor, Ticket)> {
        self.lend_when_written(Unfinished::Await)
    }

    /// As [`lend`](Self::lend), but gives [`Error::Busy`] rather than block.
    pub fn try_lend(&self) -> Result<(Descriptor, Ticket)> {
        self.lend_when_written(Unfinished::Refuse)
    }

    /// As [`lend`](Self::lend), but a task sleeps until the write has finished.
    pub async fn lend_async(&self) -> Result<(Descriptor, Ticket)> {
        self.await_writes().await?;
        self.lend()
    }

    fn lend_when_written(&self, unfinished: Unfinished) -> Result<(Descriptor, Ticket)> {
        let mut lending = Lending::new(self.len());
        lending.enter(self)?;
        let describe = |access| Ok(self.describe_until(lending.fence(), access)?.0);
        let descriptor = self.describe_loan(Access::REMOTE_READ, describe)?;
        // SAFETY: the buffer is held until that fence has passed, or else nobody learns of the offer.
        let (descriptor, fence) = unsafe { self.offer(descriptor, lending.fence()) }?;
        let mut writes = FenceSet::default();
        self.lease.uses.hold_read(&fence, &mut writes)?;
        unfinished.settle_all(&writes)?;
        self.lease.engine.note_loan(lending.fence(), &fence, self.len());
        Ok((descriptor, lending.begin(&fence)))
    }
}

impl Deref for Frozen {
    type Target = Buffer;

    #[inline]
    fn deref(&self) -> &Buffer {
        &self.0
    }
}

impl Borrow<Buffer> for Frozen {
    #[inline]
    fn borrow(&self) -> &Buffer {
        self
    }
}

/// For the results of look-ups in a map.
impl Borrow<Buffer> for &Frozen {
    fn borrow(&self) -> &Buffer {
        &self.0
    }
}
