//! The unfinished work of a device's streams, and what holds it up.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::task::Waker;

use super::capture::Captures;
use super::cover::Cover;
use super::work::Work;
use crate::error::{Error, Result};
use crate::sync::ThreadId;

/// The identity of a stream, which unlike its handle is never used again.
pub(super) type LineId = u64;

enum Entry {
    Work(Work),
    Wait(Mark),
    Stall,
}

/// The end of the entries of one line up to a serial number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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
    /// How much work is in `entries` or `running`.
    unfinished: usize,
}

/// What stands between now and a mark.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Obstacle {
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
    stalls: HashSet<u64>,
    /// Each line whose first entry is a wait, after the mark that it waits for.
    waiting: BTreeSet<(Mark, LineId)>,
    /// Whom to wake when each mark passes.
    callbacks: BTreeMap<Mark, Vec<Waker>>,
    /// Those whose mark has passed, for [`Device::announce`](super::device::Device::announce).
    pub(super) to_wake: Vec<Waker>,
    /// The spans of the work that has not started.
    pub(super) named: Cover,
    /// The serial number and the error of the first kernel that panicked on a line.
    crashes: HashMap<LineId, (u64, Error)>,
    pub(super) captures: Captures,
    pub(super) handles: usize,
    /// The streams that have a handle of their own.
    pub(super) lines_by_handle: HashMap<usize, LineId>,
    pub(super) spare_handles: Vec<usize>,
}

impl Schedule {
    pub(super) fn push_work(&mut self, id: LineId, work: Work) {
        work.spans().into_iter().flatten().for_each(|span| self.named.add(span));
        self.push(id, Entry::Work(work)).unfinished += 1;
    }

    pub(super) fn push_wait(&mut self, id: LineId, mark: Mark) {
        if !self.has_passed(mark) && self.push(id, Entry::Wait(mark)).entries.len() == 1 {
            self.waiting.insert((mark, id));
        }
    }

    pub(super) fn push_stall(&mut self, id: LineId) -> Mark {
        self.push(id, Entry::Stall);
        self.stalls.insert(self.serial);
        self.mark(id)
    }

    pub(super) fn add_callback(&mut self, mark: Mark, waker: Waker) {
        match self.has_passed(mark) {
            true => self.to_wake.push(waker),
            false => self.callbacks.entry(mark).or_default().push(waker),
        }
    }

    /// Gives up on the marks that have callbacks, which will never pass.
    pub(super) fn abandon_callbacks(&mut self) {
        self.to_wake.extend(std::mem::take(&mut self.callbacks).into_values().flatten());
    }

    pub(super) fn lift_stall(&mut self, stall: Mark) {
        self.stalls.remove(&stall.serial);
        self.settle(stall.line);
    }

    fn push(&mut self, id: LineId, entry: Entry) -> &mut Line {
        self.serial += 1;
        let line = self.lines.entry(id).or_default();
        line.entries.push_back((self.serial, entry));
        line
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

    pub(super) fn queued(&self, id: LineId) -> usize {
        self.lines.get(&id).map_or(0, |line| line.unfinished)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.lines.is_empty()
    }

    /// What holds up the first mark of `path`. Each later mark is one that the last waits for:
    /// a caller keeps them between calls, so that a long chain of waits is walked only once.
    pub(super) fn obstacle(&self, path: &mut Vec<Mark>) -> Option<Obstacle> {
        loop {
            let mark = *path.last()?;
            if self.has_passed(mark) {
                path.pop();
                continue;
            }
            let line = self.lines.get(&mark.line)?;
            if let Some((_, thread)) = line.running {
                return Some(Obstacle::Running(thread));
            }
            match line.entries.front()?.1 {
                Entry::Work(_) => return Some(Obstacle::Runnable(mark.line)),
                Entry::Stall => return Some(Obstacle::Stall),
                Entry::Wait(other) => path.push(other),
            }
        }
    }

    pub(super) fn can_start(&self, id: LineId) -> bool {
        let line = self.lines.get(&id).filter(|line| line.running.is_none());
        matches!(line.and_then(|line| line.entries.front()), Some((_, Entry::Work(_))))
    }

    /// Hands the next work of a line to this thread, which must then [`end`](Self::end) it.
    pub(super) fn start(&mut self, id: LineId) -> Option<(u64, Work)> {
        let line = self.can_start(id).then(|| self.lines.get_mut(&id))??;
        let (serial, Entry::Work(work)) = line.entries.pop_front()? else { return None };
        line.running = Some((serial, ThreadId::current()));
        work.spans().into_iter().flatten().for_each(|span| self.named.remove(span));
        Some((serial, work))
    }

    pub(super) fn end(&mut self, work: Mark, crash: Option<Error>) {
        if let Some(cause) = crash {
            self.crashes.entry(work.line).or_insert((work.serial, cause));
        }
        if let Some(line) = self.lines.get_mut(&work.line) {
            line.running = None;
            line.unfinished -= 1;
        }
        self.settle(work.line);
    }

    /// Follows up the progress of one line, through all that wait for it.
    fn settle(&mut self, first: LineId) {
        let (mut next, mut woken) = (Some(first), Vec::new());
        while let Some(id) = next {
            self.open_barriers(id);
            let earliest = (Mark { line: id, serial: 0 }, 0);
            while let Some(&(mark, waiter)) = self.waiting.range(earliest..).next()
                && mark.line == id
                && self.has_passed(mark)
            {
                self.waiting.remove(&(mark, waiter));
                woken.push(waiter);
            }
            while let Some((&mark, _)) = self.callbacks.range(earliest.0..).next()
                && mark.line == id
                && self.has_passed(mark)
            {
                self.to_wake.extend(self.callbacks.remove(&mark).into_iter().flatten());
            }
            next = woken.pop();
        }
    }

    /// Removes a line's leading waits and stalls that hold nothing up, and the line if it is done.
    fn open_barriers(&mut self, id: LineId) {
        while let Some(line) = self.lines.get(&id) {
            match line.entries.front() {
                Some(&(_, Entry::Wait(mark))) if !self.has_passed(mark) => {
                    self.waiting.insert((mark, id));
                    return;
                }
                Some((serial, Entry::Stall)) if self.stalls.contains(serial) => return,
                Some((_, Entry::Work(_))) => return,
                Some(_) => drop(self.lines.get_mut(&id).and_then(|line| line.entries.pop_front())),
                None if line.running.is_some() => return,
                None => drop(self.lines.remove(&id)),
            }
        }
    }
}
