//! Making streams, and deciding when their work runs.

use std::sync::{Arc, Mutex};

use super::Sim;
use super::device::Device;
use super::queue::SimQueue;
use super::schedule::Mark;
use super::work::Work;
use crate::error::{Error, Result};
use crate::stream::{Ownership, Stream};
use crate::sync::{Deadline, lock};

impl Sim {
    /// A stream that Moorage owns.
    pub fn stream(&self) -> Result<Stream> {
        SimQueue::new(&self.device, Ownership::Owned).map(Stream::new)
    }

    /// A stream that stands for one which the application made.
    pub fn foreign_stream(&self) -> Result<Stream> {
        SimQueue::new(&self.device, Ownership::Foreign).map(Stream::new)
    }

    /// The [kept](Ownership::Kept) stream for the [raw](Stream::raw) handle of another, which stands
    /// for the application's. While it lives, keeping `raw` again gives the same stream.
    ///
    /// # Safety
    ///
    /// As on a GPU: the stream that has the handle outlives every clone of the result, and a graph that
    /// it captures outside a capture scope is launched only after the work from before the capture.
    pub unsafe fn kept_stream(&self, raw: usize) -> Result<Stream> {
        self.device.check_alive()?;
        self.device.kept.keep(raw, || SimQueue::keep(&self.device, raw))
    }

    /// The calling thread's default stream. Its raw handle is 2 on every thread.
    pub fn per_thread_stream(&self) -> Result<Stream> {
        SimQueue::new(&self.device, Ownership::PerThread).map(Stream::new)
    }

    /// Enqueues a kernel. It runs once, or if captured, once for each launch of its graph.
    ///
    /// It may use the device, through [`read`](Self::read) and [`write`](Self::write) above all.
    /// If it panics, later events of the stream report an error. What it owns is dropped once it
    /// has run, so a kernel that owns a `Sim` and never runs leaks the device.
    pub fn enqueue(&self, stream: &Stream, kernel: impl FnMut() + Send + 'static) -> Result<()> {
        let queue = self.device.queue("enqueue", stream)?;
        queue.submit([Work::Kernel(Mutex::new(Box::new(kernel)))]);
        Ok(())
    }

    /// Runs up to `steps` fills, copies and kernels of this stream alone, and says how many ran.
    ///
    /// It stops early at a stall, and at a wait for another stream's unfinished work.
    pub fn advance(&self, stream: &Stream, steps: usize) -> usize {
        let Ok(queue) = self.device.queue("advance", stream) else { return 0 };
        (0..steps).take_while(|_| self.device.is_alive() && self.device.step(queue.line)).count()
    }

    /// Runs the stream's work so far, and whatever that waits for on other streams.
    ///
    /// Returns whether all of it ran. Unlike a wait, it gives up at a stall.
    pub fn finish(&self, stream: &Stream) -> bool {
        let Ok(queue) = self.device.queue("finish", stream) else { return false };
        let mark = lock(&self.device.schedule).mark(queue.line);
        self.device.drive(mark, None) == Ok(true)
    }

    /// [`finish`](Self::finish) for every stream, destroyed ones included, oldest first.
    pub fn finish_all(&self) -> bool {
        if self.device.check_alive().is_err() {
            return false;
        }
        let marks = lock(&self.device.schedule).marks();
        marks.into_iter().filter(|&mark| self.device.drive(mark, None) != Ok(true)).count() == 0
    }

    /// Runs the work that every stream has so far. Unlike [`finish_all`](Self::finish_all), it waits at a
    /// stall.
    pub fn synchronize(&self) -> Result<()> {
        self.device.check_alive()?;
        let marks = lock(&self.device.schedule).marks();
        let run = |mark| self.device.drive(mark, Some(Deadline::NEVER)).map(drop);
        marks.into_iter().try_for_each(run)
    }

    /// How many fills, copies and kernels of the stream are not over.
    pub fn queued(&self, stream: &Stream) -> usize {
        let queue = self.device.own_queue("queued", stream);
        queue.map_or(0, |queue| lock(&self.device.schedule).queued(queue.line))
    }

    /// Enqueues a barrier that holds until the guard is dropped.
    ///
    /// Earlier work can still run. Later work cannot, and later events do not complete, so waits
    /// for them block or time out.
    pub fn stall(&self, stream: &Stream) -> Stall {
        let queue = self.device.queue("stall", stream).ok();
        let mark = queue.map(|queue| lock(&self.device.schedule).push_stall(queue.line));
        Stall { device: Arc::clone(&self.device), mark }
    }
}

impl Device {
    /// The queue behind a stream of this device, while the device runs.
    pub(super) fn queue<'a>(&self, what: &'static str, stream: &'a Stream) -> Result<&'a SimQueue> {
        self.check_alive()?;
        self.own_queue(what, stream)
    }

    fn own_queue<'a>(&self, what: &'static str, stream: &'a Stream) -> Result<&'a SimQueue> {
        let queue = stream.downcast::<SimQueue>();
        queue.filter(|queue| queue.device.ordinal == self.ordinal).ok_or_else(|| {
            let misuse = format!("the stream is {}'s, not {self}'s", stream.queue().device_name());
            self.violation(what, &misuse);
            Error::invalid("stream", misuse)
        })
    }
}

/// Holds up a stream until it is dropped. See [`Sim::stall`].
#[derive(Debug)]
#[must_use = "the stall ends when it is dropped"]
pub struct Stall {
    device: Arc<Device>,
    mark: Option<Mark>,
}

impl Drop for Stall {
    fn drop(&mut self) {
        if let Some(mark) = self.mark.filter(|_| self.device.origin.is_here()) {
            self.device.announce(|schedule| schedule.lift_stall(mark));
        }
    }
}
