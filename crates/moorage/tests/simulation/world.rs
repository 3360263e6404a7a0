//! One device with its pools and streams, from the first operation to the last account.

use std::sync::{Arc, Barrier, Mutex, RwLock};
use std::time::Duration;

use moorage::backend::sim::{Injection, Sim, SimDomain};
use moorage::pool::{BlockPool, Budget, Growth, Stats};
use moorage::region::Domains;
use moorage::{Access, ByteSize, Error, Kind, Limit, Pool};

use crate::actor::Actor;
use crate::adopted::{ADOPTED, FRAMEWORK_BYTES, Framework};
use crate::cache::Cache;
use crate::mailbox::Mailbox;
use crate::model::{Block, Model, Tally};
use crate::neighbour::Neighbour;
use crate::oracle::{BLOCK_LEN, BLOCKS, Limits, Oracle, Pieces};
use crate::requests::{Client, Host, Requests};
use crate::streams::Streams;

const OPERATIONS_PER_THREAD: u64 = 2000;
const STAGING_BLOCK_LEN: usize = 4096;
const MIB: usize = 1 << 20;
const PAGE: usize = 64 << 10;
const THREAD_CACHE: usize = 256 << 10;

/// Worlds take these in turn: one with room to spare, and then some that meet each limit often.
pub(crate) const LIMITS: [Limits; 4] = [
    Limits { pool: 10 * MIB, budget: 16 * MIB, capacity: 24 * MIB, quota: 12, keys: 12 },
    Limits { pool: 2 * MIB, budget: 3 * MIB, capacity: 24 * MIB, quota: 4, keys: 12 },
    Limits { pool: 4 * MIB, budget: 6 * MIB, capacity: 7 * MIB, quota: 6, keys: 12 },
    Limits { pool: 5 * MIB, budget: 5 * MIB, capacity: 12 * MIB, quota: 8, keys: 4 },
];

/// What differs between worlds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Setup {
    pub(crate) limits: Limits,
    pub(crate) threads: u64,
    pub(crate) fails: bool,
    /// Whether the third pool has no pages, and asks the driver for each buffer.
    pub(crate) passes_through: bool,
    /// Whether it is part of an elastic world, which injects the failures.
    pub(crate) has_tenants: bool,
}

pub(crate) struct World {
    pub(crate) sim: Sim,
    pub(crate) card: SimDomain,
    pub(crate) pools: [Pool; 3],
    pub(crate) blocks: BlockPool,
    /// For shadow objects' twins and for staged copies. The oracle follows neither.
    pub(crate) pinned: (Pool, BlockPool),
    pub(crate) framework: Framework,
    pub(crate) cache: Cache,
    pub(crate) neighbour: Neighbour,
    pub(crate) streams: Streams,
    pub(crate) model: Arc<Model>,
    pub(crate) oracle: Oracle,
    pub(crate) setup: Setup,
    /// A [rush](Self::rush) or a step that runs alone holds it for writing, and any other for reading.
    pub(crate) floor: RwLock<()>,
    pub(crate) mailbox: Mailbox,
    /// `None` in a world where nothing fails and no ticket is abandoned.
    pub(crate) injections: Option<Mutex<Vec<Injection>>>,
    pub(crate) requests: Requests,
    budget: Budget,
}

pub(crate) struct Outcome {
    pub(crate) operations: u64,
    /// Those of them that did what they set out to.
    pub(crate) successes: u64,
    /// The limit of each refusal that the oracle judged.
    pub(crate) refusals: Vec<Limit>,
    pub(crate) tally: Tally,
}

