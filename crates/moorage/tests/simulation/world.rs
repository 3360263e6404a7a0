//! One device with its pools and streams, from the first operation to the last account.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use moorage::backend::sim::{Injection, Sim, SimDomain};
use moorage::pool::{BlockPool, Budget, Growth, Stats};
use moorage::region::Domains;
use moorage::{Access, ByteSize, Kind, Pool, Stream};

use crate::actor::{Actor, Held};
use crate::model::Model;

const OPERATIONS_PER_THREAD: u64 = 2000;

pub(crate) struct World {
    pub(crate) sim: Sim,
    pub(crate) card: SimDomain,
    pub(crate) pools: [Pool; 3],
    pub(crate) blocks: BlockPool,
    pub(crate) streams: [Mutex<Stream>; 3],
    pub(crate) model: Arc<Model>,
    /// Buffers on their way from one thread to another.
    pub(crate) mailbox: Mutex<Vec<Held>>,
    /// `None` in a world where nothing fails and no ticket is abandoned.
    pub(crate) injections: Option<Mutex<Vec<Injection>>>,
    budget: Budget,
}

impl World {
    fn new(seed: u64) -> Self {
        let sim = Sim::builder()
            .address_only()
            .capacity(ByteSize::mib(24))
            .page_size(ByteSize::kib(64))
            .build()
            .unwrap();
        let card = sim.domain_builder().name("card").max_keys(12).build().unwrap();
        let spare = sim.domain_builder().name("spare").max_keys(2).build().unwrap();
        // SAFETY: the peer is this test, which writes only what is on loan.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_WRITE) }
            .prefer(spare.domain());
        let (source, budget) = (sim.source(Kind::Device).unwrap(), Budget::new(ByteSize::mib(16)));
        let pool = || {
            Pool::builder(source.clone())
                .patience(Duration::from_millis(5))
                .thread_cache(ByteSize::kib(256))
        };
        let pools = [
            pool().budget(&budget).limit(ByteSize::mib(10)),
            pool().budget(&budget).domains(domains.clone()).step(ByteSize::kib(512)),
            pool().growth(if seed % 8 < 4 { Growth::Pages } else { Growth::PassThrough }),
        ];
        Self {
            pools: pools.map(|builder| builder.build().unwrap()),
            blocks: BlockPool::builder(source, 20_000).quota(12).domains(domains).build().unwrap(),
            streams: [sim.stream(), sim.stream(), sim.foreign_stream()]
                .map(|it| it.unwrap().into()),
            model: Arc::default(),
            mailbox: Mutex::default(),
            injections: (seed % 4 >= 2).then(Mutex::default),
            sim,
            card,
            budget,
        }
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
        assert!(self.sim.finish_all());
        for _round in 0..2 {
            self.pools.iter().for_each(|pool| drop(pool.trim()));
            drop(self.blocks.trim());
            self.sim.finish_all();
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
        assert_eq!(self.sim.allocated_bytes(), all.iter().map(|stats| stats.reserved).sum());
        assert_eq!(self.budget.used(), all[0].reserved + all[1].reserved);
        let registered: usize = self.card.registered().iter().map(|(span, _)| span.len).sum();
        assert!(registered <= all[1].reserved + all[3].reserved);
        assert!(all[0].peak_reserved <= 10 << 20 && all[1].peak_reserved <= 16 << 20);
    }
}

/// Returns how many operations it ran.
pub(crate) fn run(seed: u64) -> u64 {
    let (world, threads) = (&World::new(seed), if seed.is_multiple_of(2) { 1 } else { 3 });
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || Actor::new(world, seed * 4 + thread).run(OPERATIONS_PER_THREAD));
        }
    });
    world.settle_accounts();
    // Quarantined memory would stay for good, and the next world needs the addresses.
    world.sim.shut_down();
    threads * OPERATIONS_PER_THREAD
}
