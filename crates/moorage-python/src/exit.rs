//! Keeping other threads out of Python code that Rust has called, once the interpreter ends.
//!
//! Before 3.14, Python ends a daemon thread by unwinding it, which aborts the process if it meets a frame
//! of Rust's. PyO3 guards only the place where a thread takes the interpreter back.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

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

/// For `atexit`. A call that outlasts the wait is most likely blocked in Moorage, where PyO3 guards it.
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
