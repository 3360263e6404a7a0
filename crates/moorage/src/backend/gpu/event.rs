//! A stream's events: recording them cheaply, and asking about them safely.
//!
//! A CUDA event stands alone. A HIP event keeps a bare pointer to its stream, and the runtime follows
//! it at every question: into freed memory if the stream is gone, and to spoil the capture if the
//! stream has begun one since. [`Follows`] lists how each sort of stream avoids both.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock, Weak};
use std::task::Waker;
use std::time::Duration;

use super::context::Context;
use super::driver::{Capturing, Driver, Handle, has_status, status};
use super::handle::StreamHandle;
use super::relay::Relay;
use super::side_streams::Position;
use crate::error::{Error, Result};
use crate::stream::{Event, TimedWaits};
use crate::sync::{Deadline, lock};

const CAPTURING: Error = Error::Busy("a stream that is capturing a graph");

/// Once a stream has more events than this, whoever asks about one asks about the later ones too.
/// Changing the capture mode for a question costs more calls than the question does.
const BACKLOG: usize = 16;

/// The stream that the driver looks at when it is given one of our events.
#[derive(Debug)]
pub(super) enum Follows {
    /// None: the event is CUDA's, or is on HIP's null stream.
    Nothing,
    /// A stream that we made. It is asked about captures first. `None` once we have destroyed it,
    /// by when its work was over.
    Own(RwLock<Option<Handle>>),
    /// A stream that stands in for the caller's, and neither captures nor goes away.
    Relay(Arc<Relay>),
}

/// What one stream's events share. It lives as long as the last of them.
#[derive(Debug)]
pub(super) struct Recorder {
    /// No other recorder ever has it.
    id: u64,
    /// How many events it has recorded.
    recorded: AtomicU64,
    context: &'static Context,
    /// The green context of the stream, in which its events must be made.
    green: Option<Handle>,
    follows: Follows,
    /// Events that nobody holds, to be recorded again. `None` once the queue is gone.
    spare: Mutex<Option<Vec<Handle>>>,
    latest: Mutex<Weak<GpuEvent>>,
}

impl Recorder {
    pub(super) fn new(context: &'static Context, green: Option<Handle>, follows: Follows) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            recorded: AtomicU64::new(0),
            context,
            green,
            follows,
            spare: Mutex::new(Some(Vec::new())),
            latest: Mutex::default(),
        }
    }

    /// Records an event after the stream's work.
    pub(super) fn record(self: &Arc<Self>, stream: StreamHandle) -> Result<Arc<GpuEvent>> {
        let mut event = self.record_directly(stream)?;
        if let Follows::Relay(relay) = &self.follows {
            // SAFETY: the event was just recorded on that stream.
            event.is_captured = !stream.call(|driver, stream| unsafe {
                // Another thread may just have begun a capture, into which its event would draw the relay.
                if driver.capturing(stream)? != Capturing::No {
                    return Ok(false);
                }
                match relay.take_over(driver, event.handle) {
                    Err(error) if has_status(&error, status::CAPTURE_ISOLATION) => Ok(false),
                    taken => taken.map(|()| true),
                }
            })?;
        }
        Ok(self.chain(event))
    }

    /// Records an event after the work of all the context's streams.
    pub(super) fn record_context(self: &Arc<Self>) -> Result<Arc<GpuEvent>> {
        let event = self.unrecorded()?;
        // SAFETY: the event is valid, and of this context.
        self.context.by_handle(|driver| unsafe { driver.record_context(event.handle) })?;
        Ok(self.chain(event))
    }

    /// Makes `event` the latest.
    fn chain(&self, event: GpuEvent) -> Arc<GpuEvent> {
        let event = Arc::new(event);
        let earlier = std::mem::replace(&mut *lock(&self.latest), Arc::downgrade(&event));
        if let Some(earlier) = earlier.upgrade() {
            earlier.next.get_or_init(|| Arc::downgrade(&event));
        }
        event
    }

    /// Marks the work that the stream has captured so far.
    pub(super) fn record_in_capture(self: &Arc<Self>, stream: StreamHandle) -> Result<GpuEvent> {
        let mut event = self.record_directly(stream)?;
        event.is_captured = true;
        Ok(event)
    }

    fn record_directly(self: &Arc<Self>, stream: StreamHandle) -> Result<GpuEvent> {
        let event = self.unrecorded()?;
        // SAFETY: both handles are valid, and of one context.
        stream.call(|driver, stream| unsafe { driver.record_event(event.handle, stream) })?;
        Ok(event)
    }

    fn unrecorded(self: &Arc<Self>) -> Result<GpuEvent> {
        self.context.check()?;
        let spare = lock(&self.spare).as_mut().and_then(Vec::pop);
        // SAFETY: a green context outlives the queue of its stream.
        let create = || self.context.while_current(|it| unsafe { it.create_event(self.green) });
        Ok(GpuEvent {
            recorder: Arc::clone(self),
            handle: spare.map_or_else(create, Ok)?,
            is_captured: false,
            is_complete: AtomicBool::new(false),
            next: OnceLock::new(),
            serial: self.recorded.fetch_add(1, Ordering::Relaxed),
            timed_waits: TimedWaits::default(),
        })
    }

    /// Destroys the spare events, and from now on each event that is dropped.
    pub(super) fn stop(&self, driver: &dyn Driver) {
        for event in lock(&self.spare).take().into_iter().flatten() {
            // SAFETY: nobody holds it, and it may be destroyed while it is pending.
            let _ = unsafe { driver.destroy_event(event) };
        }
    }

    /// Destroys the stream that the events were recorded on.
    ///
    /// # Safety
    ///
    /// The stream is ours, and is not used again.
    pub(super) unsafe fn destroy_stream(&self, driver: &dyn Driver, stream: Handle) -> Result<()> {
        // SAFETY: the caller's promise. No event is asked about while the lock is held, or after.
        unsafe {
            let Follows::Own(followed) = &self.follows else {
                return driver.destroy_stream(stream);
            };
            // Destroying waits too, but does not say whether the work failed. If it did, the stream
            // stays, and its events report that.
            if driver.capturing(stream)? == Capturing::No {
                match driver.synchronize_stream(stream) {
                    Err(error) if has_status(&error, status::CAPTURE_UNSUPPORTED) => {}
                    waited => waited?,
                }
            }
            let mut followed = followed.write().unwrap_or_else(PoisonError::into_inner);
            driver.destroy_stream(stream).map(|()| *followed = None)
        }
    }
}

