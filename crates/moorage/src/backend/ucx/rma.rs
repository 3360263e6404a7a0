//! Put, get and atomic operations on a peer's memory.

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::time::Duration;

use super::NAME;
use super::api::{self, *};
use super::peer::{Request, Uses};
use super::worker::{State, Worker};
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, RemoteAddress, Span};
use crate::region::{Rma, Window};
use crate::sync::Deadline;

/// A packed key starts with 8 bytes of domain map and 1 of memory type.
const SHORTEST_KEY: usize = 9;

/// One of a worker's peers.
#[derive(Clone, Debug)]
pub(super) struct Connection {
    worker: Arc<Worker>,
    peer: usize,
}

impl Connection {
    /// # Safety
    ///
    /// `address` is a whole worker address, or empty.
    pub(super) unsafe fn new(worker: &Arc<Worker>, address: &[u8]) -> Result<Self> {
        if address.is_empty() {
            return Err(Error::invalid("UCX address", "it is empty"));
        }
        // SAFETY: the caller vouches for the address.
        let peer = unsafe { worker.lock()?.connect(address) }?;
        Ok(Self { worker: worker.clone(), peer })
    }

    /// Drives the worker until `is_done`. Other threads get the lock between rounds.
    fn wait(
        &self,
        what: &'static str,
        timeout: Duration,
        mut is_done: impl FnMut(&mut State) -> Result<bool>,
    ) -> Result<()> {
        let in_time = Deadline::after(timeout).poll(|| {
            let mut state = self.worker.lock()?;
            state.progress();
            is_done(&mut state)
        })?;
        if in_time { Ok(()) } else { Err(Error::Timeout { what, after: timeout }) }
    }
}

// SAFETY: see `UcxWindow`.
unsafe impl Rma for Connection {
    fn domain_name(&self) -> &str {
        NAME
    }

    unsafe fn open(
        &self,
        key: &[u8],
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        if key.len() < SHORTEST_KEY {
            return Err(Error::invalid("UCX key", format!("{} bytes are too few", key.len())));
        }
        check_bounds(address.0 as usize, len, usize::MAX)?;
        let api = self.worker.api;
        let mut state = self.worker.lock()?;
        let peer = state.peer(self.peer);
        peer.check("ucp_ep_rkey_unpack")?;
        let (mut unpacked, mut local) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the endpoint is live and locked, and the caller vouches for the key.
        let is_mapped = unsafe {
            let status =
                (api.ucp_ep_rkey_unpack)(peer.endpoint, key.as_ptr().cast(), &mut unpacked);
            api.check("ucp_ep_rkey_unpack", status)?;
            (api.ucp_rkey_ptr)(unpacked, address.0, &mut local) == UCS_OK
        };
        Ok(Box::new(UcxWindow {
            connection: self.clone(),
            key: Address::of(unpacked),
            start: address,
            len,
            mapped: is_mapped.then(|| Address::of(local)),
        }))
    }

    fn progress(&self) -> Result<()> {
        self.worker.progress()
    }
}

#[derive(Debug)]
struct UcxWindow {
    connection: Connection,
    /// The `ucp_rkey_h`.
    key: Address,
    /// Adding `len` does not overflow.
    start: RemoteAddress,
    len: usize,
    mapped: Option<Address>,
}

impl UcxWindow {
    #[inline]
    fn remote(&self, offset: usize, len: usize) -> Result<u64> {
        check_bounds(offset, len, self.len).map(|()| self.start.0 + offset as u64)
    }

