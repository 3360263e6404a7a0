//! Put, get and atomic operations on a peer's memory.

use std::ffi::c_uint;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::time::Duration;

use super::api::*;
use super::locked::Locked;
use super::peer::{FLUSH, Operation, Uses, call_of};
use super::unpacked::Packed;
use super::worker::{State, Worker};
use super::{NAME, lists};
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, RemoteAddress, Span};
use crate::region::{
    Atomic, Completion, Direction, ListDescriptor, Rma, Width, Window, forward_to_atomic,
};
use crate::stream::Ticket;
use crate::sync::Deadline;

const ATOMIC: &str = "ucp_atomic_op_nbx";

/// Holds one of a worker's endpoints.
#[derive(Debug)]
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
        Ok(Self::holding(worker, peer))
    }

    /// # Safety
    ///
    /// As for [`Rma::open`].
    unsafe fn window(
        &self,
        key: Packed<'_>,
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        check_bounds(address.0 as usize, len, usize::MAX)?;
        let mut state = self.worker.lock()?;
        // SAFETY: the caller vouches for the key.
        let key = unsafe { state.open_key(self.peer, key) }?;
        let (handle, mut local) = (state.keys[key].unpacked().handle, ptr::null_mut());
        // SAFETY: the key is live and locked.
        let status = unsafe { (self.worker.api.ucp_rkey_ptr)(handle, address.0, &mut local) };
        // Cutting a link unmaps its keys, under any window that is still open.
        let is_lasting = !state.peers.is_linked(self.peer);
        let mapped = (status == UCS_OK && is_lasting).then(|| Address::of(local));
        if mapped.is_some() {
            // The address lasts only as long as this unpacked key.
            state.keys[key].packed = None;
        }
        let is_shared = status == UCS_OK || state.peers[self.peer].address == self.worker.address;
        let worker = self.worker.clone();
        Ok(Box::new(UcxWindow { worker, key, start: address, len, mapped, is_shared }))
    }

    /// Takes over one hold on an endpoint.
    pub(super) fn holding(worker: &Arc<Worker>, peer: usize) -> Self {
        Self { worker: worker.clone(), peer }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Ok(mut state) = self.worker.lock() {
            state.peers.let_go(self.peer);
        }
    }
}

/// A wait for something on one held endpoint.
struct Wait {
    what: &'static str,
    timeout: Duration,
    peer: usize,
}

impl Wait {
    /// Drives the worker until `is_done`, and then has `conclude` see the outcome under the lock.
    /// Other threads get the lock between rounds.
    #[inline]
    fn run(
        self,
        worker: &Worker,
        mut state: Locked<'_>,
        mut is_done: impl FnMut(&mut State) -> Result<bool>,
        conclude: impl FnOnce(&mut State, Result<()>) -> Result<()>,
    ) -> Result<()> {
        let Self { what, timeout, peer } = self;
        let mut poll = |state: &mut State| {
            let outcome = is_done(state);
            state.peers.note_work(peer);
            outcome
        };
        match poll(&mut state) {
            Ok(false) => {}
            outcome => return conclude(&mut state, outcome.map(drop)),
        }
        // Another thread may move the window, and so let go of its endpoint.
        state.peers.hold_again(peer);
        drop(state);
        let in_time = Deadline::after(timeout).poll(|| {
            let state = &mut *worker.lock()?;
            state.progress();
            state.slots.advance(&mut state.context, &mut state.peers[peer]);
            poll(state)
        });
        let late = Error::Timeout { what, after: timeout };
        let mut state = worker.lock()?;
        let outcome = conclude(&mut state, in_time.and_then(|it| it.then_some(()).ok_or(late)));
        state.peers.let_go(peer);
        outcome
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
        // SAFETY: the caller's promise.
        unsafe { self.window(Packed::new(key, None)?, address, len) }
    }

    unsafe fn open_cached(
        &self,
        key: &[u8],
        generation: u64,
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        // SAFETY: the caller's promise.
        unsafe { self.window(Packed::new(key, Some(generation))?, address, len) }
    }

    fn progress(&self) -> Result<()> {
        self.worker.progress()
    }

