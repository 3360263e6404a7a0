//! The lock on a heap. Unlocking is a plain store, which halves the cost of a `Mutex`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use super::Backoff;
use crate::error::Result;
use crate::process::Origin;

/// Guards work that is short and never calls a driver.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct SpinLock<T> {
    origin: Origin,
    cells: Cells<T>,
}

/// All that a guard refers to. It is wholly interior-mutable, so the reference may dangle once the
/// guard has unlocked, which lets the next holder free the lock at once.
#[derive(Debug)]
#[repr(C)]
struct Cells<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the flag gives one thread at a time the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { origin: Origin::here(), cells: Cells { locked: false.into(), value: value.into() } }
    }

    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        let was_locked = self.cells.locked.swap(true, Ordering::Acquire);
        (!was_locked).then(|| SpinGuard(&self.cells))
    }

    /// Fails only in a forked child, where the holder may be a thread that no longer exists.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<SpinGuard<'_, T>> {
        self.try_lock().map_or_else(|| self.contend(), Ok)
    }

    #[cold]
    fn contend(&self) -> Result<SpinGuard<'_, T>> {
        self.lock_with(&mut Backoff::default())
    }

    /// As [`lock`](Self::lock). `backoff` then tells how long the wait was.
    pub(crate) fn lock_with(&self, backoff: &mut Backoff) -> Result<SpinGuard<'_, T>> {
        loop {
            if !self.cells.locked.load(Ordering::Relaxed)
                && let Some(guard) = self.try_lock()
            {
                return Ok(guard);
            }
            if !backoff.is_spinning() {
                self.origin.check()?;
            }
            backoff.pause();
        }
    }
}

/// It stays on its thread, since `Cells` is not `Sync`.
pub(crate) struct SpinGuard<'a, T>(&'a Cells<T>);

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
    }
}
