//! UCX: its worker, its links to peers that may die, and driving both from an event loop.

use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::time::Duration;

use moorage::Access;
use moorage::backend::ucx::{Link, Ucx, UcxBuilder, Wakeups};

use super::{KeptAddress, give_address, moorage_rma};
use crate::arguments::{bytes, create, give, read_versioned, required, timeout};
use crate::device::moorage_source;
use crate::domain::{access_of, moorage_domain};
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// Start a thread that serves peers while the program computes. It ends with the worker.
pub const MOORAGE_UCX_PROGRESS_THREAD: u64 = 1;
/// Let your own event loop drive the worker, through moorage_wakeups_create.
pub const MOORAGE_UCX_WAKEUPS: u64 = 2;
/// Have UCX watch each peer, as links need. Workers that connect to each other must agree on it. From
/// UCX 1.16 on it rules out atomics.
pub const MOORAGE_UCX_DETECT_DEAD_PEERS: u64 = 4;
/// That, and keep UCX from aborting the process when a TCP peer dies while it is being answered. This
/// is a hook that stays for the life of the process. Install it before other threads use UCX.
pub const MOORAGE_UCX_SURVIVE_TCP_RESETS: u64 = 8;

/// A UCX context with one worker. One lock serialises all calls on it.
#[derive(Debug)]
pub struct moorage_ucx(pub(crate) Ucx, KeptAddress);

/// A UCX worker that serves one peer, and can be cut off from it with proof.
#[derive(Debug)]
pub struct moorage_link(Link, KeptAddress);

/// A file descriptor by which an event loop drives a UCX worker and its links.
#[derive(Debug)]
pub struct moorage_wakeups(Wakeups);

/// A worker's options, beside UCX's own UCX_* environment variables.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_ucx_options {
    /// sizeof(moorage_ucx_options).
    pub struct_size: usize,
    /// MOORAGE_UCX flags, combined with |.
    pub flags: u64,
    /// The longest that the progress thread sleeps, in microseconds. The default is 100 ms. If it is
    /// negative the thread never sleeps, and takes a core.
    pub progress_pause_us: i64,
}

impl moorage_ucx_options {
    fn builder(&self) -> Outcome<UcxBuilder> {
        let Self { flags, progress_pause_us, .. } = *self;
        if flags >= 2 * MOORAGE_UCX_SURVIVE_TCP_RESETS {
            return Err(invalid(format!("{flags} is no combination of MOORAGE_UCX flags")));
        }
        let mut builder = Ucx::builder();
        if flags & MOORAGE_UCX_PROGRESS_THREAD != 0 {
            builder = builder.progress_thread(match progress_pause_us {
                0 => Duration::from_millis(100),
                pause => pause.try_into().map_or(Duration::ZERO, Duration::from_micros),
            });
        } else if progress_pause_us != 0 {
            return Err(invalid("progress_pause_us needs MOORAGE_UCX_PROGRESS_THREAD"));
        }
        if flags & MOORAGE_UCX_WAKEUPS != 0 {
            builder = builder.wakeups();
        }
        if flags & MOORAGE_UCX_DETECT_DEAD_PEERS != 0 {
            builder = builder.detect_dead_peers();
        }
        if flags & MOORAGE_UCX_SURVIVE_TCP_RESETS != 0 {
            builder = builder.survive_tcp_resets();
        }
        Ok(builder)
    }
}

impl From<Ucx> for moorage_ucx {
    fn from(ucx: Ucx) -> Self {
        let address = ucx.address();
        Self(ucx, address)
    }
}

/// Loads UCX, and gives its version, such as "1.22.0", for the life of the process. Loading makes UCX
/// patch mmap, so call this or moorage_ucx_open before you start threads.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ucx_version(
    version: Option<&mut MaybeUninit<*const c_char>>,
) -> moorage_status {
    static VERSION: OnceLock<CString> = OnceLock::new();
    give(version, || {
        let loaded = Ucx::version()?;
        Ok(VERSION.get_or_init(|| CString::new(loaded).unwrap_or_default()).as_ptr())
    })
}

/// Makes a context and a worker. It blocks while UCX opens its transports. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_ucx_open(
    options: *const moorage_ucx_options,
    ucx: Option<&mut MaybeUninit<*mut moorage_ucx>>,
) -> moorage_status {
    // SAFETY: `options` is null or has the size that it states.
    create(ucx, || Ok(unsafe { read_versioned(options) }?.builder()?.open()?.into()))
}

/// Makes a worker on your ucp_context_h, so that registrations serve your own workers too. The context
/// is as for moorage_domain_ucx, and needs UCP_FEATURE_AMO32 and _AMO64 for atomics of those widths. Keep
/// it until all that came from this handle has ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_ucx_wrap(
    context: *mut c_void,
    ucx: Option<&mut MaybeUninit<*mut moorage_ucx>>,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    create(ucx, || Ok(unsafe { Ucx::from_raw(context, ()) }?.into()))
}

/// Ends a worker's handle. It waits for no peer.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ucx_destroy(ucx: Option<Box<moorage_ucx>>) {
    destroy(ucx);
}

