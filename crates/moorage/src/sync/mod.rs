//! Locking and waiting.

pub(crate) mod biased;
mod ceiling;
pub(crate) mod interrupt;
pub(crate) mod modelled;
pub(crate) mod panics;
mod racy_copy;
pub(crate) mod spin;
mod thread_id;
pub(crate) mod thread_index;
pub(crate) mod wait_queue;
mod wakers;

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub(crate) use self::ceiling::Ceiling;
pub(crate) use self::racy_copy::racy_copy;
pub(crate) use self::thread_id::ThreadId;
pub(crate) use self::wakers::{Seat, Wakers, collect_wakes, wake};
use crate::error::{CALLED_BACK, Result};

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

    pub(crate) fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    pub(crate) fn after(timeout: Duration) -> Self {
        Self::after_start(Instant::now(), timeout)
    }

    pub(crate) fn after_start(start: Instant, timeout: Duration) -> Self {
        Self(start.checked_add(timeout))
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

/// A lock that is held across calls into a backend. If the backend calls back, that is an error
/// rather than a deadlock.
#[derive(Debug, Default)]
pub(crate) struct CallLock<T> {
    holder: AtomicUsize,
    value: Mutex<T>,
}

pub(crate) struct CallGuard<'a, T> {
    holder: &'a AtomicUsize,
    value: MutexGuard<'a, T>,
    /// What it adds to `CALL_LOCKS_HELD`.
    count: usize,
}

thread_local! {
    /// Its address also tells this thread from others.
    static CALL_LOCKS_HELD: Cell<usize> = const { Cell::new(0) };
}

/// Whether this thread holds a [`CallLock`], as it does in a backend's callback.
pub(crate) fn is_inside_backend_call() -> bool {
    CALL_LOCKS_HELD.get() > 0
}

impl<T> CallLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { holder: AtomicUsize::new(0), value: Mutex::new(value) }
    }

    pub(crate) fn lock(&self) -> Result<CallGuard<'_, T>> {
        self.lock_counting(1)
    }

    /// For a lock that comes before all others, and whose holder may wait as any caller does.
    pub(crate) fn lock_first(&self) -> Result<CallGuard<'_, T>> {
        if is_inside_backend_call() { Err(CALLED_BACK) } else { self.lock_counting(0) }
    }

    fn lock_counting(&self, count: usize) -> Result<CallGuard<'_, T>> {
        let thread = CALL_LOCKS_HELD.with(|held| std::ptr::from_ref(held).addr());
        if self.holder.load(Ordering::Relaxed) == thread {
            return Err(CALLED_BACK);
        }
        let value = lock(&self.value);
        self.holder.store(thread, Ordering::Relaxed);
        CALL_LOCKS_HELD.set(CALL_LOCKS_HELD.get() + count);
        Ok(CallGuard { holder: &self.holder, value, count })
    }
}

impl<T> Deref for CallGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for CallGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for CallGuard<'_, T> {
    fn drop(&mut self) {
        self.holder.store(0, Ordering::Relaxed);
        CALL_LOCKS_HELD.set(CALL_LOCKS_HELD.get() - self.count);
    }
}
