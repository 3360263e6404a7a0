//! Device memory across processes, by file descriptor or by the classic IPC handle.

use std::iter::once;
use std::os::fd::AsFd;

use super::context::Context;
use super::driver::{Allocator, DEVICE_PAGE, HandleTypes, IpcHandle, Rights};
use super::mappings::Mappings;
use super::pages::check_size;
use super::source::GpuSource;
use crate::error::{Error, Result, byte_count};
use crate::memory::{Address, Allocation, Export, Kind, MemoryType, SharedMemory, Sharing, Source};

/// One rank among several.
#[derive(Clone, Copy, Debug)]
struct Place {
    rank: usize,
    ranks: usize,
}

impl Place {
    fn new(rank: usize, ranks: usize) -> Result<Self> {
        if rank < ranks {
            return Ok(Self { rank, ranks });
        }
        Err(Error::invalid("rank", format_args!("{rank} is not one of {ranks} ranks")))
    }

    fn check_peer(self, peer: usize) -> Result<()> {
        if Self::new(peer, self.ranks)?.rank == self.rank {
            return Err(Error::invalid("rank", format_args!("{peer} cannot attach itself")));
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(super) struct ByFile {
    pub(super) context: &'static Context,
    pub(super) page: usize,
}

// SAFETY: see `FileParts`. Both answers come from fields that never change.
unsafe impl Sharing for ByFile {
    fn memory_type(&self) -> MemoryType {
        self.context.memory(Kind::Device)
    }

    fn granularity(&self) -> usize {
        self.page
    }

    fn create(&self, size: usize, rank: usize, ranks: usize) -> Result<Box<dyn SharedMemory>> {
        let place = Place::new(rank, ranks)?;
        check_size(size, self.page)?;
        let len = byte_count(ranks, size)?;
        let mappings = Mappings::reserve(self.context, len, self.page, Rights::ReadWrite)?;
        // SAFETY: the range is new, this rank's part is in it, and the handle is new.
        unsafe {
            mappings
                .map(rank * size, once(size), |it, _| it.create_physical(size, HandleTypes::File))
        }?;
        Ok(Box::new(FileParts { mappings, size, place }))
    }
}

/// One mapping of `size` bytes for each rank.
#[derive(Debug)]
struct FileParts {
    mappings: Mappings,
    size: usize,
    place: Place,
}

impl FileParts {
    fn offset(&self, rank: usize) -> usize {
        rank * self.size
    }
}

// SAFETY: each address starts a mapping, and those end only on drop. The driver keeps
// physical memory while any process maps it.
unsafe impl SharedMemory for FileParts {
    fn address(&self) -> Address {
        self.mappings.address(self.offset(self.place.rank))
    }

    fn export(&self) -> Result<Export> {
        let physical = self.mappings.physical(self.offset(self.place.rank));
        let physical = physical.ok_or(Error::UnknownAddress(self.address()))?;
        // SAFETY: the handle is live while it is mapped, and was made exportable.
        let file =
            self.mappings.context.call(|driver| unsafe { driver.export_physical(physical) })?;
        Ok(Export::File(file))
    }

    unsafe fn attach(&mut self, rank: usize, export: Export) -> Result<Address> {
        self.place.check_peer(rank)?;
        let Export::File(file) = export else {
            return Err(Error::invalid("export", "it is not a file descriptor"));
        };
        let (offset, size) = (self.offset(rank), self.size);
        // SAFETY: the part is in the range. The caller vouches that it is unmapped, and for the size
        // of the part. The file stays open until access is granted, which is when HIP reads it.
        unsafe { self.mappings.map(offset, once(size), |it, _| it.import_physical(file.as_fd())) }?;
        Ok(self.mappings.address(offset))
    }
}

#[derive(Debug)]
pub(super) struct ByHandle(pub(super) &'static Context);

// SAFETY: see `HandleParts`. Both answers are constant.
unsafe impl Sharing for ByHandle {
    fn memory_type(&self) -> MemoryType {
        self.0.memory(Kind::Device)
    }

    /// A handle opens the driver's whole block, so a part must not share one with other memory.
    fn granularity(&self) -> usize {
        DEVICE_PAGE
    }

    fn create(&self, size: usize, rank: usize, ranks: usize) -> Result<Box<dyn SharedMemory>> {
        let place = Place::new(rank, ranks)?;
        check_size(size, DEVICE_PAGE)?;
        let Allocation { address, token, .. } =
            GpuSource::new(self.0, Allocator::Device).allocate(size, DEVICE_PAGE)?;
        let base = Address(token);
        Ok(Box::new(HandleParts { context: self.0, place, base, address, opened: Vec::new() }))
    }
}

#[derive(Debug)]
struct HandleParts {
    context: &'static Context,
    place: Place,
    /// The start of the driver's allocation, which is all that a handle can name.
    base: Address,
    address: Address,
    /// The bases of the peers' allocations.
    opened: Vec<Address>,
}

// SAFETY: each address lies in an allocation or an opened handle, with a whole part after it, and
// those end only on drop or `detach`.
unsafe impl SharedMemory for HandleParts {
    fn address(&self) -> Address {
        self.address
    }

    /// The handle, then the part's offset from the base in eight little-endian bytes.
    fn export(&self) -> Result<Export> {
        // SAFETY: the base starts a live allocation.
        let handle = self.context.call(|driver| unsafe { driver.export_ipc(self.base) })?;
        let offset = self.address.0 - self.base.0;
        Ok(Export::Bytes([&handle[..], &offset.to_le_bytes()].concat()))
    }

    unsafe fn attach(&mut self, rank: usize, export: Export) -> Result<Address> {
        self.place.check_peer(rank)?;
        let (handle, offset) = parse(&export)
            .ok_or_else(|| Error::invalid("export", "it is not an IPC handle and an offset"))?;
        // SAFETY: the caller vouches that a peer exported the handle.
        let base = self.context.call(|driver| unsafe { driver.open_ipc(handle) })?;
        self.opened.push(base);
        Ok(base.offset(offset))
    }

    unsafe fn detach(&mut self) -> Result<()> {
        self.context.call(|driver| {
            // SAFETY: we opened each, it leaves the list, and the caller is done with it.
            let closed = self.opened.drain(..).map(|base| unsafe { driver.close_ipc(base) });
            closed.fold(Ok(()), Result::and)
        })
    }
}

fn parse(export: &Export) -> Option<(IpcHandle, usize)> {
    let Export::Bytes(bytes) = export else { return None };
    let (handle, offset) = bytes.split_first_chunk()?;
    let offset = usize::from_le_bytes(offset.try_into().ok()?);
    (offset < DEVICE_PAGE).then_some((*handle, offset))
}

impl Drop for HandleParts {
    fn drop(&mut self) {
        // SAFETY: every address ends with this value, and the allocation is its own.
        unsafe {
            let _ = self.detach();
            let _ = self.context.call(|driver| driver.free(Allocator::Device, self.base));
        }
    }
}
