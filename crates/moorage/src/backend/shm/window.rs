//! A peer's shared chunk, mapped here.

use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use rustix::mm::ProtFlags;
use rustix::param::page_size;

use super::domain::{Key, NAME};
use super::segment::Segment;
use crate::backend::host::Mapping;
use crate::backend::host::memfd::{self, READ_WRITE};
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, RemoteAddress, Span};
use crate::region::{Access, Atomic, Rma, Width, Window, forward_to_atomic};

#[derive(Debug)]
pub(super) struct Mapper;

// SAFETY: see `Mapped`.
unsafe impl Rma for Mapper {
    fn domain_name(&self) -> &str {
        NAME
    }

    unsafe fn open(
        &self,
        key: &[u8],
        address: RemoteAddress,
        len: usize,
    ) -> Result<Box<dyn Window>> {
        let key = Key::decode(key)?;
        let start = address.0.wrapping_sub(key.base) as usize;
        check_bounds(start.wrapping_sub(key.offset), len, key.len)?;
        let file = key.locator.open()?;
        memfd::check(file.as_fd(), Segment::file_len(key.segment_len))?;

        let page = page_size();
        let writes = [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC];
        let is_writable = writes.into_iter().any(|right| key.access.contains(right));
        let rights = if is_writable { READ_WRITE } else { ProtFlags::READ };
        let lead = start % page;
        let pages = (lead + len).max(1).next_multiple_of(page);
        let data = memfd::map(file.as_fd(), start - lead, pages, rights)?;
        let stamps = memfd::map(file.as_fd(), key.segment_len, page, ProtFlags::READ)?;
        let window = Mapped { address: data.address().offset(lead), len, key, stamps, _data: data };
        window.reach(Access::LOCAL, 0, 0)?;
        Ok(Box::new(window))
    }
}

#[derive(Debug)]
struct Mapped {
    address: Address,
    len: usize,
    key: Key,
    stamps: Mapping,
    _data: Mapping,
}

impl Mapped {
    /// The address of a range, if the key still holds and gives `right` to it.
    #[inline]
    fn reach(&self, right: Access, offset: usize, len: usize) -> Result<Address> {
        check_bounds(offset, len, self.len)?;
        if !self.key.access.contains(right) {
            let reason = format!("the key gives {}, not {right}", self.key.access);
            return Err(Error::invalid("access", reason));
        }
        let stamp = self.stamps.address().offset(self.key.place * 8);
        // SAFETY: the word is aligned and within the page. Relaxed loads work on read-only memory.
        if unsafe { AtomicU64::from_ptr(stamp.as_ptr()) }.load(Ordering::Relaxed) != self.key.stamp
        {
            return Err(Error::invalid("shm key", "it is stale: its memory was deregistered"));
        }
        Ok(self.address.offset(offset))
    }

    #[inline]
    fn reach_for(&self, local: Span, right: Access, offset: usize) -> Result<Address> {
        if !local.memory.is_cpu_accessible() {
            return Err(Error::NotCpuAccessible(local.memory));
        }
        self.reach(right, offset, local.len)
    }
}

// SAFETY: each copy is over when its call returns.
unsafe impl Window for Mapped {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        let remote = self.reach_for(local, Access::REMOTE_WRITE, offset)?;
        // SAFETY: the remote range is mapped writable, and the caller vouches for the local one.
        unsafe { ptr::copy(local.address.as_ptr::<u8>(), remote.as_ptr(), local.len) };
        Ok(())
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        let remote = self.reach_for(local, Access::REMOTE_READ, offset)?;
        // SAFETY: the remote range is mapped, and the caller vouches for the local one.
        unsafe { ptr::copy(remote.as_ptr::<u8>(), local.address.as_ptr(), local.len) };
        Ok(())
    }

    forward_to_atomic!();

    unsafe fn atomic(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        _: Duration,
    ) -> Result<u64> {
        let word = self.reach(Access::REMOTE_ATOMIC, offset, width.bytes())?;
        width.check_aligned(word.0 as u64)?;
        // SAFETY: the word is aligned, and mapped writable for as long as the window lasts.
        Ok(unsafe { operation.apply(width, word) })
    }

    fn flush(&self, _: Duration) -> Result<()> {
        fence(Ordering::SeqCst);
        Ok(())
    }

    fn mapped(&self) -> Option<Address> {
        self.key.access.contains(Access::REMOTE_READ | Access::REMOTE_WRITE).then_some(self.address)
    }
}
