//! The count of what a pool holds from its driver, against its limits.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{
    AtomicU64, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};

use super::keys::Extents;
use super::peers::Peers;
use crate::error::{Error, Limit};
use crate::memory::{MemoryType, Source, Vendor};
use crate::size::ByteSize;
use crate::sync::Ceiling;

/// Why a pool could not grow.
#[derive(Clone)]
pub(in crate::pool) enum Shortage {
    /// Its own limit.
    Limit,
    /// A block pool has this many blocks, and may have no more.
    Quota(usize),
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

/// Changed only under the pool's growth lock, but for the limits. Atomic so that reading never waits for a driver.
#[derive(Debug, Default)]
pub(in crate::pool) struct Accounts {
    /// `usize::MAX` is none.
    limit: AtomicUsize,
    budget: Option<Arc<Ceiling>>,
    /// A device's memory and how much there is. Host memory has no such bound, since it can swap.
    device: Option<(MemoryType, usize)>,
    pub(in crate::pool) peers: Peers,
    pub(in crate::pool) extents: Extents,
    reserved: AtomicUsize,
    /// The bytes that a sleeping pool needs to wake. They are not among `reserved`.
    asleep: AtomicUsize,
    peak_reserved: AtomicUsize,
    /// Reserved bytes that the driver would not take back.
    lost: AtomicUsize,
    driver_calls: AtomicU64,
    registrations: AtomicU64,
}

/// Room under the limits. What is not spent goes back on drop, so a panicking driver costs none.
pub(in crate::pool) struct Charge<'a> {
    accounts: &'a Accounts,
    bytes: usize,
}

impl Accounts {
    pub(in crate::pool) fn new(
        source: &dyn Source,
        limit: Option<usize>,
        budget: Option<Arc<Ceiling>>,
    ) -> Self {
        let device = Some(source.memory_type()).filter(|it| it.is_gpu()).zip(source.capacity());
        Self { limit: limit.unwrap_or(usize::MAX).into(), budget, device, ..Self::default() }
    }

    pub(in crate::pool) fn limit(&self) -> Option<usize> {
        Some(self.limit.load(SeqCst)).filter(|&limit| limit != usize::MAX)
    }

