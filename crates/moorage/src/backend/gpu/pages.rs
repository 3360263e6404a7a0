//! Address ranges that are backed piece by piece, through virtual memory management.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::context::Context;
use super::driver::{Driver, Handle};
use crate::error::{Error, Result, byte_count};
use crate::memory::{Address, Reservation};
use crate::sync::{lock, unshared};

/// A reserved range of equal slots, each empty or mapped to physical memory of its own.
///
/// A driver unmaps only whole mappings, so any slot can be emptied only if none shares one.
#[derive(Debug)]
pub(super) struct Slots {
    pub(super) context: &'static Context,
    /// What the driver reserved. It is padded, since HIP does not always honour an alignment.
    reserved: (Address, usize),
    start: Address,
    pub(super) slot_size: usize,
    /// The physical memory at each mapped offset. Older HIP frees it as soon as its handle is
    /// released, mapped or not, so the handles are kept.
    mapped: Mutex<BTreeMap<usize, Handle>>,
}

impl Slots {
    /// Reserves `size` bytes at a multiple of `alignment`, which divides `slot_size`.
    pub(super) fn reserve(
        context: &'static Context,
        size: usize,
        slot_size: usize,
        alignment: usize,
    ) -> Result<Self> {
        let len = byte_count(size.saturating_add(alignment), 1)?;
        let base = context.acquire(size, |driver| driver.reserve_addresses(len, alignment))?;
        let start = Address(base.0.next_multiple_of(alignment));
        Ok(Self { context, reserved: (base, len), start, slot_size, mapped: Mutex::default() })
    }

    pub(super) fn address(&self, offset: usize) -> Address {
        self.start.offset(offset)
    }

    pub(super) fn physical(&self, offset: usize) -> Option<Handle> {
        lock(&self.mapped).get(&offset).copied()
    }

    /// Maps a run of slots, each to what `physical` gives, and opens them to the device: all of
    /// them, or on failure none.
    ///
    /// # Safety
    ///
    /// The slots are in the range and empty, and `physical` gives new handles of a slot's size.
    pub(super) unsafe fn fill(
        &self,
        offset: usize,
        len: usize,
        physical: impl Fn(&dyn Driver) -> Result<Handle>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the slots and the handles. What is undone on failure was
        // made here, and nobody has used it.
        self.context.acquire(len, |driver| unsafe {
            let mapped = (offset..offset + len).step_by(self.slot_size).try_for_each(|slot| {
                let handle = physical(driver)?;
                driver.map(self.address(slot), self.slot_size, handle).inspect_err(|_| {
                    let _ = driver.release_physical(handle);
                })?;
                lock(&self.mapped).insert(slot, handle);
                Ok(())
            });
            mapped.and_then(|()| driver.grant_access(self.address(offset), len)).inspect_err(|_| {
                let _ = self.empty(driver, offset, len);
            })
        })
    }

    /// Empties every mapped slot of a run, and reports the first failure.
    ///
    /// # Safety
    ///
    /// Nothing uses the slots any more.
    pub(super) unsafe fn empty(
        &self,
        driver: &dyn Driver,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let run: Vec<_> =
            lock(&self.mapped).range(offset..offset + len).map(|(&at, &it)| (at, it)).collect();
        // SAFETY: each slot is one whole mapping, which the caller is done with. Its handle
        // leaves the table before it is released, so that happens once.
        let outcomes = run.into_iter().map(|(slot, handle)| unsafe {
            driver.unmap(self.address(slot), self.slot_size)?;
            lock(&self.mapped).remove(&slot);
            driver.release_physical(handle)
        });
        outcomes.fold(Ok(()), Result::and)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        let (base, len) = self.reserved;
        // SAFETY: the range ends with its owner, and is freed only once nothing is mapped in it.
        let _ = self.context.call(|driver| unsafe {
            let _ = self.empty(driver, 0, len);
            if unshared(&mut self.mapped).is_empty() {
                driver.free_addresses(base, len)?;
            }
            Ok(())
        });
    }
}

/// A pool's range, with one slot for each page.
#[derive(Debug)]
pub(super) struct Pages(Slots);

impl Pages {
    pub(super) fn reserve(context: &'static Context, size: usize, page: usize) -> Result<Self> {
        check_size(size, page)?;
        Slots::reserve(context, size, page, page).map(Self)
    }
}

/// Checks that `size` is one or more whole steps.
pub(super) fn check_size(size: usize, step: usize) -> Result<()> {
    if size > 0 && size.is_multiple_of(step) {
        return Ok(());
    }
    Err(Error::invalid("size", format_args!("{size} is not a positive multiple of {step}")))
}

// SAFETY: the start is aligned to the page, and a committed page is device memory of its own that
// stays mapped and accessible until it is decommitted.
unsafe impl Reservation for Pages {
    fn address(&self) -> Address {
        self.0.start
    }

    unsafe fn commit(&self, offset: usize, len: usize) -> Result<()> {
        let page = self.0.slot_size;
        // SAFETY: the caller vouches for the pages, and each handle is new and a page long.
        unsafe { self.0.fill(offset, len, |driver| driver.create_physical(page, false)) }
    }

    unsafe fn decommit(&self, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the caller is done with the pages.
        self.0.context.call(|driver| unsafe { self.0.empty(driver, offset, len) })
    }
}
