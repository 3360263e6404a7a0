//! Choosing the pieces of a batch, and kernels under its guard.

use std::thread;
use std::time::Duration;

use moorage::backend::sim::SimQueue;
use moorage::memory::Span;
use moorage::stream::{Ownership, Queue};
use moorage::{Batch, Stream};

use super::{Client, Contents, Piece};
use crate::model::Work;
use crate::tasks::Task;

/// The pieces of one batch, which has those that it reads first.
#[derive(Default)]
pub(super) struct Members {
    pub(super) reads: Vec<Piece>,
    pub(super) writes: Vec<Piece>,
}

/// How a guard ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Drop,
    Finish,
    Forget,
}

impl Members {
    /// With a frozen piece as one that it reads, and any other as one that it writes.
    pub(super) fn of(piece: Piece) -> Self {
        let (writes, reads) = [piece].into_iter().partition(Piece::is_own);
        Self { reads, writes }
    }

    pub(super) fn batch(&mut self) -> Batch<'_> {
        let batch = Batch::new().read(self.reads.iter().map(Piece::buffer));
        batch.write(self.writes.iter_mut().map(Piece::buffer_mut))
    }

    /// Each piece, and whether the batch may write it.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&Piece, bool)> {
        self.reads.iter().map(|it| (it, false)).chain(self.writes.iter().map(|it| (it, true)))
    }

    pub(super) fn spans(&self) -> Vec<Span> {
        self.iter().map(|(piece, _)| piece.span()).collect()
    }

    pub(super) fn pools(&self) -> Vec<usize> {
        self.iter().map(|(piece, _)| piece.block.pool).collect()
    }

    /// The unfinished work that the batch must follow.
    pub(super) fn earlier(&self) -> Vec<Work> {
        self.iter().flat_map(|(piece, writes)| piece.earlier(writes)).collect()
    }

    /// Those of the loans, for which a call would block.
    pub(super) fn loans_in_the_way(&self) -> Vec<Work> {
        self.earlier().into_iter().filter(|work| work.bars_reuse).collect()
    }

    pub(super) fn note(&self, work: &Work) {
        self.iter().for_each(|(it, writes)| it.facts().works.push(work.reading_if(!writes)));
    }

    pub(super) fn into_pieces(self) -> impl Iterator<Item = Piece> {
        self.reads.into_iter().chain(self.writes)
    }
}

impl Client<'_> {
    pub(super) fn pick_members(&mut self, suits: impl Fn(&Piece) -> bool) -> Option<Members> {
        let (mut members, only_reads) = (Members::default(), self.one_in(3));
        for _ in 0..self.random.u8(1..7) {
            match self.pick(&suits) {
                Some(it) if it.is_own() && !only_reads && !self.one_in(4) => {
                    members.writes.push(it)
                }
                piece => members.reads.extend(piece),
            }
        }
        Some(members).filter(|it| it.iter().next().is_some())
    }

    /// Ends the loans that the batch would block for, having checked that it is not ready before.
    pub(super) fn make_way(&mut self, members: &mut Members) {
        let loans = members.loans_in_the_way();
        if !loans.is_empty() {
            let is_ready = matches!(Task::new(members.batch().ready()).poll(), Some(Ok(_)));
            assert!(!is_ready || loans.iter().all(Work::is_done), "a batch is ready during a loan");
            self.end_loans(&loans);
        }
    }

    pub(super) fn launch(&mut self) -> Option<()> {
        let (mut members, stream, host) = (self.pick_members(|_| true)?, self.stream(), self.host);
        // On another kind of stream, a forgotten guard quarantines its buffers.
        let ownership = stream.downcast::<SimQueue>()?.ownership();
        let is_lazy = matches!(ownership, Ownership::Owned | Ownership::Kept);
        let end = match self.random.u8(..16) {
            0 if is_lazy => End::Forget,
            1..4 => End::Finish,
            _ => End::Drop,
        };
        let loans = members.loans_in_the_way();
        // A world with one thread must repeat exactly.
        let launched = if self.is_alone || loans.is_empty() {
            self.make_way(&mut members);
            self.launch_on(&mut members, &stream, end)
        } else {
            let mut peer = Client { host, random: self.random.fork(), is_alone: false };
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_micros(200));
                    peer.end_loans(&loans);
                });
                let launched = self.launch_on(&mut members, &stream, end);
                host.model().count_if("guards that blocked for a loan", launched)
            })
        };
        self.shelve(members.into_pieces());
        launched
    }

    /// Enqueues a kernel which checks what ran before it and what that left, and then writes.
    pub(super) fn launch_on(&mut self, all: &mut Members, stream: &Stream, end: End) -> Option<()> {
        let (host, earlier, work) = (self.host, all.earlier(), Work::default());
        let (pools, spans, first_write) = (all.pools(), all.spans(), all.reads.len());
        let known: Vec<_> = all.iter().map(|(piece, _)| piece.expected(host)).collect();
        let guard = self.judge(&pools, all.batch().use_on(stream))?;
        assert_eq!(guard.spans(), spans);
        let has_waited = earlier.iter().all(|work| !work.bars_reuse || work.is_done());
        assert!(has_waited, "a guard began during a loan");
        // No pool can sleep under the guard, but one may have just before.
        let found = known.iter().zip(pools).map(|(contents, pool)| contents.as_of(host, pool));
        let found: Vec<_> = found.zip(spans).collect();
        let new = found[first_write..]
            .iter()
            .map(|(old, span)| (Contents::random(&mut self.random, span.len, old.discards), *span));
        let left: Vec<_> = new.collect();
        let (sim, model) = (host.sim().clone(), host.model().clone());
        let (written, this) = (left.clone(), work.clone());
        let kernel = move || {
            model.require(earlier.iter().all(Work::is_done), "a batch overtook earlier work");
            found.iter().for_each(|(contents, span)| contents.check(&sim, &model, *span));
            // SAFETY: the guard lets the kernel write these.
            written.iter().for_each(|(contents, span)| unsafe { contents.write(&sim, *span) });
            this.finish();
        };
        host.sim().enqueue(stream, kernel).unwrap();
        match end {
            End::Drop => drop(guard),
            End::Forget => std::mem::forget(guard),
            End::Finish => {
                let has_passed = guard.finish().and_then(|fence| fence.poll()) == Ok(true);
                assert!(!has_passed || work.is_done(), "the fence of a batch passed early");
            }
        }
        all.note(&work);
        for (piece, (contents, _)) in all.writes.iter().zip(left) {
            let mut facts = piece.facts();
            (facts.contents, facts.may_have_forgotten_guard) = (contents, false);
        }
        if end == End::Forget {
            all.iter().for_each(|(piece, _)| piece.facts().may_have_forgotten_guard = true);
            host.model().count("forgotten guards");
        }
        Some(())
    }
}
