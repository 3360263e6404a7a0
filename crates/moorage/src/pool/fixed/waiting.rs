//! Waiting for a block that others hold, on a thread or in a task.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::BlockPool;
use crate::error::{Error, Result};
use crate::pool::buffer::Buffer;
use crate::pool::engine::{Wait, Waiter};

/// A block that is being waited for. It runs on any executor, and may be cancelled at any time.
///
/// It takes its place in the pool's queue when it is first polled. A dropped buffer or a completed
/// ticket wakes it. A stream cannot, so while it is first in line and waits for one, it asks to be
/// polled again at once.
#[must_use = "futures do nothing unless polled"]
pub struct Acquire<'a> {
    pool: &'a BlockPool,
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
    pub fn acquire_timeout(&self, timeout: Duration) -> Result<Buffer> {
        let block = self
            .cached(None)
            .map_or_else(|| self.acquire_or_none(Wait::UpTo(timeout)), |it| Ok(Some(it)));
        block?.ok_or(Error::Timeout { what: "a block at the pool's quota", after: timeout })
    }

    /// A block, as a future that waits for one to come back. Waiters are served in order.
    ///
    /// Where a budget or the driver is short, and the pool has no block out and nothing is pending,
    /// it is out of memory.
    pub fn acquire_async(&self) -> Acquire<'_> {
        Acquire { pool: self, waiter: None }
    }
}

impl Future for Acquire<'_> {
    type Output = Result<Buffer>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let pool = self.pool;
        let (engine, want) = (&pool.engine, pool.want(None));
        let waiter = match &mut self.waiter {
            Some(waiter) => waiter,
            vacant => {
                if let Some(block) = pool.cached(None) {
                    return Poll::Ready(Ok(block));
                }
                let unqueued =
                    engine.alloc_unqueued(&want).map_err(|it| engine.explain(it.into(), &want));
                if let Some(leased) = unqueued? {
                    engine.write_trace();
                    return Poll::Ready(pool.prepare(leased));
                }
                vacant.insert(Waiter::join(engine, &want, Wait::AsTask))
            }
        };
        let grant = ready!(waiter.poll(context.waker()));
        self.waiter = None;
        Poll::Ready(pool.prepare(grant.map_err(|refusal| engine.explain(refusal, &want))?))
    }
}

impl fmt::Debug for Acquire<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acquire").field("pool", self.pool).finish_non_exhaustive()
    }
}
