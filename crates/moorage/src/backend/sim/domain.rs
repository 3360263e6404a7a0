//! A simulated network card, as a test sees it.

use std::fmt;
use std::sync::Arc;

use super::cover::Cover;
use super::device::Device;
use super::keys::{Card, Grant, SimRegistration};
use super::rma::LoopBack;
use super::source::SimSource;
use super::transfers;
use crate::error::{Error, Result};
use crate::memory::{Allocation, Kind, MemoryType, Source, Span};
use crate::region::{Access, Adopted, Domain, Rma};
use crate::size::ByteSize;
use crate::sync::lock;

/// Describes a [`SimDomain`].
#[must_use]
pub struct SimDomainBuilder {
    pub(super) device: Arc<Device>,
    pub(super) name: String,
    pub(super) max_keys: usize,
    pub(super) max_registration: usize,
    pub(super) kinds: Option<Vec<Kind>>,
    pub(super) exclusive: bool,
    pub(super) on_deregister: Option<Box<dyn Fn(Span) + Send + Sync>>,
    refused: Cover,
}

impl SimDomainBuilder {
    pub(super) fn new(device: &Arc<Device>) -> Self {
        Self {
            device: Arc::clone(device),
            name: "sim".into(),
            max_keys: usize::MAX,
            max_registration: usize::MAX,
            kinds: None,
            exclusive: false,
            on_deregister: None,
            refused: Cover::default(),
        }
    }

    /// Names it, in 1 to 255 bytes. The default is `sim`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Limits its live keys. One more is [`Error::Exhausted`].
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.max_keys = keys;
        self
    }

    /// Limits the length of one registration.
    pub fn max_registration(mut self, len: ByteSize) -> Self {
        self.max_registration = len.0;
        self
    }

    /// Limits the kinds of memory that it supports. The default is all of them.
    pub fn kinds(mut self, kinds: &[Kind]) -> Self {
        self.kinds = Some(kinds.to_vec());
        self
    }

    /// Refuses a registration that overlaps one of its live keys, as `cuMemHostRegister` does. By
    /// default it [allows overlap](Domain::allows_overlap).
    pub fn exclusive(mut self) -> Self {
        self.exclusive = true;
        self
    }

    /// Does [`SimDomain::refuse`] from the start.
    pub fn refuse(mut self, span: Span) -> Self {
        self.refused.add(span);
        self
    }

    /// Runs `callback` inside each deregistration or revocation, once the key is dead and with no
    /// lock held.
    pub fn on_deregister(mut self, callback: impl Fn(Span) + Send + Sync + 'static) -> Self {
        self.on_deregister = Some(Box::new(callback));
        self
    }

    /// Makes the domain.
    pub fn build(self) -> Result<SimDomain> {
        match self.name.len() {
            1..=255 => Ok(self.finish()),
            len => Err(Error::invalid("name", format_args!("it has {len} bytes, not 1 to 255"))),
        }
    }

    pub(super) fn finish(mut self) -> SimDomain {
        let refused = std::mem::take(&mut self.refused);
        SimDomain(Arc::new(Card::new(self, refused)))
    }
}

impl fmt::Debug for SimDomainBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "domain {:?} of {}", self.name, self.device)
    }
}

/// A simulated network card. Clones are the same one.
///
/// It registers any mapped memory, and its keys never repeat within a process. Its calls are
/// counted, made to fail and shut down with those of the [`Sim`](super::Sim) that made it.
#[derive(Clone, Debug)]
pub struct SimDomain(Arc<Card>);

impl SimDomain {
    /// Its registering side, which is the same object on every call.
    pub fn domain(&self) -> Arc<dyn Domain> {
        self.0.clone()
    }

