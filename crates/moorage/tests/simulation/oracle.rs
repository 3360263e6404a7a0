//! Whether each refusal was deserved, judged only by what the program itself held.
//!
//! Memory is *held* from the start of its request until the last claim on its block has ended. All
//! other memory is idle, or pending on a stream that the pool could wait for. So a request may be
//! refused only if what was held at some time during it leaves no room under the limit that the
//! error names. Other threads make that an upper bound; with one thread it is exact.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use moorage::memory::Span;
use moorage::{Limit, OutOfMemory};

use crate::adopted::{ADOPTED, without_owners};
use crate::model::Block;

/// The three pools, and then the block pool.
pub(crate) const POOLS: usize = 4;
pub(crate) const BLOCKS: usize = 3;
pub(crate) const BLOCK_LEN: usize = 20_000;
/// What the simulator rounds allocations to, and the pools align buffers to.
const UNIT: usize = 256;

/// Pool 0 has the limit, 0 and 1 share the budget, and 1 and the block pool take keys.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) pool: usize,
    pub(crate) budget: usize,
    pub(crate) capacity: usize,
    pub(crate) quota: usize,
    pub(crate) keys: usize,
}

/// The pieces in which a pool gives memory back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pieces {
    Pages(usize),
    Segments,
    Buffers,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask {
    pub(crate) pool: usize,
    pub(crate) len: usize,
    /// More than 1 for a batch of blocks.
    pub(crate) count: usize,
    pub(crate) alignment: usize,
    /// The tick at which the request began.
    pub(crate) began: u64,
}

#[derive(Debug)]
struct Hold {
    ask: Ask,
    block: Range<usize>,
    /// The memory that cannot go back to the driver because of it.
    pins: Range<usize>,
    /// The ticks between which it surely had an owner. It grows as claims end.
    owned: Range<u64>,
    /// The tick by which the pool surely had it back.
    ended: u64,
}

#[derive(Debug)]
struct Refusal {
    ask: Ask,
    ended: u64,
    /// The limits of which one must have been met. There are none if the program gave up by itself.
    blamed: Vec<Limit>,
    /// What the pool said, for whoever reads a verdict.
    error: Option<OutOfMemory>,
}

pub(crate) struct Oracle {
    limits: Limits,
    pieces: [Pieces; POOLS],
    clock: AtomicU64,
    holds: Mutex<Vec<Hold>>,
    refusals: Mutex<Vec<Refusal>>,
}

/// Sorts runs, and joins those that overlap, or that touch if `may_touch` is false.
pub(crate) fn join(mut runs: Vec<Range<usize>>, may_touch: bool) -> Vec<Range<usize>> {
    runs.sort_by_key(|run| run.start);
    runs.dedup_by(|next, run| {
        let joins = next.start < run.end || (next.start == run.end && !may_touch);
        run.end = if joins { run.end.max(next.end) } else { run.end };
        joins
    });
    runs
}

/// Up to 1 MiB, a pool has 32 sizes in each octave.
fn size_of_class(len: usize) -> usize {
    len.next_multiple_of(if len > 1 << 20 {
        UNIT
    } else {
        (len.next_power_of_two() / 64).max(UNIT)
    })
}

impl Oracle {
    pub(crate) fn new(limits: Limits, pieces: [Pieces; POOLS]) -> Self {
        let (clock, holds, refusals) = Default::default();
        Self { limits, pieces, clock, holds, refusals }
    }

