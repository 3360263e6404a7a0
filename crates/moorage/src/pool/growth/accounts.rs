//! The count of what a pool holds from its driver, against its limits.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use crate::error::Error;
use crate::pool::budget::Budget;

/// Why a pool could not grow.
pub(in crate::pool) enum Shortage {
    /// Its own limit.
    Limit,
    Budget,
    /// The driver or a domain ran out.
    Driver(Error),
    /// Something that reclaiming cannot cure.
    Fatal(Error),
}

impl From<Error> for Shortage {
    fn from(error: Error) -> Self {
        if error.is_exhaustion() { Self::Driver(error) } else { Self::Fatal(error) }
    }
}

/// Changed only under the pool's growth lock. Atomic so that reading never waits for a driver.
#[derive(Debug, Default)]
pub(in crate::pool) struct Ledger {
    pub(in crate::pool) limit: Option<usize>,
    pub(in crate::pool) budget: Option<Budget>,
    pub(in crate::pool) reserved: AtomicUsize,
    pub(in crate::pool) peak_reserved: AtomicUsize,
    /// Reserved bytes that the driver would not take back.
    pub(in crate::pool) lost: AtomicUsize,
    pub(in crate::pool) driver_calls: AtomicU64,
    pub(in crate::pool) registrations: AtomicU64,
}

/// Room under the limits. What is not spent goes back on drop, so a panicking driver costs none.
pub(in crate::pool) struct Charge<'a> {
    ledger: &'a Ledger,
    bytes: usize,
}

impl Ledger {
    pub(in crate::pool) fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }

    /// The lower of the limit and the budget's cap.
    pub(in crate::pool) fn ceiling(&self) -> Option<usize> {
        self.limit.into_iter().chain(self.budget.as_ref().map(Budget::limit)).min()
    }

    /// The bytes that the limits leave.
    pub(in crate::pool) fn room(&self) -> usize {
        let own = self.limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.reserved()));
        self.budget.as_ref().map_or(own, |budget| own.min(budget.limit() - budget.used()))
    }

    pub(in crate::pool) fn charge(&self, bytes: usize) -> Result<Charge<'_>, Shortage> {
        if self.limit.is_some_and(|limit| self.reserved().saturating_add(bytes) > limit) {
            return Err(Shortage::Limit);
        }
        if self.budget.as_ref().is_some_and(|budget| !budget.charge(bytes)) {
            return Err(Shortage::Budget);
        }
        Ok(Charge { ledger: self, bytes })
    }

    pub(in crate::pool) fn count_call(&self) {
        self.driver_calls.fetch_add(1, Relaxed);
    }

    /// Gives back each piece, which comes with its size, and returns the bytes that are gone. A
    /// failure or a panic loses that piece alone, and is passed on after the rest.
    pub(in crate::pool) fn release_each<T>(
        &self,
        pieces: impl IntoIterator<Item = (usize, T)>,
        mut release: impl FnMut(T) -> Result<(), Error>,
    ) -> Result<usize, Error> {
        let (mut released, mut outcome, mut panic) = (0, Ok(()), None);
        for (bytes, piece) in pieces {
            let gone = catch_unwind(AssertUnwindSafe(|| release(piece)));
            released += self.release(bytes, matches!(gone, Ok(Ok(()))));
            match gone {
                Ok(gone) => outcome = outcome.and(gone),
                Err(payload) => panic = panic.or(Some(payload)),
            }
        }
        panic.map_or(outcome.map(|()| released), |payload| resume_unwind(payload))
    }

    /// Notes the outcome of giving `bytes` back, and returns how many of them are gone.
    pub(in crate::pool) fn release(&self, bytes: usize, succeeded: bool) -> usize {
        self.count_call();
        if !succeeded {
            self.lost.fetch_add(bytes, Relaxed);
            #[cfg(feature = "tracing")]
            tracing::warn!(target: "moorage", bytes, "the driver would not take memory back");
            return 0;
        }
        self.reserved.fetch_sub(bytes, Relaxed);
        self.budget.iter().for_each(|budget| budget.refund(bytes));
        #[cfg(feature = "tracing")]
        tracing::debug!(target: "moorage", bytes, reserved = self.reserved(), "a pool gave back");
        bytes
    }
}

impl Charge<'_> {
    /// Notes that the pool now holds `bytes` of it.
    pub(in crate::pool) fn spend(&mut self, bytes: usize) {
        self.bytes -= bytes;
        let reserved = self.ledger.reserved.fetch_add(bytes, Relaxed) + bytes;
        self.ledger.peak_reserved.fetch_max(reserved, Relaxed);
        #[cfg(feature = "tracing")]
        tracing::debug!(target: "moorage", bytes, reserved, "a pool grew");
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.ledger.budget.iter().for_each(|budget| budget.refund(self.bytes));
    }
}
