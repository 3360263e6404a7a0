//! Look-ups, misses and invalidation.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::builder::RegistrationCacheBuilder;
use super::entry::{Contents, Entry, Unpinned};
use super::index::{Index, Vacated};
use super::watcher::Watcher;
use crate::error::{Error, Result, round_up};
use crate::memory::{Address, Kind, Span};
use crate::process::Origin;
use crate::region::{Access, Descriptor, Domains, Region, release_returned_regions};
use crate::stream::Ticket;
use crate::sync::{Backoff, lock};

const HINT_PAGE_SHIFT: u32 = 12;
const HINTS_PER_ENTRY: usize = 16;
/// Other threads can take the room that a miss makes, so it tries this often beyond once an entry.
const SPARE_TRIES: usize = 1024;

thread_local! {
    /// How many entries this thread has yet to give back. While it owes any, it waits for none.
    static OWED: Cell<usize> = const { Cell::new(0) };
}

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
    entries: Box<[Entry]>,
    watcher: Option<&'static Watcher>,
    /// How many of the watcher's events have been applied. Changed under the lock.
    applied: AtomicU64,
    options: RegistrationCacheBuilder,
    index: Mutex<Index>,
    origin: Origin,
}

/// A registration that stays for as long as this lives, even if it is invalidated.
///
/// Dropping the last holder of an invalidated one deregisters it, which may block.
pub struct Cached<'a> {
    cache: &'a RegistrationCache,
    entry: &'a Entry,
    span: Span,
}

/// A registration cache's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
#[non_exhaustive]
pub struct CacheStats {
    /// The registrations that it has.
    pub entries: usize,
    /// Their bytes.
    pub bytes: usize,
    /// The look-ups that had to register.
    pub misses: u64,
    /// The registrations that went to make room.
    pub evictions: u64,
}

fn range_of(span: Span) -> Range<usize> {
    span.address.0..span.address.0.saturating_add(span.len)
}

impl RegistrationCache {
    /// Starts to describe a cache that registers with `domains`.
    pub fn builder(domains: Domains) -> RegistrationCacheBuilder {
        RegistrationCacheBuilder::new(domains)
    }

    pub(super) fn new(options: RegistrationCacheBuilder) -> Result<Self> {
        let watcher = options.watch.then(Watcher::get).transpose()?;
        let hints = (options.max_entries * HINTS_PER_ENTRY).next_power_of_two();
        Ok(Self {
            hints: (0..hints).map(|_| AtomicU32::new(0)).collect(),
            entries: (0..options.max_entries).map(|_| Entry::default()).collect(),
            watcher,
            applied: watcher.map_or(Ok(0), Watcher::settle)?.into(),
            index: Mutex::new(Index::new(options.max_entries)),
            options,
            origin: Origin::here(),
        })
    }

    /// A registration that contains `span`. A hit is constant time. A miss registers the span's
    /// whole pages, and evicts the least recently used if a limit or a domain asks for room.
    ///
    /// # Safety
    ///
    /// - The span has the memory type that it states. It stays mapped while the result lives, and
    ///   until the tickets of its loans have completed.
    /// - Before it is unmapped or freed, it is [invalidated](Self::invalidate). The
    ///   [watcher](RegistrationCacheBuilder::watch) does that for host memory, and an
    ///   [inspector](RegistrationCacheBuilder::inspector) for the rest.
    /// - The cache's inspector, if it has one, tells the truth: the allocation that it names for the
    ///   span is mapped, for as long as the span is. That whole allocation is registered.
    #[inline]
    pub unsafe fn get(&self, span: Span) -> Result<Cached<'_>> {
        if self.watcher.is_none()
            && (span.memory.kind == Kind::Host || self.options.inspector.is_none())
            && let Some(hit) = self.by_hint(span, 0)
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

