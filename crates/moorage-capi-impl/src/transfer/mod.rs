//! Connections to peers, and transfers of whole lists over them.

pub mod callbacks;
pub mod nixl;
pub mod transport;
pub mod ucx;
pub mod window;

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Wake, Waker};

use moorage::Ticket;
use moorage::backend::nixl::NixlConnection;
use moorage::region::{Direction, Rma, Transfer};

use crate::arguments::{Context, array, create, give, lock, required, timeout};
use crate::descriptor::list::moorage_list_descriptor;
use crate::loan::moorage_ticket;
use crate::region::memory::moorage_span;
use crate::status::{Outcome, destroy, guard, moorage_status};

/// A one-sided connection to one peer, which may be this process.
#[derive(Debug)]
pub struct moorage_rma(pub(crate) Arc<dyn Rma>, Extras);

/// What a connection's handle has besides the connection.
#[derive(Debug)]
struct Extras {
    domain_name: CString,
    /// The same connection, if it is NIXL's.
    nixl: Option<NixlConnection>,
}

impl From<Arc<dyn Rma>> for moorage_rma {
    fn from(rma: Arc<dyn Rma>) -> Self {
        let domain_name = CString::new(rma.domain_name()).unwrap_or_default();
        Self(rma, Extras { domain_name, nixl: None })
    }
}

/// A get or a put of many ranges that has been started.
#[derive(Debug)]
pub struct moorage_transfer(pub(crate) Transfer);

/// The address for a peer to connect to, which a handle keeps so that C can borrow it.
type KeptAddress = Vec<u8>;

/// Runs the body of a function that gives the address for a peer to connect to.
fn give_address<'a>(
    address: Option<&mut MaybeUninit<*const c_void>>,
    size: Option<&mut MaybeUninit<usize>>,
    find: impl FnOnce() -> Outcome<&'a [u8]>,
) -> moorage_status {
    give(address, || {
        let address = find()?;
        required(size, "size")?.write(address.len());
        Ok(address.as_ptr().cast())
    })
}

/// The header lets any thread use a handle, and several at once.
const _: fn() = || {
    fn for_any_thread<T: Send + Sync>() {}
    for_any_thread::<(moorage_rma, moorage_transfer, window::moorage_window)>();
    for_any_thread::<(ucx::moorage_ucx, ucx::moorage_link, ucx::moorage_wakeups)>();
    for_any_thread::<(nixl::moorage_nixl, nixl::moorage_nixl_keys, transport::moorage_transport)>();
};

/// The name of the domain whose keys it takes. It lasts as long as the handle. Null gives "".
#[unsafe(no_mangle)]
pub extern "C" fn moorage_rma_domain_name(rma: Option<&moorage_rma>) -> *const c_char {
    rma.map_or(c"".as_ptr(), |rma| rma.1.domain_name.as_ptr())
}

/// Lets the transport work without blocking. Some serve peers only inside this call.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_rma_progress(rma: Option<&moorage_rma>) -> moorage_status {
    guard(|| Ok(required(rma, "rma")?.0.progress()?))
}

/// Waits until the connection is set up, for ever if `timeout_ms` is negative. The peer may have to
/// make progress. Without this call, the first operation does that.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_rma_establish(
    rma: Option<&moorage_rma>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| Ok(required(rma, "rma")?.0.establish(timeout(timeout_ms))?))
}

/// Ends a connection's handle. Its windows and transfers go on.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_rma_destroy(rma: Option<Box<moorage_rma>>) {
    destroy(rma);
}

/// The arguments are as `moorage_rma_get` asks.
unsafe fn start(
    direction: Direction,
    rma: Option<&moorage_rma>,
    list: Option<&moorage_list_descriptor>,
    (local, count): (*const moorage_span, usize),
    ticket: Option<&mut Option<Box<moorage_ticket>>>,
) -> Outcome<moorage_transfer> {
    let (rma, list) = (required(rma, "rma")?, required(list, "list")?);
    // SAFETY: `local` has `count` elements.
    let local = unsafe { array(local, count, "local") }?;
    let local = local.iter().map(moorage_span::checked).collect::<Outcome<Vec<_>>>()?;
    list.0.check_transfer(direction, &local, rma.0.domain_name())?;
    let ticket = match ticket {
        Some(place) => required(place.take(), "*ticket")?.0,
        None => Ticket::new().0,
    };
    // SAFETY: the caller's promise.
    Ok(moorage_transfer(unsafe { list.0.transfer(direction, &local, &*rma.0, ticket) }?))
}

