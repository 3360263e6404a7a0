//! Chunks that another process can map.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rustix::param::page_size;

use super::segment::Segment;
use crate::backend::host::{backable_memory, memfd, shared, unbackable};
use crate::error::{Error, Result, check_alignment, round_up};
use crate::memory::{Address, Allocation, Export, ExportedPart, Mapped, MemoryType, Source, Span};
use crate::sync::{Ceiling, lock, unshared};

#[derive(Debug)]
pub(super) struct SharedChunks {
    chunks: Mutex<HashMap<Address, Arc<Segment>>>,
    promised: Arc<Ceiling>,
    /// Whether it came from `shareable`, whose memory a forked child does not have.
    is_shareable: bool,
}

impl SharedChunks {
    pub(super) fn new() -> Self {
        let promised = Arc::new(Ceiling::new(backable_memory()));
        Self { chunks: Mutex::default(), promised, is_shareable: false }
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
        let segment = memfd::reserve(len, alignment)
            .and_then(|reservation| Segment::new(reservation, 0, len))
            .and_then(|segment| match self.is_shareable {
                true => shared::hide_from_children(segment.address(), len).map(|()| segment),
                false => Ok(segment),
            })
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

    fn shareable(&self) -> Result<Arc<dyn Source>> {
        let promised = Arc::clone(&self.promised);
        Ok(Arc::new(Self { chunks: Mutex::default(), promised, is_shareable: true }))
    }

    unsafe fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        let segment = Segment::holding(span).ok_or(Error::UnknownAddress(span.address))?;
        let file = Export::File(memfd::duplicate(segment.file())?);
        let offset = span.address.0 - segment.address().0;
        Ok(vec![ExportedPart::new(file, Segment::file_len(segment.len()), offset, span.len)])
    }

    unsafe fn import(&self, parts: Vec<ExportedPart>, writable: bool) -> Result<Box<dyn Mapped>> {
        Ok(Box::new(shared::import(parts, writable)?))
    }
}

impl Drop for SharedChunks {
    /// An allocation stays valid until it is released, even without its source.
    fn drop(&mut self) {
        unshared(&mut self.chunks).drain().for_each(std::mem::forget);
    }
}
