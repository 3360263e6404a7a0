//! Marker commands as [`Event`]s.

use std::ffi::c_void;
use std::ptr;
use std::task::Waker;
use std::time::Duration;

use super::api::*;
use super::context::Context;
use crate::error::Result;
use crate::stream::{Event, TimedWaits};
use crate::sync::{Deadline, wake};

/// The event of a marker that has been flushed, so it completes even if it is only polled, and
/// other queues may wait for it.
#[derive(Debug)]
pub(super) struct Marker {
    context: &'static Context,
    /// One reference, released on drop.
    raw: RawEvent,
    timed_waits: TimedWaits,
}

impl Marker {
    /// # Safety
    ///
    /// `queue` is a live queue of `context`.
    pub(super) unsafe fn enqueue(context: &'static Context, queue: RawQueue) -> Result<Self> {
        let api = context.api()?;
        let mut raw = RawEvent::default();
        // SAFETY: the queue is live. With no wait list, a marker follows all earlier commands.
        let status = unsafe { (api.clEnqueueMarkerWithWaitList)(queue, 0, ptr::null(), &mut raw) };
        check("clEnqueueMarkerWithWaitList", status)?;
        let marker = Self { context, raw, timed_waits: TimedWaits::default() };
        // SAFETY: the queue is live.
        check("clFlush", unsafe { (api.clFlush)(queue) }).map(|()| marker)
    }

    /// Its handle, if queues of `context` can wait for it.
    pub(super) fn raw_in(&self, context: &Context) -> Option<RawEvent> {
        ptr::eq(self.context, context).then_some(self.raw)
    }
}

// SAFETY: only `CL_COMPLETE` counts as done, and a marker reaches it after all earlier commands.
unsafe impl Event for Marker {
    fn query(&self) -> Result<bool> {
        let api = self.context.api()?;
        // SAFETY: we hold a reference to the event, and this property is a `cl_int`.
        let state: Status = unsafe {
            info("clGetEventInfo", api.clGetEventInfo, self.raw, CL_EVENT_COMMAND_EXECUTION_STATUS)
        }?;
        // A negative state is the error that ended the command.
        check("a command on an OpenCL queue", state.min(CL_SUCCESS))?;
        Ok(state == CL_COMPLETE)
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<bool> {
        if timeout.is_none() {
            // SAFETY: the list holds one event, to which we hold a reference.
            let status = unsafe { (self.context.api()?.clWaitForEvents)(1, &self.raw) };
            if status != CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST {
                check("clWaitForEvents", status)?;
            }
        }
        // The event's state has the last word, and it alone names the cause of a failure.
        let deadline = timeout.map_or(Deadline::NEVER, Deadline::after);
        self.timed_waits.wait(Some(self), deadline, || self.query())
    }

    fn wake_when_complete(&self, waker: Waker) -> bool {
        unsafe extern "C" fn run(_: RawEvent, _: Status, waker: *mut c_void) {
            // SAFETY: the driver passes the box below once, when the marker completes or fails.
            wake(*unsafe { Box::from_raw(waker.cast()) });
        }

        let Ok(api) = self.context.api() else { return false };
        let waker = Box::into_raw(Box::new(waker));
        // SAFETY: we hold a reference to the event, and the waker makes no driver call. If the driver
        // refuses the callback, the box is still ours.
        unsafe {
            let status = (api.clSetEventCallback)(self.raw, CL_COMPLETE, Some(run), waker.cast());
            if status != CL_SUCCESS {
                drop(Box::from_raw(waker));
            }
            status == CL_SUCCESS
        }
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        if let Ok(api) = self.context.api() {
            // SAFETY: this gives up our one reference. The driver keeps a pending event alive.
            unsafe { (api.clReleaseEvent)(self.raw) };
        }
    }
}
