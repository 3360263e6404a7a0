//! Ending a thread's long waits early, as Ctrl-C does in an interpreter.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::panic::{catch_unwind, resume_unwind};
use std::time::Duration;

use super::panics::{Payload, discard};
use super::{Deadline, is_inside_backend_call};
use crate::error::{Error, Result};

/// How long a wait goes on before it asks whether to stop.
const TURN: Duration = Duration::from_millis(50);

type Question = fn() -> bool;

thread_local! {
    static SHOULD_STOP: Cell<Option<Question>> = const { Cell::new(None) };
    /// The question's panic, until [`interruptible`] returns. It has no destructor, so it works while
    /// its thread exits.
    static PANIC: Cell<Option<ManuallyDrop<Payload>>> = const { Cell::new(None) };
}

/// Runs `work`, whose waits on this thread end with [`Error::Interrupted`] once `should_stop` says so.
///
/// Those are the waits for a fence, for a pool's memory, for a pool to fall asleep, and for a loan's
/// owner. Each asks about ten times a second, or more often. A call into a driver is not cut short.
///
/// If `should_stop` panics, it has said so for good, and the panic goes on once `work` has returned.
///
/// ```
/// use moorage::{Error, Ticket};
///
/// let (_ticket, fence) = Ticket::new();
/// assert_eq!(moorage::interruptible(|| true, || fence.wait()), Err(Error::Interrupted));
/// ```
pub fn interruptible<T>(should_stop: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Outer(Option<ManuallyDrop<Payload>>);

    impl Drop for Outer {
        fn drop(&mut self) {
            // One is left only if `work` has panicked too.
            let left = PANIC.replace(self.0.take());
            left.map(ManuallyDrop::into_inner).into_iter().for_each(discard);
        }
    }

    let _outer = Outer(PANIC.take());
    let outcome = asking(Some(should_stop), work);
    let Some(panic) = PANIC.take() else { return outcome };
    drop(outcome);
    resume_unwind(ManuallyDrop::into_inner(panic))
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

/// It never unwinds, so a wait has only its error to tidy up after.
pub(crate) fn check() -> Result<()> {
    let Some(should_stop) = question() else { return Ok(()) };
    // The answer may come from a signal's handler, which can wait in turn.
    let ask = || catch_unwind(|| uninterrupted(should_stop)).map_err(ManuallyDrop::new);
    match PANIC.take().map_or_else(ask, Err) {
        Ok(false) => return Ok(()),
        Ok(true) => {}
        Err(panic) => PANIC.set(Some(panic)),
    }
    Err(Error::Interrupted)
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
