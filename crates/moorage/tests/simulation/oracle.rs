//! Whether each refusal was deserved, judged only by what the program itself held.
//!
//! Memory is *held* from the start of its request until it is dropped, and its ticket completed. All
//! other memory is idle, or pending on a stream that the pool could wait for. So a request may be
//! refused only if what was held at some time during it leaves no room under the limit that the
//! error names. Other threads make that an upper bound; with one thread it is exact.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use moorage::Limit;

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
    /// The ticks between which it surely had an owner.
    owned: Range<u64>,
    /// The tick by which the pool surely had it back.
    ended: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HoldId(usize);

#[derive(Debug)]
struct Refusal {
    ask: Ask,
    ended: u64,
    met: Limit,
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

impl Oracle {
    pub(crate) fn new(limits: Limits, pieces: [Pieces; POOLS]) -> Self {
        let (clock, holds, refusals) = Default::default();
        Self { limits, pieces, clock, holds, refusals }
    }

    pub(crate) fn tick(&self) -> u64 {
        self.clock.fetch_add(1, SeqCst)
    }

    /// Up to 1 MiB, a pool has 32 sizes in each octave.
    fn block_size(&self, ask: &Ask) -> usize {
        ask.len.next_multiple_of(match self.pieces[ask.pool] {
            _ if ask.pool == BLOCKS => 64,
            Pieces::Buffers => UNIT,
            _ if ask.len > 1 << 20 => UNIT,
            _ => (ask.len.next_power_of_two() / 64).max(UNIT),
        })
    }

    /// The new memory that would surely serve a request.
    fn cost(&self, ask: &Ask) -> usize {
        let step = if let Pieces::Pages(page) = self.pieces[ask.pool] { page } else { UNIT };
        self.block_size(ask).next_multiple_of(step)
    }

    /// Notes a buffer at `start`, which lies in `segment` if its pool has those.
    pub(crate) fn served(&self, ask: Ask, start: usize, segment: Option<Range<usize>>) -> HoldId {
        let block = start..start + self.block_size(&ask);
        let pins = match self.pieces[ask.pool] {
            Pieces::Pages(page) => start / page * page..block.end.next_multiple_of(page),
            Pieces::Segments => segment.expect("every segment has a key"),
            Pieces::Buffers => block.clone(),
        };
        let mut holds = self.holds.lock().unwrap();
        holds.push(Hold { ask, block, pins, owned: self.tick()..u64::MAX, ended: u64::MAX });
        HoldId(holds.len() - 1)
    }

    pub(crate) fn refused(&self, ask: Ask, met: Limit) {
        self.refusals.lock().unwrap().push(Refusal { ask, ended: self.tick(), met });
    }

    /// `give_back` drops the buffers, or ends the transfer or the graphs that kept them.
    pub(crate) fn end(&self, ids: &[HoldId], give_back: impl FnOnce()) {
        let began = self.tick();
        give_back();
        let (mut holds, ended) = (self.holds.lock().unwrap(), self.tick());
        ids.iter().for_each(|id| (holds[id.0].owned.end, holds[id.0].ended) = (began, ended));
    }

    /// The limit of each refusal, or the first refusal that was wrong.
    pub(crate) fn judge(&self) -> Result<Vec<Limit>, String> {
        let (holds, refusals) = (self.holds.lock().unwrap(), self.refusals.lock().unwrap());
        let judge = |refusal: &Refusal| {
            let meets = |ask: &Ask, ended| ask.began < refusal.ended && refusal.ask.began < ended;
            let held: Vec<_> = holds.iter().filter(|it| meets(&it.ask, it.ended)).collect();
            // Its own request is among these. Any may have had memory before a later step failed.
            let asks = refusals.iter().filter(|it| meets(&it.ask, it.ended)).map(|it| &it.ask);
            let fault = match self.is_met(refusal, &held, &asks.collect::<Vec<_>>()) {
                false => "its limit had room",
                true if self.has_hole(refusal, &held) => "a hole had room",
                true => return Ok(refusal.met),
            };
            Err(format!("{refusal:?} was wrong: {fault}\n{:?}\n{held:#x?}", self.limits))
        };
        refusals.iter().map(judge).collect()
    }

    /// Whether what was `held`, together with what was asked for, exceeds the refusal's limit.
    fn is_met(&self, refusal: &Refusal, held: &[&Hold], asks: &[&Ask]) -> bool {
        let held_in = |pool| held.iter().filter(move |hold| hold.ask.pool == pool);
        let pieces = |pool: usize| {
            let pins = held_in(pool).map(|hold| hold.pins.clone()).collect();
            let costs = asks.iter().filter(move |ask| ask.pool == pool).map(|ask| self.cost(ask));
            join(pins, true).into_iter().map(|run| run.len()).chain(costs)
        };
        let bytes = |pools: Range<usize>| pools.flat_map(pieces).sum::<usize>();
        let (pool, limits) = (refusal.ask.pool, self.limits);
        match refusal.met {
            Limit::Pool => pool == 0 && bytes(0..1) > limits.pool,
            Limit::Budget => pool < 2 && bytes(0..2) > limits.budget,
            Limit::Quota(_) => pool == BLOCKS && held_in(BLOCKS).count() >= limits.quota,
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
