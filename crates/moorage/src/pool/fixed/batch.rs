//! Acquiring many blocks at once.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::BlockPool;
use super::waiting::checked_timeline;
use crate::error::{Error, Result, byte_count};
use crate::pool::buffer::Buffer;
use crate::pool::engine::{Leased, Wait, Waiter, Want};
use crate::pool::growth::{Grid, Shortage};
use crate::stream::{Stream, Timeline};

/// About what the process's own heap needs for each block that is out.
const RECORD: usize = 256;
/// A batch with more blocks than this first asks whether their records fit.
const HUGE_BATCH: usize = 1 << 20;

/// A batch of blocks that is being waited for, as [`Acquire`](super::Acquire) waits for one.
#[must_use = "futures do nothing unless polled"]
pub struct AcquireBatch<'a> {
    pool: &'a BlockPool,
    count: usize,
    stream: Option<&'a Stream>,
    waiter: Option<Waiter<'a>>,
}

impl BlockPool {
    /// `count` blocks, all or none, in rising order of address and in as few runs as the free blocks
    /// allow. It waits as [`acquire`](Self::acquire) does, and in the same queue.
    ///
    /// A request holds no block while it waits, so requests cannot deadlock each other. The time is
    /// linear in `count`. Unless one run has them all, it also flushes the thread caches.
    ///
    /// ```
    /// use moorage::{Kind, backend::host::Host, pool::BlockPool};
    ///
    /// let pool = BlockPool::builder(Host::source(Kind::Host)?, 4096).quota(100).build()?;
    /// let blocks = pool.acquire_batch(64)?;
    /// assert_eq!(blocks[63].address(), blocks[0].address().offset(63 * 4096));
    /// assert!(pool.try_acquire_batch(37)?.is_none());
    /// # Ok::<(), moorage::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Every form fails at once if the batch could never fit: with [`Error::Invalid`] above the quota,
    /// and with [`Error::OutOfMemory`] above the budget or the device.
    pub fn acquire_batch(&self, count: usize) -> Result<Vec<Buffer>> {
        self.batch(count, None, Wait::ForPending)
    }

    /// As [`acquire_batch`](Self::acquire_batch), but it may reuse blocks on which `stream` still has
    /// work.
    pub fn acquire_batch_on(&self, count: usize, stream: &Stream) -> Result<Vec<Buffer>> {
        self.batch(count, Some(stream), Wait::ForPending)
    }

    /// As [`try_acquire`](Self::try_acquire), for a [batch](Self::acquire_batch).
    pub fn try_acquire_batch(&self, count: usize) -> Result<Option<Vec<Buffer>>> {
        Ok(Some(self.batch(count, None, Wait::Never)?).filter(|blocks| blocks.len() == count))
    }

    /// As [`try_acquire_on`](Self::try_acquire_on), for a [batch](Self::acquire_batch).
    pub fn try_acquire_batch_on(
        &self,
        count: usize,
        stream: &Stream,
    ) -> Result<Option<Vec<Buffer>>> {
        Ok(Some(self.batch(count, Some(stream), Wait::Never)?).filter(|it| it.len() == count))
    }

    /// As [`acquire_timeout`](Self::acquire_timeout), for a [batch](Self::acquire_batch).
    pub fn acquire_batch_timeout(&self, count: usize, timeout: Duration) -> Result<Vec<Buffer>> {
        self.batch(count, None, Wait::UpTo(timeout))
    }

    /// As [`acquire_timeout_on`](Self::acquire_timeout_on), for a [batch](Self::acquire_batch).
    pub fn acquire_batch_timeout_on(
        &self,
        count: usize,
        timeout: Duration,
        stream: &Stream,
    ) -> Result<Vec<Buffer>> {
        self.batch(count, Some(stream), Wait::UpTo(timeout))
    }

    /// As [`acquire_async`](Self::acquire_async), for a [batch](Self::acquire_batch).
    pub fn acquire_batch_async(&self, count: usize) -> AcquireBatch<'_> {
        AcquireBatch { pool: self, count, stream: None, waiter: None }
    }

    /// As [`acquire_async_on`](Self::acquire_async_on), for a [batch](Self::acquire_batch).
    pub fn acquire_batch_async_on<'a>(
        &'a self,
        count: usize,
        stream: &'a Stream,
    ) -> AcquireBatch<'a> {
        AcquireBatch { stream: Some(stream), ..self.acquire_batch_async(count) }
    }

    /// A request that never waits gets no blocks at the quota.
    fn batch(&self, count: usize, stream: Option<&Stream>, wait: Wait) -> Result<Vec<Buffer>> {
        let lease = |on: Option<&Arc<Timeline>>| {
            let Some(want) = self.want_batch(count, on)? else { return Ok(Vec::new()) };
            self.engine.alloc_batch(&want, wait).or_else(|refusal| match wait {
                Wait::Never if matches!(refusal.shortage, Shortage::Quota(_)) => Ok(Vec::new()),
                Wait::UpTo(after) => Err(self.explain_timeout(refusal, &want, after)),
                _ => Err(self.engine.explain(refusal, &want)),
            })
        };
        self.prepare_all(match stream {
            // What an initialiser wrote must last, so its blocks are never temporaries.
            Some(stream) if !stream.is_plain() && self.initialiser.is_none() => {
                self.engine.alloc_in_order(stream, |on| lease(Some(on)))
            }
            _ => lease(checked_timeline(stream)?),
        }?)
    }

    /// The request, unless it is for no blocks. Fails if nothing could make room for it.
    fn want_batch<'a>(
        &self,
        count: usize,
        stream: Option<&'a Arc<Timeline>>,
    ) -> Result<Option<Want<'a>>> {
        Grid::check_count(count, self.quota)?;
        let (want, bytes) = (Want { count, ..self.want(stream) }, byte_count(count, self.stride)?);
        if count == 0 {
            return Ok(None);
        }
        // An adopted store has all its blocks, even if its budget has been lowered since.
        if self.store.is_none() {
            let segment =
                bytes.saturating_add(self.lead).checked_next_multiple_of(self.granularity);
            self.engine.check_possible(segment.unwrap_or(usize::MAX), &want)?;
        }
        check_records_fit(count)?;
        Ok(Some(want))
    }

    fn prepare_all(&self, mut blocks: Vec<Leased>) -> Result<Vec<Buffer>> {
        blocks.sort_unstable_by_key(|block| block.address);
        blocks.into_iter().map(|block| self.prepare(block)).collect()
    }
}

/// The records are allocated one by one, where a failure would abort the process.
pub(super) fn check_records_fit(count: usize) -> Result<()> {
    let (requested, mut probe) = (count.saturating_mul(RECORD), Vec::<u8>::new());
    if count > HUGE_BATCH && std::hint::black_box(&mut probe).try_reserve(requested).is_err() {
        let detail = format!("the records of {count} blocks do not fit in the process's memory");
        return Err(Error::Exhausted { call: "the global allocator", requested, detail });
    }
    Ok(())
}

impl Future for AcquireBatch<'_> {
    type Output = Result<Vec<Buffer>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (pool, count) = (self.pool, self.count);
        if self.waiter.is_none() && pool.want_batch(count, None)?.is_none() {
            return Poll::Ready(Ok(Vec::new()));
        }
        let want = Want { count, ..pool.want(checked_timeline(self.stream)?) };
        pool.poll_blocks(&want, &mut self.waiter, context.waker()).map(|it| pool.prepare_all(it?))
    }
}

impl fmt::Debug for AcquireBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AcquireBatch")
            .field("pool", self.pool)
            .field("count", &self.count)
            .finish_non_exhaustive()
    }
}
