//! Every pool of the process, so that pools can make room for each other, and so that memory which
//! outlives its pool's handles is released by someone other than a buffer's drop.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::ledger::Shortage;
use super::shared::Shared;
use crate::region::release_returned_regions;
use crate::stream::destroy_stray_events;
use crate::sync::{Deadline, lock};

static POOLS: Mutex<Vec<Arc<Shared>>> = Mutex::new(Vec::new());
/// The pools in the list that have no handle.
static ORPHANS: AtomicUsize = AtomicUsize::new(0);

/// Shared by a pool's handles. Dropping it closes the pool.
pub(super) struct Owner(Arc<Shared>);

impl Owner {
    pub(super) fn enrol(pool: &Arc<Shared>) -> Arc<Self> {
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
        forget_if_finished(pool);
    }
}

/// Removes a closed pool that has nothing left to release. The caller holds one reference.
fn forget_if_finished(pool: &Arc<Shared>) {
    if pool.ledger.reserved() > pool.ledger.lost.load(Ordering::Relaxed) {
        return;
    }
    let mut pools = lock(&POOLS);
    // Any third reference is a buffer's or a sweeper's, and must not become the last.
    if Arc::strong_count(pool) == 2
        && let Some(place) = pools.iter().position(|other| Arc::ptr_eq(other, pool))
    {
        pools.swap_remove(place);
        ORPHANS.fetch_sub(1, Ordering::Relaxed);
    }
}

fn pools_that(wanted: impl Fn(&Shared) -> bool) -> Vec<Arc<Shared>> {
    lock(&POOLS).iter().filter(|pool| wanted(pool) && pool.origin.is_here()).cloned().collect()
}

fn release_orphans() -> usize {
    if ORPHANS.load(Ordering::Relaxed) == 0 {
        return 0;
    }
    let release = |pool: Arc<Shared>| {
        let released = pool.collect(None).and_then(|()| pool.give_back(usize::MAX));
        let _ = pool.flush_trace();
        forget_if_finished(&pool);
        released.unwrap_or(0)
    };
    pools_that(|pool| pool.closed.load(Ordering::Acquire)).into_iter().map(release).sum()
}

/// Trims the pools that compete with `pool` for what it lacks.
pub(super) fn squeeze_rivals(pool: &Shared, shortage: &Shortage, deadline: Option<Deadline>) {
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
