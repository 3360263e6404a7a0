//! The ways in which a loan ends: its peer answers, dies, or is dropped.

use std::mem::take;

use moorage::{Error, Peer};

use super::loans::{Lent, Loans};
use super::{Client, Piece};
use crate::actor::range_of;
use crate::model::Work;

impl Lent {
    fn is_owed_by(&self, peer: usize) -> bool {
        self.debt.is_some_and(|(place, _)| place == peer)
    }
}

impl Loans {
    fn take_if(&mut self, suits: impl Fn(&Lent) -> bool) -> Vec<Lent> {
        self.out.extract_if(.., |lent| suits(lent)).collect()
    }

    fn check_debts(&self, peer: usize) {
        let owed = || self.out.iter().filter(|lent| lent.is_owed_by(peer));
        let dropped = owed().filter(|lent| lent.ticket.is_none()).count();
        let bytes = owed().flat_map(|lent| &lent.entries).map(|entry| entry.span.len).sum();
        let debts = self.peers[peer].debts();
        assert_eq!(
            (debts.tickets, debts.left_to_peer, debts.bytes),
            (owed().count(), dropped, bytes)
        );
    }
}

impl Client<'_> {
    /// Most loans go to a peer, and the tasks of many are cancelled.
    pub(super) fn send(&mut self, loans: &mut Loans, mut lent: Lent) {
        if let Some(ticket) = lent.ticket.as_ref().filter(|_| !self.one_in(4)) {
            let peer = self.random.usize(..loans.peers.len());
            lent.debt = Some((peer, loans.peers[peer].owes(ticket).unwrap()));
            lent.ticket.take_if(|_| self.random.bool());
        }
        loans.out.push(lent);
    }

    pub(super) fn drop_ticket(&mut self) -> Option<()> {
        let loans = &mut self.host.requests().loans.lock().unwrap().out;
        let place = self.random.choice(0..loans.len())?;
        let Lent { ticket, debt, .. } = &mut loans[place];
        ticket.take_if(|_| debt.is_some()).map(drop)
    }

    pub(super) fn answer(&mut self) -> Option<()> {
        let loans = &mut *self.host.requests().loans.lock().unwrap();
        let lent = loans.out.swap_remove(self.random.choice(0..loans.out.len())?);
        self.complete(loans, lent);
        Some(())
    }

    /// Ends the loans and the transfer that these works stand for.
    pub(super) fn end_loans(&mut self, works: &[Work]) {
        let is_meant = |work: &Work| works.iter().any(|it| it.is(work));
        let loans = &mut *self.host.requests().loans.lock().unwrap();
        loans.flight.take_if(|it| is_meant(&it.work)).into_iter().for_each(|it| it.land(self.host));
        for lent in loans.take_if(|lent| is_meant(&lent.work)) {
            self.complete(loans, lent);
        }
    }

    /// Recalls every peer, and answers for the loans that none owes.
    pub(crate) fn end_all_loans(&mut self) {
        let loans = &mut *self.host.requests().loans.lock().unwrap();
        loans.flight.take().into_iter().for_each(|flight| flight.land(self.host));
        (0..loans.peers.len()).for_each(|peer| self.recall(loans, peer));
        take(&mut loans.out).into_iter().for_each(|lent| self.complete(loans, lent));
    }

    /// The last that a peer does with a loan.
    fn finish_work(&self, loans: &mut Loans, lent: &Lent) {
        let flight = loans.flight.take_if(|flight| flight.loan.is(&lent.work));
        flight.into_iter().for_each(|flight| flight.land(self.host));
        lent.touch(self.host);
        lent.work.finish();
    }

    fn complete(&mut self, loans: &mut Loans, mut lent: Lent) {
        self.finish_work(loans, &lent);
        let (debt, ticket) = (lent.debt, lent.ticket.take());
        let by_number = debt.is_some() && (ticket.is_none() || self.random.bool());
        // SAFETY: the peer has finished with the loan.
        let answer = || debt.is_some_and(|(peer, it)| unsafe { loans.peers[peer].complete(it) });
        if by_number {
            self.host.model().count("answers by number");
        }
        self.take_back(vec![lent], false, || {
            match by_number {
                true => assert!(answer(), "a peer did not know a ticket that it owes"),
                // SAFETY: as above.
                false => unsafe { ticket.unwrap().complete() },
            }
            assert!(!answer(), "a peer owed a ticket that had ended");
        });
    }

    /// Has `end_tickets` end these loans, and shelves the buffers that they give back.
    fn take_back(&self, ended: Vec<Lent>, is_recall: bool, end_tickets: impl FnOnce()) {
        let (mut blocks, mut singles, mut tickets) = (Vec::new(), Vec::new(), Vec::new());
        for Lent { entries, loan, ticket, .. } in ended {
            singles.extend(loan.map(|(loan, facts)| (loan, entries[0].block.clone(), facts)));
            blocks.extend(entries.into_iter().map(|entry| entry.block));
            tickets.push(ticket);
        }
        self.host.let_go(blocks, Box::new(end_tickets));
        for (loan, block, facts) in singles {
            assert_eq!(loan.poll(), if is_recall { Err(Error::Recalled) } else { Ok(true) });
            self.shelve([Piece::own(loan.take_back().unwrap(), block, facts)]);
        }
    }

    pub(super) fn kill_peer(&mut self) -> Option<()> {
        let loans = &mut *self.host.requests().loans.lock().unwrap();
        let peer = self.random.usize(..loans.peers.len());
        self.recall(loans, peer);
        Some(())
    }

    /// The peer touches all that it has, and dies before it answers. A new one takes its place.
    fn recall(&self, loans: &mut Loans, peer: usize) {
        loans.check_debts(peer);
        let (owed, dead) = (loans.take_if(|it| it.is_owed_by(peer)), take(&mut loans.peers[peer]));
        for lent in &owed {
            self.finish_work(loans, lent);
            self.host.model().count("recalled tickets");
        }
        let count = owed.len();
        // SAFETY: the peer touches nothing more.
        self.take_back(owed, true, || assert_eq!(unsafe { dead.recall() }, count));
        assert_eq!(dead.debts(), Peer::new().debts());
    }

    /// The tickets that are left to the peer alone are abandoned, and the others are their holders' again.
    pub(super) fn drop_peer(&mut self) -> Option<()> {
        let (host, loans) = (self.host, &mut *self.host.requests().loans.lock().unwrap());
        let peer = self.random.usize(..loans.peers.len());
        loans.check_debts(peer);
        for lent in loans.take_if(|lent| lent.is_owed_by(peer) && lent.ticket.is_none()) {
            if !host.may_quarantine() || !self.one_in(3) {
                self.complete(loans, lent);
                continue;
            }
            let flight = loans.flight.take_if(|flight| flight.loan.is(&lent.work));
            flight.into_iter().for_each(|flight| flight.land(host));
            host.model().count("abandoned tickets");
            if let Some((loan, facts)) = lent.loan {
                host.model().release(range_of(loan.span()), facts.works);
            }
        }
        loans.peers[peer] = Peer::new();
        loans.out.iter_mut().filter(|it| it.is_owed_by(peer)).for_each(|lent| lent.debt = None);
        Some(())
    }
}
