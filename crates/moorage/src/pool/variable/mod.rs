//! The pool that serves any size.

mod keys;
mod peers;
mod sleep;

use std::fmt;
use std::sync::Arc;

pub use self::keys::{Extent, KeyChanges, KeyWatch};
pub use self::sleep::Contents;
use super::buffer::Buffer;
use super::builder::PoolBuilder;
use super::census::Census;
use super::engine::{Engine, OpenPool, Want};
use super::request::Request;
use super::stats::Stats;
use crate::error::{Result, check_alignment, round_up};
use crate::memory::{MemoryType, Source};
use crate::size::ByteSize;
use crate::stream::Stream;

/// Hands out buffers of any size from one source, and reuses each only when that is safe.
///
/// Clones are the same pool, and any thread may use it. Dropping the last one waits a while for
/// pending streams and releases what is idle. Buffers may outlive it.
///
/// ```
/// use moorage::{Kind, Pool, backend::host::Host};
///
/// let pool = Pool::builder(Host::source(Kind::Host)?).limit("64MiB".parse()?).build()?;
/// let mut buffer = pool.alloc(4096)?;
/// buffer.as_mut_slice()?.fill(7);
/// let address = buffer.address();
/// drop(buffer);
/// assert_eq!(pool.alloc(4096)?.address(), address);
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool {
    pub(super) engine: Arc<Engine>,
    unit_shift: u32,
    _open: Arc<OpenPool>,
}

impl Pool {
    /// Starts to describe a pool of `source`'s memory.
    pub fn builder(source: Arc<dyn Source>) -> PoolBuilder {
        PoolBuilder::new(source)
    }

    pub(super) fn new((engine, open): (Arc<Engine>, Arc<OpenPool>)) -> Self {
        Self { unit_shift: engine.settings().alignment.ilog2(), engine, _open: open }
    }

