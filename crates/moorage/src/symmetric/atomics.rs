//! Atomics, signals and waits. Each works on the first element of its handle.
//!
//! A card's atomics need not be atomic with the CPU's, so a window does all of them where there is
//! one. The CPU can only copy a word of shared device memory, which is enough to fetch or set it.

use std::slice;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use bytemuck::Pod;

use super::access::Remote;
use super::handle::Symmetric;
use super::heap::SymmetricHeap;
use super::word::{Comparison, Signal, Word};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::region::{Atomic, Width, Window};
use crate::sync::Deadline;

impl SymmetricHeap {
    /// Reads the first word of `rank`'s copy, atomically.
    ///
    /// Like every atomic, it blocks until it has happened, and is not ordered after earlier puts
    /// without a [`fence`](Self::fence). In shared device memory only this one and
    /// [`atomic_set`](Self::atomic_set) work, and the others give [`Error::NotCpuAccessible`].
    pub fn atomic_fetch<T: Word>(&self, word: Symmetric<T>, rank: usize) -> Result<T> {
        let word = self.begin_atomic(word, rank)?;
        if has_atomics(word) {
            return self.apply(word, Atomic::Fetch);
        }
        let mut held = T::zeroed();
        self.read(word, bytemuck::bytes_of_mut(&mut held)).map(|()| held)
    }

    /// Writes the first word of `rank`'s copy, atomically.
    pub fn atomic_set<T: Word>(&self, word: Symmetric<T>, value: T, rank: usize) -> Result<()> {
        self.set(self.begin_atomic(word, rank)?, value)
    }

    /// Replaces the first word of `rank`'s copy, atomically, and returns what it held.
    pub fn atomic_swap<T: Word>(&self, word: Symmetric<T>, new: T, rank: usize) -> Result<T> {
        self.apply(self.begin_atomic(word, rank)?, Atomic::Swap(new.to_bits()))
    }

    /// As [`atomic_swap`](Self::atomic_swap), if the word holds `expected`.
    pub fn atomic_compare_swap<T: Word>(
        &self,
        word: Symmetric<T>,
        expected: T,
        new: T,
        rank: usize,
    ) -> Result<T> {
        let operation = Atomic::CompareSwap { expected: expected.to_bits(), new: new.to_bits() };
        self.apply(self.begin_atomic(word, rank)?, operation)
    }

    /// Adds to the first word of `rank`'s copy, atomically and wrapping, and returns what it held.
    pub fn atomic_add<T: Word>(&self, word: Symmetric<T>, value: T, rank: usize) -> Result<T> {
        self.apply(self.begin_atomic(word, rank)?, Atomic::Add(value.to_bits()))
    }

    /// As [`atomic_add`](Self::atomic_add), with `&`.
    pub fn atomic_and<T: Word>(&self, word: Symmetric<T>, value: T, rank: usize) -> Result<T> {
        self.apply(self.begin_atomic(word, rank)?, Atomic::And(value.to_bits()))
    }

    /// As [`atomic_add`](Self::atomic_add), with `|`.
    pub fn atomic_or<T: Word>(&self, word: Symmetric<T>, value: T, rank: usize) -> Result<T> {
        self.apply(self.begin_atomic(word, rank)?, Atomic::Or(value.to_bits()))
    }

    /// As [`atomic_add`](Self::atomic_add), with `^`.
    pub fn atomic_xor<T: Word>(&self, word: Symmetric<T>, value: T, rank: usize) -> Result<T> {
        self.apply(self.begin_atomic(word, rank)?, Atomic::Xor(value.to_bits()))
    }

    /// [`atomic_add`](Self::atomic_add) on a `u64`.
    pub fn fetch_add(&self, word: Symmetric<u64>, value: u64, rank: usize) -> Result<u64> {
        self.atomic_add(word, value, rank)
    }

    /// [`atomic_compare_swap`](Self::atomic_compare_swap) on a `u64`.
    pub fn compare_swap(
        &self,
        word: Symmetric<u64>,
        expected: u64,
        new: u64,
        rank: usize,
    ) -> Result<u64> {
        self.atomic_compare_swap(word, expected, new, rank)
    }

    /// A [`put`](Self::put), and then a signal to `rank`'s copy of `word`: OpenSHMEM's
    /// `shmem_put_signal`. Whoever sees the signal sees these elements, though not other puts.
    ///
    /// It blocks until both have arrived. If either handle is refused, nothing is written.
    pub fn put_with_signal<T: Pod>(
        &self,
        target: Symmetric<T>,
        elements: &[T],
        word: Symmetric<u64>,
        signal: Signal,
        rank: usize,
    ) -> Result<()> {
        self.signal_after(word, signal, rank, || {
            let bytes: &[u8] = bytemuck::cast_slice(elements);
            let target = self.begin(target.raw, bytes.len(), rank)?;
            self.write(target, bytes)?;
            match target.window().filter(|_| target.by_cpu().is_none()) {
                Some(window) => self.transfer(window.flush(self.council.timeout), rank),
                None => Ok(()),
            }
        })
    }

