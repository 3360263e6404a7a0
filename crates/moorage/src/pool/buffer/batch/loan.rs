//! One loan and one ticket for all the buffers of a request.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Batch, Member};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::pool::buffer::lending::{Lending, outcome_of_loan};
use crate::pool::buffer::{Buffer, Unfinished};
use crate::pool::heap::run_of_span;
use crate::region::{Access, ListBuilder, ListDescriptor};
use crate::stream::{Fence, FenceFuture, FenceSet, Ticket, Touch};

/// A [`Batch`] that a transport or a peer has until one [`Ticket`] is completed. Wait for it, or await
/// it on any executor.
///
/// Dropping it is always safe, as in a cancelled task, and gives the buffers back to their owner. They
/// keep the ticket's fence, so whatever conflicts with the loan still waits for it, and so does reuse.
#[derive(Debug)]
#[must_use = "it has the descriptor, and says when the loan is over"]
pub struct BatchLoan<'a> {
    list: ListDescriptor,
    fence: Fence,
    buffers: PhantomData<&'a mut Buffer>,
}

impl<'a> Batch<'a> {
    /// Blocks until it is [`ready`](Self::ready), and lends it out for `access`.
    ///
    /// Streams and other loans may go on reading the buffers that it reads. The loan has the others to
    /// itself, whatever `access` is.
    ///
    /// Remote rights need a domain that each pool [exposes](crate::pool::PoolBuilder::expose) them on:
    /// a list cannot be [imported](crate::share::Import).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `access` lets peers write a buffer that the batch only reads. After any
    /// error, nothing is on loan.
    pub fn lend(self, access: Access) -> Result<(BatchLoan<'a>, Ticket)> {
        self.lend_when_ready(access, Unfinished::Await)
    }

    /// As [`lend`](Self::lend), but gives [`Error::Busy`] rather than block.
    pub fn try_lend(self, access: Access) -> Result<(BatchLoan<'a>, Ticket)> {
        self.lend_when_ready(access, Unfinished::Refuse)
    }

    /// As [`lend`](Self::lend), but a task sleeps until the batch is ready.
    pub async fn lend_async(self, access: Access) -> Result<(BatchLoan<'a>, Ticket)> {
        self.ready().await?.lend(access)
    }

    fn lend_when_ready(
        mut self,
        access: Access,
        unfinished: Unfinished,
    ) -> Result<(BatchLoan<'a>, Ticket)> {
        if !Access::REMOTE_READ.contains(access)
            && let Some(at) = self.first_read()
        {
            let reason = format!("the batch only reads buffer {at}, so it cannot give {access}");
            return Err(Error::invalid("access", reason));
        }
        let mut lending = Lending::new(bytes_of(&self.0));
        let list = self.describe(access, &mut lending)?;
        let (fence, mut earlier) = (lending.fence().clone(), FenceSet::default());
        // A failure from here on completes the ticket, so that it holds nothing.
        for member in &mut self.0 {
            match member {
                Member::Read(buffer) => buffer.lease.uses.hold_read(&fence, &mut earlier)?,
                Member::Write(buffer) => {
                    buffer.lease.uses.add_all_to(&mut earlier, None)?;
                    buffer.lease.uses.hold_loan(Touch::Write, fence.clone(), &mut earlier)?;
                }
            }
        }
        unfinished.settle_all(&earlier)?;
        let pool_of = |member: &Member| Arc::as_ptr(&member.buffer().lease.engine);
        for run in self.0.chunk_by(|a, b| pool_of(a) == pool_of(b)) {
            run[0].buffer().lease.engine.note_loan(&fence, &fence, bytes_of(run));
        }
        let ticket = lending.begin(&fence);
        Ok((BatchLoan { list, fence, buffers: PhantomData }, ticket))
    }

    /// Asks for keys once for each registration, and not for each buffer.
    fn describe(&self, access: Access, lending: &mut Lending) -> Result<ListDescriptor> {
        let mut list = ListBuilder::new(access, self.len())?;
        let (mut groups, mut reaches) = (BTreeMap::new(), Reaches::default());
        for buffer in self.0.iter().map(Member::buffer) {
            let (pool, span) = (Arc::as_ptr(&buffer.lease.engine).addr(), buffer.span());
            if let Some(group) = reaches.around(pool, span) {
                list.push(group, span);
                continue;
            }
            lending.enter(buffer)?;
            let (keys, reach) = buffer.describe_until(lending.fence(), access)?;
            // An empty buffer has no key, so its group must not come to span any bytes.
            let group = groups
                .entry((pool, keys.generation(), buffer.is_empty().then_some(span.address)))
                .and_modify(|&mut group| list.push(group, span))
                .or_insert_with(|| list.push_first(keys));
            reach.into_iter().for_each(|reach| reaches.insert(pool, reach, *group));
        }
        Ok(list.finish())
    }
}

