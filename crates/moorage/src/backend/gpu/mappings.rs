//! A reserved range of addresses, the physical memory that is mapped in it, and who may touch that.

use std::collections::BTreeMap;
use std::iter::once;
use std::ops::Range;
use std::sync::Mutex;

use super::context::Context;
use super::driver::{Driver, Handle, Rights};
use crate::error::{Error, Result, byte_count};
use crate::memory::{Address, Export, ExportedPart, Span};
use crate::sync::lock;

#[derive(Debug)]
pub(super) struct Mappings {
    pub(super) context: &'static Context,
    /// What the driver reserved. It is padded, since HIP does not always honour an alignment.
    reserved: (Address, usize),
    start: Address,
    /// What its own GPU may do with each mapping.
    rights: Rights,
    /// Held across driver calls, so that no mapping misses a new peer.
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
struct Table {
    /// The size and the memory of each mapping, by offset. Older HIP frees memory as soon as its
    /// handle is released, mapped or not, so the handles are kept.
    mapped: BTreeMap<usize, (usize, Handle)>,
    /// What the driver failed to take back. The next call about those addresses tries again.
    remains: Vec<Remains>,
    /// The other GPUs that may touch every mapping.
    peers: Vec<u32>,
}

/// A mapping on its way back to the driver, which takes two steps: unmapping, then releasing its memory.
#[derive(Debug)]
struct Remains {
    run: Range<usize>,
    physical: Handle,
    is_mapped: bool,
}

impl Table {
    /// Whether `offset` lies inside a mapping, and not at its start.
    fn is_inside_mapping(&self, offset: usize) -> bool {
        self.mapped.range(..offset).next_back().is_some_and(|(at, (size, _))| at + size > offset)
    }

    /// The runs of mappings that touch.
    fn runs(&self) -> Vec<Range<usize>> {
        let mut runs: Vec<Range<usize>> = Vec::new();
        for (&at, &(size, _)) in &self.mapped {
            match runs.last_mut() {
                Some(run) if run.end == at => run.end += size,
                _ => runs.push(at..at + size),
            }
        }
        runs
    }
}

impl Mappings {
    /// Reserves `size` bytes at a multiple of `alignment`.
    pub(super) fn reserve(
        context: &'static Context,
        size: usize,
        alignment: usize,
        rights: Rights,
    ) -> Result<Self> {
        let len = byte_count(size.saturating_add(alignment), 1)?;
        let base = context.acquire(size, |driver| driver.reserve_addresses(len, alignment))?;
        let start = Address(base.0.next_multiple_of(alignment));
        Ok(Self { context, reserved: (base, len), start, rights, table: Mutex::default() })
    }

    pub(super) fn address(&self, offset: usize) -> Address {
        self.start.offset(offset)
    }

    /// The memory of the mapping that starts at `offset`.
    pub(super) fn physical(&self, offset: usize) -> Option<Handle> {
        lock(&self.table).mapped.get(&offset).map(|&(_, handle)| handle)
    }

    /// Whether `address` is in the range.
    pub(super) fn contains(&self, address: Address) -> bool {
        (self.start..self.reserved.0.offset(self.reserved.1)).contains(&address)
    }

    /// A file for each mapping under `span`, which starts in the range. Each keeps its memory from
    /// being freed for as long as it is open.
    pub(super) fn export(&self, span: Span) -> Result<Vec<ExportedPart>> {
        self.context.call(|driver| {
            let (table, mut parts) = (lock(&self.table), Vec::new());
            let mut at = span.address.0 - self.start.0;
            let end = at.saturating_add(span.len);
            while at < end {
                let around = table.mapped.range(..=at).next_back();
                let (&start, &(size, physical)) = around
                    .filter(|&(start, (size, _))| at < start + size)
                    .ok_or(Error::UnknownAddress(self.address(at)))?;
                // SAFETY: the handle is live while it is in the table.
                let file = unsafe { driver.export_physical(physical) }?;
                let len = end.min(start + size) - at;
                parts.push(ExportedPart::new(Export::File(file), size, at - start, len));
                at += len;
            }
            Ok(parts)
        })
    }

    /// Makes a mapping of each of `sizes` from `offset` on, of what `physical` gives for that size:
    /// all of them, or on failure none.
    ///
    /// # Safety
    ///
    /// The addresses are in the range and unmapped, and `physical` gives new handles.
    pub(super) unsafe fn map(
        &self,
        offset: usize,
        sizes: impl Iterator<Item = usize> + Clone,
        mut physical: impl FnMut(&dyn Driver, usize) -> Result<Handle>,
    ) -> Result<()> {
        let len = sizes.clone().sum();
        // SAFETY: the caller vouches for the addresses and the handles. What is undone on failure
        // was made here, and nobody has used it.
        self.context.acquire(len, |driver| unsafe {
            self.clear_remains(&mut lock(&self.table), driver, offset..offset + len)?;
            // All the memory comes first, so that running out leaves nothing to unmap.
            let mut pieces = Vec::new();
            let mut outcome = sizes.into_iter().try_for_each(|size| {
                physical(driver, size).map(|handle| pieces.push((size, handle)))
            });
            let (mut table, mut end) = (lock(&self.table), offset);
            for (size, handle) in pieces {
                outcome = outcome.and_then(|()| driver.map(self.address(end), size, handle));
                if outcome.is_ok() {
                    table.mapped.insert(end, (size, handle));
                    end += size;
                } else {
                    let run = end..end + size;
                    table.remains.push(Remains { run, physical: handle, is_mapped: false });
                }
            }
            let gpus: Vec<_> = once(self.context.ordinal).chain(table.peers.clone()).collect();
            outcome
                .and_then(|()| self.set_rights(driver, offset..end, &gpus, self.rights))
                .inspect_err(|_| drop(self.unmap_in(&mut table, driver, offset..offset + len)))
        })
    }

