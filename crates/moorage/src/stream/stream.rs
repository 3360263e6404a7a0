//! The handle that users hold to a queue.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::fence::{Fence, Target};
use super::mode::Mode;
use super::queue::{Ownership, Queue};
use super::timeline::{Point, Timeline, destroy_stray_events};
use crate::error::{Error, Result};
use crate::memory::MemoryType;

pub(super) const CAPTURING: Error = Error::Busy("a graph capture on this stream");

/// An ordered line of asynchronous work on one device. Clones are the same stream, and are equal.
///
/// Two streams are never taken for one, even if the driver gives them the same handle, unless the
/// caller [keeps](Ownership::Kept) it. Dropping the last clone does not wait for its work, and its
/// fences still pass.
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) timeline: Arc<Timeline>,
    pub(super) ownership: Ownership,
    holder: Arc<QueueHolder>,
}

/// What the clones of a stream share. Unlike the timeline, it goes with the last of them.
#[derive(Debug)]
struct QueueHolder {
    queue: ManuallyDrop<Arc<dyn Queue>>,
    timeline: Arc<Timeline>,
}

/// A reference to a stream that does not keep it.
#[derive(Debug)]
pub(super) struct WeakStream(Weak<QueueHolder>);

impl WeakStream {
    pub(super) fn upgrade(&self) -> Option<Stream> {
        self.0.upgrade().map(Stream::of)
    }

    pub(super) fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

#[inline(always)]
fn key_of(memory: MemoryType) -> u64 {
    u64::from(memory.device) | (memory.vendor as u64) << 32 | (memory.kind as u64) << 40
}

impl Stream {
    /// Wraps a backend's queue. Most users get streams from a device instead.
    pub fn new(queue: impl Queue) -> Self {
        destroy_stray_events();
        let queue: Arc<dyn Queue> = Arc::new(queue);
        let timeline = Arc::new(Timeline::new(&queue));
        Self::of(Arc::new(QueueHolder { queue: ManuallyDrop::new(queue), timeline }))
    }

    fn of(holder: Arc<QueueHolder>) -> Self {
        Self { timeline: Arc::clone(&holder.timeline), ownership: holder.queue.ownership(), holder }
    }

    pub(super) fn downgrade(&self) -> WeakStream {
        WeakStream(Arc::downgrade(&self.holder))
    }

    /// The driver's handle, for launching kernels.
    ///
    /// Begin a graph capture on a stream that Moorage made only inside a
    /// [`capture_scope`](Self::capture_scope).
    pub fn raw(&self) -> usize {
        self.queue().raw()
    }

    /// A number that no other stream of the process ever has. A [census](crate::pool::Census) gives it.
    pub fn id(&self) -> u64 {
        self.timeline.id
    }

    /// The backend's queue, if it is a `Q`.
    pub fn downcast<Q: Queue>(&self) -> Option<&Q> {
        (self.queue() as &dyn Any).downcast_ref()
    }

    /// A fence after all work enqueued so far, and after no later work. Records an event.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while the stream captures a graph, since captured work has no fence. If the
    /// stream is Moorage's own and the capture has no [scope](Self::capture_scope), waiting for the
    /// fence gives that error instead. The stream is unharmed.
    #[doc(alias = "record")]
    pub fn fence(&self) -> Result<Fence> {
        if self.ownership == Ownership::Synchronous {
            return Ok(Fence::passed());
        }
        self.check()?;
        let epoch = match self.live_queue()?.capture()? {
            None => self.timeline.close(self.queue())?,
            Some(_) if self.timeline.mode().allows_capture() => return Err(CAPTURING),
            // A capture that Moorage was not told of allows no event, so this one fence is lazy.
            Some(_) => return Ok(self.lazy_fence()),
        };
        Ok(Point { timeline: Arc::clone(&self.timeline), epoch }.into())
    }

    /// A fence after all work so far, whose event is recorded when someone first asks.
    pub(crate) fn lazy_fence(&self) -> Fence {
        Point { timeline: Arc::clone(&self.timeline), epoch: self.timeline.open_epoch() }.into()
    }

