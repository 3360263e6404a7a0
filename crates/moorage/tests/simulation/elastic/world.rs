//! The pools and what the model knows of them, from their making to their release.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use moorage::backend::sim::{Call, Injection, Sim, SimDomain};
use moorage::pool::{Budget, Extent, KeyWatch};
use moorage::region::{DomainId, Domains};
use moorage::{Access, ByteSize, Kind, Pool};

use super::actor::Actor;
use super::buffers::{Held, Seen};
use super::limits::Bound;
use super::loans::Transfer;
use super::requests::Away;
use super::shape::{Failures, LARGE_PAGE, PAGE, Shape};
use super::typed::Shadows;
use crate::adopted::{ADOPTED, FRAMEWORK_BYTES};
use crate::model::Model;
use crate::requests::Host;
use crate::world::Outcome;

/// The number of the first tenant's pool, which follows those of the base.
pub(super) const FIRST_TENANT: usize = ADOPTED + 1;
pub(super) const NO_LIMIT: ByteSize = ByteSize(usize::MAX);

/// `collect` trims the overdrawn pools of the whole process, so there is one such world at a time.
pub(super) fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A pool with domains of its own, so that their keys are all its keys.
pub(super) struct Tenant {
    pub(super) pool: Pool,
    /// The first is exposed.
    pub(super) required: [SimDomain; 2],
    pub(super) exposed_id: DomainId,
    pub(super) preferred: SimDomain,
    /// Held while the pool goes to sleep or wakes.
    pub(super) transition: Mutex<()>,
    pub(super) history: Mutex<History>,
    pub(super) bound: Mutex<Bound>,
    /// With the extents that it has told of, by generation.
    pub(super) watch: Mutex<(KeyWatch, BTreeMap<u64, Extent>)>,
}

/// It is brought up to date before the pool can wake. So if a copy from before some use is still
/// right, the pool has not slept since that use.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct History {
    pub(super) is_asleep: bool,
    pub(super) sleeps: u64,
    pub(super) discards: u64,
}

/// All threads share the buffers and the transfers. A step takes out those that it works on.
pub(super) struct World {
    pub(super) shape: Shape,
    pub(super) base: crate::world::World,
    pub(super) sim: Sim,
    pub(super) tenants: Vec<Tenant>,
    pub(super) store: Pool,
    pub(super) budget: Budget,
    pub(super) budget_bound: Mutex<Bound>,
    pub(super) model: Arc<Model>,
    pub(super) held: Mutex<Vec<Held>>,
    pub(super) transfers: Mutex<Vec<Transfer>>,
    /// The latest descriptors whose buffers or loans are gone.
    pub(super) seen: Mutex<Vec<Seen>>,
    pub(super) away: Mutex<Vec<Away>>,
    /// `None` once the world closes.
    pub(super) shadows: Mutex<Option<Shadows>>,
}

impl Tenant {
    fn new(sim: &Sim, shape: &Shape, budget: &Budget, is_exclusive: bool) -> Self {
        let named = |name| sim.domain_builder().name(name);
        let card = if is_exclusive { named("card").exclusive() } else { named("card") };
        let ring = named("ring").max_keys(shape.max_keys.unwrap_or(usize::MAX));
        let ring = ring.max_registration(ByteSize(shape.max_registration));
        let [card, ring, preferred] =
            [card, ring, named("spare").max_keys(2)].map(|it| it.build().unwrap());
        card.pause_transfers();
        // SAFETY: the peer is this test, which touches only what is on loan.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_ALL) };
        let domains = domains.prefer(preferred.domain()).require(ring.domain());
        let exposed_id = domains.id_of(&card.domain()).unwrap();
        // No stream stalls, so the patience never runs out. A ticket may be the waiting thread's own.
        let mut pool = (Pool::builder(sim.source(Kind::Device).unwrap()).suspendable())
            .domains(domains)
            .budget(budget)
            .step(ByteSize(PAGE))
            .large_pages(shape.large_pages)
            .thread_cache(ByteSize(shape.thread_cache))
            .patience(Duration::from_secs(20))
            .ticket_patience(Duration::ZERO);
        if shape.lazy_fences {
            pool = pool.lazy_fences();
        }
        if shape.shareable {
            // SAFETY: as above.
            pool = unsafe { pool.shareable() };
        }
        let pool = pool.build().unwrap();
        Self {
            watch: Mutex::new((pool.watch_keys(), BTreeMap::new())),
            pool,
            required: [card, ring],
            exposed_id,
            preferred,
            transition: Mutex::default(),
            history: Mutex::default(),
            bound: Mutex::new(Bound::NONE),
        }
    }

