//! One span's handles in a set of domains, and the change from one set to another.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::domains::{DomainId, Domains, Wanted};
use super::name::Name;
use super::{Access, Adopted, Domain, Registration};
use crate::error::{Error, Refusal, Result};
use crate::memory::Span;

#[derive(Debug, Default)]
pub(super) struct Handles {
    pub(super) domains: Domains,
    /// A bit for each of `domains` that has a handle.
    pub(super) present: u64,
    /// One for each bit of `present`, in order.
    dense: Vec<Handle>,
    pub(super) refusals: Vec<Refusal>,
    /// Whether a registration could not be ended, so that the memory must never be released.
    pub(super) stuck: bool,
}

#[derive(Debug)]
enum Handle {
    Own(Own),
    /// The chunk's, which ends with it.
    Adopted,
}

/// Ends its registration when dropped, so that an error or a panic undoes a half-made change.
#[derive(Debug)]
struct Own {
    domain: Arc<dyn Domain>,
    name: Name,
    span: Span,
    registration: Option<Box<dyn Registration>>,
    is_revoked: AtomicBool,
}

impl Own {
    /// Adds which registration it was to a driver's failure. The caller of a trim cannot know that.
    fn explain(&self, mut cause: Error) -> Error {
        if let Error::Driver { detail, .. } = &mut cause {
            let (name, Span { address, len, .. }) = (&*self.name, self.span);
            *detail = format!("{detail}, for {len} bytes at {address} in domain {name}");
        }
        cause
    }

    fn revoke(&self) -> Result<()> {
        match &self.registration {
            Some(_) if !self.domain.is_alive() => Err(Error::ShutDown),
            Some(it) => it
                .revoke()
                .map_err(|cause| self.explain(cause))
                .map(|()| self.is_revoked.store(true, Ordering::Relaxed)),
            None => Ok(()),
        }
    }

    fn end(&mut self) -> Result<()> {
        match self.registration.take() {
            Some(_) if *self.is_revoked.get_mut() => Ok(()),
            Some(registration) if self.domain.is_alive() => {
                registration.deregister().map_err(|cause| self.explain(cause))
            }
            Some(registration) => {
                std::mem::forget(registration);
                Err(Error::ShutDown)
            }
            None => Ok(()),
        }
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

enum Step {
    Keep(usize),
    New(Handle),
}

impl Handles {
    #[inline]
    fn slot(&self, id: DomainId) -> Option<usize> {
        let bit = 1_u64.checked_shl(id.0.try_into().ok()?)?;
        (self.present & bit != 0).then(|| (self.present & (bit - 1)).count_ones() as usize)
    }

    #[inline]
    pub(super) fn get<'a>(
        &'a self,
        id: DomainId,
        adopted: Option<&'a Adopted>,
    ) -> Option<&'a dyn Registration> {
        match &self.dense[self.slot(id)?] {
            Handle::Own(own) => own.registration.as_deref(),
            Handle::Adopted => adopted.map(|adopted| &*adopted.registration),
        }
    }

