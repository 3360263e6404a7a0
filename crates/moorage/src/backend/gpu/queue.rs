//! The driver's streams and events.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use super::capture::Captures;
use super::context::Context;
use super::driver::{Capturing, Driver, Handle};
use crate::error::{Error, Result};
use crate::memory::{Kind, MemoryType, Span};
use crate::stream::{Event, Fence, Ownership, Queue, Stream};
use crate::sync::Deadline;

/// With the symbols that we call, the null stream is the legacy one.
const NULL_STREAM: usize = 0;
/// HIP knows this handle only from ROCm 6.2, so the null stream stands in for it.
const LEGACY_STREAM: usize = 1;
const PER_THREAD_STREAM: usize = 2;

#[derive(Debug)]
pub(super) struct GpuQueue {
    context: &'static Context,
    /// Valid while this queue lives.
    stream: Handle,
    raw: usize,
    ownership: Ownership,
    captures: Captures,
    /// What keeps a borrowed stream valid, if the caller left that to us.
    _lender: Option<Arc<dyn Any + Send + Sync>>,
}

impl GpuQueue {
    pub(super) fn create(context: &'static Context) -> Result<Self> {
        let stream = context.call(|driver| driver.create_stream())?;
        Ok(Self::new(context, stream.0, Ownership::Owned))
    }

    /// # Safety
    ///
    /// `raw` is a default stream, or a stream of this driver that outlives the queue.
    pub(super) unsafe fn borrow(context: &'static Context, raw: usize) -> Result<Self> {
        let ownership = match raw {
            PER_THREAD_STREAM => Ownership::PerThread,
            _ => Ownership::Foreign,
        };
        let stream = Handle(raw);
        // SAFETY: the caller vouches for the stream. One that is capturing is taken on trust,
        // since a query that the driver refuses would spoil the capture.
        let ours = context.call(|driver| unsafe {
            Ok(raw <= PER_THREAD_STREAM
                || driver.capturing(stream)? != Capturing::No
                || driver.owns_stream(stream)?)
        })?;
        if !ours {
            let reason = format!("{raw:#x} belongs to another GPU or context than {context}");
            return Err(Error::invalid("stream", reason));
        }
        Ok(Self::new(context, raw, ownership))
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

    #[cfg(feature = "cudarc")]
    pub(super) fn lent_by(mut self, lender: Arc<dyn Any + Send + Sync>) -> Self {
        self._lender = Some(lender);
        self
    }

    fn new(context: &'static Context, raw: usize, ownership: Ownership) -> Self {
        let stream = Handle(if raw == LEGACY_STREAM { NULL_STREAM } else { raw });
        Self { context, stream, raw, ownership, captures: Captures::default(), _lender: None }
    }

    /// Fills memory that the driver does not know, in stream order.
    ///
    /// # Safety
    ///
    /// As for [`Queue::fill`], and the CPU can reach the span.
    unsafe fn fill_with_cpu(&self, driver: &dyn Driver, target: Span, value: u8) -> Result<()> {
        // SAFETY: the stream is valid. Once it is idle, the span is ours to write.
        unsafe {
            if driver.capturing(self.stream)? != Capturing::No {
                let what = format!("a graph cannot capture a fill of {} memory", target.memory);
                return Err(Error::Unsupported(what));
            }
            driver.synchronize_stream(self.stream)?;
            target.address.as_ptr::<u8>().write_bytes(value, target.len);
        }
        Ok(())
    }
}

// SAFETY: all work goes to one driver stream, or is done here once that stream is idle. An event
// is recorded on it, and both drivers make earlier writes visible to the CPU by the time such an
// event completes.
unsafe impl Queue for GpuQueue {
    fn device_name(&self) -> String {
        self.context.to_string()
    }

    fn ownership(&self) -> Ownership {
        self.ownership
    }

    fn raw(&self) -> usize {
        self.raw
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        memory.is_cpu_accessible() || memory == self.context.memory(Kind::Device)
    }

    unsafe fn fill(&self, target: Span, value: u8) -> Result<()> {
        // SAFETY: the stream is valid, and the caller vouches for the span. Being reachable, it
        // is this driver's memory or else the CPU's.
        self.context.call(|driver| unsafe {
            let address = match target.memory.kind {
                _ if target.memory.vendor != self.context.vendor => None,
                Kind::Host => None,
                // Write-combined and registered memory can have another address on the device.
                Kind::Pinned => Some(driver.device_address(target.address)?),
                Kind::Device | Kind::Managed => Some(target.address),
            };
            match address {
                Some(address) => driver.fill(self.stream, address, target.len, value),
                None => self.fill_with_cpu(driver, target, value),
            }
        })
    }

    unsafe fn copy(&self, target: Span, source: Span) -> Result<()> {
        // SAFETY: the stream is valid, and the caller vouches for the spans.
        self.context.call(|driver| unsafe {
            driver.copy(self.stream, target.address, source.address, target.len)
        })
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        // SAFETY: the stream is valid, and the event is new and of the same context.
        let event = self.context.call(|driver| unsafe {
            let event = driver.create_event()?;
            driver.record_event(event, self.stream).inspect_err(|_| {
                let _ = driver.destroy_event(event);
            })?;
            Ok(event)
        })?;
        Ok(Arc::new(GpuEvent { context: self.context, event }))
    }

    fn wait_event(&self, event: &dyn Event) -> Result<bool> {
        match (event as &dyn Any).downcast_ref::<GpuEvent>() {
            Some(theirs) if theirs.context.vendor == self.context.vendor => {
                let (stream, event) = (self.stream, theirs.event);
                // SAFETY: both handles are valid and of this driver, which waits across its GPUs.
                self.context.call(|driver| unsafe { driver.wait_event(stream, event) })?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    fn capture(&self) -> Result<Option<Fence>> {
        let user_objects = self.context.facts.user_objects;
        // SAFETY: the stream is valid.
        self.context
            .call(|driver| unsafe { self.captures.fence(driver, self.stream, user_objects) })
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }
}

impl Drop for GpuQueue {
    fn drop(&mut self) {
        if self.ownership == Ownership::Owned {
            // SAFETY: the stream is ours. The driver finishes its work, and its events live on.
            let _ = self.context.call(|driver| unsafe { driver.destroy_stream(self.stream) });
        }
    }
}

/// An event that was recorded once. One that never was would read as complete.
#[derive(Debug)]
struct GpuEvent {
    context: &'static Context,
    event: Handle,
}

// SAFETY: only the driver's "success" counts as completion.
unsafe impl Event for GpuEvent {
    fn query(&self) -> Result<bool> {
        // SAFETY: the event lives until this is dropped.
        self.context.call(|driver| unsafe { driver.query_event(self.event) })
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        if let Some(timeout) = timeout {
            return Deadline::after(timeout).poll(|| self.query());
        }
        // SAFETY: the event lives until this is dropped.
        self.context.call(|driver| unsafe { driver.synchronize_event(self.event) })?;
        Ok(true)
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and may be destroyed while it is pending or awaited.
        let _ = self.context.call(|driver| unsafe { driver.destroy_event(self.event) });
    }
}
