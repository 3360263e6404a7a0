//! Random programs over several threads, pools, streams, domains, loans and graphs, with injected
//! failures, checked against a model that shares no code with the pools. In the worlds where
//! nothing fails, an oracle also judges every refusal. The worlds in `elastic` have registered pages,
//! sleep and limits that move. Both kinds take the steps in `requests`, on frozen buffers, parts, batches
//! and peers.
//!
//! Each kind runs for two seconds, or `MOORAGE_SIMULATION_SECONDS`, or `MOORAGE_SIMULATION_OPERATIONS`.
//! `MOORAGE_SIMULATION_SEED` is the first world's seed. One world in two has a single thread, and
//! so repeats exactly.

mod actor;
mod adopted;
mod blocks;
mod elastic;
mod graphs;
mod model;
mod oracle;
mod requests;
mod streams;
mod tasks;
mod world;

use std::io::{Write, stderr};
use std::panic::catch_unwind;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{process, thread};

use moorage::Limit;

use crate::model::Tally;

const LONGEST_WORLD: Duration = Duration::from_secs(600);

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(format!("MOORAGE_SIMULATION_{name}")).ok()?.parse().unwrap())
}

fn run<T>(world: fn(u64) -> T, seed: u64) -> T {
    // A call that waits for a ticket of its own thread would hang, and name no seed.
    let (_running, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(LONGEST_WORLD) == Err(RecvTimeoutError::Timeout) {
            let _ = writeln!(stderr(), "hung with MOORAGE_SIMULATION_SEED={seed}");
            process::abort();
        }
    });
    catch_unwind(|| world(seed))
        .unwrap_or_else(|_| panic!("failed with MOORAGE_SIMULATION_SEED={seed}"))
}

fn add_up(total: &mut Tally, tally: Tally) {
    tally.into_iter().for_each(|(event, count)| *total.entry(event).or_default() += count);
}

/// Runs one world after another, each of which says how many operations it had.
fn run_worlds(fewest: u64, mut world: impl FnMut(u64) -> u64) {
    let (first, start) = (setting("SEED").unwrap_or(0), Instant::now());
    let patience = Duration::from_secs(setting("SECONDS").unwrap_or(2));
    let goes_on = |done| setting("OPERATIONS").map_or(start.elapsed() < patience, |all| done < all);
    let (mut seed, mut operations) = (first, 0);
    while seed < first + fewest || goes_on(operations) {
        operations += world(seed);
        seed += 1;
    }
    println!("{operations} operations in {} worlds, in {:.0?}", seed - first, start.elapsed());
}

#[test]
fn random_programs_keep_every_rule() {
    let (mut judged, mut total) = (0, Tally::new());
    run_worlds(4, |seed| {
        let outcome = run(world::run, seed);
        judged += outcome.refusals.len();
        add_up(&mut total, outcome.tally);
        outcome.operations
    });
    println!("{judged} just refusals, {total:?}");
}

#[test]
fn elastic_pools_keep_every_rule() {
    let mut total = Tally::new();
    run_worlds(elastic::FEWEST_WORLDS, |seed| {
        let (operations, tally) = run(elastic::run, seed);
        add_up(&mut total, tally);
        operations
    });
    println!("{total:?}");
}

#[test]
fn the_programs_reach_every_step_of_a_request() {
    // These worlds have one thread and no failures.
    let mut total = Tally::new();
    [0, 4].into_iter().for_each(|seed| add_up(&mut total, run(world::run, seed).tally));
    let events = [
        "thaws",
        "joins of some",
        "joins of all",
        "forgotten guards",
        "batches in graphs",
        "copies of batches",
        "loans of batches",
        "loans of frozen buffers",
        "awaited loans",
        "cancelled loans",
        "gets",
        "puts",
        "batches of blocks",
        "cancelled batches",
        "adopted blocks",
        "owners that were dropped",
        "answers by number",
        "recalled tickets",
        "stalls that were overtaken",
    ];
    assert!(events.iter().all(|event| total.contains_key(event)), "they had only {total:?}");
}

#[test]
fn the_oracle_gets_refusals_at_every_limit_to_judge() {
    // These worlds have one thread and no failures.
    let refusals: Vec<_> = (0..8).flat_map(|nth| run(world::run, 4 * nth).refusals).collect();
    for limit in [Limit::Pool, Limit::Budget, Limit::Driver] {
        assert!(refusals.contains(&limit), "{limit:?} was never met");
    }
    assert!(refusals.iter().any(|limit| matches!(limit, Limit::Quota(_))));
}
