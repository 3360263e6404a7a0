//! How the end of a transfer reaches its ticket and its waiters.
//!
//! The end is found under the worker's lock, but a waker may call back into the worker. So it is
//! noted as [`News`], which [`Locked`](super::locked::Locked) delivers once it has let go.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::worker::Worker;
use crate::error::Result;
use crate::region::Completion;
use crate::stream::{Ticket, settle_together};
use crate::sync::{Deadline, lock, wake};

/// A thread that waits makes progress itself for this long, even beside a progress thread.
const EAGERNESS: Duration = Duration::from_millis(1);

/// A result that is set once, and those who wait for it.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    slot: Mutex<Slot>,
    settled: Condvar,
}

#[derive(Debug, Default)]
struct Slot {
    result: Option<Result<()>>,
    wakers: Vec<Waker>,
}

impl Outcome {
    fn is_settled(&self) -> Result<bool> {
        lock(&self.slot).result.clone().transpose().map(|it| it.is_some())
    }

    fn settle(&self, result: Result<()>) {
        lock(&self.slot).result.get_or_insert(result);
        self.settled.notify_all();
        self.rouse();
    }

    fn sleep_until_settled(&self, timeout: Duration) {
        drop(self.settled.wait_timeout_while(lock(&self.slot), timeout, |it| it.result.is_none()));
    }

    fn rouse(&self) {
        let wakers = std::mem::take(&mut lock(&self.slot).wakers);
        wakers.into_iter().for_each(wake);
    }
}

/// Something to tell once the worker's lock is free.
#[derive(Debug)]
pub(super) enum News {
    /// UCX has finished with the spans of this ticket.
    Finished(Ticket),
    /// Nobody will ever know when UCX has.
    Lost(Ticket),
    Settled(Arc<Outcome>, Result<()>),
    /// Its tasks must look again.
    Roused(Arc<Outcome>),
}

/// News that is told, in order, as this drops.
#[derive(Debug, Default)]
pub(super) struct Delivery(pub(super) Vec<News>);

impl Delivery {
    fn tell(&mut self) {
        for news in self.0.drain(..) {
            match news {
                // SAFETY: that is what this news says.
                News::Finished(ticket) => unsafe { ticket.complete() },
                News::Lost(ticket) => drop(ticket),
                News::Settled(outcome, result) => outcome.settle(result),
                News::Roused(outcome) => outcome.rouse(),
            }
        }
    }
}

impl Drop for Delivery {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            settle_together(|| self.tell());
        }
    }
}

/// A way to wait for an outcome that the worker's progress brings about.
#[derive(Debug)]
pub(super) struct Awaited {
    pub(super) worker: Arc<Worker>,
    pub(super) outcome: Arc<Outcome>,
}

impl Completion for Awaited {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        self.worker.check_process()?;
        if self.outcome.is_settled()? {
            return Ok(true);
        }
        let eager = if self.worker.is_served_by_another_thread() {
            timeout.min(EAGERNESS)
        } else {
            timeout
        };
        let is_settled = Deadline::after(eager).poll(|| {
            self.worker.progress()?;
            self.outcome.is_settled()
        })?;
        if !is_settled && timeout > eager {
            self.outcome.sleep_until_settled(timeout - eager);
        }
        self.outcome.is_settled()
    }

    fn wake_on_change(&self, waker: &Waker) {
        let mut slot = lock(&self.outcome.slot);
        // The last driver to go takes this lock afterwards, and so finds the waker.
        if slot.result.is_some() || self.worker.drivers.load(SeqCst) == 0 {
            drop(slot);
            waker.wake_by_ref();
        } else if !slot.wakers.iter().any(|known| known.will_wake(waker)) {
            slot.wakers.push(waker.clone());
        }
    }
}
