//! One fixed program, run once for each of its calls, with that call failing.

use std::panic::catch_unwind;

use moorage::backend::sim::Call;

use super::actor::{Actor, STEPS};
use super::shape::{Failures, Shape};
use super::world::{World, take_turn};
use crate::model::Tally;

/// It grows, gives out keys, shrinks, sleeps, wakes, and serves again. An audit follows each line.
const SCENARIO: [&[&str]; 7] = [
    &[ALLOCATE; 8],
    &["keys", CAPTURE, LEND, LEND, DROP_LOAN, DROP, DROP, TRIM, "sleeps without warning"],
    &[DROP, "moves of a limit", ALLOCATE, "settlings"],
    &["sleeps that kept", ALLOCATE, DROP, TRIM],
    &["wakes", "lifted limits", "wakes", "wakes"],
    &[ALLOCATE, "launches", "keys", LEND, "transfers", "settlings"],
    &["sleeps that discarded"],
];
const ALLOCATE: &str = "allocations of tenants";
const CAPTURE: &str = "captures of a write";
const DROP: &str = "drops of tenants";
const DROP_LOAN: &str = "dropped loans of tenants";
const LEND: &str = "loans of tenants";
const TRIM: &str = "trims of tenants";
/// What happens in it if nothing fails.
const EVENTS: [&str; 6] =
    ["refused sleeps", "overdrafts", "sleeps that kept", "wakes", "launches", "stale descriptors"];
const SEED: u64 = 0;

/// Runs it with the `nth` call of a kind failing, and says whether there was such a call.
fn run(shape: Shape, (call, nth, is_exhaustion): (Call, usize, bool)) -> (bool, Tally) {
    let (_turn, world) = (take_turn(), World::new(shape));
    let failure = world.sim.fail_nth_of(call, nth);
    let failure = if is_exhaustion { failure.exhausted() } else { failure };
    world.base.injections.as_ref().unwrap().lock().unwrap().push(failure.clone());
    let mut actor = Actor::new(&world, SEED);
    for steps in SCENARIO {
        for name in steps {
            let &(name, _, step) = STEPS.iter().find(|step| step.0 == *name).unwrap();
            world.model.count_if(name, step(&mut actor));
        }
        world.audit();
    }
    let tally = world.close(0, 0).tally;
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
