//! Memory that a framework owns, as the source of one block pool.

use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::deferred::Deferred;
use crate::error::{Error, Result};
use crate::memory::{Allocation, MemoryType, Source, Span};
use crate::process::Origin;
use crate::sync::panics::contain;
use crate::sync::{is_inside_backend_call, unshared};

/// Whatever keeps a span mapped.
type Owner = Box<dyn Send>;

/// The owners whose stores ended under a pool's lock.
static DEFERRED_OWNERS: Deferred<Owner> = Deferred::new();

/// It hands out its span from the bottom up, in one piece unless registrations must be smaller.
///
/// Each piece holds a reference to it until that piece is deregistered and released, and for good if it
/// is in quarantine. So dropping the store is the moment to drop the owner.
pub(in crate::pool) struct Store {
    span: Span,
    /// The offset of the next piece. It changes only under the pool's growth lock.
    next: AtomicUsize,
    /// The mutex is there only to make it `Sync`.
    owner: Mutex<Option<Owner>>,
    origin: Origin,
}

impl Store {
    /// # Safety
    ///
    /// While `owner` lives, `span` keeps the promises that [`Source`] makes of an allocation.
    pub(in crate::pool) unsafe fn new(span: Span, owner: Owner) -> Self {
        Self { span, next: 0.into(), owner: Mutex::new(Some(owner)), origin: Origin::here() }
    }

    pub(in crate::pool) fn span(&self) -> Span {
        self.span
    }

    /// Leaves out its first `bytes`. For a store that has handed out nothing yet.
    pub(in crate::pool) fn skip(&self, bytes: usize) {
        self.next.store(bytes, Relaxed);
    }
}

// SAFETY: pieces lie in the span, which the owner keeps valid for as long as `self` lives. A pool
// releases its last pieces or all of them, and then allocates none below one that it still has.
unsafe impl Source for Store {
    fn memory_type(&self) -> MemoryType {
        self.span.memory
    }

    fn granularity(&self) -> usize {
        1
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        let offset = self.next.load(Relaxed);
        let piece = self.span.part(offset, size)?;
        if !piece.address.0.is_multiple_of(alignment) {
            return Err(Error::invalid("alignment", "adopted memory cannot be moved to meet it"));
        }
        self.next.store(offset + size, Relaxed);
        Ok(Allocation::new(piece.address, size, offset))
    }

    unsafe fn release(&self, piece: Allocation) -> Result<()> {
        // A pool whose domain ran out of keys tries again.
        self.next.fetch_min(piece.token, Relaxed);
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let Some(owner) = unshared(&mut self.owner).take() else { return };
        // Its destructor may call Moorage. In a forked child, queuing it leaks it.
        if is_inside_backend_call() || !self.origin.is_here() {
            DEFERRED_OWNERS.push(self.origin, owner);
        } else {
            drop_owner(owner);
        }
    }
}

/// A panic ends here, once the panic hook has shown it. The call that it would fail may be any pool's.
fn drop_owner(owner: Owner) {
    contain(|| drop(owner));
}

pub(in crate::pool) fn has_deferred_owners() -> bool {
    !DEFERRED_OWNERS.is_empty()
}

/// Drops the owners that had to wait for a pool's lock, unless this thread holds one too.
pub(in crate::pool) fn drop_deferred_owners() {
    if !is_inside_backend_call() {
        DEFERRED_OWNERS.drain().for_each(drop_owner);
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Store").field(&self.span).finish()
    }
}
