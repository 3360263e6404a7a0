//! The pool that serves any size.

use std::fmt;
use std::sync::Arc;

use crate::error::{Result, check_alignment, round_up};
use crate::memory::{MemoryType, Source};
use crate::pool::buffer::Buffer;
use crate::pool::builder::PoolBuilder;
use crate::pool::cache::class::{LARGEST_CACHED, UNCACHED, class_of};
use crate::pool::engine::Shared;
use crate::pool::engine::lease::Record;
use crate::pool::engine::lifecycle::Owner;
use crate::pool::heap::Need;
use crate::pool::request::Request;
use crate::pool::stats::Stats;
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
    shared: Arc<Shared>,
    unit_shift: u32,
    _owner: Arc<Owner>,
}

impl Pool {
    /// Starts to describe a pool of `source`'s memory.
    pub fn builder(source: Arc<dyn Source>) -> PoolBuilder {
        PoolBuilder::new(source)
    }

    pub(in crate::pool) fn open(shared: Arc<Shared>) -> Self {
        Self { _owner: Owner::enrol(&shared), unit_shift: shared.alignment.ilog2(), shared }
    }

    /// `len` bytes that nothing else uses, with unspecified contents.
    ///
    /// Constant time and no driver call once warm. When memory is short it may block.
    #[inline(always)]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        self.take(len, 1, None)
    }

    /// As [`alloc`](Self::alloc), but it may reuse bytes on which `stream` still has work. The
    /// buffer inherits that fence, so using it anywhere else is still safe.
    #[inline(always)]
    pub fn alloc_on(&self, len: usize, stream: &Stream) -> Result<Buffer> {
        stream.check()?;
        self.take(len, 1, Some(stream))
    }

    /// Allocates with an alignment, a stream or zeroed contents.
    pub fn alloc_with(&self, request: Request) -> Result<Buffer> {
        let Request { len, alignment, stream, zeroed } = request;
        check_alignment(alignment)?;
        stream.map_or(Ok(()), Stream::check)?;
        let mut buffer = self.take(len, alignment, stream)?;
        match stream {
            Some(stream) if zeroed => buffer.fill(0, stream)?,
            None if zeroed => buffer.as_mut_slice()?.fill(0),
            _ => {}
        }
        Ok(buffer)
    }

    #[inline(always)]
    fn take(&self, len: usize, alignment: usize, stream: Option<&Stream>) -> Result<Buffer> {
        if (1..=LARGEST_CACHED).contains(&len) {
            let (class, _) = class_of(len, self.unit_shift);
            if let Some(record) = self.shared.caches.take(len, class, alignment, stream) {
                return Ok(Buffer::new(record));
            }
        }
        self.take_from_heap(len, alignment, stream).map(Buffer::new)
    }

    #[inline(never)]
    fn take_from_heap(
        &self,
        len: usize,
        alignment: usize,
        stream: Option<&Stream>,
    ) -> Result<Box<Record>> {
        let shared = &self.shared;
        let (class, size) = match len {
            0 => return Ok(Record::dangling(shared, alignment)),
            _ if !shared.reuses => (UNCACHED, len),
            1..=LARGEST_CACHED => class_of(len, self.unit_shift),
            _ => (UNCACHED, round_up(len, shared.alignment)?),
        };
        let need = Need { len, size, class, alignment: alignment.max(shared.alignment), stream };
        shared.take(&need)
    }

    /// Makes sure that a run of `size` bytes is free, so that requests up to that total need no
    /// driver call. Fails as an allocation of that size would.
    pub fn warm_up(&self, size: ByteSize) -> Result<()> {
        let alignment = self.shared.alignment;
        let size = round_up(size.0, alignment)?;
        if size > 0 {
            let need = Need { len: 0, size, class: UNCACHED, alignment, stream: None };
            drop(Buffer::new(self.shared.take(&need)?));
        }
        Ok(())
    }

    /// Gives all idle memory back to the driver, from every thread's cache too, and returns its
    /// size. It waits for no stream. Memory that the driver refuses is quarantined and reported.
    pub fn trim(&self) -> Result<usize> {
        self.trim_to(ByteSize(0))
    }

    /// As [`trim`](Self::trim), but stops once no more than `keep` is reserved.
    pub fn trim_to(&self, keep: ByteSize) -> Result<usize> {
        self.shared.trim(keep.0, None)
    }

    /// The bytes that it holds from the driver. One load.
    pub fn reserved(&self) -> usize {
        self.shared.ledger.reserved()
    }

    /// Its figures. Linear in its free blocks, and calls no driver.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    /// Writes the latest frees to its [trace](PoolBuilder::trace), and reports any write that has
    /// failed. Each allocation writes too, and so does dropping the pool.
    pub fn flush_trace(&self) -> Result<()> {
        self.shared.flush_trace()
    }

    /// The memory that it hands out.
    pub fn memory_type(&self) -> MemoryType {
        self.shared.memory
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("memory", &self.shared.memory)
            .field("reserved", &self.shared.ledger.reserved())
            .finish_non_exhaustive()
    }
}
