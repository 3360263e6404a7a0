//! An allocation. It tries these in turn, and a warm one ends at the first or the second:
//!
//! 1. the calling thread's cache, with no lock and no atomic read-modify-write;
//! 2. the free space of the thread's arena, under a spin lock, and for registered pages a look at their
//!    extents, in `keys.rs`;
//! 3. what has come free since anyone looked: finished work, and the caches of all threads;
//! 4. growth, in `grow.rs`;
//! 5. the queue, in `pressure.rs`.

use std::sync::Arc;

use super::arena::BASE;
use super::lease::{Lease, Leased};
use super::pressure::Refusal;
use super::reclaim::Scope;
use super::waiting::Wait;
use super::{Engine, lifecycle};
use crate::error::{Result, round_up};
use crate::memory::Address;
use crate::pool::cache::{Cache, UNCACHED, class_of, size_of_class};
use crate::pool::growth::Shortage;
use crate::pool::heap::{Effort, Need};
use crate::stream::Timeline;
use crate::sync::Deadline;
use crate::sync::thread_index::OwnIndex;

/// A thread's arena borrows at least this much at a time, and a quarter of what it has.
const SMALLEST_RUN: usize = 4 << 20;
/// For large blocks it borrows room for several, up to this much.
const RUN_FOR_SEVERAL: usize = 64 << 20;

/// A request, with the size and the class of its block worked out.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Want<'a> {
    pub(in crate::pool) need: Need<'a>,
    /// The bytes that the caller asked for, or 0 if the block is no buffer.
    pub(in crate::pool) len: usize,
    pub(in crate::pool) class: usize,
    /// How many such blocks. Only `batch.rs` and the queue are given more than one.
    pub(in crate::pool) count: usize,
}

impl Want<'_> {
    /// A block that is freed at once, so that the pool has `size` bytes in one run.
    pub(in crate::pool) fn reserve(size: usize, alignment: usize) -> Self {
        Self {
            need: Need { size, alignment, stream: None, is_reserve: true },
            len: 0,
            class: UNCACHED,
            count: 1,
        }
    }

    /// The bytes of all its blocks.
    pub(super) fn bytes(&self) -> usize {
        self.need.size * self.count
    }
}

impl Engine {
    /// A block of any size. `unit_shift` is the logarithm of the pool's alignment, which a caller can
    /// keep closer at hand than the engine.
    #[inline(always)]
    pub(in crate::pool) fn alloc(
        self: &Arc<Self>,
        len: usize,
        alignment: usize,
        stream: Option<&Arc<Timeline>>,
        unit_shift: u32,
    ) -> Result<Leased> {
        if let Some(class) = class_of(len, unit_shift)
            && let Some(leased) = self.pop_cached(len, class, alignment, stream)
        {
            return Ok(leased);
        }
        self.alloc_uncached(len, alignment, stream)
    }

    /// The start of step 1 alone, which calls nothing: the block that this thread dropped last, if it was
    /// for `len` bytes too.
    #[inline(always)]
    pub(in crate::pool) fn pop_latest(
        &self,
        thread: OwnIndex,
        len: usize,
        alignment: usize,
        stream: Option<&Arc<Timeline>>,
    ) -> Option<Leased> {
        // SAFETY: popping neither unwinds nor enters a cache.
        let popped = unsafe {
            self.caches.of(thread)?.enter_if_biased(
                (),
                #[inline(always)]
                |cache, ()| {
                    cache.pop_latest(
                        #[inline(always)]
                        |it| it.len == len && it.plainly_suits(alignment, stream),
                    )
                },
            )
        };
        popped.ok()?.map(Leased::new)
    }

    /// Step 1: the block of `class` that this thread dropped last, if that plainly suits.
    #[inline(always)]
    pub(in crate::pool) fn pop_cached(
        &self,
        len: usize,
        class: usize,
        alignment: usize,
        stream: Option<&Arc<Timeline>>,
    ) -> Option<Leased> {
        // SAFETY: popping neither unwinds nor enters a cache.
        let popped = unsafe {
            self.caches.own()?.enter(
                (),
                #[inline(always)]
                |cache, ()| {
                    // Where the length repeats, the class is never worked out.
                    if let Some(lease) = cache.pop_latest(
                        #[inline(always)]
                        |it| it.len == len && it.plainly_suits(alignment, stream),
                    ) {
                        return Some(lease);
                    }
                    let mut lease = cache.pop(
                        class,
                        #[inline(always)]
                        |it| it.plainly_suits(alignment, stream),
                    )?;
                    // Not writing here lets this thread share the cache line with one that frees.
                    if lease.len != len {
                        lease.len = len;
                    }
                    Some(lease)
                },
            )
        };
        popped.ok()?.map(Leased::new)
    }

