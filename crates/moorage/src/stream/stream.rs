//! The handle that users hold to a queue.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::{self, ThreadId};

use super::fence::{Fence, Target};
use super::queue::{Ownership, Queue};
use super::timeline::{Point, Timeline, destroy_stray_events};
use crate::error::{Error, Result};
use crate::memory::MemoryType;
use crate::sync::Deadline;

/// An ordered line of asynchronous work on one device. Clones are the same stream.
///
/// Two streams are never taken for one, even if the driver gives them the same handle. Dropping
/// the last clone does not wait for its work, and its fences still pass.
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) timeline: Arc<Timeline>,
    pub(super) ownership: Ownership,
    owner: Arc<Owner>,
}

#[derive(Debug)]
struct Owner {
    queue: ManuallyDrop<Arc<dyn Queue>>,
    timeline: Arc<Timeline>,
    thread: ThreadId,
    /// What keeps a foreign queue's handle valid.
    #[cfg(feature = "cudarc")]
    kept: std::sync::OnceLock<Arc<dyn Any + Send + Sync>>,
}

impl Stream {
    /// Wraps a backend's queue. Most users get streams from a device instead.
    pub fn new(queue: impl Queue) -> Self {
        destroy_stray_events();
        let queue: Arc<dyn Queue> = Arc::new(queue);
        let ownership = queue.ownership();
        let eager = matches!(ownership, Ownership::Foreign | Ownership::PerThread);
        let timeline = Arc::new(Timeline::new(&queue, eager));
        let owner = Owner {
            queue: ManuallyDrop::new(queue),
            timeline: Arc::clone(&timeline),
            thread: thread::current().id(),
            #[cfg(feature = "cudarc")]
            kept: std::sync::OnceLock::new(),
        };
        Self { timeline, ownership, owner: Arc::new(owner) }
    }

    /// The driver's handle, for launching kernels.
    ///
    /// Begin a graph capture on a stream that Moorage made only inside a
    /// [`capture_scope`](Self::capture_scope).
    pub fn raw(&self) -> usize {
        self.queue().raw()
    }

    /// The backend's queue, if it is a `Q`.
    pub fn downcast<Q: Queue>(&self) -> Option<&Q> {
        (self.queue() as &dyn Any).downcast_ref()
    }

    /// A fence after all work enqueued so far. No driver call on a stream that Moorage made.
    pub fn fence(&self) -> Result<Fence> {
        if self.ownership == Ownership::Synchronous {
            return Ok(Fence(Target::Passed));
        }
        self.check()?;
        let epoch = if self.timeline.is_eager() {
            self.refuse_capture()?;
            self.timeline.close(self.queue())?
        } else {
            self.timeline.open_epoch()
        };
        Ok(Point { timeline: Arc::clone(&self.timeline), epoch }.into())
    }

    /// Blocks until all work enqueued so far is over.
    pub fn synchronize(&self) -> Result<()> {
        self.fence()?.wait()
    }

    /// Makes later work on this stream wait for `fence`.
    ///
    /// Blocks only if the driver cannot do the waiting: for a ticket, for another driver's
    /// stream, and during a graph capture.
    pub fn wait(&self, fence: &Fence) -> Result<()> {
        self.check()?;
        match &fence.0 {
            Target::Stream(point) if self.capture()?.is_none() => self.order_after(point),
            _ => fence.wait(),
        }
    }

    /// Allows a graph capture on this stream while the scope lives. Calls the driver.
    ///
    /// Begin and end the capture through the driver, inside the scope. A buffer that is used
    /// during the capture is then held until the graph is released. Foreign streams need no
    /// scope, since each of their uses asks the driver.
    pub fn capture_scope(&self) -> Result<CaptureScope> {
        self.check()?;
        self.timeline.begin_eager();
        let scope = CaptureScope(self.clone());
        // No event can be recorded once the capture begins, so earlier fences get theirs now.
        if self.capture()?.is_none() {
            self.timeline.close(self.queue())?;
        }
        Ok(scope)
    }

