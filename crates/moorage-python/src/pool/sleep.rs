//! Putting a pool to sleep, and what keeps it awake.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use moorage::pool::Contents;
use moorage::{Device, Error, Kind, MemoryType};
use pyo3::prelude::*;

use super::Pool;
use crate::arguments::name_of_device;
use crate::error::{OrRaise, exception_of_class};
use crate::fence::wait_for_all;
use crate::stream::own_stream;

/// As a pool's own.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// In place of the count, while the pool goes to sleep. From then on, its own checks refuse all.
const FALLING_ASLEEP: usize = usize::MAX;

/// Counts who may touch a pool's memory without its knowing: views, open uses, and calls in progress.
#[derive(Default)]
pub(crate) struct Wakefulness(AtomicUsize);

/// While this lives, a pool does not begin to sleep.
pub(crate) struct Awake(Arc<Wakefulness>);

struct FallingAsleep<'a>(&'a Wakefulness);

impl Wakefulness {
    /// `None` for a pool that cannot sleep. The pool may be asleep already, so ask it afterwards.
    pub(crate) fn stay_awake(this: &Option<Arc<Self>>) -> moorage::Result<Option<Awake>> {
        let Some(this) = this else { return Ok(None) };
        let entered = this.0.fetch_update(SeqCst, SeqCst, |count| count.checked_add(1));
        entered.map(|_| Some(Awake(Arc::clone(this)))).map_err(|_| Error::Suspended)
    }

    /// Fails with the count.
    fn begin_to_sleep(&self) -> Result<FallingAsleep<'_>, usize> {
        self.0.compare_exchange(0, FALLING_ASLEEP, SeqCst, SeqCst).map(|_| FallingAsleep(self))
    }
}

impl Drop for Awake {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, SeqCst);
    }
}

impl Drop for FallingAsleep<'_> {
    fn drop(&mut self) {
        self.0.0.store(0, SeqCst);
    }
}

/// A pool for the contents of `memory`, which lasts for one sleep.
fn new_store(memory: MemoryType) -> moorage::Result<moorage::Pool> {
    let kind = if memory.is_cpu_accessible() { Kind::Host } else { Kind::Pinned };
    moorage::Pool::builder(Device::open(&name_of_device(memory))?.source(kind)?).build()
}

#[pymethods]
impl Pool {
    /// Ends its keys and gives all its memory back to the driver, but keeps its addresses. Returns the bytes
    /// that went back. It first waits for the work on its GPU.
    ///
    /// With `keep` the contents are copied out, to the pool `store` if there is one, and back by `resume`.
    /// That copy is in host memory, so a host pool lowers the process's resident size only without `keep`.
    /// A pool that is asleep already raises `Suspended`.
    ///
    /// A loan, an open use, and a view that the CPU can reach raise `Busy`. Touching a GPU's view or a
    /// tensor during the sleep is invalid, and may crash the process.
    #[pyo3(signature = (*, keep = true, store = None))]
    fn suspend(&self, py: Python<'_>, keep: bool, store: Option<&Pool>) -> PyResult<usize> {
        let refusal =
            || Error::Unsupported("this pool cannot sleep; make it with suspendable=True".into());
        let wakefulness = self.wakefulness.as_deref().ok_or_else(refusal).or_raise(py)?;
        let _falling_asleep = wakefulness.begin_to_sleep().map_err(|count| match count {
            FALLING_ASLEEP => exception_of_class(py, "Suspended", Error::Suspended),
            _ => {
                let message = format!(
                    "the pool cannot be suspended: views or open uses of its buffers: {count}; delete \
                     the memoryviews, arrays and tensors that were made from them"
                );
                exception_of_class(py, "Busy", message)
            }
        })?;
        self.call(py, |pool| {
            store.map_or(Ok(()), |store| store.origin.check_has_memory())?;
            let (memory, patience) =
                (pool.memory_type(), self.patience.unwrap_or(DEFAULT_PATIENCE));
            wait_for_all(&self.gpu_memory.fences()?, "the work on the pool's GPU", patience)?;
            let store =
                keep.then(|| store.map_or_else(|| new_store(memory), |it| Ok(it.pool().clone())));
            let (store, stream) = (store.transpose()?, own_stream(memory)?);
            let contents = store
                .as_ref()
                .map_or(Contents::Discard, |store| Contents::Keep { store, stream: &stream });
            // SAFETY: no view is alive and none can be made. Tensors are the program's promise.
            unsafe { pool.suspend_unchecked(contents) }
        })
    }

    /// Wakes it at the same addresses, with new keys. After an error it is still asleep, with its contents.
    /// It does nothing to a pool that is awake.
    fn resume(&self, py: Python<'_>) -> PyResult<()> {
        if self.wakefulness.is_none() {
            return Ok(());
        }
        // The second step releases the store that `suspend` made.
        self.call(py, |pool| pool.resume().map(|()| _ = moorage::collect()))
    }

    /// Whether it is asleep.
    #[getter]
    fn is_suspended(&self) -> bool {
        self.pool().is_suspended()
    }
}
