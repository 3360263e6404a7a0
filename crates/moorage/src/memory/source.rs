//! What a backend implements to supply memory.

use std::fmt::Debug;
use std::sync::Arc;

use super::registration::Adopted;
use super::{Address, ExportedPart, Mapped, MemoryType, Span};
use crate::error::{Error, Result};

/// Gets and releases chunks of one memory type. Any thread may call it, and any call may block.
///
/// # Safety
///
/// - An allocation is at least as large and as aligned as asked, overlaps nothing else, and stays
///   valid until it is released, even if the driver shuts down first.
/// - Where [`MemoryType::is_cpu_accessible`], its bytes are initialised, and the CPU may read and
///   write them.
/// - A device for which `grant_access` has succeeded can read and write every allocation.
/// - `memory_type`, `granularity` and `page_size` always give the same answers.
pub unsafe trait Source: Send + Sync + Debug {
    /// What it supplies.
    fn memory_type(&self) -> MemoryType;

    /// The power of two to which the driver rounds sizes. A pool asks only for multiples of it.
    fn granularity(&self) -> usize;

    /// The physical memory behind it, if known. A pool sizes its address range by this. For
    /// device memory, it also refuses a larger request at once.
    fn capacity(&self) -> Option<usize> {
        None
    }

    /// The most that it could supply now, if it knows. A pool asks before it adds many pages or
    /// segments at once, and adds none if they would not fit.
    fn free_memory(&self) -> Option<usize> {
        None
    }

    /// Gets `size` bytes, never 0, at a multiple of the power of two `alignment`.
    ///
    /// Running out must be an error for which [`Error::is_exhaustion`] holds, or a pool will not
    /// reclaim and retry.
    fn allocate(&self, size: usize, alignment: usize) -> Result<Allocation>;

    /// Gives an allocation back. On failure the memory counts as lost.
    ///
    /// # Safety
    ///
    /// It came from this source's `allocate`, is released once, and nothing uses it any more.
    unsafe fn release(&self, allocation: Allocation) -> Result<()>;

    /// The smallest step, a power of two, in which it can commit a reserved range, if it can.
    fn page_size(&self) -> Option<usize> {
        None
    }

    /// The size of the pieces in which a pool should [commit](Reservation::commit_pieces) a large
    /// run, where each piece has a cost: a power of two.
    fn large_page_size(&self) -> Option<usize> {
        None
    }

    /// Whether a pool should grow by pages unless told otherwise.
    fn prefers_pages(&self) -> bool {
        self.page_size().is_some()
    }

    /// Reserves `size` bytes of address space, to be committed in steps of `page`.
    ///
    /// `page` is a power of two, at least [`page_size`](Self::page_size), and divides `size`.
    fn reserve(&self, size: usize, page: usize) -> Result<Box<dyn Reservation>> {
        let _ = (size, page);
        Err(Error::Unsupported(format!("{} memory cannot grow by pages", self.memory_type())))
    }

    /// Fails, and says why, if one registration cannot cover pages that were committed apart. A pool
    /// that is to register its pages asks when it is built, so a driver may also get ready for that here.
    fn check_pages_take_domains(&self) -> Result<()> {
        Ok(())
    }

    /// A source of the same memory, whose allocations and pages it can [`export`](Self::export).
    fn shareable(&self) -> Result<Arc<dyn Source>> {
        Err(not_shareable(self.memory_type()))
    }

    /// A source of the same memory, whose pages NCCL accepts as buffers and windows. It is
    /// [`shareable`](Self::shareable) too.
    fn for_nccl(&self) -> Result<Arc<dyn Source>> {
        Err(Error::Unsupported(format!("NCCL has no use for {} memory", self.memory_type())))
    }

