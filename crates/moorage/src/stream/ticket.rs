//! A transport's promise to say when it has finished with some memory.

use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::task::Waker;

use super::fence::{Fence, State};
use super::graph::Capture;
use crate::process::Origin;
use crate::sync::{Deadline, Seat, Wakers, collect_wakes, lock, wake};

/// The completing half of a [`Fence`] that no stream controls.
///
/// Dropping it uncompleted abandons the fence, unless a [`Peer`](super::Peer) owes it. The fence will
/// then never pass, and the memory behind it stays in quarantine: counted, mapped and never reused.
#[derive(Debug)]
#[must_use = "dropping a ticket uncompleted quarantines its memory"]
pub struct Ticket(Arc<Signal>);

impl Ticket {
    /// A ticket, and the fence that passes when it completes.
    pub fn new() -> (Self, Fence) {
        Self::of_loan(0)
    }

    /// As [`new`](Self::new), for a loan of `bytes`.
    pub(crate) fn of_loan(bytes: usize) -> (Self, Fence) {
        let signal = Signal::new(bytes);
        (Self(Arc::clone(&signal)), Fence::of_ticket(signal))
    }

    /// The fence of a graph that must be taken to live for ever. It stays pending and does not fail,
    /// since the graph's buffers are still fit for use.
    pub(crate) fn pending_for_good() -> Fence {
        Fence::of_ticket(Signal::new(0))
    }

    /// Passes the fence, and wakes whoever waits for it.
    ///
    /// # Safety
    ///
    /// Nothing that the ticket stands for will touch the memory again. A timeout is no proof of
    /// that: a late write can still land.
    pub unsafe fn complete(self) {
        self.0.settle(COMPLETED);
    }

    /// As [`complete`](Self::complete), for work that was cut short.
    ///
    /// # Safety
    ///
    /// As for `complete`.
    pub(super) unsafe fn recall(self) {
        self.0.settle(RECALLED);
    }

    /// A second ticket for the same fence, unless there has been one. The fence is abandoned only when
    /// both are dropped.
    pub(super) fn copy_for_peer(&self) -> Option<Self> {
        let is_first = self.0.copies.fetch_or(OWED, Ordering::AcqRel) & OWED == 0;
        is_first.then(|| Self(Arc::clone(&self.0)))
    }

    pub(super) fn state(&self) -> State {
        self.0.state()
    }

    pub(super) fn is_stranded(&self) -> bool {
        self.0.is_stranded()
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.bytes
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.0.state() == State::Pending
            && self.0.copies.fetch_or(ONE_DROPPED, Ordering::AcqRel) != OWED
        {
            self.0.settle(ABANDONED);
        }
    }
}

const PENDING: u8 = 0;
const COMPLETED: u8 = 1;
const RECALLED: u8 = 2;
const ABANDONED: u8 = 3;

/// In `copies`: a peer was given a second ticket.
const OWED: u8 = 1;
/// In `copies`: a ticket was dropped uncompleted.
const ONE_DROPPED: u8 = 2;

#[derive(Debug)]
pub(super) struct Signal {
    /// Leaves `PENDING` once, under the lock of `listeners`, so that none of them misses it.
    state: AtomicU8,
    copies: AtomicU8,
    /// The bytes of its loan, if it has one.
    bytes: usize,
    /// Whether the watchers have run.
    is_reported: AtomicBool,
    listeners: Mutex<Listeners>,
    settled: Condvar,
    origin: Origin,
}

/// The library's own code, which gives back what a ticket held, and names whom to wake for that. It
/// runs under the ticket's lock, so it only adds to a list.
pub(crate) trait Watcher: FnOnce() -> Option<Waker> + Send + 'static {}

impl<W: FnOnce() -> Option<Waker> + Send + 'static> Watcher for W {}

#[derive(Default)]
struct Listeners {
    watchers: Vec<Box<dyn Watcher>>,
    /// The library's own code that settles other tickets, and so runs outside the lock.
    sequels: Vec<Box<dyn FnOnce() + Send>>,
    wakers: Wakers,
    /// Whether a thread has ever blocked on `settled`. Signalling that is a system call.
    has_threads: bool,
    /// If the ticket is a graph's, what all streams of its capture share.
    capture: Weak<Capture>,
}

impl fmt::Debug for Listeners {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listeners").finish_non_exhaustive()
    }
}

impl Signal {
    fn new(bytes: usize) -> Arc<Self> {
        let (copies, is_reported, listeners, settled) = Default::default();
        let (state, origin) = (PENDING.into(), Origin::here());
        Arc::new(Self { state, copies, bytes, is_reported, listeners, settled, origin })
    }

    pub(super) fn state(&self) -> State {
        match self.state.load(Ordering::Acquire) {
            PENDING => State::Pending,
            COMPLETED | RECALLED => State::Passed,
            _ => State::Failed,
        }
    }