    pub(super) fn history(&self) -> History {
        *self.history.lock().unwrap()
    }
}

impl World {
    pub(super) fn new(shape: Shape) -> Self {
        let sim = Sim::builder().capacity(ByteSize(shape.capacity)).page_size(ByteSize(PAGE));
        let sim = sim.large_page_size(ByteSize(LARGE_PAGE));
        let sim = if shape.has_bytes { sim } else { sim.address_only() }.build().unwrap();
        let store = sim.source(if shape.has_bytes { Kind::Pinned } else { Kind::Device }).unwrap();
        let store = Pool::builder(store).step(ByteSize(PAGE)).ticket_patience(Duration::ZERO);
        let budget = Budget::new(NO_LIMIT);
        let base = crate::world::World::new(sim.clone(), shape.base);
        let tenants = shape.exclusive.map(|it| Tenant::new(&sim, &shape, &budget, it));
        Self {
            shadows: Mutex::new(Some(Shadows::new(&tenants[0].pool, &base.pinned.0))),
            tenants: tenants.into(),
            store: store.build().unwrap(),
            budget,
            budget_bound: Mutex::new(Bound::NONE),
            model: base.model.clone(),
            held: Mutex::default(),
            transfers: Mutex::default(),
            seen: Mutex::default(),
            away: Mutex::default(),
            base,
            shape,
            sim,
        }
    }

    pub(super) fn count(&self, event: &'static str) {
        self.model.count(event);
    }

    pub(super) fn struck(&self) -> Vec<Call> {
        let mut struck = Vec::new();
        if let Some(injections) = &self.base.injections {
            struck.extend(injections.lock().unwrap().iter().filter_map(Injection::struck));
        }
        struck
    }

    /// The worst that has happened so far. Until something has, every rule holds.
    pub(super) fn damage(&self) -> Failures {
        let is_abandoned = self.model.tally.lock().unwrap().contains_key("abandoned tickets");
        let levels = self.struck().into_iter().map(Failures::of);
        let levels = levels.chain(is_abandoned.then_some(Failures::Streams));
        levels.fold(Failures::None, |worst, it| if it > worst { it } else { worst })
    }

    /// Everything goes back, unless a failure has put some of it in quarantine.
    pub(super) fn close(mut self, operations: u64, successes: u64) -> Outcome {
        self.base.mailbox.empty(&self.base);
        Actor::new(&self, 0).client().give_back(|pool| pool < FIRST_TENANT);
        self.shadows.lock().unwrap().take().into_iter().for_each(|it| it.drop_in(&self));
        if !self.shape.closes_early {
            self.base.disarm_injections();
            Actor::new(&self, 0).empty_the_pools();
        }
        let watches = self.tenants.drain(..).map(|it| it.watch.into_inner().unwrap());
        let watches: Vec<_> = watches.collect();
        std::mem::take(&mut self.base.requests).cancel();
        self.transfers.lock().unwrap().drain(..).for_each(Transfer::cancel);
        assert!(self.finish_all());
        self.held.lock().unwrap().clear();
        // The store outlives the pools, which must have let go of their contents.
        assert_eq!(self.store.stats().live, 0);
        let _ = self.store.trim();
        moorage::collect();
        self.base.settle_accounts();
        let (sim, start) = (&self.sim, Instant::now());
        if self.damage() < Failures::GivingBack {
            // Another test's pool may be collecting these at the moment.
            while (sim.allocated_bytes(), sim.registrations(), self.budget.used())
                != (FRAMEWORK_BYTES, 0, 0)
            {
                assert!(start.elapsed().as_secs() < 10, "memory or keys were never released");
                moorage::collect();
            }
            for (mut watch, known) in watches {
                let changes = watch.changes();
                assert_eq!((changes.added.len(), changes.removed.len()), (0, known.len()));
            }
        }
        self.check_reports();
        self.base.close(operations, successes)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:?}, after failures of {:?}", self.shape, self.struck());
        }
    }
}
