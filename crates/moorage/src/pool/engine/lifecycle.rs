//! Every pool of the process, so that pools can make room for each other, and so that memory which
//! outlives its pool's handles is released by someone other than a buffer's drop.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::pool::engine::Shared;
use crate::pool::growth::accounts::Shortage;
use crate::pool::heap::Parked;
use crate::region::release_returned_regions;
use crate::stream::{Fence, State, destroy_stray_events};
use crate::sync::{Deadline, lock};

static POOLS: Mutex<Vec<Arc<Shared>>> = Mutex::new(Vec::new());
/// The pools in the list that have no handle.
static ORPHANS: AtomicUsize = AtomicUsize::new(0);

/// Shared by a pool's handles. Dropping it closes the pool.
pub(in crate::pool) struct Owner(Arc<Shared>);

impl Owner {
    pub(in crate::pool) fn enrol(pool: &Arc<Shared>) -> Arc<Self> {
        lock(&POOLS).push(Arc::clone(pool));
        Arc::new(Self(Arc::clone(pool)))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let pool = &self.0;
        if !pool.origin.is_here() {
            return;
        }
        pool.caches.suspend();
        drop(pool.heap.lock().map(|mut heap| heap.close()));
        let _ = pool.trim(0, Some(Deadline::after(pool.patience)));
        let _ = pool.flush_trace();
        ORPHANS.fetch_add(1, Ordering::Relaxed);
        pool.closed.store(true, Ordering::Release);
        if is_empty(pool) {
            unlist_if_unshared(pool);
        }
    }
}

/// Whether it has nothing left to release.
fn is_empty(pool: &Shared) -> bool {
    pool.ledger.reserved() <= pool.ledger.lost.load(Ordering::Relaxed)
}

/// Says whether it took a closed pool off the list. The caller holds one reference.
fn unlist_if_unshared(pool: &Arc<Shared>) -> bool {
    let mut pools = lock(&POOLS);
    // Any third reference is a buffer's or a sweeper's, and must not become the last.
    if Arc::strong_count(pool) == 2
        && let Some(place) = pools.iter().position(|other| Arc::ptr_eq(other, pool))
    {
        pools.swap_remove(place);
        ORPHANS.fetch_sub(1, Ordering::Relaxed);
        return true;
    }
    false
}

/// Whether no more of a closed pool's memory can ever come free. The caller holds one reference.
fn has_settled(pool: &Arc<Shared>) -> bool {
    let may_pass = |it: &Parked| it.fences.iter().map(Fence::state).max() == Some(State::Pending);
    // Locking after the count shows what the last buffer's drop left in the heap.
    Arc::strong_count(pool) == 2
        && (pool.heap.lock())
            .is_ok_and(|heap| heap.awaited_points().is_empty() && !heap.parked.iter().any(may_pass))
}

fn pools_that(wanted: impl Fn(&Shared) -> bool) -> Vec<Arc<Shared>> {
    lock(&POOLS).iter().filter(|pool| wanted(pool) && pool.origin.is_here()).cloned().collect()
}

fn release_orphans() -> usize {
    if ORPHANS.load(Ordering::Relaxed) == 0 {
        return 0;
    }
    let release = |pool: Arc<Shared>| {
        let settled = has_settled(&pool);
        let released = pool.collect(None).and_then(|()| pool.give_back(usize::MAX));
        let _ = pool.flush_trace();
        if is_empty(&pool) {
            unlist_if_unshared(&pool);
        } else if settled && released.is_ok() && unlist_if_unshared(&pool) {
            // What is left is in quarantine. It stays mapped, and costs later sweeps nothing.
            std::mem::forget(pool);
        }
        released.unwrap_or(0)
    };
    pools_that(|pool| pool.closed.load(Ordering::Acquire)).into_iter().map(release).sum()
}

/// Trims the pools that compete with `pool` for what it lacks.
pub(in crate::pool) fn squeeze_rivals(
    pool: &Shared,
    shortage: &Shortage,
    deadline: Option<Deadline>,
) {
    release_returned_regions();
    let competes = |other: &Shared| match (shortage, &pool.ledger.budget, &other.ledger.budget) {
        (Shortage::Budget, Some(ours), Some(theirs)) => ours.is(theirs),
        (Shortage::Driver(_), ..) => other.memory == pool.memory,
        _ => false,
    };
    for rival in pools_that(|other| !std::ptr::eq(other, pool) && competes(other)) {
        let _ = rival.trim(0, deadline);
    }
}

/// Releases memory that outlived its pool or region and is now idle, and returns the bytes that
/// came from pools. It calls drivers, but waits for no stream or transfer.
///
/// Any pool that grows does the same, so most programs never need to call it.
pub fn collect() -> usize {
    release_returned_regions();
    let released = release_orphans();
    destroy_stray_events();
    released
}
