//! The tickets that one peer owes, so that they outlive the tasks that held them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::alarm::settle_together;
use super::fence::State;
use super::ticket::Ticket;
use crate::error::{Error, Result};
use crate::process::Origin;
use crate::sync::lock;

/// Another process that borrows memory, and the [`Ticket`]s that it owes. Clones are the same peer.
///
/// A ticket that a peer owes is not abandoned when it is dropped, as in a cancelled task. It stays
/// with the peer until [`complete`](Self::complete) or [`recall`](Self::recall) ends it, and its
/// memory stays out of use. If the peer's last clone is dropped first, it is abandoned after all.
///
/// ```
/// use moorage::{Access, Kind, Peer, backend::host::Host, pool::BlockPool};
///
/// let pool = BlockPool::builder(Host::source(Kind::Host)?, 4096).quota(1).build()?;
/// let peer = Peer::new();
/// let (loan, ticket) = pool.acquire()?.lend(Access::LOCAL)?;
/// peer.owes(&ticket)?;
/// drop((loan, ticket));
/// assert!(pool.try_acquire()?.is_none());
/// // SAFETY: nobody was told of the loan.
/// unsafe { peer.recall() };
/// assert!(pool.try_acquire()?.is_some());
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Peer {
    book: Arc<Mutex<Book>>,
    origin: Origin,
}

/// What a [`Peer`] owes at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Debts {
    /// The tickets that have not been completed.
    pub tickets: usize,
    /// How many of those were dropped, so that only the peer's own methods can end them.
    pub left_to_peer: usize,
    /// The bytes of their loans. A buffer that is in two of them counts twice.
    pub bytes: usize,
    /// For how long it has owed the oldest.
    pub oldest: Option<Duration>,
}

#[derive(Debug, Default)]
struct Book {
    /// By number, and so the oldest first. Some may have been completed by their holders.
    tickets: BTreeMap<u64, (Ticket, Instant)>,
    /// The count at which the completed ones are next forgotten.
    sweep_at: usize,
    is_recalled: bool,
}

impl Book {
    fn sweep(&mut self) {
        self.tickets.retain(|_, (ticket, _)| ticket.state() == State::Pending);
        self.sweep_at = 2 * self.tickets.len() + 8;
    }
}

impl Default for Peer {
    fn default() -> Self {
        Self::new()
    }
}

impl Peer {
    /// A peer that owes nothing. Make one for each connection.
    pub fn new() -> Self {
        Self { book: Arc::default(), origin: Origin::here() }
    }

    /// Makes `ticket` one that this peer owes. Returns its number, which no other ticket of this process
    /// has: send it along with the descriptor, for the peer to answer with.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if a peer owes it already. [`Error::Recalled`] if this peer has been
    /// [recalled](Self::recall): the ticket has then ended too, and its descriptor must go to nobody.
    pub fn owes(&self, ticket: &Ticket) -> Result<u64> {
        self.origin.check()?;
        let copy = ticket.copy_for_peer();
        let copy = copy.ok_or_else(|| Error::invalid("ticket", "a peer owes it already"))?;
        let mut book = lock(&self.book);
        if book.is_recalled {
            drop(book);
            // SAFETY: the caller of `recall` promised this for later tickets too.
            unsafe { copy.recall() };
            return Err(Error::Recalled);
        }
        // Across all peers, so that a late answer from an old connection ends no loan of a new one.
        static NUMBERS: AtomicU64 = AtomicU64::new(0);
        let number = NUMBERS.fetch_add(1, Ordering::Relaxed);
        if book.tickets.len() >= book.sweep_at {
            book.sweep();
        }
        book.tickets.insert(number, (copy, Instant::now()));
        Ok(number)
    }

    /// Completes the ticket of that number, whether or not it was dropped. Returns `false` if the peer
    /// does not owe one.
    ///
    /// # Safety
    ///
    /// As for [`Ticket::complete`].
    pub unsafe fn complete(&self, number: u64) -> bool {
        let owed = self.origin.is_here().then(|| lock(&self.book).tickets.remove(&number));
        let owed = owed.flatten().filter(|(ticket, _)| ticket.state() == State::Pending);
        // SAFETY: the caller's promise.
        owed.map(|(ticket, _)| unsafe { ticket.complete() }).is_some()
    }

    /// Ends every ticket that it owes, and every one that it is given later. Returns how many it owed.
    ///
    /// The memory is free for other uses again. Each loan ends with [`Error::Recalled`], since only a
    /// part of its bytes may have been moved.
    ///
    /// # Safety
    ///
    /// Neither the peer nor anything that it has sent can touch that memory any more, and nothing else
    /// uses it under those tickets. A timeout does not prove that, and nor does deregistering the
    /// memory. The manual's page on requests, `docs/requests.md`, says what does.
    pub unsafe fn recall(&self) -> usize {
        if !self.origin.is_here() {
            return 0;
        }
        let mut book = lock(&self.book);
        book.is_recalled = true;
        book.sweep();
        let owed = std::mem::take(&mut book.tickets);
        drop(book);
        let count = owed.len();
        // SAFETY: the caller's promise.
        settle_together(|| owed.into_values().for_each(|(ticket, _)| unsafe { ticket.recall() }));
        count
    }

    /// What it owes now. Linear in the tickets.
    pub fn debts(&self) -> Debts {
        if !self.origin.is_here() {
            return Debts::default();
        }
        let mut book = lock(&self.book);
        book.sweep();
        let owed = book.tickets.values();
        Debts {
            tickets: owed.len(),
            left_to_peer: owed.clone().filter(|(ticket, _)| ticket.is_stranded()).count(),
            bytes: owed.clone().map(|(ticket, _)| ticket.bytes()).fold(0, usize::saturating_add),
            oldest: owed.map(|(_, since)| since.elapsed()).next(),
        }
    }
}
