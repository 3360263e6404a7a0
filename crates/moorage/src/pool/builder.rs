//! A pool's options, and the checks on them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::budget::Budget;
use super::engine::{Engine, OpenPool, Settings};
use super::growth::{Accounts, Backing, Pages, Paging, Ranges, Registrar, Segments, Sizing};
use super::variable::Pool;
use crate::error::{Error, Result, check_alignment};
use crate::memory::Source;
use crate::region::{Access, Domain, Domains};
use crate::share::Exporter;
use crate::size::ByteSize;
use crate::stream::Activity;

const DEFAULT_PAGE: usize = 2 << 20;
/// A source's page that is larger than the default one suits only a limit of this many.
const FEWEST_HUGE_PAGES: usize = 16;
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
const DEFAULT_CLOSING_PATIENCE: Duration = Duration::from_secs(2);
const DEFAULT_TICKET_PATIENCE: Duration = Duration::from_secs(1);

/// How a pool gets more memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Growth {
    /// Address ranges, committed on demand. Any free page can be given back, so fragmentation
    /// costs addresses and not memory, but for [large pages](PoolBuilder::large_pages).
    ///
    /// With a domain that does not [allow overlap](Domain::allows_overlap), the pages come and go in
    /// runs, as segments do.
    Pages,
    /// Separate chunks, each registered once. A chunk goes back only when all of it is free.
    Segments,
    /// One exact allocation from the source for each buffer, never reused, so that sanitizers see
    /// every buffer. A dropped one is released by the next allocation or trim.
    PassThrough,
}

/// The options of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    pub(super) source: Arc<dyn Source>,
    pub(super) domains: Domains,
    pub(super) alignment: usize,
    pub(super) is_adopted: bool,
    pub(super) has_one_size: bool,
    heeds_trace_variable: bool,
    growth: Option<Growth>,
    step: Option<usize>,
    large_pages: bool,
    limit: Option<usize>,
    budget: Option<Budget>,
    thread_cache: usize,
    patience: Option<Duration>,
    ticket_patience: Duration,
    lazy_fences: bool,
    suspendable: bool,
    shareable: bool,
    for_nccl: bool,
    trace: Option<PathBuf>,
}

impl PoolBuilder {
    pub(super) fn new(source: Arc<dyn Source>) -> Self {
        Self {
            source,
            domains: Domains::new(),
            alignment: 256,
            is_adopted: false,
            has_one_size: false,
            heeds_trace_variable: true,
            growth: None,
            step: None,
            large_pages: true,
            limit: None,
            budget: None,
            thread_cache: 4 << 20,
            patience: None,
            ticket_patience: DEFAULT_TICKET_PATIENCE,
            lazy_fences: false,
            suspendable: false,
            shareable: false,
            for_nccl: false,
            trace: None,
        }
    }

    /// The most that the pool may reserve. By default only the driver limits it.
    pub fn limit(self, limit: ByteSize) -> Self {
        Self { limit: Some(limit.0), ..self }
    }

    /// Counts the pool's memory against a budget that other pools share.
    pub fn budget(self, budget: &Budget) -> Self {
        Self { budget: Some(budget.clone()), ..self }
    }

    /// The power of two to which every buffer is aligned: 256 by default.
    pub fn alignment(self, alignment: usize) -> Self {
        Self { alignment, ..self }
    }

    /// By default, pages if the source prefers them, there is no domain, and a page is small beside
    /// the limit. Otherwise segments.
    pub fn growth(self, growth: Growth) -> Self {
        Self { growth: Some(growth), ..self }
    }

    /// The least by which the pool grows. By pages it is a power of two, and 2 MiB by default, or
    /// less under a small limit. By segments the default is in proportion to the pool's size.
    pub fn step(self, step: ByteSize) -> Self {
        Self { step: Some(step.0), ..self }
    }

    /// Whether a large request may be backed by pieces of many pages, where the source gains by
    /// that, as CUDA does. On by default.
    ///
    /// Growth then costs a fraction, but a piece goes back only when all of it is idle. Under a limit
    /// or a budget, pieces stay below 1/512 of that, and up to 8 GiB there are none.
    pub fn large_pages(self, large_pages: bool) -> Self {
        Self { large_pages, ..self }
    }

    /// The bytes of dropped buffers that each thread may keep for itself: 4 MiB by default.
    pub fn thread_cache(self, size: ByteSize) -> Self {
        Self { thread_cache: size.0, ..self }
    }