/// Starts to read each entry of `list` into the span at its place in `local`, which is as long. The
/// peer of `rma` must have made the list, and its loan must last until the transfer ends.
///
/// Leave the spans alone until the transfer has succeeded, or `*ticket` is completed. `ticket` may be
/// null. The transport takes `*ticket`, such as that of a loan of the spans, and sets it to null. It
/// completes it once it has finished with them, even if this call or the transfer fails. If the
/// arguments are refused, `*ticket` is still yours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_rma_get(
    rma: Option<&moorage_rma>,
    list: Option<&moorage_list_descriptor>,
    local: *const moorage_span,
    count: usize,
    ticket: Option<&mut Option<Box<moorage_ticket>>>,
    transfer: Option<&mut MaybeUninit<*mut moorage_transfer>>,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    create(transfer, || unsafe { start(Direction::Get, rma, list, (local, count), ticket) })
}

/// As moorage_rma_get, but writes each span to its entry. The spans may be read meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_rma_put(
    rma: Option<&moorage_rma>,
    list: Option<&moorage_list_descriptor>,
    local: *const moorage_span,
    count: usize,
    ticket: Option<&mut Option<Box<moorage_ticket>>>,
    transfer: Option<&mut MaybeUninit<*mut moorage_transfer>>,
) -> moorage_status {
    // SAFETY: the promise of `moorage_rma_get`.
    create(transfer, || unsafe { start(Direction::Put, rma, list, (local, count), ticket) })
}

/// Whether it is complete on both sides. It lets the transport work, and does not block.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transfer_poll(
    transfer: Option<&moorage_transfer>,
    is_complete: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(is_complete, || Ok(Transfer::poll(&required(transfer, "transfer")?.0)?))
}

/// Waits until it is complete on both sides: not at all with 0, and for ever if negative. After
/// MOORAGE_TIMEOUT it is still in flight.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transfer_wait(
    transfer: Option<&moorage_transfer>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| Ok(required(transfer, "transfer")?.0.wait_timeout(timeout(timeout_ms))?))
}

/// Calls back once: when it is woken, or else when the transport lets go of it.
struct WakeOnce(Mutex<Option<(unsafe extern "C" fn(*mut c_void), Context)>>);

impl WakeOnce {
    fn call(&self) {
        let callback = lock(&self.0).take();
        // SAFETY: the user's own callback, with its context.
        callback.inspect(|(wake, context)| unsafe { wake(context.get()) });
    }
}

impl Wake for WakeOnce {
    fn wake(self: Arc<Self>) {
        self.call();
    }
}

impl Drop for WakeOnce {
    fn drop(&mut self) {
        self.call();
    }
}

/// As moorage_transfer_poll, for an event loop. If it succeeds and the transfer is not complete, `wake`
/// is called exactly once, when it is worth polling again. That may be before this returns, or after
/// the transfer is destroyed, so keep `context` until then. `wake` must not block or call Moorage.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_transfer_poll_or_wake(
    transfer: Option<&mut moorage_transfer>,
    wake: Option<unsafe extern "C" fn(context: *mut c_void)>,
    context: *mut c_void,
    is_complete: Option<&mut MaybeUninit<bool>>,
) -> moorage_status {
    give(is_complete, || {
        let transfer = Pin::new(&mut required(transfer, "transfer")?.0);
        let once = Arc::new(WakeOnce(Some((required(wake, "wake")?, Context(context))).into()));
        let waker = Waker::from(Arc::clone(&once));
        match transfer.poll(&mut std::task::Context::from_waker(&waker)) {
            Poll::Pending => Ok(false),
            Poll::Ready(outcome) => {
                lock(&once.0).take();
                Ok(outcome.map(|()| true)?)
            }
        }
    })
}

/// Ends a transfer's handle. It does not block, and the transfer goes on.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_transfer_destroy(transfer: Option<Box<moorage_transfer>>) {
    destroy(transfer);
}
