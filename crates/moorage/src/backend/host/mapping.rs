//! Owned, aligned ranges of address space.

use std::ptr;

use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use crate::error::{Error, Result};
use crate::memory::Address;
use crate::os::refusal;
use crate::process::Origin;

/// A range that is unmapped when dropped. It gives out no references to its bytes.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: Address,
    len: usize,
    origin: Origin,
}

impl Mapping {
    /// Zeroed private memory. The kernel maps it in units of `page`, which divides `len`.
    pub(super) fn private(
        len: usize,
        alignment: usize,
        page: usize,
        flags: MapFlags,
    ) -> Result<Self> {
        if alignment <= page {
            return Self::anonymous(len, ProtFlags::READ | ProtFlags::WRITE, flags);
        }
        // The padding of such a mapping costs nothing, and valgrind is slow to change rights.
        if flags.contains(MapFlags::NORESERVE) {
            return Self::aligned(len, alignment, page, ProtFlags::READ | ProtFlags::WRITE, flags);
        }
        let mapping = Self::inaccessible(len, alignment, page, flags)?;
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is ours, and only gains rights.
        unsafe { mm::mprotect(mapping.address.as_ptr(), len, access) }
            .map_err(|errno| refusal("mprotect", len, errno))?;
        Ok(mapping)
    }

    /// Address space with no rights, which the kernel does not count as memory.
    pub(crate) fn inaccessible(
        len: usize,
        alignment: usize,
        page: usize,
        flags: MapFlags,
    ) -> Result<Self> {
        Self::aligned(len, alignment, page, ProtFlags::empty(), flags)
    }

    fn aligned(
        len: usize,
        alignment: usize,
        page: usize,
        access: ProtFlags,
        flags: MapFlags,
    ) -> Result<Self> {
        let padded = len.checked_add(alignment.saturating_sub(page));
        let padded = padded.ok_or(Error::Overflow { count: len, item_size: 1 })?;
        let mut mapping = Self::anonymous(padded, access, flags)?;
        let head = mapping.address.0.wrapping_neg() & (alignment - 1);
        // SAFETY: nobody has seen the mapping yet, and each trimmed end leaves it at once.
        unsafe {
            unmap(mapping.address, head)?;
            (mapping.address, mapping.len) = (mapping.address.offset(head), padded - head);
            unmap(mapping.address.offset(len), mapping.len - len)?;
            mapping.len = len;
        }
        Ok(mapping)
    }

    fn anonymous(len: usize, access: ProtFlags, flags: MapFlags) -> Result<Self> {
        let flags = flags | MapFlags::PRIVATE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, flags) }
            .map_err(|errno| refusal("mmap", len, errno))?;
        Ok(Self { address: Address::of(start), len, origin: Origin::here() })
    }

    pub(crate) fn address(&self) -> Address {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Leaves the range mapped, for the caller to [`unmap`].
    pub(super) fn leak(self) -> Address {
        std::mem::ManuallyDrop::new(self).address
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.origin.is_here() {
            // SAFETY: the range is ours, and whoever was given its address promised not to
            // outlive it.
            let _ = unsafe { unmap(self.address, self.len) };
        }
    }
}

/// # Safety
///
/// The caller owns the range, and nothing uses it again.
pub(super) unsafe fn unmap(address: Address, len: usize) -> Result<()> {
    if len == 0 {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    unsafe { mm::munmap(address.as_ptr(), len) }.map_err(|errno| Error::os("munmap", errno))
}
