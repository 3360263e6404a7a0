//! Memory that the kernel or a card may change behind the compiler's back.

use std::ptr;

use moorage::memory::{Address, MemoryType, Span};
use rustix::mm::{self, MapFlags, ProtFlags};

/// A private mapping of zeroes, read and written only by volatile copies.
pub(crate) struct Pages(pub(crate) Span);

impl Pages {
    pub(crate) fn new(len: usize) -> Self {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) };
        Self(Span { address: Address::of(start.unwrap()), len, memory: MemoryType::HOST })
    }

    pub(crate) fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        let start = self.0.part(offset, len).unwrap().address;
        // SAFETY: the bytes lie in the mapping.
        (0..len).map(|at| unsafe { start.offset(at).as_ptr::<u8>().read_volatile() }).collect()
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        let start = self.0.part(offset, bytes.len()).unwrap().address;
        for (at, &byte) in bytes.iter().enumerate() {
            // SAFETY: the byte lies in the mapping, and no reference points there.
            unsafe { start.offset(at).as_ptr::<u8>().write_volatile(byte) };
        }
    }

    pub(crate) fn make_read_only(&self) {
        // SAFETY: the mapping is ours, and no reference points into it.
        unsafe { mm::mprotect(self.0.address.as_ptr(), self.0.len, mm::MprotectFlags::READ) }
            .unwrap();
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference points into it.
        let _ = unsafe { mm::munmap(self.0.address.as_ptr(), self.0.len) };
    }
}
