//! Host memory that UCX allocates, which peers on this machine can map.

use std::sync::Arc;

use rustix::param::page_size;

use super::api::UCS_MEMORY_TYPE_HOST;
use super::domain::{UcxDomain, UcxRegistration};
use crate::backend::host::unbackable;
use crate::error::{Error, Result, byte_count, check_alignment};
use crate::memory::{Address, Allocation, MemoryType, Source};
use crate::region::{Access, Adopted};

#[derive(Debug)]
pub(super) struct UcxSource {
    pub(super) domain: Arc<UcxDomain>,
    pub(super) access: Access,
}

impl UcxSource {
    /// Maps `size` bytes after `padding`. Gives `None` if that does not reach the alignment.
    fn map(&self, size: usize, padding: usize, alignment: usize) -> Result<Option<Allocation>> {
        let len = byte_count(size, 1)?.saturating_add(padding);
        // UCX would fill /dev/shm, or have the kernel kill the process, before it found out.
        let (worker, promised) = (&self.domain.0, &self.domain.0.promised);
        let mut state = worker.lock()?;
        promised
            .charge(len)
            .map_err(|held| unbackable("ucp_mem_map", len, held, promised.limit()))?;
        // SAFETY: UCX supplies the bytes.
        let (mapping, key) =
            unsafe { state.context.map(None, len, UCS_MEMORY_TYPE_HOST, self.access) }
                .inspect_err(|_| promised.refund(len))?;
        let skip = mapping.start.0.wrapping_neg() & (alignment - 1);
        if skip > padding {
            // SAFETY: the mapping is new, and nobody has seen it.
            promised.refund(unsafe { state.unmap(mapping) }?);
            return Ok(None);
        }
        let mut allocation = Allocation::new(mapping.start.offset(skip), size, mapping.handle.0);
        allocation.registration = Some(Adopted {
            domain: self.domain.clone(),
            access: self.access,
            registration: Box::new(UcxRegistration::new(None, mapping, key)),
        });
        Ok(Some(allocation))
    }
}

fn physical_memory() -> usize {
    let system = rustix::system::sysinfo();
    (system.totalram as usize).saturating_mul(system.mem_unit as usize)
}

// SAFETY: each allocation is an aligned, zeroed part of its own host mapping, and a context that
// has mappings is never cleaned up.
unsafe impl Source for UcxSource {
    fn memory_type(&self) -> MemoryType {
        MemoryType::HOST
    }

    fn granularity(&self) -> usize {
        page_size()
    }

    fn capacity(&self) -> Option<usize> {
        Some(physical_memory())
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        // UCX promises no alignment, but nearly always gives whole pages.
        let mut padding = if alignment <= page_size() { 0 } else { alignment };
        let allocation = loop {
            match self.map(size, padding, alignment)? {
                Some(allocation) => break allocation,
                None => padding = alignment,
            }
        };
        // SAFETY: the bytes are ours alone. UCX may have taken them from the C heap, uninitialised.
        unsafe { allocation.address.as_ptr::<u8>().write_bytes(0, size) };
        Ok(allocation)
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        let mut state = self.domain.0.lock()?;
        let handle = Address(allocation.token);
        let mapping = state.context.find(allocation.address, handle);
        let mapping = mapping.ok_or(Error::UnknownAddress(allocation.address))?;
        // SAFETY: the mapping is live, and the caller is done with its bytes.
        unsafe { state.unmap(mapping) }.map(|len| self.domain.0.promised.refund(len))
    }
}
