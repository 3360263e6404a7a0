//! Device memory that other processes map through a file descriptor.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use super::calls::{Call, exhausted};
use super::device::Device;
use super::source::{DeviceRange, check_pages};
use super::space::Mapping;
use crate::backend::host::memfd;
use crate::error::{Error, Result, byte_count};
use crate::memory::{Address, Export, Kind, MemoryType, SharedMemory, Sharing, Span};
use crate::sync::lock;

pub(super) const FILE_NAME: &str = "moorage-sim";

#[derive(Debug)]
pub(super) struct SimSharing(pub(super) Arc<Device>);

// SAFETY: the settings never change, and see `Parts`.
unsafe impl Sharing for SimSharing {
    fn memory_type(&self) -> MemoryType {
        self.0.memory_type(Kind::Device)
    }

    fn granularity(&self) -> usize {
        self.0.settings.page_size
    }

    fn create(&self, size: usize, rank: usize, ranks: usize) -> Result<Box<dyn SharedMemory>> {
        let device = &self.0;
        if device.settings.address_only {
            let reason = format!("{device} is address-only, so it has no memory to share");
            return Err(Error::Unsupported(reason));
        }
        device.enter(Call::Allocate, size)?;
        check_pages("size", size, self.granularity())?;
        let len = byte_count(ranks, size)?;
        check_rank(rank, ranks)?;
        let range = DeviceRange::new(device, Call::Allocate, len, self.granularity())?;
        let own = range.span.part(rank * size, size)?;
        let file = memfd::create(FILE_NAME, size)?;
        let mapping = map(Call::Allocate, &file, size)?;
        lock(&device.memory).commit(Call::Allocate, own, Some(mapping))?;
        Ok(Box::new(Parts { range, own, file, attached: Vec::new() }))
    }
}

#[derive(Debug)]
struct Parts {
    range: DeviceRange,
    own: Span,
    file: OwnedFd,
    attached: Vec<Span>,
}

// SAFETY: each part is backed by a whole file that cannot shrink, until it is detached or `range`
// is dropped.
unsafe impl SharedMemory for Parts {
    fn address(&self) -> Address {
        self.own.address
    }

    fn export(&self) -> Result<Export> {
        self.range.device.enter(Call::Export, 0)?;
        self.file.try_clone().map(Export::File).map_err(|cause| Error::os("dup", cause))
    }

    unsafe fn attach(&mut self, rank: usize, export: Export) -> Result<Address> {
        let (device, size) = (&self.range.device, self.own.len);
        device.enter(Call::Attach, size)?;
        check_rank(rank, self.range.span.len / size)?;
        let file = match export {
            Export::File(file) if memfd::check(file.as_fd(), size).is_ok() => file,
            _ => {
                let reason = format!("it is not a simulated part of {size} bytes");
                return Err(Error::invalid("export", reason));
            }
        };
        let part = self.range.span.part(rank * size, size)?;
        let mapping = map(Call::Attach, &file, size)?;
        let mut memory = lock(&device.memory);
        if memory.committed_in(part) != 0 {
            return Err(Error::invalid("rank", format_args!("{rank} is already mapped")));
        }
        memory.attach(part, mapping);
        self.attached.push(part);
        Ok(part.address)
    }

    unsafe fn detach(&mut self) -> Result<()> {
        let device = &self.range.device;
        device.enter(Call::Detach, 0)?;
        for part in self.attached.drain(..) {
            device.check_unused(Call::Detach.name(), part);
            lock(&device.memory).detach(part);
        }
        Ok(())
    }
}

fn check_rank(rank: usize, ranks: usize) -> Result<()> {
    if rank >= ranks {
        return Err(Error::invalid("rank", format_args!("{rank} is not one of {ranks}")));
    }
    Ok(())
}

pub(super) fn map(call: Call, file: &OwnedFd, size: usize) -> Result<Mapping> {
    Mapping::shared(file.as_fd(), size).map_err(|cause| match cause.raw_os_error() {
        Some(libc::ENOMEM) => exhausted(call, size, cause),
        _ => Error::os("mmap", cause),
    })
}
