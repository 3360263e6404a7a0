//! The steps on frozen buffers, parts, batches and peers, which both kinds of world mix with their own.
//!
//! A world's actors put buffers on a *shelf* that all threads share, and take them back. A *piece* is
//! what lies there: a buffer, a part, or one holder of a frozen buffer.
//!
//! | File | Has |
//! |---|---|
//! | `pieces.rs` | What the model knows of a piece; freezing, splitting and dropping |
//! | `contents.rs` | The bytes that a piece must hold |
//! | `batches.rs` | Choosing a batch, and kernels under its guard |
//! | `loans.rs`, `peers.rs` | Lending, and the ways in which a loan ends |
//! | `ranges.rs` | Loans of ranges |
//! | `moves.rs` | Copies, gets and puts |
//! | `staged.rs` | Copies from and to the CPU's memory |
//! | `waits.rs` | That nothing waits for more than it must |

mod batches;
mod contents;
mod loans;
mod moves;
mod peers;
mod pieces;
mod ranges;
mod staged;
mod waits;

use std::sync::{Arc, Mutex};

use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::Span;
use moorage::pool::BlockPool;
use moorage::{Error, Result, Stream};

pub(crate) use self::contents::Contents;
use self::loans::Loans;
pub(crate) use self::pieces::Piece;
use crate::actor::Held;
use crate::model::{Block, Model};
use crate::steps::{Step, draw};
use crate::streams::Streams;

const MOST_PIECES: usize = 16;

type Action = fn(&mut Client) -> Option<()>;

pub(crate) const STEPS: &[Step<Action>] = &[
    ("drops of pieces", 6, |it| it.drop_any()),
    ("freezes", 6, |it| it.freeze()),
    ("new holders", 6, |it| it.share()),
    ("thaws", 7, |it| it.thaw()),
    ("splits", 5, |it| it.split()),
    ("joins", 12, |it| it.join()),
    ("kernels on batches", 16, |it| it.launch()),
    ("loans of batches", 8, |it| it.lend_batch()),
    ("loans of pieces", 6, |it| it.lend_one()),
    ("loans of ranges", 3, |it| it.lend_ranges()),
    ("moves of batches", 8, |it| it.move_batch()),
    ("ended moves", 4, |it| it.end_flight()),
    ("uploads", 2, |it| it.upload()),
    ("downloads", 2, |it| it.download()),
    ("answers", 7, |it| it.answer()),
    ("dropped tickets", 2, |it| it.drop_ticket()),
    ("recalls", 2, |it| it.kill_peer()),
    ("dropped peers", 1, |it| it.drop_peer()),
    ("stalls that were overtaken", 3, |it| it.check_apart()),
    ("loans that might be busy", 3, |it| it.check_busy()),
];

/// What these steps need of a world. Its pools have numbers.
pub(crate) trait Host: Sync {
    fn sim(&self) -> &Sim;
    /// Runs the work that both devices have so far, and says whether all of it could run.
    fn finish_all(&self) -> bool;
    fn model(&self) -> &Arc<Model>;
    fn streams(&self) -> &Streams;
    fn requests(&self) -> &Requests;
    /// Pinned blocks for staged copies.
    fn staging(&self) -> &BlockPool;
    /// Whether the device's memory has contents.
    fn has_bytes(&self) -> bool;
    /// The domain on which a pool is exposed, with its transfers paused.
    fn card(&self, pool: usize) -> Option<&SimDomain>;
    /// Whether streams may fail, and tickets be abandoned.
    fn may_quarantine(&self) -> bool;
    /// Panics unless a failure may have caused the error.
    fn excuse(&self, cause: &Error);
    /// `give_back` ends these claims.
    fn let_go(&self, claims: Vec<Arc<Block>>, give_back: Box<dyn FnOnce() + '_>);

    /// A buffer of a pool that can sleep, of which the model has been told.
    fn allocate_of_tenant(&self, _client: Client, _stream: Option<&Stream>) -> Option<Held> {
        None
    }

    fn sleeps(&self, _pool: usize) -> u64 {
        0
    }

    fn is_asleep(&self, _pool: usize) -> bool {
        false
    }

    /// How often a pool has slept without keeping its contents.
    fn discards(&self, _pool: usize) -> u64 {
        0
    }
}

/// Whoever takes both locks takes that of the loans first.
#[derive(Default)]
pub(crate) struct Requests {
    shelf: Mutex<Vec<Piece>>,
    loans: Mutex<Loans>,
}

/// What the shelf and the loans keep of one pool.
#[derive(Default)]
pub(crate) struct Holdings {
    /// The blocks of which some piece has an owner, each once.
    pub(crate) live: Vec<Span>,
    /// Each range that is on loan, with its block.
    pub(crate) lent: Vec<(Span, Span)>,
    pub(crate) tickets: usize,
    pub(crate) may_have_forgotten_guards: bool,
}

/// One thread, for one step.
pub(crate) struct Client<'a> {
    pub(crate) host: &'a dyn Host,
    pub(crate) random: fastrand::Rng,
    /// Whether no other thread takes a step meanwhile.
    pub(crate) is_alone: bool,
}

