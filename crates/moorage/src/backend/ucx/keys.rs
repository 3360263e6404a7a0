//! The unpacked key of each window, and how it outlives an endpoint that another window broke.
//!
//! A card that refuses one key fails the whole endpoint. A window that had nothing in flight then
//! moves to a new endpoint at its next call. A flush speaks for all windows on a peer, so none
//! moves before every loss has been reported: by the window that had it or, if that was dropped, by
//! the one that would move.

use std::rc::Rc;

use super::api::*;
use super::peers::Losses;
use super::unpacked::{Packed, UNPACK, Unpacked};
use super::worker::State;
use crate::error::{Error, Result};

#[derive(Debug)]
pub(super) struct Key {
    /// The endpoint that it was unpacked on, and holds.
    pub(super) peer: usize,
    /// `None` once its link is cut. The endpoint has failed by then, so no call gets this far.
    pub(super) unpacked: Option<Rc<Unpacked>>,
    /// What to unpack on a new endpoint, or `None` if it must not move.
    pub(super) packed: Option<Box<[u8]>>,
    /// The endpoint's count of started operations just after this window's last.
    last_started: u64,
    /// Whether a call on this window has returned the endpoint's failure.
    was_told: bool,
}

impl Key {
    #[inline]
    pub(super) fn unpacked(&self) -> Rc<Unpacked> {
        self.unpacked.clone().expect("a healthy endpoint's keys are unpacked")
    }
}

impl State {
    /// Unpacks a key on a held endpoint, or on its successor, and gives its index in `keys`.
    ///
    /// # Safety
    ///
    /// That endpoint's peer made the key.
    pub(super) unsafe fn open_key(&mut self, peer: usize, packed: Packed<'_>) -> Result<usize> {
        // SAFETY: the caller's promise.
        let key = unsafe { self.unpack(peer, packed) }?;
        Ok(self.keys.insert(key))
    }

    /// # Safety
    ///
    /// As for [`open_key`](Self::open_key).
    unsafe fn unpack(&mut self, peer: usize, packed: Packed<'_>) -> Result<Key> {
        let peer = self.hold_healthy(peer, UNPACK)?;
        // SAFETY: the endpoint is healthy, and the caller vouches for the key.
        let unpacked =
            unsafe { self.peers.unpack(peer, packed) }.inspect_err(|_| self.peers.let_go(peer))?;
        let packed = (self.context.cards > 0).then(|| packed.bytes.into());
        Ok(Key { peer, unpacked: Some(unpacked), packed, last_started: 0, was_told: false })
    }

    /// Holds a held endpoint again if it is healthy, or its successor if it may have one.
    pub(super) fn hold_healthy(&mut self, peer: usize, call: &'static str) -> Result<usize> {
        if self.may_have_refused_a_key(peer) {
            let address = self.peers[peer].address.clone();
            // SAFETY: an endpoint was made from this address before.
            return unsafe { self.connect(&address) };
        }
        self.peers[peer].check(call).inspect_err(|_| self.peers.losses(peer).is_reported = true)?;
        self.peers.hold_again(peer);
        Ok(peer)
    }

    /// Its transfers go on.
    pub(super) fn close_key(&mut self, key: usize) {
        let key = self.keys.remove(key);
        if !key.was_told {
            let losses = self.peers.losses(key.peer);
            losses.abandoned = losses.abandoned.max(key.last_started);
        }
        self.retire(key);
    }

    fn retire(&mut self, key: Key) {
        drop(key.unpacked);
        self.peers.let_go(key.peer);
    }

    /// The healthy endpoint for a window's next call.
    #[inline]
    pub(super) fn peer_of(&mut self, key: usize, call: &'static str) -> Result<usize> {
        let peer = self.keys[key].peer;
        match self.peers[peer].failure() {
            UCS_OK => Ok(peer),
            status => self.move_key(key, self.context.api.error(call, status)),
        }
    }

    /// Notes that a window has left an operation for a flush to confirm.
    #[inline]
    pub(super) fn note_unconfirmed(&mut self, key: usize) {
        let key = &mut self.keys[key];
        let losses = self.peers.losses(key.peer);
        losses.started += 1;
        key.last_started = losses.started;
    }

    /// Notes that a call on a window, which used this held endpoint, returns `error`.
    #[cold]
    pub(super) fn report(&mut self, key: usize, peer: usize, mut error: Error) -> Error {
        let Error::Driver { detail, .. } = &mut error else { return error };
        if self.may_have_refused_a_key(peer) {
            *detail += "; the peer refused the key of one of its windows, or is gone";
        }
        if self.peers[peer].has_failed() {
            self.peers.losses(peer).is_reported = true;
            self.keys[key].was_told |= self.keys[key].peer == peer;
        }
        error
    }

    /// Only a card refuses keys. The operations behind a refused one are cancelled, and UCX may
    /// report one of those first. A link never reconnects, so there it makes no difference.
    fn may_have_refused_a_key(&self, peer: usize) -> bool {
        self.context.cards > 0
            && !self.peers.is_linked(peer)
            && matches!(self.peers[peer].failure(), UCS_ERR_CONNECTION_RESET | UCS_ERR_CANCELED)
    }

    /// Moves a key off its failed endpoint if it may, and gives the new one or else `failure`.
    #[cold]
    fn move_key(&mut self, index: usize, failure: Error) -> Result<usize> {
        let peer = self.keys[index].peer;
        let Some(moved) = self.unpack_again(index) else {
            return Err(self.report(index, peer, failure));
        };
        // The window sat out the life of another endpoint, whose loss its flush must not hide.
        let outcome = if self.peers.losses(peer).has_later_loss {
            Err(self.report(index, peer, failure))
        } else {
            Ok(moved.peer)
        };
        let old = std::mem::replace(&mut self.keys[index], moved);
        self.retire(old);
        outcome
    }

    fn unpack_again(&mut self, index: usize) -> Option<Key> {
        let may_move = self.may_move(index);
        // If this attempt fails the peer is gone, and the window stays failed.
        let packed = self.keys[index].packed.take_if(|_| may_move)?;
        let peer = self.keys[index].peer;
        // Such a loss is a later one, for which `move_key` gives an error.
        let address = self.peers[peer].address.clone();
        self.peers.take_unreported_loss(&address);
        // SAFETY: the key was unpacked on an endpoint to that peer before.
        unsafe { self.unpack(peer, Packed { bytes: &packed, generation: None }) }.ok()
    }

    fn may_move(&mut self, index: usize) -> bool {
        let Key { peer, was_told, .. } = self.keys[index];
        let Losses { confirmed, abandoned, is_reported, .. } = *self.peers.losses(peer);
        let has_lost = |key: &Key| key.peer == peer && key.last_started > confirmed;
        is_reported
            && self.may_have_refused_a_key(peer)
            && !has_lost(&self.keys[index])
            && (was_told || abandoned <= confirmed)
            && self.keys.iter().all(|key| key.was_told || !has_lost(key))
    }
}
