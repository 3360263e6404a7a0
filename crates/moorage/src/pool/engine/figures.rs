//! A pool's statistics, and the error that says where its memory is.

use std::sync::Arc;

use super::pressure::Refusal;
use super::{Engine, Want};
use crate::error::{Error, OutOfMemory, Quarantine, Result};
use crate::pool::growth::Shortage;
use crate::pool::stats::Stats;
use crate::stream::{Point, State};

impl Engine {
    pub(in crate::pool) fn stats(&self) -> Stats {
        let mut stats = Stats {
            quarantined: self.accounts.lost(),
            reserved: self.accounts.reserved(),
            suspended: self.accounts.asleep(),
            peak_reserved: self.accounts.peak_reserved(),
            driver_calls: self.accounts.driver_calls(),
            registrations: self.accounts.registrations(),
            ..Stats::default()
        };
        let mut in_caches = 0;
        // Neither fails, except in a forked child.
        if self.origin.is_here() && self.dissolve_bundles().and(self.release_passed()).is_ok() {
            // SAFETY: counting neither unwinds nor enters a cache.
            unsafe {
                self.caches.visit(|cache| {
                    stats.cache_hits += cache.hits();
                    for lease in cache.blocks() {
                        in_caches += lease.size;
                        *match lease.uses.last().map_or(State::Passed, Point::state) {
                            State::Passed => &mut stats.cached,
                            State::Pending => &mut stats.pending,
                            State::Failed => &mut stats.quarantined,
                        } += lease.size;
                    }
                });
            }
        }
        stats.allocations = stats.cache_hits;
        for arena in self.arenas.all().filter_map(|arena| arena.lock().ok()) {
            let census = arena.heap.census();
            stats.live += arena.heap.issued();
            stats.allocations += arena.placements;
            stats.pending += census.pending;
            stats.quarantined += census.quarantined;
            stats.largest_gap = stats.largest_gap.max(census.largest_gap);
        }
        stats.live = stats.live.saturating_sub(in_caches);
        stats
    }

    /// Fails if `want` takes `bytes` from the driver, and nothing can make room for so many.
    pub(in crate::pool) fn check_possible(
        self: &Arc<Self>,
        bytes: usize,
        want: &Want,
    ) -> Result<()> {
        let refuse = |shortage: Shortage| self.out_of_memory(shortage.into(), want, None);
        self.accounts.check_possible(bytes).map_err(refuse)
    }

    /// The error for a request that got no block, and that did not wait for holders.
    #[cold]
    pub(in crate::pool) fn explain(self: &Arc<Self>, refusal: Refusal, want: &Want) -> Error {
        let quarantine = self.quarantine_behind(&refusal.shortage, want, false);
        self.out_of_memory(refusal, want, quarantine)
    }

    pub(in crate::pool) fn out_of_memory(
        &self,
        Refusal { shortage, awaited }: Refusal,
        want: &Want,
        quarantine: Option<Quarantine>,
    ) -> Error {
        let (met, limit) = self.accounts.limit_behind(&shortage);
        let cause = match shortage {
            Shortage::Fatal(cause) => return cause,
            Shortage::Driver(cause) => Some(cause),
            _ => None,
        };
        let stats = self.stats();
        event!(warn, bytes = want.bytes(), ?stats, "a pool is out of memory");
        Error::OutOfMemory(Box::new(OutOfMemory {
            requested: if want.len == 0 { want.bytes() } else { want.len * want.count },
            live: stats.live,
            pending: stats.pending,
            quarantined: stats.quarantined,
            reserved: stats.reserved,
            largest_gap: stats.largest_gap,
            limit,
            cause,
            met,
            awaited,
            quarantine,
            unreachable_caches: self.caches.unreachable(),
        }))
    }
}
