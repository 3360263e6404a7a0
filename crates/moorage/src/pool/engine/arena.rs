//! A heap behind its lock, with the leases that go with it.
//!
//! A pool starts with one arena, the *base*, which owns all its memory. That packs best. If threads
//! keep meeting at the base's lock, the pool *spreads*: each thread gets an arena of its own, which
//! borrows runs of free memory from the base. Pressure or a trim gathers them again.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use super::lease::Lease;
use super::live_peak::{Gauge, LivePeak};
use super::trace::Entry;
use super::{Engine, Settings, Want};
use crate::error::Result;
use crate::memory::Address;
use crate::pool::cache::UNCACHED;
use crate::pool::heap::{Effort, Heap, Layout, ShelvedHole};
use crate::region::Region;
use crate::stream::FenceSet;
use crate::sync::spin::{SpinGuard, SpinLock};
use crate::sync::{Backoff, thread_index};

pub(super) const BASE: usize = 0;
/// Threads beyond this many share arenas.
const THREAD_ARENAS: usize = 64;
/// The pool spreads once this many of `CONTENTION_WINDOW` placements have found the base locked.
const CONTENTION_TO_SPREAD: u32 = 64;
const CONTENTION_WINDOW: u64 = 8192;
/// What a wait counts for if it gave up the processor. A busy thread can take the lock again and again
/// before a distant core sees it free, and then the waits are few but long.
const LONG_WAIT: u32 = 8;
/// Leases kept for reuse. Beyond this many, they go back to the global allocator.
const SPARE_LEASES: usize = 4096;
const MOST_BUNDLES: usize = 64;

/// Blocks of one class that left a full thread cache together, and can enter another together.
pub(super) type Bundle = Vec<Box<Lease>>;

#[expect(clippy::vec_box, reason = "a lease moves by pointer")]
#[repr(C)]
pub(super) struct Arena {
    number: usize,
    spares: Vec<Box<Lease>>,
    /// It is 0 once the pool is closed.
    most_spares: usize,
    bundles: Vec<Bundle>,
    /// The buffers that it has placed.
    pub(super) placements: u64,
    /// What the recorder has yet to write, if the pool records.
    pub(super) journal: Option<Vec<Entry>>,
    pub(super) gauge: Gauge,
    pub(super) heap: Heap<Arc<Region>>,
    /// The empty buffers that are out.
    pub(super) empty_buffers: usize,
    /// `placements` when its contention was last counted from 0, or when it was last looked at.
    watched_from: u64,
    contention: u32,
    /// `placements` when its stale marks were last forgotten.
    marks_checked_at: Option<u64>,
}

/// Aligned so that two arenas never share a line.
#[repr(align(128))]
struct Padded(SpinLock<Arena>);

#[repr(C)]
pub(super) struct Arenas {
    is_spread: AtomicBool,
    /// No arena has a higher number.
    highest: AtomicUsize,
    of_threads: [OnceLock<Box<Padded>>; THREAD_ARENAS],
    pub(super) on_fence: Waker,
    live_peak: Arc<LivePeak>,
    base: Padded,
}

impl Arena {
    fn new(number: usize, layout: Layout, on_fence: &Waker) -> Self {
        Self {
            number,
            spares: Vec::new(),
            most_spares: SPARE_LEASES,
            bundles: Vec::new(),
            placements: 0,
            journal: None,
            gauge: Gauge::default(),
            heap: Heap::new(layout, on_fence.clone()),
            empty_buffers: 0,
            watched_from: 0,
            contention: 0,
            marks_checked_at: None,
        }
    }

    #[inline(always)]
    pub(super) fn number(&self) -> usize {
        self.number
    }

    /// A lease on a block from the free space.
    #[inline(always)]
    pub(super) fn place(
        &mut self,
        engine: &Arc<Engine>,
        want: &Want,
        effort: Effort,
    ) -> Option<Box<Lease>> {
        self.lease_with(
            engine,
            want,
            #[inline(always)]
            |heap, lease| heap.place(&want.need, effort, &mut lease.uses, &mut lease.place),
        )
    }

    /// A lease on a block at an address in a hole that was just added, unless another has taken it.
    pub(super) fn place_at(
        &mut self,
        engine: &Arc<Engine>,
        want: &Want,
        at: (ShelvedHole, u64),
    ) -> Option<Box<Lease>> {
        self.lease_with(engine, want, |heap, lease| {
            lease.place = heap.place_at(at, &want.need, &mut lease.uses);
        })
    }

