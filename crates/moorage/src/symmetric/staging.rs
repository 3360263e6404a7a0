//! Puts and gets over a network, which go through buffers of the heap's own.
//!
//! A caller's slice is free as soon as its call returns, even after a timeout, but a network may
//! touch its local bytes until a flush succeeds. The buffers are reused, so each is registered
//! once.

use std::mem::ManuallyDrop;

use super::access::Remote;
use super::heap::SymmetricHeap;
use super::in_flight::Started;
use super::network::Network;
use crate::error::Result;
use crate::memory::Span;
use crate::region::{Domains, Region, Window};
use crate::stream::zeroed_vec;
use crate::sync::{CallGuard, lock};

pub(super) const SLAB: usize = 1 << 20;
/// Puts are flushed unasked once they fill this many slabs.
const MOST_IN_FLIGHT: usize = 8;
/// Each put takes a multiple of this, which also bounds how many are in flight.
const GRAIN: usize = 1 << 10;

/// [`SLAB`] bytes for the local side of transfers.
pub(super) struct Slab {
    span: Span,
    region: Option<Region>,
    /// Reached only through `span`, and freed only once it is deregistered.
    bytes: ManuallyDrop<Vec<u8>>,
}

impl Slab {
    fn new(network: Option<&dyn Network>) -> Result<Self> {
        let mut bytes = ManuallyDrop::new(zeroed_vec(SLAB)?);
        let span = Span::host(&raw mut bytes[..]);
        // If the domain refuses, as under a low limit on locked memory, transfers are only slower.
        let region = network.filter(|it| it.prefers_registered_memory()).and_then(|network| {
            // SAFETY: the bytes outlive the region, which is never lent.
            unsafe { Region::borrow(span, &Domains::new().require(network.domain())) }.ok()
        });
        Ok(Self { span, region, bytes })
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        if self.region.take().is_none_or(|region| region.release().is_ok()) {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.bytes) };
        }
    }
}

impl SymmetricHeap {
    fn take_slab(&self) -> Result<Slab> {
        let free = lock(&self.shared.in_flight.free_slabs).pop();
        free.map_or_else(|| Slab::new(self.council.network.as_deref()), Ok)
    }

    pub(super) fn put_staged(
        &self,
        window: &dyn Window,
        target: Remote<'_>,
        bytes: &[u8],
    ) -> Result<()> {
        for (piece, offset) in bytes.chunks(SLAB).zip((target.offset()..).step_by(SLAB)) {
            let (mut started, local) = self.make_room(piece.len())?;
            started.add_window_of(target);
            // SAFETY: the place is this piece's until a flush succeeds, and none covers it before
            // the lock is let go. The heap lets peers write.
            unsafe {
                local.address.as_ptr::<u8>().copy_from(piece.as_ptr(), piece.len());
                window.put(local, offset)?;
            }
        }
        Ok(())
    }

    /// Finds `len` bytes for a put, which are at most a slab.
    fn make_room(&self, len: usize) -> Result<(CallGuard<'_, Started>, Span)> {
        let mut started = self.shared.in_flight.add()?;
        while len > started.room && started.slabs.len() >= MOST_IN_FLIGHT {
            drop(started);
            self.complete_transfers()?;
            started = self.shared.in_flight.add()?;
        }
        let slab = match started.slabs.last() {
            Some(slab) if len <= started.room => slab.span,
            _ => {
                let slab = self.take_slab()?;
                let span = slab.span;
                started.slabs.push(slab);
                started.room = SLAB;
                span
            }
        };
        let place = slab.part(SLAB - started.room, len)?;
        started.room -= len.next_multiple_of(GRAIN);
        Ok((started, place))
    }

    pub(super) fn get_staged(
        &self,
        window: &dyn Window,
        source: Remote<'_>,
        bytes: &mut [u8],
    ) -> Result<()> {
        let slab = ManuallyDrop::new(self.take_slab()?);
        for (piece, offset) in bytes.chunks_mut(SLAB).zip((source.offset()..).step_by(SLAB)) {
            let local = slab.span.part(0, piece.len())?;
            // SAFETY: the slab is this call's, and is not reused before a flush has succeeded.
            if let Err(cause) = unsafe { window.get(local, offset) } {
                let mut started = self.shared.in_flight.add()?;
                started.add_window_of(source);
                started.slabs.push(ManuallyDrop::into_inner(slab));
                started.room = 0;
                return Err(cause);
            }
            self.transfer(window.flush(self.council.timeout), source.rank)?;
            // SAFETY: the get has ended, and both ranges are as long as the piece.
            unsafe { piece.as_mut_ptr().copy_from(local.address.as_ptr(), piece.len()) };
        }
        lock(&self.shared.in_flight.free_slabs).push(ManuallyDrop::into_inner(slab));
        Ok(())
    }
}
