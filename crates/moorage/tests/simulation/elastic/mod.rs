//! Worlds of two pools of registered pages, which sleep and wake, and whose limits move.
//!
//! A step either runs beside those of other threads, or *alone*. Only then does the model know the
//! state of the pools exactly, so only then does it judge refusals and audit the world.
//!
//! | File | Has |
//! |---|---|
//! | `shape.rs` | What differs between worlds, failures included |
//! | `world.rs` | The pools and what the model knows of them, from their making to their release |
//! | `actor.rs` | The steps, and the random program |
//! | `buffers.rs`, `loans.rs`, `sleep.rs`, `limits.rs` | What each step does, and what it may answer |
//! | `requests.rs` | How the steps on frozen buffers, parts and batches get their buffers |
//! | `audit.rs` | What must hold between steps |
//! | `scenario.rs` | One fixed program, in which each call fails in turn |

mod actor;
mod audit;
mod buffers;
mod limits;
mod loans;
mod requests;
mod scenario;
mod shape;
mod sleep;
mod world;

use self::actor::Actor;
use self::shape::Shape;
use self::world::{World, take_turn};
use crate::model::Tally;

/// These first seeds have each level of failures, with one thread and with several.
pub(crate) const FEWEST_WORLDS: u64 = 10;
const OPERATIONS_PER_THREAD: u64 = 700;

/// Gives the number of operations, and what came of them.
pub(crate) fn run(seed: u64) -> (u64, Tally) {
    let (shape, threads) = (Shape::of(seed), if seed.is_multiple_of(2) { 1 } else { 3 });
    let (_turn, world) = (take_turn(), World::new(shape));
    std::thread::scope(|scope| {
        for thread in 0..threads {
            let actor = Actor::new(&world, seed * 4 + thread);
            scope.spawn(move || actor.run(OPERATIONS_PER_THREAD, threads > 1));
        }
    });
    (threads * OPERATIONS_PER_THREAD, world.close())
}
