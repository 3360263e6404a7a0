//! The keys that one buffer has given out, in a pool of pages.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::STUCK;
use super::extent::{ExtentRecord, Pin};
use super::table::Extents;
use crate::error::Result;
use crate::region::Region;
use crate::stream::{Activity, Fence};
use crate::sync::{lock, unshared};

#[derive(Debug, Default)]
pub(in crate::pool) struct Given {
    keys: Mutex<Keys>,
    is_for_life: AtomicBool,
}

#[derive(Debug, Default)]
struct Keys {
    /// On the extent whose keys the buffer gives out.
    pin: Option<Pin>,
    /// What the buffer's owner may have borrowed from, before a sleep too. These only grow, except
    /// through `&mut`.
    extents: Vec<Arc<ExtentRecord>>,
    regions: Vec<Arc<Region>>,
}

/// Adds `value` to `kept`, unless it is the latest there, and points to it.
fn keep<T>(kept: &mut Vec<Arc<T>>, value: &Arc<T>) -> *const T {
    if !kept.last().is_some_and(|latest| Arc::ptr_eq(latest, value)) {
        kept.push(Arc::clone(value));
    }
    Arc::as_ptr(value)
}

impl Keys {
    fn is_pinned(&self) -> bool {
        self.pin.as_ref().is_some_and(|pin| lock(&pin.0.region).is_some())
    }

    /// The buffer's extent. Every block lies within one, unless the pool is asleep, or woke beside a
    /// key that is stuck.
    fn pinned(&mut self, extents: &Extents, block: &Range<u64>) -> Result<Arc<ExtentRecord>> {
        if !self.is_pinned() {
            self.pin = extents.pin_around(block);
        }
        self.pin.as_ref().map(|pin| Arc::clone(&pin.0)).ok_or(STUCK)
    }
}

impl Given {
    /// Notes that the buffer is about to give out its keys for life, and says whether that is news.
    pub(in crate::pool) fn begin_for_life(&self) -> bool {
        !self.is_for_life.load(Relaxed) && !self.is_for_life.swap(true, Relaxed)
    }

    /// Pins the extent of the buffer at `block`, if that is not done yet.
    pub(in crate::pool) fn pin(
        &self,
        extents: &Extents,
        block: &Range<u64>,
    ) -> Result<Arc<ExtentRecord>> {
        lock(&self.keys).pinned(extents, block)
    }

    /// As [`pin`](Self::pin), for as long as this is borrowed.
    pub(in crate::pool) fn extent(
        &self,
        extents: &Extents,
        block: &Range<u64>,
    ) -> Option<&ExtentRecord> {
        let mut keys = lock(&self.keys);
        let extent = keys.pinned(extents, block).ok()?;
        // SAFETY: the list keeps it alive until `release`, which needs `&mut self`.
        Some(unsafe { &*keep(&mut keys.extents, &extent) })
    }

    /// The registrations of that extent, for as long as this is borrowed.
    pub(in crate::pool) fn region(
        &self,
        extents: &Extents,
        block: &Range<u64>,
        activity: Option<&Activity>,
    ) -> Option<&Region> {
        let mut keys = lock(&self.keys);
        let extent = keys.pinned(extents, block).ok()?;
        let region = lock(&extent.region);
        // Asked under the lock, under which a pool that is about to sleep looks for borrowers.
        activity.map_or(Ok(()), Activity::check_open).ok()?;
        // SAFETY: the list keeps it alive until `release`, which needs `&mut self`.
        Some(unsafe { &*keep(&mut keys.regions, region.as_ref()?) })
    }

    pub(in crate::pool) fn is_pinned(&mut self) -> bool {
        unshared(&mut self.keys).is_pinned()
    }

    /// Takes back all that was given, once `fences` have passed. It calls no domain: whoever ends an
    /// extent keeps its registrations' objects for as long as a buffer has them. Returns whether there
    /// was a pin.
    #[cold]
    pub(in crate::pool) fn release(&mut self, fences: impl Iterator<Item = Fence>) -> bool {
        let keys = unshared(&mut self.keys);
        *self.is_for_life.get_mut() = false;
        keys.regions.clear();
        keys.extents.clear();
        keys.pin.take().map(|pin| pin.end_after(fences)).is_some()
    }
}
