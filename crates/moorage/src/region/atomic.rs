//! Atomic operations on a word of 32 or 64 bits.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::memory::Address;
use crate::sync::Deadline;

/// The size of a word, which must divide its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Width {
    /// Four bytes.
    Bits32,
    /// Eight bytes.
    Bits64,
}

/// What [`Window::atomic`](super::Window::atomic) does to a word. On one of 32 bits, only an operand's low half counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic {
    /// Leaves it as it is.
    Fetch,
    /// Replaces it.
    Swap(u64),
    /// Replaces it with `new` if it holds `expected`.
    CompareSwap {
        /// What it must hold.
        expected: u64,
        /// What it holds then.
        new: u64,
    },
    /// Adds to it, wrapping.
    Add(u64),
    /// Clears the bits that the operand lacks.
    And(u64),
    /// Sets the bits that the operand has.
    Or(u64),
    /// Flips the bits that the operand has.
    Xor(u64),
}

impl Width {
    /// 4 or 8.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bits32 => 4,
            Self::Bits64 => 8,
        }
    }

    /// Refuses an address at which no such word can be.
    #[inline]
    pub(crate) fn check_aligned(self, address: u64) -> Result<()> {
        if address.is_multiple_of(self.bytes() as u64) {
            Ok(())
        } else {
            Err(self.misaligned(address))
        }
    }

    #[cold]
    fn misaligned(self, address: u64) -> Error {
        let bytes = self.bytes();
        let reason =
            format!("{address:#x} is not a multiple of {bytes}, so no word is aligned there");
        Error::invalid("offset", reason)
    }
}

impl Atomic {
    /// Has the CPU do it, and returns what the word held.
    ///
    /// # Safety
    ///
    /// The word is aligned and writable, and no reference to it exists.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, width: Width, word: Address) -> u64 {
        macro_rules! apply_to {
            ($word:expr) => {
                match self {
                    Self::Fetch => $word.load(SeqCst),
                    Self::Swap(new) => $word.swap(new as _, SeqCst),
                    Self::CompareSwap { expected, new } => $word
                        .compare_exchange(expected as _, new as _, SeqCst, SeqCst)
                        .unwrap_or_else(|held| held),
                    Self::Add(operand) => $word.fetch_add(operand as _, SeqCst),
                    Self::And(operand) => $word.fetch_and(operand as _, SeqCst),
                    Self::Or(operand) => $word.fetch_or(operand as _, SeqCst),
                    Self::Xor(operand) => $word.fetch_xor(operand as _, SeqCst),
                }
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            match width {
                Width::Bits32 => apply_to!(AtomicU32::from_ptr(word.as_ptr())).into(),
                Width::Bits64 => apply_to!(AtomicU64::from_ptr(word.as_ptr())),
            }
        }
    }

    /// Does it with nothing but `Add` and `CompareSwap`, which `run` does to the word.
    pub(crate) fn emulate(
        self,
        timeout: Duration,
        run: impl Fn(Self) -> Result<u64>,
    ) -> Result<u64> {
        let update = |change: &dyn Fn(u64) -> u64| {
            let mut held = run(Self::Add(0))?;
            let is_done = Deadline::after(timeout).poll(|| {
                let expected = held;
                held = run(Self::CompareSwap { expected, new: change(expected) })?;
                Ok(held == expected)
            })?;
            let late = Error::Timeout { what: "a contended word", after: timeout };
            is_done.then_some(held).ok_or(late)
        };
        match self {
            Self::Fetch => run(Self::Add(0)),
            Self::Add(_) | Self::CompareSwap { .. } => run(self),
            Self::Swap(new) => update(&|_| new),
            Self::And(operand) => update(&|held| held & operand),
            Self::Or(operand) => update(&|held| held | operand),
            Self::Xor(operand) => update(&|held| held ^ operand),
        }
    }
}

/// Writes `fetch_add` and `compare_swap` for a [`Window`](super::Window) that has its own `atomic`.
macro_rules! forward_to_atomic {
    () => {
        unsafe fn fetch_add(&self, offset: usize, value: u64, timeout: Duration) -> Result<u64> {
            // SAFETY: the contract is the same.
            unsafe { self.atomic(offset, Width::Bits64, Atomic::Add(value), timeout) }
        }

        unsafe fn compare_swap(
            &self,
            offset: usize,
            expected: u64,
            new: u64,
            timeout: Duration,
        ) -> Result<u64> {
            let operation = Atomic::CompareSwap { expected, new };
            // SAFETY: the contract is the same.
            unsafe { self.atomic(offset, Width::Bits64, operation, timeout) }
        }
    };
}
pub(crate) use forward_to_atomic;
