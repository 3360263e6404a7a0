//! The worlds that have everything. Each is a plain world, its *base*, with two *tenants*: pools of
//! registered pages, which sleep and wake, and whose limits move.
//!
//! Each thread also runs the base's program, which takes buffers of the tenants for its graphs and kernels.
//!
//! A step either runs beside those of other threads, or *alone*. Only then does the model know the
//! state of the pools exactly, so only then does it judge refusals and audit the world.
//!
//! | File | Has |
//! |---|---|
//! | `shape.rs` | What differs between worlds, failures included |
//! | `world.rs` | The pools and what the model knows of them, from their making to their release |
//! | `actor.rs` | The steps, and the random program |
//! | `buffers.rs`, `loans.rs`, `imports.rs`, `sleep.rs`, `limits.rs` | What each step does, and what it may answer |
//! | `typed.rs` | Arrays and shadow objects |
//! | `requests.rs` | How the shelf and the base's program get the tenants' buffers |
//! | `audit.rs` | What must hold between steps |
//! | `scenario.rs` | One fixed program, in which each call fails in turn |

mod actor;
mod audit;
mod buffers;
mod imports;
mod limits;
mod loans;
mod requests;
mod scenario;
mod shape;
mod sleep;
mod typed;
mod world;

use self::actor::Actor;
pub(crate) use self::actor::STEPS;
use self::shape::Shape;
use self::world::{World, take_turn};
use crate::world::{Outcome, on_threads};

/// These first seeds have each level of failures, with one thread and with several.
pub(crate) const FEWEST_WORLDS: u64 = 10;
const OPERATIONS_PER_WORLD: u64 = 1350;

pub(crate) fn run(seed: u64) -> Outcome {
    let (_turn, world) = (take_turn(), World::new(Shape::of(seed)));
    let threads = world.shape.base.threads;
    let successes = on_threads(threads, |thread| {
        Actor::new(&world, seed * 4 + thread).run(OPERATIONS_PER_WORLD / threads)
    });
    world.close(OPERATIONS_PER_WORLD, successes)
}
