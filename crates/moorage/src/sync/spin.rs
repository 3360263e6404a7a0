//! The heap's lock. Unlocking is a plain store, which halves the cost of a `Mutex`.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::Result;
use crate::process::Origin;
use crate::sync::Backoff;

/// Guards work that is short and never calls a driver.
#[derive(Debug)]
pub(crate) struct SpinLock<T> {
    locked: AtomicBool,
    origin: Origin,
    value: UnsafeCell<T>,
}

// SAFETY: the flag gives one thread at a time the value.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { locked: AtomicBool::new(false), origin: Origin::here(), value: value.into() }
    }

    /// Fails only in a forked child, where the holder may be a thread that no longer exists.
    #[inline]
    pub(crate) fn lock(&self) -> Result<SpinGuard<'_, T>> {
        if self.locked.swap(true, Ordering::Acquire) {
            self.contend()?;
        }
        Ok(SpinGuard(self))
    }

    #[cold]
    fn contend(&self) -> Result<()> {
        let mut backoff = Backoff::default();
        while self.locked.load(Ordering::Relaxed) || self.locked.swap(true, Ordering::Acquire) {
            if !backoff.is_spinning() {
                self.origin.check()?;
            }
            backoff.pause();
        }
        Ok(())
    }
}

pub(crate) struct SpinGuard<'a, T>(&'a SpinLock<T>);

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
