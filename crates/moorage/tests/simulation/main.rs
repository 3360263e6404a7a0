//! Random programs over several threads, devices, pools, streams, domains, loans and graphs, with injected
//! failures, checked against a model that shares no code with the pools. In the worlds where
//! nothing fails, an oracle also judges every refusal. The worlds in `elastic` have all of that, and
//! also registered pages, sleep, sharing and limits that move. Both kinds take the steps in `requests`, on
//! frozen buffers, parts, batches and peers. `coverage` has what a run must reach.
//!
//! Each kind runs for a second, or `MOORAGE_SIMULATION_SECONDS`, or `MOORAGE_SIMULATION_OPERATIONS`.
//! `MOORAGE_SIMULATION_SEED` is the first world's seed, and `MOORAGE_SIMULATION_WORLDS` sets their number.
//! One world in two has a single thread, and so repeats exactly.

mod actor;
mod adopted;
mod blocks;
mod cache;
mod coverage;
mod elastic;
mod graphs;
mod mailbox;
mod model;
mod neighbour;
mod oracle;
mod requests;
mod steps;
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
use crate::world::Outcome;

const LONGEST_WORLD: Duration = Duration::from_secs(600);

fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(format!("MOORAGE_SIMULATION_{name}")).ok()?.parse().unwrap())
}

fn peak_resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    peak.unwrap().parse().unwrap()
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

/// Runs one world after another, and gives what happened in them.
fn run_worlds(fewest: u64, world: fn(u64) -> Outcome) -> Tally {
    let (first, start) = (setting("SEED").unwrap_or(0), Instant::now());
    let patience = Duration::from_secs(setting("SECONDS").unwrap_or(1));
    let goes_on = |done| setting("OPERATIONS").map_or(start.elapsed() < patience, |all| done < all);
    let (mut worlds, mut operations, mut successes, mut total) = (0, 0, 0, Tally::new());
    while setting("WORLDS").map_or(worlds < fewest || goes_on(operations), |all| worlds < all) {
        let outcome = run(world, first + worlds);
        outcome.tally.iter().for_each(|(event, count)| *total.entry(event).or_default() += count);
        *total.entry("refusals that the oracle judged").or_default() +=
            outcome.refusals.len() as u64;
        operations += outcome.operations;
        successes += outcome.successes;
        worlds += 1;
    }
    let (kib, time) = (peak_resident_kib(), start.elapsed());
    // `scripts/simulate` reads this line.
    println!(
        "\n{operations} operations, {successes} successful, {worlds} worlds, {kib} KiB, {time:.0?}"
    );
    println!("{total:?}");
    total
}

#[test]
fn random_programs_keep_every_rule() {
    run_worlds(4, world::run);
}

#[test]
fn elastic_pools_keep_every_rule() {
    let tally = run_worlds(elastic::FEWEST_WORLDS, elastic::run);
    // Other worlds than the first may well lack something.
    if setting("SEED").or(setting("WORLDS")).is_none() {
        coverage::check(&tally);
    }
}

#[test]
fn the_oracle_gets_refusals_at_every_limit_to_judge() {
    // These worlds have one thread and no failures.
    let (mut refusals, mut seeds) = (Vec::new(), (0..8).map(|nth| 4 * nth));
    let has_all = |met: &[Limit]| {
        [Limit::Pool, Limit::Budget, Limit::Driver].iter().all(|limit| met.contains(limit))
            && met.iter().any(|limit| matches!(limit, Limit::Quota(_)))
    };
    while !has_all(&refusals) {
        let seed = seeds.next_back().unwrap_or_else(|| panic!("they met only {refusals:?}"));
        refusals.extend(run(world::run, seed).refusals);
    }
}
