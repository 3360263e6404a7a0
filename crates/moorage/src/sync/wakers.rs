//! The tasks that wait for one thing, and waking them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use super::panics::contain;

/// Whose a waker is, so that a task which is polled again replaces its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Seat {
    /// That of one future, which leaves it when it is dropped.
    Future(u64),
    /// That of every waker with this data and these functions. It is kept until they are woken.
    Task(usize, usize),
}

impl Seat {
    /// A seat that nobody has had.
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self::Future(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    pub(crate) fn of(waker: &Waker) -> Self {
        Self::Task(waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr())
    }
}

/// It lives under its owner's lock. A waker may run any code when it is woken or dropped, so the
/// owner does both only after it has unlocked.
pub(crate) type Wakers = BTreeMap<Seat, Waker>;

thread_local! {
    /// Set within [`collect_wakes`]. It has no destructor, so it works while its thread exits.
    static COLLECTED: Cell<Option<ManuallyDrop<Vec<Waker>>>> = const { Cell::new(None) };
}

/// Wakes a task, perhaps from a drop. A waker's panic ends here, once the panic hook has shown it.
pub(crate) fn wake(waker: Waker) {
    match COLLECTED.take() {
        Some(mut collected) => {
            collected.push(waker);
            COLLECTED.set(Some(collected));
        }
        None => _ = contain(|| waker.wake()),
    }
}

/// Runs `work`, which neither blocks nor panics, and gives the wakers that it would have woken.
pub(crate) fn collect_wakes(work: impl FnOnce()) -> Vec<Waker> {
    let outer = COLLECTED.replace(Some(ManuallyDrop::default()));
    work();
    COLLECTED.replace(outer).map(ManuallyDrop::into_inner).unwrap_or_default()
}
