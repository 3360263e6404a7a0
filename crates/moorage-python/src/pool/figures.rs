//! A pool's figures, as the records of `moorage._records`.

use moorage::pool::{Census, OpenLoan, PendingOnStream, Stats};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::exit::Arguments;
use crate::interpreter::call_python;

fn record<'py>(
    py: Python<'py>,
    name: &str,
    fields: impl Arguments<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    call_python(py, "moorage._records", name, fields)
}

pub(super) fn of_stats(py: Python<'_>, it: Stats) -> PyResult<Bound<'_, PyAny>> {
    let sizes = [
        it.live,
        it.pending,
        it.quarantined,
        it.cached,
        it.reserved,
        it.suspended,
        it.peak_live,
        it.peak_reserved,
        it.largest_gap,
    ];
    let counts = [it.allocations, it.cache_hits, it.driver_calls, it.registrations];
    let fields = [&sizes.map(|size| size as u64)[..], &counts].concat();
    record(py, "Stats", PyTuple::new(py, fields)?)
}

pub(super) fn of_census(py: Python<'_>, it: Census) -> PyResult<Bound<'_, PyAny>> {
    let of_stream =
        |it: &PendingOnStream| record(py, "PendingOnStream", (it.stream, it.raw, it.bytes));
    let of_loan = |it: &OpenLoan| {
        record(py, "OpenLoan", (it.bytes, it.age.as_secs_f64(), it.is_left_to_peer))
    };
    let streams = it.pending_on_streams.iter().map(of_stream).collect::<PyResult<Vec<_>>>()?;
    let loans = it.loans.iter().map(of_loan).collect::<PyResult<Vec<_>>>()?;
    let fields = (
        it.reserved,
        it.suspended,
        it.live,
        it.cached,
        it.free,
        PyTuple::new(py, streams)?,
        it.pending_on_tickets,
        it.quarantined_by_tickets,
        it.quarantined_by_streams,
        it.quarantined_by_driver,
        PyTuple::new(py, loans)?,
    );
    record(py, "Census", fields)
}
