//! Chunks from the driver's allocators.

use std::sync::Arc;

use super::context::Context;
use super::driver::{Allocator, DEVICE_PAGE, Driver, HandleTypes};
use super::export::Exports;
use super::import::import;
use super::pages::Pages;
use crate::error::{Error, Result, byte_count, check_alignment};
use crate::memory::{
    Address, Allocation, ExportedPart, Kind, Mapped, MemoryType, Reservation, Source, Span,
};

/// The alignment, and so the least step, of the stream-ordered pool.
const POOL_STEP: usize = 256;
/// Creating, mapping and opening a handle cost about the same whatever its size.
const LARGE_PAGE: usize = 32 << 20;

#[derive(Debug)]
pub(super) struct GpuSource {
    context: &'static Context,
    /// Owns the stream of a [`Allocator::Pool`].
    allocator: Allocator,
    /// Only if it is shareable.
    exports: Option<Exports>,
}

impl GpuSource {
    pub(super) fn new(context: &'static Context, allocator: Allocator) -> Self {
        Self { context, allocator, exports: None }
    }

    fn with_exports(&self, exports: Exports) -> Arc<dyn Source> {
        Arc::new(Self { context: self.context, allocator: self.allocator, exports: Some(exports) })
    }

    /// Fails, and says why, unless the driver can give this memory to another process.
    fn check_shareable(&self) -> Result<()> {
        let reason = match self.allocator {
            Allocator::Device | Allocator::FineGrained | Allocator::Uncached => return Ok(()),
            Allocator::Pool(_) => {
                "the driver's pool was made with no handle type; use plain device memory"
            }
            Allocator::Pinned | Allocator::WriteCombined => {
                "the driver exports none; share host memory, and pin it with `Gpu::domain`"
            }
            Allocator::Managed => "the driver exports none; use device memory",
        };
        Err(Error::Unsupported(format!(
            "this {} memory cannot be shared with other processes: {reason}",
            self.memory_type()
        )))
    }

    pub(super) fn driver_pool(context: &'static Context) -> Result<Self> {
        Ok(Self::new(context, Allocator::Pool(context.call(|driver| driver.create_stream())?)))
    }

    /// Gets memory that every stream may use at once.
    fn take(&self, driver: &dyn Driver, size: usize) -> Result<Address> {
        // SAFETY: a pool's stream lives as long as this source, and on failure nobody has seen
        // the address that is freed.
        unsafe {
            let base = driver.allocate(self.allocator, size)?;
            if let Allocator::Pool(stream) = self.allocator {
                driver.synchronize_stream(stream).inspect_err(|_| {
                    let _ = driver.free(self.allocator, base);
                })?;
            }
            Ok(base)
        }
    }

    /// # Safety
    ///
    /// `base` came from `take`, and nothing uses it any more.
    unsafe fn give_back(&self, driver: &dyn Driver, base: Address) -> Result<()> {
        // SAFETY: the caller vouches for the address, and a pool's stream lives as long as we do.
        unsafe {
            driver.free(self.allocator, base)?;
            // A pool hands memory to other streams, or to the system, when it synchronises.
            if let Allocator::Pool(stream) = self.allocator {
                driver.synchronize_stream(stream)?;
            }
        }
        Ok(())
    }

    /// The base of memory that holds `size` aligned bytes.
    ///
    /// Drivers promise little alignment but usually give their granularity, so up to that, padding
    /// is the second try. Beyond it a first try would often fail, and freeing waits for the GPU.
    fn take_aligned(&self, driver: &dyn Driver, size: usize, alignment: usize) -> Result<Address> {
        if alignment > self.granularity() {
            return self.take(driver, size + alignment);
        }
        let base = self.take(driver, size)?;
        if base.0.is_multiple_of(alignment) {
            return Ok(base);
        }
        // SAFETY: it was just taken.
        unsafe { self.give_back(driver, base) }?;
        self.take(driver, size + alignment)
    }

