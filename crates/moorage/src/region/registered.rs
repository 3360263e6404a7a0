//! A range of memory together with its registrations.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::deregistrations::{Deregistrations, Reporter, UnderWay};
use super::descriptor::{Key, Keyring};
use super::handles::Handles;
use super::{Access, Descriptor, DomainId, Domains, Registration};
use crate::deferred::Deferred;
use crate::error::{Error, Refusal, Rejected, Result};
use crate::memory::{Address, Chunk, MemoryType, Span};
use crate::process::Origin;
use crate::stream::{Fence, FenceSet, State, Ticket};
use crate::sync::{lock, unshared};

/// Memory that is registered with a set of [`Domains`].
///
/// Dropping it deregisters, and only then releases the memory; that may block. While a loan is
/// out, both are put off until [`collect`](crate::collect) finds its ticket completed.
#[derive(Debug)]
pub struct Region {
    span: Span,
    generation: u64,
    held: Held,
}

/// What a region must give back.
#[derive(Debug)]
struct Held {
    handles: Handles,
    /// `None` for borrowed memory.
    chunk: Option<Chunk>,
    loans: Mutex<FenceSet>,
    /// For a cache's region, how to say what becomes of its registrations.
    report: Option<Box<Report>>,
    origin: Origin,
}

#[derive(Debug)]
struct Report {
    reporter: Reporter,
    /// From the moment when nothing stands in the way of deregistering.
    under_way: Option<UnderWay>,
}

impl Drop for Report {
    fn drop(&mut self) {
        self.reporter.note_listed_or_ended();
    }
}

/// Regions that were dropped while on loan, and of whose loans one has since ended.
static RETURNED: Deferred<Held> = Deferred::new();

/// A generation that no descriptor of this process has had. It is never 0.
pub(crate) fn new_generation() -> u64 {
    static GENERATIONS: AtomicU64 = AtomicU64::new(1);
    GENERATIONS.fetch_add(1, Ordering::Relaxed)
}

impl Region {
    /// Registers a chunk, and owns it from now on. Calls each domain.
    ///
    /// # Errors
    ///
    /// [`Error::Refused`] if a required domain will not register it, and [`Error::Invalid`] for a set
    /// with too many domains or with bad names. The chunk comes back in the [`Rejected`]. That has
    /// `None` instead if an earlier domain's registration could not be undone, and the memory then
    /// stays mapped for good.
    #[expect(clippy::result_large_err, reason = "the chunk comes back")]
    pub fn new(chunk: Chunk, domains: &Domains) -> Result<Self, Rejected<Option<Chunk>>> {
        let mut region = Self::unregistered(chunk.span(), Some(chunk));
        match region.set_domains(domains) {
            Ok(()) => Ok(region),
            Err(cause) => {
                let stuck = region.held.handles.stuck;
                Err(Rejected { value: region.held.chunk.take_if(|_| !stuck), cause })
            }
        }
    }

    /// Registers memory that belongs to someone else. Calls each domain.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a span that is empty or passes the last address. A set of domains fails
    /// as in [`new`](Self::new), but the error does not say whether the earlier domains' registrations
    /// could be undone.
    ///
    /// # Safety
    ///
    /// The span has the memory type that it states. It stays mapped until the region is dropped
    /// and the tickets of its loans have completed.
    pub unsafe fn borrow(span: Span, domains: &Domains) -> Result<Self> {
        span.check_is_range()?;
        let mut region = Self::unregistered(span, None);
        region.set_domains(domains).map(|()| region)
    }

    /// A region of no bytes, for a message that has none. It calls no domain and has no handle, and its
    /// loans have no key.
    pub fn empty(address: Address, memory: MemoryType, domains: &Domains) -> Result<Self> {
        let mut region = Self::unregistered(Span { address, len: 0, memory }, None);
        region.set_domains(domains).map(|()| region)
    }

    /// As [`borrow`](Self::borrow), with the same promise. The error says too whether a registration
    /// is left that could not be undone, so that the memory must stay mapped.
    pub(crate) unsafe fn borrow_or_stick(
        span: Span,
        domains: &Domains,
    ) -> Result<Self, (Error, bool)> {
        let mut region = Self::unregistered(span, None);
        match region.set_domains(domains) {
            Ok(()) => Ok(region),
            Err(cause) => Err((cause, region.held.handles.stuck)),
        }
    }

