//! The unfinished work of a device's streams, and who runs it when.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use super::device::Device;
use super::graph::Recording;
use super::runs::overlap;
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::sync::{Deadline, lock};

/// The identity of a stream, which unlike its handle is never used again.
pub(super) type LineId = u64;

pub(super) enum Work {
    Fill(Span, u8),
    Copy {
        target: Span,
        source: Span,
    },
    Kernel(Mutex<Box<dyn FnMut() + Send>>),
    /// One step of a launch, which keeps its graph from being released.
    Node(Arc<Recording>, usize),
}

impl Work {
    fn names(&self, span: Span) -> bool {
        match self {
            Self::Fill(target, _) => overlap(*target, span),
            Self::Copy { target, source } => overlap(*target, span) || overlap(*source, span),
            Self::Kernel(_) => false,
            Self::Node(graph, index) => graph.work[*index].names(span),
        }
    }

    fn run(&self, device: &Device) {
        let memory = || Some(lock(&device.memory)).filter(|_| device.is_alive());
        let (what, outcome) = match *self {
            Self::Fill(target, value) => {
                // SAFETY: whoever enqueued or launched it keeps the span valid until it has run.
                ("a fill", memory().map(|mut memory| unsafe { memory.fill(target, value) }))
            }
            Self::Copy { target, source } => {
                // SAFETY: as for a fill, and the lengths were compared when it was enqueued.
                ("a copy", memory().map(|mut memory| unsafe { memory.copy(target, source) }))
            }
            Self::Kernel(ref kernel) => return lock(kernel)(),
            Self::Node(ref graph, index) => return graph.work[index].run(device),
        };
        if let Some(Err(misuse)) = outcome {
            device.violation(what, misuse);
        }
    }
}

pub(super) enum Entry {
    Work(Work),
    Wait(Mark),
    Stall,
}

/// The end of the entries of one line up to a serial number.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    pub(super) line: LineId,
    pub(super) serial: u64,
}

#[derive(Default)]
struct Line {
    /// With rising serial numbers. A wait or a stall is first only while it holds the line up.
    entries: VecDeque<(u64, Entry)>,
    /// The work that has left `entries` but is not over.
    running: Option<(u64, ThreadId)>,
}

/// What stands between now and a mark.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    Runnable(LineId),
    Running(ThreadId),
    Stall,
}

/// A wait refers only to earlier serial numbers, so waits form no cycle.
#[derive(Default)]
pub(super) struct Schedule {
    /// The lines that have something unfinished.
    lines: BTreeMap<LineId, Line>,
    serial: u64,
    /// The serial numbers of the stalls whose guards are alive.
    pub(super) stalls: HashSet<u64>,
    /// The serial number and the error of the first kernel that panicked on a line.
    crashes: HashMap<LineId, (u64, Error)>,
    pub(super) captures: HashMap<LineId, Recording>,
    pub(super) per_thread: HashMap<ThreadId, LineId>,
    pub(super) handles: usize,
    pub(super) spare_handles: Vec<usize>,
}

impl Schedule {
    pub(super) fn push(&mut self, line: LineId, entry: Entry) -> u64 {
        self.serial += 1;
        self.lines.entry(line).or_default().entries.push_back((self.serial, entry));
        self.serial
    }

    pub(super) fn mark(&self, line: LineId) -> Mark {
        Mark { line, serial: self.serial }
    }

    pub(super) fn marks(&self) -> Vec<Mark> {
        self.lines.keys().map(|&line| self.mark(line)).collect()
    }

    pub(super) fn has_passed(&self, mark: Mark) -> bool {
        let oldest = self.lines.get(&mark.line).and_then(|line| match line.running {
            Some((serial, _)) => Some(serial),
            None => line.entries.front().map(|(serial, _)| *serial),
        });
        oldest.is_none_or(|serial| serial > mark.serial)
    }

    pub(super) fn check_crash(&self, mark: Mark) -> Result<()> {
        match self.crashes.get(&mark.line) {
            Some((serial, cause)) if *serial <= mark.serial => Err(cause.clone()),
            _ => Ok(()),
        }
    }

    pub(super) fn queued(&self, line: LineId) -> usize {
        self.lines.get(&line).map_or(0, |line| line.work().count() + line.running.iter().len())
    }

    pub(super) fn names(&self, span: Span) -> bool {
        self.lines.values().flat_map(Line::work).any(|work| work.names(span))
    }

    /// Removes the waits and stalls that hold nothing up any more, and the lines that are done.
    pub(super) fn settle(&mut self) {
        while let Some(id) = self.lines.keys().copied().find(|&id| self.starts_open(id)) {
            self.lines.get_mut(&id).and_then(|line| line.entries.pop_front());
        }
        self.lines.retain(|_, line| line.running.is_some() || !line.entries.is_empty());
    }

