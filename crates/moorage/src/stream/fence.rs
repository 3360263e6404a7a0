//! The end of some work on a stream or a transport.

use std::sync::Arc;
use std::time::Duration;

use super::ticket::Signal;
use super::timeline::Point;
use crate::error::{Error, Result};
use crate::sync::Deadline;

/// A point on a [`Stream`](super::Stream), or the completion of a [`Ticket`](super::Ticket).
///
/// A fence passes once, or fails for good: when its ticket is dropped, or its stream's driver
/// reports an error.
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
    pub(super) fn of_ticket(signal: Arc<Signal>) -> Self {
        Self(Target::Ticket(signal))
    }

    /// Whether it has passed. May call the driver; does not block.
    pub fn poll(&self) -> Result<bool> {
        match &self.0 {
            Target::Passed => Ok(true),
            Target::Stream(point) => point.poll(),
            Target::Ticket(signal) => ticket_outcome(signal.state()),
        }
    }

    /// Blocks until it passes.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(Deadline::NEVER).map(drop)
    }

    /// Blocks until it passes, or returns `false` after `timeout`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        self.wait_until(Deadline::after(timeout))
    }

    pub(crate) fn wait_until(&self, deadline: Deadline) -> Result<bool> {
        match &self.0 {
            Target::Passed => Ok(true),
            Target::Stream(point) => point.wait(deadline),
            Target::Ticket(signal) => ticket_outcome(signal.wait(deadline)),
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
