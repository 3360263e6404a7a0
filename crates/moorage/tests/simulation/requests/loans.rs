//! Lending batches, frozen buffers and parts, and what a peer does with their lists.

use std::sync::Arc;
use std::time::Duration;

use moorage::memory::Span;
use moorage::pool::Loan;
use moorage::region::Window;
use moorage::{Access, Descriptor, Error, ListDescriptor, Peer, Result, Ticket};

use super::batches::Members;
use super::moves::Flight;
use super::pieces::{Facts, Handle};
use super::{Client, Contents, Holdings, Host, Piece};
use crate::actor::range_of;
use crate::model::{Block, Work};
use crate::tasks::Task;

const MOST_LOANS: usize = 6;

#[derive(Default)]
pub(super) struct Loans {
    pub(super) out: Vec<Lent>,
    pub(super) flight: Option<Flight>,
    pub(super) peers: [Peer; 2],
}

/// A loan whose ticket has not ended.
pub(super) struct Lent {
    /// As it came over the wire.
    pub(super) list: ListDescriptor,
    pub(super) entries: Vec<Entry>,
    pub(super) work: Work,
    /// `None` once it was dropped, which it is only while a peer owes it.
    pub(super) ticket: Option<Ticket>,
    /// The place of the peer that owes it, and its number there.
    pub(super) debt: Option<(usize, u64)>,
    /// The loan of a single buffer, unless it was dropped.
    pub(super) loan: Option<(Loan, Facts)>,
}

pub(super) struct Entry {
    pub(super) block: Arc<Block>,
    pub(super) span: Span,
    /// What the peer finds there, just before the loan ends.
    pub(super) found: Contents,
    /// What it then writes.
    pub(super) left: Contents,
}

impl Entry {
    pub(super) fn of(piece: &Piece, host: &dyn Host) -> Self {
        let (block, span) = (piece.block.clone(), piece.span());
        Self { block, span, found: piece.expected(host), left: Contents::default() }
    }

    /// # Safety
    ///
    /// The window is onto this entry, whose loan has not ended.
    unsafe fn touch_through(&self, window: &dyn Window) -> Result<()> {
        let mut found = self.found.samples.clone();
        // SAFETY: the caller's promise. The simulator touches the bytes only in the flush.
        unsafe {
            for (offset, byte) in &mut found {
                *byte = !*byte;
                window.get(Span::host(&raw mut *std::slice::from_mut(byte)), *offset)?;
            }
            for (offset, byte) in &self.left.samples {
                window.put(Span::host(std::slice::from_ref(byte)), *offset)?;
            }
        }
        window.flush(Duration::from_secs(60))?;
        assert_eq!(found, self.found.samples, "a peer did not find the last write");
        Ok(())
    }
}

impl Lent {
    /// Sends the list over the wire.
    pub(super) fn new(sent: &ListDescriptor, entries: Vec<Entry>, ticket: Ticket) -> Self {
        let list = ListDescriptor::from_bytes(&sent.to_bytes()).unwrap();
        assert_eq!(&list, sent);
        let ranges = list.entries().iter().map(|it| (it.address.0 as usize, it.len));
        assert!(ranges.eq(entries.iter().map(|it| (it.span.address.0, it.span.len))));
        let work = Work::new(true, false);
        Self { list, entries, work, ticket: Some(ticket), debt: None, loan: None }
    }

    /// `None` where the loan is for a local transport.
    pub(super) fn open(&self, index: usize, host: &dyn Host) -> Option<Box<dyn Window>> {
        let card = host.card(self.entries[index].block.pool);
        let card = card.filter(|_| self.list.access() != Access::LOCAL)?;
        // SAFETY: a pool of that domain made the list.
        let window = unsafe { self.list.describe_entry(index)?.open(&*card.rma()) };
        Some(window.expect("a key of a list ended before its ticket"))
    }

