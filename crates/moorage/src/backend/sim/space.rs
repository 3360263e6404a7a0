//! Address space: where allocations are placed, and where their bytes really are.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;

use rustix::mm::{self, MapFlags, ProtFlags};

use super::holes::Holes;
use crate::memory::Address;

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Small allocations share an arena, so that they do not use up `vm.max_map_count`.
const LEAST_ARENA: usize = 256 << 20;

/// A new arena adds at least this share of the others, which keeps their number logarithmic.
const GROWTH_DIVISOR: usize = 8;

/// Numbered spaces lie above every address that Linux gives a process.
const FIRST_NUMBER: usize = 1 << 57;
const NUMBERED_LEN: usize = 1 << 49;
const NUMBERED_SPACES: usize = 1 << 13;

/// A range from `mmap`, unmapped on drop.
#[derive(Debug)]
pub(super) struct Mapping {
    pub(super) address: Address,
    len: usize,
}

impl Mapping {
    fn anonymous(len: usize, protection: ProtFlags) -> io::Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(null_mut(), len, protection, flags) }?;
        // With huge pages, touching each end of a buffer would cost megabytes.
        // SAFETY: the mapping is new, and the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxNoHugepage) };
        Ok(Self { address: Address::of(start), len })
    }

    pub(super) fn shared(file: BorrowedFd<'_>, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
        Ok(Self { address: Address::of(start), len })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its owner outlives every block that points into it.
        let _ = unsafe { mm::munmap(self.address.as_ptr(), self.len) };
    }
}

/// What stands behind the addresses of a [`Space`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Backing {
    /// The bytes are at their address.
    Direct,
    /// The address faults, and the bytes are in a second mapping.
    Hidden,
    /// There are no bytes.
    Nothing,
}

#[derive(Debug)]
struct Arena {
    range: Range<usize>,
    /// The mapping at `range`, then the hidden one. The last of them holds the bytes.
    mappings: Vec<Mapping>,
}

/// Hands out whole pages. Freed pages stay in its arenas.
#[derive(Debug)]
pub(super) struct Space {
    backing: Backing,
    arenas: Vec<Arena>,
    holes: Holes,
}

impl Space {
    pub(super) fn new(backing: Backing, ordinal: u32) -> Self {
        let mut space = Self { backing, arenas: Vec::new(), holes: Holes::default() };
        if backing == Backing::Nothing {
            let start = FIRST_NUMBER + ordinal as usize % NUMBERED_SPACES * NUMBERED_LEN;
            space.add(Arena { range: start..start + NUMBERED_LEN, mappings: Vec::new() });
        }
        space
    }

    /// Places `len` bytes, unless the address space has run out.
    pub(super) fn take(&mut self, len: usize, alignment: usize) -> Option<Range<usize>> {
        let page = rustix::param::page_size();
        let len = len.checked_next_multiple_of(page)?;
        self.holes.take(len, alignment).or_else(|| {
            self.grow(len.checked_add(alignment.max(page))?)?;
            self.holes.take(len, alignment)
        })
    }

    /// Frees a range that [`take`](Self::take) gave.
    pub(super) fn give_back(&mut self, range: Range<usize>) {
        if let Some(start) = self.arena(range.start).map(|arena| arena.range.start) {
            self.holes.add(range, start as u64);
        }
    }

    /// Returns the memory behind some pages of one arena to the system.
    ///
    /// # Safety
    ///
    /// Nothing uses their bytes any more.
    pub(super) unsafe fn discard(&self, range: Range<usize>) {
        if let Some(bytes) = self.bytes(range.start) {
            // SAFETY: the pages are in our mapping, and the caller is done with their contents.
            let _ = unsafe { mm::madvise(bytes.as_ptr(), range.len(), mm::Advice::LinuxDontNeed) };
        }
    }

    /// Where the byte of `address` really is.
    pub(super) fn bytes(&self, address: usize) -> Option<Address> {
        let arena = self.arena(address)?;
        Some(arena.mappings.last()?.address.offset(address - arena.range.start))
    }

    pub(super) fn contains(&self, address: usize) -> bool {
        self.arena(address).is_some()
    }

    fn arena(&self, address: usize) -> Option<&Arena> {
        self.arenas.iter().find(|arena| arena.range.contains(&address))
    }

    fn grow(&mut self, least: usize) -> Option<()> {
        let protections: &[_] = match self.backing {
            Backing::Direct => &[READ_WRITE],
            Backing::Hidden => &[ProtFlags::empty(), READ_WRITE],
            Backing::Nothing => return None,
        };
        // An idle arena has just proved too small, and would only hoard address space.
        self.unmap_idle();
        let held: usize = self.arenas.iter().map(|arena| arena.range.len()).sum();
        let len = least.max((held / GROWTH_DIVISOR).max(1).next_multiple_of(LEAST_ARENA));
        let mappings = protections.iter().map(|&protection| Mapping::anonymous(len, protection));
        let mappings = mappings.collect::<io::Result<Vec<_>>>().ok()?;
        let start = mappings.first()?.address.0;
        self.add(Arena { range: start..start + len, mappings });
        Some(())
    }

    fn add(&mut self, arena: Arena) {
        self.holes.add(arena.range.clone(), arena.range.start as u64);
        self.arenas.push(arena);
    }

    fn unmap_idle(&mut self) {
        self.arenas.retain(|arena| !self.holes.take_whole(arena.range.clone()));
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        // The CPU may use an allocation until it is released, even when its source is gone.
        if self.backing == Backing::Direct {
            self.unmap_idle();
            self.arenas.drain(..).for_each(std::mem::forget);
        }
    }
}
