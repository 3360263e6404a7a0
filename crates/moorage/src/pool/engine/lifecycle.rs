//! Every pool of the process, from its making until all its memory is released.
//!
//! A pool is *closed* when its last handle goes. Buffers may outlive that, and their drops may call no
//! driver. So a drop only marks a closed pool as *due*, and a later call *sweeps* it. The registry keeps
//! each pool alive until a sweep has released everything, so no drop ever frees driver memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::Engine;
use super::reclaim::Scope;
use super::waiting::await_progress;
use crate::error::Result;
use crate::memory::MemoryType;
use crate::pool::growth::{Shortage, drop_deferred_owners};
use crate::pool::heap::Effort;
use crate::region::release_returned_regions;
use crate::share::Exporter;
use crate::stream::destroy_stray_events;
use crate::sync::{Deadline, lock, wake};

/// The closed pools whose streams one growing pool polls.
const POLLED_PER_GROWTH: usize = 4;

/// All of its pools are by id.
struct Registry {
    open: BTreeMap<u64, Arc<Engine>>,
    closed: BTreeMap<u64, Arc<Engine>>,
    /// The closed pools to which something has come back.
    due: BTreeSet<u64>,
    /// The closed pools that have blocks behind tickets.
    lending: BTreeSet<u64>,
    /// The closed pools that wait for streams or threads, which tell nobody when they finish.
    polled: BTreeSet<u64>,
    /// The one of those whose turn it was last.
    turn: u64,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    open: BTreeMap::new(),
    closed: BTreeMap::new(),
    due: BTreeSet::new(),
    lending: BTreeSet::new(),
    polled: BTreeSet::new(),
    turn: 0,
});

/// What a pool's handles share. Dropping it closes the pool.
pub(in crate::pool) struct OpenPool(Arc<Engine>);

impl OpenPool {
    pub(super) fn enrol(pool: &Arc<Engine>) -> Arc<Self> {
        lock(&REGISTRY).open.insert(pool.id, Arc::clone(pool));
        pool.rivals.add(pool);
        Arc::new(Self(Arc::clone(pool)))
    }
}

impl Drop for OpenPool {
    fn drop(&mut self) {
        let pool = &self.0;
        if !pool.origin.is_here() {
            return;
        }
        pool.add_gate();
        pool.forget_contents();
        for arena in pool.arenas.all() {
            drop(arena.lock().map(|mut arena| arena.drop_spares()));
        }
        // Its rivals can still reach it meanwhile.
        let deadline = Deadline::after(pool.settings.closing_patience);
        while pool.reclaim_all().is_ok() && !deadline.has_passed() {
            let streams = pool.awaited_points();
            if streams.is_empty() {
                break;
            }
            await_progress(&streams, deadline, deadline, || true);
        }
        let mut registry = lock(&REGISTRY);
        registry.open.remove(&pool.id);
        registry.closed.insert(pool.id, Arc::clone(pool));
        registry.due.insert(pool.id);
        pool.is_closed.store(true, SeqCst);
        drop(registry);
        let next_claimant = pool.rivals.remove(pool);
        pool.sweep(Scope::Thorough);
        next_claimant.into_iter().for_each(wake);
    }
}

/// What a closed pool still has.
#[derive(PartialEq)]
enum Remains {
    /// Buffers, or blocks behind tickets. Either makes the pool due when it comes back.
    Holders,
    /// Blocks behind streams, or in a thread's cache that is out of reach.
    Polled,
    /// Nothing more will come free.
    Settled,
}

impl Engine {
    /// Whether it gives nothing back, idle or not. Adopted blocks keep their numbers and contents.
    pub(super) fn keeps_its_memory(&self) -> bool {
        self.settings.is_adopted && !self.is_closed.load(SeqCst)
    }

    pub(super) fn mark_due_if_closed(&self) {
        if self.is_closed.load(SeqCst) && !self.is_due.swap(true, SeqCst) {
            let mut registry = lock(&REGISTRY);
            if registry.closed.contains_key(&self.id) {
                registry.due.insert(self.id);
            }
        }
    }

    fn remains(&self) -> Result<Remains> {
        let mut remains = Remains::Settled;
        for arena in self.arenas.all() {
            let arena = arena.lock()?;
            if arena.heap.awaited_streams() > 0 {
                return Ok(Remains::Polled);
            }
            if arena.heap.issued() > 0 || arena.empty_buffers > 0 || arena.heap.awaits_tickets() {
                remains = Remains::Holders;
            }
        }
        let is_hidden = remains == Remains::Holders && self.caches.unreachable() > 0;
        Ok(if is_hidden { Remains::Polled } else { remains })
    }

    fn awaits_tickets(&self) -> bool {
        self.arenas.all().any(|arena| arena.lock().is_ok_and(|it| it.heap.awaits_tickets()))
    }