    fn establish(&self, timeout: Duration) -> Result<()> {
        let (state, peer) = (self.worker.lock()?, self.peer);
        let mut flush = state.peers[peer].flush();
        let is_done = |state: &mut State| state.peers[peer].poll_flush(&mut flush);
        let wait = Wait { what: "a UCX connection", timeout, peer };
        wait.run(&self.worker, state, is_done, |_, outcome| outcome)
    }

    unsafe fn transfer(
        &self,
        direction: Direction,
        list: &ListDescriptor,
        local: &[Span],
        ticket: Ticket,
    ) -> Result<Box<dyn Completion>> {
        // SAFETY: the caller's promise.
        let started =
            unsafe { lists::start(&self.worker, self.peer, direction, list, local, ticket) };
        Ok(Box::new(started?))
    }
}

#[derive(Debug)]
struct UcxWindow {
    worker: Arc<Worker>,
    /// Its index in the worker's keys.
    key: usize,
    /// Adding `len` does not overflow.
    start: RemoteAddress,
    len: usize,
    mapped: Option<Address>,
    /// Whether UCX may have this process's CPU do its atomics.
    is_shared: bool,
}

impl UcxWindow {
    #[inline]
    fn remote(&self, offset: usize, len: usize) -> Result<u64> {
        check_bounds(offset, len, self.len).map(|()| self.start.0 + offset as u64)
    }

    /// Begins a call: gives the lock, and the healthy endpoint to use.
    #[inline]
    fn enter(&self, call: &'static str) -> Result<(Locked<'_>, usize)> {
        let mut state = self.worker.lock()?;
        state.progress_now_and_then();
        let peer = state.peer_of(self.key, call)?;
        Ok((state, peer))
    }

    /// # Safety
    ///
    /// As for [`Window::put`] or [`Window::get`].
    #[inline]
    unsafe fn transfer(&self, direction: Direction, local: Span, offset: usize) -> Result<()> {
        let remote = self.remote(offset, local.len)?;
        let memory_type = self.worker.memory_type(local.memory)?;
        let (mut state, index) = self.enter(call_of(direction))?;
        if local.len == 0 {
            return Ok(());
        }
        state.prepare_for(local.memory)?;
        let key = state.keys[self.key].unpacked();
        let operation = Operation { direction, local: local.address, len: local.len, remote, key };
        let mapping = state.context.covering(local, memory_type).map(|(handle, _)| handle);
        // SAFETY: the key is live on this endpoint, the remote range is in bounds, and the caller
        // vouches for `local`.
        let started =
            unsafe { state.start(index, operation, memory_type, mapping, self.mapped.is_none()) };
        state.peers.note_work(index);
        started.map_err(|error| state.report(self.key, index, error))?;
        state.note_unconfirmed(self.key);
        Ok(())
    }

