//! What a backend implements to run ordered work.

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::alarm::TimedWaits;
use super::{Fence, StagingBlocks};
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::sync::Deadline;

/// Whose a queue is, which decides when its events are recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ownership {
    /// Its work is over when the call that starts it returns, so it needs no events.
    Synchronous,
    /// Moorage made it. A plain guard records no event until someone asks, on any thread.
    Owned,
    /// The caller made it. Each use records an event at once, on the calling thread.
    Foreign,
    /// As `Foreign`, but its handle means another stream on every other thread, where it is refused.
    PerThread,
    /// The caller made it, and promises that it outlives the handle. It is as lazy as `Owned`, but
    /// each use asks whether it is capturing, unless the caller
    /// [reports](super::Stream::report_captures) that.
    Kept,
}

/// A driver's stream. Wrap it in a [`Stream`](super::Stream) to use it.
///
/// Dropping it must not cancel work that was enqueued, and its events stay usable afterwards.
///
/// # Safety
///
/// Work runs in the order of the calls that enqueued it, and touches only the spans given. An
/// event completes only after all earlier work, whose writes are then visible to the CPU.
/// `ownership` is true and constant.
pub unsafe trait Queue: Any + Send + Sync + Debug {
    /// Its device, as in `cuda:0`.
    fn device_name(&self) -> String;

    /// Whose it is.
    fn ownership(&self) -> Ownership;

    /// The driver's handle, for launching kernels. Only a kept stream is known by it.
    fn raw(&self) -> usize;

    /// Whether it can fill and copy memory of this type, [`MemoryType::HOST`] always among them.
    /// The answer is constant, and takes no driver call.
    fn reaches(&self, memory: MemoryType) -> bool;

    /// Whether it can [`copy`](Self::copy) memory of this type: all that it reaches, and perhaps
    /// that of other GPUs. The answer is constant, and takes no driver call.
    fn copies(&self, memory: MemoryType) -> bool {
        self.reaches(memory)
    }

    /// Enqueues setting every byte of `target` to `value`.
    ///
    /// # Safety
    ///
    /// The span is not empty, and is reachable or was granted to the queue's device. It stays valid,
    /// and the CPU leaves it alone, until the work is over.
    unsafe fn fill(&self, target: Span, value: u8) -> Result<()>;

    /// Enqueues a copy.
    ///
    /// # Safety
    ///
    /// As for [`fill`](Self::fill), though the CPU may read `source`, and it is enough that the
    /// queue [`copies`](Self::copies) each span's memory. The spans have one length and do not overlap.
    unsafe fn copy(&self, target: Span, source: Span) -> Result<()>;

    /// Enqueues copies, each of a target and its source, which may run in any order. After a failure,
    /// any of them may have been enqueued. Never called while the queue is known to be capturing.
    ///
    /// # Safety
    ///
    /// As for [`copy`](Self::copy), for each pair. No target overlaps another span.
    unsafe fn copy_batch(&self, pairs: &[(Span, Span)]) -> Result<()> {
        // SAFETY: the caller's promise.
        pairs.iter().try_for_each(|&(target, source)| unsafe { self.copy(target, source) })
    }

    /// The pinned memory that large uploads and downloads pass through. Without any, they pass
    /// through pageable memory.
    fn staging_blocks(&self) -> Option<&StagingBlocks> {
        None
    }

    /// Records an event after all work so far. Never called while the queue is known to be
    /// capturing. An event that an unannounced capture caught is only dropped.
    fn record(&self) -> Result<Arc<dyn Event>>;

    /// Makes later work wait for `event`, without blocking. Returns `false` if the event is not
    /// one that this driver can wait for; the caller then waits on the CPU.
    fn wait_event(&self, event: &dyn Event) -> Result<bool>;

    /// If the queue is capturing a graph, a fence that passes when that graph is released. Make
    /// it with [`Ticket::new`](super::Ticket::new), once for each capture: all queues that have joined
    /// one capture give clones of one fence.
    fn capture(&self) -> Result<Option<Fence>> {
        Ok(None)
    }

    /// During a capture, marks the work captured so far. Another queue of the same capture may
    /// [wait](Self::wait_event) for the mark, which adds an edge to the graph. The mark is never
    /// queried, and never waited for in any other way.
    fn record_in_capture(&self) -> Result<Arc<dyn Event>> {
        Err(Error::Unsupported(format!("two streams of {} in one capture", self.device_name())))
    }

    /// Whether its events from before a capture cannot be asked about until that ends, as on HIP. A
    /// [capture scope](super::Stream::capture_scope) then waits for them first.
    fn captures_hide_events(&self) -> bool {
        false
    }

    /// Whether the driver still runs. Once it does not, Moorage leaks rather than call it.
    fn is_alive(&self) -> bool {
        true
    }
}

/// A point on a [`Queue`]. Dropping it does not block, even before it completes.
///
/// # Safety
///
/// It reports completion only once all work before it is over.
pub unsafe trait Event: Any + Send + Sync + Debug {
    /// Whether it has completed, without blocking. An error never means that it has. While a capture
    /// keeps the driver from being asked, the answer is `false`.
    fn query(&self) -> Result<bool>;

    /// Blocks until it completes, or returns `false` after `timeout`. [`Error::Busy`] means that a
    /// capture stands in the way for now, and not that the queue has failed.
    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        let deadline = timeout.map_or(Deadline::NEVER, Deadline::after);
        TimedWaits::default().wait(None, deadline, || self.query())
    }

    /// Has `waker` woken once the event completes or fails, and returns `true`. It does not block, and
    /// holds up no work. The waker calls no driver, so a driver's callback may wake it.
    ///
    /// `false` means that the driver cannot, for now or at all. Tasks that await the event then
    /// [`query`](Self::query) it after pauses that grow to 10 ms.
    fn wake_when_complete(&self, _waker: Waker) -> bool {
        false
    }

    /// Whether the driver still runs. Once it does not, Moorage leaks rather than call it.
    fn is_alive(&self) -> bool {
        true
    }
}