    /// What another process needs to map `span`: its parts in order, whose lengths add up to it.
    ///
    /// # Safety
    ///
    /// The span is not empty. It lies in one allocation of this source, or in committed pages of one
    /// reservation, and stays so during the call.
    unsafe fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        Err(not_shareable(span.memory))
    }

    /// Maps what a source of another process exported, for this source's device.
    ///
    /// # Safety
    ///
    /// `parts` are from one call of `export`, on memory of this vendor and kind, which its owner keeps
    /// for as long as the mapping lives. The system's pageable and pinned memory count as one kind.
    unsafe fn import(&self, parts: Vec<ExportedPart>, writable: bool) -> Result<Box<dyn Mapped>> {
        let _ = (parts, writable);
        Err(not_shareable(self.memory_type()))
    }

    /// Lets the device that has `peer` memory read and write every allocation, later ones too.
    /// A [reservation](Reservation::grant_access) has rights of its own.
    fn grant_access(&self, peer: MemoryType) -> Result<()> {
        Err(no_access_for(peer))
    }

    /// Whether the driver still runs. Once it does not, Moorage leaks rather than call it.
    fn is_alive(&self) -> bool {
        true
    }
}

pub(crate) fn not_shareable(memory: MemoryType) -> Error {
    Error::Unsupported(format!("this {memory} memory cannot be shared with other processes"))
}

fn no_access_for(peer: MemoryType) -> Error {
    Error::Unsupported(format!(
        "this memory cannot be opened to the device of {peer} memory; copy through pinned memory"
    ))
}

/// Memory that a [`Source`] handed out.
#[derive(Debug)]
#[non_exhaustive]
pub struct Allocation {
    /// The first usable byte.
    pub address: Address,
    /// The usable bytes.
    pub len: usize,
    /// A word for the source's own use, such as the address before alignment.
    pub token: usize,
    /// The registration that came with the memory, if a transport allocated it.
    pub registration: Option<Adopted>,
}

impl Allocation {
    /// An allocation with no registration.
    pub fn new(address: Address, len: usize, token: usize) -> Self {
        Self { address, len, token, registration: None }
    }
}

/// A range of address space that is backed page by page. Dropping it frees the range, with any
/// pages that are still committed.
///
/// Offsets and lengths are multiples of the page given to [`Source::reserve`]. Calls for
/// different pages may overlap in time, and any run of pages that [`commit`](Self::commit) backed
/// may be decommitted, whichever calls did so.
///
/// # Safety
///
/// The range starts at a multiple of the page. Committed pages keep the promises that [`Source`]
/// makes of an allocation.
pub unsafe trait Reservation: Send + Sync + Debug {
    /// The start of the range.
    fn address(&self) -> Address;

    /// Backs a run of pages: all of them, or on failure none.
    ///
    /// # Safety
    ///
    /// The pages are in the range and not committed.
    unsafe fn commit(&self, offset: usize, len: usize) -> Result<()>;

    /// As [`commit`](Self::commit), for a run that is cut into `pieces` of these lengths. Each
    /// goes back only whole, which lets a driver back it at the cost of one page.
    ///
    /// # Safety
    ///
    /// As for `commit`. No run that is decommitted has only a part of a piece.
    unsafe fn commit_pieces(&self, offset: usize, pieces: &[usize]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.commit(offset, pieces.iter().sum()) }
    }

    /// A hint that these bytes are about to be written whole, for memory that is otherwise backed when
    /// it is first touched. They need not be whole pages.
    ///
    /// # Safety
    ///
    /// They are in committed pages, which nothing uses.
    unsafe fn prefault(&self, offset: usize, len: usize) {
        let _ = (offset, len);
    }

    /// Gives back a run of pages. On failure they count as lost, and are never used again. Only a
    /// pool that sleeps tries the same run once more, and
    /// commits it again if that succeeds.
    ///
    /// # Safety
    ///
    /// The pages are committed, or were when an earlier call failed. Nothing uses them any more.
    unsafe fn decommit(&self, offset: usize, len: usize) -> Result<()>;

    /// Lets the device that has `peer` memory read and write every committed page, later ones too,
    /// or on failure none.
    fn grant_access(&self, peer: MemoryType) -> Result<()> {
        Err(no_access_for(peer))
    }

    /// Undoes [`grant_access`](Self::grant_access).
    ///
    /// # Safety
    ///
    /// That device has no work on the pages, and gets none.
    unsafe fn revoke_access(&self, peer: MemoryType) -> Result<()> {
        let _ = peer;
        Ok(())
    }
}
