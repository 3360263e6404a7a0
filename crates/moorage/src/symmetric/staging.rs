//! Puts and gets over a network, which go through buffers of the heap's own.
//!
//! A caller's slice is free as soon as its call returns, even after a timeout, but a network may
//! touch its local bytes until a flush succeeds. The buffers are reused, so each is registered
//! once.

use std::collections::BTreeSet;
use std::mem::{self, ManuallyDrop};
use std::sync::Mutex;

use super::handle::Raw;
use super::heap::SymmetricHeap;
use super::network::Network;
use crate::error::Result;
use crate::memory::Span;
use crate::region::{Domains, Region, Window};
use crate::stream::zeroed_vec;
use crate::sync::{CallLock, lock};

const SLAB: usize = 1 << 20;
/// Puts are flushed unasked once they fill this many slabs.
const MOST_IN_FLIGHT: usize = 8;
/// Each put takes a multiple of this, which also bounds how many are in flight.
const GRAIN: usize = 1 << 10;

/// [`SLAB`] bytes for the local side of transfers.
struct Slab {
    span: Span,
    region: Option<Region>,
    /// Reached only through `span`, and freed only once it is deregistered.
    bytes: ManuallyDrop<Vec<u8>>,
}

/// A heap's slabs.
#[derive(Default)]
pub(super) struct Staging {
    /// Locked last, and never across a call to the network, so that a get waits for no flush of
    /// another thread.
    free: Mutex<Vec<Slab>>,
    /// Locked while they are flushed.
    puts: CallLock<Puts>,
}

/// The puts that a network may still be reading from slabs.
#[derive(Default)]
struct Puts {
    /// Unless their puts are flushed, these leak.
    in_flight: Vec<Slab>,
    /// The bytes left at the end of the last of `in_flight`.
    room: usize,
    /// The segment and rank of each window that the puts use.
    windows: BTreeSet<(usize, usize)>,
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

impl Drop for Puts {
    fn drop(&mut self) {
        self.in_flight.drain(..).for_each(mem::forget);
    }
}

impl SymmetricHeap {
    fn take_slab(&self) -> Result<Slab> {
        let free = lock(&self.staging.free).pop();
        free.map_or_else(|| Slab::new(self.council.network.as_deref()), Ok)
    }

    pub(super) fn put_staged(
        &self,
        window: &dyn Window,
        target: Raw,
        bytes: &[u8],
        rank: usize,
    ) -> Result<()> {
        let mut puts = self.staging.puts.lock()?;
        for (piece, offset) in bytes.chunks(SLAB).zip((target.offset()..).step_by(SLAB)) {
            let local = self.make_room(&mut puts, piece.len())?;
            puts.windows.insert((target.segment(), rank));
            // SAFETY: the place is this piece's until a flush succeeds. The heap lets peers write.
            unsafe {
                local.address.as_ptr::<u8>().copy_from(piece.as_ptr(), piece.len());
                window.put(local, offset)?;
            }
        }
        Ok(())
    }

    /// Finds `len` bytes for a put, which are at most a slab.
    fn make_room(&self, puts: &mut Puts, len: usize) -> Result<Span> {
        let slab = match puts.in_flight.last() {
            Some(slab) if len <= puts.room => slab.span,
            _ => {
                if puts.in_flight.len() >= MOST_IN_FLIGHT {
                    self.land(puts)?;
                }
                let slab = self.take_slab()?;
                let span = slab.span;
                puts.in_flight.push(slab);
                puts.room = SLAB;
                span
            }
        };
        let place = slab.part(SLAB - puts.room, len)?;
        puts.room -= len.next_multiple_of(GRAIN);
        Ok(place)
    }

    pub(super) fn get_staged(
        &self,
        window: &dyn Window,
        source: Raw,
        bytes: &mut [u8],
        rank: usize,
    ) -> Result<()> {
        let slab = ManuallyDrop::new(self.take_slab()?);
        for (piece, offset) in bytes.chunks_mut(SLAB).zip((source.offset()..).step_by(SLAB)) {
            let local = slab.span.part(0, piece.len())?;
            // SAFETY: the slab is this call's, and is not reused before a flush has succeeded.
            if let Err(cause) = unsafe { window.get(local, offset) } {
                let mut puts = self.staging.puts.lock()?;
                puts.windows.insert((source.segment(), rank));
                puts.in_flight.push(ManuallyDrop::into_inner(slab));
                puts.room = 0;
                return Err(cause);
            }
            self.transfer(window.flush(self.council.timeout), rank)?;
            // SAFETY: the get has ended, and both ranges are as long as the piece.
            unsafe { piece.as_mut_ptr().copy_from(local.address.as_ptr(), piece.len()) };
        }
        lock(&self.staging.free).push(ManuallyDrop::into_inner(slab));
        Ok(())
    }

    /// Blocks until every staged put has arrived.
    #[inline]
    pub(super) fn land_puts(&self) -> Result<()> {
        let mut puts = self.staging.puts.lock()?;
        if puts.in_flight.is_empty() { Ok(()) } else { self.land(&mut puts) }
    }

    fn land(&self, puts: &mut Puts) -> Result<()> {
        while let Some((segment, rank)) = puts.windows.first().copied() {
            let window = self.segments[segment].reach[rank].window.as_ref();
            self.transfer(
                window.map_or(Ok(()), |window| window.flush(self.council.timeout)),
                rank,
            )?;
            puts.windows.pop_first();
        }
        lock(&self.staging.free).append(&mut puts.in_flight);
        Ok(())
    }
}
