//! The tasks that wait for one thing.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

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
