//! Sleeping until an event completes.
//!
//! Each event that somebody sleeps on has one *alarm*, however many sleep and however often they ask.
//! The driver *rings* it from a thread of its own, on which no driver may be called. A task's waker may
//! do anything, so a ring only makes the alarm *due*, and the [wake thread](super::wake_thread) wakes
//! the tasks.
//!
//! A ring proves nothing: whoever is woken asks the event. So an alarm that no driver will ring simply
//! comes due after a pause. That covers a backend without callbacks, and a capture that is in the way.

use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::queue::Event;
use super::wake_thread;
use crate::error::Result;
use crate::sync::{Deadline, Seat, Wakers, collect_wakes, is_inside_backend_call, lock, wake};

/// Without a ring to come, a pause is this part of the wait so far, within the two bounds.
const PAUSES_IN_A_WAIT: u32 = 16;
const SHORTEST_PAUSE: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// The pause while a ring is to come. A driver that has shut down never rings, and one may run its
/// callbacks one at a time, behind a slow one of the program's.
const BACKSTOP: Duration = Duration::from_secs(1);
/// The same for a thread, whose look wakes no executor and so costs less.
const THREAD_BACKSTOP: Duration = Duration::from_millis(20);
/// How long a thread polls before it first sleeps, since a ring comes later than a poll would.
const POLL_FIRST: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Alarm {
    state: Mutex<AlarmState>,
    /// Threads sleep here.
    rung: Condvar,
}

#[derive(Debug)]
struct AlarmState {
    ring: Ring,
    /// When the wait began, or the alarm rang.
    since: Instant,
    /// When the wake thread comes for `tasks`. It is set whenever there are any.
    due: Option<Instant>,
    tasks: Wakers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ring {
    NotPromised,
    /// Some thread is asking the driver.
    Requested,
    Promised,
    /// The driver is not asked again, or one that rings too early would make a task spin.
    Over,
}

impl AlarmState {
    fn pause(&self) -> Duration {
        match self.ring {
            Ring::Promised => BACKSTOP,
            _ => (self.since.elapsed() / PAUSES_IN_A_WAIT).clamp(SHORTEST_PAUSE, LONGEST_PAUSE),
        }
    }
}

impl Alarm {
    pub(super) fn new() -> Arc<Self> {
        let (since, tasks) = (Instant::now(), Wakers::new());
        let state = Mutex::new(AlarmState { ring: Ring::NotPromised, since, due: None, tasks });
        Arc::new(Self { state, rung: Condvar::new() })
    }

    /// Asks the driver to ring when `event` completes, unless it has agreed before.
    pub(super) fn set(self: &Arc<Self>, event: &dyn Event) {
        let advance = |from, to| {
            let ring = &mut lock(&self.state).ring;
            (*ring == from).then(|| *ring = to).is_some()
        };
        // The driver may ring before it returns, so the lock is not held across the call.
        if advance(Ring::NotPromised, Ring::Requested) {
            let agreed = event.wake_when_complete(Waker::from(Arc::clone(self)));
            advance(Ring::Requested, if agreed { Ring::Promised } else { Ring::NotPromised });
        }
    }

    /// Wakes all who sleep on it. It calls no driver and no waker, so any thread may, under any lock.
    pub(super) fn ring(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        (state.ring, state.since) = (Ring::Over, Instant::now());
        self.rung.notify_all();
        if state.due.is_some() {
            // The wake thread has this alarm or is waking it. Either way it needs no starting.
            self.come_due_by(Instant::now(), &mut state);
        }
    }

    #[cfg(all(loom, test))]
    pub(super) fn has_rung(&self) -> bool {
        lock(&self.state).ring == Ring::Over
    }

    /// Whether the event is not worth asking: its ring is still to come, and is not overdue.
    pub(super) fn is_silent(&self) -> bool {
        let state = lock(&self.state);
        state.ring == Ring::Promised && state.due.is_some()
    }

    /// Has `waker` woken when it is worth asking the event again.
    pub(super) fn add_task(self: &Arc<Self>, seat: Seat, waker: &Waker) {
        let waker = waker.clone();
        let mut state = lock(&self.state);
        let replaced = state.tasks.insert(seat, waker);
        self.come_due_by(Instant::now() + state.pause(), &mut state);
        drop(state);
        drop(replaced);
        // A task that polls without rest is better than one that hangs.
        if wake_thread::start().is_err() {
            wake_thread::wake_all_now();
        }
    }

