//! The steps, and one thread's random program.

use std::fmt::Debug;
use std::sync::Mutex;

use moorage::{Error, Result, Stream};

use super::shape::Failures;
use super::world::{Tenant, World};
use crate::requests::Host;
use crate::steps::{Step, draw};

type Action = fn(&mut Actor) -> Option<()>;

pub(crate) const STEPS: &[Step<Action>] = &[
    ("allocations of tenants", 56, |it| it.allocate()),
    ("warm-ups", 2, |it| it.warm_up()),
    ("rushes", 2, |it| it.rush()),
    ("drops of tenants", 36, |it| it.drop_buffer()),
    ("writes", 20, |it| it.with_buffer(Actor::write)),
    ("keys", 12, |it| it.take_keys()),
    ("captures of a write", 2, |it| it.with_buffer(Actor::capture)),
    ("launches", 8, |it| it.launch()),
    ("loans of tenants", 10, |it| it.lend()),
    ("holds for tickets", 4, |it| it.hold_and_drop()),
    ("imports", 10, |it| it.import()),
    ("copies from imports", 4, |it| it.with_import(Actor::copy_from_import)),
    ("copies to imports", 4, |it| it.with_import(Actor::copy_to_import)),
    ("grants of tenants", 1, |it| it.grant_access()),
    ("dropped loans of tenants", 4, |it| it.drop_loan()),
    ("transfers", 8, |it| it.end_transfer()),
    ("shelvings of tenants", 18, |it| it.shelve()),
    ("unshelvings of tenants", 3, |it| it.unshelve()),
    ("requests of tenants", 50, |it| it.client().step()),
    ("arrays", 3, |it| it.make_array()),
    ("new shadow objects", 4, |it| it.with_shadows(Actor::add_object)),
    ("edits of shadow objects", 4, |it| it.with_shadows(Actor::edit_object)),
    ("ends of shadow objects", 4, |it| it.with_shadows(Actor::free_object)),
    ("censuses", 2, |it| it.is_alone.then(|| it.world.check_census(it.owner))),
    ("trims of tenants", 8, |it| it.trim()),
    ("settlings", 4, |it| it.settle()),
    ("moves of a limit", 2, |it| it.move_limit()),
    ("moves of the budget", 1, |it| it.move_budget()),
    ("lifted limits", 4, |it| it.lift_limits()),
    ("sleeps without warning", 3, |it| it.try_sleep()),
    ("sleeps that kept", 2, |it| it.sleep(true)),
    ("sleeps that discarded", 2, |it| it.sleep(false)),
    ("wakes", 16, |it| it.wake()),
    ("injections", 3, |it| it.inject()),
];

pub(crate) struct Actor<'a> {
    pub(super) world: &'a World,
    pub(super) random: fastrand::Rng,
    /// The number of the pool that the step is about.
    pub(super) owner: usize,
    pub(super) is_alone: bool,
}

impl<'a> Actor<'a> {
    pub(super) fn new(world: &'a World, seed: u64) -> Self {
        Self { world, random: fastrand::Rng::with_seed(seed), owner: 0, is_alone: true }
    }

    /// Gives the number of steps that succeeded. Half are those of the base's program.
    pub(super) fn run(mut self, operations: u64) -> u64 {
        let (world, has_company, mut successes) =
            (self.world, self.world.shape.base.threads > 1, 0);
        let mut guest = crate::actor::Actor::new(&world.base, world, self.random.u64(..));
        for _ in 0..operations {
            self.is_alone = !has_company || self.random.u8(..16) == 0;
            guest.is_alone = self.is_alone;
            let _alone = self.is_alone.then(|| world.base.floor.write().unwrap());
            let _beside = (!self.is_alone).then(|| world.base.floor.read().unwrap());
            let is_own = self.random.bool();
            let outcome = if is_own { self.step() } else { guest.step() };
            successes += u64::from(outcome.is_some());
            // An audit asks for statistics, and that tidies a pool. So most steps follow none.
            if self.is_alone && is_own && (has_company || self.random.u8(..4) == 0) {
                world.audit();
            }
        }
        guest.leave();
        successes
    }

    fn step(&mut self) -> Option<()> {
        let (name, step) = draw(STEPS, &mut self.random);
        self.owner = self.random.usize(..self.world.tenants.len());
        self.world.model.count_if(name, step(self))
    }

    fn inject(&mut self) -> Option<()> {
        let call = self.random.choice(self.world.shape.failures.calls())?;
        // Listed before any thread can ask what it has struck.
        let mut injections = self.world.base.injections.as_ref()?.lock().unwrap();
        let failure = self.world.sim.fail_nth_of(call, self.random.usize(..8));
        injections.push(if self.random.bool() { failure.exhausted() } else { failure });
        Some(())
    }

    pub(super) fn tenant(&self) -> &'a Tenant {
        &self.world.tenants[self.owner]
    }

    pub(super) fn stream(&mut self) -> Stream {
        self.world.base.streams.any(&mut self.random)
    }

    /// Takes any item that `suits` out of a list.
    pub(super) fn pick<T>(
        &mut self,
        list: &Mutex<Vec<T>>,
        suits: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let mut list = list.lock().unwrap();
        let places: Vec<_> = (0..list.len()).filter(|&place| suits(&list[place])).collect();
        self.random.choice(places).map(|place| list.swap_remove(place))
    }

    /// Whether the model can tell exactly what a call must answer.
    pub(super) fn is_exact(&self) -> bool {
        self.is_alone && self.world.damage() == Failures::None
    }

    /// Judges the answer of a call that needs the pool awake, and can only run out of memory.
    #[track_caller]
    pub(super) fn if_awake<T: Debug>(&self, outcome: Result<T>) -> Option<T> {
        let is_asleep = self.tenant().history().is_asleep;
        match &outcome {
            Ok(_) => assert!(!(self.is_alone && is_asleep), "a sleeping pool gave {outcome:?}"),
            Err(Error::Suspended) => assert!(!self.is_alone || is_asleep, "the pool is awake"),
            Err(cause @ Error::OutOfMemory(_)) => {
                assert!(!(self.is_exact() && is_asleep), "a sleeping pool said: {cause}")
            }
            Err(cause) => self.excuse(cause),
        }
        outcome.ok()
    }

    #[track_caller]
    pub(super) fn excuse(&self, cause: &Error) {
        self.world.excuse(cause);
    }
}
