//! NIXL's calls on one agent, with Rust's types.

use std::ffi::{CStr, c_uint};
use std::ptr::null_mut;
use std::{fmt, io, ptr, slice};

use super::api::*;
use super::metadata::Metadata;
use super::place::Place;
use crate::backend::locked_memory::limit_passed_by;
use crate::error::{Error, Result};
use crate::region::Direction;

/// How long NIXL's progress thread sleeps if no event wakes it. With the default, 0, it spins.
const PROGRESS_DELAY_MICROSECONDS: u64 = 10_000;

/// An object of NIXL's, with the function that frees it.
#[derive(Debug)]
struct Owned {
    handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> Status,
}

// SAFETY: none of NIXL's objects is tied to a thread.
unsafe impl Send for Owned {}

impl Owned {
    /// For a call to fill in.
    fn empty(destroy: unsafe extern "C" fn(Handle) -> Status) -> Self {
        Self { handle: null_mut(), destroy }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the function suits the object, which nothing uses any more.
            unsafe { (self.destroy)(self.handle) };
        }
    }
}

/// A NIXL request. It is freed only by [`Agent::release`].
#[derive(Debug)]
pub(super) struct Request(Handle);

// SAFETY: as for `Owned`.
unsafe impl Send for Request {}

/// One range to move: where it is here, and where at the peer.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pair {
    pub(super) local: Place,
    pub(super) remote: Place,
}

/// A live agent. It is not `Sync`, so our calls on it never overlap.
pub(super) struct Agent {
    api: &'static Api,
    pub(super) handle: Handle,
    _owner: Box<dyn Send>,
}

// SAFETY: as for `Owned`.
unsafe impl Send for Agent {}

impl fmt::Debug for Agent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Agent").field(&self.handle).finish()
    }
}

impl Agent {
    /// # Safety
    ///
    /// As for [`Nixl::from_raw`](super::Nixl::from_raw).
    pub(super) unsafe fn borrowed(handle: Handle, owner: Box<dyn Send>) -> Result<Self> {
        Ok(Self { api: Api::get()?, handle, _owner: owner })
    }

    /// A new agent, with the UCX backend alone.
    pub(super) fn with_ucx(name: &CStr) -> Result<Self> {
        let (api, plugin) = (Api::get()?, c"UCX".as_ptr());
        let config = AgentConfig {
            enable_prog_thread: true,
            pthr_delay_us: PROGRESS_DELAY_MICROSECONDS,
            thread_sync: NIXL_CAPI_THREAD_SYNC_STRICT,
            num_workers: 1,
            ..Default::default()
        };
        let mut agent = Owned::empty(api.nixl_capi_destroy_agent);
        let mut memories = Owned::empty(api.nixl_capi_destroy_mem_list);
        let mut params = Owned::empty(api.nixl_capi_destroy_params);
        // This frees only the C wrapper. The backend lives as long as the agent.
        let mut backend = Owned::empty(api.nixl_capi_destroy_backend);
        // SAFETY: each call gets C strings, objects that the calls before it made, and room for its own.
        unsafe {
            let (memories, params) = (&mut memories.handle, &mut params.handle);
            call!(
                api,
                nixl_capi_create_configured_agent(name.as_ptr(), &config, &mut agent.handle)
            )?;
            call!(api, nixl_capi_get_plugin_params(agent.handle, plugin, memories, params))?;
            call!(
                api,
                nixl_capi_create_backend(agent.handle, plugin, *params, &mut backend.handle)
            )?;
        }
        Ok(Self { api, handle: agent.handle, _owner: Box::new(agent) })
    }

    /// `has_registered` says whether the agent holds other memory of this kind.
    ///
    /// # Safety
    ///
    /// The place is mapped until it is deregistered.
    pub(super) unsafe fn register(&self, place: Place, has_registered: bool) -> Result<()> {
        let list = self.registration_list(Some(place))?;
        // SAFETY: `errno` is this thread's, the objects are live, and the caller vouches for the place.
        let status = unsafe {
            *libc::__errno_location() = 0;
            (self.api.nixl_capi_register_mem)(self.handle, list.handle, null_mut())
        };
        let errno = io::Error::last_os_error().raw_os_error().unwrap_or(0);
        check_registration(status, errno, place, has_registered)
    }

