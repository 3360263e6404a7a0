//! A simulated device with a card, and a domain that has only what the first release asked of one.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use moorage::backend::sim::{Sim, SimDomain, SimDomainBuilder};
use moorage::memory::Span;
use moorage::pool::{Contents, Growth, PoolBuilder};
use moorage::region::{Domain, Registration};
use moorage::{Access, Buffer, Descriptor, MemoryType, Pool, Result, Stream};

use crate::support::*;

/// For a device with small pages.
pub(crate) const PAGE: usize = 64 * KIB;

pub(crate) struct Rig {
    pub(crate) sim: Sim,
    pub(crate) card: SimDomain,
    pub(crate) stream: Stream,
    pub(crate) store: Pool,
}

impl Rig {
    pub(crate) fn new() -> Self {
        Self::with(Sim::new(), |card| card)
    }

    pub(crate) fn with(sim: Sim, card: impl Fn(SimDomainBuilder) -> SimDomainBuilder) -> Self {
        let (card, stream) = (card(sim.domain_builder()).build().unwrap(), sim.stream().unwrap());
        Self { store: on_host(Growth::Pages).build().unwrap(), sim, card, stream }
    }

    /// One whose card lets keys overlap, and one whose card does not.
    pub(crate) fn both() -> [Self; 2] {
        [Self::new(), Self::with(Sim::new(), SimDomainBuilder::exclusive)]
    }

    pub(crate) fn builder(&self) -> PoolBuilder {
        let builder = on_device(&self.sim, Growth::Pages);
        // SAFETY: the tests write through keys only where they mean to.
        unsafe { builder.expose(self.card.domain(), Access::REMOTE_ALL) }
    }

    pub(crate) fn sleeper(&self) -> Pool {
        self.builder().suspendable().build().unwrap()
    }

    pub(crate) fn keep(&self) -> Contents<'_> {
        Contents::Keep { store: &self.store, stream: &self.stream }
    }

    /// Sets the first byte of what `descriptor` has, as a peer would.
    pub(crate) fn put(&self, descriptor: &Descriptor, byte: u8) -> Result<()> {
        // SAFETY: the descriptor is of this card, and the byte outlives the flush.
        unsafe {
            let (window, bytes) = (descriptor.open(&*self.card.rma())?, [byte]);
            window.put(Span::host(&bytes[..]), 0)?;
            window.flush(PATIENTLY)
        }
    }

    pub(crate) fn keys(&self) -> Vec<Range<usize>> {
        self.card.registered().into_iter().map(|(span, _)| run_of(span)).collect()
    }

    #[track_caller]
    pub(crate) fn assert_keyed<'a>(&self, buffers: impl IntoIterator<Item = &'a Buffer>) {
        let keys = self.keys();
        for run in buffers.into_iter().map(|buffer| run_of(buffer.span())) {
            assert!(
                keys.iter().any(|key| key.start <= run.start && run.end <= key.end),
                "{run:x?}"
            );
        }
    }

    /// The bytes that lie under at least one key.
    pub(crate) fn bytes_under_keys(&self) -> usize {
        let (mut keys, mut counted_to) = (self.keys(), 0);
        keys.sort_by_key(|key| key.start);
        let uncounted = |key: Range<usize>| {
            let start = key.start.max(counted_to);
            counted_to = counted_to.max(key.end);
            key.end.saturating_sub(start)
        };
        keys.into_iter().map(uncounted).sum()
    }
}

pub(crate) fn run_of(span: Span) -> Range<usize> {
    span.address.0..span.address.0 + span.len
}

/// It fails a test in which two of its keys overlap, unless it `overlaps`.
#[derive(Debug, Default)]
pub(crate) struct PlainDomain {
    pub(crate) keys: Arc<Mutex<Vec<Range<usize>>>>,
    pub(crate) overlaps: bool,
    pub(crate) panics_once: AtomicBool,
}

#[derive(Debug)]
pub(crate) struct PlainKey(Arc<Mutex<Vec<Range<usize>>>>, Range<usize>);

// SAFETY: nothing reaches the memory.
unsafe impl Domain for PlainDomain {
    fn name(&self) -> &str {
        "plain"
    }

    fn supports(&self, _: MemoryType) -> bool {
        true
    }

    fn allows_overlap(&self) -> bool {
        self.overlaps
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Box<dyn Registration>> {
        assert!(!self.panics_once.swap(false, SeqCst), "a registration");
        let (run, mut keys) = (run_of(span), self.keys.lock().unwrap());
        assert!(
            self.overlaps || keys.iter().all(|key| key.end <= run.start || run.end <= key.start)
        );
        keys.push(run.clone());
        Ok(Box::new(PlainKey(Arc::clone(&self.keys), run)))
    }
}

impl Registration for PlainKey {
    fn key(&self) -> &[u8] {
        &[]
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        let mut keys = self.0.lock().unwrap();
        let place = keys.iter().position(|key| *key == self.1).unwrap();
        keys.remove(place);
        Ok(())
    }
}
