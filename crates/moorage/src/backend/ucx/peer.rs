//! An endpoint, and the requests that UCX has not finished on it.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicI8, AtomicU64, Ordering::Relaxed};

use super::api::*;
use crate::error::Result;
use crate::memory::Address;

/// An operation in progress, and what must outlive it.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) handle: NonNull<c_void>,
    pub(super) uses: Uses,
}

/// What UCX may touch until a request ends.
#[derive(Debug, Default)]
pub(super) struct Uses {
    pub(super) key: Option<Address>,
    pub(super) mapping: Option<Address>,
    pub(super) _operands: Option<Arc<[AtomicU64; 2]>>,
}

/// A `ucp_ep_h`. The worker's lock guards it, and destroying the worker closes it.
#[derive(Debug)]
pub(super) struct Peer {
    api: &'static Api,
    pub(super) endpoint: *mut Endpoint,
    pub(super) address: Box<[u8]>,
    /// The first failure of the endpoint or of a request. UCX's error callback points here.
    failure: Arc<AtomicI8>,
    /// Oldest first.
    requests: VecDeque<Request>,
    /// How many requests have left the queue.
    finished: u64,
    /// Whether anything has started since the last flush did.
    is_dirty: bool,
    /// The keys of dropped windows that requests still use.
    retired_keys: Vec<Address>,
}

unsafe extern "C" fn on_error(failure: *mut c_void, _: *mut Endpoint, status: Status) {
    // SAFETY: this is the `failure` of a peer, which outlives its endpoint.
    record(unsafe { &*failure.cast() }, status);
}

fn record(failure: &AtomicI8, status: Status) {
    let _ = failure.compare_exchange(UCS_OK, status, Relaxed, Relaxed);
}

impl Peer {
    /// # Safety
    ///
    /// The worker is live and locked, and `address` is a whole worker address.
    pub(super) unsafe fn connect(
        api: &'static Api,
        worker: *mut Worker,
        address: &[u8],
    ) -> Result<Self> {
        let failure = Arc::new(AtomicI8::new(UCS_OK));
        let mut endpoint = ptr::null_mut();
        // UCX's mode for peer failures would rule out shared memory, and in 1.22 atomics over TCP.
        // A broken connection reaches the callback without it.
        let params = EndpointParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            on_error: Some(on_error),
            on_error_argument: Arc::as_ptr(&failure).cast_mut().cast(),
            ..Default::default()
        };
        // SAFETY: the caller vouches for the worker and the address.
        let status = unsafe { (api.ucp_ep_create)(worker, &params, &mut endpoint) };
        api.check("ucp_ep_create", status)?;
        Ok(Self {
            api,
            endpoint,
            address: address.into(),
            failure,
            requests: VecDeque::new(),
            finished: 0,
            is_dirty: false,
            retired_keys: Vec::new(),
        })
    }

    /// Fails once the endpoint or any request on it has.
    #[inline]
    pub(super) fn check(&self, call: &'static str) -> Result<()> {
        self.api.check(call, self.failure.load(Relaxed))
    }

    /// Takes what a call on the endpoint returned, and gives the request if it is in progress.
    #[inline]
    pub(super) fn started(
        &mut self,
        call: &'static str,
        outcome: StatusPointer,
    ) -> Result<Option<NonNull<c_void>>> {
        self.is_dirty = true;
        match outcome.addr() as isize {
            status if (UCS_ERR_LAST.into()..0).contains(&status) => {
                Err(self.api.error(call, status as Status))
            }
            _ => Ok(NonNull::new(outcome)),
        }
    }

    /// Keeps a request of this endpoint until it ends, and gives the mark just after it.
    pub(super) fn track(&mut self, request: Request) -> u64 {
        self.reap();
        self.requests.push_back(request);
        self.mark()
    }

    fn mark(&self) -> u64 {
        self.finished + self.requests.len() as u64
    }

    /// Whether the request just before the mark has succeeded, whatever became of earlier ones.
    pub(super) fn has_ended(&mut self, mark: u64, call: &'static str) -> Result<bool> {
        self.reap();
        self.check(call)?;
        let Some(index) = mark.checked_sub(self.finished + 1) else { return Ok(true) };
        let request = self.requests[index as usize].handle;
        // SAFETY: a request in the queue is live.
        match unsafe { (self.api.ucp_request_check_status)(request.as_ptr()) } {
            UCS_INPROGRESS => Ok(false),
            status => self.api.check(call, status).map(|()| true),
        }
    }

    /// Starts a flush, unless one in progress covers everything: a caller that retries after each
    /// timeout must not pile them up. Gives the mark for [`has_passed`](Self::has_passed).
    #[inline]
    pub(super) fn start_flush(&mut self) -> Result<u64> {
        self.check("ucp_ep_flush_nbx")?;
        if self.is_dirty || self.requests.is_empty() {
            // SAFETY: the endpoint is live, and the parameters ask for nothing.
            let outcome =
                unsafe { (self.api.ucp_ep_flush_nbx)(self.endpoint, &RequestParams::default()) };
            if let Some(handle) = self.started("ucp_ep_flush_nbx", outcome)? {
                self.track(Request { handle, uses: Uses::default() });
            }
            self.is_dirty = false;
        }
        Ok(self.mark())
    }

    /// Whether every request before the mark has succeeded.
    #[inline]
    pub(super) fn has_passed(&mut self, mark: u64) -> Result<bool> {
        self.reap();
        self.check("ucp_ep_flush_nbx").map(|()| self.finished >= mark)
    }

    /// Frees the oldest requests that have ended, and the retired keys that only they used.
    #[inline]
    pub(super) fn reap(&mut self) {
        let before = self.finished;
        while let Some(request) = self.requests.front() {
            // SAFETY: a request in the queue is live.
            match unsafe { (self.api.ucp_request_check_status)(request.handle.as_ptr()) } {
                UCS_INPROGRESS => break,
                status => record(&self.failure, status),
            }
            // SAFETY: it has ended, and leaves the queue now.
            unsafe { (self.api.ucp_request_free)(request.handle.as_ptr()) };
            self.requests.pop_front();
            self.finished += 1;
        }
        if self.finished != before {
            self.destroy_retired_keys();
        }
    }

    pub(super) fn uses_mapping(&self, handle: Address) -> bool {
        self.requests.iter().any(|request| request.uses.mapping == Some(handle))
    }

    /// Destroys a key once no request uses it.
    ///
    /// # Safety
    ///
    /// It was unpacked on this endpoint, and the caller is done with it.
    pub(super) unsafe fn retire(&mut self, key: Address) {
        self.retired_keys.push(key);
        self.reap();
        self.destroy_retired_keys();
    }

    fn destroy_retired_keys(&mut self) {
        self.retired_keys.retain(|&key| {
            let is_used = self.requests.iter().any(|request| request.uses.key == Some(key));
            if !is_used {
                // SAFETY: neither a window nor a request refers to it, and it leaves the list.
                unsafe { (self.api.ucp_rkey_destroy)(key.as_ptr()) };
            }
            is_used
        });
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.load(Relaxed) != UCS_OK
    }

    /// Whether UCX holds no request of ours, as of the last [`reap`](Self::reap).
    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty()
    }
}
