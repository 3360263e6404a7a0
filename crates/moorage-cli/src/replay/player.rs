//! Running a trace's operations on a pool.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use moorage::pool::Stats;
use moorage::region::Domain;
use moorage::{Buffer, Device, Error, OutOfMemory, Pool, Stream};

use super::keys::{KeyMeter, Registered};
use crate::trace::{Op, Trace};

/// The operations between two looks at the clock.
const BATCH: usize = 1024;
/// A run that ends sooner shows no progress bar.
const QUIET_START: Duration = Duration::from_millis(500);
const STAMP: usize = 8;

pub(super) struct Player<'a> {
    trace: &'a Trace,
    device: &'a Device,
    pool: &'a Pool,
    domains: &'a [Arc<dyn Domain>],
    streams: Vec<Stream>,
    buffers: Vec<Option<Buffer>>,
    pub(super) verify: bool,
    pub(super) keep_history: bool,
    history: History,
    meter: KeyMeter,
    /// How many operations it has played.
    ops: usize,
    start: Instant,
    bar: Option<ProgressBar>,
}

/// One entry in each for every allocation that was played, if it is kept.
#[derive(Default)]
pub(super) struct History {
    pub(super) addresses: Vec<usize>,
    pub(super) reserved: Vec<usize>,
}

impl History {
    /// The reserved bytes after each operation, as far as it goes. A free gives nothing back.
    pub(super) fn reserved_bytes(&self, trace: &Trace) -> impl Iterator<Item = u64> {
        trace.ops.iter().scan(0, |reserved, op| {
            if !op.is_free {
                *reserved = *self.reserved.get(op.allocation as usize)? as u64;
            }
            Some(*reserved)
        })
    }
}

pub(super) struct Played {
    /// How many operations.
    pub(super) ops: usize,
    /// Why the next one failed, if they are not all.
    pub(super) refusal: Option<Box<OutOfMemory>>,
    pub(super) elapsed: Duration,
    pub(super) stats: Stats,
    pub(super) history: History,
    /// Measured only while verifying, since a pool whose keys nobody takes needs fewer.
    pub(super) peak_registered: Option<Registered>,
}

impl<'a> Player<'a> {
    /// `pool` has no patience: a player waits for its own streams, and so takes no timeout to fail.
    pub(super) fn new(
        trace: &'a Trace,
        device: &'a Device,
        pool: &'a Pool,
        domains: &'a [Arc<dyn Domain>],
    ) -> Result<Self> {
        Ok(Self {
            trace,
            device,
            pool,
            domains,
            streams: (0..trace.streams).map(|_| device.stream()).collect::<Result<_, _>>()?,
            buffers: trace.allocations.iter().map(|_| None).collect(),
            verify: false,
            keep_history: false,
            history: History::default(),
            meter: KeyMeter::new(pool),
            ops: 0,
            start: Instant::now(),
            bar: None,
        })
    }

    /// Plays the whole trace, or as much as there is memory for.
    pub(super) fn play(mut self) -> Result<Played> {
        let refusal = self.play_until(self.trace.ops.len())?;
        let (elapsed, stats) = (self.start.elapsed(), self.pool.stats());
        for (allocation, buffer) in self.buffers.iter().enumerate().filter(|_| self.verify) {
            let check = |buffer| check_stamps(buffer, allocation as u32, &self.streams[0]);
            buffer.as_ref().map_or(Ok(()), check)?;
        }
        // The next pool may need this one's memory at once.
        self.buffers.clear();
        self.synchronize()?;
        let peak_registered =
            Some(self.meter.peak).filter(|_| self.verify && !self.domains.is_empty());
        Ok(Played {
            ops: self.ops,
            refusal,
            elapsed,
            stats,
            history: self.history,
            peak_registered,
        })
    }