    /// As [`put_with_signal`](Self::put_with_signal), from any memory and with no copy. It also waits
    /// for this rank's other transfers.
    ///
    /// # Safety
    ///
    /// As for [`start_put_span`](Self::start_put_span). If it succeeds, it counts as the flush.
    pub unsafe fn put_span_with_signal<T>(
        &self,
        target: Symmetric<T>,
        source: Span,
        word: Symmetric<u64>,
        signal: Signal,
        rank: usize,
    ) -> Result<()> {
        self.signal_after(word, signal, rank, || {
            // SAFETY: the caller's promise.
            unsafe { self.start_put_span(target, source, rank) }?;
            self.complete_transfers()
        })
    }

    /// `deliver` returns once its data has arrived.
    #[inline]
    fn signal_after(
        &self,
        word: Symmetric<u64>,
        signal: Signal,
        rank: usize,
        deliver: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let word = self.begin_atomic(word, rank)?;
        if matches!(signal, Signal::Add(_)) && !has_atomics(word) {
            return Err(Error::NotCpuAccessible(self.memory));
        }
        deliver()?;
        fence(Ordering::Release);
        match signal {
            Signal::Set(value) => self.set(word, value),
            Signal::Add(value) => self.apply::<u64>(word, Atomic::Add(value)).map(drop),
        }
    }

    /// Waits until the first word of this rank's copy satisfies `condition`, and returns it.
    /// [`Duration::MAX`] is for ever.
    ///
    /// # Errors
    ///
    /// [`Error::Timeout`] if the time runs out. Unlike the heap's other timeouts, this one does not
    /// poison it.
    pub fn wait_until(
        &self,
        word: Symmetric<u64>,
        timeout: Duration,
        condition: impl Fn(u64) -> bool,
    ) -> Result<u64> {
        self.wait(word, timeout, condition)
    }

    /// As [`wait_until`](Self::wait_until), for any word and one comparison: OpenSHMEM's
    /// `shmem_wait_until`.
    pub fn wait_until_compares<T: Word>(
        &self,
        word: Symmetric<T>,
        comparison: Comparison,
        value: T,
        timeout: Duration,
    ) -> Result<T> {
        self.wait(word, timeout, |seen| comparison.holds(seen, value))
    }

    /// Whether the first word of this rank's copy compares so with `value`: OpenSHMEM's `shmem_test`.
    /// It serves peers, and does not block.
    pub fn test<T: Word>(
        &self,
        word: Symmetric<T>,
        comparison: Comparison,
        value: T,
    ) -> Result<bool> {
        self.look_at(word).map(|seen| comparison.holds(seen, value))
    }

    fn wait<T: Word>(
        &self,
        word: Symmetric<T>,
        timeout: Duration,
        condition: impl Fn(T) -> bool,
    ) -> Result<T> {
        let mut seen = T::zeroed();
        let is_met = Deadline::after(timeout).poll(|| {
            seen = self.look_at(word)?;
            Ok(condition(seen))
        })?;
        is_met.then_some(seen).ok_or(Error::Timeout { what: "a word of the heap", after: timeout })
    }

    #[inline]
    fn look_at<T: Word>(&self, word: Symmetric<T>) -> Result<T> {
        let mut seen = T::zeroed();
        self.progress()?;
        self.get(word, slice::from_mut(&mut seen), self.rank()).map(|()| seen)
    }

    #[inline]
    fn begin_atomic<T: Word>(&self, word: Symmetric<T>, rank: usize) -> Result<Remote<'_>> {
        let word = self.begin(word.raw, size_of::<T>(), rank)?;
        // A range that was made symmetric may be aligned otherwise on that rank than on this.
        T::WIDTH.check_aligned(word.reach.start.wrapping_add(word.offset() as u64)).map(|()| word)
    }

    #[inline]
    fn set<T: Word>(&self, word: Remote<'_>, value: T) -> Result<()> {
        if has_atomics(word) {
            return self.apply::<T>(word, Atomic::Swap(value.to_bits())).map(drop);
        }
        self.write(word, bytemuck::bytes_of(&value))
    }

    #[inline(always)]
    fn apply<T: Word>(&self, word: Remote<'_>, operation: Atomic) -> Result<T> {
        match (word.window(), word.by_cpu()) {
            (Some(window), _) => self.apply_through(window, word, T::WIDTH, operation),
            (None, Some(address)) => {
                T::WIDTH.check_aligned(address.0 as u64)?;
                // SAFETY: the word is aligned and mapped, and the heap makes no reference to it.
                Ok(unsafe { operation.apply(T::WIDTH, address) })
            }
            (None, None) => Err(Error::NotCpuAccessible(self.memory)),
        }
        .map(T::from_bits)
    }

    fn apply_through(
        &self,
        window: &dyn Window,
        word: Remote<'_>,
        width: Width,
        operation: Atomic,
    ) -> Result<u64> {
        // SAFETY: the heap lets peers use atomics.
        match unsafe { window.atomic(word.offset(), width, operation, self.council.timeout) } {
            // Nothing was started, so the heap is whole.
            refused @ Err(Error::Unsupported(_)) => refused,
            outcome => self.transfer(outcome, word.rank),
        }
    }
}

#[inline]
fn has_atomics(word: Remote<'_>) -> bool {
    word.window().is_some() || word.by_cpu().is_some()
}
