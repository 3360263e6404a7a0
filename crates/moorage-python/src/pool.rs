//! `moorage.Pool`.

use moorage::{Device, Kind};
use moorage_capi_impl::pool::moorage_pool;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::error::OrRaise;

/// Hands out buffers of any size, and reuses each only when that is safe.
#[pyclass(frozen, weakref, module = "moorage")]
pub(crate) struct Pool {
    handle: Box<moorage_pool>,
    device: Device,
}

#[pymethods]
impl Pool {
    #[new]
    #[pyo3(signature = (device, *, kind = None, limit = None))]
    fn new(device: &str, kind: Option<&str>, limit: Option<&str>) -> PyResult<Self> {
        let device = Device::open(device).or_raise()?;
        let kind = match kind {
            None => device.native_kind(),
            Some("host") => Kind::Host,
            Some("pinned") => Kind::Pinned,
            Some("device") => Kind::Device,
            Some("managed") => Kind::Managed,
            Some(other) => {
                return Err(PyValueError::new_err(format!("{other:?} is no kind of memory")));
            }
        };
        let mut builder = moorage::Pool::builder(device.source(kind).or_raise()?);
        if let Some(limit) = limit {
            builder = builder.limit(limit.parse().or_raise()?);
        }
        Ok(Self { handle: Box::new(builder.build().or_raise()?.into()), device })
    }

    /// The name of its device, such as "cuda:0".
    #[getter]
    fn device(&self) -> &str {
        self.device.name()
    }

    /// "host", "pinned", "device" or "managed".
    #[getter]
    fn kind(&self) -> String {
        (*self.handle).as_ref().memory_type().kind.to_string()
    }

    /// The pool as a `const moorage_pool *`, for the C API. It is valid while this object lives.
    #[getter]
    fn c_handle(&self) -> usize {
        (&raw const *self.handle).expose_provenance()
    }
}
