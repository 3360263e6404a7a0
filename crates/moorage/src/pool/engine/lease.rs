//! What a pool knows about one block while it is out of the heap.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::Engine;
use super::free::free;
use super::parts::Whole;
use crate::memory::Address;
use crate::pool::cache::{Cacheable, UNCACHED, class_of};
use crate::pool::growth::Given;
use crate::pool::heap::Place;
use crate::region::Region;
use crate::stream::{Timeline, Uses};

/// It moves between a buffer and a cache by pointer, so a hit counts no references. All that a hit
/// reads is on its first cache line.
///
/// A lease keeps its engine alive, and the engine keeps leases, in its caches and as spares. Closing
/// the pool breaks that cycle.
#[repr(C, align(64))]
pub(in crate::pool) struct Lease {
    pub(in crate::pool) engine: Arc<Engine>,
    /// It is atomic only for [`keep_from_caches`](Self::keep_from_caches).
    class: AtomicU32,
    /// The number of the arena that has the block.
    arena: u32,
    /// The bytes of the block.
    pub(super) size: usize,
    /// The bytes that its owner asked for.
    pub(in crate::pool) len: usize,
    pub(in crate::pool) address: Address,
    pub(in crate::pool) uses: Uses,
    /// `None` for an empty buffer and for a spare lease.
    pub(super) place: Option<Place>,
    /// Its segment, if the pool needs to know that.
    pub(in crate::pool) region: Option<Arc<Region>>,
    extras: Option<Box<Extras>>,
}

/// What few leases have.
#[derive(Default)]
struct Extras {
    /// The keys that its buffer has given out, if the pool has registered pages.
    given: Option<Given>,
    /// The block, if this is a part of one. A part has no size, no place and no class.
    whole: Option<Arc<Whole>>,
}

const _: () = assert!(size_of::<Lease>() == 128, "a lease has two cache lines");

impl Lease {
    /// A lease of no bytes.
    pub(super) fn new(engine: &Arc<Engine>, arena: usize) -> Box<Self> {
        Box::new(Self {
            engine: Arc::clone(engine),
            class: AtomicU32::new(UNCACHED as u32),
            arena: arena as u32,
            size: 0,
            len: 0,
            address: Address(0),
            uses: Uses::default(),
            place: None,
            region: None,
            extras: (engine.settings.finds_keys)
                .then(|| Box::new(Extras { given: Some(Given::default()), whole: None })),
        })
    }

    #[inline(always)]
    pub(super) fn has_extras(&self) -> bool {
        self.extras.is_some()
    }

    pub(in crate::pool) fn given(&self) -> Option<&Given> {
        self.extras.as_ref()?.given.as_ref()
    }

    #[inline(always)]
    pub(in crate::pool) fn given_mut(&mut self) -> Option<&mut Given> {
        self.extras.as_mut()?.given.as_mut()
    }

    pub(in crate::pool) fn is_part(&self) -> bool {
        self.whole().is_some()
    }

    pub(super) fn whole(&self) -> Option<&Arc<Whole>> {
        self.extras.as_ref()?.whole.as_ref()
    }

    pub(super) fn set_whole(&mut self, whole: Arc<Whole>) {
        self.extras.get_or_insert_default().whole = Some(whole);
    }

    pub(super) fn take_whole(&mut self) -> Option<Arc<Whole>> {
        self.extras.as_mut()?.whole.take()
    }

    #[inline(always)]
    pub(super) fn class(&self) -> usize {
        self.class.load(Relaxed) as usize
    }

    #[inline(always)]
    pub(super) fn is_uncached(&mut self) -> bool {
        *self.class.get_mut() == UNCACHED as u32
    }

    #[inline(always)]
    pub(in crate::pool) fn set_class(&mut self, class: usize) {
        *self.class.get_mut() = class as u32;
    }

    /// For a buffer that gives out its keys. A cache would pass its pin on to the next owner.
    pub(in crate::pool) fn keep_from_caches(&self) {
        self.class.store(UNCACHED as u32, Relaxed);
    }

    /// Takes back the keys that its buffer gave out, as of its last use, and lets caches have it again.
    #[cold]
    pub(in crate::pool) fn take_back_keys(&mut self) {
        self.uses.close_forgotten();
        if self.release_keys() && !self.is_part() {
            let class = class_of(self.size, self.engine.settings.alignment.ilog2());
            self.set_class(class.unwrap_or(UNCACHED));
        }
    }

    /// Returns whether there were any.
    #[inline(always)]
    fn release_keys(&mut self) -> bool {
        let last = self.uses.last().into_iter().map(|last| last.clone().into());
        let given = self.extras.as_mut().and_then(|extras| extras.given.as_mut());
        given.is_some_and(|given| given.release(last))
    }

    /// Takes back the keys that its buffer gave out, once all work on it so far is over.
    pub(super) fn release_keys_after_work(&mut self) {
        if let Some(given) = self.extras.as_mut().and_then(|extras| extras.given.as_mut()) {
            given.release(self.uses.all_fences().unfinished());
        }
    }

    #[inline(always)]
    pub(super) fn arena(&self) -> usize {
        self.arena as usize
    }

    /// Forgets its block, which a heap has taken over.
    #[inline(always)]
    pub(super) fn vacate(&mut self) {
        (self.place, self.region) = (None, None);
        self.release_keys();
        self.uses.forget_last();
    }

    /// Whether a cached block may go to a request at once, as far as a few loads can tell.
    #[inline(always)]
    pub(super) fn plainly_suits(&self, alignment: usize, stream: Option<&Arc<Timeline>>) -> bool {
        self.address.0 & (alignment - 1) == 0
            && match (self.uses.last(), stream) {
                (None, _) => true,
                (Some(last), Some(stream)) if last.is_on(stream) => true,
                (Some(last), _) => last.has_passed(),
            }
    }

    /// Whether a cached block may go to a request at once.
    pub(super) fn suits(&self, alignment: usize, stream: Option<&Arc<Timeline>>) -> bool {
        self.plainly_suits(alignment, stream)
            || (self.address.0 & (alignment - 1) == 0
                && self.uses.last().zip(stream).is_some_and(|(last, it)| last.is_behind(it)))
    }
}

impl Cacheable for Box<Lease> {
    #[inline(always)]
    fn class(&self) -> usize {
        Lease::class(self)
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.size
    }
}

/// A lease that has an owner. Dropping it frees the block.
#[repr(transparent)]
pub(in crate::pool) struct Leased(ManuallyDrop<Box<Lease>>);

impl Leased {
    #[inline(always)]
    pub(super) fn new(lease: Box<Lease>) -> Self {
        Self(ManuallyDrop::new(lease))
    }

    /// The lease, whose block the caller frees.
    #[inline(always)]
    pub(super) fn into_lease(self) -> Box<Lease> {
        // SAFETY: the wrapper is never dropped, so the field is not read again.
        unsafe { ManuallyDrop::take(&mut ManuallyDrop::new(self).0) }
    }
}

impl Deref for Leased {
    type Target = Lease;

    #[inline(always)]
    fn deref(&self) -> &Lease {
        &self.0
    }
}

impl DerefMut for Leased {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Lease {
        &mut self.0
    }
}

impl Drop for Leased {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the destructor, so the field is not read again.
        free(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}
