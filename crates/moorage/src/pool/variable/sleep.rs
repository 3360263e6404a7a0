//! Putting a pool to sleep, and waking it.

use super::Pool;
use crate::error::{Error, Result};
use crate::stream::{Activity, Entered, Fence, Stream};

/// What becomes of a pool's bytes while it [sleeps](Pool::suspend).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Contents<'a> {
    /// They are lost. After waking, each buffer has unspecified contents.
    Discard,
    /// They are copied out, and back when the pool wakes.
    Keep {
        /// The pool that holds them meanwhile, usually one of pinned memory, and not one that can sleep.
        /// Its buffers are dropped after waking, so it serves the next sleep with no driver call unless
        /// you trim it.
        store: &'a Pool,
        /// The stream that makes both copies. It must still be usable when the pool wakes, unless that is
        /// by [`resume_on`](Pool::resume_on).
        stream: &'a Stream,
    },
}

impl Pool {
    /// Ends the pool's keys and gives all its memory back to the driver, but keeps its addresses.
    /// Returns the bytes that went back. The pool must be
    /// [`suspendable`](crate::pool::PoolBuilder::suspendable).
    ///
    /// It first waits for the streams that have work on its buffers, for at most the pool's
    /// [patience](crate::pool::PoolBuilder::patience). From then until [`resume`](Self::resume), buffers
    /// may be dropped, and any use or allocation gives [`Error::Suspended`].
    ///
    /// ```
    /// use moorage::{Error, Kind, Pool, backend::sim::Sim, pool::Contents};
    ///
    /// let gpu = Sim::new();
    /// let pool = Pool::builder(gpu.source(Kind::Device)?).suspendable().build()?;
    /// let (store, stream) = (Pool::builder(gpu.source(Kind::Pinned)?).build()?, gpu.stream()?);
    /// let mut weights = pool.alloc(1 << 20)?;
    /// weights.fill(7, &stream)?;
    ///
    /// pool.suspend(Contents::Keep { store: &store, stream: &stream })?;
    /// assert_eq!((pool.reserved(), weights.fill(0, &stream)), (0, Err(Error::Suspended)));
    ///
    /// pool.resume()?;
    /// let mut first = [0];
    /// weights.download(0, &mut first, &stream)?;
    /// assert_eq!(first, [7]);
    /// # Ok::<(), moorage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// After these the pool is as it was, though perhaps trimmed:
    ///
    /// - [`Error::CannotSuspend`] counts the loans, mappings and guards that are in the way.
    /// - [`Error::Timeout`] if streams are still busy, and a stream's own error if it has failed.
    /// - [`Error::Busy`] while a stream that it must wait for is capturing a graph.
    /// - The store's error if it has no room, and the stream's if the copy fails.
    /// - [`Error::Suspended`] if the pool is asleep already.
    /// - [`Error::Invalid`] if the store can sleep too.
    /// - [`Error::Unsupported`] if the pool is not `suspendable`, and for memory that the CPU can reach.
    ///   That takes [`suspend_unchecked`](Self::suspend_unchecked).
    ///
    /// If a domain or the driver will not let go of something, the pool sleeps all the same, and the error
    /// is theirs. That memory stays among the reserved bytes.
    pub fn suspend(&self, contents: Contents) -> Result<usize> {
        let memory = self.memory_type();
        if memory.is_cpu_accessible() {
            return Err(Error::Unsupported(format!(
                "slices of {memory} memory may be alive, so only `suspend_unchecked` can put it to sleep"
            )));
        }
        // SAFETY: the CPU cannot reach the memory.
        unsafe { self.suspend_unchecked(contents) }
    }

    /// As [`suspend`](Self::suspend), for any memory.
    ///
    /// # Safety
    ///
    /// A slice borrows its buffer and not the pool, so the compiler cannot check this: from this call
    /// until the pool has woken, no reference into its memory is alive, and the CPU does not touch it.
    /// That goes for other threads, for a host stream's fills and copies, and for what holds on to a slice,
    /// such as `Bytes`.
    pub unsafe fn suspend_unchecked(&self, contents: Contents) -> Result<usize> {
        let keep = match contents {
            Contents::Discard => None,
            Contents::Keep { store, stream } => Some((&store.engine, stream)),
        };
        // SAFETY: the caller's promise.
        unsafe { self.engine.suspend(keep) }
    }

    /// Maps memory at the addresses that the pool still needs, copies back what was kept, and registers
    /// it with new keys. It does nothing if the pool is awake.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if a limit, the driver or a domain has no room, even after its rivals have
    /// given back what they have idle. [`Error::Timeout`] if the stream that is to copy back stays busy.
    /// After any error the pool is still asleep, with its contents, and this can be tried again. Only a
    /// stream that fails during the copy back bars that for good, since it may still write.
    pub fn resume(&self) -> Result<()> {
        self.engine.resume(None)
    }

    /// As [`resume`](Self::resume), with another stream for the copy back, as when the first has failed.
    pub fn resume_on(&self, stream: &Stream) -> Result<()> {
        self.engine.resume(Some(stream))
    }

    pub(crate) fn can_sleep(&self) -> bool {
        self.engine.settings().activity.is_some()
    }

    /// Counts as an open guard until it is dropped. `None` if the pool cannot sleep.
    pub(crate) fn stay_awake(&self) -> Result<Option<Entered>> {
        self.engine.settings().activity.as_ref().map(Activity::enter).transpose()
    }

    /// Notes work on its memory that no buffer's fences show.
    pub(crate) fn stay_awake_until(&self, fence: &Fence) {
        self.engine.settings().activity.iter().for_each(|activity| activity.note(fence.clone()));
    }

    /// Whether it is asleep, or on its way there. One load.
    pub fn is_suspended(&self) -> bool {
        self.engine.check_awake().is_err()
    }
}
