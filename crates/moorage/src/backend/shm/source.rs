//! Chunks that another process can map.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustix::param::page_size;

use super::file;
use super::segment::{Segment, unbackable};
use crate::backend::host::backable_memory;
use crate::error::{Error, Result, check_alignment, round_up};
use crate::memory::{Address, Allocation, MemoryType, Source};
use crate::sync::{lock, unshared};

#[derive(Debug)]
pub(super) struct SharedChunks {
    chunks: Mutex<HashMap<Address, Arc<Segment>>>,
    promised: AtomicUsize,
    ceiling: usize,
}

impl SharedChunks {
    pub(super) fn new() -> Self {
        Self { chunks: Mutex::default(), promised: AtomicUsize::new(0), ceiling: backable_memory() }
    }
}

// SAFETY: each allocation is a writable mapping of a new, zeroed file that cannot shrink, and only
// `release` lets go of it. The answers are constants.
unsafe impl Source for SharedChunks {
    fn memory_type(&self) -> MemoryType {
        MemoryType::HOST
    }

    fn granularity(&self) -> usize {
        page_size()
    }

    fn capacity(&self) -> Option<usize> {
        Some(self.ceiling)
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        let len = round_up(size, page_size())?;
        let add = |held: usize| held.checked_add(len).filter(|&total| total <= self.ceiling);
        self.promised
            .fetch_update(Relaxed, Relaxed, add)
            .map_err(|held| unbackable(len, held, self.ceiling))?;
        let segment = file::reserve(len, alignment)
            .and_then(|reservation| Segment::new(reservation, 0, len))
            .inspect_err(|_| _ = self.promised.fetch_sub(len, Relaxed))?;
        let address = segment.address();
        lock(&self.chunks).insert(address, segment);
        Ok(Allocation::new(address, len, 0))
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        let segment = lock(&self.chunks).remove(&allocation.address);
        let segment = segment.ok_or(Error::UnknownAddress(allocation.address))?;
        self.promised.fetch_sub(segment.len(), Relaxed);
        Ok(())
    }
}

impl Drop for SharedChunks {
    /// An allocation stays valid until it is released, even without its source.
    fn drop(&mut self) {
        unshared(&mut self.chunks).drain().for_each(std::mem::forget);
    }
}
