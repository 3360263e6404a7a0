//! The books on a device's memory, and every access to its bytes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use super::calls::{Call, exhausted};
use super::cover::Cover;
use super::runs::{Runs, range_of};
use super::space::{Backing, Mapping, Space};
use super::{Sim, SimBuilder};
use crate::error::Result;
use crate::memory::{Address, Inspected, MemoryType, Span, Vendor};
use crate::region::{Atomic, Width};
use crate::size::ByteSize;

/// The outcome of something whose failure is a violation.
pub(super) type Checked<T> = Result<T, String>;

/// Buffer ids and keys, which never repeat in a process.
pub(super) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// An allocation, a reserved range, or the parts of some shared memory.
#[derive(Debug)]
struct Block {
    id: u64,
    memory: MemoryType,
    /// The whole pages that it has from its space.
    pages: Range<usize>,
    /// Its bytes that count as allocated: those committed, less a peer's parts.
    charged: usize,
}

/// All accesses borrow it exclusively, so those to device memory never race.
#[derive(Debug)]
pub(super) struct Memory {
    ordinal: u32,
    capacity: Option<usize>,
    device: Space,
    cpu: Space,
    blocks: BTreeMap<usize, Block>,
    /// The addresses that may be touched, tagged with their buffer ids. Each run is in one block.
    committed: Runs,
    /// Device memory that is yet to be made dirty, which happens when it is first touched.
    untouched: Runs,
    /// The files that stand in for `device`'s own backing, by the address of their shared part.
    files: BTreeMap<usize, (usize, Mapping)>,
    /// The sum of what all blocks are charged, and the part of it that is device memory.
    pub(super) allocated_bytes: usize,
    pub(super) device_bytes: usize,
    /// The span of each live key, in any domain.
    pub(super) registered: Cover,
}

impl Memory {
    pub(super) fn new(ordinal: u32, settings: &SimBuilder) -> Self {
        let backing = if settings.address_only { Backing::Nothing } else { Backing::Hidden };
        Self {
            ordinal,
            capacity: settings.capacity,
            device: Space::new(backing, ordinal),
            cpu: Space::new(Backing::Direct, ordinal),
            blocks: BTreeMap::new(),
            committed: Runs::default(),
            untouched: Runs::default(),
            files: BTreeMap::new(),
            allocated_bytes: 0,
            device_bytes: 0,
            registered: Cover::default(),
        }
    }

    /// Makes a block with nothing committed, and gives its span and id.
    pub(super) fn reserve(
        &mut self,
        call: Call,
        memory: MemoryType,
        len: usize,
        alignment: usize,
    ) -> Result<(Span, u64)> {
        let pages = self.space(memory).take(len, alignment);
        let pages = pages.ok_or_else(|| exhausted(call, len, "no address space is left"))?;
        let (address, id) = (Address(pages.start), unique_id());
        self.blocks.insert(address.0, Block { id, memory, pages, charged: 0 });
        Ok((Span { address, len, memory }, id))
    }

    /// Backs an uncommitted span of a block with dirty memory, from `file` if there is one.
    pub(super) fn commit(&mut self, call: Call, span: Span, file: Option<Mapping>) -> Result<()> {
        if span.memory.is_gpu() {
            let free = self.capacity.unwrap_or(usize::MAX) - self.device_bytes;
            if span.len > free {
                let detail = format!(
                    "sim:{} has {} free; raise `SimBuilder::capacity`",
                    self.ordinal,
                    ByteSize(free)
                );
                return Err(exhausted(call, span.len, detail));
            }
            self.device_bytes += span.len;
        }
        self.allocated_bytes += span.len;
        if let Some(block) = self.block_mut(span.address) {
            block.charged += span.len;
        }
        match file {
            Some(file) => {
                // SAFETY: the file is new, and as long as the span.
                unsafe { soil(file.address, span.len) };
                self.attach(span, file);
                return Ok(());
            }
            None if span.memory.is_gpu() => {
                self.untouched.insert(range_of(span), 0);
            }
            // SAFETY: the span is in a writable arena, and was not committed, so nobody uses it.
            None => unsafe { soil(span.address, span.len) },
        }
        self.committed.insert(range_of(span), unique_id());
        Ok(())
    }

