//! UCX 1.13 or later, loaded at run time: a [`Domain`], a [`Source`] and an [`Rma`].
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use moorage::Descriptor;
//! use moorage::backend::ucx::Ucx;
//! use moorage::memory::Span;
//!
//! # fn from_peer() -> Vec<u8> { Vec::new() }
//! let ucx = Ucx::open()?;
//! let (address, descriptor) = (from_peer(), Descriptor::from_bytes(&from_peer())?);
//! // SAFETY: the peer sent its own address and the descriptor of a loan, and the bytes are static.
//! unsafe {
//!     let window = descriptor.open(&*ucx.connect(&address)?)?;
//!     window.put(Span::host(&b"hello"[..]), 0)?;
//!     window.flush(Duration::from_secs(1))?;
//! }
//! # Ok::<(), moorage::Error>(())
//! ```
//!
//! The manual's page on UCX, `docs/ucx.md`, has the settings and the limits. In short:
//!
//! - The library is `MOORAGE_UCX_LIBRARY`, or else `libucp.so.0`. Loading makes UCX patch `mmap`,
//!   so do it before starting threads. In a forked child, what the parent opened gives
//!   [`Error::Forked`].
//! - Many operations need their target to make [progress](Ucx::progress), even over a card. A
//!   [thread](UcxBuilder::progress_thread) or an [event loop](Wakeups) can do that. Without either,
//!   an awaited transfer keeps its task busy.
//! - To get memory back from a peer that may die, serve it through a [`Link`].
//! - One lock serialises all calls on a [`Ucx`]. Waits let go of it between rounds.
//! - UCX cannot cancel a transfer. If any is still in progress when the last user of a worker
//!   drops, the worker and its context leak.
//!
//! # Rights
//!
//! Every UCX key gives all rights, on a card too. A window that
//! [`Descriptor::open`](crate::Descriptor::open) made refuses what its loan does not allow, which
//! catches mistakes. Only a card checks bounds, and that the memory is still registered. Elsewhere
//! what keeps a late write harmless is its loan's ticket, so complete that only once the writer's
//! flush has succeeded.

// `worker` has the lock and the state behind it: a `context` with its mappings, `peers` with a
// `peer` for each endpoint, the `keys` of the windows, and the slots for `staging`. To follow one
// operation, start in `rma`, and for a list in `lists`. `links` has one more UCP worker for each
// `link`, and `alarm` lets a driver sleep on all of them.
mod alarm;
mod api;
mod builder;
mod caches;
mod context;
mod domain;
mod handle;
mod keys;
mod link;
mod links;
mod lists;
mod locked;
mod network;
mod outcome;
mod peer;
mod peers;
mod process;
mod progress_thread;
mod refusal;
mod requests;
mod resets;
mod rma;
mod settings;
mod signals;
mod source;
mod staging;
mod table;
mod unpacked;
mod wakeups;
mod worker;

use std::ffi::c_void;
use std::sync::Arc;

use self::api::Api;
pub use self::builder::UcxBuilder;
use self::context::Context;
use self::domain::UcxDomain;
pub use self::domain::UcxRegistration;
pub use self::link::Link;
use self::rma::Connection;
use self::source::UcxSource;
pub use self::wakeups::Wakeups;
use self::worker::Worker;
use crate::error::{Error, Result};
use crate::memory::Source;
use crate::region::{Access, Domain, Rma};

const NAME: &str = "ucx";

/// A UCX context with one worker. Clones share both.
///
/// What it hands out keeps them alive, so things may drop in any order. No drop waits for a peer.
#[derive(Clone, Debug)]
pub struct Ucx {
    domain: Arc<UcxDomain>,
    source: Arc<UcxSource>,
}

impl Ucx {
    /// The version of the library, such as `1.22.0`, or [`Error::Unavailable`] with what was tried.
    ///
    /// It loads the library, but makes no context, opens no device and starts no thread.
    pub fn version() -> Result<String> {
        Api::get().map(Api::release)
    }

    /// Makes a context and a worker, set up by the `UCX_*` environment variables. It blocks while
    /// UCX opens its transports.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`], with the reason, if the library is missing or too old, or cannot start
    /// with the transports and the devices that `UCX_TLS` and `UCX_NET_DEVICES` name.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// Starts to describe a worker that has a progress thread or wakeups, or that detects dead peers.
    pub fn builder() -> UcxBuilder {
        UcxBuilder::default()
    }

