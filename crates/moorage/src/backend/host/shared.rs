//! Host memory that other processes can map, and mappings of theirs.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::fs::{self, FallocateFlags};
use rustix::mm::{self, Advice, ProtFlags};
use rustix::param::page_size;

use super::mapping::Mapping;
use super::memfd::{self, READ_WRITE};
use super::settings::pin;
use crate::error::{Error, Result, check_bounds, round_up};
use crate::memory::{Address, Export, ExportedPart, Mapped, Span};
use crate::os::refusal;
use crate::process::Origin;
use crate::sync::lock;

const NAME: &str = "moorage-share";

/// The sparse file behind one chunk or reserved range.
#[derive(Debug)]
pub(super) struct SharedFile {
    file: OwnedFd,
    /// Where this process maps all of it.
    address: Address,
    len: usize,
}

impl SharedFile {
    /// Maps a new file of `len` bytes, which is whole pages. With `huge_page`, those are reserved
    /// huge pages of that size.
    pub(super) fn map(
        len: usize,
        alignment: usize,
        huge_page: Option<usize>,
    ) -> Result<(Mapping, Self)> {
        let file = match huge_page {
            Some(page) => memfd::create_huge(NAME, len, page)?,
            None => memfd::create(NAME, len)?,
        };
        let alignment = alignment.max(huge_page.unwrap_or(1));
        let mapping = map_hidden(file.as_fd(), 0, len, alignment, READ_WRITE)?;
        let address = mapping.address();
        Ok((mapping, Self { file, address, len }))
    }

    /// Frees the memory behind whole pages, which then read as zeros.
    pub(super) fn discard(&self, offset: usize, len: usize) -> Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fs::fallocate(&self.file, hole, offset as u64, len as u64)
            .map_err(|errno| Error::os("fallocate", errno))
    }
}

/// The files of one shareable source.
#[derive(Debug)]
pub(super) struct SharedFiles {
    by_address: Mutex<BTreeMap<Address, Arc<SharedFile>>>,
    origin: Origin,
}

impl Default for SharedFiles {
    fn default() -> Self {
        Self { by_address: Mutex::default(), origin: Origin::here() }
    }
}

impl SharedFiles {
    pub(super) fn insert(&self, file: Arc<SharedFile>) {
        lock(&self.by_address).insert(file.address, file);
    }

    /// Forgets the file at `address` and frees its memory. Call it before unmapping, after which
    /// another file may get the address.
    pub(super) fn release(&self, address: Address) {
        // In a forked child, the bytes are the parent's.
        if self.origin.is_here() {
            let file = lock(&self.by_address).remove(&address);
            // Closing it frees the memory too, unless a forked child has it open.
            let _ = file.map(|file| file.discard(0, file.len));
        }
    }

    pub(super) fn export(&self, span: Span) -> Result<ExportedPart> {
        let below =
            lock(&self.by_address).range(..=span.address).next_back().map(|it| it.1.clone());
        let shared = below.ok_or(Error::UnknownAddress(span.address))?;
        let offset = span.address.0 - shared.address.0;
        check_bounds(offset, span.len, shared.len)?;
        let file = Export::File(memfd::duplicate(shared.file.as_fd())?);
        Ok(ExportedPart::new(file, shared.len, offset, span.len))
    }
}

/// The pages around a part of another process's file.
#[derive(Debug)]
pub(crate) struct Imported {
    mapping: Mapping,
    /// The bytes of the first page that come before the part.
    lead: usize,
}

impl Imported {
    pub(super) fn pin(&self) -> Result<()> {
        // SAFETY: the range is mapped.
        unsafe { pin(self.mapping.address(), self.mapping.len()) }
    }
}

// SAFETY: the mapping covers the part, its file cannot shrink, and only the drop unmaps it.
unsafe impl Mapped for Imported {
    fn address(&self) -> Address {
        self.mapping.address().offset(self.lead)
    }
}

pub(crate) fn import(parts: Vec<ExportedPart>, writable: bool) -> Result<Imported> {
    let &[ExportedPart { object: Export::File(ref file), object_len, offset, len }] = &parts[..]
    else {
        return Err(Error::invalid("export", "host memory comes as one part of one file"));
    };
    memfd::check(file.as_fd(), object_len)?;
    check_bounds(offset, len, object_len)?;
    // A file of reserved huge pages is mapped only in those.
    let system = fs::fstatfs(file).map_err(|errno| Error::os("fstatfs", errno))?;
    let page = page_size().max(system.f_bsize as usize);
    let lead = offset % page;
    let rights = if writable { READ_WRITE } else { ProtFlags::READ };
    let pages = round_up(lead + len, page)?;
    Ok(Imported { mapping: map_hidden(file.as_fd(), offset - lead, pages, page, rights)?, lead })
}

/// Maps whole pages of a file, for this process and not for its children.
fn map_hidden(
    file: BorrowedFd<'_>,
    offset: usize,
    len: usize,
    alignment: usize,
    rights: ProtFlags,
) -> Result<Mapping> {
    let mapping = memfd::reserve(len, alignment)?;
    // SAFETY: the range is new.
    unsafe { memfd::map_over(mapping.address(), file, offset, len, rights)? };
    hide_from_children(mapping.address(), len)?;
    Ok(mapping)
}

/// Leaves shared pages out of a forked child. It would get no copy of its own, and so would write
/// bytes that have other owners.
pub(crate) fn hide_from_children(address: Address, len: usize) -> Result<()> {
    // SAFETY: this advice changes nothing in this process.
    unsafe { mm::madvise(address.as_ptr(), len, Advice::LinuxDontFork) }
        .map_err(|errno| refusal("madvise", len, errno))
}
