//! Windows: ranges of a peer's memory, or of this process's, that a transport reaches.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::Address;
use moorage::memory::Span;
use moorage::region::{Atomic, Loopback, Width, Window};

use super::moorage_rma;
use crate::arguments::{create, give, required, timeout};
use crate::descriptor::moorage_descriptor;
use crate::domain::{access_of, moorage_domain};
use crate::heap::atomics::{
    MOORAGE_ATOMIC_ADD, MOORAGE_ATOMIC_AND, MOORAGE_ATOMIC_FETCH, MOORAGE_ATOMIC_OR,
    MOORAGE_ATOMIC_SET, MOORAGE_ATOMIC_SWAP, MOORAGE_ATOMIC_XOR,
};
use crate::region::memory::moorage_span;
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// A range of a peer's memory, with its key unpacked. Offsets count from its start. It refuses what is
/// out of its bounds or beyond its rights.
#[derive(Debug)]
pub struct moorage_window(Reach);

#[derive(Debug)]
enum Reach {
    Peer(Box<dyn Window>),
    Own(Box<Loopback>),
    /// A range of no bytes, which has no key to unpack.
    Nothing,
}

impl moorage_window {
    fn unless_empty(&self) -> Option<&dyn Window> {
        match &self.0 {
            Reach::Peer(window) => Some(&**window),
            Reach::Own(loopback) => Some(loopback.window()),
            Reach::Nothing => None,
        }
    }

    fn with_bytes(&self) -> Outcome<&dyn Window> {
        self.unless_empty().ok_or_else(|| invalid("the window has no bytes"))
    }
}

/// Runs the body of a put or a get.
fn copy(
    window: Option<&moorage_window>,
    local: Option<&moorage_span>,
    offset: usize,
    start: impl FnOnce(&dyn Window, Span) -> moorage::Result<()>,
) -> moorage_status {
    guard(|| {
        let (window, local) = (required(window, "window")?, required(local, "local")?.checked()?);
        if (local.len, offset) == (0, 0) && window.unless_empty().is_none() {
            return Ok(());
        }
        Ok(start(window.with_bytes()?, local)?)
    })
}

/// Unpacks the descriptor's key for `rma`. The peer at the other end must have made the descriptor: a
/// transport trusts its keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_open(
    rma: Option<&moorage_rma>,
    descriptor: Option<&moorage_descriptor>,
    window: Option<&mut MaybeUninit<*mut moorage_window>>,
) -> moorage_status {
    create(window, || {
        let (rma, descriptor) = (required(rma, "rma")?, &required(descriptor, "descriptor")?.0);
        if descriptor.is_empty() {
            return Ok(moorage_window(Reach::Nothing));
        }
        // SAFETY: the promise in the comment above.
        Ok(moorage_window(Reach::Peer(unsafe { descriptor.open(&*rma.0) }?)))
    })
}

/// Registers your own memory with `domain` for MOORAGE_ACCESS rights, and opens it through `rma`, which
/// connects this process to that domain. A transport can then copy what the CPU cannot reach. Keep the
/// memory mapped until the window is destroyed, which closes the key and then deregisters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_loopback(
    rma: Option<&moorage_rma>,
    domain: Option<&moorage_domain>,
    span: Option<&moorage_span>,
    access: u32,
    window: Option<&mut MaybeUninit<*mut moorage_window>>,
) -> moorage_status {
    create(window, || {
        let (rma, domain) = (required(rma, "rma")?, Arc::clone(&required(domain, "domain")?.0));
        let (span, access) = (required(span, "span")?.checked()?, access_of(access)?);
        if span.len == 0 {
            return Ok(moorage_window(Reach::Nothing));
        }
        // SAFETY: the promise in the comment above.
        let loopback = unsafe { Loopback::new(span, domain, &*rma.0, access) }?;
        Ok(moorage_window(Reach::Own(loopback.into())))
    })
}

/// Starts writing `local` to `offset`. Keep its bytes unwritten, and the peer's loan out, until a flush
/// succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_put(
    window: Option<&moorage_window>,
    local: Option<&moorage_span>,
    offset: usize,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    copy(window, local, offset, |window, local| unsafe { window.put(local, offset) })
}

/// Starts reading from `offset` into `local`. Keep its bytes untouched, and the peer's loan out, until
/// a flush succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_get(
    window: Option<&moorage_window>,
    local: Option<&moorage_span>,
    offset: usize,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    copy(window, local, offset, |window, local| unsafe { window.get(local, offset) })
}

