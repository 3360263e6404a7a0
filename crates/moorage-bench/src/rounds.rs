//! Timing, and what a benchmark reports.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Barrier, mpsc};
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;

const ROUNDS: usize = 11;

/// Nanoseconds for each step, which is usually an allocation and its free.
#[derive(Serialize)]
pub(crate) struct Outcome {
    peer: String,
    ours_ns: f64,
    peer_ns: f64,
    #[serde(flatten)]
    others: BTreeMap<&'static str, f64>,
}

impl Outcome {
    pub(crate) fn new(peer: impl Into<String>, [ours_ns, peer_ns]: [f64; 2]) -> Self {
        Self { peer: peer.into(), ours_ns, peer_ns, others: BTreeMap::new() }
    }

    pub(crate) fn with(mut self, name: &'static str, figure: f64) -> Self {
        self.others.insert(name, figure);
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { peer, ours_ns, peer_ns, others } = self;
        write!(
            f,
            "{ours_ns:>9.1} ns {:>7.2}× the speed of {peer} ({peer_ns:.1} ns)",
            peer_ns / ours_ns
        )?;
        others
            .iter()
            .try_for_each(|(name, figure)| write!(f, ", {name} {}", (figure * 1e3).round() / 1e3))
    }
}

/// A peer or a device that this machine lacks. Its benchmark is reported as skipped.
#[derive(Debug)]
pub(crate) struct Missing(String);

impl std::error::Error for Missing {}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub(crate) fn missing(what: impl fmt::Display) -> anyhow::Error {
    Missing(what.to_string()).into()
}

/// Runs the contenders in turn, once to warm up and then many times, and gives each one's median.
pub(crate) fn interleave<const N: usize>(
    mut contenders: [&mut dyn FnMut() -> Result<f64>; N],
) -> Result<[f64; N]> {
    let mut times = [[0.0; ROUNDS + 1]; N];
    for round in 0..=ROUNDS {
        for (contender, times) in contenders.iter_mut().zip(&mut times) {
            times[round] = contender()?;
        }
    }
    Ok(times.map(|[_, mut warm @ ..]| *warm.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1))
}

/// Nanoseconds for each of the `steps` that `work` makes.
#[inline(never)]
pub(crate) fn time(steps: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_nanos() as f64 / steps as f64)
}

/// As [`time`], on `threads` threads at once, each of which gets its number. Gives their mean.
pub(crate) fn time_threads(
    threads: usize,
    steps: usize,
    work: impl Fn(usize) -> Result<()> + Sync,
) -> Result<f64> {
    let (start, work) = (&Barrier::new(threads), &work);
    let timed = move |thread| {
        start.wait();
        time(steps, || work(thread))
    };
    if threads == 1 {
        return timed(0);
    }
    // This thread only waits, or its stack would share cache lines with what the others read.
    std::thread::scope(|scope| {
        let all: Vec<_> = (0..threads).map(|thread| scope.spawn(move || timed(thread))).collect();
        let all = all.into_iter().map(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?);
        Ok(all.sum::<Result<f64>>()? / threads as f64)
    })
}

/// As [`time`], for `count` things that one thread acquires and another releases, 256 at a time.
pub(crate) fn hand_over<T: Send>(
    count: usize,
    acquire: impl Fn() -> Result<T>,
    release: impl Fn(T) + Send,
) -> Result<f64> {
    const BATCH: usize = 256;
    let (sender, receiver) = mpsc::sync_channel::<Vec<T>>(16);
    time(count / BATCH * BATCH, || {
        std::thread::scope(move |scope| {
            scope.spawn(move || receiver.into_iter().flatten().for_each(release));
            (0..count / BATCH).try_for_each(move |_| {
                let batch = (0..BATCH).map(|_| acquire()).collect::<Result<_>>()?;
                sender.send(batch).ok().context("the consumer ended")
            })
        })
    })
}

pub(crate) fn geometric_mean(figures: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = figures.len() as f64;
    (figures.map(f64::ln).sum::<f64>() / count).exp()
}
