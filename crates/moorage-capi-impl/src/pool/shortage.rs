//! The figures of a request that found no memory.

use std::cell::RefCell;
use std::ffi::CStr;

use moorage::{Awaited, Error, Limit, OutOfMemory, Quarantine};

use crate::arguments::write_versioned;
use crate::status::{guard, moorage_last_error, moorage_status};

/// The driver or a domain refused.
pub const MOORAGE_LIMIT_DRIVER: u64 = 0;
/// The pool's own limit.
pub const MOORAGE_LIMIT_POOL: u64 = 1;
/// A block pool's quota.
pub const MOORAGE_LIMIT_QUOTA: u64 = 2;
/// The budget that the pool shares.
pub const MOORAGE_LIMIT_BUDGET: u64 = 3;

/// Streams were still busy when the pool's patience ran out.
pub const MOORAGE_AWAITED_STREAMS: u64 = 1;
/// Transfers or graphs were still out when its patience for tickets ran out.
pub const MOORAGE_AWAITED_TICKETS: u64 = 2;

/// Abandoned tickets or failed streams hold the memory, and nothing frees it.
pub const MOORAGE_QUARANTINE_FOR_GOOD: u64 = 1;
/// Its tickets were destroyed, but a peer owes them and can still end them.
pub const MOORAGE_QUARANTINE_LEFT_TO_PEER: u64 = 2;

/// Where a pool's memory was when a request failed. Sizes are in bytes.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_out_of_memory {
    /// sizeof(moorage_out_of_memory).
    pub struct_size: usize,
    /// The request.
    pub requested: usize,
    /// In buffers and loans.
    pub live: usize,
    /// Freed, and still waiting for a stream or a ticket.
    pub pending: usize,
    /// Never to be reused.
    pub quarantined: usize,
    /// Held from the driver.
    pub reserved: usize,
    /// The largest free run.
    pub largest_gap: usize,
    /// The pool's limit or its budget's, whichever refused, or SIZE_MAX.
    pub limit: usize,
    /// The MOORAGE_LIMIT that was met.
    pub met: u64,
    /// A MOORAGE_AWAITED if a longer wait might have served it, or 0.
    pub awaited: u64,
    /// A MOORAGE_QUARANTINE if only memory in quarantine could have served it, or 0.
    pub quarantine: u64,
    /// The threads whose caches the kernel kept out of reach, and whose blocks count as live.
    pub unreachable_caches: usize,
}

thread_local!(static LATEST: RefCell<Option<Box<OutOfMemory>>> = const { RefCell::new(None) });

/// Keeps the figures of an error that is on its way to C, if it has any.
pub(crate) fn keep_figures(error: &Error) {
    if let Error::OutOfMemory(figures) = error {
        // A thread that is ending has nowhere to keep them.
        let _ = LATEST.try_with(|latest| latest.replace(Some(figures.clone())));
    }
}

/// The latest figures, unless another failure has come since.
fn figures_of_last_error() -> Option<Box<OutOfMemory>> {
    // SAFETY: the text lasts until this thread's next failure.
    let message = unsafe { CStr::from_ptr(moorage_last_error()) }.to_string_lossy();
    let figures = LATEST.try_with(|latest| latest.borrow().clone()).ok()??;
    message.contains(&figures.to_string()).then_some(figures)
}

/// Fills `figures`, whose struct_size you set, if this thread's latest failure was a pool's that found
/// no memory. Otherwise it returns MOORAGE_UNAVAILABLE, and leaves moorage_last_error as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_last_out_of_memory(
    figures: *mut moorage_out_of_memory,
) -> moorage_status {
    let Some(last) = figures_of_last_error() else { return moorage_status::MOORAGE_UNAVAILABLE };
    let filled = moorage_out_of_memory {
        struct_size: 0,
        requested: last.requested,
        live: last.live,
        pending: last.pending,
        quarantined: last.quarantined,
        reserved: last.reserved,
        largest_gap: last.largest_gap,
        limit: last.limit.unwrap_or(usize::MAX),
        met: match last.met {
            Limit::Pool => MOORAGE_LIMIT_POOL,
            Limit::Quota(_) => MOORAGE_LIMIT_QUOTA,
            Limit::Budget => MOORAGE_LIMIT_BUDGET,
            _ => MOORAGE_LIMIT_DRIVER,
        },
        awaited: last.awaited.map_or(0, |awaited| match awaited {
            Awaited::Streams => MOORAGE_AWAITED_STREAMS,
            _ => MOORAGE_AWAITED_TICKETS,
        }),
        quarantine: last.quarantine.map_or(0, |quarantine| match quarantine {
            Quarantine::LeftToPeer => MOORAGE_QUARANTINE_LEFT_TO_PEER,
            _ => MOORAGE_QUARANTINE_FOR_GOOD,
        }),
        unreachable_caches: last.unreachable_caches,
    };
    // SAFETY: `figures` is null or has the size that it states.
    guard(|| unsafe { write_versioned(figures, &filled) })
}