    /// # Safety
    ///
    /// No request uses the place.
    pub(super) unsafe fn deregister(&self, place: Place) -> Result<()> {
        let list = self.registration_list(Some(place))?;
        // SAFETY: the objects are live, and the caller vouches for the requests.
        unsafe { call!(self.api, nixl_capi_deregister_mem(self.handle, list.handle, null_mut())) }
            .map(drop)
    }

    /// The metadata of one registration, or without one, of the agent's connections.
    pub(super) fn metadata(&self, place: Option<Place>) -> Result<Metadata> {
        let (list, mut data, mut len) = (self.registration_list(place)?, null_mut(), 0);
        let (api, agent, list) = (self.api, self.handle, list.handle);
        // SAFETY: the objects are live, and NIXL gives `len` bytes from `malloc`.
        unsafe {
            call!(
                api,
                nixl_capi_get_local_partial_md(agent, list, &mut data, &mut len, null_mut())
            )?;
            let metadata = Metadata::from_bytes(slice::from_raw_parts(data.cast(), len));
            libc::free(data);
            metadata.ok_or_else(|| Error::Unsupported("this NIXL's form of metadata".into()))
        }
    }

    fn registration_list(&self, place: Option<Place>) -> Result<Owned> {
        let (api, kind) = (self.api, place.map_or(NIXL_CAPI_MEM_DRAM, |place| place.kind));
        let mut list = Owned::empty(api.nixl_capi_destroy_reg_dlist);
        // SAFETY: the list only holds numbers.
        unsafe {
            call!(api, nixl_capi_create_reg_dlist(kind, &mut list.handle))?;
            if let Some(Place { start, len, device, .. }) = place {
                let (list, device) = (list.handle, device.into());
                call!(api, nixl_capi_reg_dlist_add_desc(list, start, len, device, ptr::null(), 0))?;
            }
        }
        Ok(list)
    }

    /// Adds to what the agent knows of a peer. A failure can make it drop all that peer's keys.
    ///
    /// # Safety
    ///
    /// The connections and keys in `metadata` are some agent's.
    pub(super) unsafe fn load(&self, metadata: &[u8]) -> Result<()> {
        let (data, len, mut name) = (metadata.as_ptr().cast(), metadata.len(), null_mut());
        // SAFETY: the caller vouches for the bytes, and NIXL gives the peer's name from `malloc`.
        unsafe {
            call!(self.api, nixl_capi_load_remote_md(self.handle, data, len, &mut name))?;
            libc::free(name.cast());
        }
        Ok(())
    }

    /// Whether it has a table of keys for the peer, even an empty one.
    pub(super) fn has_keys_of(&self, peer: &CStr) -> bool {
        // SAFETY: the agent is live, and the list is optional.
        let status =
            unsafe { (self.api.nixl_capi_check_remote_md)(self.handle, peer.as_ptr(), null_mut()) };
        status != NIXL_CAPI_ERROR_NOT_FOUND
    }

    /// Drops all that it knows of a peer, and closes their connection.
    ///
    /// # Safety
    ///
    /// No request to that peer is in flight.
    pub(super) unsafe fn forget(&self, peer: &CStr) {
        // SAFETY: the caller's promise. It fails only if there was nothing to drop.
        unsafe { (self.api.nixl_capi_invalidate_remote_md)(self.handle, peer.as_ptr()) };
    }

    /// Makes a request, and starts nothing. `pairs` is not empty, and has one kind on each side.
    pub(super) fn request(&self, way: Direction, pairs: &[Pair], peer: &CStr) -> Result<Request> {
        let local = self.transfer_list(pairs[0].local.kind, pairs.iter().map(|it| it.local))?;
        let remote = self.transfer_list(pairs[0].remote.kind, pairs.iter().map(|it| it.remote))?;
        let operation = match way {
            Direction::Get => NIXL_CAPI_XFER_OP_READ,
            Direction::Put => NIXL_CAPI_XFER_OP_WRITE,
        };
        let (agent, local, remote) = (self.handle, local.handle, remote.handle);
        let (peer, none, mut request) = (peer.as_ptr(), null_mut(), null_mut());
        // SAFETY: the objects are live, and the request copies the lists.
        unsafe {
            call!(
                self.api,
                nixl_capi_create_xfer_req(
                    agent,
                    operation,
                    local,
                    remote,
                    peer,
                    &mut request,
                    none
                )
            )
        }?;
        Ok(Request(request))
    }