/// Adds to a word whose address is a multiple of 8, and gives what it held. A negative `timeout_ms`
/// waits for ever. After MOORAGE_TIMEOUT it may still happen.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_fetch_add(
    window: Option<&moorage_window>,
    offset: usize,
    value: u64,
    timeout_ms: i64,
    before: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(before, || {
        let window = required(window, "window")?.with_bytes()?;
        // SAFETY: the peer's loan allows it, as the header asks.
        Ok(unsafe { window.fetch_add(offset, value, timeout(timeout_ms)) }?)
    })
}

/// As moorage_window_fetch_add, but replaces the word with `value` if it holds `expected`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_compare_swap(
    window: Option<&moorage_window>,
    offset: usize,
    expected: u64,
    value: u64,
    timeout_ms: i64,
    before: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(before, || {
        let window = required(window, "window")?.with_bytes()?;
        // SAFETY: the peer's loan allows it, as the header asks.
        Ok(unsafe { window.compare_swap(offset, expected, value, timeout(timeout_ms)) }?)
    })
}

/// `word_size` and `value` are as `moorage_window_atomic` takes them.
fn width_of(word_size: usize, value: u64) -> Outcome<Width> {
    match word_size {
        8 => Ok(Width::Bits64),
        4 if u32::try_from(value).is_ok() => Ok(Width::Bits32),
        4 => Err(invalid(format!("{value:#x} does not fit in a word of 4 bytes"))),
        _ => Err(invalid(format!("a word has 4 or 8 bytes, not {word_size}"))),
    }
}

/// As moorage_window_fetch_add, for any MOORAGE_ATOMIC on a word of 4 or 8 bytes. `value` must fit in it,
/// so cast a negative one to the unsigned type first. A connection of callbacks has only words of 8.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_atomic(
    window: Option<&moorage_window>,
    offset: usize,
    word_size: usize,
    operation: u32,
    value: u64,
    timeout_ms: i64,
    before: Option<&mut MaybeUninit<u64>>,
) -> moorage_status {
    give(before, || {
        let (window, width) =
            (required(window, "window")?.with_bytes()?, width_of(word_size, value)?);
        let operation = match operation {
            MOORAGE_ATOMIC_SET | MOORAGE_ATOMIC_SWAP => Atomic::Swap(value),
            MOORAGE_ATOMIC_ADD => Atomic::Add(value),
            MOORAGE_ATOMIC_FETCH => Atomic::Fetch,
            MOORAGE_ATOMIC_AND => Atomic::And(value),
            MOORAGE_ATOMIC_OR => Atomic::Or(value),
            MOORAGE_ATOMIC_XOR => Atomic::Xor(value),
            _ => return Err(invalid(format!("{operation} is no MOORAGE_ATOMIC"))),
        };
        // SAFETY: the peer's loan allows it, as the header asks.
        Ok(unsafe { window.atomic(offset, width, operation, timeout(timeout_ms)) }?)
    })
}

/// As moorage_window_compare_swap, for a word of 4 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_window_compare_swap_u32(
    window: Option<&moorage_window>,
    offset: usize,
    expected: u32,
    value: u32,
    timeout_ms: i64,
    before: Option<&mut MaybeUninit<u32>>,
) -> moorage_status {
    give(before, || {
        let window = required(window, "window")?.with_bytes()?;
        let swap = Atomic::CompareSwap { expected: expected.into(), new: value.into() };
        // SAFETY: the peer's loan allows it, as the header asks.
        Ok(unsafe { window.atomic(offset, Width::Bits32, swap, timeout(timeout_ms)) }? as u32)
    })
}

/// Waits until all that was started is complete on both sides, for ever if `timeout_ms` is negative.
/// After MOORAGE_TIMEOUT it is still in flight.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_window_flush(
    window: Option<&moorage_window>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| {
        let window = required(window, "window")?.unless_empty();
        Ok(window.map_or(Ok(()), |window| window.flush(timeout(timeout_ms)))?)
    })
}

/// Where loads and stores reach the range from this process, or null if they do not. Nothing checks
/// their rights.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_window_mapped(window: Option<&moorage_window>) -> *mut c_void {
    let mapped = window.and_then(moorage_window::unless_empty).and_then(Window::mapped);
    mapped.map_or(std::ptr::null_mut(), Address::as_ptr)
}

/// Ends a window. It waits for nothing, so flush first.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_window_destroy(window: Option<Box<moorage_window>>) {
    destroy(window);
}
