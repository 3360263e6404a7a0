//! One extent, and what keeps it from being replaced.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::error::Refusal;
use crate::memory::Span;
use crate::pool::heap::run_of_span;
use crate::process::Origin;
use crate::region::{Domains, Keyring, Region};
use crate::stream::{Fence, FenceSet};
use crate::sync::lock;

/// The record of an extent. It may outlive the registrations.
#[derive(Debug)]
pub(in crate::pool) struct ExtentRecord {
    pub(in crate::pool) span: Span,
    pub(in crate::pool) keyring: Arc<Keyring>,
    pub(in crate::pool) domains: Domains,
    pub(in crate::pool) refusals: Vec<Refusal>,
    /// Whether it was made for blocks of any size, however small they are beside it.
    pub(super) serves_any_size: bool,
    /// A bit for each of `domains` in which it is registered.
    pub(super) present: u64,
    /// Whether it lives on only for its pins. Every block then lies within another too.
    pub(super) is_retired: AtomicBool,
    /// The registrations, until they end. Those of a driver's segment are with the segment.
    pub(super) region: Mutex<Option<Arc<Region>>>,
    pins: AtomicUsize,
    /// The work of the buffers that had a pin, and have been dropped.
    work: Mutex<FenceSet>,
    origin: Origin,
}

/// Keeps an extent from being replaced. Only sleep ends the extent meanwhile.
#[derive(Debug)]
pub(super) struct Pin(pub(super) Arc<ExtentRecord>);

impl ExtentRecord {
    pub(in crate::pool) fn of(region: &Region, serves_any_size: bool) -> Self {
        Self {
            span: region.span(),
            keyring: Arc::new(region.keyring()),
            domains: region.domains().clone(),
            refusals: region.refusals().to_vec(),
            serves_any_size,
            present: region.present(),
            is_retired: false.into(),
            region: Mutex::default(),
            pins: AtomicUsize::new(0),
            work: Mutex::default(),
            origin: Origin::here(),
        }
    }

    pub(in crate::pool) fn generation(&self) -> u64 {
        self.keyring.generation
    }

    pub(in crate::pool) fn run(&self) -> Range<u64> {
        run_of_span(self.span)
    }

    /// Whether it is registered in every domain in which `other` is.
    pub(super) fn has_domains_of(&self, other: &Self) -> bool {
        self.present & other.present == other.present
    }

    pub(super) fn is_retired(&self) -> bool {
        self.is_retired.load(SeqCst)
    }

    pub(super) fn is_pinned(&self) -> bool {
        // In this order, since a pin leaves its work here before it goes.
        self.pins.load(SeqCst) > 0 || lock(&self.work).next_unfinished().is_some()
    }

    /// Asks the streams that pin it how far they are, since nobody else may.
    pub(super) fn poll_work(&self) {
        let work: Vec<_> = lock(&self.work).unfinished().collect();
        let on_streams = work.iter().filter_map(Fence::point);
        // A failure marks its stream, which pins the extent for good.
        on_streams.filter(|it| it.timeline.membership.is_none()).for_each(|it| drop(it.poll()));
    }

    /// Whether a buffer has given out one of its registrations, which ends only with its object.
    pub(in crate::pool) fn has_irrevocable_handle(&self) -> bool {
        let region = lock(&self.region);
        let borrowed = region.as_ref().filter(|region| Arc::strong_count(region) > 1);
        borrowed.is_some_and(|region| !region.registrations().all(|it| it.is_revocable()))
    }
}

impl Pin {
    /// The caller has the lock of the table in which the extent is.
    pub(super) fn on(extent: &Arc<ExtentRecord>) -> Self {
        extent.pins.fetch_add(1, SeqCst);
        Self(Arc::clone(extent))
    }

    /// Ends it once `fences` have passed.
    pub(super) fn end_after(self, fences: impl Iterator<Item = Fence>) {
        // In a forked child, the lock's holder may not exist.
        if self.0.origin.is_here() {
            lock(&self.0.work).extend(fences);
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.pins.fetch_sub(1, SeqCst);
    }
}