    /// How long to wait for pending streams before a request fails, and when the pool is dropped.
    /// By default a request waits 30 seconds, and the drop 2.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// How long, within its [`patience`](Self::patience), a request waits for memory that tickets or
    /// graphs hold back: 1 second by default. Raise it if other threads complete the tickets. It is
    /// short because the waiting thread may be the one that would.
    pub fn ticket_patience(self, ticket_patience: Duration) -> Self {
        Self { ticket_patience, ..self }
    }

    /// Leaves the fences of plain guards lazy, although the pool [exposes](Self::expose) its memory.
    ///
    /// Such a pool otherwise records an event at the end of each use, so that lending a buffer never
    /// waits for later work. Without that, end the last use with [`finish`](super::UseGuard::finish).
    pub fn lazy_fences(self) -> Self {
        Self { lazy_fences: true, ..self }
    }

    /// Records every allocation and free to a CSV file that `moorage replay` reads. That turns the
    /// thread caches off, and costs each allocation a write.
    ///
    /// The variable `MOORAGE_TRACE` does this for all pools. In its value `%p` stands for the process
    /// id, and pools after the first get their number before the extension, as in `run.1.csv`.
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// Records no trace, whatever `MOORAGE_TRACE` says.
    pub fn no_trace(self) -> Self {
        Self { trace: None, heeds_trace_variable: false, ..self }
    }

    /// Registers all its memory with `domain`, for local access. A refusal fails the allocation.
    pub fn require(self, domain: Arc<dyn Domain>) -> Self {
        Self { domains: self.domains.require(domain), ..self }
    }

    /// As [`require`](Self::require), but a refusal is only noted in
    /// [`Buffer::refusals`](crate::pool::Buffer::refusals).
    pub fn prefer(self, domain: Arc<dyn Domain>) -> Self {
        Self { domains: self.domains.prefer(domain), ..self }
    }

    /// As [`require`](Self::require), and lets peers have `access`.
    ///
    /// # Safety
    ///
    /// A key covers a whole [extent](super::Extent). Peers must touch only the ranges that are on loan to them,
    /// and only until the loan's ticket is completed.
    pub unsafe fn expose(self, domain: Arc<dyn Domain>, access: Access) -> Self {
        // SAFETY: the caller's promise.
        Self { domains: unsafe { self.domains.expose(domain, access) }, ..self }
    }

    /// Lets the pool [sleep](Pool::suspend). It then grows by pages, and keeps track of every use of its
    /// buffers, which costs each a lock.
    pub fn suspendable(self) -> Self {
        Self { suspendable: true, ..self }
    }

    /// Lets other processes of this user [map](crate::share::Import) the bytes of a loan, from its
    /// descriptor. The pool then has a thread, which hands them the memory.
    ///
    /// # Safety
    ///
    /// A mapping has whole pages, or a whole segment. Importers must touch only the ranges that are on
    /// loan to them, and only in the way that the loan allows. A forked child does not have the pool's
    /// host memory, so it must neither take a slice of a buffer nor use one.
    pub unsafe fn shareable(self) -> Self {
        Self { shareable: true, ..self }
    }

    /// Grows by pages that NCCL accepts in `ncclCommRegister` and `ncclCommWindowRegister`: with its
    /// handle types and its granularity. Each buffer starts a page and shares none. For CUDA device
    /// memory.
    pub fn for_nccl(self) -> Self {
        Self { for_nccl: true, ..self }
    }

    /// Replaces the domains given so far with a prepared set.
    pub fn domains(self, domains: Domains) -> Self {
        Self { domains, ..self }
    }

    /// Makes the pool, which holds no memory yet.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::Alignment`] for a setting that is wrong or conflicts with
    /// another, and for a trace file that cannot be written. [`Error::Unsupported`] if the source
    /// cannot grow by pages, be shared or serve NCCL, and the settings need that. [`Error::Refused`] if
    /// a required domain does not take this type of memory.
    pub fn build(mut self) -> Result<Pool> {
        self.check()?;
        if self.suspendable || self.for_nccl {
            let what = if self.for_nccl { "memory for NCCL" } else { "a pool that can sleep" };
            if *self.growth.get_or_insert(Growth::Pages) != Growth::Pages {
                return Err(Error::invalid("growth", format!("{what} grows only by pages")));
            }
        }
        if self.for_nccl {
            self.source = self.source.for_nccl()?;
            let page = self.step.filter(|step| step.is_power_of_two()).max(self.source.page_size());
            self.alignment = self.alignment.max(page.unwrap_or(1));
        } else if self.shareable {
            self.source = self.source.shareable()?;
        }
        let by_pages = self.domains.is_empty() && self.source.prefers_pages() && self.pages_fit();
        let backing = match self.growth {
            Some(Growth::Pages) => self.pages()?,
            None if by_pages => self.pages()?,
            Some(Growth::PassThrough) => self.segments(Sizing::Exact),
            _ => self.segments(self.step.map_or(Sizing::Adaptive, Sizing::AtLeast)),
        };
        Ok(Pool::new(self.open(backing, false)?))
    }