    /// Checks a put or a get, has `start` begin it under the lock, and tracks it.
    #[inline]
    fn transfer(
        &self,
        call: &'static str,
        local: Span,
        offset: usize,
        start: impl FnOnce(*mut api::Endpoint, u64, &RequestParams) -> StatusPointer,
    ) -> Result<()> {
        let remote = self.remote(offset, local.len)?;
        let memory_type = self.connection.worker.memory_type(local.memory)?;
        let mut state = self.connection.worker.lock()?;
        // With the handle, a network card need not register the local bytes again.
        let mapping = state.context.covering(local, memory_type);
        let peer = state.peer(self.connection.peer);
        peer.check(call)?;
        if local.len == 0 {
            return Ok(());
        }
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_MEMORY_TYPE
                | mapping.map_or(0, |_| UCP_OP_ATTR_FIELD_MEMH),
            memory_type,
            memh: mapping.map_or(ptr::null_mut(), Address::as_ptr),
            ..Default::default()
        };
        if let Some(handle) = peer.started(call, start(peer.endpoint, remote, &params))? {
            let uses = Uses { key: Some(self.key), mapping, _operands: None };
            peer.track(Request { handle, uses });
        }
        Ok(())
    }

    /// `words` are the operand and the first contents of the reply.
    ///
    /// # Safety
    ///
    /// The peer allows it.
    unsafe fn atomic(
        &self,
        operation: c_uint,
        offset: usize,
        words: [u64; 2],
        timeout: Duration,
    ) -> Result<u64> {
        const CALL: &str = "ucp_atomic_op_nbx";
        let remote = self.remote(offset, size_of::<u64>())?;
        if !remote.is_multiple_of(8) {
            let reason = format!("an atomic word at {remote:#x} is not aligned to 8 bytes");
            return Err(Error::invalid("offset", reason));
        }
        // On the heap, since the reply may come after we have given up.
        let operands = Arc::new(words.map(AtomicU64::new));
        let [operand, reply] = &*operands;
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE
                | UCP_OP_ATTR_FIELD_REPLY_BUFFER
                | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            datatype: DATATYPE_WORD,
            reply_buffer: reply.as_ptr().cast(),
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let Connection { worker, peer: index } = &self.connection;
        let mut state = worker.lock()?;
        let peer = state.peer(*index);
        peer.check(CALL)?;
        // SAFETY: the endpoint and key are live and locked, the word is in bounds and aligned, and
        // a request keeps the operands until it ends.
        let outcome = unsafe {
            let (operand, key) = (operand.as_ptr().cast(), self.key.as_ptr());
            (worker.api.ucp_atomic_op_nbx)(
                peer.endpoint,
                operation,
                operand,
                1,
                remote,
                key,
                &params,
            )
        };
        if let Some(handle) = peer.started(CALL, outcome)? {
            let uses =
                Uses { key: Some(self.key), mapping: None, _operands: Some(operands.clone()) };
            let mark = peer.track(Request { handle, uses });
            if !peer.has_ended(mark, CALL)? {
                drop(state);
                let has_ended = |state: &mut State| state.peer(*index).has_ended(mark, CALL);
                self.connection.wait("a UCX atomic operation", timeout, has_ended)?;
            }
        }
        Ok(reply.load(Acquire))
    }
}

impl Drop for UcxWindow {
    fn drop(&mut self) {
        if let Ok(mut state) = self.connection.worker.lock() {
            // SAFETY: `open` unpacked the key on this peer, and only this window has it.
            unsafe { state.peer(self.connection.peer).retire(self.key) };
        }
    }
}

// SAFETY: UCX is given only the caller's spans and operands of our own. A flush succeeds only once
// every earlier request on the endpoint has ended.
unsafe impl Window for UcxWindow {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        let put = self.connection.worker.api.ucp_put_nbx;
        // SAFETY: the endpoint and key are live and locked, the remote range is in bounds, and the
        // caller vouches for `local`.
        self.transfer("ucp_put_nbx", local, offset, |endpoint, remote, params| unsafe {
            put(endpoint, local.address.as_ptr(), local.len, remote, self.key.as_ptr(), params)
        })
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        let get = self.connection.worker.api.ucp_get_nbx;
        // SAFETY: as for `put`.
        self.transfer("ucp_get_nbx", local, offset, |endpoint, remote, params| unsafe {
            get(endpoint, local.address.as_ptr(), local.len, remote, self.key.as_ptr(), params)
        })
    }

    unsafe fn fetch_add(&self, offset: usize, value: u64, timeout: Duration) -> Result<u64> {
        // SAFETY: the caller vouches that the peer allows it.
        unsafe { self.atomic(UCP_ATOMIC_OP_ADD, offset, [value, 0], timeout) }
    }

    unsafe fn compare_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
        timeout: Duration,
    ) -> Result<u64> {
        // SAFETY: the caller vouches that the peer allows it.
        unsafe { self.atomic(UCP_ATOMIC_OP_CSWAP, offset, [expected, new], timeout) }
    }

    fn flush(&self, timeout: Duration) -> Result<()> {
        let Connection { worker, peer: index } = &self.connection;
        let mut state = worker.lock()?;
        let peer = state.peer(*index);
        let mark = peer.start_flush()?;
        if peer.has_passed(mark)? {
            return Ok(());
        }
        drop(state);
        self.connection.wait("a UCX flush", timeout, |state| state.peer(*index).has_passed(mark))
    }

    fn mapped(&self) -> Option<Address> {
        self.mapped
    }
}
