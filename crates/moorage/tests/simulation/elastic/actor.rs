//! The steps, and one thread's random program.

use std::fmt::Debug;
use std::sync::Mutex;

use moorage::{Error, Result, Stream};

use super::shape::Failures;
use super::world::{Tenant, World};
use crate::requests::Host;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Allocate,
    WarmUp,
    Rush,
    Drop,
    Write,
    TakeKeys,
    Capture,
    Launch,
    Advance,
    ReplaceStream,
    Lend,
    /// As a loan that is dropped at once, with a ticket of the program's own.
    HoldAndDrop,
    Import,
    DropLoan,
    EndTransfer,
    Shelve,
    Unshelve,
    /// Any of the steps on what is shelved.
    Request,
    Trim,
    Settle,
    MoveLimit,
    MoveBudget,
    LiftLimits,
    /// Whatever is in the way.
    TrySleep,
    SleepKeeping,
    SleepDiscarding,
    Wake,
    Inject,
}

const WEIGHTS: [(Step, usize); 28] = [
    (Step::Allocate, 56),
    (Step::WarmUp, 2),
    (Step::Rush, 2),
    (Step::Drop, 36),
    (Step::Write, 20),
    (Step::TakeKeys, 12),
    (Step::Capture, 2),
    (Step::Launch, 8),
    (Step::Advance, 6),
    (Step::ReplaceStream, 1),
    (Step::Lend, 10),
    (Step::HoldAndDrop, 2),
    (Step::Import, 4),
    (Step::DropLoan, 4),
    (Step::EndTransfer, 8),
    (Step::Shelve, 18),
    (Step::Unshelve, 3),
    (Step::Request, 110),
    (Step::Trim, 8),
    (Step::Settle, 4),
    (Step::MoveLimit, 2),
    (Step::MoveBudget, 1),
    (Step::LiftLimits, 3),
    (Step::TrySleep, 2),
    (Step::SleepKeeping, 2),
    (Step::SleepDiscarding, 1),
    (Step::Wake, 12),
    (Step::Inject, 3),
];

pub(super) struct Actor<'a> {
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

    pub(super) fn run(mut self, operations: u64, has_company: bool) {
        let steps = WEIGHTS.iter().flat_map(|&(step, weight)| std::iter::repeat_n(step, weight));
        let (steps, world): (Vec<_>, _) = (steps.collect(), self.world);
        for _ in 0..operations {
            let step = steps[self.random.usize(..steps.len())];
            self.owner = self.random.usize(..world.tenants.len());
            self.is_alone = !has_company || self.random.u8(..16) == 0;
            let _alone = self.is_alone.then(|| world.floor.write().unwrap());
            let _beside = (!self.is_alone).then(|| world.floor.read().unwrap());
            self.take(step);
            // An audit asks for statistics, and that tidies a pool. So most steps follow none.
            if self.is_alone && (has_company || self.random.u8(..4) == 0) {
                world.audit();
            }
        }
    }

    pub(super) fn take(&mut self, step: Step) -> Option<()> {
        let world = self.world;
        match step {
            Step::TakeKeys | Step::HoldAndDrop if world.shape.only_lends => self.lend()?,
            Step::Allocate => self.allocate()?,
            Step::WarmUp => self.warm_up()?,
            Step::Rush => self.rush(),
            Step::Drop => self.drop_buffer()?,
            Step::Write => self.with_buffer(Self::write)?,
            Step::TakeKeys => self.with_buffer(Self::take_keys)?,
            Step::Capture => self.with_buffer(Self::capture)?,
            Step::Launch => self.launch()?,
            Step::Advance => drop(world.sim.advance(&self.stream(), self.random.usize(1..6))),
            Step::ReplaceStream => world.streams.replace_one(&world.sim, &mut self.random).ok()?,
            Step::Lend => self.lend()?,
            Step::HoldAndDrop => self.hold_and_drop()?,
            Step::Import => self.import()?,
            Step::DropLoan => self.drop_loan()?,
            Step::EndTransfer => self.end_transfer()?,
            Step::Shelve => self.shelve()?,
            Step::Unshelve => self.unshelve()?,
            Step::Request => self.client().step()?,
            Step::Trim => self.trim(),
            Step::Settle => self.settle(),
            Step::MoveLimit => self.move_limit(),
            Step::MoveBudget => self.move_budget(),
            Step::LiftLimits => self.lift_limits(),
            Step::TrySleep => self.try_sleep(),
            Step::SleepKeeping => self.sleep(true),
            Step::SleepDiscarding => self.sleep(false),
            Step::Wake => self.wake(),
            Step::Inject => self.inject()?,
        }
        Some(())
    }

    fn inject(&mut self) -> Option<()> {
        let call = self.random.choice(self.world.shape.failures.calls())?;
        // Listed before any thread can ask what it has struck.
        let mut injections = self.world.injections.lock().unwrap();
        let failure = self.world.sim.fail_nth_of(call, self.random.usize(..8));
        injections.push(if self.random.bool() { failure.exhausted() } else { failure });
        Some(())
    }

    pub(super) fn tenant(&self) -> &'a Tenant {
        &self.world.tenants[self.owner]
    }

    pub(super) fn stream(&mut self) -> Stream {
        self.world.streams.any(&mut self.random)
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