    /// `len` bytes that nothing else uses, with unspecified contents.
    ///
    /// Constant time and no driver call once warm. When memory is short it queues behind earlier
    /// requests, and may block for the pool's [patience](PoolBuilder::patience).
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if there is still no room after waiting. Its
    /// fields say why. [`Error::Refused`](crate::Error::Refused) if a required domain will not register
    /// the bytes, and [`Error::Suspended`](crate::Error::Suspended) while the pool sleeps.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.buffer(len, 1, None)
    }

    /// As [`alloc`](Self::alloc), or `None` at the pool's limit. It may grow the pool, but waits for no
    /// stream or ticket, and takes no bytes that an earlier request is waiting for.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if a budget or the driver is short, or if `len`
    /// is above the limit, so that it could never fit.
    pub fn try_alloc(&self, len: usize) -> Result<Option<Buffer>> {
        Ok(self.engine.try_alloc(len, None)?.map(Buffer::new))
    }

    /// As [`try_alloc`](Self::try_alloc), for use on `stream` as in [`alloc_on`](Self::alloc_on).
    pub fn try_alloc_on(&self, len: usize, stream: &Stream) -> Result<Option<Buffer>> {
        let alloc = |on: &_| Ok(Vec::from_iter(self.engine.try_alloc(len, Some(on))?));
        Ok(self.engine.alloc_in_order(stream, alloc)?.pop().map(Buffer::new))
    }

    /// As [`alloc`](Self::alloc), if the thread's cache or the pool's free space has the bytes at hand.
    /// It never waits, and calls no driver and no domain. `None` says nothing about the pool.
    #[inline]
    #[doc(hidden)]
    pub fn alloc_if_warm(&self, len: usize) -> Option<Buffer> {
        self.engine.alloc_if_warm(len, self.unit_shift).map(Buffer::new)
    }

    /// As [`alloc`](Self::alloc), but it may reuse bytes whose unfinished work is on `stream`, or
    /// is work that `stream` has [waited for](Stream::wait). The buffer inherits those fences, so
    /// using it anywhere else is still safe.
    ///
    /// While `stream` captures a graph, the buffer is a *temporary*: it may lie on the bytes of those
    /// that the capture has dropped, which each launch overwrites. See [`Request::lasting`]. To find
    /// that out it asks the driver, on the streams whose uses do.
    #[inline(always)]
    pub fn alloc_on(&self, len: usize, stream: &Stream) -> Result<Buffer> {
        if stream.is_plain() {
            self.buffer(len, 1, Some(stream))
        } else {
            self.checked(len, 1, stream)
        }
    }

    /// Allocates with an alignment, a stream or zeroed contents.
    ///
    /// # Errors
    ///
    /// Those of [`alloc`](Self::alloc), and [`Error::Alignment`](crate::Error::Alignment) for one that
    /// is no power of two. Zeroing fails with
    /// [`Error::NotCpuAccessible`](crate::Error::NotCpuAccessible) if the memory needs a stream and the
    /// request has none. With a stream it can fail as [`Buffer::fill`] does.
    #[inline(always)]
    pub fn alloc_with(&self, request: Request) -> Result<Buffer> {
        let Request { len, alignment, stream, zeroed, lasting } = request;
        check_alignment(alignment)?;
        stream.map_or(Ok(()), Stream::check)?;
        let mut buffer = match stream {
            Some(stream) if !lasting && !stream.is_plain() => self.checked(len, alignment, stream),
            _ => self.buffer(len, alignment, stream),
        }?;
        if zeroed {
            zero(&mut buffer, stream)?;
        }
        Ok(buffer)
    }

    /// For a stream that may have failed, or be capturing.
    #[inline(never)]
    fn checked(&self, len: usize, alignment: usize, stream: &Stream) -> Result<Buffer> {
        let alloc = |on: &_| self.engine.alloc(len, alignment, Some(on), self.unit_shift);
        self.engine.alloc_in_order(stream, alloc).map(Buffer::new)
    }

    #[inline(always)]
    fn buffer(&self, len: usize, alignment: usize, stream: Option<&Stream>) -> Result<Buffer> {
        let stream = stream.map(|stream| &stream.timeline);
        self.engine.alloc(len, alignment, stream, self.unit_shift).map(Buffer::new)
    }

    /// Makes sure that a run of `size` bytes is free, so that requests up to that total need no
    /// driver call. Fails as an allocation of that size would. Above a domain's largest registration it
    /// makes several segments or [extents](Extent) instead.
    pub fn warm_up(&self, size: ByteSize) -> Result<()> {
        let alignment = self.engine.settings().alignment;
        let size = round_up(size.0, alignment)?;
        if size > 0 {
            self.engine.alloc_patiently(&Want::reserve(size, alignment))?;
        }
        Ok(())
    }

    /// Gives all idle memory back to the driver, from every thread's cache too, and returns its size.
    /// It does not wait for pending memory, though the driver may block.
    ///
    /// # Errors
    ///
    /// The driver's or a domain's, if it will not let go of some memory. That memory is quarantined,
    /// and still counts as reserved. The rest goes back all the same.
    #[doc(alias = "empty_cache")]
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(ByteSize(0))
    }

    /// As [`trim`](Self::trim), but stops once no more than `keep` is reserved.
    pub fn trim_to(&self, keep: ByteSize) -> Result<usize> {
        self.engine.trim(keep.0)
    }

    /// The most that it may reserve, if it has a limit of its own.
    pub fn limit(&self) -> Option<usize> {
        self.engine.limit()
    }

    /// Changes its limit, and returns the bytes that went back to the driver. `ByteSize(usize::MAX)` is
    /// no limit.
    ///
    /// What is idle above the new limit goes back at once. No live buffer is taken, so the pool may stay
    /// above it for a while. What is dropped meanwhile goes back at the next request, [`trim`](Self::trim)
    /// or [`collect`](crate::collect), and the pool does not grow.
    ///
    /// # Errors
    ///
    /// As for `trim`. The limit is changed all the same.
    pub fn set_limit(&self, limit: ByteSize) -> Result<usize> {
        self.engine.set_limit(limit.0)
    }

    /// The bytes that it holds from the driver. One load.
    pub fn reserved(&self) -> usize {
        self.engine.reserved()
    }

    /// Its figures. It calls no driver. Linear in the cached blocks, and in the holes while streams
    /// still have work on free bytes.
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// What holds its memory. It costs as much as [`stats`](Self::stats), and is also linear in the
    /// pending blocks and the loans.
    pub fn census(&self) -> Census {
        self.engine.census()
    }

    /// Starts [`Stats::peak_live`] and [`Stats::peak_reserved`] afresh, from what it has now.
    pub fn reset_peaks(&self) {
        self.engine.reset_peaks();
    }

    /// Writes the latest frees to its [trace](PoolBuilder::trace). Each allocation writes too, and so
    /// does dropping the pool.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if this write or an earlier one has failed. The pool
    /// goes on working, but writes no more of the trace, and later calls give the same error.
    pub fn flush_trace(&self) -> Result<()> {
        self.engine.flush_trace()
    }

    /// The memory that it hands out.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.engine.settings().memory
    }
}

fn zero(buffer: &mut Buffer, stream: Option<&Stream>) -> Result<()> {
    match stream {
        Some(stream) => buffer.fill(0, stream),
        None => buffer.as_mut_slice().map(|bytes| bytes.fill(0)),
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("memory", &self.engine.settings().memory)
            .field("reserved", &self.engine.reserved())
            .finish_non_exhaustive()
    }
}
