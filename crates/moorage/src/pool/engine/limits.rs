//! Limits that are lowered while a pool is in use.
//!
//! A pool that holds more than its limit or its budget allows is *overdrawn*. That gates it, so that
//! what is dropped goes to the heap and not to a new owner, and each request first gives back what it can.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Engine, Rivals, lifecycle};
use crate::error::Result;
use crate::pool::growth::Shortage;

impl Engine {
    pub(in crate::pool) fn limit(&self) -> Option<usize> {
        self.accounts.limit()
    }

    /// Returns the bytes that went back.
    pub(in crate::pool) fn set_limit(self: &Arc<Self>, limit: usize) -> Result<usize> {
        self.origin.check()?;
        self.accounts.set_limit(limit);
        self.heed_limits()
    }

    fn heed_limits(self: &Arc<Self>) -> Result<usize> {
        // Growth that began under the old limit counts only once it is over.
        drop(self.grower.lock());
        self.gate_if_overdrawn();
        let released = self.shed();
        // A request may be waiting for room that there now is.
        self.notify();
        released
    }

    fn overdraft(&self) -> usize {
        self.accounts.above_limit().max(self.accounts.above_budget())
    }

    fn gate_if_overdrawn(&self) {
        if self.overdraft() > 0 {
            // The gate comes first, or another thread could remove it before it is there.
            self.add_gate();
            if self.is_overdrawn.swap(true, SeqCst) {
                self.remove_gate();
            }
        }
    }

    /// If the pool is overdrawn, gives back idle memory until it is not: its own, and for a budget its
    /// rivals' too. Returns the bytes that went back.
    pub(super) fn shed(&self) -> Result<usize> {
        if !self.is_overdrawn.load(SeqCst) {
            return Ok(0);
        }
        let mut released = self.shed_own();
        let is_over_budget = || self.accounts.above_budget() > 0;
        for rival in self.rivals_for(&Shortage::Budget).iter().take_while(|_| is_over_budget()) {
            released = sum(released, rival.shed_own());
        }
        if is_over_budget() {
            released = sum(released, Ok(lifecycle::collect_closed()));
        }
        if self.overdraft() == 0 && self.is_overdrawn.swap(false, SeqCst) {
            self.remove_gate();
            // The limit may have been lowered again just then.
            self.gate_if_overdrawn();
        }
        released
    }

    pub(super) fn shed_own(&self) -> Result<usize> {
        if self.overdraft() == 0 {
            return Ok(0);
        }
        self.reclaim_all()?;
        let released = self.with_backing(|backing| self.give_back_from(backing, self.overdraft()));
        if self.overdraft() > 0 {
            self.retire_extents_over_idle_pages()?;
        }
        released
    }
}

impl Rivals {
    /// Has each pool of a budget heed its new limit, and returns the bytes that went back.
    pub(in crate::pool) fn heed_limits(&self) -> Result<usize> {
        let pools = self.pools();
        pools.iter().try_for_each(|pool| pool.origin.check())?;
        pools.iter().for_each(|pool| pool.gate_if_overdrawn());
        // An open pool sees to the closed ones.
        let of_closed = if pools.is_empty() { lifecycle::collect_closed() } else { 0 };
        pools.iter().map(Engine::heed_limits).fold(Ok(of_closed), sum)
    }
}

/// The bytes of both, or the first failure.
pub(super) fn sum(one: Result<usize>, other: Result<usize>) -> Result<usize> {
    Ok(one? + other?)
}
