//! Streams and events as the core sees them.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::calls::{Call, refusal};
use super::capture::Frontier;
use super::cover::Cover;
use super::device::Device;
use super::memory::unique_id;
use super::runs::overlap;
use super::schedule::{LineId, Mark};
use super::work::Work;
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::stream::{Event, Fence, Ownership, Queue};
use crate::sync::{Deadline, ThreadId, lock};

/// What CUDA and HIP call the per-thread default stream.
const PER_THREAD_HANDLE: usize = 2;

thread_local! {
    /// The line of this thread's default stream, on every device.
    static THREAD_LINE: LineId = unique_id();
}

/// The [`Queue`] of a simulated stream. Get it with [`Stream::downcast`](crate::Stream::downcast)
/// to call the driver without the core in between.
#[derive(Debug)]
pub struct SimQueue {
    pub(super) device: Arc<Device>,
    pub(super) line: LineId,
    ownership: Ownership,
    raw: usize,
    thread: ThreadId,
    /// Tells the worker thread, if there is one, that more work may come.
    open: Arc<AtomicBool>,
}

impl SimQueue {
    pub(super) fn new(device: &Arc<Device>, ownership: Ownership) -> Result<Self> {
        device.enter(Call::CreateStream, 0)?;
        let thread = ThreadId::current();
        let mut schedule = lock(&device.schedule);
        let (line, raw) = if ownership == Ownership::PerThread {
            (THREAD_LINE.with(|&line| line), PER_THREAD_HANDLE)
        } else if let Some(recycled) = schedule.spare_handles.pop() {
            (unique_id(), recycled)
        } else {
            schedule.handles += 1;
            (unique_id(), ((device.ordinal as usize) << 32) + (schedule.handles << 8))
        };
        if ownership != Ownership::PerThread {
            schedule.lines_by_handle.insert(raw, line);
        }
        drop(schedule);
        let open = Arc::new(AtomicBool::new(true));
        let queue = Self { device: Arc::clone(device), line, ownership, raw, thread, open };
        if device.settings.worker_thread {
            let (device, open) = (Arc::clone(device), Arc::clone(&queue.open));
            thread::Builder::new()
                .name("moorage-sim".into())
                .spawn(move || device.serve(line, || open.load(Ordering::Relaxed)))
                .map_err(|cause| Error::os("pthread_create", cause))?;
        }
        Ok(queue)
    }

    /// A second queue on the stream that has this handle.
    pub(super) fn keep(device: &Arc<Device>, raw: usize) -> Result<Self> {
        let line = lock(&device.schedule).lines_by_handle.get(&raw).copied();
        let unknown =
            || Error::invalid("stream", format!("{raw:#x} is no stream of {device} to keep"));
        let (thread, open) = (ThreadId::current(), Arc::default());
        let (device, line) = (Arc::clone(device), line.ok_or_else(unknown)?);
        Ok(Self { device, line, ownership: Ownership::Kept, raw, thread, open })
    }

    /// Adds work to the stream, or to the graph that it is capturing.
    pub(super) fn submit(&self, work: impl IntoIterator<Item = Work>) {
        let mut schedule = lock(&self.device.schedule);
        for work in work {
            if let Some(work) = schedule.captures.add(self.line, work) {
                schedule.push_work(self.line, work);
            }
        }
        if self.device.settings.worker_thread {
            self.device.changed.notify_all();
        }
    }

    fn enter(&self, call: Call, spans: &[Span]) -> Result<()> {
        self.device.enter(call, spans.first().map_or(0, |span| span.len))?;
        if self.ownership == Ownership::PerThread && ThreadId::current() != self.thread {
            self.device.violation(call.name(), "a per-thread stream was used on another thread");
            return Err(Error::WrongThread);
        }
        if self.ownership == Ownership::Kept
            && lock(&self.device.schedule).lines_by_handle.get(&self.raw) != Some(&self.line)
        {
            return Err(self.device.violation(call.name(), "a kept stream was destroyed"));
        }
        let is_granted =
            |memory| lock(&self.device.keeper(memory).peers).contains(&self.device.ordinal);
        match spans.iter().find(|span| !self.reaches(span.memory) && !is_granted(span.memory)) {
            Some(span) => {
                Err(Error::WrongDevice { stream: self.device_name(), memory: span.memory })
            }
            None => Ok(()),
        }
    }
}

fn check_lengths(target: Span, source: Span) -> Result<()> {
    if target.len != source.len {
        let reason = format!("{} bytes cannot fill {}", source.len, target.len);
        return Err(Error::invalid("copy", reason));
    }
    Ok(())
}

// SAFETY: a line runs one entry at a time, in order, and a mark passes only once those before it
// are over. Both happen under the schedule's lock, which makes their writes visible.
unsafe impl Queue for SimQueue {
    fn device_name(&self) -> String {
        self.device.to_string()
    }

    fn ownership(&self) -> Ownership {
        self.ownership
    }

    fn raw(&self) -> usize {
        self.raw
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        self.device.reaches(memory)
    }

    unsafe fn fill(&self, target: Span, value: u8) -> Result<()> {
        self.enter(Call::Fill, &[target])?;
        self.submit([Work::Fill(target, value)]);
        Ok(())
    }

    unsafe fn copy(&self, target: Span, source: Span) -> Result<()> {
        self.enter(Call::Copy, &[target, source])?;
        check_lengths(target, source)?;
        if overlap(target, source) {
            let (len, to, from) = (target.len, target.address, source.address);
            let misuse = format!("{len} bytes at {to} overlap their source at {from}");
            self.device.violation(Call::Copy.name(), misuse);
        }
        self.submit([Work::Copy { target, source }]);
        Ok(())
    }