fn bytes_of(members: &[Member]) -> usize {
    members.iter().map(|member| member.buffer().len()).fold(0, usize::saturating_add)
}

/// The addresses that the groups of a list reach.
#[derive(Default)]
struct Reaches {
    /// The end and the group of each, by pool and start.
    all: BTreeMap<(usize, u64), (u64, usize)>,
    latest: Option<(usize, Range<u64>, usize)>,
}

impl Reaches {
    /// A group that reaches `span`. Where keys overlap, it may miss one.
    #[inline]
    fn around(&mut self, pool: usize, span: Span) -> Option<usize> {
        let run = run_of_span(span);
        let serves = |(of, reach, _): &(usize, Range<u64>, usize)| {
            *of == pool && reach.start <= run.start && run.end <= reach.end
        };
        if !self.latest.as_ref().is_some_and(serves) {
            let below = self.all.range(..=(pool, run.start)).next_back();
            let below = below.map(|(&(of, start), &(end, group))| (of, start..end, group));
            self.latest = below.filter(serves);
        }
        self.latest.as_ref().map(|&(_, _, group)| group)
    }

    fn insert(&mut self, pool: usize, reach: Range<u64>, group: usize) {
        self.all.insert((pool, reach.start), (reach.end, group));
    }
}

impl BatchLoan<'_> {
    /// What a peer needs to reach the buffers.
    pub fn descriptor(&self) -> &ListDescriptor {
        &self.list
    }

    /// The bytes of each buffer, in order, for a local transport. That may write only those that were
    /// added with [`write`](Batch::write).
    pub fn spans(&self) -> impl ExactSizeIterator<Item = Span> {
        self.list.local_spans()
    }

    /// The same loan, which no longer borrows the buffers. Using them too early then blocks, where the
    /// compiler would have refused.
    pub fn detach(self) -> BatchLoan<'static> {
        BatchLoan { list: self.list, fence: self.fence, buffers: PhantomData }
    }

    /// Whether the ticket is completed.
    ///
    /// # Errors
    ///
    /// [`Error::Abandoned`] if that will never be. [`Error::Recalled`] if its peer was recalled: the
    /// buffers are then fit for use, but the transfer may have been cut short.
    pub fn poll(&self) -> Result<bool> {
        self.outcome(self.fence.poll()?)
    }

    /// Blocks until the ticket is completed. It fails as [`poll`](Self::poll) does.
    pub fn wait(self) -> Result<()> {
        self.fence.wait()?;
        self.outcome(true).map(drop)
    }

    /// As [`wait`](Self::wait), but after `timeout` it fails with [`Error::Timeout`], and the loan goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        let late = Error::Timeout { what: "a loan", after: timeout };
        self.outcome(self.fence.wait_timeout(timeout)?)?.then_some(()).ok_or(late)
    }

    /// As [`wait`](Self::wait), but a task sleeps until then. If it is cancelled, the loan is still yours.
    pub async fn wait_async(&self) -> Result<()> {
        (&self.fence).await?;
        self.outcome(true).map(drop)
    }

    fn outcome(&self, has_ended: bool) -> Result<bool> {
        outcome_of_loan(&self.fence, has_ended)
    }
}

/// An awaited [`BatchLoan`]. It may be cancelled at any time.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct BatchLoanFuture<'a> {
    loan: BatchLoan<'a>,
    end: FenceFuture,
}

impl<'a> IntoFuture for BatchLoan<'a> {
    type Output = Result<()>;
    type IntoFuture = BatchLoanFuture<'a>;

    fn into_future(self) -> Self::IntoFuture {
        BatchLoanFuture { end: self.fence.clone().into_future(), loan: self }
    }
}

impl Future for BatchLoanFuture<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let ended = Pin::new(&mut self.end).poll(context);
        ended.map(|ended| ended.and_then(|()| self.loan.outcome(true)).map(drop))
    }
}
