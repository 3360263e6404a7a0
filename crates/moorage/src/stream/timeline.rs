//! A stream's history as numbered epochs, so that a lazy fence is one load.
//!
//! Work belongs to the epoch that is open when it is enqueued. Recording an event closes that
//! epoch, and when the event completes, that epoch and all before it have passed. A fence on an open
//! epoch is *lazy*: its event is recorded when someone first asks, and so lands behind whatever the
//! stream was given in the meantime.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Waker;

use super::alarm::{Alarm, wake_by};
use super::fence::State;
use super::graph::{Captures, Membership};
use super::mode::Mode;
use super::order::Order;
use super::queue::{Event, Ownership, Queue};
use crate::deferred::Deferred;
use crate::error::{Error, Result};
use crate::process::Origin;
use crate::sync::modelled::{AtomicU64, Lock};
use crate::sync::{Deadline, ThreadId};

/// An event, and the epoch that it closes.
pub(super) type Recorded = (u64, Arc<dyn Event>);

/// No later epoch ever passes.
pub(super) const LAST_EPOCH: u64 = u64::MAX - 1;

/// A stream that nobody polls is polled once it has more events than this, and then once in as many.
const EVENT_BACKLOG: usize = 32;

/// The identity of a stream. Fences keep it alive, so it cannot be mistaken for a later stream.
#[derive(Debug)]
pub(crate) struct Timeline {
    /// No other stream of the process ever has it. It is never 0.
    pub(crate) id: u64,
    open: AtomicU64,
    passed: AtomicU64,
    /// The bits of a [`Mode`].
    mode: AtomicU64,
    /// The latest epoch that a use left without an event, because a capture had begun under its guard.
    /// Anyone may record that event, even on a private stream.
    owed: AtomicU64,
    /// The only thread that may call a per-thread stream.
    pub(super) thread: Option<ThreadId>,
    /// Once set, no further epoch passes.
    failure: OnceLock<Error>,
    /// Events not yet seen complete, by rising epoch. Held while recording, to keep that order.
    events: Lock<VecDeque<Recorded>>,
    /// The alarms that tasks sleep on, by the epoch that each one's event closes.
    alarms: Lock<BTreeMap<u64, Arc<Alarm>>>,
    /// Gone only after the last epoch in use was closed. A track has none.
    queue: Option<Weak<dyn Queue>>,
    /// Set if this is no stream, but a track of a capture. Nobody may poll or wait for its points.
    pub(crate) membership: Option<Membership>,
    pub(super) captures: Mutex<Captures>,
    /// The other streams that this one has waited for.
    pub(crate) order: Order,
    /// The memory type that the queue last said it reaches, which saves asking again.
    pub(super) reached: AtomicU64,
    pub(super) origin: Origin,
    /// The driver's handle, kept only to name the stream. It is 0 for a track.
    pub(crate) handle: usize,
}

impl Timeline {
    pub(super) fn new(queue: &Arc<dyn Queue>) -> Self {
        let mode = match queue.ownership() {
            Ownership::Synchronous | Ownership::Owned => 0,
            Ownership::Kept => Mode::ASKS,
            Ownership::Foreign | Ownership::PerThread => Mode::FOREIGN,
        };
        let mut timeline = Self::in_mode(mode);
        timeline.handle = queue.raw();
        timeline.queue = Some(Arc::downgrade(queue));
        timeline.thread = (queue.ownership() == Ownership::PerThread).then(ThreadId::current);
        timeline
    }

    pub(super) fn of_track(membership: Membership) -> Self {
        let mut timeline = Self::in_mode(0);
        timeline.membership = Some(membership);
        timeline
    }

    fn in_mode(mode: u64) -> Self {
        static IDS: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
        Self {
            id: IDS.fetch_add(1, Ordering::Relaxed),
            open: AtomicU64::new(1),
            passed: AtomicU64::new(0),
            mode: AtomicU64::new(mode),
            owed: AtomicU64::new(0),
            thread: None,
            failure: OnceLock::new(),
            events: Lock::default(),
            alarms: Lock::default(),
            queue: None,
            membership: None,
            captures: Mutex::default(),
            order: Order::default(),
            reached: AtomicU64::new(u64::MAX),
            origin: Origin::here(),
            handle: 0,
        }
    }

    /// The epoch of all work enqueued so far.
    ///
    /// `record` advances the epoch before it calls the driver. So if the driver ordered that event
    /// before our work, the driver's own synchronisation makes the new epoch visible here.
    #[inline]
    pub(crate) fn open_epoch(&self) -> u64 {
        self.open.load(Ordering::Acquire)
    }

