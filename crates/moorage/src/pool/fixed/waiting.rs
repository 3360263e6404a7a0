//! Waiting for a block that others hold, on a thread or in a task.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use super::BlockPool;
use crate::error::{Error, Result};
use crate::pool::buffer::Buffer;
use crate::pool::engine::{Leased, Refusal, Wait, Waiter, Want};
use crate::pool::growth::Shortage;
use crate::stream::{Stream, Timeline};

/// A block that is being waited for. It runs on any executor, and may be cancelled at any time.
///
/// It takes its place in the pool's queue when it is first polled. It then sleeps until a buffer is
/// dropped, a ticket ends or a stream makes progress.
#[must_use = "futures do nothing unless polled"]
pub struct Acquire<'a> {
    pool: &'a BlockPool,
    stream: Option<&'a Stream>,
    waiter: Option<Waiter<'a>>,
}

impl BlockPool {
    /// A block. If there is no room, it waits for one to come back, behind earlier requests.
    ///
    /// # Errors
    ///
    /// If none comes in time, [`Error::Timeout`] at the quota, and [`Error::OutOfMemory`] where a
    /// budget or the driver is what is short. Where the driver is short, and the pool has no block out
    /// and nothing is pending, that comes at once.
    ///
    /// If only blocks in quarantine could serve it, the error is always out of memory, and its
    /// [`quarantine`](crate::OutOfMemory::quarantine) says so. Unless a peer owes their tickets, it comes
    /// as soon as that is so.
    pub fn acquire_timeout(&self, timeout: Duration) -> Result<Buffer> {
        if let Some(block) = self.cached(None) {
            return Ok(block);
        }
        let want = self.want(None);
        let cold = || self.engine.alloc_cold(&want, Wait::UpTo(timeout));
        let block = self.engine.alloc_warm(&want)?.map_or_else(cold, Ok);
        self.prepare(block.map_err(|refusal| self.explain_timeout(refusal, &want, timeout))?)
    }

    /// As [`acquire_timeout`](Self::acquire_timeout), but it may reuse a block on which `stream` still has
    /// work.
    pub fn acquire_timeout_on(&self, timeout: Duration, stream: &Stream) -> Result<Buffer> {
        let uncached = || Ok(self.acquire_batch_timeout_on(1, timeout, stream)?.swap_remove(0));
        self.cached_on(stream).map_or_else(uncached, Ok)
    }

    /// A block, as a future that waits for one to come back. Waiters are served in order.
    ///
    /// # Errors
    ///
    /// It is out of memory where a budget or the driver is short, the pool has no block out, and what
    /// is pending would not be enough. So it is once too much is in quarantine for good. For tickets
    /// that a [`Peer`](crate::Peer) owes it keeps waiting.
    pub fn acquire_async(&self) -> Acquire<'_> {
        Acquire { pool: self, stream: None, waiter: None }
    }

    /// As [`acquire_async`](Self::acquire_async), but it may reuse a block on which `stream` still has
    /// work. The block is never a graph's temporary.
    pub fn acquire_async_on<'a>(&'a self, stream: &'a Stream) -> Acquire<'a> {
        Acquire { stream: Some(stream), ..self.acquire_async() }
    }

    /// How many blocks their holders must drop before the quota has room for all who wait, and then for
    /// `count` more. A cache evicts that many.
    ///
    /// Pending blocks count as on their way back, so an eviction shows here at once. It costs as much as
    /// a [`census`](Self::census).
    ///
    /// ```
    /// use moorage::{Kind, backend::host::Host, pool::BlockPool};
    ///
    /// let pool = BlockPool::builder(Host::source(Kind::Host)?, 4096).quota(8).build()?;
    /// let mut cached = pool.acquire_batch(7)?;
    /// assert_eq!(pool.shortfall(4), 3);
    /// cached.truncate(4);
    /// assert_eq!(pool.shortfall(4), 0);
    /// # Ok::<(), moorage::Error>(())
    /// ```
    pub fn shortfall(&self, count: usize) -> usize {
        // In this order, a request that is served meanwhile counts twice and not never.
        let wanted = self.engine.blocks_awaited().saturating_add(count);
        let census = self.census();
        // What the driver would not take back has left the quota.
        let held = census.live + census.quarantined_by_tickets + census.quarantined_by_streams;
        wanted.saturating_sub(self.quota.saturating_sub(held / self.stride))
    }

    /// The error of a timed wait. It is a timeout if holders could have served the request.
    pub(super) fn explain_timeout(&self, refusal: Refusal, want: &Want, after: Duration) -> Error {
        let what = match want.count {
            1 => "a block at the pool's quota",
            _ => "a batch of blocks at the pool's quota",
        };
        match self.engine.quarantine_behind(&refusal.shortage, want, true) {
            None if matches!(refusal.shortage, Shortage::Quota(_)) => {
                Error::Timeout { what, after }
            }
            quarantine => self.engine.out_of_memory(refusal, want, quarantine),
        }
    }

    /// One poll of a task's request. `waiter` is its place in the queue, once it has one.
    pub(super) fn poll_blocks<'a>(
        &'a self,
        want: &Want,
        waiter: &mut Option<Waiter<'a>>,
        waker: &Waker,
    ) -> Poll<Result<Vec<Leased>>> {
        let engine = &self.engine;
        let queued = match waiter {
            Some(queued) => queued,
            None => {
                let unqueued = engine.alloc_batch_unqueued(want);
                if let Some(blocks) = unqueued.map_err(|it| engine.explain(it.into(), want))? {
                    engine.write_trace();
                    return Poll::Ready(Ok(blocks));
                }
                waiter.insert(Waiter::join(engine, want, Wait::AsTask))
            }
        };
        let grant = ready!(queued.poll(waker));
        *waiter = None;
        Poll::Ready(grant.map_err(|refusal| engine.explain(refusal, want)))
    }
}

/// The timeline whose fences a block may inherit, if this thread may use its stream.
pub(super) fn checked_timeline(stream: Option<&Stream>) -> Result<Option<&Arc<Timeline>>> {
    stream.map(|stream| stream.check().map(|()| &stream.timeline)).transpose()
}

impl Future for Acquire<'_> {
    type Output = Result<Buffer>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let (pool, stream) = (self.pool, checked_timeline(self.stream)?);
        if let Some(block) = self.waiter.is_none().then(|| pool.cached(stream)).flatten() {
            return Poll::Ready(Ok(block));
        }
        let mut blocks =
            ready!(pool.poll_blocks(&pool.want(stream), &mut self.waiter, context.waker()))?;
        Poll::Ready(pool.prepare(blocks.swap_remove(0)))
    }
}

impl fmt::Debug for Acquire<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").field("pool", self.pool).finish_non_exhaustive()
    }
}
