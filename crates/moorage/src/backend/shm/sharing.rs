//! One file for each rank, all mapped side by side.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::param::page_size;

use super::locator::Locator;
use super::segment::Segment;
use crate::backend::host::memfd::{self, READ_WRITE};
use crate::backend::host::{backable_memory, unbackable};
use crate::error::{Error, Result, byte_count};
use crate::memory::{Address, Export, MemoryType, SharedMemory, Sharing};
use crate::os::words::{self, Tag};
use crate::symmetric::group::collective::check_rank;
use crate::sync::{Ceiling, lock};

const EXPORT: Tag = *b"MOORprt1";

/// Above this, ranks of one process use each other's own mappings. One for each pair of 256 ranks
/// would pass the usual `vm.max_map_count`.
const MOST_MAPPED_APART: usize = 64;

/// Part 0 starts where a huge page could.
const ALIGNMENT: usize = 2 << 20;

/// How a part reaches its peers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Passing {
    File,
    Locator,
}

#[derive(Debug)]
pub(super) struct Parts {
    passing: Passing,
    backable: usize,
    /// The bytes in each rank's parts. Threads that are ranks may share one `Parts`, and their
    /// parts count apart, as those of processes do.
    promised: Mutex<HashMap<usize, Arc<Ceiling>>>,
}

impl Parts {
    pub(super) fn new(passing: Passing) -> Self {
        Self { passing, backable: backable_memory(), promised: Mutex::default() }
    }
}

// SAFETY: see `Part`. The answers are constants.
unsafe impl Sharing for Parts {
    fn memory_type(&self) -> MemoryType {
        MemoryType::HOST
    }

    fn granularity(&self) -> usize {
        page_size()
    }

    fn create(&self, size: usize, rank: usize, ranks: usize) -> Result<Box<dyn SharedMemory>> {
        check_rank(rank, ranks)?;
        if size == 0 || !size.is_multiple_of(page_size()) {
            let reason = format!("{size} is not a positive multiple of {}", page_size());
            return Err(Error::invalid("size", reason));
        }
        let total = byte_count(ranks, size)?;
        let new_ceiling = || Arc::new(Ceiling::new(self.backable));
        let promised = Arc::clone(lock(&self.promised).entry(rank).or_insert_with(new_ceiling));
        promised
            .charge(size)
            .map_err(|held| unbackable("memfd_create", size, held, self.backable))?;
        let own = memfd::reserve(total, ALIGNMENT)
            .and_then(|reservation| Segment::new(reservation, rank * size, size))
            .inspect_err(|_| promised.refund(size))?;
        let passing = self.passing;
        Ok(Box::new(Part { own, rank, ranks, passing, borrowed: Vec::new(), promised }))
    }
}

#[derive(Debug)]
struct Part {
    /// Its reservation has a place for every rank.
    own: Arc<Segment>,
    rank: usize,
    ranks: usize,
    passing: Passing,
    borrowed: Vec<Arc<Segment>>,
    promised: Arc<Ceiling>,
}

impl Drop for Part {
    fn drop(&mut self) {
        self.promised.refund(self.own.len());
    }
}

// SAFETY: each address starts a writable mapping of a file that cannot shrink and began as zeros.
// The part holds the segment whose reservation that mapping lies in.
unsafe impl SharedMemory for Part {
    fn address(&self) -> Address {
        self.own.address()
    }

    fn export(&self) -> Result<Export> {
        Ok(match self.passing {
            Passing::File => Export::File(memfd::duplicate(self.own.file())?),
            Passing::Locator => {
                Export::Bytes(words::encode(EXPORT, &self.own.locator().to_words()))
            }
        })
    }

    unsafe fn attach(&mut self, rank: usize, export: Export) -> Result<Address> {
        check_rank(rank, self.ranks)?;
        if rank == self.rank {
            return Err(Error::invalid("rank", format!("{rank} cannot attach its own part")));
        }
        let (file, size) = (import(export)?, self.own.len());
        memfd::check(file.as_fd(), Segment::file_len(size))?;
        if self.ranks > MOST_MAPPED_APART
            && let Some(segment) = Segment::of_file(file.as_fd())
        {
            let address = segment.address();
            self.borrowed.push(segment);
            return Ok(address);
        }
        let address = self.own.reservation().offset(rank * size);
        // SAFETY: this is the rank's place in the reservation, and a rank is attached once.
        unsafe { memfd::map_over(address, file.as_fd(), 0, size, READ_WRITE)? };
        Ok(address)
    }
}

fn import(export: Export) -> Result<OwnedFd> {
    match export {
        Export::File(file) => Ok(file),
        Export::Bytes(bytes) => words::decode(EXPORT, &bytes)
            .map(Locator::from_words)
            .ok_or_else(|| Error::invalid("export", "it is not from this version of shm"))?
            .open(),
    }
}
