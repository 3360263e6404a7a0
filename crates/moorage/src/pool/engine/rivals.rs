//! The pools that share a budget, and the order in which they get it.
//!
//! A pool whose head lacks budget has a *claim*. While there is any claim, all the pools are gated, and
//! a request waits behind the earliest claim that is older than itself.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, Weak};
use std::task::Waker;

use super::{Engine, lifecycle};
use crate::pool::growth::Shortage;
use crate::sync::wait_queue::Turn;
use crate::sync::{CallLock, lock};

/// A pool without a budget has one of these to itself.
#[derive(Debug, Default)]
pub(in crate::pool) struct Rivals {
    /// Held while any of their queues is served.
    pub(super) serving: CallLock<()>,
    /// What closed pools hold for good, once nothing more can come back to them.
    pub(super) left_in_quarantine: AtomicUsize,
    members: Mutex<Members>,
}

#[derive(Debug, Default)]
struct Members {
    /// The open pools, by id.
    pools: BTreeMap<u64, Weak<Engine>>,
    /// The turn of each claim, by its pool's id.
    turns: BTreeMap<u64, Turn>,
    claims: BTreeMap<Turn, Weak<Engine>>,
}

impl Members {
    fn pools(&self) -> impl Iterator<Item = Arc<Engine>> {
        self.pools.values().filter_map(Weak::upgrade)
    }

    /// If the earliest claim is now another pool's, returns a waiter of that pool to wake.
    fn set_claim(&mut self, pool: &Arc<Engine>, turn: Option<Turn>) -> Option<Waker> {
        let (was_gated, first) = (!self.claims.is_empty(), self.claims.keys().next().copied());
        self.turns.remove(&pool.id).and_then(|old| self.claims.remove(&old));
        if let Some(turn) = turn {
            self.turns.insert(pool.id, turn);
            self.claims.insert(turn, Arc::downgrade(pool));
        }
        match (was_gated, !self.claims.is_empty()) {
            (false, true) => self.pools().for_each(|pool| pool.add_gate()),
            (true, false) => self.pools().for_each(|pool| pool.remove_gate()),
            _ => {}
        }
        let (&now_first, claimant) = self.claims.first_key_value()?;
        let is_news = Some(now_first) != first && Some(now_first) != turn;
        claimant.upgrade().filter(|_| is_news)?.waiters.note_change()
    }
}

impl Rivals {
    pub(super) fn add(&self, pool: &Arc<Engine>) {
        let mut members = lock(&self.members);
        members.pools.insert(pool.id, Arc::downgrade(pool));
        if !members.claims.is_empty() {
            pool.add_gate();
        }
    }

    /// A closed pool is gated for good, so it may keep the gate of another's claim. It has a claim of
    /// its own only if a task's request was forgotten. Returns whom to wake.
    #[must_use]
    pub(super) fn remove(&self, pool: &Arc<Engine>) -> Option<Waker> {
        let mut members = lock(&self.members);
        members.pools.remove(&pool.id);
        members.set_claim(pool, None)
    }

    pub(super) fn pools(&self) -> Vec<Arc<Engine>> {
        lock(&self.members).pools().collect()
    }

    /// Gives `pool` a claim for its head.
    pub(super) fn claim(&self, pool: &Arc<Engine>, turn: Turn) {
        // The claim can only come before others, so nobody needs waking.
        let mut members = lock(&self.members);
        if !members.turns.contains_key(&pool.id) {
            drop(members.set_claim(pool, Some(turn)));
        }
    }

    /// Gives `pool` a claim, or with `None` takes it away. Returns whom to wake.
    #[must_use]
    pub(super) fn set_claim(&self, pool: &Arc<Engine>, turn: Option<Turn>) -> Option<Waker> {
        lock(&self.members).set_claim(pool, turn)
    }

    /// If `pool` has a claim, passes it on to its next head. Returns whom to wake.
    #[must_use]
    pub(super) fn move_claim(&self, pool: &Arc<Engine>, next: Option<Turn>) -> Option<Waker> {
        let mut members = lock(&self.members);
        members.turns.contains_key(&pool.id).then(|| members.set_claim(pool, next))?
    }

    /// The pool with the earliest claim, if that is older than `turn` and not `pool`'s own.
    pub(super) fn claimant_before(&self, turn: Turn, pool: &Engine) -> Option<Arc<Engine>> {
        let members = lock(&self.members);
        let (_, claimant) = members.claims.range(..turn).next()?;
        claimant.upgrade().filter(|claimant| claimant.id != pool.id)
    }
}

impl Engine {
    /// The other open pools that compete with this one for what it lacks.
    pub(super) fn rivals_for(&self, shortage: &Shortage) -> Vec<Arc<Self>> {
        let mut pools = match shortage {
            Shortage::Budget => self.rivals.pools(),
            Shortage::Driver(_) => lifecycle::open_pools_of(self.settings.memory),
            _ => Vec::new(),
        };
        pools.retain(|pool| self.competes_with(pool, shortage));
        pools
    }

    pub(super) fn competes_with(&self, other: &Self, shortage: &Shortage) -> bool {
        let shares = match shortage {
            Shortage::Budget => Arc::ptr_eq(&self.rivals, &other.rivals),
            Shortage::Driver(_) => self.settings.memory == other.settings.memory,
            _ => false,
        };
        shares && other.id != self.id && other.origin.is_here()
    }
}
