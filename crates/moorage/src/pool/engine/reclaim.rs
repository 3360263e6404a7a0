//! Turning cached and pending blocks into free space. Nothing here waits for a stream.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Engine;
use super::arena::Arena;
use super::lease::Lease;
use super::limits::sum;
use crate::error::Result;
use crate::pool::cache::Cache;
use crate::pool::heap::Effort;
use crate::stream::{Point, Timeline};
use crate::sync::Deadline;
use crate::sync::spin::SpinLock;

/// The streams that are polled in one round. A quick reclaim ends after a round that finds nothing.
const STREAMS_PER_ROUND: usize = 8;

/// How far a reclaim goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// As `Quick`, but the calling thread keeps its cache.
    SparingOwnCache,
    Quick,
    Thorough,
}

/// Tries the request again, and ends the reclaim if that works.
macro_rules! retry {
    ($attempt:expr) => {
        if let Some(found) = $attempt? {
            return Ok(Some(found));
        }
    };
}

impl Engine {
    /// Frees what can be freed, cheapest first, until `attempt` gives something.
    ///
    /// That includes blocks whose work lies behind `stream`. It polls no stream after `deadline`.
    pub(super) fn reclaim<T>(
        &self,
        stream: Option<&Arc<Timeline>>,
        scope: Scope,
        deadline: Deadline,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let effort = if scope == Scope::Thorough { Effort::Thorough } else { Effort::Quick };
        for arena in self.arenas.all() {
            while arena.lock()?.heap.release_after_tickets() {
                retry!(attempt());
            }
        }
        if scope != Scope::SparingOwnCache {
            self.with_own_cache(|cache| self.flush(cache));
            retry!(attempt());
        }
        self.flush_caches(scope)?;
        retry!(attempt());
        let stream = stream.map(|stream| &**stream);
        for arena in self.arenas.all() {
            retry!(release_after_streams(arena, stream, effort, deadline, &mut attempt));
        }
        self.gather(effort)?;
        attempt()
    }

    /// Empties the calling thread's cache, so that the next pass of a loop starts as this one did.
    /// Cached blocks would lie elsewhere in each pass, and in some pass leave no room.
    #[cold]
    pub(super) fn end_pass(&self) {
        self.with_own_cache(|cache| self.end_pass_in(cache));
    }

    #[cold]
    pub(super) fn end_pass_in(&self, cache: &mut Cache<Box<Lease>>) {
        self.is_between_passes.store(true, Ordering::Relaxed);
        self.flush(cache);
        // It fails only in a forked child.
        let _ = self.dissolve_bundles();
    }

    /// Lets the caches take blocks again. It writes only if it must, since all threads read the flag.
    #[inline(always)]
    pub(super) fn begin_pass(&self) {
        if self.is_between_passes.load(Ordering::Relaxed) {
            self.is_between_passes.store(false, Ordering::Relaxed);
        }
    }

    /// `work` only reads and frees.
    pub(super) fn with_own_cache(&self, work: impl FnOnce(&mut Cache<Box<Lease>>)) {
        if let Some(cache) = self.caches.own() {
            // SAFETY: freeing neither unwinds nor enters a cache.
            let _ = unsafe { cache.enter((), |cache, ()| work(cache)) };
        }
    }

    fn flush(&self, cache: &mut Cache<Box<Lease>>) {
        cache.flush(|all| drop(self.arenas.free_cached(all)));
    }

    /// Frees the blocks in the caches, and those on their way from one cache to another.
    fn flush_caches(&self, scope: Scope) -> Result<()> {
        // Threads that run side by side would otherwise take each other's caches again and again.
        let spares_busy = scope != Scope::Thorough && self.arenas.is_spread();
        let flush = |cache: &mut Cache<_>| {
            if !(spares_busy && cache.is_still_in_use()) {
                self.flush(cache);
            }
        };
        // SAFETY: freeing neither unwinds nor enters a cache.
        unsafe {
            match scope {
                Scope::SparingOwnCache => self.caches.visit_others(flush),
                _ => self.caches.visit(flush),
            }
        }
        self.dissolve_bundles()
    }

