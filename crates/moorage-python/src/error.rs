//! Moorage's errors as Python's exceptions.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for moorage::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|cause| PyRuntimeError::new_err(cause.to_string()))
    }
}