    /// Registers with what is new in `domains`, and only then ends what is not in it.
    ///
    /// A required domain's refusal leaves all as it was. A failure to end an old registration
    /// comes too late for that, and is the inner error.
    ///
    /// # Safety
    ///
    /// `span` is the one of every earlier call, and is mapped.
    pub(super) unsafe fn change(
        &mut self,
        span: Span,
        adopted: Option<&Adopted>,
        domains: &Domains,
    ) -> Result<Result<()>> {
        domains.check(span.memory)?;
        let was_stuck = std::mem::replace(&mut self.stuck, true);
        let (mut steps, mut refusals, mut present) = (Vec::new(), Vec::new(), 0);
        // No domain is asked to register an empty span.
        for (place, wanted) in domains.0.iter().enumerate().filter(|_| span.len > 0) {
            // SAFETY: the caller's promise.
            match unsafe { self.step(span, adopted, wanted) } {
                Ok(step) => {
                    steps.push(step);
                    present |= 1 << place;
                }
                Err(cause) if wanted.required => {
                    let new = steps.into_iter().filter_map(|step| match step {
                        Step::New(handle) => Some(handle),
                        Step::Keep(_) => None,
                    });
                    self.stuck = end_all(new.rev()).is_err() || was_stuck;
                    return Err(Error::Refused(wanted.refusal(cause).into()));
                }
                Err(cause) => refusals.push(wanted.refusal(cause)),
            }
        }
        let mut old: Vec<_> = self.dense.drain(..).map(Some).collect();
        self.dense.extend(steps.into_iter().filter_map(|step| match step {
            Step::Keep(slot) => old[slot].take(),
            Step::New(handle) => Some(handle),
        }));
        (self.domains, self.present, self.refusals) = (domains.clone(), present, refusals);
        let ended = end_all(old.into_iter().flatten());
        self.stuck = ended.is_err() || was_stuck;
        Ok(ended)
    }

    /// # Safety
    ///
    /// As for [`change`](Self::change).
    unsafe fn step(&self, span: Span, adopted: Option<&Adopted>, wanted: &Wanted) -> Result<Step> {
        let Wanted { domain, access, .. } = wanted;
        if let Some(id) = self.domains.id_of(domain)
            && self.domains.0[id.0].access == *access
            && let Some(slot) = self.slot(id)
        {
            return Ok(Step::Keep(slot));
        }
        if adopted.is_some_and(|it| Arc::ptr_eq(&it.domain, domain) && it.access.contains(*access))
        {
            return Ok(Step::New(Handle::Adopted));
        }
        wanted.admits(span.memory, span.len)?;
        if !domain.is_alive() {
            return Err(Error::ShutDown);
        }
        // SAFETY: the span is mapped and admitted. Remote rights come from the unsafe `expose`.
        let registration = Some(unsafe { domain.register(span, *access) }?);
        let (domain, name) = (Arc::clone(domain), wanted.name.clone());
        let own = Own { domain, name, span, registration, is_revoked: false.into() };
        Ok(Step::New(Handle::Own(own)))
    }

    /// Ends every registration and keeps its object. Reports the first failure.
    pub(super) fn revoke(&self) -> Result<()> {
        let revoked = self.dense.iter().rev().map(|handle| match handle {
            Handle::Own(own) => own.revoke(),
            Handle::Adopted => Ok(()),
        });
        revoked.fold(Ok(()), Result::and)
    }

    /// Ends every registration.
    pub(super) fn clear(&mut self) -> Result<()> {
        let was_stuck = std::mem::replace(&mut self.stuck, true);
        self.present = 0;
        end_all(self.dense.drain(..).rev())?;
        self.stuck = was_stuck;
        if was_stuck { Err(Error::Busy("a registration that could not be ended")) } else { Ok(()) }
    }

    /// Its refusals, each with the rights that its domain would have given.
    pub(super) fn refused_rights(&self) -> impl Iterator<Item = (Access, &Refusal)> {
        let places = self.domains.0.iter().enumerate();
        let absent = places.filter(|(place, _)| self.present >> place & 1 == 0);
        absent.map(|(_, wanted)| wanted.access).zip(&self.refusals)
    }

    /// The domains that give peers `access`, which is not only local.
    pub(super) fn exposing(&self, access: Access) -> impl Iterator<Item = (DomainId, &Wanted)> {
        let places = self.domains.0.iter().enumerate().map(|(place, it)| (DomainId(place), it));
        places.filter(move |(_, wanted)| access != Access::LOCAL && wanted.access.contains(access))
    }
}

/// Ends all, and reports the first failure.
fn end_all(handles: impl Iterator<Item = Handle>) -> Result<()> {
    let ended = handles.map(|handle| match handle {
        Handle::Own(mut own) => own.end(),
        Handle::Adopted => Ok(()),
    });
    ended.fold(Ok(()), Result::and)
}
