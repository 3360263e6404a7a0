//! Allocations and reserved ranges.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::Sim;
use super::calls::{Call, exhausted};
use super::device::Device;
use super::handles::{Handles, Imported};
use crate::error::{Error, Result, check_alignment};
use crate::memory::{
    Address, Allocation, ExportedPart, Kind, Mapped, MemoryType, Reservation, Source, Span, Vendor,
    not_shareable,
};
use crate::sync::lock;

const GRANULARITY: usize = 256;

/// Its device memory, by which a [pool](crate::Pool::grant_access) knows a peer.
impl From<&Sim> for MemoryType {
    fn from(sim: &Sim) -> Self {
        sim.device.memory_type(Kind::Device)
    }
}

/// Any simulated device may be a peer. Kernels reach memory through its own device, so no rights
/// are kept.
fn grant_access(device: &Device, peer: MemoryType) -> Result<()> {
    device.enter(Call::GrantAccess, 0)?;
    if peer.vendor == Vendor::Sim {
        lock(&device.peers).insert(peer.device);
        return Ok(());
    }
    Err(Error::Unsupported(format!("{device} has no path to the device of {peer} memory")))
}

#[derive(Debug)]
pub(super) struct SimSource {
    device: Arc<Device>,
    memory: MemoryType,
    /// What backs its memory, if it is shareable.
    handles: Option<Arc<Handles>>,
}

impl SimSource {
    pub(super) fn new(device: &Arc<Device>, kind: Kind) -> Result<Self> {
        if device.settings.address_only && kind != Kind::Device {
            let reason = format!("{device} is address-only, so it has no {kind} memory");
            return Err(Error::Unsupported(reason));
        }
        Ok(Self { device: Arc::clone(device), memory: device.memory_type(kind), handles: None })
    }

    fn check_shares(&self) -> Result<()> {
        if self.memory.is_gpu() && !self.device.settings.address_only {
            return Ok(());
        }
        let reason = "a simulated device shares only device memory, and none if it is address-only";
        Err(Error::Unsupported(reason.into()))
    }

    pub(super) fn span(&self, allocation: &Allocation) -> Span {
        Span { address: allocation.address, len: allocation.len, memory: self.memory }
    }

    /// Releases an allocation, running `before` once that is sure to succeed.
    ///
    /// # Safety
    ///
    /// As for [`Source::release`].
    pub(super) unsafe fn release_after(
        &self,
        allocation: &Allocation,
        before: impl FnOnce(),
    ) -> Result<()> {
        let (device, address, id) = (&self.device, allocation.address, allocation.token as u64);
        device.enter(Call::Release, allocation.len)?;
        device.block_free()?;
        if !lock(&device.memory).is_live(address, id) {
            let misuse = format!("{address} was released twice, or never allocated");
            device.violation(Call::Release.name(), misuse);
            return Err(Error::UnknownAddress(address));
        }
        before();
        device.check_unused(Call::Release.name(), self.span(allocation));
        self.handles.iter().for_each(|handles| handles.close(device, self.span(allocation)));
        // SAFETY: the caller says that nothing uses it.
        unsafe { lock(&device.memory).release(address, id) };
        Ok(())
    }
}

// SAFETY: a space hands each page to one block at a time, aligned as asked, and unmaps no CPU
// memory that is still allocated. That memory is anonymous and writable, so it is initialised.
unsafe impl Source for SimSource {
    fn memory_type(&self) -> MemoryType {
        self.memory
    }

    fn granularity(&self) -> usize {
        GRANULARITY
    }

    fn capacity(&self) -> Option<usize> {
        self.device.settings.capacity.filter(|_| self.memory.is_gpu())
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        self.device.enter(Call::Allocate, size)?;
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        let len = size.checked_next_multiple_of(GRANULARITY);
        let len = len.ok_or_else(|| exhausted(Call::Allocate, size, "no address space is left"))?;
        let device = &self.device;
        let (span, id) =
            lock(&device.memory).reserve(Call::Allocate, self.memory, len, alignment)?;
        let committed = match &self.handles {
            Some(handles) => handles.commit(device, Call::Allocate, span, [len]),
            None => lock(&device.memory).commit(Call::Allocate, span, None),
        };
        if let Err(cause) = committed {
            // SAFETY: nobody has seen the block.
            unsafe { lock(&device.memory).release(span.address, id) };
            return Err(cause);
        }
        Ok(Allocation::new(span.address, len, id as usize))
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.release_after(&allocation, || ()) }
    }

    fn page_size(&self) -> Option<usize> {
        self.memory.is_gpu().then_some(self.device.settings.page_size)
    }

    fn large_page_size(&self) -> Option<usize> {
        self.page_size().and(self.device.settings.large_page_size)
    }

    fn grant_access(&self, peer: MemoryType) -> Result<()> {
        grant_access(&self.device, peer)
    }

    fn reserve(&self, size: usize, page: usize) -> Result<Box<dyn Reservation>> {
        let Some(least) = self.page_size() else {
            return Err(Error::Unsupported(format!("{} memory cannot grow by pages", self.memory)));
        };
        self.device.enter(Call::Reserve, size)?;
        check_alignment(page)?;
        check_pages("page", page, least)?;
        check_pages("size", size, page)?;
        let range = DeviceRange::new(&self.device, Call::Reserve, size, page)?;
        let handles = self.handles.clone();
        Ok(Box::new(SimReservation { range, page, pieces: Mutex::default(), handles }))
    }

    fn shareable(&self) -> Result<Arc<dyn Source>> {
        self.check_shares()?;
        let (device, memory) = (Arc::clone(&self.device), self.memory);
        Ok(Arc::new(Self { device, memory, handles: Some(Arc::default()) }))
    }

    unsafe fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        self.handles.as_ref().ok_or_else(|| not_shareable(self.memory))?.export(&self.device, span)
    }

    unsafe fn import(&self, parts: Vec<ExportedPart>, _: bool) -> Result<Box<dyn Mapped>> {
        self.check_shares()?;
        Ok(Box::new(Imported::new(&self.device, &parts)?))
    }

    fn is_alive(&self) -> bool {
        self.device.is_alive()
    }
}

