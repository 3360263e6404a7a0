//! A buffer that a transport or a peer has for a while.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use super::keys::Term;
use super::lending::{Lending, outcome_of_loan};
use super::{Buffer, Unfinished};
use crate::error::{Error, Rejected, Result};
use crate::memory::Span;
use crate::region::{Access, Descriptor, DomainId, Domains, Region, Registration};
use crate::stream::{Fence, FenceFuture, FenceSet, Ticket, Touch};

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
    ticket: Fence,
    /// Where the loan ends: with its ticket, and with its mappings in other processes.
    fence: Fence,
    /// Whether the buffer had given out its keys before, so that they must outlast the loan.
    had_given_keys: bool,
}

impl Buffer {
    /// Blocks until all work on the buffer has finished, and lends it out for `access`. To lend it
    /// while kernels still read it, [`freeze`](Self::freeze) it.
    ///
    /// Remote rights need a domain that the pool [exposes](crate::pool::PoolBuilder::expose) them on, or
    /// a [shareable](crate::pool::PoolBuilder::shareable) pool. Give the ticket to whatever learns that
    /// the transfer has ended.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the pool cannot give those remote rights, [`Error::Suspended`] while it
    /// sleeps, and those of [`wait`](Self::wait). The buffer comes back in the [`Rejected`], and
    /// nothing is on loan.
    pub fn lend(self, access: Access) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        self.lend_when_idle(access, Unfinished::Await)
    }

    /// As [`lend`](Self::lend), but gives [`Error::Busy`] rather than block.
    pub fn try_lend(self, access: Access) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        self.lend_when_idle(access, Unfinished::Refuse)
    }

    /// As [`lend`](Self::lend), but a task sleeps until the work has finished. Cancelling it drops the
    /// buffer; to keep that, await [`wait_async`](Self::wait_async) and then lend.
    pub async fn lend_async(mut self, access: Access) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        match self.wait_async().await {
            Ok(()) => self.lend(access),
            Err(cause) => Err(Rejected { value: self, cause }),
        }
    }

    fn lend_when_idle(
        mut self,
        access: Access,
        unfinished: Unfinished,
    ) -> Result<(Loan, Ticket), Rejected<Buffer>> {
        let (had_given_keys, mut lending) = (self.has_given_keys(), Lending::new(self.len()));
        match self.start_loan(access, unfinished, &mut lending) {
            Ok((descriptor, fence)) => {
                let (ticket, handed_out) = (lending.fence().clone(), lending.begin(&fence));
                let lent = Lent { buffer: self, descriptor, ticket, fence, had_given_keys };
                Ok((Loan(Box::new(lent)), handed_out))
            }
            Err(cause) => Err(Rejected { value: self.after_loan(had_given_keys), cause }),
        }
    }

    /// Returns the descriptor, and the fence at which the loan ends.
    fn start_loan(
        &mut self,
        access: Access,
        unfinished: Unfinished,
        lending: &mut Lending,
    ) -> Result<(Descriptor, Fence)> {
        lending.enter(self)?;
        let descriptor = self.describe_loan(access, |it| self.describe_for(Term::Loan, it))?;
        let touch = if access == Access::REMOTE_READ { Touch::Read } else { Touch::Write };
        self.settle(unfinished)?;
        // SAFETY: the buffer is held until that fence has passed, or else nobody learns of the offer.
        let (descriptor, fence) = unsafe { self.offer(descriptor, lending.fence()) }?;
        // A graph may have been launched since the wait above began.
        let mut launches = FenceSet::default();
        self.lease.uses.hold_loan(touch, fence.clone(), &mut launches)?;
        unfinished.settle_all(&launches)?;
        self.lease.engine.note_loan(lending.fence(), &fence, self.len());
        Ok((descriptor, fence))
    }

    fn after_loan(mut self, had_given_keys: bool) -> Self {
        if !had_given_keys {
            self.lease.take_back_keys();
        }
        self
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

    /// As [`Buffer::registration`], with a key that lasts as long as the loan.
    pub fn registration(&self, id: DomainId) -> Option<&dyn Registration> {
        self.0.buffer.region(Term::Loan)?.registration(id)
    }

    /// As [`Buffer::domains`].
    pub fn domains(&self) -> Option<&Domains> {
        self.0.buffer.region(Term::Loan).map(Region::domains).filter(|it| !it.is_empty())
    }

    /// How many mappings of it other processes have. A process that has ended has none. The buffer
    /// comes back only once they are gone too.
    pub fn mappings(&self) -> usize {
        self.0.buffer.exporter().map_or(0, |exporter| exporter.mappings_of(self.descriptor()))
    }

    /// Whether the ticket is completed and no [mapping](Self::mappings) is left.
    ///
    /// # Errors
    ///
    /// [`Error::Abandoned`] if that will never be. [`Error::Recalled`] if its peer was recalled;
    /// [`take_back`](Self::take_back) then gives the buffer.
    pub fn poll(&self) -> Result<bool> {
        self.outcome(self.0.fence.poll()?)
    }

    /// Blocks until the ticket is completed and no [mapping](Self::mappings) is left.
    ///
    /// # Errors
    ///
    /// Those of [`poll`](Self::poll). Any error drops the loan and its buffer, even
    /// [`Error::Recalled`]. To keep them, use [`wait_timeout`](Self::wait_timeout).
    pub fn wait(self) -> Result<Buffer> {
        self.0.fence.wait()?;
        self.outcome(true).map(|_| self.into_buffer())
    }

    /// As [`wait`](Self::wait), but hands the loan back with [`Error::Timeout`] or any other error.
    pub fn wait_timeout(self, timeout: Duration) -> Result<Buffer, Rejected<Loan>> {
        let cause = match self.0.fence.wait_timeout(timeout).and_then(|it| self.outcome(it)) {
            Ok(true) => return Ok(self.into_buffer()),
            Ok(false) => Error::Timeout { what: "a loan's ticket", after: timeout },
            Err(cause) => cause,
        };
        Err(Rejected { value: self, cause })
    }

    /// As [`wait`](Self::wait), but a task sleeps, and keeps the loan if that fails or is cancelled.
    pub async fn wait_async(&self) -> Result<()> {
        (&self.0.fence).await?;
        self.outcome(true).map(drop)
    }

    /// The buffer, if the loan has ended, even by a recall.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] while the ticket or a mapping is still out, and [`Error::Abandoned`] if the loan
    /// will never end. The loan comes back in the [`Rejected`].
    pub fn take_back(self) -> Result<Buffer, Rejected<Loan>> {
        let cause = match self.0.fence.poll() {
            Ok(true) => return Ok(self.into_buffer()),
            unended => unended.err().unwrap_or(Error::Busy("a loan")),
        };
        Err(Rejected { value: self, cause })
    }

    fn outcome(&self, has_ended: bool) -> Result<bool> {
        outcome_of_loan(&self.0.ticket, has_ended)
    }

    fn into_buffer(self) -> Buffer {
        self.0.buffer.after_loan(self.0.had_given_keys)
    }
}

/// An awaited [`Loan`]. It runs on any executor, and may be cancelled at any time.
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct LoanFuture {
    loan: Option<Loan>,
    end: FenceFuture,
}

impl IntoFuture for Loan {
    type Output = Result<Buffer>;
    type IntoFuture = LoanFuture;

    fn into_future(self) -> LoanFuture {
        LoanFuture { end: self.0.fence.clone().into_future(), loan: Some(self) }
    }
}

impl Future for LoanFuture {
    type Output = Result<Buffer>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let finished = || Error::invalid("future", "it has already finished");
        let ended = Pin::new(&mut self.end).poll(context);
        ended.map(|ended| {
            let loan = self.loan.take().ok_or_else(finished)?;
            ended.and_then(|()| loan.wait())
        })
    }
}
