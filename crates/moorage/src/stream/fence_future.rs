//! Awaiting a fence.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::alarm::Alarm;
use super::fence::{Fence, State, Target};
use crate::error::Result;
use crate::process::Origin;
use crate::sync::Seat;

/// An awaited [`Fence`]. It runs on any executor, and may be cancelled at any time.
///
/// Its task sleeps until a ticket settles, or until the stream's driver says that the work is over.
/// Unlike [`Fence::wait`], it outlasts a graph capture that is in the way.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct FenceFuture {
    fence: Fence,
    /// Where it leaves its waker, once it has had to wait.
    seat: Option<Seat>,
    /// The alarm that has that waker, if the fence is a stream's.
    alarm: Option<Arc<Alarm>>,
    origin: Origin,
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        FenceFuture { fence: self, seat: None, alarm: None, origin: Origin::here() }
    }
}

impl IntoFuture for &Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        self.clone().into_future()
    }
}

impl Future for FenceFuture {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { fence, seat, alarm, .. } = self.get_mut();
        let awaits_ring = fence.point().is_some_and(|point| point.awaits_ring());
        if !awaits_ring && fence.poll()? {
            return Poll::Ready(Ok(()));
        }
        let (seat, waker) = (*seat.get_or_insert_with(Seat::new), context.waker());
        let is_pending = match &fence.0 {
            Target::Passed => false,
            Target::Ticket(signal) => signal.wake_when_settled(seat, waker) == State::Pending,
            Target::Stream(point) => {
                // A lazy fence moves to another alarm if it gets its event only after a capture.
                let before = std::mem::replace(alarm, point.alarm());
                before.inspect(|before| before.remove_task(seat));
                alarm.as_ref().inspect(|alarm| alarm.add_task(seat, waker)).is_some()
            }
        };
        if !is_pending {
            waker.wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for FenceFuture {
    fn drop(&mut self) {
        // In a forked child, the lock of either may belong to a thread that is gone.
        match (self.seat.filter(|_| self.origin.is_here()), &self.alarm, &self.fence.0) {
            (Some(seat), Some(alarm), _) => alarm.remove_task(seat),
            (Some(seat), _, Target::Ticket(signal)) => signal.remove_task(seat),
            _ => {}
        }
    }
}
