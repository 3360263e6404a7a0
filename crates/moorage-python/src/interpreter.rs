//! Letting go of the interpreter, and getting it back.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::Duration;

use moorage::Error;
use pyo3::exceptions::{PyException, PySystemExit};
use pyo3::prelude::*;

use crate::error::exception;
use crate::exit::{Arguments, call_or_hang, unless_exiting};

/// Between two looks at a lock that another thread has. That thread may be in a long copy.
const LOCK_PAUSE: Duration = Duration::from_micros(200);

thread_local! {
    /// What a signal's handler or a domain has raised during each `blocking` call that is under way.
    static RAISED: RefCell<Vec<Option<PyErr>>> = const { RefCell::new(Vec::new()) };
}

/// Runs `work` while other Python threads do, and ends its waits when a signal's handler raises.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> moorage::Result<T> + Send,
) -> PyResult<T> {
    RAISED.with_borrow_mut(|calls| calls.push(None));
    let outcome = py.detach(|| moorage::interruptible(has_signal_raised, work));
    match (outcome, RAISED.with_borrow_mut(Vec::pop).flatten()) {
        (Err(Error::Interrupted), Some(raised)) => Err(raised),
        // A domain's KeyboardInterrupt or SystemExit is not the pool's to wrap.
        (Err(_), Some(raised)) if !raised.is_instance_of::<PyException>(py) => Err(raised),
        (Err(error), raised) => {
            let error = exception(py, &error);
            error.set_cause(py, raised);
            Err(error)
        }
        (Ok(value), _) => Ok(value),
    }
}

/// Keeps an exception for the `blocking` call that this thread is in, should that fail.
pub(crate) fn note_raised(error: PyErr) {
    let mut unused = Some(error);
    let _ = RAISED.try_with(|calls| {
        calls.borrow_mut().last_mut().map(|latest| std::mem::swap(latest, &mut unused))
    });
}

fn has_signal_raised() -> bool {
    with_interpreter(|py| py.check_signals().map_err(note_raised).is_err()).unwrap_or(false)
}

/// Runs Python code from any thread, even in a destructor while an exception is on its way up. `None` if
/// the interpreter is ending.
pub(crate) fn with_interpreter<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    let attached = |py: Python<'_>| {
        let on_its_way = PyErr::take(py);
        let outcome = work(py);
        on_its_way.into_iter().for_each(|error| error.restore(py));
        outcome
    };
    unless_exiting(|| Python::try_attach(attached)).flatten()
}

/// For a lock that is never held across a wait.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a lock that may be. Call it inside [`blocking`].
pub(crate) fn lock_interruptibly<T>(mutex: &Mutex<T>) -> moorage::Result<MutexGuard<'_, T>> {
    lock_unless(mutex, || None)
}

/// The same, but it gives up if the lock is taken and there is a `reason` not to wait.
pub(crate) fn lock_unless<T>(
    mutex: &Mutex<T>,
    reason: impl Fn() -> Option<Error>,
) -> moorage::Result<MutexGuard<'_, T>> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return Ok(guard),
            Err(TryLockError::Poisoned(guard)) => return Ok(guard.into_inner()),
            Err(TryLockError::WouldBlock) if has_signal_raised() => return Err(Error::Interrupted),
            Err(TryLockError::WouldBlock) => reason().map_or(Ok(()), Err)?,
        }
        std::thread::sleep(LOCK_PAUSE);
    }
}

/// Drops a value whose drop may block, while other Python threads run.
pub(crate) fn drop_detached(value: impl Send) {
    Python::try_attach(|py| py.detach(|| drop(value)));
}

/// A field that is dropped by [`drop_detached`].
pub(crate) struct DropsDetached<T: Send>(Option<T>);

impl<T: Send> From<T> for DropsDetached<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DropsDetached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl<T: Send> Drop for DropsDetached<T> {
    fn drop(&mut self) {
        drop_detached(self.0.take());
    }
}

/// An object of the program's, whose `__del__` runs only while the interpreter can still serve this thread.
#[derive(Debug)]
pub(crate) struct ProgramObject(Option<Py<PyAny>>);

impl From<Bound<'_, PyAny>> for ProgramObject {
    fn from(object: Bound<'_, PyAny>) -> Self {
        Self(Some(object.unbind()))
    }
}

impl Deref for ProgramObject {
    type Target = Py<PyAny>;

    fn deref(&self) -> &Py<PyAny> {
        self.0.as_ref().expect("only the drop takes it")
    }
}

impl Drop for ProgramObject {
    fn drop(&mut self) {
        with_interpreter(|_| drop(self.0.take()));
        std::mem::forget(self.0.take());
    }
}

/// Runs `work`, which may call Python code. A daemon thread that is too late for that ends quietly.
pub(crate) fn running_python<T>(work: impl FnOnce() -> PyResult<T>) -> PyResult<T> {
    unless_exiting(work).unwrap_or_else(|| Err(PySystemExit::new_err(())))
}

/// Calls a function or a class of the package's Python half.
pub(crate) fn call_python<'py>(
    py: Python<'py>,
    module: &str,
    name: &str,
    arguments: impl Arguments<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    running_python(|| call_or_hang(&py.import(module)?.getattr(name)?, arguments))
}
