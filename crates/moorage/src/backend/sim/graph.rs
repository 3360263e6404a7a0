//! Capturing a stream's work, to launch it later.

use std::collections::hash_map::Entry;
use std::fmt;
use std::sync::Arc;

use super::Sim;
use super::device::Device;
use super::work::Work;
use crate::error::{Error, Result};
use crate::stream::{Fence, Stream, Ticket};
use crate::sync::lock;

/// Captured work, owned by the capture, then by the graph and its unfinished launches.
pub(super) struct Recording {
    pub(super) work: Vec<Work>,
    pub(super) fence: Fence,
    ticket: Option<Ticket>,
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket.take() {
            // SAFETY: the work runs only through a reference to `self`, and none is left.
            unsafe { ticket.complete() };
        }
    }
}

impl Sim {
    /// Sends the stream's later fills, copies and kernels to a graph instead of running them.
    ///
    /// As with a real driver, a stream that Moorage owns needs a
    /// [`capture_scope`](Stream::capture_scope) around the capture.
    pub fn begin_capture(&self, stream: &Stream) -> Result<()> {
        let line = self.device.queue("begin_capture", stream)?.line;
        let mut schedule = lock(&self.device.schedule);
        let Entry::Vacant(slot) = schedule.captures.entry(line) else {
            return Err(Error::invalid("stream", "it is already capturing"));
        };
        let (ticket, fence) = Ticket::new();
        slot.insert(Recording { work: Vec::new(), fence, ticket: Some(ticket) });
        Ok(())
    }

    /// Ends the stream's capture, and returns what it caught.
    pub fn end_capture(&self, stream: &Stream) -> Result<Graph> {
        let line = self.device.queue("end_capture", stream)?.line;
        let recording = lock(&self.device.schedule).captures.remove(&line);
        let recording = recording.ok_or_else(|| Error::invalid("stream", "it is not capturing"))?;
        Ok(Graph { device: Arc::clone(&self.device), recording: Arc::new(recording) })
    }
}

/// Captured work. The fence of its capture passes once it is dropped and its launches have run.
pub struct Graph {
    device: Arc<Device>,
    recording: Arc<Recording>,
}

impl Graph {
    /// Enqueues the work on a stream of the same device.
    ///
    /// # Safety
    ///
    /// The memory that it names stays valid, and the CPU leaves it alone, until it has run.
    pub unsafe fn launch(&self, stream: &Stream) -> Result<()> {
        let nodes = 0..self.recording.work.len();
        let queue = self.device.queue("launch", stream)?;
        queue.submit(nodes.map(|index| Work::Node(Arc::clone(&self.recording), index)));
        Ok(())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} steps on {})", self.recording.work.len(), self.device)
    }
}
