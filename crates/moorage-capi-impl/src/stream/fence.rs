//! Fences, and tickets that the caller makes.

use std::mem::MaybeUninit;

use moorage::{Error, Fence, Ticket};

use crate::arguments::{create, give, handle, offer, required, timeout};
use crate::loan::moorage_ticket;
use crate::status::{Outcome, destroy, guard, moorage_status};

/// The end of some work: a point on a stream, or the completion of a ticket. It passes once, or fails
/// for good when its stream fails or its ticket is destroyed.
#[derive(Debug)]
pub struct moorage_fence(pub(crate) Fence);

/// Fills an output that may be null, and makes no handle for one that is.
pub(crate) fn offer_fence(out: Option<&mut MaybeUninit<*mut moorage_fence>>, fence: Fence) {
    if out.is_some() {
        offer(out, handle(moorage_fence(fence)));
    }
}

/// Makes a ticket for work that no stream has, and the fence that passes when you complete it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ticket_create(
    ticket: Option<&mut MaybeUninit<*mut moorage_ticket>>,
    fence: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    create(ticket, || {
        let (out, (ticket, fence)) = (required(fence, "fence")?, Ticket::new());
        out.write(handle(moorage_fence(fence)));
        Ok(moorage_ticket(ticket))
    })
}

/// Makes another handle of the same fence.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_fence_clone(
    fence: Option<&moorage_fence>,
    clone: Option<&mut MaybeUninit<*mut moorage_fence>>,
) -> moorage_status {
    create(clone, || Ok(moorage_fence(required(fence, "fence")?.0.clone())))
}

/// Ends a fence's handle. What was given the fence still waits for it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_fence_destroy(fence: Option<Box<moorage_fence>>) {
    destroy(fence);
}

/// Says whether it has passed, without blocking. A fence that has failed is an error.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_fence_poll(
    fence: Option<&moorage_fence>,
    passed: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(passed, || Ok(required(fence, "fence")?.0.poll()?))
}

/// Blocks until it passes: not at all with 0, and for ever if negative. It returns MOORAGE_TIMEOUT if
/// the time runs out.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_fence_wait(
    fence: Option<&moorage_fence>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| wait(&required(fence, "fence")?.0, timeout_ms))
}

fn wait(fence: &Fence, timeout_ms: i64) -> Outcome {
    let after = timeout(timeout_ms);
    if fence.wait_timeout(after)? {
        Ok(())
    } else {
        Err(Error::Timeout { what: "the wait for a fence", after }.into())
    }
}