    /// A connection to itself, which reaches CPU memory and that of any simulated device.
    ///
    /// Atomic operations happen at once. Puts and gets happen when their window is flushed, and
    /// never if it is dropped first. Each checks its key, rights and bounds when it starts, and
    /// its key again when it happens. A refusal is an error, and not a violation.
    ///
    /// A [`Transfer`](crate::region::Transfer) happens when it is polled, waited for or dropped, or in
    /// [`Rma::progress`], unless transfers are [paused](Self::pause_transfers).
    pub fn rma(&self) -> Arc<dyn Rma> {
        Arc::new(LoopBack(Arc::clone(&self.0)))
    }

    /// Stalls the transfers of lists, those in flight and later ones, as a slow peer does. Only
    /// [`advance_transfers`](Self::advance_transfers) then moves their bytes.
    pub fn pause_transfers(&self) {
        lock(&self.0.transfers).is_paused = true;
    }

    /// Ends a pause, and completes the transfers in flight.
    pub fn resume_transfers(&self) {
        lock(&self.0.transfers).is_paused = false;
        transfers::progress(&self.0);
    }

    /// Moves up to `entries` entries, one from each transfer in turn, and returns how many it moved.
    /// A transfer moves its entries in order and skips empty ones. It ends with its last, or with one
    /// that fails.
    pub fn advance_transfers(&self, entries: usize) -> usize {
        transfers::advance(&self.0, entries)
    }

    /// Fails each transfer in flight where it stands, as when a peer dies, and returns how many there
    /// were. Their tickets are completed.
    pub fn fail_transfers(&self) -> usize {
        transfers::fail_all(&self.0)
    }

    /// How many transfers of lists have not ended, with those that were dropped.
    pub fn transfers_in_flight(&self) -> usize {
        lock(&self.0.transfers).in_flight()
    }

    /// A source whose allocations come registered with all remote rights, at one key each.
    ///
    /// Unlike the device, it supplies [`Kind::Host`] too. It cannot grow by pages.
    pub fn source(&self, kind: Kind) -> Result<Arc<dyn Source>> {
        let inner = SimSource::new(self.0.device(), kind)?;
        self.0.check_supports(inner.memory_type())?;
        Ok(Arc::new(RegisteredSource { inner, card: Arc::clone(&self.0) }))
    }

    /// Fails every later registration that overlaps `span`, as if it were unmapped.
    pub fn refuse(&self, span: Span) {
        lock(&self.0.refused).add(span);
    }

    /// How many keys are live.
    pub fn live_keys(&self) -> usize {
        lock(&self.0.keys).len()
    }

    /// The span and the rights of each live key, oldest first.
    pub fn registered(&self) -> Vec<(Span, Access)> {
        lock(&self.0.keys).values().map(|&Grant { span, access, .. }| (span, access)).collect()
    }
}

#[derive(Debug)]
struct RegisteredSource {
    inner: SimSource,
    card: Arc<Card>,
}

// SAFETY: the memory is `inner`'s, and registering leaves it as it is.
unsafe impl Source for RegisteredSource {
    fn memory_type(&self) -> MemoryType {
        self.inner.memory_type()
    }

    fn granularity(&self) -> usize {
        self.inner.granularity()
    }

    fn capacity(&self) -> Option<usize> {
        self.inner.capacity()
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        let mut allocation = self.inner.allocate(size, alignment)?;
        // The token is a unique id already, so release can find the key by it.
        let (key, access) = (allocation.token as u64, Access::REMOTE_ALL);
        if let Err(cause) = self.card.grant(key, self.inner.span(&allocation), access) {
            // SAFETY: nobody has seen the allocation.
            unsafe { lock(&self.card.device().memory).release(allocation.address, key) };
            return Err(cause);
        }
        let registration = Box::new(SimRegistration::new(&self.card, key, true));
        allocation.registration = Some(Adopted { domain: self.card.clone(), access, registration });
        Ok(allocation)
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        let revoke = || {
            self.card.revoke(allocation.token as u64);
        };
        // SAFETY: the contract is the same.
        unsafe { self.inner.release_after(&allocation, revoke) }
    }

    fn is_alive(&self) -> bool {
        self.inner.is_alive()
    }
}