    /// The peer's reads and writes, which come as late as they can.
    pub(super) fn touch(&self, host: &dyn Host) {
        for (index, entry) in self.entries.iter().enumerate() {
            // SAFETY: the ticket is still out, and only an entry that may be written has bytes to leave.
            unsafe {
                match self.open(index, host) {
                    Some(window) => entry.touch_through(&*window).unwrap(),
                    None => {
                        entry.found.check(host.sim(), host.model(), entry.span);
                        entry.left.write(host.sim(), entry.span);
                    }
                }
            }
        }
    }
}

impl Loans {
    pub(super) fn add_to(&self, holdings: &mut Holdings, pool: usize) {
        let of_flight = self.flight.iter().map(|flight| &flight.entries);
        for entries in self.out.iter().map(|lent| &lent.entries).chain(of_flight) {
            let own = || entries.iter().filter(|entry| entry.block.pool == pool);
            holdings.lent.extend(own().map(|entry| (entry.span, entry.block.span)));
            holdings.tickets += own().take(1).count();
        }
        let owned = self.out.iter().filter(|it| it.loan.is_some()).map(|it| &it.entries[0].block);
        holdings.live.extend(owned.filter(|block| block.pool == pool).map(|block| block.span));
    }
}

impl Client<'_> {
    pub(super) fn make_room_for_loan(&mut self) {
        if self.host.requests().loans.lock().unwrap().out.len() >= MOST_LOANS {
            self.answer();
        }
    }

    /// The entry of a piece that has just been lent.
    fn enter(&mut self, piece: &Piece, writes: bool) -> Entry {
        let mut entry = Entry::of(piece, self.host);
        if writes {
            entry.left = Contents::random(&mut self.random, entry.span.len, entry.found.discards);
            piece.facts().contents = entry.left.clone();
        }
        entry
    }

    pub(super) fn lend_batch(&mut self) -> Option<()> {
        self.make_room_for_loan();
        let (host, is_local) = (self.host, self.one_in(4));
        let mut members = self.pick_members(|it| is_local || host.card(it.block.pool).is_some())?;
        let access = match is_local {
            true => Access::LOCAL,
            false if members.reads.is_empty() && !self.one_in(4) => Access::REMOTE_ALL,
            false => Access::REMOTE_READ,
        };
        self.make_way(&mut members);
        let lent = self.start_batch_loan(&mut members, access).map(|(list, ticket)| {
            let may_write = access != Access::REMOTE_READ;
            let entries = members.iter().map(|(it, writes)| self.enter(it, writes && may_write));
            let lent = Lent::new(&list, entries.collect(), ticket);
            members.note(&lent.work);
            self.send(&mut host.requests().loans.lock().unwrap(), lent);
        });
        self.shelve(members.into_pieces());
        lent
    }

    /// Lends in any of the ways. A task may be cancelled, and a peer may have died already.
    pub(super) fn start_batch_loan(
        &mut self,
        members: &mut Members,
        access: Access,
    ) -> Option<(ListDescriptor, Ticket)> {
        let (pools, spans, earlier) = (members.pools(), members.spans(), members.earlier());
        let outcome = match self.random.u8(..4) {
            0 => Some(members.batch().try_lend(access)).filter(is_not_busy)?,
            1 => self.run_or_cancel(members.batch().lend_async(access))?,
            _ => members.batch().lend(access),
        };
        let (loan, ticket) = self.judge(&pools, outcome)?;
        assert!(earlier.iter().all(Work::is_done), "a batch was lent while in use");
        assert!(loan.spans().eq(spans) && loan.poll() == Ok(false));
        let mut keys: Vec<_> =
            loan.descriptor().groups().iter().filter_map(|it| it.key("card")).collect();
        keys.sort();
        assert!(keys.windows(2).all(|pair| pair[0] != pair[1]), "a list names a key twice");
        if self.one_in(16) {
            let dead = Peer::new();
            // SAFETY: nobody was told of the loan.
            assert_eq!(unsafe { dead.recall() }, 0);
            assert_eq!(dead.owes(&ticket), Err(Error::Recalled));
            let ended = Task::new(loan.into_future()).poll();
            assert_eq!(ended, Some(Err(Error::Recalled)));
            return None;
        }
        Some((loan.descriptor().clone(), ticket))
    }

    pub(super) fn lend_one(&mut self) -> Option<()> {
        self.make_room_for_loan();
        let host = self.host;
        let piece = self.pick(|piece| host.card(piece.block.pool).is_some())?;
        if piece.is_own() {
            return self.lend_own(piece);
        }
        // It may have been frozen during a loan that writes it.
        self.end_loans(&piece.earlier(false));
        let lent = self.lend_frozen(&piece);
        self.shelve([piece]);
        lent
    }

    fn lend_frozen(&mut self, piece: &Piece) -> Option<()> {
        let (Handle::Frozen(frozen), host) = (&piece.handle, self.host) else { return None };
        let outcome = match self.random.u8(..4) {
            0 => Some(frozen.try_lend()).filter(is_not_busy)?,
            1 => self.run_or_cancel(frozen.lend_async())?,
            _ => frozen.lend(),
        };
        let (descriptor, ticket) = self.judge(&[piece.block.pool], outcome)?;
        assert!(piece.earlier(false).is_empty(), "a frozen buffer was lent before its last write");
        let lent = Lent::new(&list_of(&descriptor), vec![Entry::of(piece, host)], ticket);
        piece.facts().works.push(lent.work.reading_if(true));
        self.send(&mut host.requests().loans.lock().unwrap(), lent);
        host.model().count("loans of frozen buffers");
        Some(())
    }

    /// Such a loan waits for all work, even if the peer only reads.
    fn lend_own(&mut self, piece: Piece) -> Option<()> {
        let (host, earlier, span) = (self.host, piece.earlier(true), piece.span());
        self.end_loans(&earlier);
        let writes = self.random.bool();
        let (buffer, block, mut facts) = piece.into_own();
        let (loan, ticket) =
            match buffer.lend(if writes { Access::REMOTE_ALL } else { Access::REMOTE_READ }) {
                Ok(lent) => self.judge(&[block.pool], Ok(lent))?,
                Err(refused) => {
                    self.judge::<()>(&[block.pool], Err(refused.cause));
                    self.shelve([Piece::own(refused.value, block, facts)]);
                    return None;
                }
            };
        assert!(earlier.iter().all(Work::is_done), "a buffer was lent while in use");
        let found = facts.contents.as_of(host, block.pool);
        let mut entry = Entry { block, span, found, left: Contents::default() };
        if writes {
            entry.left = Contents::random(&mut self.random, span.len, entry.found.discards);
            facts.contents = entry.left.clone();
        }
        facts.may_have_forgotten_guard = false;
        let mut lent = Lent::new(&list_of(loan.descriptor()), vec![entry], ticket);
        facts.works.push(lent.work.clone());
        if self.random.bool() {
            lent.loan = Some((loan, facts));
        } else {
            host.model().release(range_of(span), facts.works);
            drop(loan);
        }
        self.send(&mut host.requests().loans.lock().unwrap(), lent);
        Some(())
    }

    /// Runs a task to its end, or cancels it where it first has to wait.
    fn run_or_cancel<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let mut task = Task::new(future);
        task.poll().or_else(|| {
            let is_cancelled = self.random.bool();
            self.host.model().count(if is_cancelled { "cancelled loans" } else { "awaited loans" });
            (!is_cancelled).then(|| task.finish(self.host))
        })
    }
}

fn is_not_busy<T>(outcome: &Result<T>) -> bool {
    !matches!(outcome, Err(Error::Busy(_)))
}

fn list_of(descriptor: &Descriptor) -> ListDescriptor {
    ListDescriptor::from_descriptors(descriptor.access(), [descriptor]).unwrap()
}
