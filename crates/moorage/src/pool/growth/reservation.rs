//! One reserved range of addresses, which leaves its driver alone once that has shut down.

use std::ops::Range;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{MemoryType, Reservation, Source};

pub(super) struct AddressRange {
    source: Arc<dyn Source>,
    pub(super) start: u64,
    pub(super) size: usize,
    /// The bytes that its pool has in it, asleep and lost ones included.
    pub(super) committed: usize,
    /// `None` only while it is dropped.
    reservation: Option<Box<dyn Reservation>>,
}

impl AddressRange {
    pub(super) fn reserve(source: &Arc<dyn Source>, size: usize, page: usize) -> Result<Self> {
        if !source.is_alive() {
            return Err(Error::ShutDown);
        }
        let reservation = source.reserve(size, page)?;
        let (source, start) = (Arc::clone(source), reservation.address().0 as u64);
        Ok(Self { source, start, size, committed: 0, reservation: Some(reservation) })
    }

    /// # Safety
    ///
    /// `run` is whole pages of this range, none of which is committed. `pieces` add up to it, and
    /// none of them is ever decommitted in part.
    pub(super) unsafe fn commit(&self, run: &Range<u64>, pieces: Option<&[usize]>) -> Result<()> {
        let ((offset, len), reservation) = (self.locate(run), self.live()?);
        // SAFETY: the caller's promise.
        unsafe {
            match pieces {
                Some(pieces) => reservation.commit_pieces(offset, pieces),
                None => reservation.commit(offset, len),
            }
        }
    }

    /// # Safety
    ///
    /// `run` is in committed pages of this range, which nothing uses.
    pub(super) unsafe fn prefault(&self, run: &Range<u64>) {
        let (offset, len) = self.locate(run);
        // SAFETY: the caller's promise.
        self.live()
            .into_iter()
            .for_each(|reservation| unsafe { reservation.prefault(offset, len) });
    }

    pub(super) fn grant_access(&self, peer: MemoryType) -> Result<()> {
        self.live()?.grant_access(peer)
    }

    /// # Safety
    ///
    /// The peer has no work on the range, and gets none.
    pub(super) unsafe fn revoke_access(&self, peer: MemoryType) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.live()?.revoke_access(peer) }
    }

    /// # Safety
    ///
    /// `run` is committed pages of this range, which nothing uses any more.
    pub(super) unsafe fn decommit(&self, run: &Range<u64>) -> Result<()> {
        let (offset, len) = self.locate(run);
        // SAFETY: the caller's promise.
        unsafe { self.live()?.decommit(offset, len) }
    }

    fn locate(&self, run: &Range<u64>) -> (usize, usize) {
        ((run.start - self.start) as usize, (run.end - run.start) as usize)
    }

    fn live(&self) -> Result<&dyn Reservation> {
        self.reservation.as_deref().filter(|_| self.source.is_alive()).ok_or(Error::ShutDown)
    }
}

impl Drop for AddressRange {
    fn drop(&mut self) {
        if !self.source.is_alive() {
            // Their destructors could call the driver.
            std::mem::forget((self.reservation.take(), Arc::clone(&self.source)));
        }
    }
}
