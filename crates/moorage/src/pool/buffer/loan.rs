//! A buffer that a transport or a peer has for a while.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{Buffer, Unfinished};
use crate::error::{Error, Rejected, Result};
use crate::memory::Span;
use crate::region::{Access, Descriptor, Registration};
use crate::stream::{Fence, Ticket, Touch};

/// A buffer that comes back when its [`Ticket`] is completed.
///
/// Dropping it is always safe, as after a timeout or in a cancelled task: the bytes stay mapped,
/// registered and out of use until the ticket is completed, and for good if it is abandoned.
#[derive(Debug)]
#[must_use = "the buffer comes back only through its loan"]
pub struct Loan(Box<Lent>);

#[derive(Debug)]
struct Lent {
    buffer: Buffer,
    descriptor: Descriptor,
    fence: Fence,
}

impl Buffer {
    /// Blocks until all work on the buffer has finished, and lends it out for `access`.
    ///
    /// Remote rights need a domain that the pool [exposes](crate::pool::PoolBuilder::expose) them on.
    /// Give the ticket to whatever learns that the transfer has ended.
    pub fn lend(self, access: Access) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        self.lend_when_idle(access, Unfinished::Await)
    }

    /// As [`lend`](Self::lend), but gives [`Error::Busy`] rather than block.
    pub fn try_lend(self, access: Access) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        self.lend_when_idle(access, Unfinished::Refuse)
    }

    fn lend_when_idle(
        mut self,
        access: Access,
        unfinished: Unfinished,
    ) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        match self.start_loan(access, unfinished) {
            Ok((descriptor, ticket, fence)) => {
                Ok((Loan(Box::new(Lent { buffer: self, descriptor, fence })), ticket))
            }
            Err(cause) => Err(Rejected { value: self, cause }),
        }
    }

    fn start_loan(
        &mut self,
        access: Access,
        unfinished: Unfinished,
    ) -> Result<(Descriptor, Ticket, Fence)> {
        let engine = Arc::clone(&self.lease.engine);
        let is_remote = access != Access::LOCAL && !self.is_empty();
        let exporter = engine.settings().exporter.as_ref().filter(|_| is_remote);
        let mut descriptor = match self.describe(access) {
            Err(_) if exporter.is_some() => Descriptor::keyless(self.span(), access),
            described => described?,
        };
        self.settle(unfinished)?;
        let (ticket, mut fence) = Ticket::new();
        if let Some(exporter) = exporter {
            // SAFETY: the buffer is held until the fence that comes back has passed.
            (descriptor, fence) = unsafe { exporter.offer(descriptor, fence) }?;
        }
        let touch = if access == Access::REMOTE_READ { Touch::Read } else { Touch::Write };
        self.lease.uses.hold_for(touch, fence.clone());
        Ok((descriptor, ticket, fence))
    }

    /// What a peer would need for `access`, without lending. It is for a transfer that you track
    /// yourself, with a [`Ticket`] whose fence you give to [`hold_until`](Self::hold_until).
    pub fn describe(&self, access: Access) -> Result<Descriptor> {
        match self.region() {
            Some(region) => region.describe(self.span(), access),
            None if self.is_empty() || access == Access::LOCAL => {
                Ok(Descriptor::keyless(self.span(), access))
            }
            None => Err(Descriptor::unexposed(access)),
        }
    }
}

impl Loan {
    /// What a peer needs to reach the bytes.
    pub fn descriptor(&self) -> &Descriptor {
        &self.0.descriptor
    }

    /// The bytes, for a local transport.
    pub fn span(&self) -> Span {
        self.0.buffer.span()
    }

    /// As [`Buffer::handle`].
    pub fn handle<R: Registration>(&self) -> Option<&R> {
        self.0.buffer.handle()
    }

    /// How many mappings of it other processes have. A process that has ended has none. The buffer
    /// comes back only once they are gone too.
    pub fn mappings(&self) -> usize {
        let exporter = self.0.buffer.lease.engine.settings().exporter.as_ref();
        exporter.map_or(0, |exporter| exporter.mappings_of(self.descriptor()))
    }

    /// Whether the ticket is completed. [`Error::Abandoned`] if it never will be.
    pub fn poll(&self) -> Result<bool> {
        self.0.fence.poll()
    }

    /// Blocks until the ticket is completed or abandoned.
    pub fn wait(self) -> Result<Buffer> {
        self.0.fence.wait()?;
        Ok(self.into_buffer())
    }

    /// As [`wait`](Self::wait), but hands the loan back with [`Error::Timeout`] or
    /// [`Error::Abandoned`].
    pub fn wait_timeout(self, timeout: Duration) -> Result<Buffer, Rejected<Loan>> {
        let cause = match self.0.fence.wait_timeout(timeout) {
            Ok(true) => return Ok(self.into_buffer()),
            Ok(false) => Error::Timeout { what: "a loan's ticket", after: timeout },
            Err(cause) => cause,
        };
        Err(Rejected { value: self, cause })
    }

    fn into_buffer(self) -> Buffer {
        self.0.buffer
    }
}

/// An awaited [`Loan`]. It runs on any executor, and may be cancelled at any time.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct LoanFuture(Option<Loan>);

impl IntoFuture for Loan {
    type Output = Result<Buffer>;
    type IntoFuture = LoanFuture;

    fn into_future(self) -> LoanFuture {
        LoanFuture(Some(self))
    }
}

impl Future for LoanFuture {
    type Output = Result<Buffer>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Some(loan) = self.0.take() else {
            return Poll::Ready(Err(Error::invalid("future", "it has already finished")));
        };
        if loan.poll()? {
            return Poll::Ready(Ok(loan.into_buffer()));
        }
        loan.0.fence.wake_on_change(context.waker());
        self.0 = Some(loan);
        Poll::Pending
    }
}
