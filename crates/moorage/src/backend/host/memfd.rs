//! Files that live in memory, have no path, and cannot change size.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use super::Mapping;
use crate::error::{Error, Result};
use crate::memory::Address;
use crate::os::refusal;

pub(crate) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A number that no other call gives, in any process, except by a chance of 2^-64.
pub(crate) fn unique() -> u64 {
    // A forked child inherits the keys, so the process counts too.
    RandomState::new().hash_one(std::process::id())
}

/// `len` zero bytes, backed when first touched. Only `/proc` shows the name.
pub(crate) fn create(name: &str, len: usize) -> Result<OwnedFd> {
    create_with(name, len, MemfdFlags::empty())
}

/// As [`create`], in reserved huge pages of the size `page`.
pub(super) fn create_huge(name: &str, len: usize, page: usize) -> Result<OwnedFd> {
    let size = MemfdFlags::from_bits_retain(page.ilog2() << libc::MFD_HUGE_SHIFT);
    create_with(name, len, MemfdFlags::HUGETLB | size)
}

fn create_with(name: &str, len: usize, flags: MemfdFlags) -> Result<OwnedFd> {
    // Passing this limit would raise SIGXFSZ.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < len as u64) {
        let detail = format!("RLIMIT_FSIZE is {limit} bytes; raise it with `ulimit -f`");
        return Err(Error::Exhausted { call: "ftruncate", requested: len, detail });
    }
    let file = fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)
        .map_err(|errno| refusal("memfd_create", len, errno))?;
    fs::ftruncate(&file, len as u64).map_err(|errno| refusal("ftruncate", len, errno))?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .map_err(|errno| Error::os("fcntl", errno))?;
    Ok(file)
}

/// Checks that a peer's file has `len` bytes for good, so that no access to them raises SIGBUS.
pub(crate) fn check(file: BorrowedFd<'_>, len: usize) -> Result<()> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(Error::invalid("shared file", "it is not a sealed memfd"));
    }
    let found = fs::fstat(file).map_err(|errno| Error::os("fstat", errno))?.st_size;
    if found as usize != len {
        return Err(Error::invalid("shared file", format!("it has {found} bytes, not {len}")));
    }
    Ok(())
}

/// Address space for files to be mapped over. `len` is whole pages.
pub(crate) fn reserve(len: usize, alignment: usize) -> Result<Mapping> {
    Mapping::inaccessible(len, alignment, page_size(), MapFlags::NORESERVE)
}

/// Maps whole pages of a file wherever there is room.
pub(crate) fn map(
    file: BorrowedFd<'_>,
    offset: usize,
    len: usize,
    rights: ProtFlags,
) -> Result<Mapping> {
    let mapping = reserve(len, 1)?;
    // SAFETY: the range is new.
    unsafe { map_over(mapping.address(), file, offset, len, rights)? };
    Ok(mapping)
}

/// # Safety
///
/// The range lies in a reservation of the caller's, and nothing uses it.
pub(crate) unsafe fn map_over(
    address: Address,
    file: BorrowedFd<'_>,
    offset: usize,
    len: usize,
    rights: ProtFlags,
) -> Result<()> {
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: the caller's promise.
    unsafe { mm::mmap(address.as_ptr(), len, rights, flags, file, offset as u64) }
        .map(drop)
        .map_err(|errno| refusal("mmap", len, errno))
}

pub(crate) fn duplicate(file: BorrowedFd<'_>) -> Result<OwnedFd> {
    rustix::io::fcntl_dupfd_cloexec(file, 0).map_err(|errno| refusal("fcntl", 0, errno))
}
