//! What the loans of a buffer, a frozen buffer and a batch have in common.

use super::Buffer;
use crate::error::{Error, Result};
use crate::region::{Access, Descriptor};
use crate::share::Exporter;
use crate::stream::{Activity, Entered, Fence, Ticket};

/// A loan that nobody has been told of yet. Dropping this ends it.
pub(super) struct Lending {
    /// `None` once the loan has begun.
    ticket: Option<Ticket>,
    fence: Fence,
    /// These keep pools awake until the loan's fence does.
    entered: Vec<Entered>,
}

impl Lending {
    pub(super) fn new(bytes: usize) -> Self {
        let (ticket, fence) = Ticket::of_loan(bytes);
        Self { ticket: Some(ticket), fence, entered: Vec::new() }
    }

    /// The fence of its ticket.
    pub(super) fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Keeps the pool of `buffer` from sleeping, or fails if it does.
    pub(super) fn enter(&mut self, buffer: &Buffer) -> Result<()> {
        self.entered.extend(buffer.activity().map(Activity::enter).transpose()?);
        Ok(())
    }

    /// Lets the pools that it has entered so far sleep once `end` has passed.
    pub(super) fn keep_awake_until(&mut self, end: &Fence) {
        self.entered.drain(..).for_each(|entered| entered.leave(end.clone()));
    }

    /// Call it once its buffers are held until `end`, which does not pass before the ticket's fence.
    pub(super) fn begin(mut self, end: &Fence) -> Ticket {
        self.keep_awake_until(end);
        self.ticket.take().expect("only this call takes it")
    }
}

impl Drop for Lending {
    fn drop(&mut self) {
        // SAFETY: only `RangeLending::add` gives out a descriptor before the loan begins, and its caller
        // promised not to use that until then.
        self.ticket.take().into_iter().for_each(|ticket| unsafe { ticket.complete() });
    }
}

/// Passes on whether a loan `has_ended`, unless it did so without its peer's word.
pub(super) fn outcome_of_loan(ticket: &Fence, has_ended: bool) -> Result<bool> {
    if has_ended && ticket.was_recalled() { Err(Error::Recalled) } else { Ok(has_ended) }
}

impl Buffer {
    pub(super) fn exporter(&self) -> Option<&Exporter> {
        self.lease.engine.settings().exporter.as_ref()
    }

    /// A forked child has none of a shareable pool's pages, though a stream of its own would try them.
    pub(super) fn check_has_pages(&self) -> Result<()> {
        self.exporter().map_or(Ok(()), |_| self.lease.engine.check_here())
    }

    /// Whether other processes can map a loan for `access`.
    fn is_shared_for(&self, access: Access) -> bool {
        self.exporter().is_some() && access != Access::LOCAL && !self.is_empty()
    }

    /// What `describe` gives for `access`. A shareable pool needs no domain for that.
    pub(super) fn describe_loan(
        &self,
        access: Access,
        describe: impl Fn(Access) -> Result<Descriptor>,
    ) -> Result<Descriptor> {
        match describe(access) {
            Err(cause) if self.is_shared_for(access) && cause == Descriptor::unexposed(access) => {
                Ok(describe(Access::LOCAL)?.with_access(access))
            }
            described => described,
        }
    }

    /// Lets other processes map a loan, if the pool is shareable. Returns the descriptor for them, and
    /// the fence at which the loan ends.
    ///
    /// # Safety
    ///
    /// The descriptor is of this buffer, which is held until that fence has passed.
    pub(super) unsafe fn offer(
        &self,
        descriptor: Descriptor,
        ticket: &Fence,
    ) -> Result<(Descriptor, Fence)> {
        match self.exporter().filter(|_| self.is_shared_for(descriptor.access())) {
            // SAFETY: the caller's promise.
            Some(exporter) => unsafe { exporter.offer(descriptor, ticket.clone()) },
            None => Ok((descriptor, ticket.clone())),
        }
    }
}
