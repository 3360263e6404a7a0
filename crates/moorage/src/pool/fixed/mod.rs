//! The pool that serves one size.

mod adopted;
mod batch;
mod builder;
mod initialiser;
mod peers;
mod staging;
mod waiting;
mod warm_up;

use std::fmt;
use std::sync::Arc;

pub use self::batch::AcquireBatch;
pub use self::builder::BlockPoolBuilder;
use self::initialiser::Initialiser;
pub use self::waiting::Acquire;
use super::buffer::Buffer;
use super::cache::UNCACHED;
use super::census::Census;
use super::engine::{Engine, Leased, OpenPool, Refusal, Wait, Want};
use super::growth::Shortage;
use super::heap::Need;
use super::stats::Stats;
use crate::error::Result;
use crate::memory::{MemoryType, Source, Span};
use crate::size::ByteSize;
use crate::stream::{Stream, Timeline};

/// The one size class of a block pool.
const CLASS: usize = 0;

/// Hands out [`Buffer`]s of one size, under the same rules as a [`Pool`](super::Pool).
///
/// It keeps nothing inside the blocks, so it serves any memory type. Clones are the same pool.
///
/// ```
/// use moorage::{Kind, backend::host::Host, pool::BlockPool};
///
/// let pool = BlockPool::builder(Host::source(Kind::Host)?, 8192).quota(1).build()?;
/// let block = pool.acquire()?;
/// assert!(pool.try_acquire()?.is_none());
/// drop(block);
/// assert!(pool.try_acquire()?.is_some());
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone)]
pub struct BlockPool {
    pub(super) engine: Arc<Engine>,
    len: usize,
    stride: usize,
    quota: usize,
    /// From a segment's start to its first block.
    lead: usize,
    /// What the size of a segment is rounded up to.
    granularity: usize,
    /// Where its blocks lie, if it adopted its memory. There are `quota` of them.
    store: Option<Span>,
    initialiser: Option<Arc<Initialiser>>,
    _open: Arc<OpenPool>,
}

impl BlockPool {
    /// Starts to describe a pool of blocks of `len` bytes.
    pub fn builder(source: Arc<dyn Source>, len: usize) -> BlockPoolBuilder {
        BlockPoolBuilder::new(source, len)
    }

