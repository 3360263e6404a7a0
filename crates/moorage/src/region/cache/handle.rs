//! Look-ups and invalidation.

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::builder::RegistrationCacheBuilder;
use super::cached::Cached;
use super::entry::{Entry, Unpinned};
use super::index::Index;
use super::mappings::Mappings;
use super::one_off::OneOffs;
use super::watcher::Watcher;
use crate::error::{Result, round_up};
use crate::memory::{Address, Kind, MemoryType, Span};
use crate::process::Origin;
use crate::region::deregistrations::Deregistrations;
use crate::region::{Domains, release_returned_regions};
use crate::sync::lock;

const HINT_PAGE_SHIFT: u32 = 12;
const HINTS_PER_ENTRY: usize = 16;
/// Invalidation goes by address alone.
const EVERYTHING: Span = Span { address: Address(0), len: usize::MAX, memory: MemoryType::HOST };

/// Keeps the registrations of memory that someone else allocated, for the next transfer.
///
/// Pool memory needs none of this. A hit takes no lock, and no domain is ever called under one.
/// After `fork` the child may only drop it: a hit there would be the parent's registration.
///
/// ```
/// use moorage::{backend::sim::Sim, memory::Span, region::{Domains, RegistrationCache}};
///
/// let card = Sim::new().domain();
/// let cache = RegistrationCache::builder(Domains::new().require(card.domain())).build()?;
/// let message = vec![0u8; 1 << 20];
/// // SAFETY: the vector outlives both look-ups, and is invalidated before it is freed.
/// unsafe {
///     drop(cache.get(Span::host(&*message))?);
///     drop(cache.get(Span::host(&message[5000..9000]))?);
/// }
/// assert_eq!(cache.stats().misses, 1);
/// cache.invalidate(Span::host(&*message));
/// # Ok::<(), moorage::Error>(())
/// ```
pub struct RegistrationCache {
    /// For each page, the entry that last served it or a page that shares its place.
    hints: Box<[AtomicU32]>,
    pub(super) entries: Box<[Entry]>,
    pub(super) one_offs: OneOffs,
    pub(super) watcher: Option<&'static Watcher>,
    /// How many of the watcher's events have been applied. Changed under the lock.
    applied: AtomicU64,
    pub(super) options: RegistrationCacheBuilder,
    pub(super) index: Mutex<Index>,
    /// Shared with the regions, whose loans may outlast their entries.
    pub(super) deregistrations: Arc<Deregistrations>,
    pub(super) origin: Origin,
}

/// A registration cache's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct CacheStats {
    /// The registrations that count against its limits.
    pub entries: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The look-ups that had to register.
    pub misses: u64,
    /// The registrations that went to make room.
    pub evictions: u64,
    /// The misses that it could not keep within its limits, and registered for one transfer.
    pub uncached: u64,
    /// The misses that it did not keep because the kernel would not watch their memory.
    pub unwatched: u64,
    /// The registrations that could not be ended, whose keys may still work.
    /// [`try_invalidate`](RegistrationCache::try_invalidate) gives the cause.
    pub failed_deregistrations: u64,
}

pub(super) fn range_of(span: Span) -> Range<usize> {
    span.address.0..span.address.0.saturating_add(span.len)
}

impl RegistrationCache {
    /// Starts to describe a cache that registers with `domains`.
    pub fn builder(domains: Domains) -> RegistrationCacheBuilder {
        RegistrationCacheBuilder::new(domains)
    }

    pub(super) fn new(options: RegistrationCacheBuilder) -> Result<Self> {
        let watcher = options.watch.then(Watcher::get).transpose()?;
        let hints = (options.max_entries.max(1) * HINTS_PER_ENTRY).next_power_of_two();
        Ok(Self {
            hints: (0..hints).map(|_| AtomicU32::new(0)).collect(),
            entries: (0..options.max_entries).map(|_| Entry::default()).collect(),
            one_offs: OneOffs::default(),
            watcher,
            applied: watcher.map_or(Ok(0), Watcher::settle)?.into(),
            index: Mutex::new(Index::new(options.max_entries)),
            options,
            deregistrations: Arc::default(),
            origin: Origin::here(),
        })
    }