    /// As [`borrow`](Self::borrow), with the same promise. A failure to deregister goes to `record`,
    /// whenever it comes.
    pub(super) unsafe fn borrow_noting(
        span: Span,
        domains: &Domains,
        record: &Arc<Deregistrations>,
    ) -> Result<Self> {
        span.check_is_range()?;
        let mut region = Self::unregistered(span, None);
        let reporter = record.reporter(span.address.0..span.address.0 + span.len);
        region.held.report = Some(Box::new(Report { reporter, under_way: None }));
        region.set_domains(domains).map(|()| region)
    }

    /// Tells its record whether an invalidation can find it. At first none can.
    pub(super) fn note_listed(&self, is_listed: bool) {
        match &self.held.report {
            Some(report) if is_listed => report.reporter.note_listed_or_ended(),
            Some(report) => report.reporter.note_unlisted(),
            None => {}
        }
    }

    /// Tells its record that the calling thread is about to drop it.
    pub(super) fn announce_end(&mut self) {
        self.held.announce_end();
    }

    fn unregistered(span: Span, chunk: Option<Chunk>) -> Self {
        Self { span, generation: 0, held: Held::new(chunk) }
    }

    /// Its bytes.
    #[inline]
    pub fn span(&self) -> Span {
        self.span
    }

    /// The set that it was last given.
    pub fn domains(&self) -> &Domains {
        &self.held.handles.domains
    }

    /// The preferred domains that would not register it, each with its cause.
    pub fn refusals(&self) -> &[Refusal] {
        &self.held.handles.refusals
    }

    /// Its handle in one domain. Constant time.
    #[inline]
    pub fn registration(&self, id: DomainId) -> Option<&dyn Registration> {
        self.held.handles.get(id, self.held.chunk.as_ref().and_then(Chunk::adopted))
    }

    /// Its first handle of a backend's type, which has the transport's own values.
    pub fn handle<R: Registration>(&self) -> Option<&R> {
        self.registrations().find_map(|registration| (registration as &dyn Any).downcast_ref())
    }

    pub(crate) fn registrations(&self) -> impl Iterator<Item = &dyn Registration> {
        (0..self.domains().0.len()).filter_map(|place| self.registration(DomainId(place)))
    }

    /// Moves to another set of domains, and keeps the handles that both sets want.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while a loan is out, and [`Error::Refused`] or [`Error::Invalid`] as in
    /// [`new`](Self::new). New domains come first, so these leave the region as it was. If an old
    /// domain then fails to let go, the error is that domain's, the new set stands, and the memory is
    /// never released.
    pub fn set_domains(&mut self, domains: &Domains) -> Result<()> {
        self.held.origin.check()?;
        if self.held.is_on_loan() {
            return Err(Error::Busy("a loan"));
        }
        let adopted = self.held.chunk.as_ref().and_then(Chunk::adopted);
        // SAFETY: the span never changes, and is mapped by the chunk or by `borrow`'s contract.
        let ended = unsafe { self.held.handles.change(self.span, adopted, domains) }?;
        self.generation = new_generation();
        ended
    }

    /// What a peer needs for `access`, and the ticket to complete when it has finished. Until
    /// then the registrations stay, whatever becomes of the region.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `access` has remote rights that no domain exposes the region for. The
    /// message names any preferred domain that refused it.
    pub fn lend(&self, access: Access) -> Result<(Descriptor, Ticket)> {
        // In a forked child the keys open the parent's memory, which knows of no loan.
        self.held.origin.check()?;
        let descriptor = self.describe(self.span, access)?;
        let (ticket, fence) = Ticket::new();
        // An empty region has nothing to keep, and would only wait to be collected.
        if self.span.len > 0 {
            lock(&self.held.loans).insert(fence);
        }
        Ok((descriptor, ticket))
    }

