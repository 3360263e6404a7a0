//! Chunks and reserved ranges of host memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags};

use super::huge_pages::{self, HugePages};
use super::limits::{self, Limits, unbackable};
use super::mapping::{Mapping, unmap};
use super::settings::{HostSourceBuilder, populate};
use super::shared::{self, SharedFile, SharedFiles};
use crate::error::{Error, Result, check_alignment, round_up};
use crate::memory::{
    Address, Allocation, ExportedPart, Kind, Mapped, MemoryType, Reservation, Source, Span, Vendor,
    not_shareable,
};
use crate::os::refusal;
use crate::sync::Ceiling;

/// Counts `len` more bytes as promised, unless memory and swap cannot back them or `supply` fails.
fn promise<T>(promised: &Ceiling, len: usize, supply: impl FnOnce() -> Result<T>) -> Result<T> {
    promised.charge(len).map_err(|held| unbackable("mmap", len, held, promised.limit()))?;
    supply().inspect_err(|_| promised.refund(len))
}

#[derive(Clone, Debug)]
pub(super) struct SystemMemory {
    settings: HostSourceBuilder,
    /// The pages that should back it.
    page: usize,
    /// The pages in which the kernel maps it, which are small for transparent huge pages.
    granularity: usize,
    grows_by_pages: bool,
    capacity: usize,
    /// The bytes in its chunks and committed pages.
    promised: Arc<Ceiling>,
    /// The files behind its chunks and ranges, if it is shareable.
    files: Option<Arc<SharedFiles>>,
}

impl SystemMemory {
    pub(super) fn new(settings: HostSourceBuilder, page: usize, limits: &Limits) -> Self {
        // The kernel itself refuses to promise reserved huge pages that it lacks.
        let (granularity, ceiling) = match settings.huge_pages {
            Some(HugePages::Reserved) => (page, usize::MAX),
            _ => (limits.page_size, limits::backable_memory()),
        };
        let grows_by_pages = match settings.huge_pages {
            // Locking runs of pages would split the mapping.
            _ if settings.pinned => false,
            None => true,
            // The kernel takes the largest size that fits, which would back uncommitted neighbours.
            Some(HugePages::Transparent) => limits.transparent_page_sizes.last() == Some(&page),
            // They cannot be promised late.
            Some(HugePages::Reserved) => false,
        };
        let promised = Arc::new(Ceiling::new(ceiling));
        Self {
            settings,
            page,
            granularity,
            grows_by_pages,
            capacity: limits.physical_memory,
            promised,
            files: None,
        }
    }

    fn has_reserved_pages(&self) -> bool {
        self.settings.huge_pages == Some(HugePages::Reserved)
    }

    /// A zeroed, writable mapping, and its file if the source is shareable. `flags` are for private
    /// memory.
    fn map(
        &self,
        len: usize,
        alignment: usize,
        flags: MapFlags,
    ) -> Result<(Mapping, Option<Arc<SharedFile>>)> {
        if self.files.is_none() {
            return Ok((Mapping::private(len, alignment, self.granularity, flags)?, None));
        }
        let huge_page = self.has_reserved_pages().then_some(self.page);
        let (mapping, file) = SharedFile::map(len, alignment, huge_page)?;
        Ok((mapping, Some(Arc::new(file))))
    }

    fn map_chunk(
        &self,
        len: usize,
        alignment: usize,
    ) -> Result<(Mapping, Option<Arc<SharedFile>>)> {
        let alignment = if len >= self.page { alignment.max(self.page) } else { alignment };
        if !self.has_reserved_pages() {
            return self.map(len, alignment, MapFlags::empty());
        }
        let flags = MapFlags::hugetlb_with_size_log2(self.page.ilog2());
        self.map(len, alignment, flags.unwrap_or(MapFlags::HUGETLB)).map_err(|cause| match cause {
            Error::Exhausted { call: "mmap", .. } => {
                let free = huge_pages::free_reserved(self.page);
                let setting = huge_pages::reserved_setting(self.page, &limits::limits());
                let detail = format!("{free} reserved huge pages are free; raise {setting}");
                Error::Exhausted { call: "mmap", requested: len, detail }
            }
            cause => cause,
        })
    }
}

// SAFETY: each allocation is a new zeroed, writable mapping, which only `release` unmaps. The
// answers come from fields that never change.
unsafe impl Source for SystemMemory {
    fn memory_type(&self) -> MemoryType {
        let kind = if self.settings.pinned { Kind::Pinned } else { Kind::Host };
        MemoryType::new(kind, Vendor::System, 0)
    }

    fn granularity(&self) -> usize {
        self.granularity
    }

    fn capacity(&self) -> Option<usize> {
        Some(self.capacity)
    }

    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation> {
        check_alignment(alignment)?;
        if size == 0 {
            return Err(Error::invalid("size", "an allocation cannot be empty"));
        }
        let len = round_up(size, self.granularity)?;
        promise(&self.promised, len, || {
            let (mapping, file) = self.map_chunk(len, alignment)?;
            self.settings.place(&mapping)?;
            // SAFETY: the mapping is new and writable.
            unsafe { self.settings.back(mapping.address(), len)? };
            if let Some((files, file)) = self.files.as_ref().zip(file) {
                files.insert(file);
            }
            Ok(Allocation::new(mapping.leak(), len, 0))
        })
    }