impl World {
    pub(crate) fn new(sim: Sim, setup: Setup) -> Self {
        let Setup { limits, fails, .. } = setup;
        let card = sim.domain_builder().name("card").max_keys(limits.keys).build().unwrap();
        let spare = sim.domain_builder().name("spare").max_keys(2).build().unwrap();
        card.pause_transfers();
        // SAFETY: the peer is this test, which touches only what is on loan.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_ALL) }
            .prefer(spare.domain());
        let (source, budget) =
            (sim.source(Kind::Device).unwrap(), Budget::new(ByteSize(limits.budget)));
        // No stream stalls, so the long patience never runs out, and the oracle need excuse nothing.
        // A ticket may be the waiting thread's own.
        let (patience, for_tickets) = match fails {
            true => (Duration::from_millis(5), Duration::from_micros(50)),
            false => (Duration::from_secs(20), Duration::ZERO),
        };
        let pool = || {
            let builder = Pool::builder(source.clone()).thread_cache(ByteSize(THREAD_CACHE));
            builder.patience(patience).ticket_patience(for_tickets)
        };
        let (third, pieces) = match setup.passes_through {
            false => (pool().growth(Growth::Pages).step(ByteSize(2 * MIB)), Pieces::Pages(2 * MIB)),
            true => (pool().growth(Growth::PassThrough), Pieces::Buffers),
        };
        let pools = [
            pool().budget(&budget).limit(ByteSize(limits.pool)).step(ByteSize(PAGE)),
            pool().budget(&budget).domains(domains.clone()).step(ByteSize::kib(512)),
            third,
        ];
        let blocks = BlockPool::builder(source, BLOCK_LEN).quota(limits.quota).domains(domains);
        let blocks = blocks.lazy_fences().patience(patience).ticket_patience(for_tickets);
        let pieces = [Pieces::Pages(PAGE), Pieces::Segments, pieces, Pieces::Segments];
        // A device with no contents has no pinned memory, and copies to that of another.
        let pinned = sim.source(Kind::Pinned).or_else(|_| Sim::new().source(Kind::Pinned)).unwrap();
        let twins = Pool::builder(pinned.clone())
            .step(ByteSize(PAGE))
            .ticket_patience(for_tickets)
            .build()
            .unwrap();
        let staging = BlockPool::builder(pinned, STAGING_BLOCK_LEN).blocks_per_segment(4);
        Self {
            pinned: (twins, staging.ticket_patience(for_tickets).build().unwrap()),
            cache: Cache::new(&sim),
            neighbour: Neighbour::new(),
            pools: pools.map(|builder| builder.build().unwrap()),
            blocks: blocks.build().unwrap(),
            framework: Framework::new(&sim),
            streams: Streams::new(&sim),
            model: Arc::default(),
            oracle: Oracle::new(limits, pieces),
            floor: RwLock::default(),
            mailbox: Mailbox::default(),
            injections: fails.then(Mutex::default),
            requests: Requests::default(),
            sim,
            card,
            budget,
            setup,
        }
    }

    /// Two threads contend for a pool's heap, after which it may give each thread an arena.
    pub(crate) fn rush(&self, pool: &Pool) {
        let (_alone, start) = (self.floor.write().unwrap(), Barrier::new(2));
        let churn = || {
            start.wait();
            (0..500).try_for_each(|_| pool.alloc(THREAD_CACHE + 1).map(drop))
        };
        std::thread::scope(|scope| drop((scope.spawn(churn), churn())));
    }

    pub(crate) fn stats(&self) -> Vec<Stats> {
        let others = [self.blocks.stats(), self.pinned.0.stats(), self.pinned.1.stats()];
        self.pools.iter().map(Pool::stats).chain(others).collect()
    }

    /// What its pools and its framework have from the driver.
    pub(crate) fn allocated_bytes(&self) -> usize {
        let (twins, staging) = &self.pinned;
        let is_own = twins.memory_type().device == self.sim.ordinal();
        let pinned = if is_own { twins.reserved() + staging.stats().reserved } else { 0 };
        let pools: usize = self.pools.iter().map(Pool::reserved).sum();
        pools + self.blocks.stats().reserved + pinned + FRAMEWORK_BYTES
    }

    pub(crate) fn disarm_injections(&self) {
        let injections = self.injections.iter();
        injections.for_each(|all| all.lock().unwrap().iter().for_each(Injection::disarm));
    }

