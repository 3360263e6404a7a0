//! A queue of requests that are served in order, by whichever thread happens to be awake.
//!
//! Anyone may serve the head, and leaves the result for its owner. So a task that is slow to be polled
//! holds up nobody behind it, and a newcomer cannot take what came free for the head.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;

use super::modelled::Lock;

/// A waiter's place. Turns rise with the time of arrival, across all queues.
pub(crate) type Turn = u64;

/// `R` is a request, and `G` what it is granted. The caller wakes and drops what the methods return,
/// so no foreign code runs under the lock.
pub(crate) struct WaitQueue<R, G>(Lock<State<R, G>>);

struct State<R, G> {
    waiting: BTreeMap<Turn, R>,
    /// The waiters that will do nothing until they are woken.
    asleep: BTreeMap<Turn, Waker>,
    granted: BTreeMap<Turn, G>,
    /// How often something has happened that may let the head be served.
    changes: u64,
}

impl<R, G> Default for State<R, G> {
    fn default() -> Self {
        let (waiting, asleep, granted) = Default::default();
        Self { waiting, asleep, granted, changes: 0 }
    }
}

impl<R: Clone, G> WaitQueue<R, G> {
    pub(crate) fn new() -> Self {
        Self(Lock::default())
    }

    pub(crate) fn join(&self, request: R) -> Turn {
        static TURNS: AtomicU64 = AtomicU64::new(0);
        let mut state = self.0.lock();
        let turn = TURNS.fetch_add(1, Relaxed);
        state.waiting.insert(turn, request);
        turn
    }

    pub(crate) fn head(&self) -> Option<(Turn, R)> {
        self.0.lock().waiting.first_key_value().map(|(&turn, request)| (turn, request.clone()))
    }

    /// The sum of `measure` over the requests that are waiting.
    pub(crate) fn total(&self, measure: impl Fn(&R) -> usize) -> usize {
        self.0.lock().waiting.values().map(measure).fold(0, usize::saturating_add)
    }

    /// Read it before an attempt to serve, and give it to [`sleep`](Self::sleep).
    pub(crate) fn changes(&self) -> u64 {
        self.0.lock().changes
    }

    /// Notes a change, and gives a waiter to wake for it. Each change wakes another.
    #[must_use]
    pub(crate) fn note_change(&self) -> Option<Waker> {
        let mut state = self.0.lock();
        state.changes += 1;
        state.asleep.pop_first().map(|(_, waker)| waker)
    }

    /// The waker of one waiter, if it is asleep. It then counts as awake.
    #[must_use]
    pub(crate) fn rouse(&self, turn: Turn) -> Option<Waker> {
        self.0.lock().asleep.remove(&turn)
    }

    /// Ends a waiter's wait, and gives its waker. Gives the grant back if the waiter has left.
    pub(crate) fn grant(&self, turn: Turn, grant: G) -> Result<Option<Waker>, G> {
        let mut state = self.0.lock();
        if state.waiting.remove(&turn).is_none() {
            return Err(grant);
        }
        state.granted.insert(turn, grant);
        Ok(state.asleep.remove(&turn))
    }

    pub(crate) fn collect(&self, turn: Turn) -> Option<G> {
        self.0.lock().granted.remove(&turn)
    }

    /// Puts an awake waiter to sleep. Gives the waker back if the waiter has been served, or if there
    /// was a change since `changes` was read.
    pub(crate) fn sleep(&self, turn: Turn, waker: Waker, changes: u64) -> Result<(), Waker> {
        let mut state = self.0.lock();
        if state.changes != changes || !state.waiting.contains_key(&turn) {
            return Err(waker);
        }
        state.asleep.insert(turn, waker);
        Ok(())
    }

    pub(crate) fn is_asleep(&self, turn: Turn) -> bool {
        self.0.lock().asleep.contains_key(&turn)
    }

    /// Removes an awake waiter. Gives its grant if one came first, or else whether it was the head.
    ///
    /// If it was the head, or was woken for a change that it has not looked at, the caller notes a change.
    pub(crate) fn leave(&self, turn: Turn) -> Result<G, bool> {
        let mut state = self.0.lock();
        let was_head = state.waiting.first_key_value().is_some_and(|(&head, _)| head == turn);
        state.waiting.remove(&turn);
        state.granted.remove(&turn).ok_or(was_head)
    }
}

#[cfg(all(loom, test))]
#[path = "wait_queue_tests.rs"]
mod tests;