    unsafe fn release(&self, allocation: Allocation) -> Result<()> {
        self.files.iter().for_each(|files| files.release(allocation.address));
        // SAFETY: it is a mapping that `allocate` leaked, and nothing uses it any more.
        unsafe { unmap(allocation.address, allocation.len)? };
        self.promised.refund(allocation.len);
        Ok(())
    }

    fn page_size(&self) -> Option<usize> {
        self.grows_by_pages.then_some(self.page)
    }

    fn reserve(&self, size: usize, page: usize) -> Result<Box<dyn Reservation>> {
        let Some(smallest) = self.page_size() else {
            let reason = "pinned memory, reserved huge pages and transparent ones below the \
                          largest size cannot grow by pages";
            return Err(Error::Unsupported(reason.into()));
        };
        if !page.is_power_of_two() || page < smallest {
            let reason = format!("{page} is not a power of two of at least {smallest}");
            return Err(Error::invalid("page size", reason));
        }
        if size == 0 || !size.is_multiple_of(page) {
            let reason = format!("{size} is not a positive multiple of the page size, {page}");
            return Err(Error::invalid("size", reason));
        }
        let mapped = self.map(size, page, MapFlags::NORESERVE);
        let (mapping, file) = mapped.map_err(|cause| match cause {
            // The arguments are valid, so this is how valgrind says that it has too few addresses.
            Error::Driver { code, .. } if code == libc::EINVAL.into() => {
                refusal("mmap", size, Errno::NOMEM)
            }
            cause => cause,
        })?;
        self.settings.place(&mapping)?;
        if self.settings.huge_pages.is_none()
            && huge_pages::largest_transparent().is_some_and(|huge| page < huge)
        {
            // Huge pages would back neighbours that are not committed. A refusal only costs memory.
            // SAFETY: this advice leaves the contents as they are.
            let _ =
                unsafe { mm::madvise(mapping.address().as_ptr(), size, Advice::LinuxNoHugepage) };
        }
        if file.is_some() {
            // A core dump reads every page of a file, which would give the whole range memory.
            // SAFETY: this advice leaves the contents as they are.
            let _ = unsafe { mm::madvise(mapping.address().as_ptr(), size, Advice::LinuxDontDump) };
        }
        let shared = self.files.clone().zip(file);
        shared.iter().for_each(|(files, file)| files.insert(Arc::clone(file)));
        Ok(Box::new(Range {
            mapping,
            shared,
            settings: self.settings.clone(),
            promised: Arc::clone(&self.promised),
            committed: AtomicUsize::new(0),
        }))
    }

    fn shareable(&self) -> Result<Arc<dyn Source>> {
        if self.settings.huge_pages == Some(HugePages::Transparent) {
            huge_pages::check_transparent_are_shared(self.page)?;
        }
        Ok(Arc::new(Self { files: Some(Arc::default()), ..self.clone() }))
    }

    unsafe fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        let files = self.files.as_ref().ok_or_else(|| not_shareable(span.memory))?;
        Ok(vec![files.export(span)?])
    }

    unsafe fn import(&self, parts: Vec<ExportedPart>, writable: bool) -> Result<Box<dyn Mapped>> {
        let imported = shared::import(parts, writable)?;
        if self.settings.pinned {
            imported.pin()?;
        }
        Ok(Box::new(imported))
    }
}

/// Writable from the start: changing protections page by page would exhaust `vm.max_map_count`.
#[derive(Debug)]
struct Range {
    mapping: Mapping,
    /// If it is shareable: its source's files, and its own among them.
    shared: Option<(Arc<SharedFiles>, Arc<SharedFile>)>,
    settings: HostSourceBuilder,
    promised: Arc<Ceiling>,
    committed: AtomicUsize,
}

impl Range {
    /// # Safety
    ///
    /// The pages are in the range, and nothing uses them.
    unsafe fn discard(&self, offset: usize, len: usize) -> Result<()> {
        if let Some((_, file)) = &self.shared {
            return file.discard(offset, len);
        }
        // SAFETY: the caller's promise. The pages stay mapped, and read as zeros.
        unsafe { mm::madvise(self.address().offset(offset).as_ptr(), len, Advice::LinuxDontNeed) }
            .map_err(|errno| Error::os("madvise", errno))
    }
}

// SAFETY: the range is a writable mapping at a multiple of the page, and pages that are not
// backed read as zeros.
unsafe impl Reservation for Range {
    fn address(&self) -> Address {
        self.mapping.address()
    }

    unsafe fn commit(&self, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the pages are in the range and not committed, so nothing uses them.
        promise(&self.promised, len, || unsafe {
            let backed = self.settings.back(self.address().offset(offset), len);
            backed.inspect_err(|_| drop(self.discard(offset, len)))
        })?;
        self.committed.fetch_add(len, Relaxed);
        Ok(())
    }

    unsafe fn prefault(&self, offset: usize, len: usize) {
        // An older kernel has each page touched, which must not reach the bytes before these.
        let start = offset.next_multiple_of(rustix::param::page_size());
        let len = (offset + len).saturating_sub(start);
        // SAFETY: the caller's promise. After a failure, the writes fault the pages in.
        let _ = unsafe { populate(self.address().offset(start), len) };
    }

    unsafe fn decommit(&self, offset: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.discard(offset, len)? };
        self.committed.fetch_sub(len, Relaxed);
        self.promised.refund(len);
        Ok(())
    }
}

impl Drop for Range {
    fn drop(&mut self) {
        self.shared.iter().for_each(|(files, _)| files.release(self.address()));
        self.promised.refund(*self.committed.get_mut());
    }
}
