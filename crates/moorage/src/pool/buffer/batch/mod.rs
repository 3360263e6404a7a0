//! The buffers of one request, which are guarded, copied, lent or moved together.

mod copy;
mod guard;
mod loan;
mod transfer;

use std::borrow::Borrow;

pub use self::guard::{BatchGuard, OpenBatchUse};
pub use self::loan::{BatchLoan, BatchLoanFuture};
use super::{Buffer, await_all};
use crate::error::Result;
use crate::memory::Span;
use crate::stream::{FenceSet, Stream, Touch};

/// Borrowed buffers, in order, each to be read or to be written. They may be of any pools and sizes.
///
/// What a batch does costs the driver or the transport as much as it would for one buffer. Its own
/// work is linear in the buffers.
///
/// ```
/// use moorage::{Batch, Buffer, Kind, backend::sim::Sim, pool::BlockPool};
///
/// let gpu = Sim::new();
/// let (pool, stream) = (BlockPool::builder(gpu.source(Kind::Device)?, 4096).build()?, gpu.stream()?);
/// let prefix = [pool.acquire()?.freeze(), pool.acquire()?.freeze()];
/// let mut blocks = [pool.acquire()?, pool.acquire()?];
/// let step = Batch::new().read(&prefix).write(&mut blocks).use_on(&stream)?;
/// assert_eq!(step.spans().len(), 4);
/// gpu.enqueue(&stream, || ())?; // A kernel, which gets those addresses.
/// step.finish()?.wait()?;
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use = "a batch does nothing by itself"]
pub struct Batch<'a>(Vec<Member<'a>>);

#[derive(Debug)]
enum Member<'a> {
    Read(&'a Buffer),
    Write(&'a mut Buffer),
}

impl Member<'_> {
    #[inline]
    fn buffer(&self) -> &Buffer {
        match self {
            Self::Read(buffer) => buffer,
            Self::Write(buffer) => buffer,
        }
    }

    #[inline]
    fn touch(&self) -> Touch {
        match self {
            Self::Read(_) => Touch::Read,
            Self::Write(_) => Touch::Write,
        }
    }
}

impl<'a> Batch<'a> {
    /// A batch with no buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds [`Buffer`]s or [`Frozen`](super::Frozen) ones that will only be read.
    pub fn read<B: Borrow<Buffer> + 'a>(
        mut self,
        buffers: impl IntoIterator<Item = &'a B>,
    ) -> Self {
        self.0.extend(buffers.into_iter().map(|buffer| Member::Read(buffer.borrow())));
        self
    }

    /// Adds buffers that may be read and written.
    pub fn write(mut self, buffers: impl IntoIterator<Item = &'a mut Buffer>) -> Self {
        self.0.extend(buffers.into_iter().map(Member::Write));
        self
    }

    /// How many buffers it has.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has no buffers.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits, as a task that sleeps, for the earlier work that stands in its way: all work on the
    /// buffers that it writes, and the writes to the others. Its next call then does not block,
    /// unless a graph that has one of them is launched first.
    pub async fn ready(mut self) -> Result<Self> {
        await_all(|fences| self.add_earlier_work_to(fences, None)).await.map(|()| self)
    }

    /// That earlier work, for a caller that must not keep the buffers borrowed while it waits.
    pub fn earlier_work(mut self) -> Result<FenceSet> {
        let mut fences = FenceSet::default();
        self.add_earlier_work_to(&mut fences, None).map(|()| fences)
    }

    /// Adds the fences that it must follow, on `stream` or else on the CPU.
    pub(crate) fn add_earlier_work_to(
        &mut self,
        all: &mut FenceSet,
        stream: Option<&Stream>,
    ) -> Result<()> {
        self.0.iter_mut().try_for_each(|member| match member {
            Member::Read(buffer) => buffer.lease.uses.add_writes_to(all, stream),
            Member::Write(buffer) => buffer.lease.uses.add_all_to(all, stream),
        })
    }

    /// Where its buffers lie, in order.
    pub fn spans(&self) -> Vec<Span> {
        self.0.iter().map(|member| member.buffer().span()).collect()
    }

    /// The place of the first buffer that it may only read.
    pub(crate) fn first_read(&self) -> Option<usize> {
        self.0.iter().position(|member| member.touch() == Touch::Read)
    }
}
