//! A fence after the work of all of a GPU's streams, whoever made them.
//!
//! They count as one queue that takes no work and only records. From CUDA 12.5 that is an event of the
//! whole context. Elsewhere recording synchronises the device, and gives an event that has completed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::context::Context;
use super::driver::{has_status, status};
use super::event::{Follows, Recorder};
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::stream::{Event, Fence, Ownership, Queue, Stream, is_any_scope_open};

const CAPTURING: Error = Error::Busy("a graph capture");

#[derive(Debug)]
pub(super) struct AllStreams {
    context: &'static Context,
    recorder: Arc<Recorder>,
    has_synchronised: AtomicBool,
}

/// The fence of a stream that was made from [`AllStreams`].
pub(super) fn fence(all_streams: &Stream) -> Result<Fence> {
    let fence = match all_streams.fence() {
        Err(Error::Busy(_)) => return Ok(all_streams.lazy_fence()),
        fenced => fenced?,
    };
    // A fence that is known to have passed lets a freed block be the next one that is handed out.
    if all_streams.downcast::<AllStreams>().is_some_and(|it| it.has_synchronised.load(Relaxed)) {
        fence.poll()?;
    }
    Ok(fence)
}

impl AllStreams {
    pub(super) fn of(context: &'static Context) -> Self {
        let recorder = Arc::new(Recorder::new(context, None, Follows::Nothing));
        Self { context, recorder, has_synchronised: AtomicBool::new(false) }
    }

    fn record_or_synchronize(&self) -> Result<Arc<dyn Event>> {
        if self.context.facts.raw_context.is_some() {
            match self.recorder.record_context() {
                Ok(event) => return Ok(event),
                Err(cause) if has_status(&cause, status::CAPTURE_UNSUPPORTED) => return Err(cause),
                // The driver may be too old. If the GPU has failed, synchronising says so too.
                Err(_) => {}
            }
        }
        self.context.call(|driver| driver.synchronize())?;
        self.has_synchronised.store(true, Relaxed);
        Ok(Arc::new(Completed))
    }

    fn refusal(&self) -> Error {
        self.context.lacks("work for all its streams at once")
    }
}

// SAFETY: it takes no work, and either event comes after all that the GPU was given.
unsafe impl Queue for AllStreams {
    fn device_name(&self) -> String {
        self.context.to_string()
    }

    fn ownership(&self) -> Ownership {
        Ownership::Owned
    }

    fn raw(&self) -> usize {
        0
    }

    fn reaches(&self, _: MemoryType) -> bool {
        false
    }

    unsafe fn fill(&self, _: Span, _: u8) -> Result<()> {
        Err(self.refusal())
    }

    unsafe fn copy(&self, _: Span, _: Span) -> Result<()> {
        Err(self.refusal())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        // Either call spoils every capture on the GPU, and no driver tells whether there is one.
        if is_any_scope_open() {
            return Err(CAPTURING);
        }
        match self.record_or_synchronize() {
            Err(cause) if has_status(&cause, status::CAPTURE_UNSUPPORTED) => Err(CAPTURING),
            recorded => recorded,
        }
    }

    fn wait_event(&self, _: &dyn Event) -> Result<bool> {
        Ok(false)
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }
}

#[derive(Debug)]
struct Completed;

// SAFETY: it is made only after the device was synchronised.
unsafe impl Event for Completed {
    fn query(&self) -> Result<bool> {
        Ok(true)
    }
}