    /// Backs an uncommitted span of a block with a mapping of its length, free of charge.
    pub(super) fn attach(&mut self, span: Span, file: Mapping) {
        self.files.insert(span.address.0, (span.len, file));
        self.committed.insert(range_of(span), unique_id());
    }

    /// Undoes [`attach`](Self::attach).
    pub(super) fn detach(&mut self, span: Span) {
        self.files.remove(&span.address.0);
        self.committed.remove(range_of(span));
    }

    /// Gives back whole committed pages of device memory.
    pub(super) fn decommit(&mut self, span: Span) {
        self.committed.remove(range_of(span));
        self.untouched.remove(range_of(span));
        self.allocated_bytes -= span.len;
        self.device_bytes -= span.len;
        if let Some(block) = self.block_mut(span.address) {
            block.charged -= span.len;
        }
        // SAFETY: device memory is used only through `self`, which now refuses these pages.
        unsafe { self.device.discard(range_of(span)) };
    }

    /// Ends the block `id` at `address`, if there is one.
    ///
    /// # Safety
    ///
    /// The CPU no longer uses it.
    pub(super) unsafe fn release(&mut self, address: Address, id: u64) {
        if !self.is_live(address, id) {
            return;
        }
        let Some(Block { memory, pages, charged, .. }) = self.blocks.remove(&address.0) else {
            return;
        };
        self.committed.remove(pages.clone());
        self.untouched.remove(pages.clone());
        while let Some((&start, _)) = self.files.range(pages.clone()).next() {
            self.files.remove(&start);
        }
        self.allocated_bytes -= charged;
        if memory.is_gpu() {
            self.device_bytes -= charged;
        }
        // SAFETY: the caller speaks for the CPU, and all else goes through `self`.
        unsafe { self.space(memory).discard(pages.clone()) };
        self.space(memory).give_back(pages);
    }

    pub(super) fn is_live(&self, address: Address, id: u64) -> bool {
        self.blocks.get(&address.0).is_some_and(|block| block.id == id)
    }

    pub(super) fn committed_in(&self, span: Span) -> usize {
        self.committed.count(range_of(span))
    }

    pub(super) fn blocks(&self) -> usize {
        self.blocks.len()
    }

    pub(super) fn inspect(&self, address: Address) -> Option<Inspected> {
        let (run, id) = self.committed.at(address.0)?;
        let memory = self.block(address)?.memory;
        Some(Inspected::new(Span { address: Address(run.start), len: run.len(), memory }, id))
    }

    /// Checks that a span is all committed in one block, or is someone else's CPU memory.
    pub(super) fn check(&self, span: Span) -> Checked<()> {
        let Span { address, len, memory } = span;
        let valid = match self.block(address) {
            Some(block) if memory.is_gpu() && !block.memory.is_gpu() => {
                return Err(format!("{address} is {} memory, not device memory", block.memory));
            }
            Some(block) => len <= block.pages.end - address.0 && self.committed_in(span) == len,
            None => {
                memory.is_cpu_accessible()
                    && (memory.vendor, memory.device) != (Vendor::Sim, self.ordinal)
                    && !self.device.contains(address.0)
                    && !self.cpu.contains(address.0)
            }
        };
        if valid {
            return Ok(());
        }
        Err(format!("{len} bytes at {address} are released, uncommitted or out of bounds"))
    }

