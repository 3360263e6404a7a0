//! Finding an allocation by an address in it, while another thread allocates and frees.
//!
//! Each thread remembers the allocations that it found last. So a put takes no lock, and threads
//! write no cache line that they share.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use moorage::symmetric::Symmetric;
use moorage::{Address, Error, Result};

const REMEMBERED: usize = 16;

type ByStart = BTreeMap<usize, Symmetric>;

/// A heap's allocations, by where they start on this rank.
#[derive(Debug)]
pub(super) struct Addresses {
    /// Changes with each removal, under the lock. No other heap has had the same.
    generation: AtomicU64,
    by_start: RwLock<ByStart>,
}

/// An allocation that a thread found. It is live for as long as its heap keeps that generation.
#[derive(Clone, Copy)]
struct Found {
    generation: u64,
    start: usize,
    whole: Symmetric,
}

thread_local! {
    /// The latest first.
    static RECENT: [Cell<Option<Found>>; REMEMBERED] = const { [const { Cell::new(None) }; REMEMBERED] };
}

fn new_generation() -> u64 {
    static GENERATIONS: AtomicU64 = AtomicU64::new(0);
    GENERATIONS.fetch_add(1, Ordering::Relaxed)
}

impl Default for Addresses {
    fn default() -> Self {
        Self { generation: new_generation().into(), by_start: RwLock::default() }
    }
}

impl Found {
    #[inline]
    fn holds(&self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.whole.len()
    }
}

impl Addresses {
    pub(super) fn insert(&self, start: usize, allocation: Symmetric) {
        self.write().insert(start, allocation);
    }

    pub(super) fn remove(&self, start: usize) {
        let mut by_start = self.write();
        if by_start.remove(&start).is_some() {
            self.generation.store(new_generation(), Ordering::Relaxed);
        }
    }

    pub(super) fn starting_at(&self, start: usize) -> Option<Symmetric> {
        self.read().get(&start).copied()
    }

    /// From `address` to the end of its allocation.
    #[inline(always)]
    pub(super) fn rest(&self, address: *const c_void) -> Result<Symmetric> {
        let generation = self.generation.load(Ordering::Relaxed);
        let is_wanted = |it: &Found| it.holds(address.addr()) && it.generation == generation;
        let recent = RECENT.with(|recent| recent.iter().map_while(Cell::get).find(is_wanted));
        let found = recent.map_or_else(|| self.search(address), Ok)?;
        found.whole.view(address.addr() - found.start..)
    }

    #[inline(never)]
    fn search(&self, address: *const c_void) -> Result<Found> {
        let by_start = self.read();
        let generation = self.generation.load(Ordering::Relaxed);
        let below = by_start.range(..=address.addr()).next_back();
        let found = below.map(|(&start, &whole)| Found { generation, start, whole });
        let found = found.filter(|it| it.holds(address.addr()));
        let found = found.ok_or(Error::UnknownAddress(Address::of(address)))?;
        RECENT.with(|recent| recent.iter().try_fold(found, |later, it| it.replace(Some(later))));
        Ok(found)
    }

    fn read(&self) -> RwLockReadGuard<'_, ByStart> {
        self.by_start.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, ByStart> {
        self.by_start.write().unwrap_or_else(PoisonError::into_inner)
    }
}
