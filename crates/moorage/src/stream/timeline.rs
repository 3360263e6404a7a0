//! A stream's history as numbered epochs, so that taking a fence is one load.
//!
//! Work belongs to the epoch that is open when it is enqueued. Recording an event closes that
//! epoch, and when the event completes, that epoch and all before it have passed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::fence::State;
use super::queue::{Event, Queue};
use crate::error::{Error, Result};
use crate::process::Origin;
use crate::sync::{Deadline, lock, unshared};

type Recorded = (u64, Arc<dyn Event>);

/// The identity of a stream. Fences keep it alive, so it cannot be mistaken for a later stream.
#[derive(Debug)]
pub(crate) struct Timeline {
    open: AtomicU64,
    passed: AtomicU64,
    /// While not 0, only the stream's user records: it is foreign, or a capture may begin.
    eager: AtomicUsize,
    /// Once set, no further epoch passes.
    failure: OnceLock<Error>,
    /// Events not yet seen complete, by rising epoch. Held while recording, to keep that order.
    events: Mutex<VecDeque<Recorded>>,
    /// Gone only after the last epoch in use was closed.
    queue: Weak<dyn Queue>,
    /// The memory type that the queue last said it reaches, which saves asking again.
    pub(super) reached: AtomicU64,
    pub(super) origin: Origin,
}

/// A stream that nobody polls is polled once it has this many events.
const EVENT_BACKLOG: usize = 32;

impl Timeline {
    pub(super) fn new(queue: &Arc<dyn Queue>, eager: bool) -> Self {
        Self {
            open: AtomicU64::new(1),
            passed: AtomicU64::new(0),
            eager: AtomicUsize::new(eager.into()),
            failure: OnceLock::new(),
            events: Mutex::default(),
            queue: Arc::downgrade(queue),
            reached: AtomicU64::new(u64::MAX),
            origin: Origin::here(),
        }
    }