    /// Managed pages start on the side that touches them first, and kernels are what they are for.
    ///
    /// # Safety
    ///
    /// The bytes are managed memory that nothing else uses.
    unsafe fn zero_on_device(driver: &dyn Driver, start: Address, len: usize) -> Result<()> {
        let stream = driver.create_stream()?;
        // SAFETY: the stream is new and is destroyed once, and the caller vouches for the bytes.
        unsafe {
            let zeroed = driver.fill(stream, start, len, 0);
            zeroed.and(driver.synchronize_stream(stream)).and(driver.destroy_stream(stream))
        }
    }

    fn cannot_grow_by_pages(&self) -> Error {
        let facts = &self.context.facts;
        let why_not_shared = self.exports.as_ref().and_then(Exports::why_no_pages);
        let reason = match facts.why_no_pages.as_deref().or(why_not_shared) {
            _ if self.allocator != Allocator::Device => "only plain device memory can",
            Some(reason) => reason,
            None => "the device has no virtual memory management",
        };
        Error::Unsupported(format!(
            "this {} memory cannot grow by pages under {}: {reason}; use `Growth::Segments`",
            self.memory_type(),
            facts.driver
        ))
    }
}

// SAFETY: an allocation is a driver's own, padded until it holds the aligned bytes, in a context
// that is never released. What the CPU can reach is zeroed, and managed memory is offered only
// where the CPU may touch it at any time. All answers come from fields that never change.
unsafe impl Source for GpuSource {
    fn memory_type(&self) -> MemoryType {
        self.context.memory(self.allocator.kind())
    }

    fn granularity(&self) -> usize {
        match self.allocator {
            Allocator::Pool(_) => POOL_STEP,
            allocator if allocator.kind() == Kind::Device => DEVICE_PAGE,
            _ => rustix::param::page_size(),
        }
    }

    fn capacity(&self) -> Option<usize> {
        self.memory_type().is_gpu().then_some(self.context.facts.total_memory)
    }

    fn free_memory(&self) -> Option<usize> {
        // The driver counts as used what its own pool keeps, and what an integrated GPU's system would
        // give up.
        let is_known = self.memory_type().is_gpu()
            && !matches!(self.allocator, Allocator::Pool(_))
            && !self.context.facts.integrated;
        is_known.then(|| self.context.call(|driver| driver.free_memory()).ok())?
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        byte_count(size.saturating_add(alignment), 1)?;
        let base = self.context.acquire(size, |driver| {
            let base = self.take_aligned(driver, size, alignment)?;
            // Segments are what pools register with network cards, and a card's driver has no
            // way to ask for this. A GPU that refuses it serves no card.
            if matches!(
                self.allocator,
                Allocator::Device | Allocator::FineGrained | Allocator::Uncached
            ) {
                let _ = driver.sync_memops(base);
            }
            if self.allocator == Allocator::Managed {
                let start = Address(base.0.next_multiple_of(alignment));
                // SAFETY: the bytes are new and lie within the allocation, which nobody has seen.
                unsafe {
                    Self::zero_on_device(driver, start, size)
                        .inspect_err(|_| drop(self.give_back(driver, base)))?;
                }
            }
            Ok(base)
        })?;
        let address = Address(base.0.next_multiple_of(alignment));
        if self.memory_type().is_host() {
            // SAFETY: these bytes are new, lie within the allocation, and the CPU can reach them.
            unsafe { address.as_ptr::<u8>().write_bytes(0, size) };
        }
        Ok(Allocation::new(address, size, base.0))
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        // SAFETY: the token is the base from `take`, and the caller is done with the memory.
        self.context.call(|driver| unsafe { self.give_back(driver, Address(allocation.token)) })
    }

    fn page_size(&self) -> Option<usize> {
        let page = self.exports.as_ref().map_or(self.context.facts.page, Exports::page);
        page.filter(|_| self.allocator == Allocator::Device)
    }

