//! A transfer of a list through windows, for a transport that has no better way.
//!
//! Each group gets one window, and each entry one operation. Only a flush that succeeds proves that a
//! window has finished with the local bytes, so the ticket is completed once every window has had one.
//! Nothing says when a flush would succeed, so a transfer that is awaited or dropped is polled.

use std::sync::{Arc, Mutex, TryLockError};
use std::task::{Wake, Waker};
use std::time::Duration;

use super::{Completion, Direction, ListDescriptor, Rma, Window};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::process::Origin;
use crate::stream::{Pauses, Ticket};
use crate::sync::{Deadline, wake};

/// How many flushes of one window may fail before it is given up. A transport that reports a failed
/// operation in one flush may well confirm with the next that nothing is left in flight.
const MOST_FAILED_FLUSHES: u8 = 2;

/// # Safety
///
/// As for [`Rma::transfer`].
pub(super) unsafe fn start(
    rma: &(impl Rma + ?Sized),
    direction: Direction,
    list: &ListDescriptor,
    local: &[Span],
    ticket: Ticket,
) -> Result<Box<dyn Completion>> {
    // SAFETY: the peer made the list, so each key holds its group.
    let open = |key: &[u8], address, len| unsafe { rma.open(key, address, len) };
    let windows = match list.open_groups(rma.domain_name(), open) {
        Ok(windows) => windows,
        Err(cause) => {
            // SAFETY: nothing was started.
            unsafe { ticket.complete() };
            return Err(cause);
        }
    };
    // SAFETY: the caller keeps the spans until the ticket is completed, which is after the flushes.
    let started = list.steps(&windows, local).try_for_each(|(window, local, offset)| unsafe {
        match direction {
            Direction::Get => window.get(local, offset),
            Direction::Put => window.put(local, offset),
        }
    });
    let unflushed = windows.into_iter().flatten().map(|window| (window, 0)).collect();
    let state = Mutex::new(Flushes { unflushed, ticket: Some(ticket), failure: None });
    let pauses = Pauses::starting_at(Duration::ZERO);
    let completion = WindowCompletion(Arc::new(Flight { state, pauses, origin: Origin::here() }));
    // A transport that copies at once gives the local bytes back here, whoever waits or does not. A
    // failure is kept for the next call.
    let _ = completion.wait(Duration::ZERO);
    // After an operation that was refused, those before it go on as in a transfer that is dropped.
    started.map(|()| Box::new(completion) as _)
}

#[derive(Debug)]
struct Flushes {
    /// The windows that may still touch the local bytes, each with its count of failed flushes.
    unflushed: Vec<(Box<dyn Window>, u8)>,
    /// `None` once it is completed, or was dropped because a window was given up.
    ticket: Option<Ticket>,
    /// The first, which is reported once `unflushed` is empty.
    failure: Option<Error>,
}

impl Flushes {
    fn run(&mut self, deadline: Deadline) -> Result<bool> {
        let Self { unflushed, ticket, failure } = self;
        // Each is asked in every round, since a flush may be what sets its operations going.
        unflushed.retain_mut(|(window, failed)| {
            while *failed < MOST_FAILED_FLUSHES {
                match window.flush(deadline.remaining().unwrap_or(Duration::MAX)) {
                    Ok(()) => return false,
                    Err(Error::Timeout { .. }) => return true,
                    Err(cause) => _ = failure.get_or_insert(cause),
                }
                *failed += 1;
            }
            // Nothing will ever prove that it has finished, so the local bytes go to quarantine.
            *ticket = None;
            false
        });
        if !unflushed.is_empty() {
            return Ok(false);
        }
        if let Some(ticket) = ticket.take() {
            // SAFETY: each window has had a flush that began after its operations, and succeeded.
            unsafe { ticket.complete() };
        }
        failure.clone().map_or(Ok(true), Err)
    }
}

#[derive(Debug)]
struct Flight {
    state: Mutex<Flushes>,
    pauses: Pauses,
    origin: Origin,
}

impl Flight {
    fn wait(&self, deadline: Deadline) -> Result<bool> {
        self.origin.check()?;
        deadline.poll(|| match self.state.try_lock() {
            Ok(mut state) => state.run(deadline),
            // A flush that panicked left its window unflushed, which is still true.
            Err(TryLockError::Poisoned(state)) => state.into_inner().run(deadline),
            // Another thread is flushing, perhaps with a later deadline.
            Err(TryLockError::WouldBlock) => Ok(false),
        })
    }
}

/// A transfer that was dropped is its own task, which lives until the flushes are over. If no thread
/// can be started to wake it, its ticket is dropped with it.
impl Wake for Flight {
    fn wake(self: Arc<Self>) {
        if self.wait(Deadline::now()) == Ok(false) {
            self.pauses.wake_after_next(&Waker::from(Arc::clone(&self)));
        }
    }
}

#[derive(Debug)]
struct WindowCompletion(Arc<Flight>);

impl Completion for WindowCompletion {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        self.0.wait(Deadline::after(timeout))
    }

    fn wake_on_change(&self, waker: &Waker) {
        if !self.0.pauses.wake_after_next(waker) {
            waker.wake_by_ref();
        }
    }
}

impl Drop for WindowCompletion {
    fn drop(&mut self) {
        wake(Waker::from(Arc::clone(&self.0)));
    }
}