    /// A registration that contains `span`. A hit is constant time. A miss registers the span's
    /// whole pages, and evicts the least recently used if a limit or a domain asks for room.
    ///
    /// A span that the cache could never keep is registered for this result and its loans alone.
    ///
    /// # Errors
    ///
    /// [`Error::Exhausted`](crate::Error::Exhausted) if entries that are in use fill a limit, and the
    /// limits are not [soft](RegistrationCacheBuilder::soft_limits).
    /// [`Error::Refused`](crate::Error::Refused) if a required domain will not register the span.
    /// [`Error::Invalid`](crate::Error::Invalid) for an empty span.
    ///
    /// # Safety
    ///
    /// - The span has the memory type that it states. It stays mapped while the result lives, and
    ///   until the tickets of its loans have completed.
    /// - Before it is unmapped or freed, it is [invalidated](Self::invalidate). The
    ///   [watcher](RegistrationCacheBuilder::watch) does that for host memory, and an
    ///   [inspector](RegistrationCacheBuilder::inspector) for the rest.
    /// - The cache's inspector, if it has one, tells the truth: the allocations that it names for
    ///   the span are mapped, for as long as the span is. Those are registered whole.
    #[inline]
    pub unsafe fn get(&self, span: Span) -> Result<Cached<'_>> {
        if self.watcher.is_none()
            && (span.memory.kind == Kind::Host || self.options.inspector.is_none())
            && let Some(hit) = self.by_hint(span, None)
        {
            return Ok(hit);
        }
        // SAFETY: the caller's promise.
        unsafe { self.get_slowly(span) }
    }

    #[inline]
    fn hint(&self, address: Address) -> &AtomicU32 {
        let page = address.0 >> HINT_PAGE_SHIFT;
        let lap = page >> self.hints.len().trailing_zeros();
        &self.hints[(page + lap * 0x9E37) & (self.hints.len() - 1)]
    }

    pub(super) fn hint_at(&self, address: Address, slot: u32) {
        self.hint(address).store(slot, Ordering::Relaxed);
    }

    #[inline]
    fn by_hint(&self, span: Span, current: Option<&Mappings>) -> Option<Cached<'_>> {
        let pinned = self.pin(self.hint(span.address).load(Ordering::Relaxed), span)?;
        pinned.is_hit(current).then_some(pinned)
    }

    #[inline]
    fn pin(&self, slot: u32, span: Span) -> Option<Cached<'_>> {
        let entry = self.entries.get(slot as usize)?;
        entry.try_pin().then(|| Cached { cache: self, entry, span })
    }

    /// As [`get`](Self::get), with the same promise.
    #[inline(never)]
    unsafe fn get_slowly(&self, span: Span) -> Result<Cached<'_>> {
        span.check_is_range()?;
        self.apply_watched()?;
        let (whole, mappings) = self.widen(span)?;
        if let Some(hit) = self.by_hint(span, mappings.as_ref()) {
            return Ok(hit);
        }
        self.origin.check()?;
        let index = lock(&self.index);
        let slot = index.containing(&range_of(span));
        let listed = slot.and_then(|slot| Some((slot, self.pin(slot, span)?)));
        drop(index);
        if let Some((slot, found)) = listed {
            if found.is_hit(mappings.as_ref()) {
                self.hint_at(span.address, slot);
                return Ok(found);
            }
            self.invalidate_range(range_of(found.contents().span));
        }
        // SAFETY: the caller vouches for the span's pages, and for the inspector that named its
        // allocations.
        unsafe { self.miss(span, whole, mappings.unwrap_or_default()) }
    }

    /// What to register for `span`, and what an inspector finds under it.
    fn widen(&self, span: Span) -> Result<(Span, Option<Mappings>)> {
        let (wide, mappings) = match &self.options.inspector {
            _ if span.memory.kind == Kind::Host => {
                let page = rustix::param::page_size();
                let start = span.address.0 & !(page - 1);
                let len = round_up(range_of(span).end, page)? - start;
                (Span { address: Address(start), len, ..span }, None)
            }
            Some(inspector) => {
                let (mappings, covered) = Mappings::under(span, &**inspector)?;
                (covered, Some(mappings))
            }
            None => (span, None),
        };
        let most = self.options.domains.max_registration(span.memory).min(self.options.max_bytes);
        Ok((if wide.len <= most { wide } else { span }, mappings))
    }

    /// `None` for a one-off.
    fn slot_of(&self, entry: &Entry) -> Option<u32> {
        let offset = std::ptr::from_ref(entry).addr().wrapping_sub(self.entries.as_ptr().addr());
        let slot = offset / size_of::<Entry>();
        (slot < self.entries.len()).then_some(slot as u32)
    }

    /// Does what the last holder of an entry must.
    #[cold]
    pub(super) fn after_last_holder(&self, entry: &Entry, left: Unpinned) {
        if !self.origin.is_here() {
            return;
        }
        match (self.slot_of(entry), left) {
            (Some(slot), Unpinned::Deregister(contents)) => {
                let vacated = lock(&self.index).leave(slot, contents);
                self.deregister(vec![vacated]);
            }
            (Some(slot), Unpinned::Report) => lock(&self.index).reconsider(slot, &self.entries),
            (None, left) => {
                self.one_offs.give_back(entry);
                drop(left);
            }
        }
    }

    /// Makes later look-ups miss every registration that overlaps `span`, and deregisters those
    /// that nobody holds. Holders keep theirs. A failure shows only in the [figures](Self::stats).
    pub fn invalidate(&self, span: Span) {
        if span.len > 0 && self.origin.is_here() {
            self.invalidate_range(range_of(span));
            release_returned_regions();
        }
    }

    /// As [`invalidate`](Self::invalidate), and succeeds only if no earlier registration that overlaps
    /// `span` is left, so that the memory may be freed. Linear in the registrations that are in use and
    /// were invalidated or never kept.
    ///
    /// It waits for those that other threads are deregistering, unless a domain calls it from inside
    /// a deregistration.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`](crate::Error::Busy) while one is held or on loan. It is invalidated all the
    /// same, so call again once that is over. Any look-up on another thread may hold one for a moment.
    ///
    /// The domain's if one could not be ended, now or earlier, or
    /// [`Error::Abandoned`](crate::Error::Abandoned) if a loan's ticket was dropped. Its key may work
    /// for good, so never free that memory. Later calls say the same.
    pub fn try_invalidate(&self, span: Span) -> Result<()> {
        self.origin.check()?;
        let earlier = self.deregistrations.regions();
        self.invalidate(span);
        self.deregistrations.wait_for(&range_of(span), release_returned_regions);
        self.deregistrations.check(&range_of(span), earlier)
    }

    /// Invalidates everything.
    pub fn clear(&self) {
        self.invalidate(EVERYTHING);
    }

    /// As [`try_invalidate`](Self::try_invalidate) for everything. Call it before dropping the
    /// cache, since a drop can report nothing.
    pub fn try_clear(&self) -> Result<()> {
        self.try_invalidate(EVERYTHING)
    }

    fn invalidate_range(&self, range: Range<usize>) {
        let vacated = lock(&self.index).invalidate(range, &self.entries);
        self.deregister(vacated);
    }

    fn apply_watched(&self) -> Result<()> {
        let Some(watcher) = self.watcher else { return Ok(()) };
        let logged = watcher.settle()?;
        if self.applied.load(Ordering::Acquire) < logged {
            self.origin.check()?;
            let mut index = lock(&self.index);
            let gone = watcher.gone(self.applied.load(Ordering::Relaxed)..logged).into_iter();
            let vacated: Vec<_> = gone.flat_map(|it| index.invalidate(it, &self.entries)).collect();
            self.applied.fetch_max(logged, Ordering::Release);
            drop(index);
            self.deregister(vacated);
        }
        Ok(())
    }

    /// The domains that it registers with.
    pub fn domains(&self) -> &Domains {
        &self.options.domains
    }

    /// Its figures.
    pub fn stats(&self) -> CacheStats {
        let failed_deregistrations = self.deregistrations.failures();
        let index = lock(&self.index);
        let Index { bytes, misses, evictions, uncached, unwatched, .. } = *index;
        let entries = self.entries.len() - index.vacant.len();
        CacheStats {
            entries,
            bytes,
            misses,
            evictions,
            uncached,
            unwatched,
            failed_deregistrations,
        }
    }
}

impl fmt::Debug for RegistrationCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegistrationCache").field(&self.options).finish()
    }
}