    #[inline]
    pub(crate) fn queue(&self) -> &dyn Queue {
        &**self.owner.queue
    }

    /// The queue, for a call that reaches the driver.
    pub(crate) fn live_queue(&self) -> Result<&dyn Queue> {
        self.timeline.origin.check()?;
        if self.queue().is_alive() { Ok(self.queue()) } else { Err(Error::ShutDown) }
    }

    /// Checks that this thread may use the stream, and that it has not failed.
    #[inline(always)]
    pub(crate) fn check(&self) -> Result<()> {
        if self.ownership != Ownership::PerThread && !self.timeline.has_failed() {
            return Ok(());
        }
        self.check_thread_and_failure()
    }

    #[cold]
    fn check_thread_and_failure(&self) -> Result<()> {
        if self.ownership == Ownership::PerThread && thread::current().id() != self.owner.thread {
            return Err(Error::WrongThread);
        }
        self.timeline.check()
    }

    #[inline(always)]
    pub(crate) fn check_reaches(&self, memory: MemoryType) -> Result<()> {
        let key =
            u64::from(memory.device) | (memory.vendor as u64) << 32 | (memory.kind as u64) << 40;
        if self.timeline.reached.load(Ordering::Relaxed) == key {
            Ok(())
        } else {
            self.ask_reaches(memory, key)
        }
    }

    #[inline(never)]
    fn ask_reaches(&self, memory: MemoryType, key: u64) -> Result<()> {
        if !self.queue().reaches(memory) {
            return Err(Error::WrongDevice { stream: self.queue().device_name(), memory });
        }
        self.timeline.reached.store(key, Ordering::Relaxed);
        Ok(())
    }

    /// Keeps `owner` until the last clone of this new stream is dropped.
    #[cfg(feature = "cudarc")]
    pub(crate) fn keeping(self, owner: Arc<dyn Any + Send + Sync>) -> Self {
        self.owner.kept.get_or_init(|| owner);
        self
    }

    /// The fence of the graph being captured, if any.
    pub(super) fn capture(&self) -> Result<Option<Fence>> {
        if self.timeline.is_eager() { self.live_queue()?.capture() } else { Ok(None) }
    }

    pub(crate) fn refuse_capture(&self) -> Result<()> {
        match self.capture()? {
            Some(_) => Err(Error::Busy("a graph capture on this stream")),
            None => Ok(()),
        }
    }

    pub(super) fn order_after(&self, point: &Point) -> Result<()> {
        if point.is_on(&self.timeline) {
            return Ok(());
        }
        match point.event()? {
            Some((_, event)) if !self.live_queue()?.wait_event(&*event)? => {
                point.wait(Deadline::NEVER).map(drop)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if !self.timeline.origin.is_here() {
            return;
        }
        if !self.queue.is_alive() {
            self.timeline.fail(Error::ShutDown);
            return;
        }
        // Fences that outlive the queue still need their event. The handle's own reference to
        // the timeline is gone by now, being the earlier field, so any other is a fence.
        if self.queue.ownership() == Ownership::Owned && Arc::strong_count(&self.timeline) > 1 {
            match self.queue.capture() {
                Ok(None) => drop(self.timeline.close_for_good(&**self.queue)),
                Ok(Some(_)) => drop(self.timeline.fail(Error::Busy("an unfinished graph capture"))),
                Err(cause) => drop(self.timeline.fail(cause)),
            }
        }
        // SAFETY: this is the owner's destructor, so the field is not read again.
        unsafe { ManuallyDrop::drop(&mut self.queue) };
    }
}

/// While this lives, its stream may capture a graph. See [`Stream::capture_scope`].
#[derive(Debug)]
#[must_use = "the scope ends when it is dropped"]
pub struct CaptureScope(Stream);

impl Drop for CaptureScope {
    fn drop(&mut self) {
        self.0.timeline.end_eager();
    }
}
