//! `moorage.Fence`, and how Python code is woken by one.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use moorage::Error;
use pyo3::prelude::*;

use crate::arguments::Seconds;
use crate::interpreter::{blocking, call_python, lock_interruptibly, with_interpreter};

type Waiting = Pin<Box<dyn Future<Output = moorage::Result<()>> + Send>>;

/// The end of some work on streams or by transports. Wait for it, or `await` it under asyncio.
#[pyclass(frozen, subclass, module = "moorage")]
pub(crate) struct Fence(Vec<moorage::Fence>);

impl Fence {
    pub(crate) fn after(parts: impl IntoIterator<Item = moorage::Fence>) -> Self {
        Self(parts.into_iter().collect())
    }

    pub(crate) fn parts(&self) -> &[moorage::Fence] {
        &self.0
    }

    fn check_not_recalled(&self) -> moorage::Result<()> {
        if self.0.iter().any(moorage::Fence::was_recalled) { Err(Error::Recalled) } else { Ok(()) }
    }

    fn waiting(&self) -> Waiting {
        let parts = self.0.clone();
        Box::pin(async move {
            // Each lazy fence gets its event now, and not behind what its stream is given meanwhile.
            parts.iter().try_for_each(|part| part.poll().map(drop))?;
            for part in parts {
                part.await?;
            }
            Ok(())
        })
    }
}

/// Blocks until all of `fences` have passed, or fails with [`Error::Timeout`].
pub(crate) fn wait_for_all(
    fences: &[moorage::Fence],
    what: &'static str,
    timeout: Duration,
) -> moorage::Result<()> {
    let start = Instant::now();
    fences.iter().try_for_each(|fence| {
        let has_passed = fence.wait_timeout(timeout.saturating_sub(start.elapsed()))?;
        has_passed.then_some(()).ok_or(Error::Timeout { what, after: timeout })
    })
}

#[pymethods]
impl Fence {
    /// Whether it has passed. It raises as `wait` does.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || {
            let has_passed =
                self.0.iter().try_fold(true, |all, part| part.poll().map(|it| all && it))?;
            has_passed.then(|| self.check_not_recalled()).transpose().map(|_| has_passed)
        })
    }

    /// Blocks until it passes, or raises `Timeout` after that many seconds.
    ///
    /// Raises `Abandoned` if its ticket was dropped, and `Recalled` if its peer was recalled.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<Seconds>) -> PyResult<()> {
        let timeout = timeout.map_or(Duration::MAX, |it| it.0);
        blocking(py, || {
            wait_for_all(&self.0, "the wait", timeout).and_then(|()| self.check_not_recalled())
        })
    }

    fn __await__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        call_python(slf.py(), "moorage._waiting", "passing", (slf,))?.call_method0("__await__")
    }

    /// Has `wake` called, on any thread, whenever the result is worth polling again.
    fn _watch(&self, wake: Py<PyAny>) -> Watch {
        Watch { waiting: Some(self.waiting()).into(), waker: Arc::new(Callback(wake)).into() }
    }
}

/// One task's wait for a fence.
#[pyclass(frozen, module = "moorage._native")]
pub(crate) struct Watch {
    /// `None` once it is over.
    waiting: Mutex<Option<Waiting>>,
    waker: Waker,
}

#[pymethods]
impl Watch {
    /// Whether the fence has passed.
    fn poll(&self, py: Python<'_>) -> PyResult<bool> {
        blocking(py, || {
            let mut waiting = lock_interruptibly(&self.waiting)?;
            let context = &mut Context::from_waker(&self.waker);
            match waiting.as_mut().map(|it| it.as_mut().poll(context)) {
                Some(Poll::Pending) => Ok(false),
                Some(Poll::Ready(outcome)) => {
                    *waiting = None;
                    outcome.map(|()| true)
                }
                None => Ok(true),
            }
        })
    }
}

struct Callback(Py<PyAny>);

impl Wake for Callback {
    fn wake(self: Arc<Self>) {
        // It fails only if its event loop is closed, and then nobody is waiting.
        with_interpreter(|py| drop(self.0.call0(py)));
    }
}
