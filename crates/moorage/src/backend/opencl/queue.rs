//! In-order command queues as [`Queue`]s.

use std::any::Any;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};

use super::api::*;
use super::context::Context;
use super::event::Marker;
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType, Span, Vendor};
use crate::stream::{Event, Ownership, Queue};
use crate::sync::lock;

/// The queue behind an OpenCL stream. [`Stream::downcast`](crate::Stream::downcast) gives it, to
/// fill and copy memory that is not in a buffer.
///
/// Dropping it neither blocks nor cancels its work. The driver's queue is released by a later
/// creation or drop of an OpenCL stream, once that work is over.
#[derive(Debug)]
pub struct CommandQueue {
    context: &'static Context,
    /// One reference to an in-order queue of `context`, which passes to [`DRAINING`] on drop.
    raw: RawQueue,
    ownership: Ownership,
}

impl CommandQueue {
    pub(super) fn create(context: &'static Context) -> Result<Self> {
        let api = context.api()?;
        release_drained(api);
        let (device, mut status) = (context.device.id, CL_SUCCESS);
        // SAFETY: the device is the context's own. With no properties the queue is in-order.
        let raw = unsafe {
            (api.clCreateCommandQueueWithProperties)(context.raw, device, ptr::null(), &mut status)
        };
        check("clCreateCommandQueueWithProperties", status)?;
        Ok(Self { context, raw, ownership: Ownership::Owned })
    }

    /// # Safety
    ///
    /// `raw` is null or a live queue, whose order of execution nobody changes.
    pub(super) unsafe fn adopt(context: &'static Context, raw: RawQueue) -> Result<Self> {
        let api = context.api()?;
        release_drained(api);
        let refuse = |reason: &str| Err(Error::invalid("command queue", reason));
        if raw == RawQueue::default() {
            return refuse("it is null, and OpenCL has no default queue");
        }
        let (call, get) = ("clGetCommandQueueInfo", api.clGetCommandQueueInfo);
        // SAFETY: the queue is live, and this property is a `cl_context`.
        let owner: RawContext = unsafe { info(call, get, raw, CL_QUEUE_CONTEXT) }?;
        if owner != context.raw {
            return refuse(&format!(
                "it belongs to another context, which cannot reach the memory of {}; \
                 create it in `raw_context()`",
                context.name()
            ));
        }
        // SAFETY: the queue is live, and this property is a 64-bit field.
        let properties: u64 = unsafe { info(call, get, raw, CL_QUEUE_PROPERTIES) }?;
        if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return refuse("it runs commands out of order, and a stream must keep their order");
        }
        // SAFETY: the queue is live.
        check("clRetainCommandQueue", unsafe { (api.clRetainCommandQueue)(raw) })?;
        Ok(Self { context, raw, ownership: Ownership::Foreign })
    }

    /// A driver may hold commands back until they are flushed.
    fn flush(&self, api: &Api) -> Result<()> {
        // SAFETY: we hold a reference to the queue.
        check("clFlush", unsafe { (api.clFlush)(self.raw) })
    }

    /// # Safety
    ///
    /// As for [`Queue::copy`].
    unsafe fn enqueue_copy(&self, api: &Api, to: Address, from: Address, len: usize) -> Result<()> {
        let (to, from) = (to.as_ptr(), from.as_ptr());
        let (no_waits, no_event) = (ptr::null(), ptr::null_mut());
        // SAFETY: each range is host memory or SVM of this context, and outlives the command.
        check("clEnqueueSVMMemcpy", unsafe {
            (api.clEnqueueSVMMemcpy)(self.raw, CL_FALSE, to, from, len, 0, no_waits, no_event)
        })
    }

    /// # Safety
    ///
    /// As for [`Queue::fill`], and `target` is SVM of this context.
    unsafe fn enqueue_svm_fill(&self, api: &Api, target: Span, value: u8) -> Result<()> {
        // Drivers store one pattern at a time, so use the widest that tiles the span.
        let pattern = [value; 128];
        let width = 1 << (target.address.0 | target.len | pattern.len()).trailing_zeros();
        let (to, pattern) = (target.address.as_ptr(), pattern.as_ptr().cast());
        let (no_waits, no_event) = (ptr::null(), ptr::null_mut());
        // SAFETY: the width divides the address and the length, the driver copies the pattern
        // before it returns, and the span outlives the command.
        check("clEnqueueSVMMemFill", unsafe {
            (api.clEnqueueSVMMemFill)(
                self.raw, to, pattern, width, target.len, 0, no_waits, no_event,
            )
        })
    }

    /// OpenCL copies host memory but leaves filling it undefined. So this copies a seed to the
    /// start of `target`, and then doubles the filled part until it covers the span.
    ///
    /// # Safety
    ///
    /// As for [`Queue::fill`].
    unsafe fn enqueue_host_fill(&self, api: &Api, target: Span, value: u8) -> Result<()> {
        const SEED_LEN: usize = 4096;
        static SEEDS: [OnceLock<Vec<u8>>; 256] = [const { OnceLock::new() }; 256];

        let seed = SEEDS[usize::from(value)].get_or_init(|| vec![value; SEED_LEN]);
        let start = target.address;
        let mut filled = target.len.min(SEED_LEN);
        // SAFETY: a seed is never written or freed, and `filled` is within both ranges.
        unsafe { self.enqueue_copy(api, start, Address::of(seed.as_ptr()), filled) }?;
        while filled < target.len {
            let len = filled.min(target.len - filled);
            // SAFETY: both ranges are in `target`, and the second ends before the first begins.
            unsafe { self.enqueue_copy(api, start.offset(filled), start, len) }?;
            filled += len;
        }
        Ok(())
    }
}