    /// # Safety
    ///
    /// The peer allows it.
    unsafe fn update(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        timeout: Duration,
    ) -> Result<u64> {
        let (api, remote) = (self.worker.api, self.remote(offset, width.bytes())?);
        if !remote.is_multiple_of(width.bytes() as u64) {
            let bytes = width.bytes();
            let reason = format!("an atomic word at {remote:#x} is not aligned to {bytes} bytes");
            return Err(Error::invalid("offset", reason));
        }
        let (operation, words) = encode(operation);
        // UCX takes the first bytes of each, which on a big-endian machine are the high ones.
        let (datatype, shift) = match width {
            Width::Bits32 => (DATATYPE_32_BITS, if cfg!(target_endian = "big") { 32 } else { 0 }),
            Width::Bits64 => (DATATYPE_64_BITS, 0),
        };
        // On the heap, since the reply may come after we have given up.
        let operands = Arc::new(words.map(|word| AtomicU64::new(word << shift)));
        let [operand, reply] = &*operands;
        let params = RequestParams {
            op_attr_mask: UCP_OP_ATTR_FIELD_DATATYPE
                | UCP_OP_ATTR_FIELD_REPLY_BUFFER
                | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            datatype,
            reply_buffer: reply.as_ptr().cast(),
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let (mut state, index) = self.enter(ATOMIC)?;
        let key = state.keys[self.key].unpacked();
        let may_lack_feature = state.context.is_borrowed();
        let peer = &mut state.peers[index];
        if peer.is_watched && api.version() >= [1, 16, 0] {
            return Err(Error::Unsupported(format!(
                "UCX {} has no atomic operations on a connection that detects dead peers; open \
                 the worker without `detect_dead_peers`",
                api.release()
            )));
        }
        // SAFETY: the endpoint and key are live and locked, the word is in bounds and aligned, and
        // a request keeps the operands until it ends.
        let outcome = unsafe {
            let (operand, key) = (operand.as_ptr().cast(), key.handle);
            (api.ucp_atomic_op_nbx)(peer.endpoint, operation, operand, 1, remote, key, &params)
        };
        let explain = |status| match status {
            UCS_ERR_INVALID_PARAM if may_lack_feature => Error::Unsupported(format!(
                "UCX refused an atomic operation; make its context with UCP_FEATURE_AMO{}",
                8 * width.bytes()
            )),
            _ => api.error(ATOMIC, status),
        };
        if let Some(handle) = peer.started(outcome).map_err(explain)? {
            let _operands = Some(operands.clone());
            let mark =
                peer.track(handle, Uses { _key: Some(key), _operands, ..Default::default() });
            let is_done = |state: &mut State| state.peers[index].has_ended(mark, ATOMIC);
            let wait = Wait { what: "a UCX atomic operation", timeout, peer: index };
            wait.run(&self.worker, state, is_done, |state, outcome| {
                outcome.map_err(|error| {
                    if state.keys[self.key].peer == index {
                        state.note_unconfirmed(self.key);
                    }
                    state.report(self.key, index, error)
                })
            })?;
        }
        Ok((reply.load(Acquire) >> shift) & (u64::MAX >> (64 - 8 * width.bytes())))
    }
}

/// UCX's number for an operation, with its operand and the first contents of its reply.
#[inline]
fn encode(operation: Atomic) -> (c_uint, [u64; 2]) {
    match operation {
        Atomic::Fetch => (UCP_ATOMIC_OP_ADD, [0, 0]),
        Atomic::Swap(new) => (UCP_ATOMIC_OP_SWAP, [new, 0]),
        Atomic::CompareSwap { expected, new } => (UCP_ATOMIC_OP_CSWAP, [expected, new]),
        Atomic::Add(operand) => (UCP_ATOMIC_OP_ADD, [operand, 0]),
        Atomic::And(operand) => (UCP_ATOMIC_OP_AND, [operand, 0]),
        Atomic::Or(operand) => (UCP_ATOMIC_OP_OR, [operand, 0]),
        Atomic::Xor(operand) => (UCP_ATOMIC_OP_XOR, [operand, 0]),
    }
}

impl Drop for UcxWindow {
    fn drop(&mut self) {
        if let Ok(mut state) = self.worker.lock() {
            state.close_key(self.key);
        }
    }
}

// SAFETY: UCX is given only the caller's spans, and slots and operands of our own. A flush succeeds
// only once every earlier transfer on the endpoint has ended, and a window that leaves an endpoint
// had none in flight there.
unsafe impl Window for UcxWindow {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Direction::Put, local, offset) }
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.transfer(Direction::Get, local, offset) }
    }

    forward_to_atomic!();

    unsafe fn atomic(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        timeout: Duration,
    ) -> Result<u64> {
        // SAFETY: the caller vouches that the peer allows it.
        let run = |operation| unsafe { self.update(offset, width, operation, timeout) };
        match operation {
            // Debian 12's UCX is compiled so that in shared memory these three lose their operand.
            // That is the compiler's doing, so no release is known to be free of it.
            Atomic::And(_) | Atomic::Or(_) | Atomic::Xor(_) if self.is_shared => {
                operation.emulate(timeout, run)
            }
            _ => run(operation),
        }
    }

    fn flush(&self, timeout: Duration) -> Result<()> {
        let (mut state, peer) = self.enter(FLUSH)?;
        let (mut flush, covered) = (state.peers[peer].flush(), state.peers.losses(peer).started);
        let is_done = |state: &mut State| state.peers[peer].poll_flush(&mut flush);
        let wait = Wait { what: "a UCX flush", timeout, peer };
        wait.run(&self.worker, state, is_done, |state, outcome| {
            outcome.map_err(|error| state.report(self.key, peer, error))?;
            let losses = state.peers.losses(peer);
            losses.confirmed = losses.confirmed.max(covered);
            Ok(())
        })
    }

    fn mapped(&self) -> Option<Address> {
        self.mapped
    }
}