    fn starts_open(&self, id: LineId) -> bool {
        match self.lines.get(&id).and_then(|line| line.entries.front()) {
            Some((_, Entry::Wait(mark))) => self.has_passed(*mark),
            Some((serial, Entry::Stall)) => !self.stalls.contains(serial),
            _ => false,
        }
    }

    fn obstacle(&self, mut mark: Mark) -> Option<Obstacle> {
        while !self.has_passed(mark) {
            let line = self.lines.get(&mark.line)?;
            if let Some((_, thread)) = line.running {
                return Some(Obstacle::Running(thread));
            }
            match line.entries.front()?.1 {
                Entry::Work(_) => return Some(Obstacle::Runnable(mark.line)),
                Entry::Stall => return Some(Obstacle::Stall),
                Entry::Wait(other) => mark = other,
            }
        }
        None
    }

    fn start(&mut self, id: LineId) -> Option<(u64, Work)> {
        let line = self.lines.get_mut(&id).filter(|line| line.running.is_none())?;
        match line.entries.pop_front()? {
            (serial, Entry::Work(work)) => {
                line.running = Some((serial, thread::current().id()));
                Some((serial, work))
            }
            barrier => {
                line.entries.push_front(barrier);
                None
            }
        }
    }
}

impl Line {
    fn work(&self) -> impl Iterator<Item = &Work> {
        self.entries.iter().filter_map(|(_, entry)| match entry {
            Entry::Work(work) => Some(work),
            _ => None,
        })
    }
}

type Guard<'a> = MutexGuard<'a, Schedule>;

impl Device {
    /// Runs the next work of a line on this thread, if nothing holds it up.
    pub(super) fn step(&self, id: LineId) -> bool {
        let started = lock(&self.schedule).start(id);
        let Some((serial, work)) = started else { return false };
        // The work is dropped in here too: with no lock held, and before it counts as over.
        let crash = catch_unwind(AssertUnwindSafe(move || work.run(self))).err().map(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            self.violation("a kernel", format_args!("panicked: {text}"))
        });
        let mut schedule = lock(&self.schedule);
        if let Some(cause) = crash {
            schedule.crashes.entry(id).or_insert((serial, cause));
        }
        if let Some(line) = schedule.lines.get_mut(&id) {
            line.running = None;
        }
        schedule.settle();
        self.changed.notify_all();
        true
    }

    /// Runs or awaits all that `mark` depends on. Returns `false` at the deadline, or at a stall
    /// if there is no deadline to wait for it until.
    pub(super) fn drive(&self, mark: Mark, patience: Option<Deadline>) -> Result<bool> {
        let deadline = patience.unwrap_or(Deadline::NEVER);
        loop {
            let schedule = lock(&self.schedule);
            if !self.is_alive() {
                return Err(Error::ShutDown);
            }
            match schedule.obstacle(mark) {
                None => return Ok(true),
                Some(Obstacle::Runnable(line)) if !self.settings.worker_thread => {
                    drop(schedule);
                    self.step(line);
                }
                Some(Obstacle::Running(thread)) if thread == thread::current().id() => {
                    return Err(Error::Busy("the kernel that is waiting for it"));
                }
                Some(Obstacle::Stall) if patience.is_none() => return Ok(false),
                Some(_) if deadline.has_passed() => return Ok(false),
                Some(_) => self.sleep(schedule, deadline),
            }
        }
    }

    /// The life of a worker thread, which ends once its line is done and `is_open` says no.
    pub(super) fn serve(&self, line: LineId, is_open: impl Fn() -> bool) {
        loop {
            let schedule = lock(&self.schedule);
            match schedule.obstacle(schedule.mark(line)) {
                _ if !self.is_alive() => return,
                None if !is_open() => return,
                Some(Obstacle::Runnable(next)) if next == line => {
                    drop(schedule);
                    self.step(line);
                }
                _ => self.sleep(schedule, Deadline::NEVER),
            }
        }
    }

    /// Waits for every stream to be done, if this device's frees do.
    pub(super) fn block_free(&self) -> Result<()> {
        if !self.settings.blocking_free {
            return Ok(());
        }
        let busy = |schedule: &mut Schedule| self.is_alive() && !schedule.lines.is_empty();
        drop(self.changed.wait_while(lock(&self.schedule), busy).map_err(PoisonError::into_inner));
        self.check_alive()
    }

    fn sleep(&self, schedule: Guard<'_>, deadline: Deadline) {
        match deadline.remaining() {
            Some(timeout) => drop(self.changed.wait_timeout(schedule, timeout)),
            None => drop(self.changed.wait(schedule)),
        }
    }
}