    /// Ends every mapping in `run` and frees its memory, and reports the first failure. After one,
    /// the same call tries what is left.
    ///
    /// # Safety
    ///
    /// Nothing uses the mappings any more.
    pub(super) unsafe fn unmap(&self, run: Range<usize>) -> Result<()> {
        self.context.call(|driver| {
            let mut table = lock(&self.table);
            if table.is_inside_mapping(run.start) || table.is_inside_mapping(run.end) {
                return Err(Error::invalid("run of pages", "it has only a part of a piece"));
            }
            // SAFETY: the caller's promise.
            unsafe { self.unmap_in(&mut table, driver, run) }
        })
    }

    /// # Safety
    ///
    /// Nothing uses the mappings that start in `run` any more.
    unsafe fn unmap_in(
        &self,
        table: &mut Table,
        driver: &dyn Driver,
        run: Range<usize>,
    ) -> Result<()> {
        while let Some((&at, &(size, physical))) = table.mapped.range(run.clone()).next() {
            table.mapped.remove(&at);
            table.remains.push(Remains { run: at..at + size, physical, is_mapped: true });
        }
        self.clear_remains(table, driver, run)
    }

    /// Gives the driver back the remains that overlap `run`, and reports the first failure.
    fn clear_remains(
        &self,
        table: &mut Table,
        driver: &dyn Driver,
        run: Range<usize>,
    ) -> Result<()> {
        // SAFETY: each is one whole mapping, which nobody uses. A step that succeeded is not repeated.
        let clear = |remains: &mut Remains| unsafe {
            if remains.is_mapped {
                driver.unmap(self.address(remains.run.start), remains.run.len())?;
                remains.is_mapped = false;
            }
            driver.release_physical(remains.physical)
        };
        let mut failure = None;
        table.remains.retain_mut(|it| {
            let is_elsewhere = it.run.end <= run.start || run.end <= it.run.start;
            is_elsewhere || clear(it).map_err(|cause| failure.get_or_insert(cause)).is_err()
        });
        failure.map_or(Ok(()), Err)
    }

    /// # Safety
    ///
    /// `run` is whole mappings. A GPU that loses its rights has no work on them.
    unsafe fn set_rights(
        &self,
        driver: &dyn Driver,
        run: Range<usize>,
        gpus: &[u32],
        rights: Rights,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { driver.set_access(self.address(run.start), run.len(), gpus, rights) }
    }

    /// Lets another GPU touch every mapping, later ones too, or on failure none.
    pub(super) fn open_to(&self, peer: u32) -> Result<()> {
        self.context.call(|driver| {
            let mut table = lock(&self.table);
            if table.peers.contains(&peer) {
                return Ok(());
            }
            let runs = table.runs();
            // SAFETY: the runs are whole mappings, which the peer had no right to touch before.
            let set = |run: &Range<usize>, rights| unsafe {
                self.set_rights(driver, run.clone(), &[peer], rights)
            };
            for (done, run) in runs.iter().enumerate() {
                set(run, Rights::ReadWrite).inspect_err(|_| {
                    runs[..=done].iter().for_each(|run| drop(set(run, Rights::None)));
                })?;
            }
            table.peers.push(peer);
            Ok(())
        })
    }

    /// Undoes [`open_to`](Self::open_to).
    ///
    /// # Safety
    ///
    /// The peer has no work on the mappings.
    pub(super) unsafe fn close_to(&self, peer: u32) -> Result<()> {
        self.context.call(|driver| {
            let mut table = lock(&self.table);
            let Some(place) = table.peers.iter().position(|&it| it == peer) else { return Ok(()) };
            table.peers.remove(place);
            // SAFETY: the runs are whole mappings, and the caller speaks for the peer.
            let close = |run| unsafe { self.set_rights(driver, run, &[peer], Rights::None) };
            table.runs().into_iter().map(close).fold(Ok(()), Result::and)
        })
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        let (base, len) = self.reserved;
        // SAFETY: the range ends with its owner, and is freed only once nothing is mapped in it.
        let _ = self.context.call(|driver| unsafe {
            let mut table = lock(&self.table);
            let _ = self.unmap_in(&mut table, driver, 0..len);
            if table.remains.iter().all(|it| !it.is_mapped) {
                driver.free_addresses(base, len)?;
            }
            Ok(())
        });
    }
}
