//! Sleep and wake by hand, on host memory.

use std::ptr;

use anyhow::Result;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::Bare;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(super) struct BareHost {
    /// A private mapping that is as long as the backup.
    start: *mut u8,
    backup: Vec<u8>,
}

impl BareHost {
    pub(super) fn new(len: usize) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self { start: start.cast(), backup: vec![0; len] })
    }

    fn bytes(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start, self.backup.len())
    }
}

impl Bare for BareHost {
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range is mapped, and only `self` reaches it.
        let all = unsafe { &mut *self.bytes() };
        all[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: as in `write`.
        let all = unsafe { &*self.bytes() };
        bytes.copy_from_slice(&all[offset..][..bytes.len()]);
        Ok(())
    }

    fn sleep_and_wake(&mut self) -> Result<()> {
        let (start, len) = (self.start, self.backup.len());
        let in_place = MapFlags::PRIVATE | MapFlags::FIXED;
        // SAFETY: the range is ours throughout, and is writable at both copies.
        unsafe {
            start.copy_to_nonoverlapping(self.backup.as_mut_ptr(), len);
            // Unlike `munmap`, this keeps the addresses from others.
            mmap_anonymous(start.cast(), len, ProtFlags::empty(), in_place)?;
            // Backing all pages in one call is faster than a fault for each.
            mmap_anonymous(start.cast(), len, READ_WRITE, in_place | MapFlags::POPULATE)?;
            start.copy_from_nonoverlapping(self.backup.as_ptr(), len);
        }
        Ok(())
    }
}

impl Drop for BareHost {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and nothing uses it again.
        let _ = unsafe { munmap(self.start.cast(), self.backup.len()) };
    }
}
