//! A pool's options, and the checks on them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::error::{Error, Result, check_alignment, round_up};
use crate::memory::Source;
use crate::pool::budget::Budget;
use crate::pool::cache::Caches;
use crate::pool::engine::trace::Recorder;
use crate::pool::engine::{Backing, Shared};
use crate::pool::growth::accounts::Ledger;
use crate::pool::growth::pages::Pages;
use crate::pool::growth::reservation::Reserved;
use crate::pool::growth::segments::{Segments, Sizing};
use crate::pool::heap::Heap;
use crate::pool::pool::Pool;
use crate::process::Origin;
use crate::region::{Access, Domain, Domains};
use crate::size::ByteSize;
use crate::sync::CallLock;
use crate::sync::spin::SpinLock;

const DEFAULT_PAGE: usize = 2 << 20;
/// Addresses reserved for each byte that a pool may commit. Holes cost only these.
const ADDRESS_SLACK: usize = 4;
const UNKNOWN_CAPACITY: usize = 256 << 30;

/// How a pool gets more memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Growth {
    /// One address range, committed on demand. Any free page can be given back, so fragmentation
    /// costs addresses and not memory. It cannot be registered.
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
    pub(in crate::pool) source: Arc<dyn Source>,
    pub(in crate::pool) domains: Domains,
    pub(in crate::pool) alignment: usize,
    growth: Option<Growth>,
    step: Option<usize>,
    limit: Option<usize>,
    budget: Option<Budget>,
    thread_cache: usize,
    patience: Duration,
    trace: Option<PathBuf>,
}

impl PoolBuilder {
    pub(in crate::pool) fn new(source: Arc<dyn Source>) -> Self {
        Self {
            source,
            domains: Domains::new(),
            alignment: 256,
            growth: None,
            step: None,
            limit: None,
            budget: None,
            thread_cache: 4 << 20,
            patience: Duration::from_secs(2),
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

    /// By default, pages if the source prefers them and there is no domain, or else segments.
    pub fn growth(self, growth: Growth) -> Self {
        Self { growth: Some(growth), ..self }
    }

    /// The least by which the pool grows. By pages it is a power of two, and 2 MiB by default, or
    /// less under a small limit. By segments the default is in proportion to the pool's size.
    pub fn step(self, step: ByteSize) -> Self {
        Self { step: Some(step.0), ..self }
    }

    /// The bytes of dropped buffers that each thread may keep for itself: 4 MiB by default.
    pub fn thread_cache(self, size: ByteSize) -> Self {
        Self { thread_cache: size.0, ..self }
    }

    /// How long to wait for pending streams before a request fails, and when the pool is dropped:
    /// 2 seconds by default.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Records every allocation and free to a CSV file that `moorage replay` reads. That turns the
    /// thread caches off, and costs each allocation a write.
    ///
    /// The variable `MOORAGE_TRACE` does this for all pools. In its value `%p` stands for the process
    /// id, and pools after the first get their number before the extension, as in `run.1.csv`.
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// Registers every segment with `domain`, for local access. A refusal fails the allocation.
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
    /// A key covers a whole segment. Peers must touch only the ranges that are on loan to them,
    /// and only until the loan's ticket is completed.
    pub unsafe fn expose(self, domain: Arc<dyn Domain>, access: Access) -> Self {
        // SAFETY: the caller's promise.
        Self { domains: unsafe { self.domains.expose(domain, access) }, ..self }
    }

    /// Replaces the domains given so far with a prepared set.
    pub fn domains(self, domains: Domains) -> Self {
        Self { domains, ..self }
    }

    /// Makes the pool, which holds no memory yet.
    pub fn build(self) -> Result<Pool> {
        self.check()?;
        let by_pages = self.domains.is_empty() && self.source.prefers_pages();
        let backing = match self.growth {
            Some(Growth::Pages) => Backing::Pages(self.reserve_pages()?),
            None if by_pages => Backing::Pages(self.reserve_pages()?),
            Some(Growth::PassThrough) => self.segments(Sizing::Exact),
            _ => self.segments(self.step.map_or(Sizing::Adaptive, Sizing::AtLeast)),
        };
        Ok(Pool::open(self.assemble(backing)?))
    }

    pub(in crate::pool) fn check(&self) -> Result<()> {
        check_alignment(self.alignment)?;
        self.domains.check(self.source.memory_type())
    }

    pub(in crate::pool) fn segments(&self, sizing: Sizing) -> Backing {
        let (source, domains) = (Arc::clone(&self.source), self.domains.clone());
        Backing::Segments(Segments { source, domains, sizing })
    }

    fn reserve_pages(&self) -> Result<Pages> {
        let memory = self.source.memory_type();
        if !self.domains.is_empty() {
            return Err(Error::Unsupported("a pool with a domain cannot grow by pages".into()));
        }
        let Some(smallest) = self.source.page_size() else {
            return Err(Error::Unsupported(format!("{memory} memory cannot grow by pages")));
        };
        let ceiling = self.limit.into_iter().chain(self.budget.as_ref().map(Budget::limit)).min();
        let page = match self.step {
            Some(step) if step.is_power_of_two() => step,
            Some(step) => return Err(Error::invalid("step", format!("{step} is no power of two"))),
            None => {
                ceiling.map_or(DEFAULT_PAGE, |most| DEFAULT_PAGE.min(1 << (most / 512 + 1).ilog2()))
            }
        };
        let page = page.max(smallest);
        let capacity = self.source.capacity().unwrap_or(UNKNOWN_CAPACITY);
        let most = ceiling.map_or(capacity, |ceiling| ceiling.min(capacity));
        let mut size = round_up(most.saturating_mul(ADDRESS_SLACK).clamp(1 << 30, 1 << 44), page)?;
        // A process may have a limit on its addresses, as under `ulimit -v` or valgrind.
        loop {
            match Reserved::new(&self.source, size, page) {
                Err(cause) if cause.is_exhaustion() && size > page => {
                    size = round_up(size / 2, page)?
                }
                reserved => return reserved.map(|range| Pages::new(range, size, page)),
            }
        }
    }

    pub(in crate::pool) fn assemble(self, backing: Backing) -> Result<Arc<Shared>> {
        let base = if let Backing::Pages(pages) = &backing { pages.base() } else { 0 };
        let trace = self.trace.or_else(Recorder::path_from_environment);
        let recorder = trace.as_deref().map(Recorder::create).transpose()?;
        let mut heap = Heap::new(base, !self.domains.is_empty());
        heap.journal = recorder.as_ref().map(|_| Vec::new());
        Ok(Arc::new(Shared {
            alignment: self.alignment,
            memory: self.source.memory_type(),
            reuses: self.growth != Some(Growth::PassThrough),
            caches: Caches::new(if recorder.is_some() { 0 } else { self.thread_cache }),
            heap: SpinLock::new(heap),
            recorder: recorder.map(Mutex::new),
            backing: CallLock::new(backing),
            ledger: Ledger { limit: self.limit, budget: self.budget, ..Ledger::default() },
            patience: self.patience,
            origin: Origin::here(),
            closed: false.into(),
        }))
    }
}
