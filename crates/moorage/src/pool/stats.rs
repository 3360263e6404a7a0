//! What a pool holds and has done, summed on demand.

use std::sync::atomic::Ordering::Relaxed;

use crate::pool::engine::Shared;
use crate::stream::{Fence, State};

/// A pool's figures at one moment. Sizes are in bytes, and count whole blocks.
///
/// `reserved` is the sum of `live`, `pending`, `quarantined` and the idle bytes. The figures are
/// exact while no other thread uses the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct Stats {
    /// In buffers and loans.
    pub live: usize,
    /// Dropped, and not yet known to be finished with by a stream, a graph or a transfer.
    pub pending: usize,
    /// Never to be reused: a stream failed, a ticket was abandoned, or a release was refused.
    pub quarantined: usize,
    /// The idle bytes that are in thread caches.
    pub cached: usize,
    /// Held from the driver.
    pub reserved: usize,
    /// The most that `reserved` has been.
    pub peak_reserved: usize,
    /// The largest free run outside the thread caches.
    pub largest_gap: usize,
    /// The buffers handed out, empty ones aside.
    pub allocations: u64,
    /// The allocations that a thread cache served.
    pub cache_hits: u64,
    /// The calls to the source that get or release memory.
    pub driver_calls: u64,
    /// The registrations made, one for each segment and domain.
    pub registrations: u64,
}

impl Stats {
    fn count_waiting(&mut self, state: State, size: usize) {
        match state {
            State::Passed => {}
            State::Pending => self.pending += size,
            State::Failed => self.quarantined += size,
        }
    }
}

impl Shared {
    pub(in crate::pool) fn stats(&self) -> Stats {
        let mut stats = Stats {
            quarantined: self.ledger.lost.load(Relaxed),
            reserved: self.ledger.reserved(),
            peak_reserved: self.ledger.peak_reserved.load(Relaxed),
            driver_calls: self.ledger.driver_calls.load(Relaxed),
            registrations: self.ledger.registrations.load(Relaxed),
            ..Stats::default()
        };
        let mut in_caches = 0;
        if self.origin.is_here() {
            self.caches.visit(|cache| {
                stats.cache_hits += cache.hits;
                for record in cache.records() {
                    in_caches += record.size;
                    match record.uses.last().map_or(State::Passed, |last| last.state()) {
                        State::Passed => stats.cached += record.size,
                        state => stats.count_waiting(state, record.size),
                    }
                }
            });
        }
        let Ok(heap) = self.heap.lock() else { return stats };
        stats.live = heap.issued.saturating_sub(in_caches);
        stats.allocations = stats.cache_hits + heap.placements;
        for parked in &heap.parked {
            let worst = parked.fences.iter().map(Fence::state).max();
            stats.count_waiting(worst.unwrap_or(State::Passed), parked.size as usize);
        }
        for hole in heap.ranges.holes() {
            let mut end = hole.offset + hole.size;
            for (part, point) in heap.tainted(hole.offset..end) {
                stats.count_waiting(point.state(), (part.end - part.start) as usize);
                stats.largest_gap = stats.largest_gap.max((end - part.end) as usize);
                end = part.start;
            }
            stats.largest_gap = stats.largest_gap.max((end - hole.offset) as usize);
        }
        stats
    }
}
