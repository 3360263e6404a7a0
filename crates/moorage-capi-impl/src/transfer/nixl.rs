//! NIXL: its agent, and keys for requests of the user's own.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::backend::nixl::{Nixl, NixlKeys};
use moorage::region::Rma;

use super::{KeptAddress, give_address, moorage_rma};
use crate::arguments::{bytes, create, give, required, text, timeout};
use crate::descriptor::{descriptors_at, moorage_descriptor};
use crate::domain::moorage_domain;
use crate::status::{destroy, guard, invalid, moorage_status};

/// A NIXL agent. The library is MOORAGE_NIXL_LIBRARY, or else libnixl_capi.so.
#[derive(Debug)]
pub struct moorage_nixl(Nixl, KeptAddress);

/// Keeps a peer's keys with the agent. None of them can be replaced meanwhile.
#[derive(Debug)]
pub struct moorage_nixl_keys(NixlKeys);

impl From<Nixl> for moorage_nixl {
    fn from(nixl: Nixl) -> Self {
        let address = nixl.address();
        Self(nixl, address)
    }
}

/// Makes an agent that locks itself, with the UCX backend and NIXL's progress thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_nixl_open(
    name: *const c_char,
    nixl: Option<&mut MaybeUninit<*mut moorage_nixl>>,
) -> moorage_status {
    // SAFETY: `name` is null or a C string.
    create(nixl, || Ok(Nixl::open(required(unsafe { text(name) }?, "name")?)?.into()))
}

/// Works on your nixl_capi_agent_t, once. It must lock itself, and have the UCX backend with one worker.
/// What you register yourself must not overlap what its domain does. Keep it until all that came from
/// this handle has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_nixl_wrap(
    agent: *mut c_void,
    nixl: Option<&mut MaybeUninit<*mut moorage_nixl>>,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    create(nixl, || Ok(unsafe { Nixl::from_raw(agent, ()) }?.into()))
}

/// Ends an agent's handle. It waits for no peer.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_destroy(nixl: Option<Box<moorage_nixl>>) {
    destroy(nixl);
}

/// The nixl_capi_agent_t, for calls of your own. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_raw(
    nixl: Option<&moorage_nixl>,
    agent: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(agent, || Ok(required(nixl, "nixl")?.0.as_raw()?))
}

/// Its domain, "nixl", which refuses registrations that overlap and the right to atomics. Each call
/// gives a new handle to the same one.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_domain(
    nixl: Option<&moorage_nixl>,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || Ok(moorage_domain(required(nixl, "nixl")?.0.domain())))
}

/// The agent's name and how to reach it, for a peer to connect to. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_address(
    nixl: Option<&moorage_nixl>,
    address: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give_address(address, size, || Ok(&required(nixl, "nixl")?.1))
}

/// Connects to an agent, which may be this one, by what its moorage_nixl_address gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_nixl_connect(
    nixl: Option<&moorage_nixl>,
    address: *const c_void,
    size: usize,
    rma: Option<&mut MaybeUninit<*mut moorage_rma>>,
) -> moorage_status {
    create(rma, || {
        // SAFETY: `address` has `size` bytes, and the promise in the comment above.
        let connection = unsafe { required(nixl, "nixl")?.0.connect(bytes(address, size)?) }?;
        let mut rma = moorage_rma::from(Arc::new(connection.clone()) as Arc<dyn Rma>);
        rma.1.nixl = Some(connection);
        Ok(rma)
    })
}

/// Advances our transfers, and completes the tickets of those that have ended, without waiting.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_progress(nixl: Option<&moorage_nixl>) -> moorage_status {
    guard(|| Ok(required(nixl, "nixl")?.0.progress()?))
}

/// Gives the agent the keys of `count` descriptors that the peer of a NIXL connection made, for requests
/// of your own. A key that replaces an older one waits for that peer's transfers, for ever if
/// `timeout_ms` is negative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_nixl_keys_load(
    rma: Option<&moorage_rma>,
    descriptors: *const *const moorage_descriptor,
    count: usize,
    timeout_ms: i64,
    keys: Option<&mut MaybeUninit<*mut moorage_nixl_keys>>,
) -> moorage_status {
    create(keys, || {
        let connection = required(rma, "rma")?.1.nixl.as_ref();
        let connection = connection.ok_or_else(|| invalid("the connection is not NIXL's"))?;
        // SAFETY: `descriptors` has `count` pointers, and the promise in the comment above.
        unsafe {
            let descriptors: Vec<_> =
                descriptors_at(descriptors, count)?.into_iter().cloned().collect();
            Ok(moorage_nixl_keys(connection.load(&descriptors, timeout(timeout_ms))?))
        }
    })
}

/// The peer's name in your requests, which is not the one that it gave itself. It lasts as long as the
/// handle. Null gives "".
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_keys_peer_name(keys: Option<&moorage_nixl_keys>) -> *const c_char {
    keys.map_or(c"", |keys| keys.0.peer_name()).as_ptr()
}

/// Lets the keys be replaced. Call it as soon as your requests on them have been released.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_nixl_keys_destroy(keys: Option<Box<moorage_nixl_keys>>) {
    destroy(keys);
}