    /// A lease on the block that `place` gives it.
    #[inline(always)]
    fn lease_with(
        &mut self,
        engine: &Arc<Engine>,
        want: &Want,
        place: impl FnOnce(&mut Heap<Arc<Region>>, &mut Lease),
    ) -> Option<Box<Lease>> {
        let mut lease = self.spares.pop().unwrap_or_else(|| Lease::new(engine, self.number));
        place(&mut self.heap, &mut lease);
        let Some(address) = lease.place.as_ref().map(|place| place.address()) else {
            self.keep_spare(lease);
            return None;
        };
        lease.address = Address(address as usize);
        if want.need.is_reserve {
            return Some(self.free_at_once(lease, want.need.size));
        }
        lease.set_class(want.class);
        (lease.size, lease.len) = (want.need.size, want.len);
        if engine.settings.keyed {
            lease.region = self.heap.key_at(address).cloned();
        }
        self.placements += 1;
        self.gauge.note_rise(self.heap.issued());
        if let Some(journal) = &mut self.journal {
            journal.extend(Entry::of_allocation(&lease, want));
        }
        Some(lease)
    }

    /// Frees a reserve under the lock that placed it, or a request could fail for want of its bytes.
    /// The lease becomes an empty buffer's.
    #[cold]
    fn free_at_once(&mut self, mut lease: Box<Lease>, size: usize) -> Box<Lease> {
        lease.size = size;
        self.free(&mut lease);
        lease.set_class(UNCACHED);
        (lease.size, lease.len) = (0, 0);
        self.empty_buffers += 1;
        lease
    }

    /// Gives a lease's block to the heap, with the one fence that the lease may have.
    #[inline(always)]
    pub(super) fn free(&mut self, lease: &mut Lease) {
        match lease.place {
            Some(place) => self.heap.free(place, lease.size, lease.uses.last()),
            None => self.empty_buffers -= 1,
        }
        self.gauge.note_fall(self.heap.issued());
        lease.vacate();
    }

    /// As [`free`](Self::free), with the `fences` that ending its uses gave.
    pub(super) fn free_behind(&mut self, lease: &mut Lease, fences: FenceSet) {
        lease.given_mut().into_iter().for_each(|given| _ = given.release(fences.unfinished()));
        match lease.place {
            Some(place) => self.heap.free_behind(place, lease.size, fences),
            None => self.empty_buffers -= 1,
        }
        self.gauge.note_fall(self.heap.issued());
        lease.vacate();
    }

    /// Undoes a placement that nobody has seen. The fences that the block has inherited go back with it.
    pub(super) fn unplace(&mut self, mut lease: Box<Lease>, want: &Want) {
        match lease.uses.end() {
            Some(fences) => self.free_behind(&mut lease, fences),
            None => self.free(&mut lease),
        }
        self.placements -= u64::from(!want.need.is_reserve);
        self.keep_spare(lease);
    }

    /// Keeps a lease that has no block, or gives it back.
    #[inline(always)]
    pub(super) fn keep_spare(&mut self, lease: Box<Lease>) -> Option<Box<Lease>> {
        if self.spares.len() >= self.most_spares {
            return Some(lease);
        }
        self.spares.push(lease);
        None
    }

    /// Frees a block from a cache. The caller keeps the engine alive by other means.
    #[inline(always)]
    fn free_cached(&mut self, mut lease: Box<Lease>) {
        self.free(&mut lease);
        self.keep_spare(lease);
    }

    #[inline(always)]
    pub(super) fn has_bundles(&self) -> bool {
        !self.bundles.is_empty()
    }

    /// The latest bundle whose blocks `want` can use.
    pub(super) fn bundle_for(&mut self, want: &Want) -> Option<Bundle> {
        let suits = |it: &Lease| {
            it.class() == want.class && it.suits(want.need.alignment, want.need.stream)
        };
        let place =
            self.bundles.iter().rposition(|bundle| bundle.last().is_some_and(|it| suits(it)))?;
        (want.class != UNCACHED).then(|| self.bundles.remove(place))
    }

    /// Frees the blocks of one bundle, and says whether there was one.
    pub(super) fn dissolve_bundle(&mut self) -> bool {
        self.bundles
            .pop()
            .map(|it| it.into_iter().for_each(|lease| self.free_cached(lease)))
            .is_some()
    }

    /// Forgets the marks under live blocks. That is a pass over all holes, so it is skipped unless a
    /// block has been placed since the last.
    pub(super) fn forget_new_stale_marks(&mut self) {
        if self.marks_checked_at.replace(self.placements) != Some(self.placements) {
            self.heap.forget_stale_marks();
        }
    }

    /// Whether it has placed nothing since the last call. Not for the base.
    pub(super) fn was_still(&mut self) -> bool {
        std::mem::replace(&mut self.watched_from, self.placements) == self.placements
    }