pub(super) fn check_pages(what: &'static str, len: usize, page: usize) -> Result<()> {
    if len == 0 || !len.is_multiple_of(page) {
        return Err(Error::invalid(what, format_args!("{len} is not one or more pages of {page}")));
    }
    Ok(())
}

/// A block of device addresses, released on drop with whatever backs it.
#[derive(Debug)]
pub(super) struct DeviceRange {
    pub(super) device: Arc<Device>,
    pub(super) span: Span,
    id: u64,
}

impl DeviceRange {
    pub(super) fn new(device: &Arc<Device>, call: Call, len: usize, page: usize) -> Result<Self> {
        let memory = device.memory_type(Kind::Device);
        let (span, id) = lock(&device.memory).reserve(call, memory, len, page)?;
        Ok(Self { device: Arc::clone(device), span, id })
    }
}

impl Drop for DeviceRange {
    fn drop(&mut self) {
        if self.device.may_destroy("a mapping") {
            self.device.check_unused("dropping a mapping", self.span);
            // SAFETY: the CPU cannot use device memory.
            unsafe { lock(&self.device.memory).release(self.span.address, self.id) };
        }
    }
}

#[derive(Debug)]
struct SimReservation {
    range: DeviceRange,
    page: usize,
    /// The end of each piece that goes back only whole, by its offset.
    pieces: Mutex<BTreeMap<usize, usize>>,
    /// Its source's, if that is shareable.
    handles: Option<Arc<Handles>>,
}

impl SimReservation {
    fn enter(&self, call: Call, offset: usize, len: usize) -> Result<Span> {
        self.range.device.enter(call, len)?;
        check_pages("length", len, self.page)?;
        if offset != 0 {
            check_pages("offset", offset, self.page)?;
        }
        self.range.span.part(offset, len)
    }

    /// Commits a run. If it is shareable, `objects` are the lengths of what backs it.
    fn back(&self, offset: usize, len: usize, objects: impl Iterator<Item = usize>) -> Result<()> {
        let (span, device) = (self.enter(Call::Commit, offset, len)?, &self.range.device);
        if lock(&device.memory).committed_in(span) != 0 {
            let misuse = format!("some of {len} bytes at {} are already committed", span.address);
            return Err(device.violation(Call::Commit.name(), misuse));
        }
        match &self.handles {
            Some(handles) => handles.commit(device, Call::Commit, span, objects),
            None => lock(&device.memory).commit(Call::Commit, span, None),
        }
    }

    /// Forgets the pieces of a run, and returns true, unless it has only a part of one.
    fn remove_pieces(&self, offset: usize, len: usize) -> bool {
        let mut pieces = lock(&self.pieces);
        let is_inside =
            |at: usize| pieces.range(..at).next_back().is_some_and(|(_, &end)| at < end);
        if is_inside(offset) || is_inside(offset + len) {
            return false;
        }
        while let Some((&start, _)) = pieces.range(offset..offset + len).next() {
            pieces.remove(&start);
        }
        true
    }
}

// SAFETY: the range is a block that is aligned to the page, and lives until this is dropped.
unsafe impl Reservation for SimReservation {
    fn address(&self) -> Address {
        self.range.span.address
    }

    unsafe fn commit(&self, offset: usize, len: usize) -> Result<()> {
        self.back(offset, len, std::iter::repeat_n(self.page, len / self.page))
    }

    unsafe fn commit_pieces(&self, mut offset: usize, pieces: &[usize]) -> Result<()> {
        pieces.iter().try_for_each(|&len| check_pages("piece", len, self.page))?;
        self.back(offset, pieces.iter().sum(), pieces.iter().copied())?;
        for len in pieces {
            lock(&self.pieces).insert(offset, offset + len);
            offset += len;
        }
        Ok(())
    }

    fn grant_access(&self, peer: MemoryType) -> Result<()> {
        grant_access(&self.range.device, peer)
    }

    unsafe fn revoke_access(&self, _: MemoryType) -> Result<()> {
        self.range.device.enter(Call::RevokeAccess, 0)
    }

    unsafe fn decommit(&self, offset: usize, len: usize) -> Result<()> {
        let (span, device) = (self.enter(Call::Decommit, offset, len)?, &self.range.device);
        device.block_free()?;
        device.check_unused(Call::Decommit.name(), span);
        if !self.remove_pieces(offset, len) {
            let misuse = format!("{len} bytes at {} have only a part of a piece", span.address);
            return Err(device.violation(Call::Decommit.name(), misuse));
        }
        if lock(&device.memory).committed_in(span) != len {
            let misuse = format!("some of {len} bytes at {} are not committed", span.address);
            return Err(device.violation(Call::Decommit.name(), misuse));
        }
        self.handles.iter().for_each(|handles| handles.close(device, span));
        lock(&device.memory).decommit(span);
        Ok(())
    }
}

impl Drop for SimReservation {
    fn drop(&mut self) {
        let DeviceRange { device, span, .. } = &self.range;
        if let Some(handles) = self.handles.as_ref().filter(|_| device.origin.is_here()) {
            handles.close(device, *span);
        }
    }
}