    /// Call it once all buffers are back. A pool then has only what it says is quarantined.
    pub(crate) fn settle_accounts(&self) {
        self.disarm_injections();
        self.cache.clear();
        assert!(self.finish_all());
        for _round in 0..2 {
            self.pools.iter().for_each(|pool| drop(pool.trim()));
            drop((self.blocks.trim(), self.pinned.0.trim(), self.pinned.1.trim()));
            self.finish_all();
        }
        if self.injections.is_none() {
            self.framework.await_owners();
        }
        assert_eq!(*self.model.breaches.lock().unwrap(), [""; 0]);
        assert_eq!(self.sim.violations(), [""; 0]);
        let all = self.stats();
        for stats in &all {
            assert_eq!((stats.live, stats.pending), (0, 0), "{stats:?}");
            assert_eq!(stats.reserved == 0, stats.quarantined == 0, "{stats:?}");
            assert!(stats.quarantined <= stats.reserved, "{stats:?}");
            assert!(self.injections.is_some() || stats.reserved == 0, "{stats:?}");
        }
        for (pool, stats) in self.pools.iter().zip(&all) {
            let it = pool.census();
            let by_fences = it.quarantined_by_tickets + it.quarantined_by_streams;
            assert_eq!(by_fences + it.quarantined_by_driver, stats.quarantined, "{it:?}");
            assert!(it.loans.is_empty() && it.pending_on_streams.is_empty(), "{it:?}");
        }
        assert_eq!(self.budget.used(), all[0].reserved + all[1].reserved);
        let registered: usize = self.card.registered().iter().map(|(span, _)| span.len).sum();
        assert!(registered <= all[1].reserved + all[3].reserved);
        assert!(all[0].peak_reserved <= self.setup.limits.pool);
        assert!(all[1].peak_reserved <= self.setup.limits.budget);
    }

    pub(crate) fn close(&self, operations: u64, successes: u64) -> Outcome {
        // Quarantined memory would stay for good, and the next world needs the addresses.
        self.sim.shut_down();
        assert_eq!(self.neighbour.sim.violations(), [""; 0]);
        let refusals = self.oracle.judge().unwrap_or_else(|verdict| panic!("{verdict}"));
        Outcome { operations, successes, refusals, tally: self.model.tally.lock().unwrap().clone() }
    }
}

impl Host for World {
    fn sim(&self) -> &Sim {
        &self.sim
    }

    fn finish_all(&self) -> bool {
        self.sim.finish_all() & self.neighbour.sim.finish_all()
    }

    fn model(&self) -> &Arc<Model> {
        &self.model
    }

    fn streams(&self) -> &Streams {
        &self.streams
    }

    fn requests(&self) -> &Requests {
        &self.requests
    }

    fn staging(&self) -> &BlockPool {
        &self.pinned.1
    }

    fn has_bytes(&self) -> bool {
        false
    }

    fn card(&self, pool: usize) -> Option<&SimDomain> {
        match pool {
            1 | BLOCKS => Some(&self.card),
            ADOPTED => Some(&self.framework.card),
            _ => None,
        }
    }

    fn may_quarantine(&self) -> bool {
        self.injections.is_some()
    }

    fn excuse(&self, cause: &Error) {
        assert!(self.injections.is_some(), "no failure was injected, yet: {cause}");
    }

    fn let_go(&self, claims: Vec<Arc<Block>>, give_back: Box<dyn FnOnce() + '_>) {
        self.oracle.end(claims, give_back);
    }
}

/// Runs a program on each thread, and adds up what they give.
pub(crate) fn on_threads(threads: u64, program: impl Fn(u64) -> u64 + Sync) -> u64 {
    std::thread::scope(|scope| {
        let program = &program;
        let all: Vec<_> = (0..threads).map(|thread| scope.spawn(move || program(thread))).collect();
        all.into_iter().map(|thread| thread.join().unwrap()).sum()
    })
}

pub(crate) fn run(seed: u64) -> Outcome {
    let limits = LIMITS[(seed / 8) as usize % LIMITS.len()];
    let (threads, fails) = (if seed.is_multiple_of(2) { 1 } else { 3 }, seed % 4 >= 2);
    let setup = Setup { limits, threads, fails, passes_through: seed % 8 >= 4, has_tenants: false };
    let sim = Sim::builder().address_only().capacity(ByteSize(limits.capacity + FRAMEWORK_BYTES));
    let world = &World::new(sim.page_size(ByteSize(PAGE)).build().unwrap(), setup);
    let successes = on_threads(threads, |thread| {
        Actor::new(world, world, seed * 4 + thread).run(OPERATIONS_PER_THREAD)
    });
    world.disarm_injections();
    world.mailbox.empty(world);
    Client { host: world, random: fastrand::Rng::with_seed(0), is_alone: true }.give_all_back();
    world.settle_accounts();
    assert_eq!(world.sim.allocated_bytes(), world.allocated_bytes());
    world.close(threads * OPERATIONS_PER_THREAD, successes)
}
