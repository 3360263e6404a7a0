//! A `ucp_worker_h`. A [`Ucx`](super::Ucx) has one, and one more for each link.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{ptr, slice};

use super::api::*;
use super::context::Context;
use super::refusal;
use crate::error::Result;

/// One progress runs a worker no more often than this, so other threads and deadlines get a turn.
const MOST_ROUNDS: usize = 64;

/// Dropping it closes all its endpoints, sockets and queues. Its keys must be destroyed by then.
#[derive(Debug)]
pub(super) struct WorkerHandle {
    api: &'static Api,
    pub(super) raw: *mut Worker,
}

impl WorkerHandle {
    /// # Safety
    ///
    /// The context outlives it, and nothing else uses the context during its calls and its drop.
    pub(super) unsafe fn new(context: &Context) -> Result<Self> {
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        let (api, mut raw) = (context.api, ptr::null_mut());
        // SAFETY: the context is live.
        match unsafe { (api.ucp_worker_create)(context.handle, &params, &mut raw) } {
            UCS_OK => Ok(Self { api, raw }),
            status => Err(refusal::of_worker(api, status, context.cards)),
        }
    }

    pub(super) fn address(&self) -> Result<Arc<[u8]>> {
        let (api, mut packed, mut len) = (self.api, ptr::null_mut(), 0);
        // SAFETY: the worker is live, and the `len` bytes are copied before their release.
        unsafe {
            let status = (api.ucp_worker_get_address)(self.raw, &mut packed, &mut len);
            api.check("ucp_worker_get_address", status)?;
            let address = slice::from_raw_parts(packed.cast::<u8>(), len).into();
            (api.ucp_worker_release_address)(self.raw, packed);
            Ok(address)
        }
    }

    /// Runs it while it finds work, and tells whether it found any.
    #[inline]
    pub(super) fn run(&self) -> bool {
        // SAFETY: the worker is live, and we have it to ourselves.
        let has_work = |_: &_| unsafe { (self.api.ucp_worker_progress)(self.raw) } != 0;
        (0..MOST_ROUNDS).take_while(has_work).count() > 0
    }

    /// What becomes readable once it is armed and has work. The context must have wakeups.
    pub(super) fn file(&self) -> Result<BorrowedFd<'_>> {
        let mut file: c_int = -1;
        // SAFETY: the worker is live, and keeps the file open until it is destroyed.
        unsafe {
            let status = (self.api.ucp_worker_get_efd)(self.raw, &mut file);
            self.api.check("ucp_worker_get_efd", status)?;
            Ok(BorrowedFd::borrow_raw(file))
        }
    }

    /// Tells whether its file will announce its next work. The context must have wakeups.
    pub(super) fn arm(&self) -> bool {
        // SAFETY: the worker is live, and we have it to ourselves.
        unsafe { (self.api.ucp_worker_arm)(self.raw) == UCS_OK }
    }
}

impl Drop for WorkerHandle {
    fn drop(&mut self) {
        // SAFETY: the worker is live, and nothing will use it or its endpoints again.
        unsafe { (self.api.ucp_worker_destroy)(self.raw) };
    }
}
