//! Fences that pass when a captured graph is gone.

use std::ffi::c_void;
use std::sync::Mutex;

use super::driver::{Capturing, Driver, Handle};
use crate::error::Result;
use crate::memory::Address;
use crate::stream::{Fence, Ticket};
use crate::sync::lock;

/// The id and the fence of one stream's latest capture.
#[derive(Debug, Default)]
pub(super) struct Captures(Mutex<Option<(u64, Fence)>>);

impl Captures {
    /// The fence of the capture that `stream` is in, if any.
    ///
    /// # Safety
    ///
    /// The stream is valid.
    pub(super) unsafe fn fence(
        &self,
        driver: &dyn Driver,
        stream: Handle,
        user_objects: bool,
    ) -> Result<Option<Fence>> {
        // SAFETY: the caller vouches for the stream.
        let (id, graph) = match unsafe { driver.capturing(stream) }? {
            Capturing::No => return Ok(None),
            // SAFETY: as above.
            Capturing::Active => unsafe { driver.capture_graph(stream) }?,
            Capturing::Invalidated => {
                let (ticket, fence) = Ticket::new();
                // SAFETY: a failed capture takes no more work and yields no graph.
                unsafe { ticket.complete() };
                return Ok(Some(fence));
            }
        };
        let mut latest = lock(&self.0);
        if let Some((_, fence)) = latest.as_ref().filter(|(known, _)| *known == id) {
            return Ok(Some(fence.clone()));
        }
        // SAFETY: the graph is that of an active capture.
        let fence = user_objects.then(|| unsafe { until_released(driver, graph) });
        let fence = fence.and_then(Result::ok).unwrap_or_else(pending_for_good);
        *latest = Some((id, fence.clone()));
        Ok(Some(fence))
    }
}

/// # Safety
///
/// The graph is valid.
unsafe fn until_released(driver: &dyn Driver, graph: Handle) -> Result<Fence> {
    unsafe extern "C" fn released(ticket: *mut c_void) {
        // SAFETY: the driver passes the box below, once, when no launch of the graph is running
        // or can start. If it does so because it refused the object, nobody holds the fence.
        unsafe { Box::from_raw(ticket.cast::<Ticket>()).complete() };
    }

    let (ticket, fence) = Ticket::new();
    let ticket = Address::of(Box::into_raw(Box::new(ticket)));
    // SAFETY: the caller vouches for the graph, and `released` makes no driver call.
    unsafe { driver.on_release(graph, released, ticket) }?;
    Ok(fence)
}

/// The fence of a graph that must be taken to live for ever. It stays pending and does not fail,
/// since its buffers are still fit for use.
fn pending_for_good() -> Fence {
    let (ticket, fence) = Ticket::new();
    std::mem::forget(ticket);
    fence
}
