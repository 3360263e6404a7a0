//! `moorage.Loan`. `moorage/_waiting.py` waits for the earlier work before it hands one out.

mod keeper;
mod tensor;
mod ticket;

use moorage::pool::RangeLending;
use moorage::stream::FenceSet;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

use self::keeper::Keeper;
use self::tensor::TensorRange;
pub(crate) use self::ticket::{Peer, Ticket};
use crate::arguments::access_named;
use crate::buffer::{BufferRange, add_to_loan};
use crate::descriptor::{Descriptor, ListDescriptor};
use crate::fence::Fence;
use crate::interpreter::blocking;

/// Memory that a transport or a peer has until its ticket is completed. As a `Fence`, it passes then.
///
/// Leaving `with loan:` completes the ticket, so end the transfer inside the block. An exception does
/// not, since the transfer may still run. If the loan and its ticket are then dropped, and no `Peer` owes
/// the ticket, the memory is never reused.
#[pyclass(frozen, extends = Fence, module = "moorage")]
pub(crate) struct Loan {
    /// What a peer needs to reach the memory: a `Descriptor`, or for a batch a `ListDescriptor`.
    #[pyo3(get)]
    descriptor: Py<PyAny>,
    /// The `Ticket` that ends it.
    #[pyo3(get)]
    ticket: Py<Ticket>,
}

#[pymethods]
impl Loan {
    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (exception_type, *_details))]
    fn __exit__(
        &self,
        py: Python<'_>,
        exception_type: Option<&Bound<'_, PyAny>>,
        _details: &Bound<'_, PyAny>,
    ) {
        if exception_type.is_none() {
            self.ticket.get().complete(py);
        }
    }

    /// From now on the program may know of it, so dropping its ticket no longer ends it.
    fn _hand_out(&self) {
        self.ticket.get().hand_out();
    }

    /// Keeps `object` alive until the loan has ended, or for good if it never does.
    fn _keep(slf: &Bound<'_, Self>, object: &Bound<'_, PyAny>) {
        for part in slf.as_super().get().parts() {
            Keeper::keep(part, object.clone().unbind());
        }
    }
}

#[derive(FromPyObject)]
pub(crate) enum Ranges {
    OfBuffers(Vec<BufferRange>),
    OfTensors(Vec<TensorRange>),
}

impl Ranges {
    fn bytes(&self) -> usize {
        match self {
            Self::OfTensors(all) => all.iter().map(|it| it.nbytes).fold(0, usize::saturating_add),
            Self::OfBuffers(all) => all.iter().map(|it| it.2.0).fold(0, usize::saturating_add),
        }
    }
}

/// Lends ranges under one ticket, without blocking. Nobody may use the loan before the fence has passed.
#[pyfunction]
pub(crate) fn begin_loan<'py>(
    py: Python<'py>,
    ranges: Ranges,
    access: &str,
    is_batch: bool,
) -> PyResult<(Bound<'py, Loan>, Fence)> {
    let (list, single, ticket, ends, earlier) = blocking(py, || {
        let access = access_named(access)?;
        let (mut lending, mut earlier) = (RangeLending::new(ranges.bytes()), FenceSet::default());
        let added = match &ranges {
            Ranges::OfBuffers(all) => add_to_loan(all, &mut lending, access, &mut earlier),
            Ranges::OfTensors(all) => {
                all.iter().map(|it| it.add_to_loan(&mut lending, access)).collect()
            }
        };
        let (mut descriptors, mut ends): (Vec<_>, FenceSet) = added?.into_iter().unzip();
        let list =
            is_batch.then(|| moorage::ListDescriptor::from_descriptors(access, &descriptors));
        let list = list.transpose()?;
        ends.insert(lending.fence().clone());
        let fence = lending.fence().clone();
        let (ticket, writes) = lending.begin();
        earlier.extend(writes.unfinished());
        Ok((list, descriptors.pop(), Ticket::of_unknown_loan(ticket, fence), ends, earlier))
    })?;
    let descriptor = match list {
        Some(list) => ListDescriptor(list).into_py_any(py),
        None => single.map(Descriptor).into_py_any(py),
    }?;
    let loan = Loan { descriptor, ticket: Py::new(py, ticket)? };
    let loan = PyClassInitializer::from(Fence::after(ends.unfinished())).add_subclass(loan);
    Ok((Bound::new(py, loan)?, Fence::after(earlier.unfinished())))
}
