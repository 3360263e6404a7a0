//! An endpoint, and the requests that UCX has not finished on it.

use std::collections::VecDeque;
use std::ffi::{c_uint, c_void};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI8, AtomicU64, Ordering::Relaxed};

use super::api::*;
use super::staging::{Piece, Slot};
use super::unpacked::{KeyCache, Packed, Unpacked};
use crate::error::Result;
use crate::memory::Address;
use crate::region::Direction;

pub(super) const FLUSH: &str = "ucp_ep_flush_nbx";

/// A put or a get of one range.
#[derive(Clone, Debug)]
pub(super) struct Operation {
    pub(super) direction: Direction,
    pub(super) local: Address,
    pub(super) len: usize,
    pub(super) remote: u64,
    pub(super) key: Rc<Unpacked>,
}

/// An operation in progress, and what must outlive it.
#[derive(Debug)]
struct Request {
    handle: NonNull<c_void>,
    uses: Uses,
}

/// What UCX may touch until a request ends.
#[derive(Debug, Default)]
pub(super) struct Uses {
    pub(super) _key: Option<Rc<Unpacked>>,
    pub(super) local: Option<Local>,
    pub(super) piece: Option<Piece>,
    /// Whether the local side is memory that a GPU copies.
    pub(super) is_on_gpu: bool,
    pub(super) _operands: Option<Arc<[AtomicU64; 2]>>,
}

/// The local side of a transfer, and the mapping that must last for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Local {
    pub(super) start: Address,
    pub(super) len: usize,
    /// The `ucp_mem_h`.
    pub(super) mapping: Address,
    /// Whether UCX was given that handle. If not, any mapping of these bytes can take its place.
    pub(super) is_bound: bool,
}

/// What UCX's error callback writes.
#[derive(Debug, Default)]
struct Health {
    /// The first failure of the endpoint or of a request.
    failure: AtomicI8,
    /// Whether UCX has given the endpoint up. It then frees its sockets and queue pairs by itself,
    /// and never calls back again.
    is_broken: AtomicBool,
}

/// A `ucp_ep_h`. The worker's lock guards it, and destroying the worker closes it.
#[derive(Debug)]
pub(super) struct Peer {
    api: &'static Api,
    /// Null once it is closed.
    pub(super) endpoint: *mut Endpoint,
    pub(super) address: Arc<[u8]>,
    /// Whether it is in UCX's mode for peer failures.
    pub(super) is_watched: bool,
    health: Arc<Health>,
    /// Oldest first.
    requests: VecDeque<Request>,
    /// How many requests have left the queue.
    finished: u64,
    /// Whether anything has started since the last flush did.
    is_dirty: bool,
    pub(super) keys: KeyCache,
    /// What is left to start of the [staged](super::staging) transfers, oldest first.
    pub(super) backlog: VecDeque<Operation>,
    /// How many transfers have left the backlog.
    backlog_finished: u64,
    pieces_in_flight: usize,
    /// The slots of pieces that have ended.
    pub(super) emptied_slots: Vec<Slot>,
}

unsafe extern "C" fn on_error(health: *mut c_void, _: *mut Endpoint, status: Status) {
    // SAFETY: this is the `health` of a peer, which lasts until its endpoint is closed or broken.
    let health: &Health = unsafe { &*health.cast() };
    health.record(status);
    health.is_broken.store(true, Relaxed);
}

impl Health {
    fn record(&self, status: Status) {
        let _ = self.failure.compare_exchange(UCS_OK, status, Relaxed, Relaxed);
    }
}

pub(super) fn call_of(direction: Direction) -> &'static str {
    match direction {
        Direction::Put => "ucp_put_nbx",
        Direction::Get => "ucp_get_nbx",
    }
}

impl Peer {
    /// # Safety
    ///
    /// The worker is live and locked, and `address` is a whole worker address.
    pub(super) unsafe fn connect(
        api: &'static Api,
        worker: *mut Worker,
        address: &[u8],
        is_watched: bool,
    ) -> Result<Self> {
        let (health, mut endpoint) = (Arc::<Health>::default(), ptr::null_mut());
        // UCX promises the callback only to a watched endpoint, but calls it for any that breaks.
        // Were it silent, the requests that fail would tell.
        let params = EndpointParams {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLER
                | if is_watched { UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE } else { 0 },
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            on_error: Some(on_error),
            on_error_argument: Arc::as_ptr(&health).cast_mut().cast(),
        };
        // SAFETY: the caller vouches for the worker and the address.
        let status = unsafe { (api.ucp_ep_create)(worker, &params, &mut endpoint) };
        api.check("ucp_ep_create", status)?;
        Ok(Self {
            api,
            endpoint,
            address: address.into(),
            is_watched,
            health,
            requests: VecDeque::new(),
            finished: 0,
            is_dirty: false,
            keys: KeyCache::default(),
            backlog: VecDeque::new(),
            backlog_finished: 0,
            pieces_in_flight: 0,
            emptied_slots: Vec::new(),
        })
    }

