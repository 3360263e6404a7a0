//! Telling whether quarantine is what keeps a request from its memory.

use std::sync::Arc;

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
        let arenas = pools.iter().flat_map(|pool| pool.arenas.all());
        let in_heaps = arenas.filter_map(|it| Some(it.lock().ok()?.heap.quarantined())).sum();
        let with_lost = in_heaps + pools.iter().map(|pool| pool.accounts.lost()).sum::<usize>();
        let (limit, quarantined) = match shortage {
            // A segment that the driver would not take back has left the quota.
            Shortage::Quota(blocks) => (Some(blocks.saturating_mul(want.need.size)), in_heaps),
            Shortage::Limit | Shortage::Budget => {
                (self.accounts.limit_behind(shortage).1, with_lost)
            }
            Shortage::Driver(_) | Shortage::Fatal(_) => (self.accounts.device_size(), with_lost),
        };
        Allowance { limit, quarantined }
    }

    /// The quarantine without which a refused request could not have been served. Linear in the blocks
    /// that await tickets.
    pub(in crate::pool) fn quarantine_behind(
        self: &Arc<Self>,
        shortage: &Shortage,
        want: &Want,
        waited_for_holders: bool,
    ) -> Option<Quarantine> {
        if matches!(shortage, Shortage::Fatal(_)) || !self.origin.is_here() {
            return None;
        }
        let pools = self.competitors(shortage);
        let (allowance, bytes) = (self.allowance(shortage, want, &pools), want.bytes());
        let (mut live, mut pending, mut stranded) = (0, 0, 0);
        for arena in pools.iter().flat_map(|pool| pool.arenas.all()) {
            let arena = arena.lock().ok()?;
            live += arena.heap.issued();
            pending += arena.heap.census().pending;
            stranded += arena.heap.stranded();
        }
        // A few bytes can hold a whole segment. So where nothing else is in use, they are to blame
        // though the count would allow the request. A driver has other users, though.
        let least = if matches!(shortage, Shortage::Driver(_)) { bytes } else { 1 };
        let is_all = |held: usize, others: usize| {
            others == 0 && held >= least && allowance.limit.is_none_or(|limit| bytes <= limit)
        };
        let counts = |quarantined| Allowance { quarantined, ..allowance };
        // A quota counts single blocks, and a request may have been refused behind an earlier one.
        let is_by_count = matches!(shortage, Shortage::Quota(_));
        if allowance.rules_out(bytes)
            || (!is_by_count && is_all(allowance.quarantined, live + pending))
        {
            return Some(Quarantine::ForGood);
        }
        let out_of_reach = allowance.quarantined + if waited_for_holders { 0 } else { live };
        let tips_the_count = counts(out_of_reach + stranded).rules_out(bytes)
            && !counts(out_of_reach).rules_out(bytes);
        let others = live + pending.saturating_sub(stranded);
        (tips_the_count || (!is_by_count && is_all(stranded, others)))
            .then_some(Quarantine::OwedByPeer)
    }
}
