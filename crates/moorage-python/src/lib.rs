//! `moorage._native`. It exports the C API too, so Python, PyTorch and C extensions share their pools.

mod command;
mod error;
mod pool;

use pyo3::prelude::*;

#[pymodule]
#[pyo3(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_function(wrap_pyfunction!(command::run_command, module)?)?;
    module.add_class::<pool::Pool>()?;
    Ok(())
}
