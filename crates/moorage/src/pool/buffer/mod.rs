//! A block of a pool, with its owner's access to the bytes.

mod batch;
mod copy;
mod frozen;
mod guards;
mod import;
mod keys;
mod lending;
mod loan;
mod parts;
mod range_loan;

use std::fmt;
use std::sync::Arc;

pub use self::batch::{Batch, BatchGuard, BatchLoan, BatchLoanFuture, OpenBatchUse};
pub use self::frozen::Frozen;
pub use self::guards::{ReadGuard, UseGuard};
pub use self::loan::{Loan, LoanFuture};
pub use self::range_loan::RangeLending;
use super::engine::Leased;
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType, Span};
use crate::stream::{Activity, Fence, FenceSet, Stream, Touch};

/// Bytes from a pool, together with the work that may still touch them.
///
/// Drop it at any time, on any thread: that never blocks and never calls a driver, and the bytes
/// are not reused before that work has finished.
///
/// It is laid out as one pointer that is never null, so a binding can use that as its handle.
#[repr(transparent)]
pub struct Buffer {
    pub(super) lease: Leased,
}

/// What to do about work that has not finished.
#[derive(Clone, Copy)]
enum Unfinished {
    Await,
    Refuse,
}

impl Unfinished {
    fn settle(self, fence: &Fence) -> Result<()> {
        match self {
            Self::Await => fence.wait(),
            Self::Refuse if fence.poll()? => Ok(()),
            Self::Refuse => Err(Error::Busy("unfinished work on the buffer")),
        }
    }

    fn settle_all(self, fences: &FenceSet) -> Result<()> {
        fences.unfinished().try_for_each(|fence| self.settle(&fence))
    }
}

/// Awaits the fences that `find` adds, until it adds none: graphs may be launched while the task sleeps.
async fn await_all(mut find: impl FnMut(&mut FenceSet) -> Result<()>) -> Result<()> {
    let mut fences = FenceSet::default();
    loop {
        find(&mut fences)?;
        if fences.next_unfinished().is_none() {
            return Ok(());
        }
        // Each lazy fence gets its event now, and not behind what its stream is given meanwhile.
        fences.unfinished().try_for_each(|fence| fence.poll().map(drop))?;
        while let Some(fence) = fences.next_unfinished() {
            fence.await?;
        }
    }
}

impl Buffer {
    #[inline(always)]
    pub(super) fn new(lease: Leased) -> Self {
        Self { lease }
    }

    /// `len` more bytes from its pool, for an owner that must not keep a handle, because dropping the
    /// last handle blocks.
    pub(crate) fn alloc_beside(&self, len: usize, alignment: usize, on: &Stream) -> Result<Self> {
        on.check()?;
        let engine = &self.lease.engine;
        if engine.settings().has_one_size {
            let reason = "a block, adopted memory and an import have no pool of other sizes";
            return Err(Error::Unsupported(reason.into()));
        }
        let unit_shift = engine.settings().alignment.ilog2();
        engine.alloc(len, alignment, Some(&on.timeline), unit_shift).map(Self::new)
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> usize {
        self.lease.len
    }

    /// Whether it has no bytes. Its address is then aligned, but points at nothing.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it starts. To hand the address to a kernel, see [`use_on`](Self::use_on).
    #[inline]
    pub fn address(&self) -> Address {
        self.lease.address
    }

    /// Where it lives.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.lease.engine.settings().memory
    }

    /// Its address, length and memory type.
    #[inline]
    pub fn span(&self) -> Span {
        Span { address: self.address(), len: self.len(), memory: self.memory_type() }
    }

    /// Its bytes, once all work that may write them has finished. Blocks until then.
    ///
    /// # Errors
    ///
    /// [`Error::NotCpuAccessible`] for device memory, which [`download`](Self::download) can copy out,
    /// and [`Error::Suspended`] while the pool sleeps. Otherwise as for [`wait`](Self::wait).
    pub fn as_slice(&self) -> Result<&[u8]> {
        self.bytes(Unfinished::Await)
    }

    /// As [`as_slice`](Self::as_slice), but gives [`Error::Busy`] rather than block.
    pub fn try_as_slice(&self) -> Result<&[u8]> {
        self.bytes(Unfinished::Refuse)
    }

    /// As [`as_slice`](Self::as_slice), but a task sleeps until then.
    pub async fn as_slice_async(&self) -> Result<&[u8]> {
        self.check_cpu_access()?;
        self.await_writes().await?;
        self.as_slice()
    }

    async fn await_writes(&self) -> Result<()> {
        await_all(|writes| self.lease.uses.add_writes_to(writes, None)).await
    }

