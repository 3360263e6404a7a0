//! One fixed program, run once for each of its calls, with that call failing.

use std::panic::catch_unwind;

use moorage::backend::sim::Call;

use super::actor::{Actor, Step, Step::*};
use super::shape::{Failures, Shape};
use super::world::{World, take_turn};
use crate::model::Tally;

/// It grows, gives out keys, shrinks, sleeps, wakes, and serves again.
const SCENARIO: [&[Step]; 7] = [
    &[Allocate, Allocate, Allocate, Allocate, Allocate, Allocate, Allocate, Allocate],
    &[TakeKeys, Capture, Lend, Lend, DropLoan, Drop, Drop, Trim, TrySleep],
    &[Drop, MoveLimit, Allocate, Settle],
    &[SleepKeeping, Allocate, Drop, Trim],
    &[Wake, LiftLimits, Wake, Wake],
    &[Allocate, Launch, TakeKeys, Lend, EndTransfer, Settle],
    &[SleepDiscarding],
];
/// What happens in it if nothing fails.
const EVENTS: [&str; 6] =
    ["refused sleeps", "overdrafts", "sleeps that kept", "wakes", "launches", "stale descriptors"];
const SEED: u64 = 0;

/// Runs it with the `nth` call of a kind failing, and says whether there was such a call.
fn run(shape: Shape, (call, nth, is_exhaustion): (Call, usize, bool)) -> (bool, Tally) {
    let (_turn, world) = (take_turn(), World::new(shape));
    let failure = world.sim.fail_nth_of(call, nth);
    let failure = if is_exhaustion { failure.exhausted() } else { failure };
    world.injections.lock().unwrap().push(failure.clone());
    let mut actor = Actor::new(&world, SEED);
    for steps in SCENARIO {
        steps.iter().for_each(|&step| _ = actor.take(step));
        world.audit();
    }
    let tally = world.close();
    (failure.fired(), tally)
}

/// Fails each call of one kind in turn, and says how many there were.
fn fail_each(shape: Shape, call: Call, is_exhaustion: bool) -> usize {
    let strikes = |&nth: &usize| {
        let failure = (call, nth, is_exhaustion);
        let outcome = catch_unwind(|| run(shape, failure));
        let (has_struck, tally) = outcome.unwrap_or_else(|_| panic!("failed with {failure:?}"));
        let is_complete = EVENTS.iter().all(|event| tally.contains_key(event));
        assert!(has_struck || is_complete, "the scenario had only {tally:?}");
        has_struck
    };
    (0..).take_while(strikes).count()
}

fn fail_each_call(shape: Shape, failures: Failures) {
    let central = [Call::Commit, Call::Decommit, Call::Register, Call::Deregister, Call::Copy];
    for call in failures.calls() {
        let count = fail_each(shape, call, false);
        assert!(count > 1 || !central.contains(&call), "{call:?} failed {count} times");
        // Only these can run out.
        if count > 0 && Failures::of(call) == Failures::Taking {
            fail_each(shape, call, true);
        }
    }
}

#[test]
fn any_one_call_may_fail_where_keys_overlap() {
    fail_each_call(Shape { closes_early: true, ..Shape::PLAIN }, Failures::Streams);
}

#[test]
fn any_one_call_may_fail_where_keys_are_exclusive() {
    fail_each_call(Shape { exclusive: [true; 2], ..Shape::PLAIN }, Failures::GivingBack);
}