/// An event that has been recorded. One that never was would read as complete.
#[derive(Debug)]
pub(super) struct GpuEvent {
    recorder: Arc<Recorder>,
    handle: Handle,
    /// Whether it belongs to a graph, and so can never be asked about.
    is_captured: bool,
    is_complete: AtomicBool,
    /// The event that the stream recorded after this one.
    next: OnceLock<Weak<GpuEvent>>,
    /// How many its recorder had recorded before it.
    serial: u64,
    timed_waits: TimedWaits,
}

impl GpuEvent {
    pub(super) fn context(&self) -> &'static Context {
        self.recorder.context
    }

    /// Makes later work on `stream` wait for this event.
    pub(super) fn hold_up(&self, stream: StreamHandle) -> Result<()> {
        stream.call(|driver, stream| {
            // SAFETY: both handles are valid and of one driver, which waits across its GPUs.
            let wait = || unsafe { driver.wait_event(stream, self.handle) };
            if self.is_captured { wait() } else { self.touch(driver, wait).map(drop) }
        })
    }

    /// Runs `call`, which gives the event to the driver, unless that would do harm. `None` means that
    /// the event has completed and its stream is gone.
    fn touch<T>(&self, driver: &dyn Driver, call: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        if self.is_captured {
            return Err(CAPTURING);
        }
        let Follows::Own(followed) = &self.recorder.follows else { return call().map(Some) };
        let followed = followed.read().unwrap_or_else(PoisonError::into_inner);
        let Some(stream) = *followed else { return Ok(None) };
        // SAFETY: the lock keeps the stream.
        match unsafe { driver.capturing(stream) }? {
            Capturing::No => call().map(Some),
            _ => Err(CAPTURING),
        }
    }

    fn ask_driver(&self, driver: &dyn Driver) -> Result<bool> {
        // SAFETY: the event lives until this is dropped.
        let answer = self.touch(driver, || unsafe { driver.query_event(self.handle) })?;
        let is_complete = answer.unwrap_or(true);
        self.is_complete.fetch_or(is_complete, Ordering::AcqRel);
        Ok(is_complete)
    }

    /// Whether it has completed, or [`Error::Busy`] if a capture keeps us from asking.
    fn ask(&self) -> Result<bool> {
        if self.is_complete.load(Ordering::Acquire) {
            return Ok(true);
        }
        self.context().relaxed(|driver| {
            let is_complete = self.ask_driver(driver)?;
            if is_complete && Arc::strong_count(&self.recorder) > BACKLOG {
                let next = |event: &Self| event.next.get()?.upgrade();
                // Whoever asks about a failed event itself is told again.
                std::iter::successors(next(self), |event| next(event))
                    .take(4 * BACKLOG)
                    .all(|event| event.ask_driver(driver) == Ok(true));
            }
            Ok(is_complete)
        })
    }
}

// SAFETY: only the driver's "success" counts as completion, for this event or for its whole stream.
unsafe impl Event for GpuEvent {
    fn query(&self) -> Result<bool> {
        match self.ask() {
            Err(Error::Busy(_)) => Ok(false),
            answer => answer,
        }
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        if let Some(timeout) = timeout {
            return self.timed_waits.wait(Some(self), Deadline::after(timeout), || self.ask());
        }
        let waited = self.context().relaxed(|driver| {
            // SAFETY: the event lives until this is dropped.
            self.touch(driver, || unsafe { driver.synchronize_event(self.handle) })
        });
        match waited {
            // Before ROCm 6.2, a global capture anywhere forbids waiting, but not asking.
            Err(error) if has_status(&error, status::CAPTURE_UNSUPPORTED) => {
                self.timed_waits.wait(Some(self), Deadline::NEVER, || self.ask())
            }
            waited => waited.map(|_| true),
        }
    }

    fn wake_when_complete(&self, waker: Waker) -> bool {
        let position = Position { stream: self.recorder.id, serial: self.serial };
        let promised = self.context().call(|driver| {
            let hold_up = |side| {
                // SAFETY: both handles are valid. `touch` refuses an event that would draw the side
                // stream into a capture.
                self.touch(driver, || unsafe { driver.wait_event(side, self.handle) }).map(drop)
            };
            self.context().side_streams.call_back(driver, position, hold_up, waker)
        });
        // A failure that matters to the event shows when it is asked.
        promised == Ok(true)
    }

    fn is_alive(&self) -> bool {
        self.context().is_alive()
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        // The lock may be one that a parent held while it forked.
        if self.context().check().is_err() {
            return;
        }
        // HIP leaves a captured event pointing at the nodes of its graph.
        if let Some(spare) = lock(&self.recorder.spare).as_mut().filter(|_| !self.is_captured) {
            return spare.push(self.handle);
        }
        // SAFETY: the event is ours, and may be destroyed while it is pending or awaited.
        let _ = self.context().call(|driver| unsafe { driver.destroy_event(self.handle) });
    }
}
