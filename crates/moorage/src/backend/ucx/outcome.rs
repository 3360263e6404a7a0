//! How the end of a transfer reaches its ticket and its waiters.
//!
//! The end is found under the worker's lock, but a waker may call back into the worker. So it is
//! noted as [`News`], which [`Locked`](super::locked::Locked) delivers once it has let go.

use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::worker::Worker;
use crate::error::Result;
use crate::region::Completion;
use crate::stream::Ticket;
use crate::sync::{Deadline, lock, wake};

/// A result that is set once, and the tasks that wait for it.
#[derive(Debug, Default)]
pub(super) struct Outcome(Mutex<Slot>);

#[derive(Debug, Default)]
struct Slot {
    result: Option<Result<()>>,
    wakers: Vec<Waker>,
}

impl Outcome {
    fn is_settled(&self) -> Result<bool> {
        lock(&self.0).result.clone().transpose().map(|it| it.is_some())
    }

    fn settle(&self, result: Result<()>) {
        let mut slot = lock(&self.0);
        slot.result.get_or_insert(result);
        let wakers = std::mem::take(&mut slot.wakers);
        drop(slot);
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
            }
        }
    }
}

impl Drop for Delivery {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.tell();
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
        Deadline::after(timeout).poll(|| {
            self.worker.progress()?;
            self.outcome.is_settled()
        })
    }
}