    /// Whether it is pending, and only a peer's ticket is left. It is also true once the peer is gone
    /// and the other ticket is not, which costs no more than an error's wording.
    pub(super) fn is_stranded(&self) -> bool {
        self.state() == State::Pending && self.copies.load(Ordering::Acquire) == OWED | ONE_DROPPED
    }

    pub(super) fn was_recalled(&self) -> bool {
        self.state.load(Ordering::Acquire) == RECALLED
    }

    /// As [`state`](Self::state), but whoever sees it settled also finds what it held.
    pub(super) fn reported_state(&self) -> State {
        let state = self.state();
        if state != State::Pending && !self.is_reported.load(Ordering::Acquire) {
            drop(lock(&self.listeners));
        }
        state
    }

    fn settle(self: &Arc<Self>, state: u8) {
        if !self.origin.is_here() {
            // In a forked child the lock's holder may not exist. The listeners are the parent's, and are
            // neither called nor dropped.
            self.is_reported.store(true, Ordering::Release);
            let _ =
                self.state.compare_exchange(PENDING, state, Ordering::AcqRel, Ordering::Acquire);
            return std::mem::forget(Arc::clone(self));
        }
        let mut listeners = lock(&self.listeners);
        // A peer's ticket and the first may both be completed.
        if self.state() != State::Pending {
            return;
        }
        self.state.store(state, Ordering::Release);
        let Listeners { watchers, sequels, wakers, has_threads, .. } =
            std::mem::take(&mut *listeners);
        let of_watchers: Vec<_> = watchers.into_iter().filter_map(|watcher| watcher()).collect();
        self.is_reported.store(true, Ordering::Release);
        drop(listeners);
        if has_threads {
            self.settled.notify_all();
        }
        // A waker may run its task in place, which must find all that this ticket ends.
        let of_sequels = match sequels.is_empty() {
            true => Vec::new(),
            false => collect_wakes(|| sequels.into_iter().for_each(|sequel| sequel())),
        };
        of_watchers.into_iter().chain(of_sequels).chain(wakers.into_values()).for_each(wake);
    }

    /// Has `waker` woken when the ticket settles, unless the state returned says that it has.
    pub(super) fn wake_when_settled(&self, seat: Seat, waker: &Waker) -> State {
        let waker = waker.clone();
        let mut listeners = lock(&self.listeners);
        let state = self.state();
        let unused = match state {
            State::Pending => listeners.wakers.insert(seat, waker),
            _ => Some(waker),
        };
        drop(listeners);
        drop(unused);
        state
    }

    pub(super) fn remove_task(&self, seat: Seat) {
        // A ticket that has settled has no wakers.
        if self.state() == State::Pending {
            let removed = lock(&self.listeners).wakers.remove(&seat);
            drop(removed);
        }
    }

    /// Has `watcher` called when the ticket settles, or gives it back if it has.
    pub(super) fn watch<W: Watcher>(&self, watcher: W) -> Result<(), W> {
        let mut listeners = lock(&self.listeners);
        if self.state() != State::Pending {
            return Err(watcher);
        }
        listeners.watchers.push(Box::new(watcher));
        Ok(())
    }

    /// Has `sequel` called once the ticket has settled, which may be now.
    pub(super) fn then(&self, sequel: impl FnOnce() + Send + 'static) {
        let mut listeners = lock(&self.listeners);
        if self.state() == State::Pending {
            return listeners.sequels.push(Box::new(sequel));
        }
        drop(listeners);
        sequel();
    }

    pub(super) fn capture_or(&self, new: impl FnOnce() -> Arc<Capture>) -> Arc<Capture> {
        let known = &mut lock(&self.listeners).capture;
        let capture = known.upgrade().unwrap_or_else(new);
        *known = Arc::downgrade(&capture);
        capture
    }

    pub(super) fn wait(&self, deadline: Deadline) -> State {
        let mut guard = lock(&self.listeners);
        guard.has_threads = true;
        let pending = |_: &mut Listeners| self.state() == State::Pending;
        match deadline.remaining() {
            Some(timeout) => drop(self.settled.wait_timeout_while(guard, timeout, pending)),
            None => drop(self.settled.wait_while(guard, pending).map_err(PoisonError::into_inner)),
        }
        self.reported_state()
    }
}

#[cfg(all(test, not(loom), not(miri)))]
mod tests {
    use std::pin::Pin;
    use std::task::Context;

    use super::*;

    #[test]
    fn a_forked_child_drops_a_sleeping_future_without_the_tickets_lock() {
        let (ticket, fence) = Ticket::new();
        let mut future = fence.into_future();
        assert!(Pin::new(&mut future).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let held = lock(&ticket.0.listeners);
        // SAFETY: the child only drops the future. The alarm ends it if that hangs.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                libc::alarm(20);
                drop(future);
                libc::_exit(0);
            }
            drop(held);
            assert_eq!((libc::waitpid(child, &raw mut status, 0), status), (child, 0));
        }
    }
}