/// Its domain, "ucx". Each call gives a new handle to the same one.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ucx_domain(
    ucx: Option<&moorage_ucx>,
    domain: Option<&mut MaybeUninit<*mut moorage_domain>>,
) -> moorage_status {
    create(domain, || Ok(moorage_domain(required(ucx, "ucx")?.0.domain())))
}

/// Zeroed host memory that UCX allocates, and that comes registered with its domain for MOORAGE_ACCESS
/// rights. Peers on this machine reach it without our help. Every UCX key gives all rights to a whole
/// allocation, so peers must touch only what is on loan to them.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ucx_source(
    ucx: Option<&moorage_ucx>,
    access: u32,
    source: Option<&mut MaybeUninit<*mut moorage_source>>,
) -> moorage_status {
    create(source, || {
        let ucx = &required(ucx, "ucx")?.0;
        Ok(moorage_source(match access_of(access)? {
            Access::LOCAL => ucx.source(),
            // SAFETY: the promise in the comment above.
            access => unsafe { ucx.exposed_source(access) },
        }))
    })
}

/// The worker's address in UCX's own format, for a peer to connect to. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ucx_address(
    ucx: Option<&moorage_ucx>,
    address: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give_address(address, size, || Ok(&required(ucx, "ucx")?.1))
}

/// Connects to a worker, which may be this one. `address` must be a worker's, byte for byte: UCX does
/// not check it. Connections to one address share an endpoint, so a flush covers all their windows.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_ucx_connect(
    ucx: Option<&moorage_ucx>,
    address: *const c_void,
    size: usize,
    rma: Option<&mut MaybeUninit<*mut moorage_rma>>,
) -> moorage_status {
    // SAFETY: `address` has `size` bytes, and the promise in the comment above.
    create(rma, || Ok(unsafe { required(ucx, "ucx")?.0.connect(bytes(address, size)?) }?.into()))
}

/// Serves peers and advances our own transfers, on links too, without waiting for either.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_ucx_progress(ucx: Option<&moorage_ucx>) -> moorage_status {
    guard(|| Ok(required(ucx, "ucx")?.0.progress()?))
}

/// Makes a worker for one peer, on the same registrations. It needs MOORAGE_UCX_DETECT_DEAD_PEERS. Both
/// sides make one, swap addresses and connect.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_link_create(
    ucx: Option<&moorage_ucx>,
    link: Option<&mut MaybeUninit<*mut moorage_link>>,
) -> moorage_status {
    create(link, || {
        let link = required(ucx, "ucx")?.0.link()?;
        let address = link.address();
        Ok(moorage_link(link, address))
    })
}

/// What the peer's link connects to. Give it to one peer only. It lasts as long as the handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_link_address(
    link: Option<&moorage_link>,
    address: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give_address(address, size, || Ok(&required(link, "link")?.1))
}

/// Connects, once, to the link of the one process that is given this link's address. Call it even if
/// you only lend, since it tells the link whose end to watch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_link_connect(
    link: Option<&moorage_link>,
    address: *const c_void,
    size: usize,
    rma: Option<&mut MaybeUninit<*mut moorage_rma>>,
) -> moorage_status {
    // SAFETY: `address` has `size` bytes, and the promise in the comment above.
    create(rma, || Ok(unsafe { required(link, "link")?.0.connect(bytes(address, size)?) }?.into()))
}

/// Cuts the peer off. After MOORAGE_OK, neither it nor anything that it has sent touches our memory
/// through this link, so its tickets may be recalled.
///
/// A peer on this machine may have mapped our memory, so this waits for its process to end, unless
/// UCX_TLS names only network transports. A negative `timeout_ms` waits for ever. After MOORAGE_TIMEOUT,
/// or MOORAGE_UNSUPPORTED where that end cannot be seen, the link works as before.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_link_disconnect(
    link: Option<&moorage_link>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| Ok(required(link, "link")?.0.disconnect(timeout(timeout_ms))?))
}

/// Ends a link's handle, which proves nothing about the peer.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_link_destroy(link: Option<Box<moorage_link>>) {
    destroy(link);
}

/// Hands the worker's progress to your event loop. It needs MOORAGE_UCX_WAKEUPS.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_wakeups_create(
    ucx: Option<&moorage_ucx>,
    wakeups: Option<&mut MaybeUninit<*mut moorage_wakeups>>,
) -> moorage_status {
    create(wakeups, || Ok(moorage_wakeups(required(ucx, "ucx")?.0.wakeups()?)))
}

/// Becomes readable when the worker needs moorage_wakeups_serve. It suits poll and edge-triggered epoll.
/// Never read from it or close it. Null gives -1.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_wakeups_fd(wakeups: Option<&moorage_wakeups>) -> c_int {
    wakeups.map_or(-1, |wakeups| wakeups.0.as_raw_fd())
}

/// Makes a bounded amount of progress, and sees to it that the descriptor becomes readable when there is
/// more to do. It never waits for a peer.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_wakeups_serve(wakeups: Option<&moorage_wakeups>) -> moorage_status {
    guard(|| Ok(required(wakeups, "wakeups")?.0.serve()?))
}

/// Closes the descriptor. Call it when the loop ends, since transfers count on the loop until then.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_wakeups_destroy(wakeups: Option<Box<moorage_wakeups>>) {
    destroy(wakeups);
}