    /// A block, as [`Pool::alloc`](super::Pool::alloc) would give it. At the quota it waits a while for
    /// streams and tickets, but not for other holders.
    ///
    /// # Errors
    ///
    /// Those of [`Pool::alloc`](super::Pool::alloc), so a quota that stays full gives
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory). To wait for other holders, use
    /// [`acquire_timeout`](Self::acquire_timeout). If the [initialiser](BlockPoolBuilder::initialiser)
    /// fails, its error is returned and the block goes back to the pool.
    #[inline(always)]
    pub fn acquire(&self) -> Result<Buffer> {
        self.cached(None).map_or_else(|| self.acquire_uncached(None), Ok)
    }

    /// As [`acquire`](Self::acquire), but it may reuse a block on which `stream` still has work.
    #[inline(always)]
    pub fn acquire_on(&self, stream: &Stream) -> Result<Buffer> {
        if !stream.is_plain() {
            return self.acquire_checked(stream);
        }
        let stream = Some(&stream.timeline);
        self.cached(stream).map_or_else(|| self.acquire_uncached(stream), Ok)
    }

    /// For a stream that may have failed, or be capturing.
    #[inline(never)]
    fn acquire_checked(&self, stream: &Stream) -> Result<Buffer> {
        let acquire = |on: &Arc<Timeline>| {
            self.cached(Some(on)).map_or_else(|| self.acquire_uncached(Some(on)), Ok)
        };
        // What an initialiser wrote must last, so its blocks are never temporaries.
        if self.initialiser.is_some() {
            return stream.check().and_then(|()| acquire(&stream.timeline));
        }
        self.engine.alloc_in_order(stream, |on| Ok(acquire(on)?.lease)).map(Buffer::new)
    }

    /// A block, or `None` at the quota. It may grow the pool, but waits for no stream or holder, and
    /// takes no block that an earlier request is waiting for.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`](crate::Error::OutOfMemory) if a budget or the driver is short: only the
    /// quota gives `None`. Otherwise as for [`acquire`](Self::acquire).
    #[inline(always)]
    pub fn try_acquire(&self) -> Result<Option<Buffer>> {
        self.cached(None).map_or_else(|| self.acquire_or_none(), |block| Ok(Some(block)))
    }

    /// As [`try_acquire`](Self::try_acquire), but it may reuse a block on which `stream` still has work.
    pub fn try_acquire_on(&self, stream: &Stream) -> Result<Option<Buffer>> {
        match self.cached_on(stream) {
            None => Ok(self.try_acquire_batch_on(1, stream)?.and_then(|mut it| it.pop())),
            block => Ok(block),
        }
    }

    fn cached_on(&self, stream: &Stream) -> Option<Buffer> {
        stream.is_plain().then(|| self.cached(Some(&stream.timeline)))?
    }

    #[inline(always)]
    fn cached(&self, stream: Option<&Arc<Timeline>>) -> Option<Buffer> {
        self.engine.pop_cached(self.len, CLASS, 1, stream).map(Buffer::new)
    }

    fn want<'a>(&self, stream: Option<&'a Arc<Timeline>>) -> Want<'a> {
        let need = Need { size: self.stride, alignment: 1, stream, is_reserve: false };
        // A block that a cancelled request never prepared must not go to a cache.
        let class = if self.initialiser.is_some() { UNCACHED } else { CLASS };
        Want { need, len: self.len, class, count: 1 }
    }

    #[inline(never)]
    fn acquire_uncached(&self, stream: Option<&Arc<Timeline>>) -> Result<Buffer> {
        self.prepare(self.engine.alloc_patiently(&self.want(stream))?)
    }

    #[inline(never)]
    fn acquire_or_none(&self) -> Result<Option<Buffer>> {
        let want = self.want(None);
        let cold = || self.engine.alloc_cold(&want, Wait::Never);
        match self.engine.alloc_warm(&want)?.map_or_else(cold, Ok) {
            Ok(leased) => self.prepare(leased).map(Some),
            Err(Refusal { shortage: Shortage::Quota(_), .. }) => Ok(None),
            Err(refusal) => Err(self.engine.explain(refusal, &want)),
        }
    }

    fn prepare(&self, leased: Leased) -> Result<Buffer> {
        let mut block = Buffer::new(leased);
        self.initialiser.iter().try_for_each(|initialiser| initialiser.prepare(&mut block))?;
        Ok(block)
    }

    /// The bytes of each block.
    #[inline]
    pub fn block_len(&self) -> usize {
        self.len
    }

    /// The most blocks that may exist, if it has a quota or has [adopted](Self::adopt) its memory.
    pub fn quota(&self) -> Option<usize> {
        Some(self.quota).filter(|&quota| quota != usize::MAX)
    }

    /// As [`Pool::trim`](super::Pool::trim). A segment goes back when all its blocks are idle, unless it
    /// was [adopted](Self::adopt).
    #[doc(alias = "empty_cache")]
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(ByteSize(0))
    }

    /// As [`trim`](Self::trim), but stops once no more than `keep` is reserved.
    pub fn trim_to(&self, keep: ByteSize) -> Result<usize> {
        self.engine.trim(keep.0)
    }

    /// As [`Pool::reserved`](super::Pool::reserved).
    pub fn reserved(&self) -> usize {
        self.engine.reserved()
    }

    /// As [`Pool::flush_trace`](super::Pool::flush_trace).
    pub fn flush_trace(&self) -> Result<()> {
        self.engine.flush_trace()
    }

    /// As [`Pool::stats`](super::Pool::stats).
    pub fn stats(&self) -> Stats {
        self.engine.stats()
    }

    /// As [`Pool::census`](super::Pool::census).
    pub fn census(&self) -> Census {
        self.engine.census()
    }

    /// As [`Pool::reset_peaks`](super::Pool::reset_peaks).
    pub fn reset_peaks(&self) {
        self.engine.reset_peaks();
    }

    /// The memory that it hands out.
    pub fn memory_type(&self) -> MemoryType {
        self.engine.settings().memory
    }
}

impl fmt::Debug for BlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPool")
            .field("memory", &self.engine.settings().memory)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