    /// Makes every use of a buffer on this stream end with an event, or with `false` undoes that.
    ///
    /// That costs each use a few driver calls. In return nothing that waits for a buffer ever waits
    /// for later work too, as it must behind a plain guard on a lazy stream. Foreign streams always
    /// behave like this.
    pub fn set_eager(&self, eager: bool) {
        self.timeline.set_flag(Mode::EAGER, eager);
    }

    /// Stops each use of a [kept](Ownership::Kept) stream from asking the driver about captures, so
    /// that a use calls no driver at all. It changes nothing on other streams.
    ///
    /// # Safety
    ///
    /// From now on, whoever captures a graph on the driver's stream does so inside a
    /// [`capture_scope`](Self::capture_scope). That goes for all who keep the stream.
    pub unsafe fn report_captures(&self) {
        self.timeline.set_flag(Mode::ASKS, false);
    }

    /// Blocks until all work enqueued so far is over.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while the stream captures a graph. The stream is unharmed, so call again after
    /// the capture.
    pub fn synchronize(&self) -> Result<()> {
        self.fence()?.wait()
    }

    /// Makes later work on this stream wait for `fence`.
    ///
    /// Blocks only if the driver cannot do the waiting: for a ticket, for another driver's
    /// stream, and during a graph capture. The stream remembers the wait: it never waits for that
    /// point or an earlier one again, and may reuse bytes whose work lies before it.
    pub fn wait(&self, fence: &Fence) -> Result<()> {
        self.check()?;
        match &fence.0 {
            Target::Stream(point) if self.capture()?.is_none() => self.order_after(point),
            _ => fence.wait(),
        }
    }

    /// Whether it is known to be sound, not capturing, and usable on any thread. One load.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.timeline.mode().is_plain()
    }

    #[inline]
    pub(crate) fn queue(&self) -> &dyn Queue {
        &**self.holder.queue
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
        if !self.timeline.is_for_this_thread() {
            return Err(Error::WrongThread);
        }
        self.timeline.check()
    }

    /// Whether `memory` is the type that the queue last said it reaches.
    #[inline(always)]
    pub(crate) fn last_reached(&self, memory: MemoryType) -> bool {
        self.timeline.reached.load(Ordering::Relaxed) == key_of(memory)
    }

    pub(crate) fn check_reaches(&self, memory: MemoryType) -> Result<()> {
        if !self.queue().reaches(memory) {
            return Err(Error::WrongDevice { stream: self.queue().device_name(), memory });
        }
        self.timeline.reached.store(key_of(memory), Ordering::Relaxed);
        Ok(())
    }

    pub(crate) fn check_copies(&self, memory: MemoryType) -> Result<()> {
        if self.queue().copies(memory) { Ok(()) } else { self.check_reaches(memory) }
    }

    /// Makes later work wait for `point`, unless it does already.
    pub(super) fn order_after(&self, point: &Point) -> Result<()> {
        if point.is_behind(&self.timeline) {
            return Ok(());
        }
        let Some((closed, event)) = point.event()? else { return Ok(()) };
        if self.live_queue()?.wait_event(&*event)? {
            self.timeline.order.note_wait(&point.timeline, closed);
            return Ok(());
        }
        Fence::from(point.clone()).wait()
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl Drop for QueueHolder {
    fn drop(&mut self) {
        if !self.timeline.origin.is_here() {
            return;
        }
        self.timeline.forget_captures();
        if !self.queue.is_alive() {
            self.timeline.fail(Error::ShutDown);
            return;
        }
        // Lazy fences that outlive the queue still need their event. The handle's own reference to
        // the timeline is gone by now, being the earlier field, so any other is a fence.
        let is_lazy = matches!(self.queue.ownership(), Ownership::Owned | Ownership::Kept);
        if Arc::strong_count(&self.timeline) > 1 && (is_lazy || self.timeline.owes_event()) {
            self.timeline.close_for_good(&**self.queue);
        }
        // SAFETY: this is the holder's destructor, so the field is not read again.
        unsafe { ManuallyDrop::drop(&mut self.queue) };
    }
}