    /// The epoch of all work enqueued so far.
    ///
    /// `close` advances the epoch before it records. So if the driver ordered that event before
    /// our work, the driver's own synchronisation makes the new epoch visible here.
    #[inline]
    pub(super) fn open_epoch(&self) -> u64 {
        self.open.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn is_eager(&self) -> bool {
        self.eager.load(Ordering::Acquire) != 0
    }

    pub(super) fn begin_eager(&self) {
        self.eager.fetch_add(1, Ordering::AcqRel);
    }

    pub(super) fn end_eager(&self) {
        self.eager.fetch_sub(1, Ordering::AcqRel);
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    pub(super) fn fail(&self, cause: Error) -> Error {
        self.failure.get_or_init(|| cause).clone()
    }

    /// Records an event now, and returns the epoch that it closes.
    pub(super) fn close(&self, queue: &dyn Queue) -> Result<u64> {
        self.origin.check()?;
        let mut events = lock(&self.events);
        let (epoch, _) = self.record(queue, &mut events)?;
        if events.len() > EVENT_BACKLOG {
            self.retire(&mut events, epoch)?;
        }
        Ok(epoch)
    }

    /// As [`close`](Self::close), for a stream that takes no more work. The epoch stays the open
    /// one, so a use whose guard was forgotten still gets a fence that can pass.
    pub(super) fn close_for_good(&self, queue: &dyn Queue) -> Result<()> {
        self.close(queue).map(|last| self.open.store(last, Ordering::Release))
    }

    fn record(&self, queue: &dyn Queue, events: &mut VecDeque<Recorded>) -> Result<Recorded> {
        self.check()?;
        if !queue.is_alive() {
            return Err(self.fail(Error::ShutDown));
        }
        let epoch = self.open.fetch_add(1, Ordering::AcqRel);
        let event = queue.record().map_err(|cause| self.fail(cause))?;
        events.push_back((epoch, Arc::clone(&event)));
        Ok((epoch, event))
    }

    /// The first event that covers `epoch`, recorded now if need be. `None` if the epoch has
    /// passed, or if recording must wait for the stream's user.
    fn cover(&self, epoch: u64, events: &mut VecDeque<Recorded>) -> Result<Option<Recorded>> {
        if self.has_passed(epoch) {
            return Ok(None);
        }
        self.check()?;
        if let Some(found) = events.get(events.partition_point(|(closed, _)| *closed < epoch)) {
            return if found.1.is_alive() {
                Ok(Some(found.clone()))
            } else {
                Err(self.fail(Error::ShutDown))
            };
        }
        let Some(queue) = self.queue.upgrade().filter(|_| !self.is_eager()) else {
            return Ok(None);
        };
        if queue.is_alive() && queue.capture().map_err(|cause| self.fail(cause))?.is_some() {
            return Ok(None);
        }
        self.record(&*queue, events).map(Some)
    }

    /// Queries events in order, until one is pending or `epoch` has passed.
    fn retire(&self, events: &mut VecDeque<Recorded>, epoch: u64) -> Result<()> {
        while let Some((closed, event)) = events.front().filter(|_| !self.has_passed(epoch)) {
            if !self.has_passed(*closed) && !event.query().map_err(|cause| self.fail(cause))? {
                break;
            }
            self.passed.fetch_max(*closed, Ordering::AcqRel);
            events.pop_front();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    #[inline]
    fn has_passed(&self, epoch: u64) -> bool {
        self.passed.load(Ordering::Acquire) >= epoch
    }
}

/// Events of streams that are gone. The last fence may be dropped with a buffer or under a pool's
/// lock, where no driver may be called, so they are destroyed later.
static STRAY_EVENTS: Mutex<Vec<(Origin, Arc<dyn Event>)>> = Mutex::new(Vec::new());

impl Drop for Timeline {
    fn drop(&mut self) {
        let events = std::mem::take(unshared(&mut self.events));
        if events.is_empty() {
            return;
        }
        if self.origin.is_here() {
            lock(&STRAY_EVENTS).extend(events.into_iter().map(|(_, event)| (self.origin, event)));
        } else {
            std::mem::forget(events);
        }
    }
}

/// Destroys the events that dropped streams left behind. Calls drivers.
pub(crate) fn destroy_stray_events() {
    let strays = std::mem::take(&mut *lock(&STRAY_EVENTS));
    for (origin, event) in strays {
        if !origin.is_here() || !event.is_alive() {
            std::mem::forget(event);
        }
    }
}

/// An epoch of one stream.
#[derive(Clone, Debug)]
pub(crate) struct Point {
    pub(crate) timeline: Arc<Timeline>,
    pub(crate) epoch: u64,
}

impl Point {
    #[inline]
    pub(crate) fn is_on(&self, timeline: &Arc<Timeline>) -> bool {
        Arc::ptr_eq(&self.timeline, timeline)
    }

    #[inline]
    pub(crate) fn has_passed(&self) -> bool {
        self.timeline.has_passed(self.epoch)
    }

    pub(crate) fn state(&self) -> State {
        if self.has_passed() {
            State::Passed
        } else if self.timeline.has_failed() {
            State::Failed
        } else {
            State::Pending
        }
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        if !self.has_passed() {
            self.timeline.origin.check()?;
            let mut events = lock(&self.timeline.events);
            if self.timeline.cover(self.epoch, &mut events)?.is_some() {
                self.timeline.retire(&mut events, self.epoch)?;
            }
        }
        Ok(self.has_passed())
    }

    /// The event to wait for, or `None` if the point has passed.
    pub(super) fn event(&self) -> Result<Option<Recorded>> {
        if self.has_passed() {
            return Ok(None);
        }
        self.timeline.origin.check()?;
        match self.timeline.cover(self.epoch, &mut lock(&self.timeline.events))? {
            None if !self.has_passed() => Err(Error::Busy("a stream that is capturing a graph")),
            found => Ok(found),
        }
    }

    pub(crate) fn wait(&self, deadline: Deadline) -> Result<bool> {
        let Some((closed, event)) = self.event()? else { return Ok(true) };
        let timeline = &self.timeline;
        if !event.wait(deadline.remaining()).map_err(|cause| timeline.fail(cause))? {
            return Ok(false);
        }
        timeline.passed.fetch_max(closed, Ordering::AcqRel);
        lock(&timeline.events).retain(|(later, _)| *later > closed);
        Ok(true)
    }
}