    /// Goes on until it has played `end` operations, or until the pool refuses one.
    pub(super) fn play_until(&mut self, end: usize) -> Result<Option<Box<OutOfMemory>>> {
        for &op in &self.trace.ops[self.ops..end] {
            if let Err(cause) = if op.is_free { self.free(op) } else { self.alloc(op) } {
                return match cause.downcast_ref() {
                    Some(Error::OutOfMemory(refusal)) => Ok(Some(refusal.clone())),
                    _ => Err(cause.context(format!("id {}", self.trace.allocation_of(op).id))),
                };
            }
            self.ops += 1;
            if self.ops.is_multiple_of(BATCH) {
                self.end_batch();
            }
        }
        Ok(None)
    }

    fn end_batch(&mut self) {
        // A simulated stream makes progress only when it is told to.
        self.device.as_sim().map(|sim| sim.finish_all());
        if self.start.elapsed() > QUIET_START {
            let bar = self.bar.get_or_insert_with(|| progress_bar(self.trace.ops.len()));
            bar.set_position(self.ops as u64);
        }
    }

    pub(super) fn synchronize(&self) -> moorage::Result<()> {
        self.streams.iter().try_for_each(Stream::synchronize)
    }

    fn alloc(&mut self, op @ Op { allocation, stream, .. }: Op) -> Result<()> {
        let (size, stream) =
            (self.trace.allocation_of(op).size, &self.streams[usize::from(stream)]);
        let mut buffer = match self.pool.alloc_on(size, stream) {
            Err(Error::OutOfMemory(_)) => {
                self.synchronize().and_then(|()| self.pool.alloc_on(size, stream))
            }
            served => served,
        }?;
        if self.verify {
            for (offset, stamp) in stamps(buffer.len(), allocation) {
                buffer.upload(offset, &stamp, stream)?;
            }
            check_keys(&buffer, self.domains)?;
            self.meter.sample();
        }
        // With one stream, the use at the free covers this one.
        if self.streams.len() > 1 {
            drop(buffer.use_on(stream)?);
        }
        if self.keep_history {
            self.history.addresses.push(buffer.address().0);
            self.history.reserved.push(self.pool.reserved());
        }
        self.buffers[allocation as usize] = Some(buffer);
        Ok(())
    }

    /// The stream has work on the buffer up to its free, as in the recorded program.
    fn free(&mut self, Op { allocation, stream, .. }: Op) -> Result<()> {
        let stream = &self.streams[usize::from(stream)];
        let mut buffer = self.buffers[allocation as usize].take().context("it is not live")?;
        if self.verify {
            check_stamps(&buffer, allocation, stream)?;
        }
        Ok(buffer.use_on(stream).map(drop)?)
    }
}

/// The offset and the bytes of the stamp at each end. The two never overlap.
fn stamps(len: usize, allocation: u32) -> [(usize, Vec<u8>); 2] {
    let stamp = (u64::from(allocation) + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let (front, back) = (STAMP.min(len), STAMP.min(len.saturating_sub(STAMP)));
    [(0, stamp.to_be_bytes()[..front].into()), (len - back, (!stamp).to_be_bytes()[..back].into())]
}

fn check_stamps(buffer: &Buffer, allocation: u32, stream: &Stream) -> Result<()> {
    for (offset, stamp) in stamps(buffer.len(), allocation) {
        let mut found = vec![0; stamp.len()];
        buffer.download(offset, &mut found, stream)?;
        ensure!(found == stamp, "the buffer at {} was overwritten at {offset}", buffer.address());
    }
    Ok(())
}

/// Takes each key, as a program that moves the buffer would. The pool must then keep that key.
fn check_keys(buffer: &Buffer, domains: &[Arc<dyn Domain>]) -> Result<()> {
    for domain in domains.iter().filter(|_| !buffer.is_empty()) {
        let registration = buffer.domains().and_then(|all| buffer.registration(all.id_of(domain)?));
        let (address, name) = (buffer.address(), domain.name());
        ensure!(registration.is_some(), "the buffer at {address} is not registered with {name}");
    }
    Ok(())
}

/// It draws only on a terminal.
fn progress_bar(ops: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("replaying {wide_bar} {percent}%, {eta} left");
    ProgressBar::new(ops as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}
