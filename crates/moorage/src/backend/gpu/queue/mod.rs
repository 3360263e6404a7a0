//! A driver's stream as a [`Queue`].

#[cfg(feature = "cudarc-any")]
mod lent;

use std::any::Any;
use std::sync::{Arc, RwLock};

use super::capture;
use super::context::Context;
use super::driver::{Driver, StreamContext};
use super::event::{Follows, GpuEvent, Recorder};
use super::handle::{LEGACY_STREAM, NULL_STREAM, PER_THREAD_STREAM, StreamHandle};
use crate::error::{Error, Result};
use crate::memory::{Kind, MemoryType, Span, Vendor};
use crate::stream::{Event, Fence, Ownership, Queue, StagingBlocks, Stream};

#[derive(Debug)]
pub(super) struct GpuQueue {
    /// Valid for every call on this queue. Dropping the queue uses it only if it is ours.
    stream: StreamHandle,
    raw: usize,
    ownership: Ownership,
    recorder: Arc<Recorder>,
    /// What keeps a borrowed stream valid, if the caller left that to us.
    _lender: Option<Arc<dyn Any + Send + Sync>>,
}

impl GpuQueue {
    pub(super) fn create(context: &'static Context) -> Result<Self> {
        let handle = context.call(|driver| driver.create_stream())?;
        let follows = match context.vendor {
            Vendor::Hip => Follows::Own(RwLock::new(Some(handle))),
            _ => Follows::Nothing,
        };
        Ok(Self {
            // SAFETY: only dropping the queue destroys the stream.
            stream: unsafe { StreamHandle::new(context, handle.0) },
            raw: handle.0,
            ownership: Ownership::Owned,
            recorder: Arc::new(Recorder::new(context, None, follows)),
            _lender: None,
        })
    }

    /// # Safety
    ///
    /// `raw` is a default stream, or a stream of this driver that outlives every call on the queue.
    pub(super) unsafe fn borrow(context: &'static Context, raw: usize) -> Result<Self> {
        // SAFETY: the caller vouches for the stream.
        let stream = unsafe { StreamHandle::new(context, raw) };
        let home = context.call(|driver| match stream.is_default() {
            true => Ok(StreamContext::Primary),
            // SAFETY: as above.
            false => unsafe { driver.stream_context(stream.handle) },
        })?;
        let green = match home {
            StreamContext::Primary => None,
            StreamContext::Green(green) => Some(green),
            StreamContext::Other => {
                let reason = format!("{raw:#x} belongs to another GPU or context than {context}");
                return Err(Error::invalid("stream", reason));
            }
        };
        let follows = match context.vendor == Vendor::Hip && stream.handle.0 != NULL_STREAM {
            true => Follows::Relay(context.relays.serving(context, stream.handle)?),
            false => Follows::Nothing,
        };
        let ownership = match raw {
            PER_THREAD_STREAM => Ownership::PerThread,
            _ => Ownership::Foreign,
        };
        let recorder = Arc::new(Recorder::new(context, green, follows));
        Ok(Self { stream, raw, ownership, recorder, _lender: None })
    }

    /// # Safety
    ///
    /// As for [`borrow`](Self::borrow).
    pub(super) unsafe fn keep(context: &'static Context, raw: usize) -> Result<Stream> {
        if raw == PER_THREAD_STREAM {
            let reason = "the per-thread stream cannot be kept; wrap it with `foreign_stream`";
            return Err(Error::invalid("stream", reason));
        }
        // The lock on the kept streams may be one that a parent held while it forked.
        context.check()?;
        context.kept.keep(if raw == LEGACY_STREAM { NULL_STREAM } else { raw }, || {
            // SAFETY: the caller's promise.
            let mut queue = unsafe { Self::borrow(context, raw) }?;
            queue.ownership = Ownership::Kept;
            Ok(queue)
        })
    }

    fn is_kept_null_stream(&self) -> bool {
        self.ownership == Ownership::Kept && self.stream.handle.0 == NULL_STREAM
    }
}

// SAFETY: all work goes to one driver stream, or is done here once that stream is idle. An event
// is recorded on it, and both drivers make earlier writes visible to the CPU by the time such an
// event completes.
unsafe impl Queue for GpuQueue {
    fn device_name(&self) -> String {
        self.stream.context.to_string()
    }

    fn ownership(&self) -> Ownership {
        self.ownership
    }

    fn raw(&self) -> usize {
        self.raw
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        memory.is_cpu_accessible() || memory == self.stream.context.memory(Kind::Device)
    }

    fn copies(&self, memory: MemoryType) -> bool {
        self.reaches(memory) || self.stream.is_peer(memory)
    }

    unsafe fn fill(&self, target: Span, value: u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.fill(target, value) }
    }

    unsafe fn copy(&self, target: Span, source: Span) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.copy(target, source) }
    }

    unsafe fn copy_batch(&self, pairs: &[(Span, Span)]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.stream.copy_batch(pairs) }
    }

    fn staging_blocks(&self) -> Option<&StagingBlocks> {
        self.stream.context.staging_blocks()
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        if self.is_kept_null_stream() {
            capture::fence_of(self.stream)?;
        }
        Ok(self.recorder.record(self.stream)?)
    }

    fn wait_event(&self, event: &dyn Event) -> Result<bool> {
        match (event as &dyn Any).downcast_ref::<GpuEvent>() {
            Some(event) if event.context().vendor == self.stream.context.vendor => {
                event.hold_up(self.stream).map(|()| true)
            }
            _ => Ok(false),
        }
    }

    fn capture(&self) -> Result<Option<Fence>> {
        if self.is_kept_null_stream() {
            // It never captures, but is unusable while a blocking stream does. That matters only to
            // `record`, which asks again, so a use need not pay for finding out which GPU is current.
            // SAFETY: the null stream is always valid.
            let ask = |driver: &dyn Driver| unsafe { driver.capturing(self.stream.handle) };
            if self.stream.context.by_handle(ask).is_ok() {
                return Ok(None);
            }
        }
        capture::fence_of(self.stream)
    }

    fn record_in_capture(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(self.recorder.record_in_capture(self.stream)?))
    }

    fn captures_hide_events(&self) -> bool {
        // A borrowed stream's events are a relay's.
        self.stream.context.vendor == Vendor::Hip && self.ownership == Ownership::Owned
    }

    fn is_alive(&self) -> bool {
        self.stream.context.is_alive()
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        let _ = self.stream.context.call(|driver| {
            self.recorder.stop(driver);
            match self.ownership {
                // SAFETY: the stream is ours. The driver finishes its work.
                Ownership::Owned => unsafe {
                    self.recorder.destroy_stream(driver, self.stream.handle)
                },
                _ => Ok(()),
            }
        });
    }
}
