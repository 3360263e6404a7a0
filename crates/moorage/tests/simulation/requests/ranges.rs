//! Lending ranges of pieces, which blocks for nothing and leaves the wait to the caller.

use moorage::pool::RangeLending;
use moorage::{Access, ListDescriptor, Result};

use super::Client;
use super::batches::Members;
use super::loans::{Entry, Lent};
use crate::model::Work;

impl Client<'_> {
    pub(super) fn lend_ranges(&mut self) -> Option<()> {
        self.make_room_for_loan();
        let host = self.host;
        let mut members = self.pick_members(|piece| host.card(piece.block.pool).is_some())?;
        members.reads.append(&mut members.writes);
        self.make_way(&mut members);
        let lent = self.lend_range_of_each(&members);
        self.shelve(members.into_pieces());
        lent
    }

    fn lend_range_of_each(&mut self, members: &Members) -> Option<()> {
        let (host, pieces, earlier) = (self.host, &members.reads, members.earlier());
        let mut any_range = |len| {
            let start = self.random.usize(..len);
            start..self.random.usize(start..len) + 1
        };
        let ranges: Vec<_> = pieces.iter().map(|piece| any_range(piece.span().len)).collect();
        let mut lending = RangeLending::new(ranges.iter().map(|range| range.len()).sum());
        // SAFETY: the peer only reads, and learns of the loan after the writes have passed.
        let added = pieces.iter().zip(&ranges).map(|(piece, range)| unsafe {
            Ok(lending.add(piece.buffer(), range.start, range.len(), Access::REMOTE_READ)?.0)
        });
        let descriptors = self.judge(&members.pools(), added.collect::<Result<Vec<_>>>())?;
        let (ticket, writes) = lending.begin();
        if let Err(cause) = writes.unfinished().try_for_each(|fence| fence.wait()) {
            host.excuse(&cause);
            // SAFETY: nobody was told of the loan.
            unsafe { ticket.complete() };
            return None;
        }
        assert!(earlier.iter().all(Work::is_done), "the fences of a range left out a write");
        let entries = pieces.iter().zip(ranges).map(|(piece, range)| {
            let whole = Entry::of(piece, host);
            let span = whole.span.part(range.start, range.len()).unwrap();
            Entry { span, found: whole.found.part(range), ..whole }
        });
        let list = ListDescriptor::from_descriptors(Access::REMOTE_READ, &descriptors).unwrap();
        let lent = Lent::new(&list, entries.collect(), ticket);
        members.note(&lent.work);
        self.send(&mut host.requests().loans.lock().unwrap(), lent);
        Some(())
    }
}