    pub(super) fn remove_task(&self, seat: Seat) {
        let removed = lock(&self.state).tasks.remove(&seat);
        drop(removed);
    }

    fn come_due_by(self: &Arc<Self>, time: Instant, state: &mut AlarmState) {
        if state.due.is_none_or(|due| time < due) {
            wake_thread::schedule(self, state.due.replace(time), time);
        }
    }

    pub(super) fn wake_tasks(&self) {
        let mut state = lock(&self.state);
        state.due = None;
        let tasks = std::mem::take(&mut state.tasks);
        drop(state);
        tasks.into_values().for_each(wake);
    }

    /// Blocks until it is worth asking the event again, or until the deadline.
    fn block(&self, deadline: Deadline) {
        let state = lock(&self.state);
        let left = deadline.remaining().unwrap_or(Duration::MAX);
        let pause = state.pause().min(THREAD_BACKSTOP).min(left);
        drop(self.rung.wait_timeout(state, pause));
    }
}

/// Has `waker` woken by `alarm`, or at once if there is none.
pub(super) fn wake_by(alarm: Option<Arc<Alarm>>, waker: &Waker) {
    match alarm {
        Some(alarm) => alarm.add_task(Seat::of(waker), waker),
        None => waker.wake_by_ref(),
    }
}

/// Runs `settle`, which ends several things, and only then wakes their tasks. A waker may run its task
/// in place, which could otherwise block on a thing that this thread has yet to end.
///
/// Such a task may also need a lock that this thread holds, so then the wake thread wakes it.
pub(crate) fn settle_together(settle: impl FnOnce()) {
    let wakers = collect_wakes(settle);
    let later = is_inside_backend_call().then(|| Pauses::starting_at(Duration::ZERO));
    let is_handed_over = |waker: &Waker| later.as_ref().is_some_and(|it| it.wake_after_next(waker));
    wakers.into_iter().filter(|waker| !is_handed_over(waker)).for_each(wake);
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

/// The pauses between the polls of something that nothing rings for. They grow as the wait does.
#[derive(Debug)]
pub(crate) struct Pauses(Arc<Alarm>);

impl Pauses {
    pub(crate) fn starting_at(first: Duration) -> Self {
        let alarm = Alarm::new();
        // As if the wait were so old already that its pauses had grown to that.
        let since = Instant::now().checked_sub(first * PAUSES_IN_A_WAIT);
        lock(&alarm.state).since = since.unwrap_or_else(Instant::now);
        Self(alarm)
    }

    /// Has `waker` woken after the next pause. Returns `false` if no thread can be started for that.
    pub(crate) fn wake_after_next(&self, waker: &Waker) -> bool {
        wake_thread::start().map(|()| self.0.add_task(Seat::of(waker), waker)).is_ok()
    }
}

/// Waits with a timeout, for an event whose driver has no such call. An event keeps one for all its
/// waits, so that its driver is asked for one ring.
#[derive(Debug, Default)]
pub(crate) struct TimedWaits(OnceLock<Arc<Alarm>>);

impl TimedWaits {
    /// Sleeps until `is_complete` says yes, or returns `false` at the deadline. The driver of `event`
    /// cuts the sleep short if it can.
    pub(crate) fn wait(
        &self,
        event: Option<&dyn Event>,
        deadline: Deadline,
        mut is_complete: impl FnMut() -> Result<bool>,
    ) -> Result<bool> {
        let first = if self.0.get().is_none() { POLL_FIRST } else { Duration::ZERO };
        let first = first.min(deadline.remaining().unwrap_or(Duration::MAX));
        let mut has_completed = Deadline::after(first).poll(&mut is_complete)?;
        while !has_completed && !deadline.has_passed() {
            let alarm = self.0.get_or_init(Alarm::new);
            event.inspect(|&event| alarm.set(event));
            alarm.block(deadline);
            has_completed = is_complete()?;
        }
        Ok(has_completed)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_first_pause_is_as_long_as_was_asked() {
        let first = Duration::from_millis(5);
        assert!(lock(&Pauses::starting_at(first).0.state).pause() >= first);
    }
}