impl Client<'_> {
    pub(crate) fn step(&mut self) -> Option<()> {
        while self.host.requests().shelf.lock().unwrap().len() > MOST_PIECES {
            self.drop_any();
        }
        let (name, step) = draw(STEPS, &mut self.random);
        self.host.model().count_if(name, step(self))
    }

    fn stream(&mut self) -> Stream {
        self.host.streams().any(&mut self.random)
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    /// Takes any piece that `suits` off the shelf.
    pub(crate) fn pick(&mut self, suits: impl Fn(&Piece) -> bool) -> Option<Piece> {
        let mut shelf = self.host.requests().shelf.lock().unwrap();
        let places: Vec<_> = (0..shelf.len()).filter(|&place| suits(&shelf[place])).collect();
        self.random.choice(places).map(|place| shelf.swap_remove(place))
    }

    pub(crate) fn shelve(&self, pieces: impl IntoIterator<Item = Piece>) {
        let pieces: Vec<_> = pieces.into_iter().collect();
        self.host.requests().shelf.lock().unwrap().extend(pieces);
    }

    /// Judges the answer of a call that needs these pools awake.
    #[track_caller]
    pub(crate) fn judge<T>(&self, pools: &[usize], outcome: Result<T>) -> Option<T> {
        let is_asleep = pools.iter().any(|&pool| self.host.is_asleep(pool));
        match &outcome {
            Ok(_) => assert!(!(self.is_alone && is_asleep), "a sleeping pool's buffer was used"),
            Err(Error::Suspended) => assert!(!self.is_alone || is_asleep, "the pools are awake"),
            Err(cause) => self.host.excuse(cause),
        }
        outcome.ok()
    }

    /// Recalls every peer and drops every piece.
    pub(crate) fn give_all_back(&mut self) {
        self.end_all_loans();
        while self.drop_any().is_some() {}
    }

    /// Ends the loans that have a piece of some pools, and drops those pieces.
    pub(crate) fn give_back(&mut self, is_meant: impl Fn(usize) -> bool) {
        self.end_flight();
        let loans = self.host.requests().loans.lock().unwrap();
        let meant =
            loans.out.iter().filter(|it| it.entries.iter().any(|it| is_meant(it.block.pool)));
        let works: Vec<_> = meant.map(|lent| lent.work.clone()).collect();
        drop(loans);
        self.end_loans(&works);
        while let Some(piece) = self.pick(|piece| is_meant(piece.block.pool)) {
            piece.drop_in(self.host);
        }
    }
}

impl Requests {
    /// Ends every loan with no read or write, and drops every piece.
    pub(crate) fn cancel(self) {
        let Loans { out, flight, peers } = self.loans.into_inner().unwrap();
        flight.inspect(|flight| _ = flight.card.fail_transfers());
        // SAFETY: the peers start nothing more.
        unsafe {
            peers.iter().for_each(|peer| _ = peer.recall());
            out.into_iter().filter_map(|lent| lent.ticket).for_each(|ticket| ticket.complete());
        }
    }

    /// Call it while no thread takes a step, as also the next.
    pub(crate) fn holdings(&self, pool: usize) -> Holdings {
        let (loans, shelf) = (self.loans.lock().unwrap(), self.shelf.lock().unwrap());
        let mut holdings = Holdings::default();
        loans.add_to(&mut holdings, pool);
        for piece in shelf.iter().filter(|piece| piece.block.pool == pool) {
            holdings.live.push(piece.block.span);
            holdings.may_have_forgotten_guards |= piece.facts().may_have_forgotten_guard;
        }
        holdings.live.sort_by_key(|block| block.address);
        holdings.live.dedup();
        holdings
    }

    /// The keys of every list work.
    pub(crate) fn audit(&self, host: &dyn Host) {
        for lent in &self.loans.lock().unwrap().out {
            (0..lent.entries.len()).for_each(|index| drop(lent.open(index, host)));
        }
    }
}
