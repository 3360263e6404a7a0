//! Transfers between unregistered host memory and a card.
//!
//! UCX would register such memory for each transfer. That is slow, counts against the limit on
//! locked memory, and fails for read-only pages. So the bytes go piece by piece through a few
//! slots that stay registered.

use std::alloc::{self, Layout};

use super::api::*;
use super::context::{Context, Mapping};
use super::peer::{Local, Operation, Peer};
use crate::error::{Error, Result};
use crate::memory::Address;
use crate::region::{Access, Direction};

const SLOT: Layout = match Layout::from_size_align(64 << 10, 4096) {
    Ok(layout) => layout,
    Err(_) => unreachable!(),
};
/// UCX 1.13 ignores a slot's handle, and itself copies a piece that is this small.
const SHORT_PIECE: usize = 8 << 10;
/// A peer that stalls holds no more slots than this, so it starves no other.
const MOST_FOR_A_PEER: usize = 8;
const MOST_FREE: usize = 2 * MOST_FOR_A_PEER;

/// Registered bytes that one piece has to itself.
#[derive(Debug)]
pub(super) struct Slot(Mapping);

/// A part of a transfer, on its way through a slot.
#[derive(Debug)]
pub(super) struct Piece {
    slot: Slot,
    /// Its local side is the caller's.
    transfer: Operation,
}

impl Piece {
    /// Hands the bytes of a get to the caller, and gives the slot back.
    ///
    /// # Safety
    ///
    /// UCX is done with it, and no flush has succeeded since its transfer was accepted.
    pub(super) unsafe fn finish(self, has_succeeded: bool) -> Slot {
        let Operation { direction, local, len, .. } = self.transfer;
        if has_succeeded && direction == Direction::Get {
            // SAFETY: the caller's bytes are ours until a flush succeeds, and the slot holds `len`.
            unsafe { local.as_ptr::<u8>().copy_from(self.slot.0.start.as_ptr(), len) };
        }
        self.slot
    }
}

/// The slots that no piece uses.
#[derive(Debug)]
pub(super) struct Slots {
    free: Vec<Slot>,
    longest_piece: usize,
    /// Whether the last registration failed. Then only a peer that has no slot tries another.
    was_refused: bool,
}

impl Slots {
    pub(super) fn new(api: &Api) -> Self {
        let longest_piece = if api.version() < [1, 14, 0] { SHORT_PIECE } else { SLOT.size() };
        Self { free: Vec::new(), longest_piece, was_refused: false }
    }

    /// Queues a transfer, and starts as much of it as there are slots for.
    ///
    /// # Safety
    ///
    /// As for [`Peer::start`], and the local side is host memory.
    pub(super) unsafe fn accept(
        &mut self,
        context: &mut Context,
        peer: &mut Peer,
        transfer: Operation,
    ) -> Result<()> {
        self.advance(context, peer);
        // A peer that has one slot can finish any backlog, so nothing later fails for want of one.
        if peer.pieces_in_flight() == 0 && self.free.is_empty() {
            self.add_slot(context)?;
        }
        peer.backlog.push_back(transfer);
        self.advance(context, peer);
        Ok(())
    }

    /// Reaps a peer, and starts the next pieces of its backlog.
    #[inline]
    pub(super) fn advance(&mut self, context: &mut Context, peer: &mut Peer) {
        peer.reap();
        if !peer.backlog.is_empty() || !peer.emptied_slots.is_empty() {
            self.start_pieces(context, peer);
        }
    }

    fn start_pieces(&mut self, context: &mut Context, peer: &mut Peer) {
        loop {
            self.free.append(&mut peer.emptied_slots);
            let held = peer.pieces_in_flight();
            if peer.backlog.is_empty() || held >= MOST_FOR_A_PEER {
                break;
            }
            if self.free.is_empty() && (held == 0 || !self.was_refused) {
                let _ = self.add_slot(context);
            }
            let Some(slot) = self.free.pop() else { break };
            let Some(transfer) = peer.next_piece(self.longest_piece) else {
                self.free.push(slot);
                break;
            };
            let Mapping { start, handle } = slot.0;
            // SAFETY: the caller of `accept` vouched for the transfer, and the slot holds a piece.
            let started = unsafe {
                if transfer.direction == Direction::Put {
                    start.as_ptr::<u8>().copy_from(transfer.local.as_ptr(), transfer.len);
                }
                let local = Local { start, len: transfer.len, mapping: handle, is_bound: true };
                let (staged, piece) =
                    (Operation { local: start, ..transfer.clone() }, Piece { slot, transfer });
                peer.start(staged, UCS_MEMORY_TYPE_HOST, Some(local), Some(piece))
            };
            // The call that asked for the transfer has returned, so the next flush must tell.
            if let Err(status) = started {
                peer.fail(status);
            }
        }
        self.shrink_to(context, MOST_FREE);
    }

    fn add_slot(&mut self, context: &mut Context) -> Result<()> {
        // SAFETY: the layout is not empty.
        let bytes = unsafe { alloc::alloc_zeroed(SLOT) };
        if bytes.is_null() {
            let detail = "the system is out of memory".into();
            return Err(Error::Exhausted { call: "malloc", requested: SLOT.size(), detail });
        }
        // SAFETY: the bytes are host memory, and are freed only if they are not registered.
        let mapped = unsafe {
            (context.map(
                Some(Address::of(bytes)),
                SLOT.size(),
                UCS_MEMORY_TYPE_HOST,
                Access::LOCAL,
            ))
            .inspect_err(|_| alloc::dealloc(bytes, SLOT))
        };
        self.was_refused = mapped.is_err();
        mapped.map(|(mapping, _)| self.free.push(Slot(mapping)))
    }

    pub(super) fn shrink_to(&mut self, context: &mut Context, kept: usize) {
        for Slot(mapping) in self.free.drain(kept.min(self.free.len())..) {
            // SAFETY: `add_slot` made it, and no request uses a free slot.
            unsafe {
                if context.unmap(mapping).is_ok() {
                    alloc::dealloc(mapping.start.as_ptr(), SLOT);
                }
            }
        }
    }
}