    pub(crate) fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }

    fn block_size(&self, ask: &Ask) -> usize {
        match self.pieces[ask.pool] {
            _ if ask.pool == BLOCKS => ask.len.next_multiple_of(64),
            Pieces::Buffers => ask.len.next_multiple_of(UNIT),
            _ => size_of_class(ask.len),
        }
    }

    /// Whether two blocks of one pool share bytes, which may lie past the end of either's buffer.
    pub(crate) fn overlap(&self, one: &Block, other: &Block) -> bool {
        let has_classes = ![BLOCKS, ADOPTED].contains(&one.pool)
            && self.pieces.get(one.pool) != Some(&Pieces::Buffers);
        let end = |Span { address, len, .. }| {
            address.0 + if has_classes { size_of_class(len) } else { len }
        };
        one.pool == other.pool
            && one.span.address.0 < end(other.span)
            && other.span.address.0 < end(one.span)
    }

    /// The new memory that would surely serve a request.
    fn cost(&self, ask: &Ask) -> usize {
        let step = if let Pieces::Pages(page) = self.pieces[ask.pool] { page } else { UNIT };
        (ask.count * self.block_size(ask)).next_multiple_of(step)
    }

    /// Notes a buffer, which lies in `segment` if its pool has those.
    pub(crate) fn served(
        &self,
        ask: Ask,
        span: Span,
        segment: impl FnOnce() -> Range<usize>,
    ) -> Arc<Block> {
        let start = span.address.0;
        let block = start..start + self.block_size(&ask);
        let pins = match self.pieces[ask.pool] {
            Pieces::Pages(page) => start / page * page..block.end.next_multiple_of(page),
            Pieces::Segments => segment(),
            Pieces::Buffers => block.clone(),
        };
        let mut holds = self.holds.lock().unwrap();
        holds.push(Hold { ask, block, pins, owned: self.tick()..0, ended: u64::MAX });
        Arc::new(Block { pool: ask.pool, span, hold: Some(holds.len() - 1) })
    }

    pub(crate) fn refused(&self, ask: Ask, error: &OutOfMemory) {
        self.not_served(ask, vec![error.met], Some(error.clone()));
    }

    /// A request that does not wait got no blocks.
    pub(crate) fn met_quota(&self, ask: Ask) {
        self.not_served(ask, vec![Limit::Quota(0)], None);
    }

    /// A task for blocks sleeps, though nothing is pending. Only this moment of its wait is judged.
    pub(crate) fn kept_waiting(&self, ask: &mut Ask) {
        self.withdrawn(*ask);
        self.not_served(
            Ask { began: self.tick(), ..*ask },
            vec![Limit::Quota(0), Limit::Driver],
            None,
        );
        ask.began = self.tick();
    }

    /// A request ended that cannot be judged. It may have had memory for a moment.
    pub(crate) fn withdrawn(&self, ask: Ask) {
        self.not_served(ask, Vec::new(), None);
    }

    fn not_served(&self, ask: Ask, blamed: Vec<Limit>, error: Option<OutOfMemory>) {
        self.refusals.lock().unwrap().push(Refusal { ask, ended: self.tick(), blamed, error });
    }

    /// `give_back` drops the buffers, or ends the transfers or the graphs, that have these claims.
    pub(crate) fn end(
        &self,
        claims: impl IntoIterator<Item = Arc<Block>>,
        give_back: impl FnOnce(),
    ) {
        let began = self.tick();
        without_owners(give_back);
        let (mut holds, ended) = (self.holds.lock().unwrap(), self.tick());
        for claim in claims {
            let Some(hold) = claim.hold.map(|number| &mut holds[number]) else { continue };
            hold.owned.end = hold.owned.end.max(began);
            if Arc::into_inner(claim).is_some() {
                hold.ended = ended;
            }
        }
    }

    /// The limit of each refusal, or the first refusal that was wrong.
    pub(crate) fn judge(&self) -> Result<Vec<Limit>, String> {
        let (holds, refusals) = (self.holds.lock().unwrap(), self.refusals.lock().unwrap());
        let is_judged = |refusal: &&Refusal| !refusal.blamed.is_empty();
        let have_all_ended = holds.iter().all(|hold| hold.ended < u64::MAX);
        assert!(have_all_ended || !refusals.iter().any(|it| is_judged(&it)), "a claim never ended");
        let judge = |refusal: &Refusal| {
            let meets = |ask: &Ask, ended| ask.began < refusal.ended && refusal.ask.began < ended;
            let held: Vec<_> = holds.iter().filter(|it| meets(&it.ask, it.ended)).collect();
            // Its own request is among these. Any may have had memory before a later step failed.
            let asks = refusals.iter().filter(|it| meets(&it.ask, it.ended)).map(|it| &it.ask);
            let asks: Vec<_> = asks.collect();
            // One hole is too little for a batch, and requests behind a batch may not take it. A task
            // that was cancelled may have been granted the hole.
            let served = held.iter().filter(|it| meets(&it.ask, it.owned.start)).map(|it| &it.ask);
            let is_withdrawn = |it: &Refusal| it.blamed.is_empty() && meets(&it.ask, it.ended);
            let is_contested = refusal.ask.pool == BLOCKS
                && (served.chain(asks.iter().copied()).any(|it| it.count > 1)
                    || refusals.iter().any(is_withdrawn));
            let is_met = |&&limit: &&Limit| self.is_met(limit, &refusal.ask, &held, &asks);
            let fault = match refusal.blamed.iter().find(is_met) {
                None => "its limit had room",
                Some(_) if !is_contested && self.has_hole(refusal, &held) => "a hole had room",
                Some(&met) => return Ok(met),
            };
            let Refusal { ask, ended, error, .. } = refusal;
            let held: Vec<_> = held.iter().map(|hold| format!("{hold:?}")).collect();
            let (limits, held) = (self.limits, held.join("\n"));
            Err(format!(
                "{ask:?} was refused at {ended}, but {fault}\n{error:?}\n{limits:?}\n{held}"
            ))
        };
        refusals.iter().filter(is_judged).map(judge).collect()
    }

    /// Whether what was `held`, together with what was asked for, exceeds the limit that `ask` met.
    fn is_met(&self, met: Limit, ask: &Ask, held: &[&Hold], asks: &[&Ask]) -> bool {
        let held_in = |pool| held.iter().filter(move |hold| hold.ask.pool == pool);
        let pieces = |pool: usize| {
            let pins = held_in(pool).map(|hold| hold.pins.clone()).collect();
            let costs = asks.iter().filter(move |ask| ask.pool == pool).map(|ask| self.cost(ask));
            join(pins, true).into_iter().map(|run| run.len()).chain(costs)
        };
        let bytes = |pools: Range<usize>| pools.flat_map(pieces).sum::<usize>();
        let (pool, limits) = (ask.pool, self.limits);
        match met {
            Limit::Pool => pool == 0 && bytes(0..1) > limits.pool,
            Limit::Budget => pool < 2 && bytes(0..2) > limits.budget,
            Limit::Quota(_) => {
                // A request may be refused behind an earlier one, or beside a grant that nobody collects.
                let asked = asks.iter().filter(|it| it.pool == BLOCKS).map(|it| it.count);
                pool == BLOCKS && held_in(BLOCKS).count() + asked.sum::<usize>() > limits.quota
            }
            _ => {
                let keys = pieces(1).chain(pieces(BLOCKS)).count();
                let takes_a_key = self.pieces[pool] == Pieces::Segments;
                bytes(0..POOLS) > limits.capacity || (takes_a_key && keys > limits.keys)
            }
        }
    }

    /// Whether the request fits between the held blocks, in memory that the pool had throughout.
    fn has_hole(&self, Refusal { ask, ended, .. }: &Refusal, held: &[&Hold]) -> bool {
        let own = || held.iter().filter(|hold| hold.ask.pool == ask.pool);
        let lasting = own().filter(|hold| hold.owned.start < ask.began && *ended < hold.owned.end);
        let is_paged = matches!(self.pieces[ask.pool], Pieces::Pages(_));
        let alignment = if ask.pool == BLOCKS { 64 } else { ask.alignment.max(UNIT) };
        join(lasting.map(|hold| hold.pins.clone()).collect(), !is_paged).into_iter().any(|run| {
            let starts = own().map(|hold| hold.block.end).chain([run.start]);
            starts.map(|start| start.next_multiple_of(alignment)).any(|start| {
                let end = start + self.block_size(ask);
                (run.start <= start && end <= run.end)
                    && own().all(|hold| hold.block.end <= start || end <= hold.block.start)
            })
        })
    }
}