    unsafe fn copy_batch(&self, pairs: &[(Span, Span)]) -> Result<()> {
        let spans: Vec<_> = pairs.iter().flat_map(|&(target, source)| [target, source]).collect();
        self.enter(Call::CopyBatch, &spans)?;
        pairs.iter().try_for_each(|&(target, source)| check_lengths(target, source))?;
        let mut earlier = Cover::default();
        pairs.iter().for_each(|&(_, source)| earlier.add(source));
        for &(target, _) in pairs {
            if earlier.meets(target) {
                let Span { len, address, .. } = target;
                let misuse = format!("{len} bytes at {address} overlap another span of the batch");
                self.device.violation(Call::CopyBatch.name(), misuse);
            }
            earlier.add(target);
        }
        self.submit(pairs.iter().rev().map(|&(target, source)| Work::Copy { target, source }));
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        self.enter(Call::Record, &[])?;
        let schedule = lock(&self.device.schedule);
        let mark =
            schedule.captures.frontier(self.line).is_none().then(|| schedule.mark(self.line));
        Ok(Arc::new(SimEvent { device: Arc::clone(&self.device), mark }))
    }

    fn wait_event(&self, event: &dyn Event) -> Result<bool> {
        self.enter(Call::WaitEvent, &[])?;
        if let Some(EdgeStart(awaited)) = (event as &dyn Any).downcast_ref() {
            let joined = lock(&self.device.schedule).captures.wait(self.line, awaited);
            let refused = |detail| refusal(Call::WaitEvent.name(), libc::EINVAL, detail);
            return joined.map(|()| true).map_err(refused);
        }
        let event = (event as &dyn Any).downcast_ref::<SimEvent>();
        let Some(event) = event.filter(|event| Arc::ptr_eq(&event.device, &self.device)) else {
            return Ok(false);
        };
        let mark = event.mark(Call::WaitEvent)?;
        let mut schedule = lock(&self.device.schedule);
        if schedule.captures.frontier(self.line).is_some() {
            let detail = "a capture cannot wait for work outside its graph";
            return Err(refusal(Call::WaitEvent.name(), libc::EINVAL, detail));
        }
        schedule.push_wait(self.line, mark);
        Ok(true)
    }

    fn capture(&self) -> Result<Option<Fence>> {
        self.enter(Call::Capture, &[])?;
        Ok(lock(&self.device.schedule).captures.fence(self.line))
    }

    fn record_in_capture(&self) -> Result<Arc<dyn Event>> {
        self.enter(Call::Capture, &[])?;
        match lock(&self.device.schedule).captures.frontier(self.line) {
            Some(frontier) => Ok(Arc::new(EdgeStart(frontier.clone()))),
            None => Err(refusal(Call::Capture.name(), libc::EINVAL, "the stream is not capturing")),
        }
    }

    fn is_alive(&self) -> bool {
        self.device.is_alive()
    }
}

impl Drop for SimQueue {
    fn drop(&mut self) {
        if self.ownership == Ownership::Kept || !self.device.may_destroy("a stream") {
            return;
        }
        let mut schedule = lock(&self.device.schedule);
        self.open.store(false, Ordering::Relaxed);
        self.device.changed.notify_all();
        if self.ownership != Ownership::PerThread {
            schedule.lines_by_handle.remove(&self.raw);
            schedule.spare_handles.push(self.raw);
            let unfinished = schedule.captures.end(self.line);
            // Its kernels may own anything, so they are dropped outside the lock.
            drop(schedule);
            drop(unfinished);
        }
    }
}

/// What a queue records during a capture.
#[derive(Debug)]
struct EdgeStart(Frontier);

// SAFETY: it never reports completion.
unsafe impl Event for EdgeStart {
    fn query(&self) -> Result<bool> {
        Err(refusal(Call::Query.name(), libc::EINVAL, "the event is a captured one"))
    }
}

#[derive(Debug)]
struct SimEvent {
    device: Arc<Device>,
    /// `None` if it was recorded during a capture.
    mark: Option<Mark>,
}

impl SimEvent {
    fn mark(&self, call: Call) -> Result<Mark> {
        self.mark.ok_or_else(|| self.device.violation(call.name(), "the event is a captured one"))
    }
}

// SAFETY: both methods say yes only when the schedule has passed the mark.
unsafe impl Event for SimEvent {
    fn query(&self) -> Result<bool> {
        self.device.enter(Call::Query, 0)?;
        let mark = self.mark(Call::Query)?;
        let schedule = lock(&self.device.schedule);
        if !schedule.has_passed(mark) {
            return Ok(false);
        }
        // A shutdown since `enter` may have skipped the last of the work.
        if !self.device.is_alive() {
            return Err(Error::ShutDown);
        }
        schedule.check_crash(mark).map(|()| true)
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        self.device.enter(Call::Wait, 0)?;
        let mark = self.mark(Call::Wait)?;
        if !self.device.drive(mark, Some(timeout.map_or(Deadline::NEVER, Deadline::after)))? {
            return Ok(false);
        }
        lock(&self.device.schedule).check_crash(mark).map(|()| true)
    }

    fn wake_when_complete(&self, waker: Waker) -> bool {
        let mark = self.device.enter(Call::Callback, 0).and_then(|()| self.mark(Call::Callback));
        let Ok(mark) = mark else { return false };
        self.device.announce(|schedule| schedule.add_callback(mark, waker));
        // A shutdown since `enter` has missed this callback.
        self.device.is_alive()
    }

    fn is_alive(&self) -> bool {
        self.device.is_alive()
    }
}

impl Drop for SimEvent {
    fn drop(&mut self) {
        self.device.may_destroy("an event");
    }
}