    pub(super) fn dissolve_bundles(&self) -> Result<()> {
        for arena in self.arenas.all() {
            while arena.lock()?.dissolve_bundle() {}
        }
        Ok(())
    }

    /// Returns the free space of the threads' arenas to the base, where it can merge. A quick
    /// gathering spares the arenas that are in use and not mostly empty.
    pub(super) fn gather(&self, effort: Effort) -> Result<()> {
        if effort == Effort::Thorough {
            self.arenas.stop_spreading();
        }
        for arena in self.arenas.borrowers() {
            let mut arena = arena.lock()?;
            let is_mostly_empty = arena.heap.borrowed() / 3 > arena.heap.issued();
            if arena.was_still()
                | is_mostly_empty
                | !self.arenas.is_spread()
                | (effort == Effort::Thorough)
            {
                arena.heap.return_holes(&mut self.arenas.base().lock()?.heap);
            }
        }
        Ok(())
    }

    /// Frees the blocks whose fences are known to have passed. It calls no driver.
    pub(super) fn release_passed(&self) -> Result<()> {
        for arena in self.arenas.all() {
            while arena.lock()?.heap.release_after_tickets() {}
            let points = arena.lock()?.heap.next_awaited(usize::MAX);
            release_after(arena, &points, None, &mut || Ok(None::<()>))?;
        }
        Ok(())
    }

    /// The latest point of each stream that holds back memory.
    pub(super) fn awaited_points(&self) -> Vec<Point> {
        let arenas = self.arenas.all().filter_map(|arena| arena.lock().ok());
        arenas.flat_map(|mut arena| arena.heap.next_awaited(usize::MAX)).collect()
    }

    /// Gives back all that is idle beyond `keep` reserved bytes or a limit, and says how much that was.
    pub(in crate::pool) fn trim(&self, keep: usize) -> Result<usize> {
        self.reclaim_all()?;
        let released = self.give_back_beyond(keep);
        if self.reserved() > keep {
            self.retire_extents_over_idle_pages()?;
        }
        sum(released, self.shed_own())
    }

    pub(super) fn reclaim_all(&self) -> Result<()> {
        self.origin.check()?;
        self.reclaim(None, Scope::Thorough, Deadline::NEVER, || Ok(None::<()>)).map(drop)
    }
}

/// Asks the streams how far they are, in turn, and frees what waited for them.
fn release_after_streams<T>(
    arena: &SpinLock<Arena>,
    stream: Option<&Timeline>,
    effort: Effort,
    deadline: Deadline,
    attempt: &mut impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let rounds = arena.lock()?.heap.awaited_streams().div_ceil(STREAMS_PER_ROUND);
    if let Some(own) = stream.filter(|_| rounds > 0) {
        while arena.lock()?.heap.release_after(own, stream) {
            retry!(attempt());
        }
    }
    for _ in 0..rounds {
        let points = arena.lock()?.heap.next_awaited(STREAMS_PER_ROUND);
        retry!(release_after(arena, &points, stream, attempt));
        let passed = |point: &Point| (point.has_passed(), point.timeline.passed_epoch());
        let before: Vec<_> = points.iter().map(|point| (false, passed(point).1)).collect();
        // A failure marks its stream, which quarantines the bytes.
        points.iter().for_each(|point| drop(point.poll()));
        retry!(release_after(arena, &points, stream, attempt));
        // Bytes with only a mark were free all along, and are now free for anyone.
        retry!(attempt());
        let in_vain = points.iter().map(passed).eq(before);
        if (in_vain && effort == Effort::Quick) || deadline.has_passed() {
            break;
        }
    }
    Ok(None)
}

fn release_after<T>(
    arena: &SpinLock<Arena>,
    points: &[Point],
    stream: Option<&Timeline>,
    attempt: &mut impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    for point in points {
        while arena.lock()?.heap.release_after(&point.timeline, stream) {
            retry!(attempt());
        }
    }
    Ok(None)
}