    /// Describes a part of the region, with the keys that give `access`.
    pub(crate) fn describe(&self, part: Span, access: Access) -> Result<Descriptor> {
        if self.span.len == 0 {
            return Ok(Descriptor::keyless(part, access).with_generation(self.generation));
        }
        let exposing = self.held.handles.exposing(access);
        let keys = exposing.filter_map(|(id, wanted)| {
            Some(Key { domain: wanted.name.clone(), bytes: self.registration(id)?.key().into() })
        });
        let refusals = self.held.handles.refused_rights();
        Descriptor::new(part, access, self.generation, keys.collect(), refusals)
    }

    /// A bit for each of its domains in which it has a handle.
    pub(crate) fn present(&self) -> u64 {
        self.held.handles.present
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    /// A copy of its keys as they are now.
    pub(crate) fn keyring(&self) -> Keyring {
        let handles = &self.held.handles;
        let keys = handles.domains.0.iter().enumerate().filter_map(|(place, wanted)| {
            let exposed =
                self.registration(DomainId(place)).filter(|_| wanted.access != Access::LOCAL)?;
            Some((wanted.access, Key { domain: wanted.name.clone(), bytes: exposed.key().into() }))
        });
        let refusals = handles.refused_rights().map(|(rights, it)| (rights, it.clone())).collect();
        Keyring { generation: self.generation, keys: keys.collect(), refusals }
    }

    /// Ends its registrations, though others may still borrow them. Dropping it then calls no domain.
    pub(crate) fn revoke(&self) -> Result<()> {
        self.held.handles.revoke()
    }

    /// Deregisters and releases as dropping would, but reports a failure.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while a loan is out, and [`collect`](crate::collect) finishes the job after that
    /// has ended. If a registration cannot be ended, the error is its domain's, or `Busy` if that
    /// happened in an earlier call. Its key may then work for good: a chunk stays mapped, and borrowed
    /// memory must too.
    pub fn release(mut self) -> Result<()> {
        self.held.origin.check()?;
        if self.held.is_on_loan() { Err(Error::Busy("a loan")) } else { self.held.release() }
    }

    /// The fence of a loan under which peers or transports may still use it.
    pub(super) fn unfinished_loan(&self) -> Option<Fence> {
        lock(&self.held.loans).next_unfinished()
    }
}

impl Held {
    fn new(chunk: Option<Chunk>) -> Self {
        let (handles, loans) = Default::default();
        Self { handles, chunk, loans, report: None, origin: Origin::here() }
    }

    fn announce_end(&mut self) {
        if let Some(report) = self.report.as_mut().filter(|_| self.origin.is_here()) {
            report.under_way.get_or_insert_with(|| report.reporter.begin());
        }
    }

    fn is_on_loan(&mut self) -> bool {
        unshared(&mut self.loans).next_unfinished().is_some()
    }

    /// Releases it now, or leaves it with the ticket of a loan that is out.
    fn release_when_returned(mut self) {
        self.announce_end();
        // Kept to the end, so that there is no gap if the loan ends during this call.
        let _under_way = self.report.as_mut().and_then(|report| report.under_way.take());
        let Some(loan) = unshared(&mut self.loans).next_unfinished() else {
            return match self.report.take() {
                Some(report) => report.reporter.run(|| self.release()),
                None => drop(self.release()),
            };
        };
        if loan.state() == State::Failed {
            let report = self.report.take();
            std::mem::forget(self);
            return report.into_iter().for_each(|it| it.reporter.note_failure(Error::Abandoned));
        }
        let give_back = move || {
            self.announce_end();
            RETURNED.push(self.origin, self);
            None
        };
        if let Err(ended) = loan.watch_ticket(give_back) {
            ended();
        }
    }

    fn release(&mut self) -> Result<()> {
        // Left as it is if deregistering fails or panics.
        let chunk = std::mem::ManuallyDrop::new(self.chunk.take());
        self.handles.clear()?;
        std::mem::ManuallyDrop::into_inner(chunk).map_or(Ok(()), Chunk::release)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let held = std::mem::replace(&mut self.held, Held::new(None));
        if held.origin.is_here() { held.release_when_returned() } else { std::mem::forget(held) }
    }
}

/// Releases the dropped regions whose loans have since ended.
pub(crate) fn release_returned_regions() {
    RETURNED.drain().for_each(Held::release_when_returned);
}