    /// Releases what a closed pool has idle, and says how much that was.
    ///
    /// The pool stays listed meanwhile, so that a request which needs its memory waits for this.
    fn sweep(self: &Arc<Self>, scope: Scope) -> usize {
        self.is_due.store(false, SeqCst);
        // Asked before giving back, so that a pool which has settled is then known to have nothing idle.
        let reclaimed = self.reclaim(None, scope, Deadline::NEVER, || Ok(None::<()>));
        let remains = reclaimed.and_then(|_| self.remains());
        // The last buffer may have gone back to a thread's arena since the reclaim.
        let released = self.gather(Effort::Thorough).and_then(|()| self.give_back_beyond(0));
        self.write_trace();
        let is_empty = self.reserved() <= self.accounts.lost();
        let is_over = remains == Ok(Remains::Settled)
            && if is_empty { self.dismantle().is_ok() } else { released.is_ok() };
        if is_over {
            // A pool with memory in quarantine is never dismantled, but needs its thread no more.
            self.settings.exporter.iter().for_each(Exporter::stop);
        }
        let mut registry = lock(&REGISTRY);
        if is_over || (released.is_ok() && !self.is_due.load(SeqCst)) {
            registry.due.remove(&self.id);
        }
        if self.awaits_tickets() {
            registry.lending.insert(self.id);
        } else {
            registry.lending.remove(&self.id);
        }
        if remains == Ok(Remains::Polled) && registry.closed.contains_key(&self.id) {
            registry.polled.insert(self.id);
        } else if is_over {
            registry.polled.remove(&self.id);
            // What is left is in quarantine. It stays mapped, and costs later sweeps nothing.
            if let Some(pool) = registry.closed.remove(&self.id) {
                self.rivals.left_in_quarantine.fetch_add(self.reserved(), SeqCst);
                std::mem::forget((!is_empty).then_some(pool));
            }
        } else if self.remains() != Ok(Remains::Polled) {
            // Asked again, since another sweep may have seen a later drop.
            registry.polled.remove(&self.id);
        }
        released.unwrap_or(0)
    }
}

pub(super) fn open_pools_of(memory: MemoryType) -> Vec<Arc<Engine>> {
    lock(&REGISTRY).open.values().filter(|pool| pool.settings.memory == memory).cloned().collect()
}

/// The closed pools that compete with `pool` for what it lacks, and that it may wait for: those with
/// busy streams, and one with tickets. One is enough to wait, and tickets need no polling.
pub(super) fn closed_rivals_of(pool: &Engine, shortage: &Shortage) -> Vec<Arc<Engine>> {
    if !matches!(shortage, Shortage::Budget | Shortage::Driver(_)) {
        return Vec::new();
    }
    let registry = lock(&REGISTRY);
    let rival = |id| registry.closed.get(id).filter(|other| pool.competes_with(other, shortage));
    let lending =
        registry.lending.iter().filter(|id| !registry.polled.contains(id)).find_map(rival);
    registry.polled.iter().filter_map(rival).chain(lending).cloned().collect()
}

/// Sweeps the pools that are due, and those that wait for streams. A quick call takes only a few of
/// those, and of their streams, in turn.
fn release_leftovers(scope: Scope) -> usize {
    let polled = if scope == Scope::Quick { POLLED_PER_GROWTH } else { usize::MAX };
    release_returned_regions();
    let mut registry = lock(&REGISTRY);
    let in_turn =
        registry.polled.range(registry.turn + 1..).chain(registry.polled.range(..=registry.turn));
    let mut ids: Vec<u64> = in_turn.take(polled).copied().collect();
    registry.turn = ids.last().copied().unwrap_or(0);
    ids.retain(|id| !registry.due.contains(id));
    let pools = ids.iter().chain(&registry.due).filter_map(|id| registry.closed.get(id));
    let pools: Vec<_> = pools.filter(|pool| pool.origin.is_here()).cloned().collect();
    drop(registry);
    let released = pools.iter().map(|pool| pool.sweep(scope)).sum();
    destroy_stray_events();
    drop_deferred_owners();
    released
}

/// As [`collect`], in a time that does not grow with the pools and streams that still wait.
pub(super) fn collect_some() -> usize {
    release_leftovers(Scope::Quick)
}

/// As [`collect`], but it leaves open pools alone.
pub(super) fn collect_closed() -> usize {
    release_leftovers(Scope::Thorough)
}

/// Releases memory that outlived its pool or region and is now idle, and what pools have idle above a
/// limit that was lowered. Returns the bytes that came from pools.
///
/// It does not wait for pending memory, though the drivers that it calls may block.
///
/// Pools do the same as they grow, so most programs never need to call it.
pub fn collect() -> usize {
    let is_overdrawn =
        |pool: &&Arc<Engine>| pool.origin.is_here() && pool.is_overdrawn.load(SeqCst);
    let overdrawn: Vec<_> = lock(&REGISTRY).open.values().filter(is_overdrawn).cloned().collect();
    collect_closed() + overdrawn.iter().filter_map(|pool| pool.shed().ok()).sum::<usize>()
}
