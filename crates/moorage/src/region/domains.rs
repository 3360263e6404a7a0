//! The domains that some memory should be registered with.

use std::sync::Arc;

use super::name::Name;
use super::{Access, Domain};
use crate::error::{Error, Refusal, Result};
use crate::memory::MemoryType;

/// An ordered set of up to [`MAX`](Self::MAX) domains, each required or preferred.
///
/// Memory that a required domain refuses is an error. A preferred domain's refusal is only
/// reported. Naming a domain again changes its entry and keeps its place.
#[derive(Clone, Debug, Default)]
pub struct Domains(pub(super) Arc<Vec<Wanted>>);

/// A domain's place in its [`Domains`], counting from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DomainId(pub usize);

#[derive(Clone, Debug)]
pub(super) struct Wanted {
    pub(super) domain: Arc<dyn Domain>,
    pub(super) name: Name,
    pub(super) access: Access,
    pub(super) required: bool,
}

impl Domains {
    /// The most domains in a set.
    pub const MAX: usize = 64;

    /// The empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers with `domain` for local access, or fails.
    #[must_use]
    pub fn require(self, domain: Arc<dyn Domain>) -> Self {
        self.change(domain, |wanted| wanted.required = true)
    }

    /// Registers with `domain` for local access, if it agrees.
    #[must_use]
    pub fn prefer(self, domain: Arc<dyn Domain>) -> Self {
        self.change(domain, |wanted| wanted.required = false)
    }

    /// Gives peers `access` through `domain`, which is required unless it was preferred.
    ///
    /// # Safety
    ///
    /// A key opens a whole chunk, for as long as that is registered. Peers touch only ranges that
    /// are on loan to them, in the way that the loan allows, until its ticket completes. An
    /// [inspector](crate::memory::Inspector) that the domain was given tells the truth.
    #[must_use]
    pub unsafe fn expose(self, domain: Arc<dyn Domain>, access: Access) -> Self {
        self.change(domain, |wanted| wanted.access = access)
    }

    /// Has descriptors carry the keys of `domain` under `name`, to tell two cards of a kind apart.
    #[must_use]
    pub fn rename(self, domain: Arc<dyn Domain>, name: &str) -> Self {
        self.change(domain, |wanted| wanted.name = name.into())
    }

    /// The place of `domain`, for look-ups in constant time.
    pub fn id_of(&self, domain: &Arc<dyn Domain>) -> Option<DomainId> {
        self.0.iter().position(|wanted| Arc::ptr_eq(&wanted.domain, domain)).map(DomainId)
    }

    /// Its domains in order, each with the name under which descriptors carry its keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Arc<dyn Domain>, &str)> {
        self.0.iter().map(|wanted| (&wanted.domain, &*wanted.name))
    }

    /// Whether it has no domain.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether any of them gives peers rights.
    pub(crate) fn exposes(&self) -> bool {
        self.0.iter().any(|wanted| wanted.access != Access::LOCAL)
    }

    /// The names under which descriptors can carry keys.
    pub(crate) fn exposed_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter(|wanted| wanted.access != Access::LOCAL).map(|wanted| &*wanted.name)
    }

    pub(crate) fn prefers_any(&self) -> bool {
        self.0.iter().any(|wanted| !wanted.required)
    }

    /// The same set, in which those are required too that have a bit in `places`.
    pub(crate) fn requiring(&self, places: u64) -> Self {
        let mut all = self.0.to_vec();
        for (place, wanted) in all.iter_mut().enumerate() {
            wanted.required |= places >> place & 1 == 1;
        }
        Self(Arc::new(all))
    }

    /// Whether all that take `memory` let their registrations overlap.
    pub(crate) fn allow_overlap(&self, memory: MemoryType) -> bool {
        self.0.iter().all(|it| !it.domain.supports(memory) || it.domain.allows_overlap())
    }

    fn change(mut self, domain: Arc<dyn Domain>, edit: impl FnOnce(&mut Wanted)) -> Self {
        let known = self.id_of(&domain);
        let all = Arc::make_mut(&mut self.0);
        let place = known.map_or(all.len(), |id| id.0);
        if known.is_none() {
            let name = domain.name().into();
            all.push(Wanted { domain, name, access: Access::LOCAL, required: true });
        }
        edit(&mut all[place]);
        self
    }

    /// Checks what can be known before any memory of this type exists.
    pub(crate) fn check(&self, memory: MemoryType) -> Result<()> {
        let refuse = |reason: String| Err(Error::invalid("set of domains", reason));
        if self.0.len() > Self::MAX {
            return refuse(format!("it has {}, and the most is {}", self.0.len(), Self::MAX));
        }
        for (place, wanted) in self.0.iter().enumerate() {
            let name = &wanted.name;
            let exposed_as_this =
                |other: &Wanted| other.access != Access::LOCAL && other.name == *name;
            name.check().or_else(refuse)?;
            if exposed_as_this(wanted) && self.0[..place].iter().any(exposed_as_this) {
                return refuse(format!("two exposed domains are named {name:?}; rename one"));
            }
        }
        self.check_size(memory, 1)
    }

    /// Checks that no required domain would refuse `len` bytes of `memory` out of hand.
    pub(crate) fn check_size(&self, memory: MemoryType, len: usize) -> Result<()> {
        self.0.iter().filter(|wanted| wanted.required).try_for_each(|wanted| {
            wanted.admits(memory, len).map_err(|cause| Error::Refused(wanted.refusal(cause).into()))
        })
    }

    /// The most bytes of `memory` that every domain which takes it can register at once.
    pub(crate) fn max_registration(&self, memory: MemoryType) -> usize {
        let domains = self.0.iter().map(|wanted| &wanted.domain);
        let willing = domains.filter(|domain| domain.supports(memory));
        willing.map(|domain| domain.max_registration()).min().unwrap_or(usize::MAX)
    }
}

impl Wanted {
    pub(super) fn admits(&self, memory: MemoryType, len: usize) -> Result<()> {
        let most = self.domain.max_registration();
        if !self.domain.supports(memory) {
            Err(Error::Unsupported(format!("it does not take {memory} memory")))
        } else if len > most {
            Err(Error::Unsupported(format!("{len} bytes are above its largest, {most}")))
        } else {
            Ok(())
        }
    }

    pub(super) fn refusal(&self, cause: Error) -> Refusal {
        Refusal { domain: self.name.to_string(), cause }
    }
}
