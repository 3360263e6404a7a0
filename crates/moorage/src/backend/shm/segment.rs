//! The shared files that this process made, and where it maps them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use rustix::param::page_size;

use super::locator::Locator;
use crate::backend::host::Mapping;
use crate::backend::host::memfd::{self, READ_WRITE};
use crate::error::{Error, Result};
use crate::memory::{Address, Span};
use crate::os::refusal;
use crate::process::Origin;
use crate::sync::lock;

/// The registrations that one segment can have at once. Their stamps fit in any page.
pub(super) const STAMPS: usize = 512;

static SEGMENTS: Mutex<Segments> =
    Mutex::new(Segments { by_address: BTreeMap::new(), by_inode: BTreeMap::new() });

struct Segments {
    by_address: BTreeMap<Address, Weak<Segment>>,
    by_inode: BTreeMap<Inode, Weak<Segment>>,
}

/// A device and a number on it.
type Inode = (u64, u64);

fn inode_of(file: BorrowedFd<'_>) -> Result<Inode> {
    let status = rustix::fs::fstat(file).map_err(|errno| Error::os("fstat", errno))?;
    Ok((status.st_dev, status.st_ino))
}

/// A file with its mapping. After the data, the file has one page of stamps: a word for each live
/// registration, by which a peer tells that its key still holds.
#[derive(Debug)]
pub(super) struct Segment {
    file: OwnedFd,
    inode: Inode,
    token: u64,
    address: Address,
    len: usize,
    reservation: Mapping,
    stamps_in_use: Mutex<Vec<bool>>,
    origin: Origin,
}

impl Segment {
    /// Maps `len` new bytes at `offset` in `reservation`. Both are whole pages.
    pub(super) fn new(reservation: Mapping, offset: usize, len: usize) -> Result<Arc<Self>> {
        crate::error::check_bounds(offset, len, reservation.len())?;
        let token = memfd::unique();
        let file = memfd::create(&Locator::file_name(token), Self::file_len(len))?;
        let address = reservation.address().offset(offset);
        // SAFETY: the range lies in the reservation, which we own.
        unsafe { memfd::map_over(address, file.as_fd(), 0, len, READ_WRITE)? };
        let segment = Arc::new(Self {
            inode: inode_of(file.as_fd())?,
            file,
            token,
            address,
            len,
            reservation,
            stamps_in_use: Mutex::default(),
            origin: Origin::here(),
        });
        let mut segments = lock(&SEGMENTS);
        segments.by_address.insert(address, Arc::downgrade(&segment));
        segments.by_inode.insert(segment.inode, Arc::downgrade(&segment));
        drop(segments);
        Ok(segment)
    }

    pub(super) fn file_len(len: usize) -> usize {
        len.saturating_add(page_size())
    }

    /// The segment in which the whole span lies.
    pub(super) fn holding(span: Span) -> Option<Arc<Self>> {
        let segment = lock(&SEGMENTS).by_address.range(..=span.address).next_back()?.1.upgrade()?;
        let end = (span.address.0 - segment.address.0).checked_add(span.len)?;
        (end <= segment.len && segment.origin.is_here()).then_some(segment)
    }

    /// The segment of a file, if this process made it.
    pub(super) fn of_file(file: BorrowedFd<'_>) -> Option<Arc<Self>> {
        let inode = inode_of(file).ok()?;
        lock(&SEGMENTS).by_inode.get(&inode)?.upgrade()
    }

    pub(super) fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub(super) fn address(&self) -> Address {
        self.address
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The start of the address space around it, which lasts as long as it does.
    pub(super) fn reservation(&self) -> Address {
        self.reservation.address()
    }

    pub(super) fn locator(&self) -> Locator {
        let descriptor = self.file.as_raw_fd() as u32;
        Locator { process: std::process::id(), descriptor, token: self.token }
    }

    /// Writes `stamp` to a free place, and returns the place.
    pub(super) fn add_stamp(&self, stamp: u64) -> Result<usize> {
        let mut in_use = lock(&self.stamps_in_use);
        let place = in_use.iter().position(|used| !used).unwrap_or(in_use.len());
        if place == STAMPS {
            let detail = format!(
                "one shared chunk can have {STAMPS} registrations at once, and no setting raises that"
            );
            return Err(Error::Exhausted { call: "shm", requested: self.len, detail });
        }
        self.write_stamp(place, stamp)?;
        let known = in_use.len().max(place + 1);
        in_use.resize(known, false);
        in_use[place] = true;
        Ok(place)
    }

    pub(super) fn remove_stamp(&self, place: usize) -> Result<()> {
        self.origin.check()?;
        self.write_stamp(place, 0)?;
        lock(&self.stamps_in_use)[place] = false;
        Ok(())
    }

    fn write_stamp(&self, place: usize, stamp: u64) -> Result<()> {
        rustix::io::pwrite(&self.file, &stamp.to_ne_bytes(), (self.len + place * 8) as u64)
            .map(drop)
            .map_err(|errno| refusal("pwrite", page_size(), errno))
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // In a forked child, the lock may belong to a thread that is gone.
        if self.origin.is_here() {
            let mut segments = lock(&SEGMENTS);
            segments.by_address.remove(&self.address);
            segments.by_inode.remove(&self.inode);
        }
    }
}
