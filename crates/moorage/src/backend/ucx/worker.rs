//! A UCP worker behind the one lock that serialises all calls to UCX.

use std::ffi::c_uint;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard};
use std::{fmt, ptr, slice};

use super::api::{self, *};
use super::context::{self, Context, Mapping};
use super::peer::Peer;
use crate::error::{Error, Result};
use crate::memory::MemoryType;
use crate::process::Origin;
use crate::sync::{lock, unshared};

/// What every object of one [`Ucx`](super::Ucx) shares, so that they can drop in any order.
pub(super) struct Worker {
    pub(super) api: &'static Api,
    pub(super) address: Box<[u8]>,
    memory_types: u64,
    origin: Origin,
    /// Leaked in a forked child, where another thread may have left it half changed, and while
    /// requests are in progress, which UCX cannot cancel.
    state: ManuallyDrop<Mutex<State>>,
}

/// All that UCX lets only one thread use at a time.
pub(super) struct State {
    pub(super) context: Context,
    handle: *mut api::Worker,
    /// None is ever removed: UCX pairs our endpoint with the peer's, so closing one would break the
    /// other, and a graceful close waits for the peer.
    peers: Vec<Peer>,
}

// SAFETY: the worker is in serialised mode, so any thread may use these handles while it has the
// state to itself.
unsafe impl Send for State {}

impl Worker {
    pub(super) fn new(context: Context) -> Result<Self> {
        let api = context.api;
        let memory_types = context.memory_types()?;
        let params = WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the context is live, and `State` keeps it so until the worker is destroyed.
        let status = unsafe { (api.ucp_worker_create)(context.handle, &params, &mut handle) };
        api.check("ucp_worker_create", status)?;
        let state = State { context, handle, peers: Vec::new() };

        let (mut packed, mut len) = (ptr::null_mut(), 0);
        // SAFETY: the worker is live, and the `len` bytes are copied before their release.
        let address = unsafe {
            let status = (api.ucp_worker_get_address)(handle, &mut packed, &mut len);
            api.check("ucp_worker_get_address", status)?;
            let address = slice::from_raw_parts(packed.cast::<u8>(), len).into();
            (api.ucp_worker_release_address)(handle, packed);
            address
        };
        let state = ManuallyDrop::new(Mutex::new(state));
        Ok(Self { api, address, memory_types, origin: Origin::here(), state })
    }

    /// The only way to reach UCX, and closed to a forked child.
    #[inline]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.origin.check()?;
        Ok(lock(&self.state))
    }

    /// UCX's number for a memory type that this context supports.
    #[inline]
    pub(super) fn memory_type(&self, memory: MemoryType) -> Result<c_uint> {
        context::memory_type(memory)
            .filter(|number| self.memory_types >> number & 1 == 1)
            .ok_or_else(|| Error::Unsupported(format!("this UCX cannot reach {memory} memory")))
    }

    pub(super) fn progress(&self) -> Result<()> {
        let mut state = self.lock()?;
        state.progress();
        state.reap();
        Ok(())
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("version", &self.api.version()).finish_non_exhaustive()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.origin.is_here() && unshared(&mut self.state).is_idle() {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}

impl State {
    /// Runs the worker while it finds work, so that a caller which then sleeps does not hold up a
    /// long transfer. The bound gives other threads and deadlines their turn.
    pub(super) fn progress(&mut self) {
        for _ in 0..64 {
            // SAFETY: the worker is live, and we have it to ourselves.
            if unsafe { (self.context.api.ucp_worker_progress)(self.handle) } == 0 {
                break;
            }
        }
    }

    fn reap(&mut self) {
        self.peers.iter_mut().for_each(Peer::reap);
    }

    fn is_idle(&mut self) -> bool {
        self.reap();
        self.peers.iter().all(Peer::is_idle)
    }

    /// The index of the healthy peer at `address`, which is connected now if there is none.
    ///
    /// # Safety
    ///
    /// `address` is a whole worker address.
    pub(super) unsafe fn connect(&mut self, address: &[u8]) -> Result<usize> {
        self.reap();
        let is_match = |peer: &Peer| *peer.address == *address && !peer.has_failed();
        if let Some(index) = self.peers.iter().position(is_match) {
            return Ok(index);
        }
        // SAFETY: we have the live worker to ourselves. The caller vouches for the rest.
        self.peers.push(unsafe { Peer::connect(self.context.api, self.handle, address) }?);
        Ok(self.peers.len() - 1)
    }

    #[inline]
    pub(super) fn peer(&mut self, index: usize) -> &mut Peer {
        &mut self.peers[index]
    }

    /// Ends a mapping, unless a transfer still uses its handle.
    ///
    /// # Safety
    ///
    /// It is live on this context, and if UCX allocated the bytes their owner is done with them.
    pub(super) unsafe fn unmap(&mut self, mapping: Mapping) -> Result<()> {
        self.reap();
        if self.peers.iter().any(|peer| peer.uses_mapping(mapping.handle)) {
            return Err(Error::Busy("a UCX transfer"));
        }
        // SAFETY: no request uses it, and the caller vouches for the rest.
        unsafe { self.context.unmap(mapping) }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        // SAFETY: no window or request is left, and the peers and the context drop afterwards.
        unsafe { (self.context.api.ucp_worker_destroy)(self.handle) };
    }
}
