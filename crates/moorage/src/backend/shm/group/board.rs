//! The shared memory through which ranks talk.
//!
//! A collective is one or more rounds. In each, a rank writes its own slot and reads all the
//! others. Two sets of slots alternate, which is enough: no rank starts round `n + 2` before every
//! rank has posted `n + 1`, and so has finished reading `n`.

use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::param::page_size;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::fault::Fault;
use crate::backend::host::Mapping;
use crate::backend::host::memfd::{self, READ_WRITE};
use crate::error::Result;
use crate::symmetric::group::collective::Intent;

/// The bytes that travel in the cache line which announces them.
pub(super) const INLINE: usize = 48;

/// The bytes that a rank gives in one round of a larger collective.
pub(super) const BULK: usize = 16 << 10;

#[repr(C, align(128))]
struct Header {
    /// The first [`Fault`], or 0.
    fault: AtomicU64,
    /// A bit for each core that some rank may run on.
    cores: [AtomicU64; CpuSet::MAX_CPU / 64],
}

/// One cache line. The next stays empty, since processors fetch lines in pairs.
#[repr(C, align(128))]
struct Slot {
    /// Written last.
    round: AtomicU64,
    /// An [`Intent`].
    intent: AtomicU64,
    inline: [AtomicU64; INLINE / 8],
}

/// What belongs to one rank.
#[repr(C)]
struct Desk {
    slots: [Slot; 2],
    has_left: AtomicBool,
}

/// Backed only once a large collective has used it.
type Bulk = [[AtomicU64; BULK / 8]; 2];

/// A [`Header`], a [`Desk`] for each rank, then a [`Bulk`] for each rank.
#[derive(Debug)]
pub(super) struct Board {
    mapping: Mapping,
    size: usize,
}

impl Board {
    /// Also gives the file, for other processes to [`open`](Self::open).
    pub(super) fn create(size: usize) -> Result<(Self, OwnedFd)> {
        let file = memfd::create("moorage-group", Self::file_len(size))?;
        Ok((Self::open(file.as_fd(), size)?, file))
    }

    pub(super) fn open(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        let len = Self::file_len(size);
        memfd::check(file, len)?;
        let board = Self { mapping: memfd::map(file, 0, len, READ_WRITE)?, size };
        board.add_own_cores();
        Ok(board)
    }

    fn file_len(size: usize) -> usize {
        let len = size_of::<Header>() + size * (size_of::<Desk>() + size_of::<Bulk>());
        len.next_multiple_of(page_size())
    }

    #[inline]
    pub(super) fn size(&self) -> usize {
        self.size
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with it, on a page. It is all atomics, valid with any bits.
        unsafe { &*self.mapping.address().as_ptr() }
    }

    #[inline]
    fn desks(&self) -> &[Desk] {
        let start = self.mapping.address().offset(size_of::<Header>());
        // SAFETY: `file_len` counts them, and they are aligned as the header is. The only bytes
        // ever written to `has_left` are 0 and 1; the rest is valid with any bits.
        unsafe { std::slice::from_raw_parts(start.as_ptr(), self.size) }
    }

    fn bulk(&self, rank: usize, round: u64) -> &[AtomicU64] {
        let start = size_of::<Header>() + size_of_val(self.desks());
        let start = self.mapping.address().offset(start).as_ptr::<Bulk>();
        // SAFETY: `file_len` counts them, after the desks. They are atomics, valid with any bits.
        let all = unsafe { std::slice::from_raw_parts(start, self.size) };
        &all[rank][round as usize % 2]
    }

    #[inline]
    fn slot(&self, rank: usize, round: u64) -> &Slot {
        &self.desks()[rank].slots[round as usize % 2]
    }

    /// Publishes up to [`BULK`] bytes, and all that this thread wrote before.
    #[inline]
    pub(super) fn post(&self, rank: usize, round: u64, intent: Intent, bytes: &[u8]) {
        let slot = self.slot(rank, round);
        store(if bytes.len() <= INLINE { &slot.inline } else { self.bulk(rank, round) }, bytes);
        slot.intent.store(intent.0, Relaxed);
        slot.round.store(round, Release);
    }

    #[inline]
    pub(super) fn has_posted(&self, rank: usize, round: u64) -> bool {
        self.slot(rank, round).round.load(Acquire) == round
    }

    /// Meaningful once the rank has posted, as is [`read`](Self::read).
    #[inline]
    pub(super) fn intent(&self, rank: usize, round: u64) -> Intent {
        Intent(self.slot(rank, round).intent.load(Relaxed))
    }

    #[inline]
    pub(super) fn read(&self, rank: usize, round: u64, bytes: &mut [u8]) {
        let slot = self.slot(rank, round);
        load(if bytes.len() <= INLINE { &slot.inline } else { self.bulk(rank, round) }, bytes);
    }

    pub(super) fn leave(&self, rank: usize) {
        self.desks()[rank].has_left.store(true, Release);
    }

    pub(super) fn has_left(&self, rank: usize) -> bool {
        self.desks()[rank].has_left.load(Acquire)
    }

    #[inline]
    pub(super) fn fault(&self) -> Option<Fault> {
        NonZeroU64::new(self.header().fault.load(Acquire)).map(Fault)
    }

    /// Breaks the group. Returns the first fault, so that all blame the cause and not each other.
    pub(super) fn report(&self, fault: Fault) -> Fault {
        let earlier = self.header().fault.compare_exchange(0, fault.0.get(), AcqRel, Acquire);
        earlier.err().and_then(NonZeroU64::new).map_or(fault, Fault)
    }

    /// Launchers bind each rank to a core or two, so only the union says how many the job has.
    fn add_own_cores(&self) {
        let own = sched_getaffinity(None).ok();
        for core in (0..CpuSet::MAX_CPU).filter(|&core| own.is_none_or(|own| own.is_set(core))) {
            self.header().cores[core / 64].fetch_or(1 << (core % 64), Relaxed);
        }
    }

    /// Whether the ranks outnumber the cores of those that have opened the board.
    pub(super) fn is_crowded(&self) -> bool {
        let words = self.header().cores.iter();
        words.map(|word| word.load(Relaxed).count_ones() as usize).sum::<usize>() < self.size
    }
}

#[inline]
fn store(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    for (word, bytes) in words.iter().zip(whole) {
        word.store(u64::from_le_bytes(*bytes), Relaxed);
    }
    if !rest.is_empty() {
        let last = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        words[whole.len()].store(last, Relaxed);
    }
}

#[inline]
fn load(words: &[AtomicU64], bytes: &mut [u8]) {
    let (whole, rest) = bytes.as_chunks_mut();
    for (word, bytes) in words.iter().zip(&mut *whole) {
        *bytes = word.load(Relaxed).to_le_bytes();
    }
    if !rest.is_empty() {
        let last = words[whole.len()].load(Relaxed);
        rest.iter_mut().enumerate().for_each(|(place, byte)| *byte = (last >> (8 * place)) as u8);
    }
}
