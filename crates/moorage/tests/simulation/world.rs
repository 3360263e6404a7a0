//! One device with its pools and streams, from the first operation to the last account.

use std::sync::{Arc, Barrier, Mutex, RwLock};
use std::time::Duration;

use moorage::backend::sim::{Injection, Sim, SimDomain};
use moorage::pool::{BlockPool, Budget, Growth, Stats};
use moorage::region::Domains;
use moorage::{Access, ByteSize, Error, Kind, Limit, Pool};

use crate::actor::{Actor, Held};
use crate::adopted::{ADOPTED, FRAMEWORK_BYTES, Framework};
use crate::model::{Block, Model, Tally};
use crate::oracle::{BLOCK_LEN, BLOCKS, Limits, Oracle, Pieces};
use crate::requests::{Client, Host, Requests};
use crate::streams::Streams;

const OPERATIONS_PER_THREAD: u64 = 2000;
const MIB: usize = 1 << 20;
const PAGE: usize = 64 << 10;
const THREAD_CACHE: usize = 256 << 10;

/// Worlds take these in turn: one with room to spare, and then some that meet each limit often.
const LIMITS: [Limits; 4] = [
    Limits { pool: 10 * MIB, budget: 16 * MIB, capacity: 24 * MIB, quota: 12, keys: 12 },
    Limits { pool: 2 * MIB, budget: 3 * MIB, capacity: 24 * MIB, quota: 4, keys: 12 },
    Limits { pool: 4 * MIB, budget: 6 * MIB, capacity: 7 * MIB, quota: 6, keys: 12 },
    Limits { pool: 5 * MIB, budget: 5 * MIB, capacity: 12 * MIB, quota: 8, keys: 4 },
];

pub(crate) struct World {
    pub(crate) sim: Sim,
    pub(crate) card: SimDomain,
    pub(crate) pools: [Pool; 3],
    pub(crate) blocks: BlockPool,
    pub(crate) framework: Framework,
    pub(crate) streams: Streams,
    pub(crate) model: Arc<Model>,
    pub(crate) oracle: Oracle,
    pub(crate) threads: u64,
    /// A [rush](Self::rush) or a step that runs alone holds it for writing, and any other for reading.
    pub(crate) floor: RwLock<()>,
    /// Buffers on their way from one thread to another.
    pub(crate) mailbox: Mutex<Vec<Held>>,
    /// `None` in a world where nothing fails and no ticket is abandoned.
    pub(crate) injections: Option<Mutex<Vec<Injection>>>,
    requests: Requests,
    budget: Budget,
    pub(crate) limits: Limits,
}

pub(crate) struct Outcome {
    pub(crate) operations: u64,
    /// The limit of each refusal that the oracle judged.
    pub(crate) refusals: Vec<Limit>,
    pub(crate) tally: Tally,
}

impl World {
    fn new(seed: u64) -> Self {
        let (limits, fails) = (LIMITS[(seed / 8) as usize % LIMITS.len()], seed % 4 >= 2);
        let sim =
            Sim::builder().address_only().capacity(ByteSize(limits.capacity + FRAMEWORK_BYTES));
        let sim = sim.page_size(ByteSize(PAGE)).build().unwrap();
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
            true => (Duration::from_millis(5), Duration::from_millis(1)),
            false => (Duration::from_secs(20), Duration::ZERO),
        };
        let pool = || {
            let builder = Pool::builder(source.clone()).thread_cache(ByteSize(THREAD_CACHE));
            builder.patience(patience).ticket_patience(for_tickets)
        };
        let (third, pieces) = match seed % 8 < 4 {
            true => (pool().growth(Growth::Pages).step(ByteSize(2 * MIB)), Pieces::Pages(2 * MIB)),
            false => (pool().growth(Growth::PassThrough), Pieces::Buffers),
        };
        let pools = [
            pool().budget(&budget).limit(ByteSize(limits.pool)).step(ByteSize(PAGE)),
            pool().budget(&budget).domains(domains.clone()).step(ByteSize::kib(512)),
            third,
        ];
        let blocks = BlockPool::builder(source, BLOCK_LEN).quota(limits.quota).domains(domains);
        let blocks = blocks.lazy_fences().patience(patience).ticket_patience(for_tickets);
        let pieces = [Pieces::Pages(PAGE), Pieces::Segments, pieces, Pieces::Segments];
        Self {
            pools: pools.map(|builder| builder.build().unwrap()),
            blocks: blocks.build().unwrap(),
            framework: Framework::new(&sim),
            streams: Streams::new(&sim),
            model: Arc::default(),
            oracle: Oracle::new(limits, pieces),
            threads: if seed.is_multiple_of(2) { 1 } else { 3 },
            floor: RwLock::default(),
            mailbox: Mutex::default(),
            injections: fails.then(Mutex::default),
            requests: Requests::default(),
            sim,
            card,
            budget,
            limits,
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
        self.pools.iter().map(Pool::stats).chain([self.blocks.stats()]).collect()
    }

    /// Every driver allocation and registration is gone, or is in a pool that says it is quarantined.
    fn settle_accounts(&self) {
        self.injections
            .iter()
            .for_each(|all| all.lock().unwrap().iter().for_each(Injection::disarm));
        self.mailbox.lock().unwrap().drain(..).for_each(|held| held.drop_in(self));
        Client { host: self, random: fastrand::Rng::with_seed(0), is_alone: true }.give_all_back();
        assert!(self.sim.finish_all());
        for _round in 0..2 {
            self.pools.iter().for_each(|pool| drop(pool.trim()));
            drop(self.blocks.trim());
            self.sim.finish_all();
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
        let reserved: usize = all.iter().map(|stats| stats.reserved).sum();
        assert_eq!(self.sim.allocated_bytes(), reserved + FRAMEWORK_BYTES);
        assert_eq!(self.budget.used(), all[0].reserved + all[1].reserved);
        let registered: usize = self.card.registered().iter().map(|(span, _)| span.len).sum();
        assert!(registered <= all[1].reserved + all[3].reserved);
        assert!(all[0].peak_reserved <= self.limits.pool);
        assert!(all[1].peak_reserved <= self.limits.budget);
    }
}

impl Host for World {
    fn sim(&self) -> &Sim {
        &self.sim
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

pub(crate) fn run(seed: u64) -> Outcome {
    let world = &World::new(seed);
    std::thread::scope(|scope| {
        for thread in 0..world.threads {
            scope.spawn(move || Actor::new(world, seed * 4 + thread).run(OPERATIONS_PER_THREAD));
        }
    });
    world.settle_accounts();
    // Quarantined memory would stay for good, and the next world needs the addresses.
    world.sim.shut_down();
    let refusals = world.oracle.judge().unwrap_or_else(|verdict| panic!("{verdict}"));
    let tally = world.model.tally.lock().unwrap().clone();
    Outcome { operations: world.threads * OPERATIONS_PER_THREAD, refusals, tally }
}