    #[inline]
    fn by_hint(&self, span: Span, buffer_id: u64) -> Option<Cached<'_>> {
        let pinned = self.pin(self.hint(span.address).load(Ordering::Relaxed), span)?;
        pinned.is_hit(buffer_id).then_some(pinned)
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
        let (whole, buffer_id) = self.widen(span)?;
        if let Some(hit) = self.by_hint(span, buffer_id) {
            return Ok(hit);
        }
        self.origin.check()?;
        let index = lock(&self.index);
        let listed = index.containing(&range_of(span)).and_then(|slot| self.pin(slot, span));
        drop(index);
        let found = match listed {
            Some(hit) if hit.is_hit(buffer_id) => hit,
            stale => {
                stale.inspect(|stale| self.invalidate(stale.contents().span));
                // SAFETY: the caller vouches for the span's pages, and for the inspector that
                // named its allocation.
                match unsafe { self.register(span, whole, buffer_id) } {
                    // A card may have no room for a whole allocation, or refuse another part of it.
                    Err(_) if whole != span && span.memory.kind != Kind::Host => {
                        // SAFETY: as above.
                        unsafe { self.register(span, span, buffer_id) }?
                    }
                    outcome => outcome?,
                }
            }
        };
        self.hint(span.address).store(self.slot_of(found.entry), Ordering::Relaxed);
        Ok(found)
    }

    /// What to register for `span`, and the id of its allocation.
    fn widen(&self, span: Span) -> Result<(Span, u64)> {
        let (wide, id) = match &self.options.inspector {
            _ if span.memory.kind == Kind::Host => {
                let page = rustix::param::page_size();
                let start = span.address.0 & !(page - 1);
                let len = round_up(range_of(span).end, page)? - start;
                (Span { address: Address(start), len, ..span }, 0)
            }
            Some(inspector) => {
                let found = inspector.inspect(span.address)?;
                let found = found.ok_or(Error::UnknownAddress(span.address))?;
                found.span.part(span.address.0.wrapping_sub(found.span.address.0), span.len)?;
                (Span { memory: span.memory, ..found.span }, found.id)
            }
            None => (span, 0),
        };
        let most = self.options.domains.max_registration(span.memory).min(self.options.max_bytes);
        Ok((if wide.len <= most { wide } else { span }, id))
    }

    /// # Safety
    ///
    /// `whole` is mapped, and contains `span`.
    unsafe fn register(&self, span: Span, whole: Span, buffer_id: u64) -> Result<Cached<'_>> {
        let (range, mut unfilled) = (range_of(whole), self.claim_entry(whole)?);
        // Watched first, so that no change falls between the two.
        let watcher = self.watcher.filter(|_| span.memory.kind == Kind::Host);
        let lasting = watcher.is_none_or(|watcher| watcher.watch(&range));
        let mut tries = 0..self.entries.len() + SPARE_TRIES;
        let region = loop {
            let seen = lock(&self.index).departures;
            // SAFETY: the caller's promise.
            match unsafe { Region::borrow(whole, &self.options.domains) } {
                Err(it) if it.is_exhaustion() && tries.next().is_some() && self.make_room(seen) => {
                }
                outcome => break Box::new(outcome?),
            }
        };
        let (slot, mut index) = (unfilled.slot, lock(&self.index));
        let (entry, listed) = (&self.entries[slot as usize], index.end(slot) && lasting);
        unfilled.filled = true;
        // SAFETY: the index gave this vacant entry to this call alone.
        unsafe { entry.fill(Contents { span: whole, buffer_id, region }, listed) };
        index.misses += 1;
        let replaced = if listed { index.list(slot, range, &self.entries) } else { Vec::new() };
        drop(index);
        let registered = Cached { cache: self, entry, span };
        self.deregister(replaced);
        Ok(registered)
    }

    fn claim_entry(&self, whole: Span) -> Result<Unfilled<'_>> {
        let RegistrationCacheBuilder { max_entries, max_bytes, .. } = self.options;
        release_returned_regions();
        loop {
            let mut index = lock(&self.index);
            let (slot, seen) = (index.begin(&range_of(whole), max_bytes), index.departures);
            let is_full = index.vacant.is_empty();
            drop(index);
            if let Some(slot) = slot {
                return Ok(Unfilled { cache: self, slot, len: whole.len, filled: false });
            }
            if whole.len > max_bytes || !self.make_room(seen) {
                let detail = match is_full && whole.len <= max_bytes {
                    true => format!("its {max_entries} entries leave no room; raise `max_entries`"),
                    false => format!("its {max_bytes} bytes leave no room; raise `max_bytes`"),
                };
                return Err(Error::Exhausted {
                    call: "the registration cache",
                    requested: whole.len,
                    detail,
                });
            }
        }
    }

    /// Whether an entry has gone since the index counted `seen` departures. Evicts one if it can,
    /// and else waits for one that another thread is deregistering.
    fn make_room(&self, seen: u64) -> bool {
        let mut backoff = Backoff::default();
        loop {
            let mut index = lock(&self.index);
            if let Some(evicted) = index.evict(&self.entries) {
                drop(index);
                self.deregister(vec![evicted]);
                return true;
            }
            if index.departures != seen {
                return true;
            }
            if OWED.get() > 0 || index.leavers == 0 {
                return false;
            }
            drop(index);
            backoff.pause();
        }
    }

    /// Each entry goes back once it is deregistered, even if a domain panics for an earlier one.
    fn deregister(&self, vacated: Vec<Vacated>) {
        let leave = |(slot, contents): Vacated| {
            OWED.set(OWED.get() + 1);
            let unfilled = Unfilled { cache: self, slot, len: contents.span.len, filled: false };
            Leaver { _contents: contents, _unfilled: unfilled, _debt: Debt(self) }
        };
        drop(vacated.into_iter().map(leave).collect::<Vec<_>>());
    }

    fn slot_of(&self, entry: &Entry) -> u32 {
        let offset = std::ptr::from_ref(entry).addr() - self.entries.as_ptr().addr();
        (offset / size_of::<Entry>()) as u32
    }

    /// Does what the last holder of an entry must.
    #[cold]
    fn after_last_holder(&self, slot: u32, left: Unpinned) {
        if !self.origin.is_here() {
            return;
        }
        if let Unpinned::Deregister(contents) = left {
            lock(&self.index).leavers += 1;
            self.deregister(vec![(slot, contents)]);
        } else {
            lock(&self.index).reconsider(slot, &self.entries);
        }
    }

    /// Makes later look-ups miss every registration that overlaps `span`, and deregisters those
    /// that nobody holds. Holders keep theirs.
    pub fn invalidate(&self, span: Span) {
        if span.len > 0 {
            self.invalidate_range(range_of(span));
        }
    }

    /// Invalidates everything.
    pub fn clear(&self) {
        self.invalidate_range(0..usize::MAX);
    }

    fn invalidate_range(&self, range: Range<usize>) {
        if self.origin.is_here() {
            let vacated = lock(&self.index).invalidate(range, &self.entries);
            self.deregister(vacated);
        }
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

    /// Its figures.
    pub fn stats(&self) -> CacheStats {
        let index = lock(&self.index);
        let Index { bytes, misses, evictions, .. } = *index;
        CacheStats { entries: self.entries.len() - index.vacant.len(), bytes, misses, evictions }
    }
}

