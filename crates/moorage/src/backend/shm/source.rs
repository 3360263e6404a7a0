//! Chunks that another process can map.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rustix::param::page_size;

use super::file;
use super::segment::Segment;
use crate::backend::host::{backable_memory, unbackable};
use crate::error::{Error, Result, check_alignment, round_up};
use crate::memory::{Address, Allocation, MemoryType, Source};
use crate::sync::{Ceiling, lock, unshared};

#[derive(Debug)]
pub(super) struct SharedChunks {
    chunks: Mutex<HashMap<Address, Arc<Segment>>>,
    promised: Ceiling,
}

impl SharedChunks {
    pub(super) fn new() -> Self {
        Self { chunks: Mutex::default(), promised: Ceiling::new(backable_memory()) }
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
        Some(self.promised.limit())
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        let len = round_up(size, page_size())?;
        let refusal = |held| unbackable("memfd_create", len, held, self.promised.limit());
        self.promised.charge(len).map_err(refusal)?;
        let segment = file::reserve(len, alignment)
            .and_then(|reservation| Segment::new(reservation, 0, len))
            .inspect_err(|_| self.promised.refund(len))?;
        let address = segment.address();
        lock(&self.chunks).insert(address, segment);
        Ok(Allocation::new(address, len, 0))
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        let segment = lock(&self.chunks).remove(&allocation.address);
        let segment = segment.ok_or(Error::UnknownAddress(allocation.address))?;
        self.promised.refund(segment.len());
        Ok(())
    }
}

impl Drop for SharedChunks {
    /// An allocation stays valid until it is released, even without its source.
    fn drop(&mut self) {
        unshared(&mut self.chunks).drain().for_each(std::mem::forget);
    }
}
