//! Moving the contents of some pieces to others: by a stream, a get or a put.

use std::time::Duration;

use moorage::backend::sim::SimDomain;
use moorage::region::Transfer;
use moorage::{Access, Buffer};

use super::batches::Members;
use super::loans::{Entry, Lent};
use super::{Client, Contents, Host, Piece};
use crate::model::Work;

/// A get or a put that has started. A card fails all of its transfers at once, so there is only one.
pub(super) struct Flight {
    /// The local side.
    pub(super) entries: Vec<Entry>,
    pub(super) work: Work,
    /// That of the other side.
    pub(super) loan: Work,
    /// `None` if it was dropped.
    transfer: Option<Transfer>,
    pub(super) card: SimDomain,
    /// How many entries it moves before it fails, if it does.
    fails_after: Option<usize>,
}

impl Flight {
    pub(super) fn land(self, host: &dyn Host) {
        let Self { entries, work, transfer, card, fails_after, .. } = self;
        let moved = fails_after.unwrap_or(entries.len() - 1);
        assert_eq!(card.advance_transfers(moved), moved);
        assert!(transfer.iter().all(|it| it.poll() == Ok(false)), "a transfer ended early");
        work.finish();
        let end = || match fails_after {
            Some(_) => assert_eq!(card.fail_transfers(), 1),
            None => assert_eq!(card.advance_transfers(usize::MAX), 1),
        };
        host.let_go(entries.into_iter().map(|entry| entry.block).collect(), Box::new(end));
        let outcome = transfer.map(|transfer| transfer.wait_timeout(Duration::ZERO));
        assert!(outcome.iter().all(|it| it.is_err() == fails_after.is_some()), "{outcome:?}");
    }
}

impl Client<'_> {
    pub(super) fn end_flight(&mut self) -> Option<()> {
        let loans = &mut *self.host.requests().loans.lock().unwrap();
        loans.flight.take().map(|flight| flight.land(self.host))
    }

    pub(super) fn move_batch(&mut self) -> Option<()> {
        let mut pairs = Members::default();
        (0..self.random.u8(1..4)).for_each(|_| _ = self.add_pairs(&mut pairs));
        if pairs.reads.is_empty() {
            return None;
        }
        let seed = self.random.u64(..);
        fastrand::Rng::with_seed(seed).shuffle(&mut pairs.reads);
        fastrand::Rng::with_seed(seed).shuffle(&mut pairs.writes);
        self.make_way(&mut pairs);
        if self.one_in(3) {
            let copied = self.copy(&mut pairs);
            self.shelve(pairs.into_pieces());
            copied
        } else {
            let mut sources = Members { reads: pairs.reads, writes: Vec::new() };
            let mut targets = Members { reads: Vec::new(), writes: pairs.writes };
            let started = self.transfer(&mut sources, &mut targets);
            self.shelve(sources.into_pieces().chain(targets.into_pieces()));
            started
        }
    }

    /// Adds a source and a target, cut to one length, or some of their parts, which are neighbours.
    fn add_pairs(&mut self, pairs: &mut Members) -> Option<()> {
        let target = self.pick(Piece::is_own)?;
        let Some(source) = self.pick(|it| it.is_own() || it.span().len <= target.span().len) else {
            self.shelve([target]);
            return None;
        };
        let len = source.span().len.min(target.span().len);
        let [source, target] = [source, target].map(|piece| {
            if piece.span().len == len {
                return piece;
            }
            let [head, rest] = piece.split_at(len);
            self.shelve([rest]);
            head
        });
        if !source.is_own() || !self.one_in(3) {
            pairs.reads.push(source);
            pairs.writes.push(target);
            return Some(());
        }
        let [sources, targets] = [source, target].map(|piece| piece.split(len.div_ceil(3)));
        for (source, target) in sources.into_iter().zip(targets) {
            if self.one_in(4) && !pairs.reads.is_empty() {
                self.shelve([source, target]);
            } else {
                pairs.reads.push(source);
                pairs.writes.push(target);
            }
        }
        Some(())
    }

    fn copy(&mut self, pairs: &mut Members) -> Option<()> {
        let (host, stream, earlier) = (self.host, self.stream(), pairs.earlier());
        let before: Vec<_> = pairs.writes.iter().map(|it| host.discards(it.block.pool)).collect();
        // Nothing can be enqueued between the copies and their event, so the work counts as done as it
        // begins. The contents show the rest.
        let work = Work::default();
        let begin = work.clone();
        host.sim().enqueue(&stream, move || begin.finish()).unwrap();
        let targets = pairs.writes.iter_mut().map(Piece::buffer_mut);
        let outcome = Buffer::copy_batch(targets, pairs.reads.iter().map(Piece::buffer), &stream);
        pairs.writes.iter().for_each(|target| target.facts().contents = Contents::default());
        self.judge(&pairs.pools(), outcome)?;
        let model = host.model().clone();
        let check =
            move || model.require(earlier.iter().all(Work::is_done), "a copy overtook work");
        host.sim().enqueue(&stream, check).unwrap();
        pairs.note(&work);
        for ((source, target), discards) in pairs.reads.iter().zip(&pairs.writes).zip(before) {
            target.facts().contents = Contents { discards, ..source.expected(host) };
        }
        host.model().count("copies of batches");
        Some(())
    }

    /// Lends one side, and has the other get or put its list. That stays in flight.
    fn transfer(&mut self, sources: &mut Members, targets: &mut Members) -> Option<()> {
        let (host, is_get) = (self.host, self.random.bool());
        let (remote, local, access) = match is_get {
            true => (&mut *sources, &mut *targets, Access::REMOTE_READ),
            false => (&mut *targets, &mut *sources, Access::REMOTE_ALL),
        };
        let card = host.card(remote.pools()[0])?;
        let is_on_card = |pool| host.card(pool).is_some_and(|it| std::ptr::eq(it, card));
        remote.pools().into_iter().all(is_on_card).then_some(())?;
        let (list, ticket) = self.start_batch_loan(remote, access)?;
        let entries_of = |side: &Members| side.iter().map(|(it, _)| Entry::of(it, host)).collect();
        let mut lent = Lent::new(&list, entries_of(remote), ticket);
        remote.note(&lent.work);
        let (loans, earlier) = (&mut *host.requests().loans.lock().unwrap(), local.earlier());
        loans.flight.take().into_iter().for_each(|flight| flight.land(host));
        // SAFETY: the card made the list, whose loan ends only after the flight.
        let started = unsafe {
            match is_get {
                true => local.batch().get(&lent.list, &*card.rma()),
                false => local.batch().put(&lent.list, &*card.rma()),
            }
        };
        if let Some(transfer) = self.judge(&local.pools(), started) {
            assert!(earlier.iter().all(Work::is_done), "a transfer began on buffers in use");
            let (work, loan, entries) =
                (Work::new(true, false), lent.work.clone(), entries_of(local));
            local.note(&work);
            let fails_after = self.one_in(6).then(|| self.random.usize(..lent.entries.len()));
            for (source, target) in sources.reads.iter().zip(&targets.writes) {
                let samples = fails_after.map_or(source.expected(host).samples, |_| Vec::new());
                let discards = host.discards(target.block.pool);
                target.facts().contents = Contents { samples, discards };
            }
            if !is_get {
                lent.entries = entries_of(targets);
            }
            let transfer = self.random.bool().then_some(transfer);
            host.model().count(if is_get { "gets" } else { "puts" });
            let card = card.clone();
            loans.flight = Some(Flight { entries, work, loan, transfer, card, fails_after });
        }
        self.send(loans, lent);
        loans.flight.as_ref().map(drop)
    }
}