    fn large_page_size(&self) -> Option<usize> {
        // NCCL takes a window to start equally far into its handle on every rank. Inside a large page,
        // that would depend on what each rank had allocated before.
        let is_for_nccl = self.exports.as_ref().is_some_and(Exports::is_for_nccl);
        let has_large_pages = self.context.facts.mixes_mappings && !is_for_nccl;
        self.page_size().and(Some(LARGE_PAGE)).filter(|_| has_large_pages)
    }

    fn prefers_pages(&self) -> bool {
        self.page_size().is_some() && self.context.facts.prefers_pages
    }

    fn reserve(&self, size: usize, page: usize) -> Result<Box<dyn Reservation>> {
        let least = self.page_size().ok_or_else(|| self.cannot_grow_by_pages())?;
        if !page.is_power_of_two() || page < least {
            let reason = format!("{page} is not a power of two of at least {least}");
            return Err(Error::invalid("page size", reason));
        }
        Ok(Box::new(match &self.exports {
            Some(exports) => exports.reserve(size, page)?,
            None => Pages::reserve(self.context, size, page, HandleTypes::None)?,
        }))
    }

    fn check_pages_take_domains(&self) -> Result<()> {
        if let Some(reason) = self.context.facts.why_pages_take_no_domain {
            return Err(Error::Unsupported(format!(
                "pages of {} cannot be registered under {}: {reason}; use `Growth::Segments`",
                self.context, self.context.facts.driver
            )));
        }
        // A card must not read bytes that a synchronous copy has yet to write. For pages that is a setting
        // of the whole context, so only a pool with a domain makes it, and does so now: later it could
        // hang beside other threads' calls. CUDA 12.0 lacks it, and its pages serve a card all the same.
        let _ = self.context.call(|driver| driver.sync_mapped_memops());
        Ok(())
    }

    fn shareable(&self) -> Result<Arc<dyn Source>> {
        self.check_shareable()?;
        Ok(self.with_exports(match &self.exports {
            Some(exports) => exports.with_same_pages(),
            None => Exports::by_file(self.context),
        }))
    }

    fn for_nccl(&self) -> Result<Arc<dyn Source>> {
        if self.allocator != Allocator::Device {
            return Err(Error::Unsupported(format!(
                "NCCL registers only plain device memory, and this {} memory is not",
                self.memory_type()
            )));
        }
        Ok(self.with_exports(Exports::for_nccl(self.context)?))
    }

    unsafe fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        self.check_shareable()?;
        let exports = self.exports.as_ref();
        let exports =
            exports.ok_or_else(|| Error::invalid("source", "it was not made `shareable`"))?;
        // SAFETY: the caller's promise.
        unsafe { exports.export(span) }
    }

    unsafe fn import(&self, parts: Vec<ExportedPart>, writable: bool) -> Result<Box<dyn Mapped>> {
        self.check_shareable()?;
        // SAFETY: the caller's promise.
        unsafe { import(self.context, &parts, writable) }
    }

    fn grant_access(&self, peer: MemoryType) -> Result<()> {
        if self.memory_type().is_cpu_accessible() {
            return Ok(());
        }
        match (self.context.peer(peer)?, self.allocator) {
            (None, _) => Ok(()),
            (Some(peer), Allocator::Pool(_)) => {
                self.context.call(|it| it.open_pool_to(peer.ordinal))
            }
            (Some(peer), _) => peer.call(|driver| driver.enable_peer_access(&self.context.facts)),
        }
    }

    fn is_alive(&self) -> bool {
        self.context.is_alive()
    }
}

impl Drop for GpuSource {
    fn drop(&mut self) {
        if let Allocator::Pool(stream) = self.allocator {
            // SAFETY: the stream is this source's alone.
            let _ = self.context.call(|driver| unsafe { driver.destroy_stream(stream) });
        }
    }
}