    /// # Safety
    ///
    /// Unless it is device memory, `target` is writable and nothing else uses it meanwhile.
    pub(super) unsafe fn fill(&mut self, target: Span, value: u8) -> Checked<()> {
        for (bytes, len) in self.locate(target)? {
            // SAFETY: `locate` vouches for device memory, and the caller for the rest.
            unsafe { bytes.as_ptr::<u8>().write_bytes(value, len) };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`fill`](Self::fill). `source` is as long, and unless it is device memory, it is
    /// readable and nothing writes it meanwhile.
    pub(super) unsafe fn copy(&mut self, target: Span, source: Span) -> Checked<()> {
        let sources = self.locate(source)?;
        if sources.is_empty() {
            // SAFETY: the caller's promise covers that of `fill`.
            return unsafe { self.fill(target, Sim::DIRTY) };
        }
        let (mut targets, mut sources) = (self.locate(target)?.into_iter(), sources.into_iter());
        let (mut to, mut from) = (targets.next(), sources.next());
        while let (Some((write, room)), Some((read, left))) = (to, from) {
            let len = room.min(left);
            // SAFETY: `locate` vouches for device memory, and the caller for the rest.
            unsafe { ptr::copy(read.as_ptr::<u8>(), write.as_ptr(), len) };
            to = if len < room { Some((write.offset(len), room - len)) } else { targets.next() };
            from = if len < left { Some((read.offset(len), left - len)) } else { sources.next() };
        }
        Ok(())
    }

    /// Changes a word atomically, and returns what it held.
    ///
    /// # Safety
    ///
    /// `word` is aligned, and has that width. Unless it is device memory, it is writable, and all
    /// other use of it meanwhile is atomic.
    pub(super) unsafe fn update(
        &mut self,
        word: Span,
        width: Width,
        operation: Atomic,
    ) -> Checked<u64> {
        Ok(match self.locate(word)?.first() {
            // SAFETY: backing is offset by whole pages, so the word is still aligned and in one
            // piece. `locate` vouches for device memory, and the caller for the rest.
            Some((bytes, _)) => unsafe { operation.apply(width, *bytes) },
            None => u64::from_ne_bytes([Sim::DIRTY; 8]) >> (64 - 8 * width.bytes()),
        })
    }

    /// The pieces, in order, that really hold the bytes of `span`: several if it crosses shared
    /// parts, and none if it has no bytes.
    fn locate(&mut self, span: Span) -> Checked<Vec<(Address, usize)>> {
        if span.len == 0 {
            return Ok(Vec::new());
        }
        self.check(span)?;
        let Range { start, end } = range_of(span);
        if !self.device.contains(start) {
            return Ok(vec![(span.address, span.len)]);
        }
        let Some(bytes) = self.device.bytes(start) else { return Ok(Vec::new()) };
        let parts = self.files.range(..end).rev().take_while(|(at, (len, _))| *at + len > start);
        let mut pieces: Vec<_> = parts
            .map(|(&at, (len, file))| {
                let first = at.max(start);
                (file.address.offset(first - at), end.min(at + len) - first)
            })
            .collect();
        if !pieces.is_empty() {
            pieces.reverse();
            return Ok(pieces);
        }
        let page = rustix::param::page_size();
        for fresh in self.untouched.remove(start - start % page..end.next_multiple_of(page)) {
            let first = bytes.offset(fresh.start.wrapping_sub(start));
            // SAFETY: these pages are in the same block as the span, so in the same arena.
            unsafe { first.as_ptr::<u8>().write_bytes(Sim::DIRTY, fresh.len()) };
        }
        Ok(vec![(bytes, span.len)])
    }

    fn space(&mut self, memory: MemoryType) -> &mut Space {
        if memory.is_gpu() { &mut self.device } else { &mut self.cpu }
    }

    fn block(&self, address: Address) -> Option<&Block> {
        let (_, block) = self.blocks.range(..=address.0).next_back()?;
        block.pages.contains(&address.0).then_some(block)
    }

    fn block_mut(&mut self, address: Address) -> Option<&mut Block> {
        let (_, block) = self.blocks.range_mut(..=address.0).next_back()?;
        block.pages.contains(&address.0).then_some(block)
    }
}

/// Dirties memory whose first touch cannot be seen: all of it if small, or else samples.
///
/// # Safety
///
/// The `len` bytes at `start` are writable, and nothing else uses them.
unsafe fn soil(start: Address, len: usize) {
    const WHOLE: usize = 4 << 20;
    const STRIDE: usize = 1 << 20;
    const SAMPLE: usize = 4 << 10;
    let samples = (WHOLE..len).step_by(STRIDE).chain([len.saturating_sub(SAMPLE)]);
    for (offset, most) in samples.map(|offset| (offset, SAMPLE)).chain([(0, WHOLE)]) {
        let first = start.offset(offset).as_ptr::<u8>();
        // SAFETY: no offset is past `len`, and the count stops there.
        unsafe { first.write_bytes(Sim::DIRTY, most.min(len - offset)) };
    }
}
