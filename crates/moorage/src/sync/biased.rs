//! A lock that costs its one owner two plain stores, and a rare visitor a system call.
//!
//! The owner raises `busy` and then reads `state`. A visitor sets `state` and then reads `busy`. One
//! of them must see the other, which takes a full barrier on both sides.
//!
//! While the lock is *biased*, the owner skips its barrier, and a visitor has the kernel run it, by
//! `membarrier`. A visit takes the bias away, so the next visit needs no system call. The owner wins
//! it back by entering often enough undisturbed.
//!
//! A process can lose `membarrier`, as by sandboxing itself. A visitor must then pass over a biased
//! lock, until its owner has entered again and acknowledged that the bias is gone.

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{Ordering, compiler_fence};

use rustix::thread::{MembarrierCommand, membarrier};

use super::modelled::{AtomicBool, AtomicU8, AtomicU32, Turns, fence, spin_until};

/// In `state`: a visitor is inside, or about to be.
const VISITED: u32 = 1;
/// In `state`: the owner must run its own barrier.
const UNBIASED: u32 = 2;
/// In `state`: the owner is known to have seen `UNBIASED`.
const ACKNOWLEDGED: u32 = 4;

/// A pair of barriers that together order like two full ones.
pub(crate) trait Barriers {
    /// The undisturbed entries after which the owner gets the bias.
    const ENTRIES_FOR_BIAS: u8 = u8::MAX;

    /// The owner's, while the lock is biased.
    fn light();
    /// The visitor's. Returns whether it ran.
    fn heavy() -> bool;
    /// Whether `heavy` can be expected to run.
    fn has_heavy() -> bool;
}

/// The kernel's `membarrier`.
#[derive(Debug)]
pub(crate) struct Kernel;

/// Set once the kernel has refused a barrier that it had agreed to.
static WITHDRAWN: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

impl Barriers for Kernel {
    #[inline(always)]
    fn light() {
        compiler_fence(Ordering::SeqCst);
    }

    fn heavy() -> bool {
        let ran = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
        WITHDRAWN.fetch_or(!ran, Ordering::Relaxed);
        ran
    }

    /// The first call registers the process, which can take milliseconds.
    fn has_heavy() -> bool {
        static REGISTERED: OnceLock<bool> = OnceLock::new();
        *REGISTERED.get_or_init(|| membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok())
            && !WITHDRAWN.load(Ordering::Relaxed)
    }
}

/// The flags come first, on the value's first cache line.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct BiasedLock<T, B = Kernel> {
    busy: AtomicBool,
    /// The owner's entries since the last visit.
    undisturbed: AtomicU8,
    /// A word of its own, since some processors hold a load back behind a store to the same word.
    state: AtomicU32,
    value: Turns<T>,
    barriers: PhantomData<fn(B)>,
}

// SAFETY: `enter` and `visit` give one thread at a time the value.
unsafe impl<T: Send, B> Sync for BiasedLock<T, B> {}

impl<T, B: Barriers> BiasedLock<T, B> {
    /// It starts without the bias, which a thread that soon ends never needs.
    pub(crate) fn new(value: T) -> Self {
        let (busy, state) = (AtomicBool::new(false), AtomicU32::new(UNBIASED | ACKNOWLEDGED));
        let (undisturbed, value) = (AtomicU8::new(0), Turns::new(value));
        Self { busy, state, undisturbed, value, barriers: PhantomData }
    }

    /// Runs `work`, or gives `input` back if a visitor is inside. Never waits.
    ///
    /// Its last access is the store that unlocks, so a visitor may free the lock from then on.
    ///
    /// # Safety
    ///
    /// Calls on one lock never overlap, and `work` does not unwind.
    #[inline(always)]
    pub(crate) unsafe fn enter<I, R>(
        &self,
        input: I,
        work: impl FnOnce(&mut T, I) -> R,
    ) -> Result<R, I> {
        // SAFETY: the caller's promise.
        unsafe {
            self.enter_or(
                input,
                work,
                #[inline(always)]
                || self.is_clear_without_bias(),
            )
        }
    }

    /// As [`enter`](Self::enter), but it also gives `input` back while the lock has no bias. It calls
    /// nothing.
    ///
    /// # Safety
    ///
    /// As for `enter`.
    #[inline(always)]
    pub(crate) unsafe fn enter_if_biased<I, R>(
        &self,
        input: I,
        work: impl FnOnce(&mut T, I) -> R,
    ) -> Result<R, I> {
        // SAFETY: the caller's promise.
        unsafe { self.enter_or(input, work, || false) }
    }

    /// # Safety
    ///
    /// As for [`enter`](Self::enter). `is_clear` says yes only if no visitor is inside.
    #[inline(always)]
    unsafe fn enter_or<I, R>(
        &self,
        input: I,
        work: impl FnOnce(&mut T, I) -> R,
        is_clear: impl FnOnce() -> bool,
    ) -> Result<R, I> {
        self.busy.store(true, Ordering::Relaxed);
        B::light();
        let outcome = if self.state.load(Ordering::Acquire) == 0 || is_clear() {
            // SAFETY: no visitor is inside, and any that comes now sees `busy` and waits.
            Ok(unsafe {
                self.value.with(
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

    /// Its ABI says that it cannot unwind, which keeps clean-up code out of every caller.
    #[cold]
    extern "C" fn is_clear_without_bias(&self) -> bool {
        fence(Ordering::SeqCst);
        let state = self.state.load(Ordering::Acquire);
        if state & ACKNOWLEDGED == 0 {
            self.state.fetch_or(ACKNOWLEDGED, Ordering::Release);
        }
        let entries = self.undisturbed.load(Ordering::Relaxed);
        if entries < B::ENTRIES_FOR_BIAS {
            self.undisturbed.store(entries + 1, Ordering::Relaxed);
        } else if B::has_heavy() {
            // This fails if a visitor has come. One that comes later finds the bias.
            let unbiased = UNBIASED | ACKNOWLEDGED;
            let _ = self.state.compare_exchange(unbiased, 0, Ordering::AcqRel, Ordering::Relaxed);
        }
        state & VISITED == 0
    }

    /// Runs `work` on each lock's value. Returns the places of those that it had to pass over.
    ///
    /// # Safety
    ///
    /// Visits to one lock never overlap.
    pub(crate) unsafe fn visit(locks: &[&Self], mut work: impl FnMut(&mut T)) -> Vec<usize> {
        let mut passed_over: Vec<usize> = (0..locks.len())
            .filter(|&place| {
                locks[place].state.fetch_or(VISITED | UNBIASED, Ordering::AcqRel) & ACKNOWLEDGED
                    == 0
            })
            .collect();
        if !passed_over.is_empty() && B::heavy() {
            for place in passed_over.drain(..) {
                locks[place].state.fetch_or(ACKNOWLEDGED, Ordering::Relaxed);
            }
        }
        fence(Ordering::SeqCst);
        for (place, lock) in locks.iter().enumerate() {
            if passed_over.binary_search(&place).is_err() {
                spin_until(|| !lock.busy.load(Ordering::Acquire));
                // SAFETY: the owner has left, and sees `VISITED` if it comes again.
                unsafe { lock.value.with(&mut work) };
            }
            lock.undisturbed.store(0, Ordering::Relaxed);
            lock.state.fetch_and(!VISITED, Ordering::Release);
        }
        passed_over
    }
}

#[cfg(test)]
#[path = "biased_tests.rs"]
mod tests;
