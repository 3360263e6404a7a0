//! A lock that costs its one owner two plain stores, and a rare visitor a system call.
//!
//! The owner raises `busy` and reads `state`; a visitor sets `state` and reads `busy`. One of them
//! must see the other, which takes a full barrier on both sides. `membarrier` lets the visitor run
//! the owner's barrier for it. Where the kernel refuses that call, the owner pays for its own.

#[cfg(all(loom, test))]
use loom::{
    cell::UnsafeCell,
    sync::atomic::{AtomicBool, AtomicU8, fence},
};
use std::sync::OnceLock;
use std::sync::atomic::{Ordering, compiler_fence};
#[cfg(not(all(loom, test)))]
use std::{
    cell::UnsafeCell,
    sync::atomic::{AtomicBool, AtomicU8, fence},
};

use rustix::thread::{MembarrierCommand, membarrier};

const VISITED: u8 = 1;
/// The owner runs its own barrier.
const FENCED: u8 = 2;

/// Who pays for the owner's barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Barrier {
    Visitor,
    Owner,
    /// Nobody, to show that the stress test notices.
    #[cfg(all(test, not(loom)))]
    Missing,
}

impl Barrier {
    /// The cheapest that this kernel allows.
    pub(crate) fn best() -> Self {
        static BEST: OnceLock<Barrier> = OnceLock::new();
        *BEST.get_or_init(|| match membarrier(MembarrierCommand::RegisterPrivateExpedited) {
            Ok(()) => Self::Visitor,
            Err(_) => Self::Owner,
        })
    }

    fn run(self) -> bool {
        fence(Ordering::SeqCst);
        self != Self::Visitor || membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }
}

/// The flags come first, on the value's first cache line.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Gate<T> {
    busy: AtomicBool,
    state: AtomicU8,
    value: UnsafeCell<T>,
}

// SAFETY: `enter` and `visit` give one thread at a time the value.
unsafe impl<T: Send> Sync for Gate<T> {}

impl<T> Gate<T> {
    pub(crate) fn new(value: T, barrier: Barrier) -> Self {
        let state = if barrier == Barrier::Owner { FENCED } else { 0 };
        Self { busy: false.into(), state: state.into(), value: UnsafeCell::new(value) }
    }

    /// Runs `work`, or gives `input` back if a visitor is inside. Never waits.
    ///
    /// # Safety
    ///
    /// Calls on one gate never overlap, and `work` does not unwind.
    #[inline(always)]
    pub(crate) unsafe fn enter<I, R>(
        &self,
        input: I,
        work: impl FnOnce(&mut T, I) -> R,
    ) -> Result<R, I> {
        self.busy.store(true, Ordering::Relaxed);
        compiler_fence(Ordering::SeqCst);
        let outcome = if self.state.load(Ordering::Acquire) == 0 || self.is_clear_after_fence() {
            // SAFETY: no visitor is inside, and any that comes now sees `busy` and waits.
            Ok(unsafe {
                self.with(
                    #[inline(always)]
                    |value| work(value, input),
                )
            })
        } else {
            Err(input)
        };
        self.busy.store(false, Ordering::Release);
        outcome
    }

    #[cold]
    fn is_clear_after_fence(&self) -> bool {
        fence(Ordering::SeqCst);
        self.state.load(Ordering::Acquire) & VISITED == 0
    }

    /// Runs `work` on each gate's value, unless the kernel refuses the barrier.
    ///
    /// # Safety
    ///
    /// Visits to one gate never overlap, and the gates were made with this `barrier`.
    pub(crate) unsafe fn visit(gates: &[&Self], barrier: Barrier, mut work: impl FnMut(&mut T)) {
        for gate in gates {
            gate.state.fetch_or(VISITED, Ordering::Relaxed);
        }
        let ordered = barrier.run();
        for gate in gates {
            if ordered {
                gate.await_owner();
                // SAFETY: the owner has left, and sees `VISITED` if it comes again.
                unsafe { gate.with(&mut work) };
            }
            gate.state.fetch_and(!VISITED, Ordering::Release);
        }
    }
}

#[cfg(not(all(loom, test)))]
impl<T> Gate<T> {
    /// The caller must have the value to itself.
    #[inline(always)]
    unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise.
        work(unsafe { &mut *self.value.get() })
    }

    fn await_owner(&self) {
        let mut backoff = crate::sync::Backoff::default();
        while self.busy.load(Ordering::Acquire) {
            backoff.pause();
        }
    }
}

#[cfg(all(loom, test))]
impl<T> Gate<T> {
    unsafe fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the caller's promise, which loom checks.
        self.value.with_mut(|value| work(unsafe { &mut *value }))
    }

    fn await_owner(&self) {
        while self.busy.load(Ordering::Acquire) {
            loom::thread::yield_now();
        }
    }
}

#[cfg(test)]
#[path = "biased_tests.rs"]
mod tests;
