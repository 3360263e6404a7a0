//! A registration cache's options.

use std::sync::Arc;

use super::handle::RegistrationCache;
use crate::error::{Error, Result};
use crate::memory::Inspector;
use crate::region::Domains;
use crate::size::ByteSize;

const MOST_ENTRIES: usize = 1 << 22;

/// The options of a [`RegistrationCache`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegistrationCacheBuilder {
    pub(super) domains: Domains,
    pub(super) max_entries: usize,
    pub(super) max_bytes: usize,
    pub(super) soft_limits: bool,
    pub(super) inspector: Option<Arc<dyn Inspector>>,
    pub(super) watch: bool,
}

impl RegistrationCacheBuilder {
    pub(super) fn new(domains: Domains) -> Self {
        Self {
            domains,
            max_entries: 4096,
            max_bytes: 16 << 30,
            soft_limits: false,
            inspector: None,
            watch: false,
        }
    }

    /// The most registrations at once, held ones included: 4096 by default, and at most
    /// 2<sup>22</sup>. Each costs up to 200 bytes from the start. With 0 nothing is kept, and each
    /// look-up registers for its one transfer.
    pub fn max_entries(self, entries: usize) -> Self {
        Self { max_entries: entries, ..self }
    }

    /// The most bytes registered at once, held ones included: 16 GiB by default. A span above this
    /// is registered for its one transfer, and does not count.
    pub fn max_bytes(self, size: ByteSize) -> Self {
        Self { max_bytes: size.0, ..self }
    }

    /// Where held entries fill a limit, registers for the one transfer instead of failing. The
    /// limits then bound only what is kept.
    pub fn soft_limits(self) -> Self {
        Self { soft_limits: true, ..self }
    }

    /// Asks the driver for the allocation's id at each look-up of memory that is not the host's,
    /// so that a freed and reissued address misses. It then registers whole allocations.
    ///
    /// A span may cross mappings that lie side by side, at the cost of one question for each.
    pub fn inspector(self, inspector: Arc<dyn Inspector>) -> Self {
        Self { inspector: Some(inspector), ..self }
    }

    /// Has the kernel report when host memory is unmapped, moved or discarded, so that nobody need
    /// invalidate it. A look-up never hits once `munmap`, `mremap` or `madvise` has returned.
    ///
    /// This starts one thread for the rest of the process, costs each look-up a system call, and
    /// needs userfaultfd of Linux 5.11, or of 6.10 on aarch64. Memory that the kernel cannot watch,
    /// such as a mapped file, is registered anew each time, and counted as
    /// [`unwatched`](super::CacheStats::unwatched).
    ///
    /// The kernel does not report `shmdt`, or a hole that is punched into shared memory through
    /// its file: invalidate those. It reports `madvise` before it discards, so do not look up the
    /// very bytes that another thread is discarding.
    pub fn watch(self) -> Self {
        Self { watch: true, ..self }
    }

    /// Makes the cache, which is empty.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if [`max_entries`](Self::max_entries) is above its most, and
    /// [`Error::Unavailable`] if the kernel does not allow [`watch`](Self::watch). The domains are not
    /// checked until the first look-up.
    pub fn build(self) -> Result<RegistrationCache> {
        if self.max_entries > MOST_ENTRIES {
            let reason = format!("{} is above {MOST_ENTRIES}", self.max_entries);
            return Err(Error::invalid("number of entries", reason));
        }
        RegistrationCache::new(self)
    }
}
