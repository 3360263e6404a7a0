//! A pool's statistics and census, and the error that says where its memory is.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pressure::Refusal;
use super::{Engine, Want};
use crate::error::{Error, OutOfMemory, Quarantine, Result};
use crate::pool::census::{Census, PendingOnStream};
use crate::pool::growth::Shortage;
use crate::pool::heap::{Cause, Holder};
use crate::pool::stats::Stats;
use crate::stream::State;

impl Engine {
    pub(in crate::pool) fn stats(&self) -> Stats {
        self.count(false, |_, _| ())
    }

    pub(in crate::pool) fn census(&self) -> Census {
        let (mut census, mut streams) = (Census::default(), BTreeMap::new());
        let stats = self.count(true, |holder, bytes| {
            *match holder {
                // The track of a graph is no stream that a user knows.
                Holder::Stream(it) if it.membership.is_none() => {
                    let none = PendingOnStream { stream: it.id, raw: it.handle, bytes: 0 };
                    &mut streams.entry(it.id).or_insert(none).bytes
                }
                Holder::Stream(_) | Holder::Ticket => &mut census.pending_on_tickets,
                Holder::Quarantine(Cause::Ticket) => &mut census.quarantined_by_tickets,
                Holder::Quarantine(Cause::Stream) => &mut census.quarantined_by_streams,
                Holder::Quarantine(Cause::Driver) => &mut census.quarantined_by_driver,
            } += bytes;
        });
        let mut pending_on_streams: Vec<_> = streams.into_values().collect();
        pending_on_streams.sort_by_key(|it| std::cmp::Reverse(it.bytes));
        let Stats { reserved, suspended, live, cached, pending, quarantined, .. } = stats;
        let free = (reserved + suspended).saturating_sub(live + cached + pending + quarantined);
        let loans = self.open_loans();
        Census { reserved, suspended, live, cached, free, pending_on_streams, loans, ..census }
    }

    /// With `names_all`, `note` is told what holds each pending or quarantined byte. It only counts.
    fn count(&self, names_all: bool, mut note: impl FnMut(Holder, usize)) -> Stats {
        let mut stats = Stats {
            quarantined: self.accounts.lost(),
            reserved: self.accounts.reserved(),
            suspended: self.accounts.asleep(),
            peak_reserved: self.accounts.peak_reserved(),
            driver_calls: self.accounts.driver_calls(),
            registrations: self.accounts.registrations(),
            ..Stats::default()
        };
        note(Holder::Quarantine(Cause::Driver), stats.quarantined);
        let mut in_caches = 0;
        // Neither fails, except in a forked child.
        if self.origin.is_here() && self.dissolve_bundles().and(self.release_passed()).is_ok() {
            // SAFETY: counting neither unwinds nor enters a cache.
            unsafe {
                self.caches.visit(|cache| {
                    stats.cache_hits += cache.hits();
                    for lease in cache.blocks() {
                        in_caches += lease.size;
                        match lease.uses.last().map(|last| (last, last.state())) {
                            Some((last, State::Pending)) => {
                                stats.pending += lease.size;
                                note(Holder::Stream(&last.timeline), lease.size);
                            }
                            Some((_, State::Failed)) => {
                                stats.quarantined += lease.size;
                                note(Holder::Quarantine(Cause::Stream), lease.size);
                            }
                            _ => stats.cached += lease.size,
                        }
                    }
                });
            }
        }
        stats.allocations = stats.cache_hits;
        for arena in self.arenas.all().filter_map(|arena| arena.lock().ok()) {
            let tally = arena.heap.tally(&mut note);
            if names_all {
                arena.heap.name_holders_of_blocks(&mut note);
            }
            stats.live += arena.heap.issued();
            stats.peak_live = stats.peak_live.max(arena.gauge.peak());
            stats.allocations += arena.placements;
            stats.pending += tally.pending;
            stats.quarantined += tally.quarantined;
            stats.largest_gap = stats.largest_gap.max(tally.largest_gap);
        }
        stats.live = stats.live.saturating_sub(in_caches);
        // The margin of several arenas must not show as more than there ever was.
        stats.peak_live =
            stats.peak_live.min(stats.peak_reserved + stats.suspended).max(stats.live);
        stats
    }

    pub(in crate::pool) fn reset_peaks(&self) {
        self.accounts.reset_peak();
        if let Ok(mut base) = self.dissolve_bundles().and_then(|()| self.arenas.base().lock()) {
            let issued = base.heap.issued();
            base.gauge.restart(issued);
        }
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