    /// The latest epoch that is known to have passed.
    #[inline]
    pub(crate) fn passed_epoch(&self) -> u64 {
        self.passed.load(Ordering::Acquire)
    }

    /// Opens a new epoch, and returns the one before.
    pub(super) fn next_epoch(&self) -> u64 {
        self.open.fetch_add(1, Ordering::AcqRel)
    }

    /// Passes every epoch of a track.
    pub(super) fn pass_for_good(&self) {
        self.passed.store(LAST_EPOCH, Ordering::Release);
    }

    /// The latest epoch of `other` that all work from now on runs after. Calls no driver.
    pub(crate) fn latest_behind(&self, other: &Self) -> u64 {
        match (&self.membership, &other.membership) {
            _ if self.id == other.id => u64::MAX,
            (Some(ours), Some(theirs)) if ours.comes_after(theirs) => u64::MAX,
            _ => self.order.latest_of(other),
        }
    }

    #[inline(always)]
    pub(super) fn mode(&self) -> Mode {
        Mode(self.mode.load(Ordering::Acquire))
    }

    pub(super) fn set_flag(&self, flag: u64, on: bool) {
        match on {
            true => self.mode.fetch_or(flag, Ordering::AcqRel),
            false => self.mode.fetch_and(!flag, Ordering::AcqRel),
        };
    }

    /// Counts scopes and serial numbers, and returns the new mode.
    pub(super) fn add_to_mode(&self, amount: u64) -> Mode {
        Mode(self.mode.fetch_add(amount, Ordering::AcqRel).wrapping_add(amount))
    }

    /// Notes that `epoch` has work for which no event could be recorded.
    pub(super) fn owe_event(&self, epoch: u64) {
        self.owed.fetch_max(epoch, Ordering::AcqRel);
    }

    /// Whether an event that a use could not record is still missing.
    pub(super) fn owes_event(&self) -> bool {
        let recorded = self.events.lock().back().map_or(0, |&(closed, _)| closed);
        self.owed.load(Ordering::Acquire) > recorded.max(self.passed_epoch())
    }

