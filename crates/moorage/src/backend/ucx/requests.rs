//! Clearing UCX's requests, to get round a crash in UCX.
//!
//! A worker that answers a peer's get leaves one field of that request unset. If the endpoint closes
//! while the answer is queued, UCX reads the field, and for some leftovers of the heap then follows
//! a wild pointer. Zero is harmless there, and no later use of a request leaves anything worse.

use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The size of UCX's own part of a request, or 0 while that is unknown. There is only one library.
static SIZE: AtomicUsize = AtomicUsize::new(0);

/// These releases have set nothing in a new request but a zero by the time they call [`clear`].
pub(super) fn may_clear(version: [c_uint; 3]) -> bool {
    version < [1, 23, 0]
}

/// Call it with the context's `request_size`, before that has a worker.
pub(super) fn note_size(size: usize) {
    SIZE.store(size, Relaxed);
}

/// The context's `request_init`.
pub(super) unsafe extern "C" fn clear(request: *mut c_void) {
    let size = SIZE.load(Relaxed);
    // SAFETY: UCX's part lies just before the handle of a request, and this one is not yet in use.
    unsafe { request.byte_sub(size).cast::<u8>().write_bytes(0, size) };
}
