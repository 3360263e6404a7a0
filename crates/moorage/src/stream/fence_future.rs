//! Awaiting a fence.

use std::pin::Pin;
use std::task::{Context, Poll};

use super::fence::Fence;
use crate::error::Result;

/// An awaited [`Fence`]. It runs on any executor, and may be cancelled at any time.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct FenceFuture {
    fence: Fence,
}

impl IntoFuture for Fence {
    type Output = Result<()>;
    type IntoFuture = FenceFuture;

    fn into_future(self) -> FenceFuture {
        FenceFuture { fence: self }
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
        if self.fence.poll()? {
            return Poll::Ready(Ok(()));
        }
        self.fence.wake_on_change(context.waker());
        Poll::Pending
    }
}
