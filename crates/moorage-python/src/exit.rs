//! Keeping other threads out of Python code that Rust has called, once the interpreter ends.
//!
//! Before 3.14, Python ends a daemon thread by unwinding it, which aborts the process if it meets a frame
//! of Rust's. PyO3 guards only the place where a thread takes the interpreter back.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

const PATIENCE: Duration = Duration::from_secs(1);

/// The calls into Python that are under way.
static CALLS: AtomicUsize = AtomicUsize::new(0);
/// The one that ends the interpreter, and may go on calling.
static LAST_THREAD: OnceLock<ThreadId> = OnceLock::new();

/// Runs `work`, which calls Python code, unless it is too late for this thread.
pub(crate) fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    CALLS.fetch_add(1, SeqCst);
    let outcome = LAST_THREAD.get().is_none_or(|&last| last == thread::current().id()).then(work);
    CALLS.fetch_sub(1, SeqCst);
    outcome
}

/// A Rust tuple, as the arguments of a Python call.
pub(crate) trait Arguments<'py>: IntoPyObject<'py, Output = Bound<'py, PyTuple>> {}

impl<'py, T: IntoPyObject<'py, Output = Bound<'py, PyTuple>>> Arguments<'py> for T {}

/// Calls Python code that may take any time. If Python ends the thread in there, it stops here for good,
/// as all do from 3.14 on.
pub(crate) fn call_or_hang<'py>(
    function: &Bound<'py, PyAny>,
    arguments: impl Arguments<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    // PyO3 declares it as a function that does not unwind, past which no destructor need run.
    unsafe extern "C-unwind" {
        fn PyObject_CallObject(function: *mut PyObject, arguments: *mut PyObject) -> *mut PyObject;
    }

    struct Hang;

    impl Drop for Hang {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }

    let arguments = arguments.into_pyobject(function.py()).map_err(Into::into)?;
    let hang = Hang;
    // SAFETY: this thread has the interpreter, both objects are alive, and the second is a tuple.
    let result = unsafe { PyObject_CallObject(function.as_ptr(), arguments.as_ptr()) };
    std::mem::forget(hang);
    // SAFETY: it is a new reference, or null with an exception set.
    unsafe { Bound::from_owned_ptr_or_err(function.py(), result) }
}

/// For `atexit`. A call that outlasts the wait is most likely in [`call_or_hang`].
#[pyfunction]
pub(crate) fn prepare_to_exit(py: Python<'_>) {
    LAST_THREAD.get_or_init(|| thread::current().id());
    let start = Instant::now();
    py.detach(|| {
        while CALLS.load(SeqCst) > 0 && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