// SAFETY: the queue is in-order, and its commands touch only the spans given and the seeds. A
// completed marker is a synchronisation point, which makes earlier writes visible to the host.
unsafe impl Queue for CommandQueue {
    fn device_name(&self) -> String {
        self.context.name()
    }

    fn ownership(&self) -> Ownership {
        self.ownership
    }

    fn raw(&self) -> usize {
        self.raw.0
    }

    fn reaches(&self, memory: MemoryType) -> bool {
        // SVM of another context is undefined here, even where the CPU can reach it.
        self.context.owns(memory) || (memory.is_host() && memory.vendor != Vendor::OpenCl)
    }

    unsafe fn fill(&self, target: Span, value: u8) -> Result<()> {
        let api = self.context.api()?;
        // SAFETY: the caller's promise, and the span is SVM where it is filled as such.
        unsafe {
            if self.context.owns(target.memory) {
                self.enqueue_svm_fill(api, target, value)?;
            } else {
                self.enqueue_host_fill(api, target, value)?;
            }
        }
        self.flush(api)
    }

    unsafe fn copy(&self, target: Span, source: Span) -> Result<()> {
        let api = self.context.api()?;
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_copy(api, target.address, source.address, target.len) }?;
        self.flush(api)
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        // SAFETY: we hold a reference to the queue, which is of this context.
        Ok(Arc::new(unsafe { Marker::enqueue(self.context, self.raw) }?))
    }

    fn wait_event(&self, event: &dyn Event) -> Result<bool> {
        let marker = (event as &dyn Any).downcast_ref::<Marker>();
        let Some(event) = marker.and_then(|marker| marker.raw_in(self.context)) else {
            return Ok(false);
        };
        let api = self.context.api()?;
        // SAFETY: the list holds one live event of the queue's context, which the driver retains.
        check("clEnqueueBarrierWithWaitList", unsafe {
            (api.clEnqueueBarrierWithWaitList)(self.raw, 1, &event, ptr::null_mut())
        })?;
        Ok(true)
    }
}

/// Dropped queues, each with a marker after its last command. A driver may block in the last
/// release of a busy queue, so they stay here until a later creation or drop finds them idle.
static DRAINING: Mutex<Vec<(RawQueue, Marker)>> = Mutex::new(Vec::new());

impl Drop for CommandQueue {
    fn drop(&mut self) {
        let Ok(api) = self.context.api() else { return };
        // SAFETY: we still hold our reference to the queue, which is of this context.
        if let Ok(last) = unsafe { Marker::enqueue(self.context, self.raw) } {
            lock(&DRAINING).push((self.raw, last));
        }
        release_drained(api);
    }
}

/// Nothing says when a queue whose marker failed is idle, so such a queue is leaked.
fn release_drained(api: &Api) {
    let draining = std::mem::take(&mut *lock(&DRAINING));
    for (queue, last) in draining {
        match last.query() {
            Ok(false) => lock(&DRAINING).push((queue, last)),
            Ok(true) => {
                drop(last);
                // SAFETY: this is the reference that the dropped `CommandQueue` held.
                unsafe { (api.clReleaseCommandQueue)(queue) };
            }
            Err(_) => {}
        }
    }
}
