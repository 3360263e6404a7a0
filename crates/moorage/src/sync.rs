//! Locking and waiting helpers.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::Result;

/// Ignores poison: state under our locks is whole whenever a callback can panic, and drops must
/// not panic in turn.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// [`lock`] for a mutex that nobody else can see.
#[inline]
pub(crate) fn unshared<T>(mutex: &mut Mutex<T>) -> &mut T {
    mutex.get_mut().unwrap_or_else(PoisonError::into_inner)
}

/// When a wait must end, if ever.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) const NEVER: Self = Self(None);

    pub(crate) fn after(timeout: Duration) -> Self {
        Self(Instant::now().checked_add(timeout))
    }

    pub(crate) fn remaining(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }

    /// Asks `done` until it says yes, or returns `false` at the deadline.
    pub(crate) fn poll(self, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
        let mut backoff = Backoff::default();
        while !done()? {
            if self.has_passed() {
                return Ok(false);
            }
            backoff.pause();
        }
        Ok(true)
    }
}

/// Pauses that go from spinning to yielding to sleeping, so that a long wait frees the core.
#[derive(Debug, Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    pub(crate) fn pause(&mut self) {
        match self.0 {
            0..6 => (0..1 << self.0).for_each(|_| std::hint::spin_loop()),
            6..200 => std::thread::yield_now(),
            _ => std::thread::sleep(Duration::from_micros(50)),
        }
        self.0 = self.0.saturating_add(1);
    }

    pub(crate) fn is_spinning(&self) -> bool {
        self.0 < 6
    }
}
