//! Calling back when a fence passes. A notice is a task that its own waker polls, so it needs no
//! executor.

use std::ffi::c_void;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};
use std::sync::{Arc, Mutex};
use std::task::{self, Poll, Wake, Waker};

use moorage::stream::FenceFuture;

use super::fence::moorage_fence;
use crate::arguments::{Context, lock, required};
use crate::status::{guard, moorage_status};

struct Notice {
    /// `None` once the fence has passed or failed. Until then the fence keeps the notice alive.
    awaited: Mutex<Option<FenceFuture>>,
    /// The wakes that no poll has answered. Whoever raises it from 0 polls, since a poll may itself
    /// wake, and must then not take the lock again.
    wakes: AtomicUsize,
    callback: unsafe extern "C" fn(*mut c_void, moorage_status),
    context: Context,
}

impl Notice {
    fn poll(self: &Arc<Self>) {
        let (mut awaited, waker) = (lock(&self.awaited), Waker::from(Arc::clone(self)));
        let poll = |future: &mut FenceFuture| {
            Pin::new(future).poll(&mut task::Context::from_waker(&waker))
        };
        let Some(Poll::Ready(outcome)) = awaited.as_mut().map(poll) else { return };
        *awaited = None;
        drop(awaited);
        // SAFETY: the user's own callback, with its context.
        unsafe { (self.callback)(self.context.get(), guard(|| Ok(outcome?))) };
    }
}

impl Wake for Notice {
    fn wake(self: Arc<Self>) {
        let mut unanswered = usize::from(self.wakes.fetch_add(1, AcqRel) == 0);
        while unanswered > 0 {
            self.poll();
            unanswered = self.wakes.fetch_sub(unanswered, AcqRel) - unanswered;
        }
    }
}

/// Has `callback` called once, when the fence passes or fails, even if its handle is gone by then. It
/// gets what moorage_fence_wait would return, and may call Moorage and the driver.
///
/// It runs in this call if the fence has passed. Otherwise it runs on the thread that ends the
/// ticket, or on one that Moorage starts, where it delays other callbacks for as long as it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_fence_notify(
    fence: Option<&moorage_fence>,
    callback: Option<unsafe extern "C" fn(context: *mut c_void, status: moorage_status)>,
    context: *mut c_void,
) -> moorage_status {
    guard(|| {
        let awaited = Mutex::new(Some(required(fence, "fence")?.0.clone().into_future()));
        let (callback, context) = (required(callback, "callback")?, Context(context));
        Arc::new(Notice { awaited, wakes: 0.into(), callback, context }).wake();
        Ok(())
    })
}
