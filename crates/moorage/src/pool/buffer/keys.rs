//! A buffer's registrations: those of its segment, or of an extent of pages around it.

use std::ops::Range;
use std::sync::Arc;

use super::Buffer;
use crate::error::{Refusal, Result};
use crate::pool::growth::{ExtentRecord, Given};
use crate::pool::heap::run_of_span;
use crate::region::{Access, Descriptor, DomainId, Domains, Region, Registration};
use crate::stream::Fence;

/// For how long a buffer gives out its keys.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Term {
    Loan,
    Life,
}

impl Buffer {
    /// Where it notes the keys that it is about to give out, if its pool has registered pages.
    fn given(&self, term: Term) -> Option<&Given> {
        let given = self.lease.given().filter(|_| !self.is_empty())?;
        self.lease.keep_from_caches();
        if term == Term::Life && given.begin_for_life() {
            self.lease.engine.prepare_lasting_pin(run_of_span(self.span()));
        }
        Some(given)
    }

    /// Its segment, if that is a registered allocation of the driver's.
    #[inline]
    fn segment(&self) -> Option<&Region> {
        self.lease.region.as_deref().filter(|region| !region.domains().is_empty())
    }

    #[inline]
    pub(super) fn region(&self, term: Term) -> Option<&Region> {
        self.lease.region.as_deref().or_else(|| self.region_of_pages(term))
    }

    #[inline(never)]
    fn region_of_pages(&self, term: Term) -> Option<&Region> {
        let engine = &self.lease.engine;
        let (given, activity) = (self.given(term)?, engine.settings().activity.as_deref());
        engine
            .is_here()
            .then(|| given.region(engine.extents(), &run_of_span(self.span()), activity))?
    }

    fn extent(&self) -> Option<&ExtentRecord> {
        let (given, engine) = (self.given(Term::Life)?, &self.lease.engine);
        engine.is_here().then(|| given.extent(engine.extents(), &run_of_span(self.span())))?
    }

    /// Its handle of a backend's type, which has the transport's own keys. See
    /// [`registration`](Self::registration).
    pub fn handle<R: Registration>(&self) -> Option<&R> {
        self.region(Term::Life)?.handle()
    }

    /// Its handle in one of the pool's domains. Constant time, but for the first call on a buffer of
    /// pages, which may register them anew if the buffer is older than the pool's first such call.
    ///
    /// The key lasts until the buffer is dropped and its work is over, unless the pool
    /// [sleeps](crate::Pool::suspend). The object then stays, with a key that is dead. This gives `None`
    /// during the sleep, and a new object after it.
    #[inline]
    pub fn registration(&self, id: DomainId) -> Option<&dyn Registration> {
        self.region(Term::Life)?.registration(id)
    }

    /// Its pool's domains, unless the pool has none or is asleep, or the buffer is empty.
    pub fn domains(&self) -> Option<&Domains> {
        self.segment().map(Region::domains).or_else(|| Some(&self.extent()?.domains))
    }

    /// The preferred domains that would not register it, each with its cause.
    pub fn refusals(&self) -> &[Refusal] {
        let of_pages = || self.extent().map_or(&[][..], |extent| &extent.refusals);
        self.segment().map_or_else(of_pages, Region::refusals)
    }

    /// What a peer would need for `access`, without lending. It is for a transfer that you track
    /// yourself, with a [`Ticket`](crate::Ticket) whose fence you give to
    /// [`hold_until`](Self::hold_until). The keys last as a [`registration`](Self::registration) does.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `access` has remote rights that no domain exposes
    /// the buffer for. The message names any preferred domain that refused it.
    /// [`Error::Suspended`](crate::Error::Suspended) while the pool sleeps.
    pub fn describe(&self, access: Access) -> Result<Descriptor> {
        self.describe_for(Term::Life, access)
    }

    pub(super) fn describe_for(&self, term: Term, access: Access) -> Result<Descriptor> {
        let (engine, run) = (&self.lease.engine, run_of_span(self.span()));
        let pin = self.given(term).map(|given| || given.pin(engine.extents(), &run));
        self.describe_with(pin, access).map(|(descriptor, _)| descriptor)
    }

    /// Describes it with keys that last until `fence` has passed, whatever the buffer does meanwhile.
    /// Also returns the addresses of its pool for which those keys are the best, if that is known.
    pub(super) fn describe_until(
        &self,
        fence: &Fence,
        access: Access,
    ) -> Result<(Descriptor, Option<Range<u64>>)> {
        let (engine, run) = (&self.lease.engine, run_of_span(self.span()));
        let has_extent = engine.settings().finds_keys && !self.is_empty();
        self.describe_with(has_extent.then_some(|| engine.extents().pin_until(&run, fence)), access)
    }

    /// `pin` gives its extent, if it has registered pages.
    fn describe_with(
        &self,
        pin: Option<impl FnOnce() -> Result<Arc<ExtentRecord>>>,
        access: Access,
    ) -> Result<(Descriptor, Option<Range<u64>>)> {
        let (engine, span) = (&self.lease.engine, self.span());
        let keyless = || Descriptor::keyless(span, access).with_generation(engine.generation());
        engine.check_awake()?;
        match (self.segment(), pin) {
            (Some(it), _) => Ok((it.describe(span, access)?, Some(run_of_span(it.span())))),
            (None, Some(pin)) => {
                engine.check_here()?;
                let extent = pin();
                let extent = engine.check_awake().and(extent)?;
                // Another block in an extent that a domain refused may also lie in one that it took.
                let reach = extent.refusals.is_empty().then(|| extent.run());
                Ok((extent.keyring.describe(span, access)?, reach))
            }
            _ if self.is_empty() => Ok((keyless(), None)),
            _ if access == Access::LOCAL => Ok((keyless(), Some(0..u64::MAX))),
            _ => Err(Descriptor::unexposed(access)),
        }
    }

    /// Whether it has given out keys that a trim must leave alone.
    pub(super) fn has_given_keys(&mut self) -> bool {
        self.lease.given_mut().is_some_and(|given| given.is_pinned())
    }
}
