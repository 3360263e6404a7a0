//! `moorage.Ticket` and `moorage.Peer`.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use pyo3::prelude::*;

use crate::arguments::converted;
use crate::error::{OrRaise, invalid};
use crate::fence::Fence;
use crate::interpreter::{call_python, lock};

/// A promise to say when some work on memory is over. A loan has one, and you can make your own for
/// `Buffer.hold_until`.
///
/// If it is dropped uncompleted and no `Peer` owes it, that memory is never reused.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct Ticket {
    /// `None` once it is completed.
    ticket: Mutex<Option<moorage::Ticket>>,
    fence: moorage::Fence,
    /// Until then only Moorage knows of its loan, which a Ctrl-C may drop at any moment.
    is_handed_out: AtomicBool,
}

impl Ticket {
    pub(super) fn of_unknown_loan(ticket: moorage::Ticket, fence: moorage::Fence) -> Self {
        Self { ticket: Some(ticket).into(), fence, is_handed_out: false.into() }
    }

    pub(super) fn hand_out(&self) {
        self.is_handed_out.store(true, Ordering::Relaxed);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let unknown = lock(&self.ticket).take_if(|_| !self.is_handed_out.load(Ordering::Relaxed));
        // SAFETY: nobody was told of its loan.
        unknown.into_iter().for_each(|ticket| unsafe { ticket.complete() });
    }
}

#[pymethods]
impl Ticket {
    #[new]
    fn new() -> Self {
        let (ticket, fence) = moorage::Ticket::new();
        Self { ticket: Some(ticket).into(), fence, is_handed_out: true.into() }
    }

    /// The `Fence` that passes when it is completed.
    #[getter]
    fn fence(&self) -> Fence {
        Fence::after([self.fence.clone()])
    }

    /// Says that nothing which it stands for will touch the memory again. A timeout is no proof of that.
    /// A second call does nothing.
    pub(super) fn complete(&self, py: Python<'_>) {
        py.detach(|| {
            let ticket = lock(&self.ticket).take();
            // SAFETY: the program's promise.
            ticket.map(|ticket| unsafe { ticket.complete() })
        });
    }
}

/// Another process that borrows memory, and the tickets that it owes. Make one for each connection.
///
/// A ticket that it owes may be dropped, as in a cancelled task, and still be ended here.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct Peer(moorage::Peer);

#[pymethods]
impl Peer {
    #[new]
    fn new() -> Self {
        Self(moorage::Peer::new())
    }

    /// Makes it owe `ticket`. Returns a number to send along with the descriptor, for it to answer with.
    fn owes(&self, py: Python<'_>, ticket: &Ticket) -> PyResult<u64> {
        // A peer that was recalled ends the ticket here, which may wake Python code.
        py.detach(|| match &*lock(&ticket.ticket) {
            Some(ticket) => self.0.owes(ticket),
            None => Err(invalid("ticket", "it is completed already")),
        })
        .or_raise(py)
    }

    /// Completes the ticket of that number, as `Ticket.complete` does. False if it owes no such ticket.
    fn complete(&self, py: Python<'_>, #[pyo3(from_py_with = converted)] number: u64) -> bool {
        // SAFETY: the program's promise.
        py.detach(|| unsafe { self.0.complete(number) })
    }

    /// Ends all that it owes, now and later, and returns how many tickets that was. Their loans raise
    /// `Recalled`.
    ///
    /// Call it only when neither the peer nor anything that it has sent can touch the memory any more.
    fn recall(&self, py: Python<'_>) -> usize {
        // SAFETY: the program's promise.
        py.detach(|| unsafe { self.0.recall() })
    }

    /// What it owes now.
    fn debts<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let debts = self.0.debts();
        let oldest = debts.oldest.map(|age| age.as_secs_f64());
        call_python(
            py,
            "moorage._records",
            "Debts",
            (debts.tickets, debts.left_to_peer, debts.bytes, oldest),
        )
    }
}
