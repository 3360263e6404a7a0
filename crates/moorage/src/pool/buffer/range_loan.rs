//! Loans of ranges of a buffer whose owner knows it by its address, and orders its own work.

use std::sync::Arc;

use super::Buffer;
use super::keys::Term;
use super::lending::Lending;
use crate::error::Result;
use crate::region::{Access, Descriptor, Domain, Registration};
use crate::stream::{FenceSet, Ticket};

impl Buffer {
    /// Lends the `len` bytes at `offset` for `access`, without blocking. Such loans may overlap, and none
    /// waits for another. Until the ticket is completed, the buffer is not reused and the keys stay.
    ///
    /// The set has the earlier work that may write, such as that of the bytes' last owner.
    ///
    /// # Safety
    ///
    /// Nothing uses the descriptor before all of that set has passed. Reads of the buffer do not wait for
    /// the loan, so while a peer or a transport may write the range, nothing makes a slice of it.
    pub unsafe fn lend_range(
        &self,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<(Descriptor, Ticket, FenceSet)> {
        let mut lending = Lending::new(self.span().part(offset, len)?.len);
        lending.enter(self)?;
        let describe = |access| self.describe_until(lending.fence(), access)?.0.part(offset, len);
        let descriptor = self.describe_loan(access, describe)?;
        // SAFETY: the buffer is held until that fence has passed, or else nobody learns of the offer.
        let (descriptor, fence) = unsafe { self.offer(descriptor, lending.fence()) }?;
        let mut writes = FenceSet::default();
        self.lease.uses.hold_read(&fence, &mut writes)?;
        Ok((descriptor, lending.begin(&fence), writes))
    }

    /// As [`registration`](Self::registration), but it never registers pages anew. So it calls no domain
    /// and does not block, and the key may keep more of the pool's pages mapped.
    pub fn existing_registration(&self, domain: &Arc<dyn Domain>) -> Option<&dyn Registration> {
        let engine = &self.lease.engine;
        if engine.settings().page_under_extents.is_some() {
            engine.extents().note_lasting_pin();
        }
        let region = self.region(Term::Loan)?;
        region.registration(region.domains().id_of(domain)?)
    }
}
