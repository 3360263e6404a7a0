//! Waiting for a block at a block pool's quota, on a thread or in a task.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::pool::buffer::Buffer;
use crate::pool::fixed::BlockPool;
use crate::stream::{Fence, State};
use crate::sync::Deadline;

/// How long a thread waits for streams before it looks at the pool again.
const STREAM_TURN: Duration = Duration::from_millis(1);

/// A block that is being waited for. It runs on any executor, and may be cancelled at any time.
///
/// A dropped buffer or a completed ticket wakes it. A stream cannot, so while it waits for one it
/// asks to be polled again at once.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct Acquire<'a> {
    pool: &'a BlockPool,
    /// Set once it waits. From then on dropped blocks bypass the thread caches, which wake nobody.
    waker: Option<Waker>,
    /// The tickets that have `waker`.
    tickets: Vec<Fence>,
}

enum Attempt {
    Got(Buffer),
    StreamsPending,
    Asleep,
}

impl BlockPool {
    /// A block. At the quota it waits for one to come back, and gives [`Error::Timeout`] if none
    /// does in time.
    pub fn acquire_timeout(&self, timeout: Duration) -> Result<Buffer> {
        if let Some(block) = self.try_acquire()? {
            return Ok(block);
        }
        let (deadline, mut acquire) = (Deadline::after(timeout), self.acquire_async());
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        while !deadline.has_passed() {
            match acquire.attempt(&waker)? {
                Attempt::Got(block) => return Ok(block),
                Attempt::StreamsPending => {
                    self.shared.await_streams(Deadline::after(STREAM_TURN), || Ok(true))?;
                }
                Attempt::Asleep => {
                    deadline.remaining().map_or_else(thread::park, thread::park_timeout)
                }
            }
        }
        let late = || Error::Timeout { what: "a block at the pool's quota", after: timeout };
        self.try_acquire()?.ok_or_else(late)
    }

    /// A block, as a future that waits at the quota. Waiters are served in no fixed order.
    pub fn acquire_async(&self) -> Acquire<'_> {
        Acquire { pool: self, waker: None, tickets: Vec::new() }
    }
}

impl Acquire<'_> {
    /// Enlists before it looks, so that a block which comes back in between is not missed.
    fn attempt(&mut self, waker: &Waker) -> Result<Attempt> {
        let shared = &self.pool.shared;
        shared.origin.check()?;
        self.leave_tickets();
        let waker = Waker::from(Arc::new(Relay(waker.clone())));
        let (enlisted, earlier) = (waker.clone(), self.waker.replace(waker.clone()));
        if earlier.is_none() {
            shared.caches.suspend();
            shared.flush()?;
        }
        let mut heap = shared.heap.lock()?;
        let replaced = earlier.as_ref().and_then(|earlier| heap.delist(earlier));
        heap.waiters.push(enlisted);
        let streams_pending = !heap.awaited_points().is_empty();
        let tickets: Vec<Fence> = (heap.parked.iter().flat_map(|parked| &parked.fences))
            .filter(|fence| fence.point().is_none() && fence.state() == State::Pending)
            .cloned()
            .collect();
        drop((heap, replaced));
        if let Some(block) = self.pool.try_acquire()? {
            return Ok(Attempt::Got(block));
        }
        tickets.iter().for_each(|ticket| ticket.wake_on_change(&waker));
        self.tickets = tickets;
        Ok(if streams_pending { Attempt::StreamsPending } else { Attempt::Asleep })
    }

    fn leave_tickets(&mut self) {
        if let Some(waker) = &self.waker {
            self.tickets.drain(..).for_each(|ticket| ticket.withdraw(waker));
        }
    }

    fn stop_waiting(&mut self) {
        let shared = &self.pool.shared;
        if self.waker.is_none() || !shared.origin.is_here() {
            return;
        }
        self.leave_tickets();
        if let Some(waker) = self.waker.take() {
            drop(shared.heap.lock().map(|mut heap| heap.delist(&waker)));
            shared.caches.resume();
        }
    }
}

impl Future for Acquire<'_> {
    type Output = Result<Buffer>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        if self.waker.is_none()
            && let Some(block) = self.pool.try_acquire()?
        {
            return Poll::Ready(Ok(block));
        }
        match self.attempt(context.waker())? {
            Attempt::Got(block) => {
                self.stop_waiting();
                return Poll::Ready(Ok(block));
            }
            Attempt::StreamsPending => context.waker().wake_by_ref(),
            Attempt::Asleep => {}
        }
        Poll::Pending
    }
}

impl Drop for Acquire<'_> {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

/// Gives a waiter a waker unlike any other, so that it never withdraws that of another future in
/// the same task.
struct Relay(Waker);

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.0.wake_by_ref();
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
