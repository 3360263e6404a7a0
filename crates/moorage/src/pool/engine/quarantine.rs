//! Telling whether quarantine is what keeps a request from its memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Engine, Want, lifecycle};
use crate::error::Quarantine;
use crate::pool::growth::Shortage;

/// What a limit allows, and how much of that is in quarantine for good.
#[derive(Clone, Copy)]
pub(super) struct Allowance {
    /// `None` where only the driver knows.
    pub(super) limit: Option<usize>,
    pub(super) quarantined: usize,
}

impl Allowance {
    /// Whether `bytes` would fit the limit but for the quarantine.
    pub(super) fn rules_out(self, bytes: usize) -> bool {
        self.limit.is_some_and(|limit| bytes <= limit && limit - bytes < self.quarantined)
    }
}

impl Engine {
    /// This pool, and those that it may wait for when it has that shortage.
    pub(super) fn competitors(self: &Arc<Self>, shortage: &Shortage) -> Vec<Arc<Self>> {
        let closed = lifecycle::closed_rivals_of(self, shortage);
        [Arc::clone(self)].into_iter().chain(self.rivals_for(shortage)).chain(closed).collect()
    }

    /// The allowance behind a shortage, of which `pools` are the [competitors](Self::competitors).
    pub(super) fn allowance(
        &self,
        shortage: &Shortage,
        want: &Want,
        pools: &[Arc<Self>],
    ) -> Allowance {
        // Read before the open pools, so that one which closes meanwhile is not counted twice.
        let of_closed = self.rivals.left_in_quarantine.load(SeqCst);
        let (mut in_heaps, mut lost) = (0, 0);
        for pool in pools.iter().filter(|pool| !pool.is_closed.load(SeqCst)) {
            let arenas = pool.arenas.all().filter_map(|arena| arena.lock().ok());
            in_heaps += arenas.map(|arena| arena.heap.quarantined()).sum::<usize>();
            lost += pool.accounts.lost();
        }
        let limit = self.accounts.limit_behind(shortage).1;
        let (limit, quarantined) = match shortage {
            // A segment that the driver would not take back has left the quota.
            Shortage::Quota(blocks) => (Some(blocks.saturating_mul(want.need.size)), in_heaps),
            Shortage::Limit => (limit, in_heaps + lost),
            Shortage::Budget => (limit, in_heaps + lost + of_closed),
            _ => (self.accounts.device_size(), in_heaps + lost),
        };
        Allowance { limit, quarantined }
    }

    /// If only memory in quarantine could have served a refused request, which kind that is. Linear in
    /// the blocks that await tickets.
    pub(in crate::pool) fn quarantine_behind(
        self: &Arc<Self>,
        shortage: &Shortage,
        want: &Want,
        waited_for_holders: bool,
    ) -> Option<Quarantine> {
        if matches!(shortage, Shortage::Fatal(_)) || !self.origin.is_here() {
            return None;
        }
        let (stores, pools): (Vec<_>, Vec<_>) = (self.competitors(shortage).into_iter())
            .partition(|pool| pool.keeps_its_memory() && !Arc::ptr_eq(pool, self));
        let (mut allowance, bytes) = (self.allowance(shortage, want, &pools), want.bytes());
        let kept: usize = stores.iter().map(|store| store.reserved()).sum();
        allowance.limit = allowance.limit.map(|limit| limit.saturating_sub(kept));
        let (mut live, mut pending, mut stranded) = (0, 0, 0);
        for arena in pools.iter().flat_map(|pool| pool.arenas.all()) {
            let arena = arena.lock().ok()?;
            let doomed = arena.heap.doomed();
            allowance.quarantined += doomed;
            live += arena.heap.issued();
            pending += arena.heap.tally(|_, _| ()).pending.saturating_sub(doomed);
            stranded += arena.heap.stranded();
        }
        let out_of_reach = allowance.quarantined + if waited_for_holders { 0 } else { live };
        let rules_out = |quarantined| Allowance { quarantined, ..allowance }.rules_out(bytes);
        // A few bytes can hold a whole segment. So if the request failed with nothing else in use, they
        // are to blame whatever the count says.
        let is_to_blame = |held: usize| {
            let least = match shortage {
                Shortage::Limit | Shortage::Budget => 1,
                // The driver has other users.
                Shortage::Driver(_) => bytes,
                // A quota counts single blocks.
                _ => return false,
            };
            held >= least && allowance.limit.is_none_or(|limit| bytes <= limit)
        };
        if allowance.rules_out(bytes) || (live + pending == 0 && is_to_blame(allowance.quarantined))
        {
            return Some(Quarantine::ForGood);
        }
        let tips_the_count = rules_out(out_of_reach + stranded) && !rules_out(out_of_reach);
        (tips_the_count || (live + pending <= stranded && is_to_blame(stranded)))
            .then_some(Quarantine::LeftToPeer)
    }
}