/// An empty entry that still counts against the limits. It goes back on drop unless it was filled.
struct Unfilled<'a> {
    cache: &'a RegistrationCache,
    slot: u32,
    len: usize,
    filled: bool,
}

impl Drop for Unfilled<'_> {
    fn drop(&mut self) {
        if !self.filled && self.cache.origin.is_here() {
            lock(&self.cache.index).give_back(self.slot, self.len);
        }
    }
}

/// An entry on its way out. The fields drop in this order.
struct Leaver<'a> {
    _contents: Contents,
    _unfilled: Unfilled<'a>,
    _debt: Debt<'a>,
}

/// One of [`OWED`], and of the index's leavers.
struct Debt<'a>(&'a RegistrationCache);

impl Drop for Debt<'_> {
    fn drop(&mut self) {
        lock(&self.0.index).leavers -= 1;
        OWED.set(OWED.get() - 1);
    }
}

impl Cached<'_> {
    #[inline]
    fn contents(&self) -> &Contents {
        // SAFETY: `self` is a pin.
        unsafe { self.entry.contents() }
    }

    /// Whether the entry serves the span. If so, this counts as a use.
    #[inline]
    fn is_hit(&self, buffer_id: u64) -> bool {
        let (Contents { span: whole, buffer_id: id, .. }, part) = (self.contents(), self.span);
        let offset = part.address.0.wrapping_sub(whole.address.0);
        let inside = offset < whole.len && part.len.wrapping_sub(1) < whole.len - offset;
        let hit = inside && whole.memory == part.memory && *id == buffer_id;
        if hit {
            self.entry.touch();
        }
        hit
    }

    /// The bytes that were asked for.
    pub fn span(&self) -> Span {
        self.span
    }

    /// The registration that contains them, with its handles.
    #[inline]
    pub fn region(&self) -> &Region {
        &self.contents().region
    }

    /// As [`Region::lend`], for the bytes that were asked for.
    pub fn lend(&self, access: Access) -> Result<(Descriptor, Ticket)> {
        let (whole, ticket) = self.region().lend(access)?;
        let offset = self.span.address.0 - self.contents().span.address.0;
        Ok((whole.part(offset, self.span.len)?, ticket))
    }
}

impl Drop for Cached<'_> {
    #[inline]
    fn drop(&mut self) {
        let (cache, entry) = (self.cache, self.entry);
        // SAFETY: `self` is a pin, and ends here.
        unsafe { entry.unpin(move |left| cache.after_last_holder(cache.slot_of(entry), left)) };
    }
}

impl fmt::Debug for RegistrationCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RegistrationCache").field(&self.options).finish()
    }
}

impl fmt::Debug for Cached<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cached").field(&self.span).finish()
    }
}
