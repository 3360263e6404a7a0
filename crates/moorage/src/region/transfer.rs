//! A get or a put of a whole list, with a completion of its own.

use std::fmt::Debug;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{Access, Descriptor, ListDescriptor, Rma};
use crate::error::{Error, Result};
use crate::memory::{RemoteAddress, Span};
use crate::stream::{Pauses, Ticket};

/// Which way the bytes of a transfer go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer's memory to ours.
    Get,
    /// From our memory to the peer's.
    Put,
}

/// A transport's side of a [`Transfer`]. Dropping it does not block, and the transfer goes on.
pub trait Completion: Send + Sync + Debug {
    /// Lets the transport work until the transfer is complete on both sides, or returns `false` after
    /// `timeout`, which may be zero. By the time it gives `true`, the ticket is completed.
    fn wait(&self, timeout: Duration) -> Result<bool>;

    /// Has `waker` woken once it is worth asking again. The default, for a transport that cannot tell,
    /// wakes it after a millisecond.
    fn wake_on_change(&self, waker: &Waker) {
        if !Pauses::starting_at(Duration::from_millis(1)).wake_after_next(waker) {
            waker.wake_by_ref();
        }
    }
}

/// A get or a put of many ranges that has been started. Wait for it, or await it on any executor.
///
/// Dropping it does not stop the transfer. The local bytes stay out of use until that is over.
#[derive(Debug)]
#[must_use = "only its transfer says whether the bytes arrived"]
pub struct Transfer(Box<dyn Completion>);

impl Transfer {
    /// Whether it is complete on both sides. Lets the transport work, and does not block.
    pub fn poll(&self) -> Result<bool> {
        self.0.wait(Duration::ZERO)
    }

    /// Blocks until it is complete on both sides.
    pub fn wait(&self) -> Result<()> {
        self.wait_timeout(Duration::MAX)
    }

    /// As [`wait`](Self::wait), but for no longer than `timeout`. After [`Error::Timeout`] it is still in flight.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        let late = Error::Timeout { what: "a transfer", after: timeout };
        self.0.wait(timeout)?.then_some(()).ok_or(late)
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if Transfer::poll(&self)? {
            return Poll::Ready(Ok(()));
        }
        self.0.wake_on_change(context.waker());
        Poll::Pending
    }
}

impl ListDescriptor {
    /// Starts to move each entry from or to the span at its place in `local`, which is as long.
    /// [`Batch::get`](crate::pool::Batch::get) and [`put`](crate::pool::Batch::put) do this for buffers.
    ///
    /// `ticket` is completed once the transport has finished with `local`, whether or not the transfer
    /// succeeded, and even if this call fails or its result is dropped.
    ///
    /// # Safety
    ///
    /// - The peer at the other end of `rma` made this list, and its loan lasts until the transfer ends.
    /// - Until `ticket` is completed the spans stay valid and unwritten, and for a get also unread.
    pub unsafe fn transfer(
        &self,
        direction: Direction,
        local: &[Span],
        rma: &dyn Rma,
        ticket: Ticket,
    ) -> Result<Transfer> {
        if let Err(cause) = self.check_transfer(direction, local, rma.domain_name()) {
            // SAFETY: nothing was started.
            unsafe { ticket.complete() };
            return Err(cause);
        }
        // SAFETY: the caller's promise, and the checks.
        unsafe { rma.transfer(direction, self, local, ticket) }.map(Transfer)
    }

    /// Checks the rights, the lengths and the keys for the domain of that name, as
    /// [`transfer`](Self::transfer) does before it starts anything.
    #[doc(hidden)]
    pub fn check_transfer(&self, direction: Direction, local: &[Span], domain: &str) -> Result<()> {
        let right = match direction {
            Direction::Get => Access::REMOTE_READ,
            Direction::Put => Access::REMOTE_WRITE,
        };
        let refuse = |what, reason: String| Err(Error::invalid(what, reason));
        if !self.access.contains(right) {
            return refuse("access", format!("the list gives {}, not {right}", self.access));
        }
        if local.len() != self.len() {
            let (ours, theirs) = (local.len(), self.len());
            return refuse("batch", format!("it has {ours} buffers, and the list {theirs}"));
        }
        let lens = local.iter().zip(&self.entries).map(|(span, entry)| (span.len, entry.len));
        if let Some((at, (ours, theirs))) = lens.enumerate().find(|(_, lens)| lens.0 != lens.1) {
            return refuse(
                "batch",
                format!("buffer {at} has {ours} bytes, and its entry {theirs}"),
            );
        }
        let mut groups = self.groups.iter().filter(|group| !group.is_empty());
        groups.try_for_each(|group| group.key_for(domain).map(drop))
    }

    /// Calls `open` with the key and the range of each group that has bytes.
    pub(crate) fn open_groups<W>(
        &self,
        domain: &str,
        open: impl Fn(&[u8], RemoteAddress, usize) -> Result<W>,
    ) -> Result<Vec<Option<W>>> {
        let open = |group: &Descriptor| open(group.key_for(domain)?, group.address, group.len);
        self.groups.iter().map(|it| (!it.is_empty()).then(|| open(it)).transpose()).collect()
    }

    /// For each entry that has bytes: its window from [`open_groups`](Self::open_groups), its local
    /// span, and its offset in that window.
    pub(crate) fn steps<'a, W>(
        &'a self,
        windows: &'a [Option<W>],
        local: &'a [Span],
    ) -> impl Iterator<Item = (&'a W, Span, usize)> {
        let pairs = self.entries.iter().zip(local).filter(|(entry, _)| entry.len > 0);
        pairs.filter_map(|(entry, &local)| {
            Some((windows[entry.group].as_ref()?, local, self.offset_of(entry)))
        })
    }
}