    /// Makes a worker on your `ucp_context_h`, so that registrations serve your own workers too.
    ///
    /// `owner` is dropped once Moorage is done with the context, which can be long after this
    /// value is gone, and is never if a registration leaks. Moorage does not clean the context up.
    /// The context keeps your settings, so with UCX's registration cache on, a key may outlive its
    /// registration while another of the same pages lives.
    ///
    /// # Safety
    ///
    /// - The context comes from the library that this module loads, and lives as long as `owner`.
    /// - It has `UCP_FEATURE_RMA`, and `UCP_FEATURE_AMO64` or `UCP_FEATURE_AMO32` if windows are to
    ///   do atomics of that width.
    /// - It was made with `mt_workers_shared`, or nothing else uses it or its workers during a call
    ///   to, or a drop of, anything that comes from this value.
    pub unsafe fn from_raw(context: *mut c_void, owner: impl Send + 'static) -> Result<Self> {
        if context.is_null() {
            return Err(Error::invalid("UCX context", "it is null"));
        }
        // SAFETY: the contract is the caller's.
        let context = unsafe { Context::borrowed(Api::get()?, context.cast(), Box::new(owner)) };
        Self::on(context, &Self::builder())
    }

    fn on(context: Context, options: &UcxBuilder) -> Result<Self> {
        let domain = Arc::new(UcxDomain(Arc::new(Worker::new(context, options)?)));
        let source = Arc::new(UcxSource { domain: domain.clone(), access: Access::LOCAL });
        Ok(Self { domain, source })
    }

    /// The domain `ucx`, always the same `Arc`. Its registrations are [`UcxRegistration`]s.
    ///
    /// It supports host memory, and CUDA and ROCm memory if UCX found the driver. Deregistering is
    /// [`Error::Busy`] while an unflushed put or get uses the bytes as its local side, and no other
    /// registration has them.
    ///
    /// It [allows overlap](Domain::allows_overlap) unless the context is yours, has a registration
    /// cache or has found a GPU.
    pub fn domain(&self) -> Arc<dyn Domain> {
        self.domain.clone()
    }

    /// Zeroed host memory that UCX allocates, and that comes registered with
    /// [`domain`](Self::domain) for local access. An alignment above a page costs that much address
    /// space again.
    pub fn source(&self) -> Arc<dyn Source> {
        self.source.clone()
    }

    /// As [`source`](Self::source), but registered with remote rights. Peers on this machine reach
    /// such memory without our help.
    ///
    /// # Safety
    ///
    /// A peer that has a key can reach the whole allocation at any time, and with
    /// [all rights](self#rights) whatever `access` says. Peers must keep off bytes that this
    /// process uses.
    pub unsafe fn exposed_source(&self, access: Access) -> Arc<dyn Source> {
        Arc::new(UcxSource { domain: self.domain.clone(), access })
    }

    /// The worker's address in UCX's own format, for a peer's [`connect`](Self::connect).
    pub fn address(&self) -> Vec<u8> {
        self.domain.0.address.to_vec()
    }

    /// Connects to a worker, which may be this one. It does not wait for the peer's program, but
    /// over TCP it blocks until the peer's kernel answers.
    ///
    /// Connections to one address share an endpoint, so a flush covers all windows on that peer.
    /// One that has failed is not used again. If it had unflushed transfers and no call has
    /// returned its failure, this call does, once. Keep the connection to a peer that you will need
    /// again: only a few unused endpoints stay open.
    ///
    /// # Safety
    ///
    /// `address` is, byte for byte, the address of a UCX worker. UCX does not check it.
    pub unsafe fn connect(&self, address: &[u8]) -> Result<Arc<dyn Rma>> {
        // SAFETY: the contract is the caller's.
        Ok(Arc::new(unsafe { Connection::new(&self.domain.0, address) }?))
    }

    /// Makes a worker for one peer, which can be [disconnected](Link::disconnect). Other calls wait
    /// while UCX opens its transports, and each link adds to the cost of progress.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] without [`detect_dead_peers`](UcxBuilder::detect_dead_peers).
    pub fn link(&self) -> Result<Link> {
        Link::new(&self.domain.0)
    }

    /// A file descriptor by which an event loop drives this worker and its links.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] unless it was opened with [`wakeups`](UcxBuilder::wakeups).
    pub fn wakeups(&self) -> Result<Wakeups> {
        Wakeups::new(&self.domain.0)
    }

    /// Serves peers and advances our own transfers, on links too, without waiting for either.
    pub fn progress(&self) -> Result<()> {
        self.domain.0.progress()
    }
}
