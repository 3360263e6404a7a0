//! The pool that serves one size.

pub(super) mod builder;
pub(super) mod staging;
pub(super) mod waiting;

use std::fmt;
use std::sync::Arc;

use crate::error::Result;
use crate::memory::{MemoryType, Source};
use crate::pool::buffer::Buffer;
use crate::pool::cache::class::UNCACHED;
use crate::pool::engine::Shared;
use crate::pool::engine::lease::Record;
use crate::pool::engine::lifecycle::{self, Owner};
use crate::pool::fixed::builder::BlockPoolBuilder;
use crate::pool::growth::accounts::Shortage;
use crate::pool::heap::Need;
use crate::pool::stats::Stats;
use crate::stream::Stream;

pub(in crate::pool) type Initialiser = dyn Fn(&mut Buffer) -> Result<()> + Send + Sync;

/// The one size class of a block pool.
const CLASS: usize = 0;

/// Hands out [`Buffer`]s of one size, under the same rules as a [`Pool`](crate::pool::Pool).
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
    pub(in crate::pool) shared: Arc<Shared>,
    len: usize,
    stride: usize,
    initialiser: Option<Arc<Initialiser>>,
    _owner: Arc<Owner>,
}

impl BlockPool {
    /// Starts to describe a pool of blocks of `len` bytes.
    pub fn builder(source: Arc<dyn Source>, len: usize) -> BlockPoolBuilder {
        BlockPoolBuilder::new(source, len)
    }

    pub(in crate::pool) fn open(
        shared: Arc<Shared>,
        len: usize,
        stride: usize,
        initialiser: Option<Arc<Initialiser>>,
    ) -> Self {
        Self { _owner: Owner::enrol(&shared), shared, len, stride, initialiser }
    }

    /// A block, as [`Pool::alloc`](crate::pool::Pool::alloc) would give it. At the quota it waits a while
    /// for streams, but not for other holders, and then is out of memory.
    #[inline]
    pub fn acquire(&self) -> Result<Buffer> {
        self.cached(None).map_or_else(|| self.take_from_heap(None), Ok)
    }

    /// As [`acquire`](Self::acquire), but it may reuse a block on which `stream` still has work.
    #[inline]
    pub fn acquire_on(&self, stream: &Stream) -> Result<Buffer> {
        stream.check()?;
        self.cached(Some(stream)).map_or_else(|| self.take_from_heap(Some(stream)), Ok)
    }

    /// A block, or `None` at the quota. It may grow the pool, but waits for no stream or holder.
    #[inline]
    pub fn try_acquire(&self) -> Result<Option<Buffer>> {
        self.cached(None).map_or_else(|| self.try_heap(), |block| Ok(Some(block)))
    }

    #[inline(always)]
    pub(in crate::pool) fn cached(&self, stream: Option<&Stream>) -> Option<Buffer> {
        self.shared.caches.take(self.len, CLASS, 1, stream).map(Buffer::new)
    }

    fn need<'a>(&self, stream: Option<&'a Stream>) -> Need<'a> {
        Need { len: self.len, size: self.stride, class: CLASS, alignment: 1, stream }
    }

    #[inline(never)]
    fn take_from_heap(&self, stream: Option<&Stream>) -> Result<Buffer> {
        self.prepare(self.shared.take(&self.need(stream))?)
    }

    #[inline(never)]
    fn try_heap(&self) -> Result<Option<Buffer>> {
        let (shared, need) = (&self.shared, self.need(None));
        let mut taken = shared.take_free(&need)?.map_or_else(|| shared.take_or_grow(&need), Ok);
        if let Err(shortage @ (Shortage::Limit | Shortage::Budget | Shortage::Driver(_))) = &taken {
            shared.flush()?;
            lifecycle::squeeze_rivals(shared, shortage, None);
            taken = shared.take_or_grow(&need);
        }
        match taken {
            Ok(record) => self.prepare(record).map(Some),
            Err(Shortage::Limit) => Ok(None),
            Err(Shortage::Fatal(cause)) => Err(cause),
            Err(shortage) => Err(shared.out_of_memory(&need, shortage)),
        }
    }

    /// Runs the initialiser if the block is new.
    fn prepare(&self, record: Box<Record>) -> Result<Buffer> {
        let mut block = Buffer::new(record);
        let Some(initialise) = &self.initialiser else { return Ok(block) };
        let address = block.address().0 as u64;
        if self.shared.heap.lock()?.fresh.as_ref().is_some_and(|fresh| fresh.contains(&address)) {
            // A cache would hand the block out unprepared if the initialiser failed.
            block.record.class = UNCACHED;
            initialise(&mut block)?;
            self.shared.heap.lock()?.fresh.as_mut().map(|fresh| fresh.remove(&address));
        }
        Ok(block)
    }

    /// The bytes of each block.
    pub fn block_len(&self) -> usize {
        self.len
    }

    /// As [`Pool::trim`](crate::pool::Pool::trim). A segment goes back when all its blocks are idle.
    pub fn trim(&self) -> Result<usize> {
        self.shared.trim(0, None)
    }

    /// As [`Pool::stats`](crate::pool::Pool::stats).
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    /// The memory that it hands out.
    pub fn memory_type(&self) -> MemoryType {
        self.shared.memory
    }
}

impl fmt::Debug for BlockPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BlockPool")
            .field("memory", &self.shared.memory)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
