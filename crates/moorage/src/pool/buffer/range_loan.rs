//! Loans of ranges of a buffer whose owner knows it by its address, and orders its own work.

use std::fmt;
use std::sync::Arc;

use super::Buffer;
use super::keys::Term;
use super::lending::Lending;
use crate::error::Result;
use crate::region::{Access, Descriptor, Domain, Registration};
use crate::stream::{Fence, FenceSet, Ticket};

/// Ranges of any buffers that are being lent under one ticket, each as by [`Buffer::lend_range`].
///
/// Dropping it before [`begin`](Self::begin) ends their loans.
///
/// ```
/// use moorage::{Access, Kind, Pool, backend::host::Host, pool::RangeLending};
///
/// let pool = Pool::builder(Host::source(Kind::Host)?).build()?;
/// let (keys, values) = (pool.alloc(4096)?, pool.alloc(4096)?);
/// let mut lending = RangeLending::new(2 * 512);
/// for buffer in [&keys, &values] {
///     // SAFETY: the descriptors go unused.
///     let _ = unsafe { lending.add(buffer, 1024, 512, Access::LOCAL) }?;
/// }
/// let (ticket, _earlier_work) = lending.begin();
/// drop((keys, values));
/// assert_eq!(pool.stats().pending, 8192);
/// // SAFETY: nobody was told of the loan.
/// unsafe { ticket.complete() };
/// # Ok::<(), moorage::Error>(())
/// ```
pub struct RangeLending {
    lending: Lending,
    writes: FenceSet,
}

impl RangeLending {
    /// `bytes` is what its ticket counts for in a [`Peer`](crate::Peer)'s debts.
    pub fn new(bytes: usize) -> Self {
        Self { lending: Lending::new(bytes), writes: FenceSet::default() }
    }

    /// The fence of its ticket.
    pub fn fence(&self) -> &Fence {
        self.lending.fence()
    }

    /// Adds the `len` bytes at `offset`, without blocking. The fence passes when the ticket is completed
    /// and no other process maps them.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::lend_range`], with the set that `begin` gives. So nothing uses the descriptor
    /// unless `begin` has been called.
    pub unsafe fn add(
        &mut self,
        buffer: &Buffer,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<(Descriptor, Fence)> {
        buffer.span().part(offset, len)?;
        self.lending.enter(buffer)?;
        let ticket = self.lending.fence();
        let describe = |access| buffer.describe_until(ticket, access)?.0.part(offset, len);
        let descriptor = buffer.describe_loan(access, describe)?;
        // SAFETY: the buffer is held until that fence has passed, or else nobody learns of the offer.
        let (descriptor, end) = unsafe { buffer.offer(descriptor, ticket) }?;
        buffer.lease.uses.hold_read(&end, &mut self.writes)?;
        buffer.lease.engine.note_loan(ticket, &end, len);
        self.lending.keep_awake_until(&end);
        Ok((descriptor, end))
    }

    /// The ticket, and the earlier work that may write any of the buffers.
    pub fn begin(self) -> (Ticket, FenceSet) {
        let ticket = self.fence().clone();
        (self.lending.begin(&ticket), self.writes)
    }
}

impl fmt::Debug for RangeLending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RangeLending").finish_non_exhaustive()
    }
}

impl Buffer {
    /// Lends the `len` bytes at `offset` for `access`, without blocking. Such loans may overlap, and none
    /// waits for another. Until the ticket is completed, the buffer is not reused and the keys stay.
    ///
    /// The set has the earlier work that may write, such as that of the bytes' last owner.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`](crate::Error::OutOfBounds) if the range passes the end, and
    /// [`Error::Busy`](crate::Error::Busy) while a graph that writes the buffer has an open launch
    /// guard. The rights, and a pool that sleeps, fail as in [`lend`](Self::lend). Nothing is on loan
    /// then.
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
        let mut lending = RangeLending::new(len);
        // SAFETY: the caller's promise.
        let (descriptor, _) = unsafe { lending.add(self, offset, len, access) }?;
        let (ticket, writes) = lending.begin();
        Ok((descriptor, ticket, writes))
    }

    /// As [`registration`](Self::registration), but it never registers pages anew. So it calls no domain
    /// and does not block, and the key may keep more of the pool's pages mapped.
    #[doc(hidden)]
    pub fn existing_registration(&self, domain: &Arc<dyn Domain>) -> Option<&dyn Registration> {
        let engine = &self.lease.engine;
        if engine.settings().page_under_extents.is_some() {
            engine.extents().note_lasting_pin();
        }
        let region = self.region(Term::Loan)?;
        region.registration(region.domains().id_of(domain)?)
    }
}
