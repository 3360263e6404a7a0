//! The puts and gets that a network or a stream still has, and the wait for them.
//!
//! A flush first moves all that was started to a list of its own. So while it waits for a slow peer,
//! other threads go on starting transfers.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use super::access::Remote;
use super::heap::SymmetricHeap;
use super::staging::Slab;
use crate::error::Result;
use crate::stream::{FenceSet, Ticket};
use crate::sync::{CallGuard, CallLock, lock};

/// Its locks are taken in the order of its fields.
#[derive(Default)]
pub(super) struct InFlight {
    /// What a flush is waiting for. A second flush waits for the lock.
    landing: CallLock<Started>,
    /// What no flush covers yet.
    started: CallLock<Started>,
    /// Never locked across a call to the network, so that a get waits for no other thread.
    pub(super) free_slabs: Mutex<Vec<Slab>>,
    /// How often `started` was added to. Written only under its lock.
    additions: AtomicU64,
    /// How many of those have landed.
    landed: AtomicU64,
}

/// Transfers, and the local memory that they may still touch. Dropping it leaks that memory.
#[derive(Default)]
pub(super) struct Started {
    /// The segment and rank of each window that they use.
    windows: BTreeSet<(usize, usize)>,
    /// Behind the copies on streams.
    pub(super) fences: FenceSet,
    pub(super) slabs: Vec<Slab>,
    /// The bytes left at the end of the last of `slabs`.
    pub(super) room: usize,
    /// Of the loans of local buffers.
    pub(super) tickets: Vec<Ticket>,
}

impl InFlight {
    /// Locks the list to which a transfer is added.
    #[inline]
    pub(super) fn add(&self) -> Result<CallGuard<'_, Started>> {
        let started = self.started.lock()?;
        self.additions.store(self.additions.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        Ok(started)
    }
}

impl Started {
    pub(super) fn add_window_of(&mut self, remote: Remote<'_>) {
        self.windows.insert((remote.part.segment(), remote.rank));
    }

    fn is_empty(&self) -> bool {
        self.windows.is_empty() && self.fences.unfinished().next().is_none()
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.slabs.drain(..).for_each(mem::forget);
    }
}

impl SymmetricHeap {
    /// Blocks until every transfer that was started before has arrived. A failure poisons the heap.
    #[inline]
    pub(super) fn complete_transfers(&self) -> Result<()> {
        self.council.check()?;
        let InFlight { additions, landed, .. } = &self.shared.in_flight;
        let wanted = additions.load(Ordering::Relaxed);
        if landed.load(Ordering::Acquire) >= wanted { Ok(()) } else { self.land(wanted) }
    }

    fn land(&self, wanted: u64) -> Result<()> {
        let in_flight = &self.shared.in_flight;
        let landing = &mut *in_flight.landing.lock()?;
        // The flush that held the lock may have failed, or have covered this one.
        self.council.check()?;
        if in_flight.landed.load(Ordering::Relaxed) >= wanted {
            return Ok(());
        }
        if !landing.is_empty() {
            // A transport panicked in an earlier flush.
            self.await_all(landing)?;
        }
        let mut started = in_flight.started.lock()?;
        mem::swap(landing, &mut started);
        let covered = in_flight.additions.load(Ordering::Relaxed);
        drop(started);
        self.await_all(landing)?;
        in_flight.landed.store(covered, Ordering::Release);
        Ok(())
    }

    /// Empties `transfers` once they have arrived.
    fn await_all(&self, transfers: &mut Started) -> Result<()> {
        while let Some((segment, rank)) = transfers.windows.first().copied() {
            let window = self.segment(segment).reach[rank].window.as_ref();
            self.transfer(window.map_or(Ok(()), |it| it.flush(self.council.timeout)), rank)?;
            transfers.windows.pop_first();
        }
        self.await_fences(&transfers.fences).map_err(|cause| self.council.poisoned_by(cause))?;
        (transfers.fences, transfers.room) = Default::default();
        if !transfers.slabs.is_empty() {
            lock(&self.shared.in_flight.free_slabs).append(&mut transfers.slabs);
        }
        // SAFETY: a ticket is added after its transfers, and those have arrived by now.
        transfers.tickets.drain(..).for_each(|ticket| unsafe { ticket.complete() });
        Ok(())
    }
}
