//! Ending a thread's long waits early, as Ctrl-C does in an interpreter.

use std::cell::Cell;
use std::time::Duration;

use super::{Deadline, is_inside_backend_call};
use crate::error::{Error, Result};

/// How long a wait goes on before it asks whether to stop.
const TURN: Duration = Duration::from_millis(50);

type Question = fn() -> bool;

thread_local! {
    static SHOULD_STOP: Cell<Option<Question>> = const { Cell::new(None) };
}

/// Runs `work`, whose waits on this thread end with [`Error::Interrupted`] once `should_stop` says so.
///
/// Those are the waits for a fence, for a pool's memory, for a pool to fall asleep, and for a loan's
/// owner. Each asks about ten times a second, or more often. A call into a driver is not cut short.
///
/// ```
/// use moorage::{Error, Ticket};
///
/// let (_ticket, fence) = Ticket::new();
/// assert_eq!(moorage::interruptible(|| true, || fence.wait()), Err(Error::Interrupted));
/// ```
pub fn interruptible<T>(should_stop: fn() -> bool, work: impl FnOnce() -> T) -> T {
    asking(Some(should_stop), work)
}

/// Runs `work`, whose waits must not be cut short.
pub(crate) fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    asking(None, work)
}

fn asking<T>(question: Option<Question>, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<Question>);

    impl Drop for Restore {
        fn drop(&mut self) {
            SHOULD_STOP.set(self.0);
        }
    }

    let _outer = Restore(SHOULD_STOP.replace(question));
    work()
}

/// Under a pool's growth lock a wait must see its work to the end, as a sleep's copy does.
fn question() -> Option<Question> {
    SHOULD_STOP.get().filter(|_| !is_inside_backend_call())
}

pub(crate) fn check() -> Result<()> {
    // The answer may come from a signal's handler, which can wait in turn.
    match question().is_some_and(uninterrupted) {
        true => Err(Error::Interrupted),
        false => Ok(()),
    }
}

/// Calls `wait`, which gives `false` at the deadline that it gets. On a thread that can be interrupted,
/// it does so in turns.
pub(crate) fn wait_in_turns(
    deadline: Deadline,
    wait: impl Fn(Deadline) -> Result<bool>,
) -> Result<bool> {
    while question().is_some() && deadline.remaining().is_none_or(|left| left > TURN) {
        if wait(Deadline::after(TURN))? {
            return Ok(true);
        }
        check()?;
    }
    wait(deadline)
}