    #[inline(never)]
    fn alloc_uncached(
        self: &Arc<Self>,
        len: usize,
        alignment: usize,
        stream: Option<&Arc<Timeline>>,
    ) -> Result<Leased> {
        let alignment = alignment.max(self.settings.alignment);
        if len == 0 {
            return self.alloc_empty(alignment);
        }
        self.alloc_patiently(&self.want(len, alignment, stream)?)
    }

    /// Steps 1 and 2, with no stream.
    #[inline]
    pub(in crate::pool) fn alloc_if_warm(
        self: &Arc<Self>,
        len: usize,
        unit_shift: u32,
    ) -> Option<Leased> {
        let cached = class_of(len, unit_shift).and_then(|it| self.pop_cached(len, it, 1, None));
        if cached.is_some() || len == 0 {
            return cached;
        }
        self.alloc_warm(&self.want(len, self.settings.alignment, None).ok()?).ok()?
    }

    /// All steps, without waiting in the queue. `None` at the pool's limit.
    pub(in crate::pool) fn try_alloc(
        self: &Arc<Self>,
        len: usize,
        stream: Option<&Arc<Timeline>>,
    ) -> Result<Option<Leased>> {
        if len == 0 {
            return self.alloc_empty(self.settings.alignment).map(Some);
        }
        let want = self.want(len, self.settings.alignment, stream)?;
        match self.alloc_warm(&want)?.map_or_else(|| self.alloc_cold(&want, Wait::Never), Ok) {
            Ok(leased) => Ok(Some(leased)),
            Err(Refusal { shortage: Shortage::Limit, .. }) => {
                self.check_possible(want.need.size, &want).map(|()| None)
            }
            Err(refusal) => Err(self.explain(refusal, &want)),
        }
    }