    pub(in crate::pool) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
    }

    /// The bytes by which the pool is above its own limit, which has been lowered.
    pub(in crate::pool) fn above_limit(&self) -> usize {
        self.limit().map_or(0, |limit| self.reserved().saturating_sub(limit))
    }

    /// The same for all the pools of its budget.
    pub(in crate::pool) fn above_budget(&self) -> usize {
        self.budget.as_ref().map_or(0, |budget| budget.used().saturating_sub(budget.limit()))
    }

    pub(in crate::pool) fn asleep(&self) -> usize {
        self.asleep.load(Relaxed)
    }

    pub(in crate::pool) fn note_asleep(&self, bytes: usize) {
        self.asleep.store(bytes, Relaxed);
    }

    pub(in crate::pool) fn device_size(&self) -> Option<usize> {
        self.device.map(|(_, capacity)| capacity)
    }

    /// Whether `bytes` are more than the whole device has.
    pub(in crate::pool) fn exceeds_device(&self, bytes: usize) -> bool {
        self.device.is_some_and(|(_, capacity)| bytes > capacity)
    }

    pub(in crate::pool) fn reserved(&self) -> usize {
        self.reserved.load(Relaxed)
    }

    pub(in crate::pool) fn peak_reserved(&self) -> usize {
        self.peak_reserved.load(Relaxed)
    }

    pub(in crate::pool) fn reset_peak(&self) {
        self.peak_reserved.store(0, SeqCst);
        self.peak_reserved.fetch_max(self.reserved.load(SeqCst), SeqCst);
    }

    pub(in crate::pool) fn lost(&self) -> usize {
        self.lost.load(Relaxed)
    }

    pub(in crate::pool) fn driver_calls(&self) -> u64 {
        self.driver_calls.load(Relaxed)
    }

    pub(in crate::pool) fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }

    fn budget_limit(&self) -> Option<usize> {
        self.budget.as_ref().map(|budget| budget.limit())
    }

    /// The lower of the limit and the budget's.
    pub(in crate::pool) fn ceiling(&self) -> Option<usize> {
        self.limit().into_iter().chain(self.budget_limit()).min()
    }

    /// Which limit a shortage is of, and its bytes.
    pub(in crate::pool) fn limit_behind(&self, shortage: &Shortage) -> (Limit, Option<usize>) {
        match shortage {
            Shortage::Limit => (Limit::Pool, self.limit()),
            Shortage::Quota(blocks) => (Limit::Quota(*blocks), None),
            Shortage::Budget => (Limit::Budget, self.budget_limit()),
            Shortage::Driver(_) | Shortage::Fatal(_) => (Limit::Driver, self.ceiling()),
        }
    }

    /// Fails if `bytes` are more than a limit or the device, so that nothing can make room for them.
    pub(in crate::pool) fn check_possible(&self, bytes: usize) -> Result<(), Shortage> {
        match self.ceiling().filter(|&ceiling| bytes > ceiling) {
            None => self.check_device(bytes).map_err(Shortage::Driver),
            Some(_) if self.limit().is_some_and(|limit| bytes > limit) => Err(Shortage::Limit),
            Some(_) => Err(Shortage::Budget),
        }
    }

    fn check_device(&self, requested: usize) -> Result<(), Error> {
        let Some((memory, capacity)) = self.device.filter(|_| self.exceeds_device(requested))
        else {
            return Ok(());
        };
        let setting =
            if memory.vendor == Vendor::Sim { "`SimBuilder::capacity`" } else { "no setting" };
        let detail = format!(
            "there is only {} of {memory} memory, which {setting} raises",
            ByteSize(capacity)
        );
        Err(Error::Exhausted { call: "the driver", requested, detail })
    }

    /// The bytes that the limits leave.
    pub(in crate::pool) fn room(&self) -> usize {
        let own = self.limit().map_or(usize::MAX, |limit| limit.saturating_sub(self.reserved()));
        self.budget
            .as_ref()
            .map_or(own, |budget| own.min(budget.limit().saturating_sub(budget.used())))
    }

    pub(in crate::pool) fn charge(&self, bytes: usize) -> Result<Charge<'_>, Shortage> {
        if self.limit().is_some_and(|limit| self.reserved().saturating_add(bytes) > limit) {
            return Err(Shortage::Limit);
        }
        if self.budget.as_ref().is_some_and(|budget| budget.charge(bytes).is_err()) {
            return Err(Shortage::Budget);
        }
        Ok(Charge { accounts: self, bytes })
    }

    pub(super) fn count_call(&self) {
        self.driver_calls.fetch_add(1, Relaxed);
    }

    pub(super) fn count_registrations(&self, count: usize) {
        self.registrations.fetch_add(count as u64, Relaxed);
    }

    /// Notes that `bytes` have gone back to the driver.
    pub(super) fn refund(&self, bytes: usize) {
        self.reserved.fetch_sub(bytes, Relaxed);
        self.budget.iter().for_each(|budget| budget.refund(bytes));
    }

    pub(in crate::pool) fn lose(&self, bytes: usize) {
        self.lost.fetch_add(bytes, Relaxed);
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
            // Pages that are asleep take no call.
            self.driver_calls.fetch_add((bytes > 0).into(), Relaxed);
            let gone = catch_unwind(AssertUnwindSafe(|| release(piece)));
            if matches!(gone, Ok(Ok(()))) {
                self.refund(bytes);
                released += bytes;
            } else {
                self.lose(bytes);
            }
            match gone {
                Ok(gone) => outcome = outcome.and(gone),
                Err(payload) => panic = panic.or(Some(payload)),
            }
        }
        panic.map_or(outcome.map(|()| released), |payload| resume_unwind(payload))
    }
}

impl Charge<'_> {
    pub(super) fn count_call(&self) {
        self.accounts.count_call();
    }

    /// Notes that the pool now holds `bytes` of it.
    pub(super) fn spend(&mut self, bytes: usize) {
        self.bytes -= bytes;
        let reserved = self.accounts.reserved.fetch_add(bytes, SeqCst) + bytes;
        self.accounts.peak_reserved.fetch_max(reserved, SeqCst);
    }
}

impl Drop for Charge<'_> {
    fn drop(&mut self) {
        self.accounts.budget.iter().for_each(|budget| budget.refund(self.bytes));
    }
}