    fn transfer_list(&self, kind: c_uint, places: impl Iterator<Item = Place>) -> Result<Owned> {
        let (api, mut list) = (self.api, Owned::empty(self.api.nixl_capi_destroy_xfer_dlist));
        // SAFETY: the list only holds numbers.
        unsafe {
            call!(api, nixl_capi_create_xfer_dlist(kind, &mut list.handle))?;
            for Place { start, len, device, .. } in places {
                call!(api, nixl_capi_xfer_dlist_add_desc(list.handle, start, len, device.into()))?;
            }
        }
        Ok(list)
    }

    /// Starts a request, and says whether it is complete already.
    ///
    /// # Safety
    ///
    /// It is this agent's. Until it ends, its places stay registered, loaded and free for its use.
    pub(super) unsafe fn post(&self, request: &Request) -> Result<bool> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.api, nixl_capi_post_xfer_req(self.handle, request.0, null_mut())) }
            .map(|status| status != NIXL_CAPI_IN_PROG)
    }

    /// Lets the backend work, and says whether the request is complete on both sides.
    pub(super) fn is_complete(&self, request: &Request) -> Result<bool> {
        // SAFETY: the objects are live.
        unsafe { call!(self.api, nixl_capi_get_xfer_status(self.handle, request.0)) }
            .map(|status| status != NIXL_CAPI_IN_PROG)
    }

    /// Frees a request. That does not stop what it has started.
    pub(super) fn release(&self, request: Request) {
        // SAFETY: the objects are live. If the first call fails, the second frees nothing.
        unsafe {
            (self.api.nixl_capi_release_xfer_req)(self.handle, request.0);
            (self.api.nixl_capi_destroy_xfer_req)(request.0);
        }
    }
}

/// NIXL has one status for every refusal of a backend, so the cause is told from the circumstances.
fn check_registration(
    status: Status,
    errno: i32,
    place: Place,
    has_registered: bool,
) -> Result<()> {
    const CALL: &str = "nixl_capi_register_mem";
    if status != NIXL_CAPI_ERROR_BACKEND {
        return check(CALL, status).map(drop);
    }
    let (requested, is_gpu) = (place.len, place.kind == NIXL_CAPI_MEM_VRAM);
    let unfit = |detail| Error::Driver { call: CALL, code: status.into(), detail };
    Err(if matches!(errno, libc::EFAULT | libc::EINVAL | libc::EACCES | libc::EOPNOTSUPP) {
        let cause = io::Error::from_raw_os_error(errno).kind();
        unfit(format!("{cause}; NIXL's backend cannot pin this memory, and its log says more"))
    } else if is_gpu && !has_registered && errno != libc::ENOMEM {
        unfit("NIXL's backend does not take this GPU's memory, and its log says why".into())
    } else if let Some(limit) = limit_passed_by(requested).filter(|_| !is_gpu) {
        Error::LockedMemoryLimit { requested, limit }
    } else {
        let detail = "NIXL's backend seems out of memory or keys, and its log says more".into();
        Error::Exhausted { call: CALL, requested, detail }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_exhaustion_unless_the_memory_is_unfit() {
        let is_exhaustion = |status, errno, kind, has_registered| {
            let place = Place { kind, device: 0, start: 4096, len: 4096 };
            check_registration(status, errno, place, has_registered).unwrap_err().is_exhaustion()
        };
        let (refused, host, gpu) =
            (NIXL_CAPI_ERROR_BACKEND, NIXL_CAPI_MEM_DRAM, NIXL_CAPI_MEM_VRAM);
        assert!(is_exhaustion(refused, 0, host, false));
        assert!(is_exhaustion(refused, 0, gpu, true));
        assert!(is_exhaustion(refused, libc::ENOMEM, gpu, false));
        assert!(!is_exhaustion(refused, 0, gpu, false));
        assert!(!is_exhaustion(refused, libc::EFAULT, host, true));
        assert!(!is_exhaustion(NIXL_CAPI_ERROR_NOT_FOUND, 0, host, true));
    }
}
