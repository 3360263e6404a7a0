//! The thread that wakes the tasks of [alarms](super::alarm) which have come due.
//!
//! It starts when a task first has to wait for a stream, or when a transfer has to be polled, and ends
//! once it has been idle for a while.
//!
//! Unless a waker does, it calls no driver. So it cannot spoil a capture, or meet a driver that is
//! being unloaded as the process exits.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::alarm::Alarm;
use crate::os::signals::spawn_without_signals;
use crate::process::Origin;
use crate::sync::lock;

/// How long it stays with nothing to do, so that a series of short waits needs one thread.
const LINGER: Duration = Duration::from_secs(1);

struct Agenda {
    /// By when they are due, and then by their address.
    alarms: BTreeMap<(Instant, usize), Arc<Alarm>>,
    /// The process in which the thread runs, if it does.
    thread: Option<Origin>,
}

/// An alarm's lock comes before this one.
static AGENDA: Mutex<Agenda> = Mutex::new(Agenda { alarms: BTreeMap::new(), thread: None });
/// Signalled when another alarm becomes the first.
static SOONER: Condvar = Condvar::new();

fn agenda() -> MutexGuard<'static, Agenda> {
    let mut agenda = lock(&AGENDA);
    // A forked child has neither its parent's thread nor its tasks.
    if agenda.thread.take_if(|origin| !origin.is_here()).is_some() {
        std::mem::forget(std::mem::take(&mut agenda.alarms));
    }
    agenda
}

/// Has the tasks of `alarm` woken at `time`, and no longer at `instead_of`.
pub(super) fn schedule(alarm: &Arc<Alarm>, instead_of: Option<Instant>, time: Instant) {
    let (mut agenda, address) = (agenda(), Arc::as_ptr(alarm).addr());
    instead_of.and_then(|before| agenda.alarms.remove(&(before, address)));
    if agenda.alarms.first_key_value().is_none_or(|(&(first, _), _)| time < first) {
        SOONER.notify_one();
    }
    agenda.alarms.insert((time, address), Arc::clone(alarm));
}

/// Starts the thread, unless it runs. It does not end while an alarm is scheduled.
pub(super) fn start() -> io::Result<()> {
    let mut agenda = agenda();
    if agenda.thread.is_none() {
        spawn_without_signals("moorage-wake", || {
            std::iter::from_fn(next_due).for_each(|alarm| alarm.wake_tasks());
        })?;
        agenda.thread = Some(Origin::here());
    }
    Ok(())
}

/// Does the work of a thread that could not be started.
pub(super) fn wake_all_now() {
    let alarms = std::mem::take(&mut agenda().alarms);
    alarms.into_values().for_each(|alarm| alarm.wake_tasks());
}

/// Blocks until an alarm is due. `None` means that the thread must end.
fn next_due() -> Option<Arc<Alarm>> {
    let (mut agenda, idle_until) = (agenda(), Instant::now() + LINGER);
    loop {
        let until = agenda.alarms.first_key_value().map_or(idle_until, |(&(due, _), _)| due);
        let Some(pause) = until.checked_duration_since(Instant::now()) else { break };
        agenda = SOONER.wait_timeout(agenda, pause).unwrap_or_else(PoisonError::into_inner).0;
    }
    let due = agenda.alarms.pop_first().map(|(_, alarm)| alarm);
    agenda.thread = agenda.thread.filter(|_| due.is_some());
    due
}
