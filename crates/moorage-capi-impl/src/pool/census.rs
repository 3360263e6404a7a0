//! What holds a pool's memory.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use moorage::pool::{Census, OpenLoan, PendingOnStream};

use super::moorage_pool;
use crate::arguments::{create, required};
use crate::status::{destroy, moorage_status};

/// The freed bytes on which one stream is not yet known to have finished.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_pending_on_stream {
    /// As moorage_stream_id gives it.
    pub stream: u64,
    /// The driver's handle, which may be gone by now.
    pub raw: *mut c_void,
    /// The bytes.
    pub bytes: usize,
    /// Zeros, and room for later fields.
    pub spare: [u64; 3],
}

/// A loan that has neither ended nor been abandoned.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_open_loan {
    /// The bytes of this pool that were lent.
    pub bytes: usize,
    /// The nanoseconds since then.
    pub age_ns: u64,
    /// Whether its ticket was destroyed, so that only the peer that owes it can end it.
    pub is_left_to_peer: bool,
    /// Zeros, and room for later fields.
    pub spare: [u64; 3],
}

/// What holds a pool's memory at one moment. Each byte of `reserved` and `suspended` is counted once,
/// as live, cached, free, pending or quarantined. Only the library makes one, and you only read it.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_census {
    /// Held from the driver.
    pub reserved: usize,
    /// What a pool that is asleep needs to wake, at most.
    pub suspended: usize,
    /// In buffers, and in loans that have not been destroyed.
    pub live: usize,
    /// Idle in threads' caches.
    pub cached: usize,
    /// Idle anywhere else.
    pub free_bytes: usize,
    /// Freed, and waiting for a stream, with the most bytes first.
    pub pending_on_streams: *const moorage_pending_on_stream,
    /// How many streams those are.
    pub stream_count: usize,
    /// Freed, and waiting for a ticket or a graph.
    pub pending_on_tickets: usize,
    /// Behind abandoned tickets, or other work whose end nobody can tell.
    pub quarantined_by_tickets: usize,
    /// Behind streams that have failed.
    pub quarantined_by_streams: usize,
    /// What the driver would not take back, or a domain would not let go.
    pub quarantined_by_driver: usize,
    /// The oldest first. Their bytes are among the live or the pending ones.
    pub loans: *const moorage_open_loan,
    /// How many loans those are.
    pub loan_count: usize,
}

impl From<Census> for moorage_census {
    fn from(census: Census) -> Self {
        let of_stream = |it: &PendingOnStream| moorage_pending_on_stream {
            stream: it.stream,
            raw: it.raw as *mut c_void,
            bytes: it.bytes,
            spare: [0; 3],
        };
        let of_loan = |it: &OpenLoan| moorage_open_loan {
            bytes: it.bytes,
            age_ns: it.age.as_nanos().try_into().unwrap_or(u64::MAX),
            is_left_to_peer: it.is_left_to_peer,
            spare: [0; 3],
        };
        let streams: Box<[_]> = census.pending_on_streams.iter().map(of_stream).collect();
        let loans: Box<[_]> = census.loans.iter().map(of_loan).collect();
        Self {
            reserved: census.reserved,
            suspended: census.suspended,
            live: census.live,
            cached: census.cached,
            free_bytes: census.free,
            stream_count: streams.len(),
            pending_on_streams: Box::into_raw(streams).cast(),
            pending_on_tickets: census.pending_on_tickets,
            quarantined_by_tickets: census.quarantined_by_tickets,
            quarantined_by_streams: census.quarantined_by_streams,
            quarantined_by_driver: census.quarantined_by_driver,
            loan_count: loans.len(),
            loans: Box::into_raw(loans).cast(),
        }
    }
}

impl Drop for moorage_census {
    fn drop(&mut self) {
        use std::ptr::slice_from_raw_parts_mut as slice;
        // SAFETY: both are the boxes that `from` made, and the header forbids changing a field.
        unsafe {
            drop(Box::from_raw(slice(self.pending_on_streams.cast_mut(), self.stream_count)));
            drop(Box::from_raw(slice(self.loans.cast_mut(), self.loan_count)));
        }
    }
}

/// Says what holds a pool's memory. It calls no driver. The result does not keep the pool alive.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_pool_census(
    pool: Option<&moorage_pool>,
    census: Option<&mut MaybeUninit<*mut moorage_census>>,
) -> moorage_status {
    create(census, || Ok(required(pool, "pool")?.pool.census().into()))
}

/// Ends a census, with its lists.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_census_destroy(census: Option<Box<moorage_census>>) {
    destroy(census);
}
