//! Moorage's errors as the exceptions of `moorage/_errors.py`.

use std::fmt::Display;

use moorage::{Error, ErrorKind, OutOfMemory};
use pyo3::prelude::*;

use crate::interpreter::call_python;

pub(crate) fn invalid(what: &'static str, reason: impl Display) -> Error {
    Error::Invalid { what, reason: reason.to_string() }
}

/// An exception of one of the package's classes.
pub(crate) fn exception_of_class(py: Python<'_>, class: &str, message: impl Display) -> PyErr {
    let made = call_python(py, "moorage._errors", class, (message.to_string(),));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let exception = exception_of_class(py, class_of(error), error);
    let described = match error {
        Error::OutOfMemory(figures) => add_figures(exception.value(py), figures),
        Error::Exhausted { requested, .. } | Error::LockedMemoryLimit { requested, .. } => {
            exception.value(py).setattr("requested", requested)
        }
        _ => Ok(()),
    };
    described.err().unwrap_or(exception)
}

fn class_of(error: &Error) -> &'static str {
    match error.kind() {
        _ if matches!(error, Error::NotCpuAccessible(_)) => "NotViewable",
        ErrorKind::OutOfMemory => "OutOfMemory",
        ErrorKind::Invalid => "InvalidArgument",
        ErrorKind::Unavailable => "Unavailable",
        ErrorKind::Unsupported => "Unsupported",
        ErrorKind::Busy | ErrorKind::Reentered => "Busy",
        ErrorKind::Suspended => "Suspended",
        ErrorKind::Abandoned => "Abandoned",
        ErrorKind::Recalled => "Recalled",
        ErrorKind::Timeout => "Timeout",
        ErrorKind::Driver => "DriverError",
        ErrorKind::Forked => "Forked",
        _ => "Error",
    }
}

fn add_figures(exception: &Bound<'_, PyAny>, figures: &OutOfMemory) -> PyResult<()> {
    exception.setattr("requested", figures.requested)?;
    exception.setattr("live", figures.live)?;
    exception.setattr("pending", figures.pending)?;
    exception.setattr("quarantined", figures.quarantined)?;
    exception.setattr("reserved", figures.reserved)?;
    exception.setattr("largest_gap", figures.largest_gap)?;
    exception.setattr("limit", figures.limit)
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for moorage::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, &error))
    }
}
