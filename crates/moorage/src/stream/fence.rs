//! The end of some work on a stream or a transport.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::alarm::wake_by;
use super::graph::Capture;
use super::ticket::{Signal, Watcher};
use super::timeline::Point;
use crate::error::{Error, Result};
use crate::sync::{Deadline, Seat, interrupt};

/// A point on a [`Stream`](super::Stream), or the completion of a [`Ticket`](super::Ticket).
///
/// A fence passes once, or fails for good: when its ticket is dropped, or its stream's driver
/// reports an error. A task can [await](super::FenceFuture) it, by value or by reference.
#[derive(Clone, Debug)]
pub struct Fence(pub(super) Target);

#[derive(Clone, Debug)]
pub(super) enum Target {
    Passed,
    Stream(Point),
    Ticket(Arc<Signal>),
}

/// What is known of a fence without asking a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum State {
    Passed,
    Pending,
    Failed,
}

impl Fence {
    /// A fence that has passed already, for work that was done at once.
    pub const fn passed() -> Self {
        Self(Target::Passed)
    }

    /// A fence that has failed, for work whose end nobody can tell.
    pub(crate) fn abandoned() -> Self {
        super::Ticket::new().1
    }

    pub(super) fn of_ticket(signal: Arc<Signal>) -> Self {
        Self(Target::Ticket(signal))
    }

    /// Whether it has passed. May call the driver; does not block.
    ///
    /// # Errors
    ///
    /// [`Error::Abandoned`] if its ticket was dropped uncompleted, or its stream's error if that has
    /// failed. Either way it will never pass.
    pub fn poll(&self) -> Result<bool> {
        match &self.0 {
            Target::Passed => Ok(true),
            Target::Stream(point) => point.poll(),
            Target::Ticket(signal) => ticket_outcome(signal.reported_state()),
        }
    }

    /// Blocks until it passes.
    ///
    /// # Errors
    ///
    /// Those of [`poll`](Self::poll). [`Error::Busy`] if it has no event yet, and its stream cannot
    /// record one because of a graph capture. It can still pass then, so wait again after the capture.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(Deadline::NEVER).map(drop)
    }

    /// Blocks until it passes, or returns `false` after `timeout`. A long wait sleeps.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        self.wait_until(Deadline::after(timeout))
    }

    pub(crate) fn wait_until(&self, deadline: Deadline) -> Result<bool> {
        interrupt::wait_in_turns(deadline, |deadline| match &self.0 {
            Target::Passed => Ok(true),
            Target::Stream(point) => point.wait(deadline),
            Target::Ticket(signal) => ticket_outcome(signal.wait(deadline)),
        })
    }

    /// Has `waker` woken once it is worth asking again. For a ticket that is only when it has settled.
    ///
    /// The waker is kept until then. So a future that may be cancelled awaits the fence instead.
    pub(crate) fn wake_on_change(&self, waker: &Waker) {
        let seat = Seat::of(waker);
        match &self.0 {
            Target::Ticket(signal) if signal.wake_when_settled(seat, waker) == State::Pending => {}
            Target::Stream(point) => wake_by(point.alarm(), waker),
            _ => waker.wake_by_ref(),
        }
    }

    /// Has `watcher` called when the fence's ticket is completed or abandoned. Gives it back if that
    /// has happened, or if the fence is no ticket's.
    pub(crate) fn watch_ticket<W: Watcher>(&self, watcher: W) -> Result<(), W> {
        match &self.0 {
            Target::Ticket(signal) => signal.watch(watcher),
            _ => Err(watcher),
        }
    }

    /// Has `sequel` called once the fence's ticket has settled, and before any task is woken for that.
    /// Unlike a watcher, it may settle other tickets. With no ticket it is called at once.
    pub(crate) fn after_ticket(&self, sequel: impl FnOnce() + Send + 'static) {
        match &self.0 {
            Target::Ticket(signal) => signal.then(sequel),
            _ => sequel(),
        }
    }

    /// Whether it waits for a ticket that was dropped, and that only its [`Peer`](super::Peer) can end.
    pub(crate) fn is_stranded(&self) -> bool {
        matches!(&self.0, Target::Ticket(signal) if signal.is_stranded())
    }

    /// Whether it is a ticket's, for which no stream can wait without blocking the CPU.
    pub fn is_ticket(&self) -> bool {
        matches!(self.0, Target::Ticket(_))
    }

    /// Whether it passed because its [`Peer`](super::Peer) was recalled.
    pub fn was_recalled(&self) -> bool {
        matches!(&self.0, Target::Ticket(signal) if signal.was_recalled())
    }

    /// What tells its ticket from all others that exist, if it is a ticket's.
    pub(crate) fn ticket_address(&self) -> Option<usize> {
        if let Target::Ticket(signal) = &self.0 { Some(Arc::as_ptr(signal).addr()) } else { None }
    }

    pub(crate) fn is_ticket_of(&self, other: &Self) -> bool {
        matches!((&self.0, &other.0), (Target::Ticket(a), Target::Ticket(b)) if Arc::ptr_eq(a, b))
    }

    /// The capture of the graph that has this fence, which `new` makes for the first who asks.
    pub(super) fn capture_or(&self, new: impl FnOnce() -> Arc<Capture>) -> Arc<Capture> {
        match &self.0 {
            Target::Ticket(signal) => signal.capture_or(new),
            _ => new(),
        }
    }

    pub(crate) fn point(&self) -> Option<&Point> {
        match &self.0 {
            Target::Stream(point) => Some(point),
            _ => None,
        }
    }

    pub(crate) fn state(&self) -> State {
        match &self.0 {
            Target::Passed => State::Passed,
            Target::Stream(point) => point.state(),
            Target::Ticket(signal) => signal.state(),
        }
    }
}

impl From<Point> for Fence {
    fn from(point: Point) -> Self {
        Self(Target::Stream(point))
    }
}

fn ticket_outcome(state: State) -> Result<bool> {
    match state {
        State::Passed => Ok(true),
        State::Pending => Ok(false),
        State::Failed => Err(Error::Abandoned),
    }
}
