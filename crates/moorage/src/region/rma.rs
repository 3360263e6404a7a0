//! What a transport implements to reach a peer's registered memory.

use std::fmt::Debug;
use std::time::Duration;

use super::{Atomic, Completion, Direction, ListDescriptor, Width, window_transfer};
use crate::error::{Error, Result};
use crate::memory::{Address, RemoteAddress, Span};
use crate::stream::Ticket;

/// A one-sided connection to one peer, which may be this process.
///
/// # Safety
///
/// Its windows keep the promises of [`Window`].
pub unsafe trait Rma: Send + Sync + Debug {
    /// The name of the [`Domain`](super::Domain) whose keys it takes.
    fn domain_name(&self) -> &str;

    /// Unpacks a key, to reach `len` bytes at `address`.
    ///
    /// # Safety
    ///
    /// The key is one that the peer's domain made for a span that holds those bytes.
    unsafe fn open(
        &self,
        key: &[u8],
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>>;

    /// As [`open`](Self::open), for a key whose [generation](super::Descriptor::generation) is known,
    /// so that a transport may keep it unpacked.
    ///
    /// # Safety
    ///
    /// As for `open`, and the peer gave that generation with the key.
    unsafe fn open_cached(
        &self,
        key: &[u8],
        generation: u64,
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        let _ = generation;
        // SAFETY: the caller's promise.
        unsafe { self.open(key, address, len) }
    }

    /// Lets the transport work without blocking. Some serve peers only inside this call.
    fn progress(&self) -> Result<()> {
        Ok(())
    }

    /// Waits until the connection is set up, for which the peer may have to make progress. Without
    /// this the first operation does that. After a timeout it can be called again.
    fn establish(&self, timeout: Duration) -> Result<()> {
        let _ = timeout;
        Ok(())
    }

    /// Starts to move each entry of `list` from or to the span at its place in `local`.
    ///
    /// It completes `ticket` once it has finished with those spans, whether or not the transfer
    /// succeeds, and whatever becomes of the result. Where it can never know that, it drops the ticket.
    ///
    /// The default opens a window for each group, starts an operation for each entry, and then
    /// [flushes](Window::flush) each window until that succeeds, or has failed twice. So override it if
    /// a flush also waits for other windows, or makes no progress with a timeout of zero.
    ///
    /// # Safety
    ///
    /// As for [`ListDescriptor::transfer`], which has checked the rights, the lengths and that each
    /// group with bytes has a key.
    unsafe fn transfer(
        &self,
        direction: Direction,
        list: &ListDescriptor,
        local: &[Span],
        ticket: Ticket,
    ) -> Result<Box<dyn Completion>> {
        // SAFETY: the contract is the same.
        unsafe { window_transfer::start(self, direction, list, local, ticket) }
    }
}

/// A range of a peer's memory, with its key unpacked. Dropping it does not talk to the peer.
///
/// Offsets count from the start of the range. Going out of bounds is an error, and so is an
/// atomic operation at an address that is not a multiple of its word's size.
///
/// # Safety
///
/// It touches only the local spans that it is given, and none after a successful
/// [`flush`](Self::flush) that began later.
pub unsafe trait Window: Send + Sync + Debug {
    /// Starts writing `local` to the peer.
    ///
    /// # Safety
    ///
    /// `local` stays valid and unwritten, and the peer allows the write, until a flush succeeds.
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()>;

    /// Starts reading from the peer into `local`.
    ///
    /// # Safety
    ///
    /// `local` stays valid and untouched, and the peer allows the read, until a flush succeeds.
    unsafe fn get(&self, local: Span, offset: usize) -> Result<()>;

    /// Adds to a word, and returns what it held. After a timeout it may still happen.
    ///
    /// # Safety
    ///
    /// The peer allows it.
    unsafe fn fetch_add(&self, offset: usize, value: u64, timeout: Duration) -> Result<u64>;

    /// Replaces a word if it holds `expected`, and returns what it held. After a timeout it may
    /// still happen.
    ///
    /// # Safety
    ///
    /// The peer allows it.
    unsafe fn compare_swap(
        &self,
        offset: usize,
        expected: u64,
        new: u64,
        timeout: Duration,
    ) -> Result<u64>;

    /// Changes a word of either width, and returns what it held. After a timeout it may still happen.
    ///
    /// The default builds those of 64 bits from [`fetch_add`](Self::fetch_add) and
    /// [`compare_swap`](Self::compare_swap), and gives [`Error::Unsupported`] for the others.
    ///
    /// # Safety
    ///
    /// The peer allows it.
    unsafe fn atomic(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        timeout: Duration,
    ) -> Result<u64> {
        // SAFETY: the caller's promise.
        operation.emulate(timeout, |step| unsafe {
            match (width, step) {
                (Width::Bits64, Atomic::Add(value)) => self.fetch_add(offset, value, timeout),
                (Width::Bits64, Atomic::CompareSwap { expected, new }) => {
                    self.compare_swap(offset, expected, new, timeout)
                }
                _ => Err(Error::Unsupported("this transport has no atomics of 32 bits".into())),
            }
        })
    }

    /// Waits until all that was started is complete on both sides. After a timeout it is still
    /// in flight.
    fn flush(&self, timeout: Duration) -> Result<()>;

    /// Where loads and stores reach the range from this process, if they do.
    fn mapped(&self) -> Option<Address> {
        None
    }
}
