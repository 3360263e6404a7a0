//! A heap's local calls, for other threads than the one that makes its collectives.

use std::ops::Deref;
use std::sync::Arc;

use super::heap::SymmetricHeap;

/// Gives a thread every call of a heap that is not collective, also while another thread is in a
/// collective: OpenSHMEM's `SHMEM_THREAD_MULTIPLE`.
///
/// A collective waits for the transfers that were started before it, and holds up no later one. Drop
/// every accessor before [`destroy`](SymmetricHeap::destroy).
///
/// ```
/// # use std::sync::Arc;
/// # use moorage::backend::shm::{LocalGroup, Shm};
/// # use moorage::symmetric::SymmetricHeap;
/// let mut heap = SymmetricHeap::on_shared(Arc::new(LocalGroup::from_env()?), Shm::sharing()).build()?;
/// let (counter, accessor) = (heap.calloc::<u32>(1)?, heap.accessor());
/// let worker = std::thread::spawn(move || accessor.atomic_add(counter, 1, 0));
/// heap.malloc::<u8>(4096)?;
/// worker.join().unwrap()?;
/// heap.destroy()?;
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Debug)]
// It never gives out `&mut`, so its own copies of what only collectives use stay empty and unread.
pub struct Accessor(SymmetricHeap);

impl SymmetricHeap {
    /// A handle for another thread. Local.
    pub fn accessor(&self) -> Accessor {
        let mut heap = Self::new(self.council.clone(), self.fabric.clone(), self.options.clone());
        heap.shared = Arc::clone(&self.shared);
        Accessor(heap)
    }
}

impl Deref for Accessor {
    type Target = SymmetricHeap;

    #[inline]
    fn deref(&self) -> &SymmetricHeap {
        &self.0
    }
}

impl Clone for Accessor {
    fn clone(&self) -> Self {
        self.0.accessor()
    }
}
