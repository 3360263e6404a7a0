//! The transfers of lists that a simulated card has in flight.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use super::calls::refusal;
use super::keys::Card;
use super::rma::Operation;
use crate::error::Result;
use crate::region::Completion;
use crate::stream::{Fence, Ticket};
use crate::sync::lock;

#[derive(Debug, Default)]
pub(super) struct Transfers {
    pub(super) is_paused: bool,
    /// The one whose turn it is comes first.
    running: VecDeque<Running>,
}

impl Transfers {
    pub(super) fn in_flight(&self) -> usize {
        self.running.len()
    }
}

#[derive(Debug)]
struct Running {
    operations: std::vec::IntoIter<Operation>,
    /// Shared with its completion, which finds it by this.
    outcome: Arc<OnceLock<Result<()>>>,
    /// The caller's, and then the completion's. A peer may end the first early, so that tells nothing.
    tickets: [Ticket; 2],
}

impl Running {
    /// Call it with no lock held, since it wakes tasks.
    fn end(self, outcome: Result<()>) {
        self.outcome.get_or_init(|| outcome);
        // SAFETY: the operations that are left go with `self`, and never happen.
        self.tickets.into_iter().for_each(|ticket| unsafe { ticket.complete() });
    }
}

pub(super) fn start(
    card: &Card,
    operations: Vec<Operation>,
    ticket: Ticket,
) -> Box<dyn Completion> {
    let ((own, ended), outcome) = (Ticket::new(), Arc::default());
    let completion = SimCompletion { card: card.clone(), outcome: Arc::clone(&outcome), ended };
    let running = Running { operations: operations.into_iter(), outcome, tickets: [ticket, own] };
    match running.operations.len() {
        0 => running.end(Ok(())),
        _ => lock(&card.transfers).running.push_back(running),
    }
    Box::new(completion)
}

pub(super) fn advance(card: &Card, most: usize) -> usize {
    for moved in 0..most {
        let mut transfers = lock(&card.transfers);
        let Some(mut running) = transfers.running.pop_front() else { return moved };
        let landed = running.operations.next().map_or(Ok(()), |next| next.land(card));
        if landed.is_ok() && running.operations.len() > 0 {
            transfers.running.push_back(running);
        } else {
            drop(transfers);
            running.end(landed);
        }
    }
    most
}

pub(super) fn progress(card: &Card) {
    while finish_first(card, |_| true) {}
}

pub(super) fn fail_all(card: &Card) -> usize {
    let running = std::mem::take(&mut lock(&card.transfers).running);
    let (count, cause) = (running.len(), refusal("sim transfer", libc::EIO, "an injected failure"));
    running.into_iter().for_each(|it| it.end(Err(cause.clone())));
    count
}

/// Runs the first transfer that `is_wanted` to its end. Returns `false` if none may run.
fn finish_first(card: &Card, is_wanted: impl Fn(&Running) -> bool) -> bool {
    if card.device().check_usable().is_err() {
        return false;
    }
    let mut transfers = lock(&card.transfers);
    let place = transfers.running.iter().position(is_wanted).filter(|_| !transfers.is_paused);
    let Some(mut running) = place.and_then(|at| transfers.running.remove(at)) else { return false };
    let landed = running.operations.try_for_each(|next| next.land(card));
    drop(transfers);
    running.end(landed);
    true
}

#[derive(Debug)]
struct SimCompletion {
    card: Card,
    outcome: Arc<OnceLock<Result<()>>>,
    /// Passes once `outcome` is set and the caller's ticket is completed.
    ended: Fence,
}

impl SimCompletion {
    fn finish_unless_paused(&self) {
        finish_first(&self.card, |running| Arc::ptr_eq(&running.outcome, &self.outcome));
    }
}

impl Completion for SimCompletion {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        self.card.device().check_usable()?;
        self.finish_unless_paused();
        let has_ended = self.ended.wait_timeout(timeout)?;
        Ok(self.outcome.get().filter(|_| has_ended).cloned().transpose()?.is_some())
    }

    fn wake_on_change(&self, waker: &Waker) {
        self.ended.wake_on_change(waker);
    }
}

impl Drop for SimCompletion {
    fn drop(&mut self) {
        self.finish_unless_paused();
    }
}
