//! The standard library's primitives, or loom's in its tests, so that loom checks the code that ships.

#[cfg(all(loom, test))]
use loom::{cell::UnsafeCell, sync as primitives};
use std::sync::PoisonError;
#[cfg(not(all(loom, test)))]
use std::{cell::UnsafeCell, sync as primitives};

pub(crate) use self::primitives::MutexGuard;
pub(crate) use self::primitives::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, fence};

/// A mutex that ignores poison, as [`lock`](super::lock) does.
#[derive(Debug, Default)]
pub(crate) struct Lock<T>(primitives::Mutex<T>);

impl<T> Lock<T> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn unshared(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A value that threads take turns on, by some means of their own.
#[derive(Debug)]
pub(super) struct Turns<T>(UnsafeCell<T>);

impl<T> Turns<T> {
    pub(super) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    ///
    /// It is the caller's turn.
    #[inline(always)]
    pub(super) unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise, which loom checks.
        #[cfg(all(loom, test))]
        return self.0.with_mut(|value| work(unsafe { &mut *value }));
        // SAFETY: the caller's promise.
        #[cfg(not(all(loom, test)))]
        work(unsafe { &mut *self.0.get() })
    }
}

/// Waits until `done`, for a thread that is about to finish.
pub(super) fn spin_until(done: impl Fn() -> bool) {
    let mut backoff = super::Backoff::default();
    while !done() {
        #[cfg(all(loom, test))]
        loom::thread::yield_now();
        backoff.pause();
    }
}
