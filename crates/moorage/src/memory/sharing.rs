//! What a backend implements to map memory into other processes on one machine.

use std::fmt::Debug;
use std::os::fd::OwnedFd;

use super::{Address, MemoryType};
use crate::error::Result;

/// Makes memory that each rank of a job allocates for itself and maps from its peers.
///
/// # Safety
///
/// Its memory keeps the promises of [`SharedMemory`]. `memory_type` and `granularity` always give
/// the same answers.
pub unsafe trait Sharing: Send + Sync + Debug {
    /// What it supplies.
    fn memory_type(&self) -> MemoryType;

    /// The power of two that divides every size, and the address of every rank's own part.
    fn granularity(&self) -> usize;

    /// Allocates the part of `rank`, one of `ranks` parts of `size` bytes each.
    fn create(&self, size: usize, rank: usize, ranks: usize) -> Result<Box<dyn SharedMemory>>;
}

/// One rank's part, and its mappings of the others. Dropping it unmaps all and frees the part.
///
/// Where the driver allows, part `r` lies `r` times the size after part 0.
///
/// # Safety
///
/// Every address that it gives starts a whole part, which stays mapped until it is dropped. Parts
/// that the CPU can reach are initialised.
pub unsafe trait SharedMemory: Send + Sync + Debug {
    /// This rank's part.
    fn address(&self) -> Address;

    /// What a peer needs to map this rank's part.
    fn export(&self) -> Result<Export>;

    /// Maps the part of another rank.
    ///
    /// # Safety
    ///
    /// `export` is that rank's, from a part of the same size, and each rank is attached once.
    unsafe fn attach(&mut self, rank: usize, export: Export) -> Result<Address>;

    /// Unmaps the other ranks' parts, where a driver forbids freeing a part that a peer still
    /// maps. Every rank calls it, and passes a barrier, before any drops its part.
    ///
    /// # Safety
    ///
    /// No address that `attach` gave is used again.
    unsafe fn detach(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A handle to memory, on its way to another process.
#[derive(Debug)]
pub enum Export {
    /// A file descriptor, which must travel over a Unix socket.
    File(OwnedFd),
    /// Plain bytes, of one length on every rank.
    Bytes(Vec<u8>),
}

/// A part of a span that a [`Source`](super::Source) exported, and the object in which it lies.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExportedPart {
    /// The object: a file, one of a driver's handles, or a whole allocation.
    pub object: Export,
    /// The bytes of the object.
    pub object_len: usize,
    /// Where in the object the part starts.
    pub offset: usize,
    /// The bytes of the part.
    pub len: usize,
}

impl ExportedPart {
    /// The `len` bytes at `offset` in an object of `object_len` bytes.
    pub fn new(object: Export, object_len: usize, offset: usize, len: usize) -> Self {
        Self { object, object_len, offset, len }
    }
}

/// Another process's memory, which a [`Source`](super::Source) imported. Dropping it unmaps, and
/// returns only once that is done.
///
/// # Safety
///
/// The parts lie one after another from `address` on, and stay mapped until it is dropped.
pub unsafe trait Mapped: Send + Sync + Debug {
    /// Where the first part starts.
    fn address(&self) -> Address;
}