    /// `len` is not 0, and `alignment` is at least the pool's.
    #[inline(always)]
    fn want<'a>(
        &self,
        len: usize,
        alignment: usize,
        stream: Option<&'a Arc<Timeline>>,
    ) -> Result<Want<'a>> {
        let unit_shift = self.settings.alignment.trailing_zeros();
        let (class, size) = match class_of(len, unit_shift) {
            _ if !self.settings.reuses => (UNCACHED, len),
            Some(class) => (class, size_of_class(class, unit_shift)),
            None => (UNCACHED, round_up(len, 1 << unit_shift)?),
        };
        Ok(Want { need: Need { size, alignment, stream, is_reserve: false }, len, class, count: 1 })
    }

    /// An empty buffer's address is aligned, and points at nothing.
    #[cold]
    fn alloc_empty(self: &Arc<Self>, alignment: usize) -> Result<Leased> {
        self.check_awake()?;
        self.arenas.base().lock()?.empty_buffers += 1;
        let mut lease = Lease::new(self, BASE);
        lease.address = Address(alignment);
        Ok(Leased::new(lease))
    }

    /// Steps 2 to 5, waiting for as long as the pool's patience allows.
    #[inline(always)]
    pub(in crate::pool) fn alloc_patiently(self: &Arc<Self>, want: &Want) -> Result<Leased> {
        match self.alloc_warm(want)? {
            Some(leased) => Ok(leased),
            None => self.alloc_cold(want, Wait::ForPending).map_err(|it| self.explain(it, want)),
        }
    }

    /// Step 2.
    #[inline(always)]
    pub(in crate::pool) fn alloc_warm(self: &Arc<Self>, want: &Want) -> Result<Option<Leased>> {
        if want.class != UNCACHED
            && let Some(leased) = self.search_cache(want, |_| ())
        {
            return Ok(Some(leased));
        }
        self.begin_pass();
        let mut arena = self.arenas.lock_own()?;
        if self.is_gated()
            || !self.settings.places_plainly
            || arena.has_bundles()
            || arena.journal.is_some()
        {
            return Ok(None);
        }
        Ok(arena.place(self, want, Effort::Quick).map(Leased::new))
    }

    /// Looks deeper into this thread's cache than step 1 does, after `stock` has added to it.
    #[inline]
    fn search_cache(
        &self,
        want: &Want,
        stock: impl FnOnce(&mut Cache<Box<Lease>>),
    ) -> Option<Leased> {
        let Need { alignment, stream, .. } = want.need;
        // SAFETY: neither closure unwinds or enters a cache.
        let popped = unsafe {
            self.caches.own()?.enter((), |cache, ()| {
                stock(cache);
                cache.search(want.class, |lease| lease.suits(alignment, stream))
            })
        };
        let mut leased = Leased::new(popped.ok()??);
        leased.len = want.len;
        Some(leased)
    }

    /// Steps 3 to 5.
    #[cold]
    pub(in crate::pool) fn alloc_cold(
        self: &Arc<Self>,
        want: &Want,
        wait: Wait,
    ) -> Result<Leased, Refusal> {
        let leased = match self.alloc_unqueued(want)? {
            Some(leased) => leased,
            None => self.alloc_in_turn(want, wait)?.swap_remove(0),
        };
        self.write_trace();
        Ok(leased)
    }

    /// Steps 3 and 4. `None` means that the request must queue.
    pub(in crate::pool) fn alloc_unqueued(
        self: &Arc<Self>,
        want: &Want,
    ) -> Result<Option<Leased>, Shortage> {
        self.begin_pass();
        if let Some(leased) = self
            .alloc_from_bundle(want)
            .map_or_else(|| self.alloc_nearby(want), |it| Ok(Some(it)))?
        {
            return Ok(Some(leased));
        }
        self.origin.check()?;
        self.check_awake()?;
        // One that goes on to the queue sheds there.
        self.accounts.check_possible(want.need.size).inspect_err(|_| drop(self.shed()))?;
        if self.is_gated() {
            return Ok(None);
        }
        let scope =
            if self.spares_own_cache(want)? { Scope::SparingOwnCache } else { Scope::Quick };
        let place = || self.alloc_nearby(want);
        let found = self.reclaim(want.need.stream, scope, Deadline::NEVER, place)?;
        if found.is_some() {
            return Ok(found);
        }
        lifecycle::collect_some();
        let grown = match self.grow_for_own_arena(want) {
            Ok(None) => self.grow_out_of_turn(want),
            found => found,
        };
        match grown {
            Err(Shortage::Fatal(cause)) => Err(Shortage::Fatal(cause)),
            grown => Ok(grown.unwrap_or(None)),
        }
    }

    /// Whether the pool should rather grow than flush the calling thread's cache.
    fn spares_own_cache(&self, want: &Want) -> Result<bool> {
        // A pool with no room for a cache that is in use would flush it again and again.
        let mut is_in_use = false;
        self.with_own_cache(|cache| is_in_use = cache.is_in_use());
        // In a loop, a flush makes this pass differ from the next, which then might not fit either.
        Ok((is_in_use && want.class != UNCACHED)
            || self.arenas.base().lock()?.heap.repeats(want.need.size))
    }

    /// Moves a bundle from this thread's arena to its cache, and gives one block of it.
    fn alloc_from_bundle(&self, want: &Want) -> Option<Leased> {
        if want.class == UNCACHED || !self.arenas.lock_own().ok()?.has_bundles() {
            return None;
        }
        self.caches.own_or_new()?;
        self.search_cache(want, |cache| {
            let mut arena = self.arenas.lock_own().ok().filter(|_| !self.is_gated());
            let Some(bundle) = arena.as_mut().and_then(|arena| arena.bundle_for(want)) else {
                return;
            };
            drop(arena);
            cache.open(self.settings.thread_cache);
            self.arenas.free_cached(cache.evict(bundle.len() * want.need.size));
            cache.extend(want.class, bundle);
        })
    }

    /// A block from the free space of this thread's arena, which borrows from the base if it must.
    fn alloc_nearby(self: &Arc<Self>, want: &Want) -> Result<Option<Leased>> {
        let mut own = self.arenas.lock_own()?;
        if self.is_gated() || !self.settings.reuses {
            return Ok(None);
        }
        // Nobody has come for these bundles, and their blocks keep holes from merging.
        own.dissolve_bundle();
        let mut lease = own.place(self, want, Effort::Quick);
        if lease.is_none() && own.number() != BASE {
            let mut base = self.arenas.base().lock()?;
            let count = blocks_to_borrow(want.need.size, own.heap.borrowed());
            lease = match (!want.need.is_reserve)
                .then(|| base.heap.lend(&want.need, count))
                .flatten()
            {
                Some(run) => own.heap.borrow(run).map(|()| own.place(self, want, Effort::Quick))?,
                None => base.place(self, want, Effort::Quick),
            };
        }
        drop(own);
        self.with_extent(lease.map(Leased::new), want)
    }

    /// If this thread has an arena of its own, grows the base by enough for it to borrow.
    fn grow_for_own_arena(self: &Arc<Self>, want: &Want) -> Result<Option<Leased>, Shortage> {
        // The base serves a warm-up, which no arena borrows.
        if !self.arenas.is_spread() || want.need.is_reserve {
            return Ok(None);
        }
        // None fits in a block pool, whose segments have room for several anyway, or above a domain's
        // largest registration.
        let (size, fit) = (want.need.size, self.longest_run()? / want.need.size);
        if fit == 0 {
            return Ok(None);
        }
        let count = blocks_to_borrow(size, self.arenas.lock_own()?.heap.borrowed()).min(fit);
        match (count * size <= self.accounts.room()).then(|| self.grow_by_run(&want.need, count)) {
            Some(Err(Shortage::Fatal(cause))) => return Err(Shortage::Fatal(cause)),
            grown => drop(grown),
        }
        Ok(self.alloc_nearby(want)?)
    }
}

/// How many blocks of `size` an arena should borrow room for, if it has `borrowed` bytes.
fn blocks_to_borrow(size: usize, borrowed: usize) -> usize {
    let bytes = size.saturating_mul(4).clamp(SMALLEST_RUN, RUN_FOR_SEVERAL).max(borrowed / 4);
    (bytes / size).max(1)
}
