//! A drop. It never blocks, calls no driver and does not panic.
//!
//! A small block with at most one stream's fence goes to the dropping thread's cache. Any other goes
//! to the heap that it came from, which keeps it from other owners until its fences allow.
//!
//! The lease keeps its pool alive only until the cache or the arena that takes it is unlocked. After
//! that another thread may close the pool and free it. So the functions here get the lease and not the
//! engine, whose reference would have to stay valid until they return, and they end with the unlock.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Engine;
use super::arena::{Arena, BASE};
use super::lease::{Lease, Leased};
use super::parts::free_part;
use super::trace::Entry;
use crate::pool::cache::{Cache, Caches, OwnCache};
use crate::stream::FenceSet;
use crate::sync::thread_index::OwnIndex;

/// A full cache makes room for this share of its capacity, so that one lock serves many blocks.
const EVICTED_DIVISOR: usize = 12;

/// The pool of a lease, for use while the lease is moved into that pool.
///
/// # Safety
///
/// The reference is not used once the lease is dropped, or once the cache or the arena that took it
/// is unlocked.
#[inline(always)]
unsafe fn engine_of<'a>(lease: &Lease) -> &'a Engine {
    // SAFETY: the lease's reference keeps the engine alive for as long as the caller promises.
    unsafe { &*Arc::as_ptr(&lease.engine) }
}

/// Gives a dropped buffer's block back to its pool. This much is small enough to be part of every drop.
#[inline(always)]
pub(super) fn free(mut lease: Box<Lease>) {
    if lease.is_uncached() {
        return free_uncached(lease);
    }
    if let Some(refused) = offer_as_latest(lease, Caches::own) {
        free_small(refused);
    }
}

/// The start of [`free`] alone. It gives the lease back unless the cache keeps it.
#[inline(always)]
pub(in crate::pool) fn free_as_latest(thread: OwnIndex, leased: Leased) -> Option<Leased> {
    offer_as_latest(leased.into_lease(), |caches| caches.of(thread)).map(Leased::new)
}

/// `own` finds the thread's cache. This calls nothing, so a drop saves no registers.
#[inline(always)]
fn offer_as_latest(
    mut lease: Box<Lease>,
    own: impl FnOnce(&Caches<Box<Lease>>) -> Option<OwnCache<'_, Box<Lease>>>,
) -> Option<Box<Lease>> {
    if lease.is_uncached() || !lease.uses.end_if_simple() {
        return Some(lease);
    }
    // SAFETY: as in `offer_to_cache`.
    unsafe {
        match own(&engine_of(&lease).caches) {
            Some(cache) => {
                cache.enter_if_biased(lease, Cache::try_keep_as_latest).unwrap_or_else(Some)
            }
            None => Some(lease),
        }
    }
}

/// A large block, a part, or a small block whose keys are out.
#[inline(never)]
fn free_uncached(mut lease: Box<Lease>) {
    if lease.has_extras() {
        if let Some(whole) = lease.take_whole() {
            return free_part(lease, whole);
        }
        if lease.uses.end_if_simple() {
            lease.take_back_keys();
        }
    }
    if lease.is_uncached() { free_to_heap(lease) } else { free_small(lease) }
}

#[inline(never)]
fn free_small(mut lease: Box<Lease>) {
    if lease.uses.end_if_simple() {
        let Some(refused) = offer_to_cache(lease) else { return };
        lease = refused;
    }
    free_small_slowly(lease);
}

/// Gives the lease back unless the thread's cache keeps it.
#[inline(always)]
fn offer_to_cache(lease: Box<Lease>) -> Option<Box<Lease>> {
    // SAFETY: leaving the cache is the last use of the engine, unless the lease comes back. Keeping
    // neither unwinds nor enters a cache.
    unsafe {
        match engine_of(&lease).caches.own() {
            Some(cache) => cache.enter(lease, Cache::try_keep).unwrap_or_else(Some),
            None => Some(lease),
        }
    }
}

/// The block has several uses, or the thread's cache is full, flushed or yet to be made.
#[inline(never)]
fn free_small_slowly(mut lease: Box<Lease>) {
    // SAFETY: leaving the cache is the last use, unless the lease comes back.
    let engine = unsafe { engine_of(&lease) };
    let capacity = engine.settings.thread_cache;
    if lease.size > capacity {
        return free_to_heap(lease);
    }
    if !lease.uses.end_if_simple()
        && let Some(fences) = lease.uses.end()
    {
        return free_behind(lease, Some(fences));
    }
    let Some(cache) = engine.caches.own_or_new() else { return free_behind(lease, None) };
    let engine = std::ptr::from_ref(engine);
    let push = |cache: &mut Cache<Box<Lease>>, lease: Box<Lease>| {
        // SAFETY: the cache is locked.
        let engine = unsafe { &*engine };
        // Asked inside the cache's lock, so that no block slips in behind a waiter's flush. Evicted
        // blocks reach their heap inside it too, so that no flush misses them on their way.
        if engine.is_gated() || engine.is_between_passes.load(Ordering::Relaxed) {
            return Some(lease);
        }
        cache.open(capacity);
        if cache.room() < lease.size
            && let Some(bundle) = cache.evict_bundle(lease.class())
        {
            engine.arenas.return_bundle(bundle);
        }
        if cache.room() < lease.size {
            let evicted = cache.evict(lease.size + capacity / EVICTED_DIVISOR);
            let arena = engine.arenas.free_cached(evicted);
            if arena.is_some_and(|mut it| it.number() == BASE && it.heap.eviction_ends_pass()) {
                engine.end_pass_in(cache);
                return Some(lease);
            }
        }
        cache.extend(lease.class(), [lease]);
        None
    };
    // SAFETY: `push` neither unwinds nor enters a cache.
    if let Some(refused) = unsafe { cache.enter(lease, push) }.unwrap_or_else(Some) {
        free_behind(refused, None);
    }
}

#[inline(never)]
fn free_to_heap(mut lease: Box<Lease>) {
    if lease.engine.recorder.is_some() {
        lease.engine.note_in_trace(Entry::of_free(&lease));
    }
    if lease.uses.end_if_simple() {
        return free_in_arena(lease, Arena::free);
    }
    let fences = lease.uses.end();
    free_behind(lease, fences);
}

#[inline(never)]
fn free_behind(lease: Box<Lease>, fences: Option<FenceSet>) {
    // A forked child must not touch a ticket's lock, whose holder may not exist there.
    if !lease.engine.origin.is_here() {
        return std::mem::forget((lease, fences));
    }
    free_in_arena(lease, |arena, lease| match fences {
        Some(fences) => arena.free_behind(lease, fences),
        None => arena.free(lease),
    });
}

#[inline(always)]
fn free_in_arena(mut lease: Box<Lease>, free: impl FnOnce(&mut Arena, &mut Lease)) {
    // SAFETY: unlocking is the last use. A lease that the arena does not keep outlives that.
    let engine = unsafe { engine_of(&lease) };
    let Ok(mut arena) = engine.arenas.get(lease.arena()).lock() else {
        return std::mem::forget((lease, free));
    };
    free(&mut arena, &mut lease);
    let ends_pass = !engine.arenas.is_spread() && arena.heap.free_ends_pass(lease.size);
    let is_awaited = engine.is_gated();
    let still_needed = (is_awaited || ends_pass).then(|| Arc::clone(&lease.engine));
    let surplus = arena.keep_spare(lease);
    drop(arena);
    drop(surplus);
    match still_needed {
        Some(engine) if is_awaited => engine.notify(),
        Some(engine) => engine.end_pass(),
        None => {}
    }
}
