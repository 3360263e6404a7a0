//! A buffer that a transport or a peer has for a while.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::keys::Term;
use super::{Buffer, Unfinished};
use crate::error::{Error, Rejected, Result};
use crate::memory::Span;
use crate::region::{Access, Descriptor, Registration};
use crate::share::Exporter;
use crate::stream::{Activity, Fence, Ticket, Touch};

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
    /// Whether the buffer had given out its keys before, so that they must outlast the loan.
    had_given_keys: bool,
}

impl Buffer {
    /// Blocks until all work on the buffer has finished, and lends it out for `access`.
    ///
    /// Remote rights need a domain that the pool [exposes](crate::pool::PoolBuilder::expose) them on, or
    /// a [shareable](crate::pool::PoolBuilder::shareable) pool. Give the ticket to whatever learns that
    /// the transfer has ended.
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
        let had_given_keys = self.has_given_keys();
        match self.start_loan(access, unfinished) {
            Ok((descriptor, ticket, fence)) => {
                let lent = Lent { buffer: self, descriptor, fence, had_given_keys };
                Ok((Loan(Box::new(lent)), ticket))
            }
            Err(cause) => Err(Rejected { value: self.after_loan(had_given_keys), cause }),
        }
    }

    fn start_loan(
        &mut self,
        access: Access,
        unfinished: Unfinished,
    ) -> Result<(Descriptor, Ticket, Fence)> {
        // This keeps the pool awake until the loan's fence does.
        let starting = self.activity().map(Activity::enter).transpose()?;
        let is_shared = self.exporter().is_some() && access != Access::LOCAL && !self.is_empty();
        let mut descriptor = match self.describe_for(Term::Loan, access) {
            Err(cause) if is_shared && cause == Descriptor::unexposed(access) => {
                self.describe_for(Term::Loan, Access::LOCAL)?.with_access(access)
            }
            described => described?,
        };
        self.settle(unfinished)?;
        let (ticket, mut fence) = Ticket::new();
        if let Some(exporter) = self.exporter().filter(|_| is_shared) {
            // SAFETY: the buffer is held until the fence that comes back has passed.
            (descriptor, fence) = unsafe { exporter.offer(descriptor, fence) }?;
        }
        let touch = if access == Access::REMOTE_READ { Touch::Read } else { Touch::Write };
        self.lease.uses.hold_for(touch, fence.clone());
        starting.into_iter().for_each(|starting| starting.leave(fence.clone()));
        Ok((descriptor, ticket, fence))
    }

    fn after_loan(mut self, had_given_keys: bool) -> Self {
        if !had_given_keys {
            self.lease.take_back_keys();
        }
        self
    }

    fn exporter(&self) -> Option<&Exporter> {
        self.lease.engine.settings().exporter.as_ref()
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

    /// As [`Buffer::handle`], with a key that lasts as long as the loan.
    pub fn handle<R: Registration>(&self) -> Option<&R> {
        self.0.buffer.region(Term::Loan)?.handle()
    }

    /// How many mappings of it other processes have. A process that has ended has none. The buffer
    /// comes back only once they are gone too.
    pub fn mappings(&self) -> usize {
        self.0.buffer.exporter().map_or(0, |exporter| exporter.mappings_of(self.descriptor()))
    }

    /// Whether the ticket is completed and no [mapping](Self::mappings) is left. [`Error::Abandoned`] if
    /// that will never be.
    pub fn poll(&self) -> Result<bool> {
        self.0.fence.poll()
    }

    /// Blocks until the ticket is completed and no [mapping](Self::mappings) is left, or the ticket is
    /// abandoned.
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
        self.0.buffer.after_loan(self.0.had_given_keys)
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
