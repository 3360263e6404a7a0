//! The tickets that one peer owes.

use std::mem::MaybeUninit;

use moorage::Peer;

use super::moorage_ticket;
use crate::arguments::{create, give, offer, required, write_versioned};
use crate::status::{destroy, guard, invalid, moorage_status};

/// Another process that borrows memory, and the tickets that it owes. Make one for each connection.
#[derive(Debug)]
pub struct moorage_peer(pub(crate) Peer);

/// What a peer owes at one moment.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_debts {
    /// sizeof(moorage_debts).
    pub struct_size: usize,
    /// The tickets that have not been completed.
    pub tickets: usize,
    /// How many of those were destroyed, so that only the peer's own functions can end them.
    pub left_to_peer: usize,
    /// The bytes of their loans. A buffer that is in two of them counts twice.
    pub bytes: usize,
    /// For how many nanoseconds it has owed the oldest, or 0 if there is none.
    pub oldest_ns: u64,
}

/// Makes a peer that owes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_peer_create(
    peer: Option<&mut MaybeUninit<*mut moorage_peer>>,
) -> moorage_status {
    create(peer, || Ok(moorage_peer(Peer::new())))
}

/// Ends a peer. The tickets that only it still had are abandoned, and their bytes are never reused.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_peer_destroy(peer: Option<Box<moorage_peer>>) {
    destroy(peer);
}

/// Makes `ticket` one that the peer owes, after which moorage_ticket_destroy does not abandon it. Send
/// `*number` with the descriptor, for the peer to answer with.
///
/// MOORAGE_RECALLED means that the peer has been recalled. The ticket has then ended too, and its
/// descriptor must go to nobody.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_peer_owes(
    peer: Option<&moorage_peer>,
    ticket: Option<&moorage_ticket>,
    number: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(number, || Ok(required(peer, "peer")?.0.owes(&required(ticket, "ticket")?.0)?))
}

/// As moorage_ticket_complete, for the ticket of that number, whether or not it was destroyed. A number
/// that the peer does not owe is MOORAGE_INVALID, and changes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_peer_complete(
    peer: Option<&moorage_peer>,
    number: u64,
) -> moorage_status {
    // SAFETY: the promise of `moorage_ticket_complete`.
    guard(|| match unsafe { required(peer, "peer")?.0.complete(number) } {
        true => Ok(()),
        false => Err(invalid(format!("the peer owes no ticket {number}"))),
    })
}

/// Promises that neither the peer nor anything that it has sent can touch its loans any more. A timeout
/// or a closed socket does not prove that; docs/requests.md says what does.
///
/// It ends every ticket that the peer owes, and those that it is given later. Waiting for their loans
/// gives MOORAGE_RECALLED. `count`, which may be null, gets how many it owed.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_peer_recall(
    peer: Option<&moorage_peer>,
    count: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        // SAFETY: the promise in the comment above.
        offer(count, unsafe { required(peer, "peer")?.0.recall() });
        Ok(())
    })
}

/// Fills `debts`, whose struct_size you set. Linear in the tickets.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_peer_debts(
    peer: Option<&moorage_peer>,
    debts: *mut moorage_debts,
) -> moorage_status {
    guard(|| {
        let owed = required(peer, "peer")?.0.debts();
        let oldest_ns = owed.oldest.map_or(0, |age| age.as_nanos().try_into().unwrap_or(u64::MAX));
        let (tickets, left_to_peer, bytes) = (owed.tickets, owed.left_to_peer, owed.bytes);
        let owed = moorage_debts { struct_size: 0, tickets, left_to_peer, bytes, oldest_ns };
        // SAFETY: `debts` is null or has the size that it states.
        unsafe { write_versioned(debts, &owed) }
    })
}