    pub(super) fn check(&self) -> Result<()> {
        check_alignment(self.alignment)?;
        if self.shareable {
            Exporter::check_domains(&self.domains)?;
        }
        self.domains.check(self.source.memory_type())
    }

    pub(super) fn segments(&self, sizing: Sizing) -> Backing {
        let (source, domains) = (Arc::clone(&self.source), self.domains.clone());
        Backing::Segments(Segments::new(source, domains, sizing))
    }

    /// The lower of the limit and the budget's.
    fn ceiling(&self) -> Option<usize> {
        self.limit.into_iter().chain(self.budget.as_ref().map(Budget::limit)).min()
    }

    /// False where the source's page is so large beside the limit that its segments serve better.
    fn pages_fit(&self) -> bool {
        let page = self.source.page_size().filter(|&page| page > self.source.granularity());
        page.zip(self.ceiling()).is_none_or(|(page, ceiling)| {
            ceiling / page >= if page > DEFAULT_PAGE { FEWEST_HUGE_PAGES } else { 1 }
        })
    }

    pub(super) fn pages(&self) -> Result<Backing> {
        let memory = self.source.memory_type();
        let Some(smallest) = self.source.page_size() else {
            // The source's own refusal says why.
            return Err(match self.source.reserve(DEFAULT_PAGE, DEFAULT_PAGE) {
                Err(refusal @ Error::Unsupported(_)) => refusal,
                _ => Error::Unsupported(format!("{memory} memory cannot grow by pages")),
            });
        };
        let ceiling = self.ceiling();
        let page = match self.step {
            Some(step) if step.is_power_of_two() => step,
            Some(step) => return Err(Error::invalid("step", format!("{step} is no power of two"))),
            None => {
                ceiling.map_or(DEFAULT_PAGE, |most| DEFAULT_PAGE.min(1 << (most / 512 + 1).ilog2()))
            }
        };
        let largest_key = self.domains.max_registration(memory).max(1);
        let page = page.min(1 << largest_key.ilog2()).max(smallest);
        let is_registered = !self.domains.is_empty();
        if is_registered {
            self.source.check_pages_take_domains()?;
        }
        let registrar = is_registered.then(|| Registrar::new(self.domains.clone(), memory));
        let paging = Paging::new(Ranges::new(Arc::clone(&self.source), page), registrar);
        if !self.domains.allow_overlap(memory) {
            return Ok(Backing::Segments(Segments::of_pages(paging, self.domains.clone())));
        }
        let large_page = self.source.large_page_size().filter(|_| self.large_pages);
        Ok(Backing::Pages(Pages::new(paging, large_page, ceiling)))
    }

    /// With `keyed`, each buffer knows its segment even if the pool has no domain.
    pub(super) fn open(
        self,
        mut backing: Backing,
        keyed: bool,
    ) -> Result<(Arc<Engine>, Arc<OpenPool>)> {
        let finds_keys = backing.paging().is_some_and(|paging| paging.registrar.is_some());
        let page_under_extents = match &backing {
            Backing::Pages(pages) if finds_keys => Some(pages.page() as usize),
            _ => None,
        };
        let reuses = self.growth != Some(Growth::PassThrough);
        let settings = Settings {
            memory: self.source.memory_type(),
            alignment: self.alignment,
            prompt_fences: (self.domains.exposes() || self.shareable) && !self.lazy_fences,
            exporter: self.shareable.then(|| Exporter::start(&self.source)).transpose()?,
            reuses,
            is_adopted: self.is_adopted,
            has_one_size: self.has_one_size,
            keyed: keyed || !(self.domains.is_empty() || finds_keys),
            finds_keys,
            page_under_extents,
            segments_may_lack_keys: finds_keys && page_under_extents.is_none() && self.suspendable,
            places_plainly: reuses && page_under_extents.is_none(),
            activity: self.suspendable.then(Activity::new),
            thread_cache: self.thread_cache,
            heeds_trace_variable: self.heeds_trace_variable,
            patience: self.patience.unwrap_or(DEFAULT_PATIENCE),
            ticket_patience: self.ticket_patience,
            closing_patience: self.patience.unwrap_or(DEFAULT_CLOSING_PATIENCE),
        };
        let (ceiling, rivals) = self.budget.map(|budget| (budget.ceiling, budget.rivals)).unzip();
        let accounts = Accounts::new(&*self.source, self.limit, ceiling);
        Engine::open(settings, backing, accounts, rivals.unwrap_or_default(), self.trace)
    }
}
