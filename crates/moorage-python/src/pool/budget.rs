//! `moorage.Budget`.

use moorage::ByteSize;
use pyo3::prelude::*;

use crate::arguments::Size;
use crate::interpreter::blocking;

/// A limit on the memory that several pools reserve together. When one of them meets it, the others give
/// back what they have idle.
#[pyclass(frozen, module = "moorage")]
pub(crate) struct Budget(pub(super) moorage::pool::Budget);

#[pymethods]
impl Budget {
    #[new]
    fn new(limit: Size) -> Self {
        Self(moorage::pool::Budget::new(limit.into()))
    }

    /// The limit, in bytes.
    #[getter]
    fn limit(&self) -> usize {
        self.0.limit()
    }

    /// The bytes that its pools have reserved.
    #[getter]
    fn used(&self) -> usize {
        self.0.used()
    }

    /// Changes the limit, as `Pool.set_limit` does, and returns the bytes that went back.
    fn set_limit(&self, py: Python<'_>, limit: Size) -> PyResult<usize> {
        blocking(py, || self.0.set_limit(limit.into()))
    }

    fn __repr__(&self) -> String {
        format!("<moorage.Budget, {} of {} used>", ByteSize(self.used()), ByteSize(self.limit()))
    }
}