    /// Starts closing the endpoint. It is done once the peer is idle.
    ///
    /// # Safety
    ///
    /// It is open, and nothing will start on it again. It is idle and has no keys, unless it is
    /// watched and has failed.
    pub(super) unsafe fn close(&mut self) {
        let endpoint = std::mem::replace(&mut self.endpoint, ptr::null_mut());
        // UCX forces only a watched endpoint. Closing another that is broken would log an error
        // and free nothing more.
        if !self.is_watched && self.health.is_broken.load(Relaxed) {
            return;
        }
        // Force would also break the peer's own endpoint, which UCX pairs with ours.
        let is_forced = self.is_watched && self.has_failed();
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: if is_forced { UCP_EP_CLOSE_FLAG_FORCE } else { 0 },
            ..Default::default()
        };
        // SAFETY: the caller vouches for the endpoint.
        let outcome = unsafe { (self.api.ucp_ep_close_nbx)(endpoint, &params) };
        if let Ok(Some(handle)) = self.started(outcome) {
            self.track(handle, Uses::default());
        }
    }

    /// Lets go of its cached keys, and of its requests whether or not they have ended.
    ///
    /// # Safety
    ///
    /// It has failed, and its worker is destroyed before anything else happens on that.
    pub(super) unsafe fn forget_requests(&mut self) {
        self.keys = KeyCache::default();
        self.finished = self.mark();
        self.pieces_in_flight = 0;
        for Request { handle, uses } in self.requests.drain(..) {
            // SAFETY: the request is live, and UCX frees it as it ends. A piece that has not
            // succeeded touches no bytes, and its slot is not used again before the worker is gone.
            unsafe {
                (self.api.ucp_request_free)(handle.as_ptr());
                self.emptied_slots.extend(uses.piece.map(|piece| piece.finish(false)));
            }
        }
    }

    /// The first failure of the endpoint or of a request on it, or `UCS_OK`.
    #[inline]
    pub(super) fn failure(&self) -> Status {
        self.health.failure.load(Relaxed)
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        self.failure() != UCS_OK
    }

    pub(super) fn fail(&mut self, status: Status) {
        self.health.record(status);
        self.reap();
    }

    /// Fails once the endpoint or any request on it has.
    #[inline]
    pub(super) fn check(&self, call: &'static str) -> Result<()> {
        self.api.check(call, self.failure())
    }

    /// Starts a transfer whose local side has this UCX memory type, and is perhaps `mapped`.
    ///
    /// # Safety
    ///
    /// The key is live on this endpoint, the remote range lies within it, and the local side is as
    /// [`Window::put`](crate::region::Window::put) or `get` requires.
    #[inline]
    pub(super) unsafe fn start(
        &mut self,
        Operation { direction, local, len, remote, key }: Operation,
        memory_type: c_uint,
        mapped: Option<Local>,
        piece: Option<Piece>,
    ) -> Result<(), Status> {
        let mapping = mapped.filter(|it| it.is_bound).map(|it| it.mapping);
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE
                | mapping.map_or(0, |_| UCP_OP_ATTR_FIELD_MEMH),
            memory_type,
            memh: mapping.map_or(ptr::null_mut(), Address::as_ptr),
            ..Default::default()
        };
        let (api, endpoint) = (self.api, self.endpoint);
        // SAFETY: the caller's promise.
        let outcome = self.started(unsafe {
            match direction {
                Direction::Put => {
                    (api.ucp_put_nbx)(endpoint, local.as_ptr(), len, remote, key.handle, &params)
                }
                Direction::Get => {
                    (api.ucp_get_nbx)(endpoint, local.as_ptr(), len, remote, key.handle, &params)
                }
            }
        });
        match (outcome, piece) {
            (Ok(Some(handle)), piece) => {
                let (_key, is_on_gpu) = (Some(key), memory_type != UCS_MEMORY_TYPE_HOST);
                self.track(handle, Uses { _key, local: mapped, piece, is_on_gpu, _operands: None });
            }
            // SAFETY: it has ended at once, so before any flush that covers it.
            (_, Some(piece)) => self.emptied_slots.push(unsafe { piece.finish(outcome.is_ok()) }),
            (_, None) => {}
        }
        outcome.map(drop)
    }

    /// Takes what a call on the endpoint returned, and gives the request if it is in progress.
    #[inline]
    pub(super) fn started(
        &mut self,
        outcome: StatusPointer,
    ) -> Result<Option<NonNull<c_void>>, Status> {
        self.is_dirty = true;
        match outcome.addr() as isize {
            status if (UCS_ERR_LAST.into()..0).contains(&status) => Err(status as Status),
            _ => Ok(NonNull::new(outcome)),
        }
    }

    /// Keeps a request of this endpoint until it ends, and gives the mark just after it.
    pub(super) fn track(&mut self, handle: NonNull<c_void>, uses: Uses) -> u64 {
        self.pieces_in_flight += usize::from(uses.piece.is_some());
        self.requests.push_back(Request { handle, uses });
        self.reap();
        self.mark()
    }

    /// The count of finished requests once all that are in progress have been reaped.
    pub(super) fn mark(&self) -> u64 {
        self.finished + self.requests.len() as u64
    }

    pub(super) fn has_reaped(&self, mark: u64) -> bool {
        self.finished >= mark
    }

    /// As [`mark`](Self::mark), for the backlog.
    #[inline]
    pub(super) fn backlog_mark(&self) -> u64 {
        self.backlog_finished + self.backlog.len() as u64
    }

    /// Whether nothing before this mark of the backlog is still to be given to UCX.
    pub(super) fn has_started(&self, mark: u64) -> bool {
        self.backlog_finished >= mark || self.has_failed()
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
            status => {
                self.health.record(status);
                self.api.check(call, status).map(|()| true)
            }
        }
    }

    /// A flush that covers all that has been accepted so far. Nothing starts before it is polled.
    #[inline]
    pub(super) fn flush(&self) -> Flush {
        Flush::AfterBacklog(self.backlog_mark())
    }

    /// Takes a flush as far as it goes, and tells whether it has succeeded.
    #[inline]
    pub(super) fn poll_flush(&mut self, flush: &mut Flush) -> Result<bool> {
        self.check(FLUSH)?;
        let mark = match *flush {
            Flush::AfterBacklog(mark) if self.backlog_finished < mark => return Ok(false),
            Flush::AfterBacklog(_) => self.start_flush().map_err(|it| self.api.error(FLUSH, it))?,
            Flush::AfterRequests(mark) => mark,
        };
        *flush = Flush::AfterRequests(mark);
        self.reap();
        self.check(FLUSH).map(|()| self.finished >= mark)
    }

    /// Starts a flush, unless one in progress covers everything: a caller that retries after each
    /// timeout must not pile them up.
    #[inline]
    pub(super) fn start_flush(&mut self) -> Result<u64, Status> {
        if self.is_dirty || self.requests.is_empty() {
            // SAFETY: the endpoint is live, and the parameters ask for nothing.
            let outcome =
                unsafe { (self.api.ucp_ep_flush_nbx)(self.endpoint, &RequestParams::default()) };
            if let Some(handle) = self.started(outcome)? {
                self.track(handle, Uses::default());
            }
            self.is_dirty = false;
        }
        Ok(self.mark())
    }

    /// Takes up to `longest` bytes off the front of the backlog.
    pub(super) fn next_piece(&mut self, longest: usize) -> Option<Operation> {
        let rest = self.backlog.front_mut()?;
        let piece = Operation { len: rest.len.min(longest), ..rest.clone() };
        rest.local = rest.local.offset(piece.len);
        rest.remote += piece.len as u64;
        rest.len -= piece.len;
        if rest.len == 0 {
            self.backlog.pop_front();
            self.backlog_finished += 1;
        }
        Some(piece)
    }

    pub(super) fn pieces_in_flight(&self) -> usize {
        self.pieces_in_flight
    }

    /// Frees the oldest requests that have ended. After a failure the backlog is given up.
    #[inline]
    pub(super) fn reap(&mut self) {
        while let Some(request) = self.requests.front() {
            // SAFETY: a request in the queue is live.
            let status = unsafe { (self.api.ucp_request_check_status)(request.handle.as_ptr()) };
            if status == UCS_INPROGRESS {
                break;
            }
            self.health.record(status);
            // SAFETY: it has ended, and leaves the queue now.
            unsafe { (self.api.ucp_request_free)(request.handle.as_ptr()) };
            if let Some(piece) = self.requests.pop_front().and_then(|it| it.uses.piece) {
                self.pieces_in_flight -= 1;
                // SAFETY: it has ended, and a flush succeeds only after earlier requests are
                // reaped.
                self.emptied_slots.push(unsafe { piece.finish(!self.has_failed()) });
            }
            self.finished += 1;
        }
        if self.has_failed() {
            self.backlog_finished = self.backlog_mark();
            self.backlog.clear();
        }
    }

    pub(super) fn has_request_on_gpu(&self) -> bool {
        self.requests.iter().any(|request| request.uses.is_on_gpu)
    }

    /// The mapped local side of each transfer in progress.
    pub(super) fn locals(&mut self) -> impl Iterator<Item = &mut Local> {
        self.requests.iter_mut().filter_map(|request| request.uses.local.as_mut())
    }

    /// # Safety
    ///
    /// The endpoint is open, and its peer made the key.
    pub(super) unsafe fn unpack(&mut self, packed: Packed<'_>) -> Result<Rc<Unpacked>> {
        // SAFETY: the caller's promise.
        unsafe { self.keys.unpack(self.api, self.endpoint, packed) }
    }

    /// Whether nothing is left to start, to reap or to give back.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.requests.is_empty() && self.backlog.is_empty() && self.emptied_slots.is_empty()
    }
}

/// What a flush is waiting for, as a count that must be reached.
#[derive(Clone, Copy, Debug)]
pub(super) enum Flush {
    /// UCX can flush only what it has been given.
    AfterBacklog(u64),
    AfterRequests(u64),
}
