//! The loans that other processes may map, and when each comes back.
//!
//! An offer has two tickets. The user holds the one that ends the loan, after which nobody can map it.
//! The buffer waits for the other, which is completed here once the last mapping has ended too.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::protocol::{Secret, Wanted};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::process::Origin;
use crate::region::Access;
use crate::stream::{Fence, State, Ticket};
use crate::sync::lock;

#[derive(Debug)]
pub(super) struct Offers {
    /// Each stays until its loan has ended and it has no mapping.
    by_secret: Mutex<HashMap<Secret, Offer>>,
    pub(super) origin: Origin,
}

#[derive(Debug)]
struct Offer {
    span: Span,
    access: Access,
    /// The fence of the user's ticket.
    loan: Fence,
    /// The ticket that the buffer waits for. `None` once it is abandoned, with the user's.
    reuse: Option<Ticket>,
    mappings: usize,
}

impl Offers {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { by_secret: Mutex::default(), origin: Origin::here() })
    }

    /// Returns the fence that passes once `loan` has, and every mapping has ended.
    pub(super) fn add(
        self: &Arc<Self>,
        secret: Secret,
        span: Span,
        access: Access,
        loan: Fence,
    ) -> Fence {
        let (reuse, fence) = Ticket::new();
        let offer = Offer { span, access, loan: loan.clone(), reuse: Some(reuse), mappings: 0 };
        lock(&self.by_secret).insert(secret, offer);
        let offers = Arc::clone(self);
        loan.after_ticket(move || offers.update(secret, |_| ()));
        fence
    }

    /// Counts a mapping, whose bytes then stay until [`end_mapping`](Self::end_mapping).
    pub(super) fn begin_mapping(&self, wanted: Wanted) -> Result<Span> {
        let refuse = |reason: &str| Error::invalid("descriptor", reason);
        let mut offers = lock(&self.by_secret);
        let offer = offers.get_mut(&wanted.secret).filter(|it| it.loan.state() == State::Pending);
        let offer = offer.ok_or_else(|| refuse("its loan has ended"))?;
        if wanted.access == Access::LOCAL || !offer.access.contains(wanted.access) {
            let (wanted, allowed) = (wanted.access, offer.access);
            return Err(refuse(&format!("it asks for {wanted}, and its loan is for {allowed}")));
        }
        let offset = wanted.address.checked_sub(offer.span.address.0);
        let span = offset.and_then(|offset| offer.span.part(offset, wanted.len).ok());
        let span = span.filter(|span| span.len > 0);
        let span = span.ok_or_else(|| refuse("its range is empty, or not within its loan"))?;
        offer.mappings += 1;
        Ok(span)
    }

    /// It may run the wakers of whoever waits for the buffer.
    pub(super) fn end_mapping(&self, secret: Secret) {
        self.update(secret, |offer| offer.mappings -= 1);
    }

    pub(super) fn mappings_of(&self, secret: Secret) -> usize {
        lock(&self.by_secret).get(&secret).map_or(0, |offer| offer.mappings)
    }

    pub(super) fn mappings(&self) -> usize {
        lock(&self.by_secret).values().map(|offer| offer.mappings).sum()
    }

    /// Changes an offer, and settles the buffer's ticket if its time has come.
    fn update(&self, secret: Secret, change: impl FnOnce(&mut Offer)) {
        let mut offers = lock(&self.by_secret);
        let Some(offer) = offers.get_mut(&secret) else { return };
        change(offer);
        let (loan, is_mapped) = (offer.loan.state(), offer.mappings > 0);
        if loan == State::Pending || (loan == State::Passed && is_mapped) {
            return;
        }
        let reuse = offer.reuse.take();
        if !is_mapped {
            offers.remove(&secret);
        }
        drop(offers);
        match reuse {
            // SAFETY: the user's ticket speaks for transports. No mapping is left, and none can begin.
            Some(reuse) if loan == State::Passed => unsafe { reuse.complete() },
            abandoned => drop(abandoned),
        }
    }
}