    /// Its bytes, once all work on them has finished. Blocks until then.
    ///
    /// # Errors
    ///
    /// Those of [`as_slice`](Self::as_slice). [`Error::Invalid`] if it is a graph's temporary whose
    /// bytes each launch would overwrite: allocate it before the capture, or as a
    /// [lasting](super::Request::lasting) buffer.
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.bytes_mut(Unfinished::Await)
    }

    /// As [`as_mut_slice`](Self::as_mut_slice), but gives [`Error::Busy`] rather than block.
    pub fn try_as_mut_slice(&mut self) -> Result<&mut [u8]> {
        self.bytes_mut(Unfinished::Refuse)
    }

    fn bytes(&self, unfinished: Unfinished) -> Result<&[u8]> {
        self.check_cpu_access()?;
        self.lease.uses.settle_writes(|fence| unfinished.settle(fence))?;
        // SAFETY: the CPU can reach the bytes, and its source initialised them. No writer is left. A new
        // one needs `&mut self`, or is a range loan or a launch, whose callers promise to keep off slices.
        Ok(unsafe { std::slice::from_raw_parts(self.address().as_ptr(), self.len()) })
    }

    fn bytes_mut(&mut self, unfinished: Unfinished) -> Result<&mut [u8]> {
        self.check_cpu_access()?;
        self.settle(unfinished)?;
        self.lease.uses.write_by_cpu()?;
        // SAFETY: the CPU can reach the bytes, and its source initialised them. No work is left,
        // and new work needs `self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address().as_ptr(), self.len()) })
    }

    fn check_cpu_access(&self) -> Result<()> {
        // A forked child has none of a shareable pool's pages.
        if self.lease.engine.settings().exporter.is_some() {
            self.lease.engine.check_here()?;
        }
        match self.memory_type() {
            memory if memory.is_cpu_accessible() => self.lease.engine.check_awake(),
            memory => Err(Error::NotCpuAccessible(memory)),
        }
    }

    #[inline]
    fn settle(&mut self, unfinished: Unfinished) -> Result<()> {
        self.lease.uses.settle_all(|fence| unfinished.settle(fence))
    }

    /// Whether it is behind a fence that will never pass.
    pub(crate) fn has_failed(&self) -> bool {
        self.lease.uses.has_failed()
    }

    /// Whether a graph that has it may still be launched, or be running.
    pub(crate) fn is_in_graph(&self) -> bool {
        self.lease.uses.is_in_graph()
    }

    /// Every fence that must pass before its bytes get a new owner.
    pub(crate) fn fences(&mut self) -> FenceSet {
        self.lease.uses.all_fences()
    }

    /// Keeps its bytes from a new owner until `fence` has passed. It is about to be dropped, so unlike
    /// [`hold_until`](Self::hold_until) this holds up no graph's launch.
    pub(crate) fn hold_reuse_until(&mut self, fence: Fence) {
        // A graph's fence holds back reuse, but not sleep.
        if fence.point().is_some_and(|point| point.timeline.membership.is_none()) {
            self.activity().inspect(|activity| activity.note(fence.clone()));
        }
        self.lease.uses.hold(fence);
    }

    /// Drops it, and keeps its bytes from a new owner until `fences` have passed too. Unlike after
    /// [`hold_until`](Self::hold_until), a graph's temporary can then serve the later graphs of its pool.
    pub fn drop_after(mut self, fences: impl IntoIterator<Item = Fence>) {
        for fence in fences {
            // Unlike the ticket of a graph, a transfer's keeps the pool awake.
            self.activity().filter(|_| fence.is_ticket()).inspect(|it| it.note(fence.clone()));
            self.hold_reuse_until(fence);
        }
    }

    /// Where its work is reported, if its pool can sleep.
    #[inline(always)]
    fn activity(&self) -> Option<&Arc<Activity>> {
        self.lease.engine.settings().activity.as_ref()
    }

    /// Blocks until all work on it has finished.
    ///
    /// # Errors
    ///
    /// [`Error::Abandoned`] if a ticket that holds it was dropped uncompleted, which is for good.
    /// [`Error::Busy`] while one of its graphs has an open launch guard, or while a capture keeps its
    /// earlier work from getting an event. Try again once that has ended.
    pub fn wait(&mut self) -> Result<()> {
        self.settle(Unfinished::Await)
    }

    /// As [`wait`](Self::wait), but a task sleeps until then.
    pub async fn wait_async(&mut self) -> Result<()> {
        await_all(|work| self.lease.uses.add_all_to(work, None)).await
    }

    /// Notes work that Moorage did not see and that ends with `fence`. Later uses, and reuse, come
    /// after it.
    pub fn hold_until(&mut self, fence: Fence) {
        self.activity().inspect(|activity| activity.note(fence.clone()));
        self.lease.uses.hold_for(Touch::Write, fence);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Buffer").field(&self.span()).finish()
    }
}