    /// Whether its stream has been dropped, and gets no more work.
    pub(super) fn has_ended(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| queue.strong_count() == 0)
    }

    pub(super) fn is_for_this_thread(&self) -> bool {
        self.thread.is_none_or(|only| only == ThreadId::current())
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(cause.clone()))
    }

    /// Fails the stream for good, and returns its first failure.
    pub(super) fn fail(&self, cause: Error) -> Error {
        // In a forked child no epoch passes anyway, and whoever held a lock may not exist.
        if !self.origin.is_here() {
            return cause;
        }
        let first = self.failure.get_or_init(|| cause).clone();
        self.set_flag(Mode::FAILED, true);
        self.alarms.lock().values().for_each(Alarm::ring);
        first
    }

    /// As [`fail`](Self::fail), unless a capture merely stands in the way for a while.
    fn fail_unless_busy(&self, cause: Error) -> Error {
        if matches!(cause, Error::Busy(_)) { cause } else { self.fail(cause) }
    }

    /// Records an event now, and returns the epoch that it closes.
    pub(super) fn close(&self, queue: &dyn Queue) -> Result<u64> {
        self.origin.check()?;
        let mut events = self.events.lock();
        let (epoch, event) = self.record(queue)?;
        events.push_back((epoch, event));
        if events.len() > EVENT_BACKLOG && epoch.is_multiple_of(EVENT_BACKLOG as u64) {
            self.retire_backlog(&mut events, epoch)?;
        }
        Ok(epoch)
    }

    /// Gives the lazy fences their event, or fails them. No thread calls the queue afterwards.
    ///
    /// It opens no further epoch, not even for a moment: another thread may be giving a forgotten guard
    /// the open one as its fence, and no later event would ever close that.
    pub(super) fn close_for_good(&self, queue: &dyn Queue) {
        let mut events = self.events.lock();
        let graph =
            if self.is_for_this_thread() { queue.capture() } else { Err(Error::WrongThread) };
        let recorded = graph.and_then(|graph| match graph {
            Some(_) => Err(Error::Busy("an unfinished graph capture")),
            None => self.check_can_record(queue).and_then(|()| queue.record()),
        });
        match recorded {
            Ok(event) => events.push_back((self.open_epoch(), event)),
            Err(cause) => drop(self.fail(cause)),
        }
    }

    fn check_can_record(&self, queue: &dyn Queue) -> Result<()> {
        self.check()?;
        if queue.is_alive() { Ok(()) } else { Err(self.fail(Error::ShutDown)) }
    }

    /// The caller holds the lock on `events`.
    fn record(&self, queue: &dyn Queue) -> Result<Recorded> {
        self.check_can_record(queue)?;
        let epoch = self.next_epoch();
        Ok((epoch, queue.record().map_err(|cause| self.fail_unless_busy(cause))?))
    }

    /// The first event that covers `epoch`, recorded now if need be. `None` if the epoch has
    /// passed, or if a capture stands in the way.
    fn cover(&self, epoch: u64, events: &mut VecDeque<Recorded>) -> Result<Option<Recorded>> {
        if self.passed_epoch() >= epoch {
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
        let is_owed = epoch <= self.owed.load(Ordering::Acquire) && self.is_for_this_thread();
        let queue = self.queue.as_ref().filter(|_| is_owed || !self.mode().is_private());
        let Some(queue) = queue.and_then(Weak::upgrade) else { return Ok(None) };
        let is_capturing = || -> Result<bool> {
            let graph = if queue.is_alive() { queue.capture() } else { Ok(None) };
            graph.map(|graph| graph.is_some()).map_err(|cause| self.fail_unless_busy(cause))
        };
        let record = || {
            let recorded = (!is_capturing()?).then(|| self.record(&*queue)).transpose()?;
            // An unannounced capture may have begun since, and polling its event would spoil it.
            let is_caught = recorded.is_some() && self.mode().allows_capture() && is_capturing()?;
            Ok(recorded.filter(|_| !is_caught))
        };
        match record() {
            // Another stream's capture can block a default stream.
            Err(Error::Busy(_)) => Ok(None),
            recorded => recorded.inspect(|recorded| events.extend(recorded.clone())),
        }
    }

    /// Queries events in order, until one is pending or `epoch` has passed.
    fn retire(&self, events: &mut VecDeque<Recorded>, epoch: u64) -> Result<()> {
        while let Some((closed, event)) = events.front().filter(|_| self.passed_epoch() < epoch) {
            if self.passed_epoch() < *closed && !event.query().map_err(|cause| self.fail(cause))? {
                break;
            }
            self.passed.fetch_max(*closed, Ordering::AcqRel);
            events.pop_front();
        }
        Ok(())
    }

    /// As [`retire`](Self::retire), for many events. They complete in order, so it first tries a few of
    /// the latest, any of which would answer for all before it.
    fn retire_backlog(&self, events: &mut VecDeque<Recorded>, epoch: u64) -> Result<()> {
        for (closed, event) in [1, 4, 16].iter().filter_map(|&back| events.iter().nth_back(back)) {
            if event.query().map_err(|cause| self.fail(cause))? {
                self.passed.fetch_max(*closed, Ordering::AcqRel);
                self.forget_passed(events);
                return Ok(());
            }
        }
        self.retire(events, epoch)
    }

    /// The alarm of the event that closes `epoch`, or `None` if the stream has failed.
    fn alarm_at(&self, epoch: u64) -> Option<Arc<Alarm>> {
        let mut alarms = self.alarms.lock();
        // `fail` rings the alarms after it has set the failure. So it finds this one, or is seen here.
        self.check().ok()?;
        while let Some(passed) = alarms.first_entry().filter(|it| *it.key() <= self.passed_epoch())
        {
            passed.remove();
        }
        Some(Arc::clone(alarms.entry(epoch).or_insert_with(Alarm::new)))
    }

    /// The first event that closes `epoch` or a later one, if there is one yet. Calls no driver.
    fn event_from(&self, epoch: u64) -> Option<Recorded> {
        let events = self.events.lock();
        events.get(events.partition_point(|(closed, _)| *closed < epoch)).cloned()
    }

    fn wait_for(&self, (closed, event): Recorded, deadline: Deadline) -> Result<bool> {
        if !event.wait(deadline.remaining()).map_err(|cause| self.fail_unless_busy(cause))? {
            return Ok(false);
        }
        self.passed.fetch_max(closed, Ordering::AcqRel);
        self.forget_passed(&mut self.events.lock());
        Ok(true)
    }

    fn forget_passed(&self, events: &mut VecDeque<Recorded>) {
        let passed = self.passed_epoch();
        events.drain(..events.partition_point(|(closed, _)| *closed <= passed));
    }
}

/// The events of streams that are gone. The last fence may be dropped with a buffer or under a
/// pool's lock, where no driver may be called.
static STRAY_EVENTS: Deferred<VecDeque<Recorded>> = Deferred::new();

