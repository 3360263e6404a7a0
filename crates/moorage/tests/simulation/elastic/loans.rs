//! Lending buffers to a peer, which writes them through a key.

use std::time::Duration;

use moorage::memory::Span;
use moorage::pool::Loan;
use moorage::share::Import;
use moorage::{Access, Descriptor, Ticket};

use super::actor::Actor;
use super::buffers::{Facts, Given, Held, stamped_offsets};
use super::shape::Failures;
use crate::model::Work;

/// A peer's write, which may come long after the loan was dropped.
pub(super) struct Transfer {
    pub(super) facts: Facts,
    pub(super) lent: Given,
    pub(super) loan: Option<Loan>,
    pub(super) import: Option<Import>,
    /// Whether the pool knows it as a loan, and not only by its ticket.
    pub(super) is_loan: bool,
    ticket: Ticket,
    work: Work,
}

impl Transfer {
    /// Ends it with no write, and drops its buffer.
    pub(super) fn cancel(self) {
        // SAFETY: the peer has started nothing.
        unsafe { self.ticket.complete() };
    }
}

impl Actor<'_> {
    pub(super) fn lend(&mut self) -> Option<()> {
        let Held { buffer, mut facts, .. } = self.pick_buffer(|held| held.graph.is_none())?;
        let (loan, ticket) = match buffer.lend(Access::REMOTE_ALL) {
            Ok(lent) => lent,
            Err(refused) => {
                let held = Held { buffer: refused.value, facts, graph: None };
                self.world.held.lock().unwrap().push(held);
                return self.if_awake(Err(refused.cause));
            }
        };
        assert!(facts.works.iter().all(Work::is_done), "a buffer was lent while in use");
        let (history, work) = (self.tenant().history(), Work::new(true, false));
        assert!(!history.is_asleep || !self.is_alone, "a sleeping pool lent a buffer");
        let descriptor = Descriptor::from_bytes(&loan.descriptor().to_bytes()).unwrap();
        let lent = Given { descriptor, sleeps: history.sleeps };
        facts.works = vec![work.clone()];
        let transfer =
            Transfer { facts, lent, loan: Some(loan), import: None, is_loan: true, ticket, work };
        self.world.transfers.lock().unwrap().push(transfer);
        Some(())
    }

    pub(super) fn hold_and_drop(&mut self) -> Option<()> {
        if self.world.shape.only_lends {
            return self.lend().and(None);
        }
        // Unlike a loan, this is not one call, so another thread could put the pool to sleep in it.
        let may_hold = self.is_alone && !self.tenant().history().is_asleep;
        let is_idle =
            |held: &Held| held.graph.is_none() && held.facts.works.iter().all(Work::is_done);
        let Held { mut buffer, mut facts, .. } = self.pick_buffer(|it| may_hold && is_idle(it))?;
        // The model counts the copy of a batch as done once it has begun.
        buffer.wait().unwrap_or_else(|cause| self.excuse(&cause));
        let ((ticket, fence), work) = (Ticket::new(), Work::new(true, false));
        let Some(descriptor) = self.if_awake(buffer.describe(Access::REMOTE_ALL)) else {
            facts.release(self.world);
            return None;
        };
        buffer.hold_until(fence);
        facts.works = vec![work.clone()];
        facts.release(self.world);
        let lent = Given { descriptor, sleeps: self.tenant().history().sleeps };
        let transfer =
            Transfer { facts, lent, loan: None, import: None, is_loan: false, ticket, work };
        self.world.transfers.lock().unwrap().push(transfer);
        Some(())
    }

    fn pick_transfer(&mut self) -> Option<Transfer> {
        let owner = self.owner;
        self.pick(&self.world.transfers, |transfer| transfer.facts.owner == owner)
    }

    pub(super) fn drop_loan(&mut self) -> Option<()> {
        let mut transfer = self.pick_transfer()?;
        let dropped = transfer.loan.take().map(|_loan| transfer.facts.release(self.world));
        self.world.transfers.lock().unwrap().push(transfer);
        dropped
    }

    /// Ends all of the pool's, unless other threads start more.
    pub(super) fn end_transfers(&mut self) {
        let count = self.world.transfers.lock().unwrap().len();
        (0..count).for_each(|_| _ = self.end_transfer());
    }

    pub(super) fn end_transfer(&mut self) -> Option<()> {
        let Transfer { mut facts, lent, loan, import, ticket, work, .. } = self.pick_transfer()?;
        let (world, tenant, stamp) = (self.world, self.tenant(), self.new_stamp());
        drop(import);
        assert_eq!(tenant.history().sleeps, lent.sleeps, "a pool slept during a loan");
        let byte = [stamp.byte];
        // SAFETY: the descriptor is of a loan whose ticket is still out, and the byte outlives the window.
        let written = unsafe {
            lent.descriptor.open(&*tenant.required[0].rma()).and_then(|window| {
                let put = |offset| window.put(Span::host(byte.as_slice()), offset);
                stamped_offsets(facts.span).try_for_each(put)?;
                window.flush(Duration::from_secs(60))
            })
        };
        written.expect("a key went stale during its loan");
        world.remember(self.owner, lent, Vec::new());
        if world.shape.failures == Failures::Streams && self.random.u8(..100) == 0 {
            world.count("abandoned tickets");
            return loan.map(|_loan| facts.release(world));
        }
        work.finish();
        // SAFETY: the write was flushed.
        unsafe { ticket.complete() };
        facts.stamp = Some(stamp);
        let held = loan.map(|loan| Held { buffer: loan.wait().unwrap(), facts, graph: None });
        world.held.lock().unwrap().extend(held);
        Some(())
    }
}