    /// Drops the spare leases, each of which keeps the engine alive, and keeps no more.
    pub(super) fn drop_spares(&mut self) -> Bundle {
        self.most_spares = 0;
        std::mem::take(&mut self.spares)
    }
}

impl Arenas {
    pub(super) fn new(layout: Layout, on_fence: Waker, records: bool, settings: &Settings) -> Self {
        let journal = records.then(Vec::new);
        let base = Padded(SpinLock::new(Arena { journal, ..Arena::new(BASE, layout, &on_fence) }));
        let of_threads = [const { OnceLock::new() }; THREAD_ARENAS];
        let live_peak = LivePeak::new(settings.thread_cache);
        Self {
            is_spread: false.into(),
            highest: BASE.into(),
            of_threads,
            on_fence,
            live_peak,
            base,
        }
    }

    #[inline(always)]
    pub(super) fn base(&self) -> &SpinLock<Arena> {
        &self.base.0
    }

    #[inline(always)]
    pub(super) fn get(&self, number: usize) -> &SpinLock<Arena> {
        if number == BASE { self.base() } else { self.of_thread(number) }
    }

    #[inline]
    fn of_thread(&self, number: usize) -> &SpinLock<Arena> {
        let make = || {
            self.highest.fetch_max(number, Ordering::SeqCst);
            let mut arena = Arena::new(number, Layout::Borrowed, &self.on_fence);
            arena.gauge.join(&self.live_peak, 0);
            Box::new(Padded(SpinLock::new(arena)))
        };
        &self.of_threads[number - 1].get_or_init(make).0
    }

    /// The arenas other than the base.
    pub(super) fn borrowers(&self) -> impl Iterator<Item = &SpinLock<Arena>> {
        let made = &self.of_threads[..self.highest.load(Ordering::SeqCst)];
        made.iter().filter_map(|arena| Some(&arena.get()?.0))
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &SpinLock<Arena>> {
        std::iter::once(self.base()).chain(self.borrowers())
    }

    #[inline(always)]
    pub(super) fn is_spread(&self) -> bool {
        self.is_spread.load(Ordering::Relaxed)
    }

    /// Sends every thread back to the base.
    pub(super) fn stop_spreading(&self) {
        if self.is_spread() {
            self.is_spread.store(false, Ordering::Relaxed);
        }
    }

    /// Locks the arena in which the calling thread places its blocks.
    #[inline(always)]
    pub(super) fn lock_own(&self) -> Result<SpinGuard<'_, Arena>> {
        if self.is_spread() {
            return self.of_thread(1 + thread_index::claim() % THREAD_ARENAS).lock();
        }
        self.base().try_lock().map_or_else(|| self.contend_for_base(), Ok)
    }

    #[cold]
    fn contend_for_base(&self) -> Result<SpinGuard<'_, Arena>> {
        let mut backoff = Backoff::default();
        let mut base = self.base().lock_with(&mut backoff)?;
        if base.placements.saturating_sub(base.watched_from) > CONTENTION_WINDOW {
            (base.watched_from, base.contention) = (base.placements, 0);
        }
        base.contention += if backoff.is_spinning() { 1 } else { LONG_WAIT };
        // A trace needs one order of events.
        if base.contention >= CONTENTION_TO_SPREAD {
            base.contention = 0;
            let issued = base.heap.issued();
            base.gauge.join(&self.live_peak, issued);
            self.is_spread.store(base.journal.is_none(), Ordering::Relaxed);
        }
        Ok(base)
    }

    /// Frees blocks from a cache, each in its own arena. The caller keeps the engine alive by other
    /// means than these. Returns the arena of the last, still locked.
    pub(super) fn free_cached(
        &self,
        leases: impl Iterator<Item = Box<Lease>>,
    ) -> Option<SpinGuard<'_, Arena>> {
        let mut locked: Option<SpinGuard<Arena>> = None;
        for lease in leases {
            if locked.as_ref().is_none_or(|arena| arena.number != lease.arena()) {
                drop(locked.take());
                locked = self.get(lease.arena()).lock().ok();
            }
            match &mut locked {
                Some(arena) => arena.free_cached(lease),
                // This is a forked child, where the blocks do not matter.
                None => std::mem::forget(lease),
            }
        }
        locked
    }

    /// Leaves a bundle with the arena that its blocks are from, where their thread will look next.
    pub(super) fn return_bundle(&self, bundle: Bundle) {
        let number = bundle.first().map_or(BASE, |lease| lease.arena());
        if bundle.iter().all(|lease| lease.arena() == number)
            && let Ok(mut arena) = self.get(number).lock()
            && arena.bundles.len() < MOST_BUNDLES
        {
            return arena.bundles.push(bundle);
        }
        self.free_cached(bundle.into_iter());
    }
}
