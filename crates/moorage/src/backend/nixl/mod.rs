//! NIXL, loaded at run time: a [`Domain`] and an [`Rma`](crate::region::Rma) on an agent.
//!
//! Agents exchange their [addresses](Nixl::address) once. A registration's key is its part of NIXL's
//! metadata, and travels in each descriptor, so memory that a pool adds later needs no other exchange.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use moorage::Descriptor;
//! use moorage::backend::nixl::Nixl;
//! use moorage::memory::Span;
//!
//! # fn from_peer() -> Vec<u8> { Vec::new() }
//! let nixl = Nixl::open("decode-0")?;
//! let (address, descriptor) = (from_peer(), Descriptor::from_bytes(&from_peer())?);
//! // SAFETY: the peer sent its own address and the descriptor of a loan, and the bytes are static.
//! unsafe {
//!     let window = descriptor.open(&nixl.connect(&address)?)?;
//!     window.put(Span::host(&b"hello"[..]), 0)?;
//!     window.flush(Duration::from_secs(1))?;
//! }
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! The library is `MOORAGE_NIXL_LIBRARY`, or else `libnixl_capi.so`. The manual's page on backends,
//! `docs/backends.md`, has the limits. In short:
//!
//! - One lock serialises all calls on a [`Nixl`]. Waits let go of it between rounds.
//! - NIXL wakes nobody. While a transfer that was awaited or dropped is in flight, one thread polls
//!   the agent, at first every 50 µs and at last every 2 ms. It ends when no transfer is left.
//! - NIXL has no atomic operations, and every key gives the rights to read and to write.

// `shared` has the lock and the state behind it: the `agent`, its registrations, and for each `peer` its
// keys and its `job`s. To follow one transfer, start in `rma`.
mod agent;
mod api;
mod domain;
mod job;
mod metadata;
mod peer;
mod place;
mod rma;
mod shared;
mod wire;

use std::ffi::{CString, c_void};
use std::sync::Arc;

use self::agent::Agent;
use self::domain::NixlDomain;
pub use self::rma::{NixlConnection, NixlKeys};
use self::shared::Shared;
use self::wire::AgentAddress;
use crate::error::{Error, Result};
use crate::region::Domain;

const NAME: &str = "nixl";

/// A NIXL agent. Clones share it.
///
/// What it hands out keeps the agent alive, so things may drop in any order. No drop waits for a peer.
#[derive(Clone, Debug)]
pub struct Nixl {
    domain: Arc<NixlDomain>,
}

impl Nixl {
    /// Works on your `nixl_capi_agent_t`, which has its backends already.
    ///
    /// `owner` is dropped once Moorage is done with the agent. That can be long after this value is
    /// gone, on any thread, and is never if a registration leaks. Moorage does not destroy the agent.
    ///
    /// The handle comes from `nixl_capi_create_configured_agent`. In NIXL 1.5 it points to a
    /// struct whose only member is a `nixlAgent*`, so C++ can pass the address of such a pointer,
    /// though NIXL does not promise that. The `Agent` of `nixl-sys` 1.5 keeps its handle private,
    /// and cannot be used.
    ///
    /// # Safety
    ///
    /// - The agent comes from the NIXL that this module loads, and lives as long as `owner`. It has no
    ///   other `Nixl`.
    /// - It locks itself, with `NIXL_CAPI_THREAD_SYNC_STRICT` or `_RW`, or nothing else uses it until
    ///   `owner` is dropped. NIXL's default is no locking, and Moorage may poll from a thread.
    /// - Its backend for peers is UCX, with one worker as by default. Moorage relies on how that fails.
    /// - What you register yourself does not overlap what [`domain`](Self::domain) does.
    pub unsafe fn from_raw(agent: *mut c_void, owner: impl Send + 'static) -> Result<Self> {
        if agent.is_null() {
            return Err(Error::invalid("NIXL agent", "it is null"));
        }
        // SAFETY: the contract is the caller's.
        Self::on(unsafe { Agent::borrowed(agent, Box::new(owner)) }?)
    }

    /// Makes an agent that locks itself, with the UCX backend and NIXL's progress thread. It has no
    /// listening thread. NIXL's and UCX's environment variables apply.
    pub fn open(name: &str) -> Result<Self> {
        let name = CString::new(name).ok().filter(|name| !name.is_empty());
        let refusal = || Error::invalid("name of a NIXL agent", "it is empty, or has a zero byte");
        Self::on(Agent::with_ucx(&name.ok_or_else(refusal)?)?)
    }

    fn on(agent: Agent) -> Result<Self> {
        Ok(Self { domain: Arc::new(NixlDomain(Arc::new(Shared::new(agent)?))) })
    }

    /// The `nixl_capi_agent_t`, for calls of your own within the rules of [`from_raw`](Self::from_raw).
    /// It is valid while this value lives.
    ///
    /// # Errors
    ///
    /// [`Error::Forked`] in a child process.
    pub fn as_raw(&self) -> Result<*mut c_void> {
        self.domain.0.with(|state| Ok(state.agent.handle))
    }

    /// The domain `nixl`, always the same `Arc`. It registers with all the agent's backends.
    ///
    /// Host and pinned memory is `DRAM` with the device id 0. CUDA and ROCm device memory is `VRAM` with
    /// its device's number. It refuses registrations that overlap, and the right to atomic operations.
    /// Deregistering is [`Error::Busy`] while a transfer uses the bytes as its local side.
    pub fn domain(&self) -> Arc<dyn Domain> {
        self.domain.clone()
    }

    /// The agent's name and how to reach it, for a peer's [`connect`](Self::connect). It names no
    /// memory, and never changes.
    pub fn address(&self) -> Vec<u8> {
        self.domain.0.address.to_bytes()
    }

    /// Connects to an agent, which may be this one. It does not wait for the peer's program.
    ///
    /// Connections to one agent share their keys, unless one has failed. The agent drops those keys with
    /// the last of them, but UCX keeps the endpoint, so keep the connection to a peer that you will need
    /// again. Metadata that you load yourself stays apart from all this.
    ///
    /// # Safety
    ///
    /// `address` is, byte for byte, what a peer's [`address`](Self::address) gave.
    pub unsafe fn connect(&self, address: &[u8]) -> Result<NixlConnection> {
        // SAFETY: the contract is the caller's.
        unsafe { NixlConnection::new(&self.domain.0, AgentAddress::from_bytes(address)?) }
    }

    /// Advances our transfers and completes the tickets of those that have ended, without waiting.
    /// Serving peers is the job of NIXL's progress thread.
    pub fn progress(&self) -> Result<()> {
        self.domain.0.progress()
    }
}

fn no_atomics() -> Error {
    Error::Unsupported("NIXL has no atomic operations; ask only to read and to write".into())
}
