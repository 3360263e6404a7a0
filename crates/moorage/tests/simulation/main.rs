//! Random programs over several threads, pools, streams, domains and loans, with injected
//! failures, checked against a model that shares no code with the pools.
//!
//! It runs for two seconds, or `MOORAGE_SIMULATION_SECONDS`, or `MOORAGE_SIMULATION_OPERATIONS`.
//! `MOORAGE_SIMULATION_SEED` is the first world's seed. One world in two has a single thread, and
//! so repeats exactly.

mod actor;
mod model;
mod world;

use std::panic::catch_unwind;
use std::time::{Duration, Instant};

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(format!("MOORAGE_SIMULATION_{name}")).ok()?.parse().unwrap())
}

#[test]
fn random_programs_keep_every_rule() {
    let (first, start) = (setting("SEED").unwrap_or(0), Instant::now());
    let patience = Duration::from_secs(setting("SECONDS").unwrap_or(2));
    let goes_on = |done| setting("OPERATIONS").map_or(start.elapsed() < patience, |all| done < all);
    let (mut seed, mut operations) = (first, 0);
    while seed < first + 4 || goes_on(operations) {
        let outcome = catch_unwind(|| world::run(seed));
        operations +=
            outcome.unwrap_or_else(|_| panic!("failed with MOORAGE_SIMULATION_SEED={seed}"));
        seed += 1;
    }
    println!("{operations} operations in {} worlds, in {:.0?}", seed - first, start.elapsed());
}