/// Leaves `events` for [`destroy_stray_events`].
pub(super) fn discard_events(origin: Origin, events: VecDeque<Recorded>) {
    if !events.is_empty() {
        STRAY_EVENTS.push(origin, events);
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        discard_events(self.origin, std::mem::take(self.events.unshared()));
    }
}

/// Destroys the events that dropped streams left behind. Calls drivers.
pub(crate) fn destroy_stray_events() {
    let events = STRAY_EVENTS.drain().flatten();
    events.filter(|(_, event)| !event.is_alive()).for_each(std::mem::forget);
}

/// An epoch of one stream. Epoch 0 has always passed.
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
        self.timeline.passed_epoch() >= self.epoch
    }

    #[inline]
    pub(crate) fn state(&self) -> State {
        if self.has_passed() {
            State::Passed
        } else if self.timeline.has_failed() {
            State::Failed
        } else {
            State::Pending
        }
    }

    /// Whether all work that `stream` gets from now on runs after this point. Calls no driver.
    #[inline]
    pub(crate) fn is_behind(&self, stream: &Arc<Timeline>) -> bool {
        self.is_on(stream)
            || (!self.timeline.has_failed() && stream.latest_behind(&self.timeline) >= self.epoch)
    }

    pub(crate) fn poll(&self) -> Result<bool> {
        if !self.has_passed() {
            self.timeline.origin.check()?;
            let mut events = self.timeline.events.lock();
            self.timeline.cover(self.epoch, &mut events)?;
            // Earlier epochs may pass even while a capture keeps this one from its event.
            if events.front().is_some_and(|(_, event)| event.is_alive()) {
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
        match self.timeline.cover(self.epoch, &mut self.timeline.events.lock())? {
            None if !self.has_passed() => {
                Err(Error::Busy(match self.timeline.is_for_this_thread() {
                    true => "a stream that is capturing a graph",
                    false => {
                        "another thread's default stream, which has had no event since a capture"
                    }
                }))
            }
            found => Ok(found),
        }
    }

    pub(crate) fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.event()?.map_or(Ok(true), |event| self.timeline.wait_for(event, deadline))
    }

    /// Has `waker` woken once the stream has passed another event on its way to this point, or has
    /// failed. That may be at once.
    pub(crate) fn wake_on_progress(&self, waker: &Waker) {
        wake_by(self.alarm_from(self.timeline.passed_epoch() + 1), waker);
    }

    /// The alarm that wakes a task when this point passes. `None` if it has, or has failed.
    pub(super) fn alarm(&self) -> Option<Arc<Alarm>> {
        self.alarm_from(self.epoch)
    }

    /// Gives this point its event, and sets an alarm on the first that closes `epoch` or a later one.
    fn alarm_from(&self, epoch: u64) -> Option<Arc<Alarm>> {
        if !matches!(self.event(), Ok(Some(_)) | Err(Error::Busy(_))) {
            return None;
        }
        let event = self.timeline.event_from(epoch);
        // Another thread may just have seen the wanted event pass, which leaves only later ones.
        if self.timeline.passed_epoch() >= epoch {
            return None;
        }
        match event {
            // A capture is in the way. Nothing rings when that ends, so the alarm comes due by time.
            None => self.timeline.alarm_at(epoch),
            Some((_, event)) if !event.is_alive() => None,
            Some((closed, event)) => {
                self.timeline.alarm_at(closed).inspect(|alarm| alarm.set(&*event))
            }
        }
    }

    /// Whether the driver will ring when this point passes, and has not yet. A poll is then wasted.
    pub(super) fn awaits_ring(&self) -> bool {
        if self.state() != State::Pending || !self.timeline.origin.is_here() {
            return false;
        }
        self.timeline.event_from(self.epoch).is_some_and(|(closed, event)| {
            let alarm = self.timeline.alarms.lock().get(&closed).cloned();
            event.is_alive() && alarm.is_some_and(|alarm| alarm.is_silent())
        })
    }

    /// Waits, for no time, for the next event on the way to this point. Unlike a poll, that runs the
    /// work of a backend which makes progress only while it is waited for.
    pub(crate) fn nudge(&self) -> Result<()> {
        if self.event()?.is_some() {
            let next = self.timeline.events.lock().front().cloned();
            next.map(|next| self.timeline.wait_for(next, Deadline::now())).transpose()?;
        }
        Ok(())
    }
}

#[cfg(all(loom, test))]
#[path = "timeline_tests.rs"]
mod tests;
