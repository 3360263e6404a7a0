//! Pairing a file's frees with its allocations.

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

use super::{Allocation, Oom, Op, Trace};

const MOST_STREAMS: usize = 1024;

/// How a file names its allocations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keys {
    /// Each is named once, so freeing one twice is a mistake in the file.
    Ids,
    /// One is used again only after a free, so a second allocation shows that the file lacks one.
    Addresses,
}

pub(super) struct Builder {
    pub(super) trace: Trace,
    keys: Keys,
    /// The index of each live allocation, and `None` for an id that was freed.
    known: HashMap<i128, Option<u32>>,
    streams: HashMap<i128, u16>,
    live_bytes: u64,
}

impl Builder {
    pub(super) fn new(format: &'static str, keys: Keys) -> Self {
        let (known, streams) = Default::default();
        Self { trace: Trace { format, ..Trace::default() }, keys, known, streams, live_bytes: 0 }
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    /// The allocation that has `key` now.
    pub(super) fn live(&mut self, key: i128) -> Option<&mut Allocation> {
        Some(&mut self.trace.allocations[(*self.known.get(&key)?)? as usize])
    }

    pub(super) fn size_of(&self, key: i128) -> Option<usize> {
        Some(self.trace.allocations[(*self.known.get(&key)?)? as usize].size)
    }

    pub(super) fn streams(&self) -> impl Iterator<Item = i128> {
        self.streams.keys().copied()
    }

    pub(super) fn alloc(
        &mut self,
        key: i128,
        size: u64,
        stream: i128,
        site: Option<u32>,
    ) -> Result<()> {
        if self.size_of(key).is_some() {
            let name = self.name(key);
            ensure!(self.keys == Keys::Addresses, "{name} is allocated again before it is freed");
            self.infer_free(key, stream)?;
        }
        self.live_bytes = self.live_bytes.checked_add(size).context("the live bytes overflow")?;
        self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
        // A file within the size limit cannot hold 2^32 allocations.
        let allocation = self.trace.allocations.len() as u32;
        self.known.insert(key, Some(allocation));
        let id = if self.keys == Keys::Ids { key } else { allocation.into() };
        self.trace.allocations.push(Allocation { id, size: size as usize, site });
        self.push(allocation, stream, false)
    }

    pub(super) fn free(&mut self, key: i128, size: Option<u64>, stream: i128) -> Result<()> {
        if let Some(&known) = self.known.get(&key) {
            let allocation = known.with_context(|| format!("{} is freed twice", self.name(key)))?;
            let allocated = self.trace.allocations[allocation as usize].size as u64;
            if let Some(size) = size.filter(|&size| size != allocated) {
                bail!("{} has {allocated} bytes, but is freed with {size}", self.name(key));
            }
            self.live_bytes -= allocated;
            self.push(allocation, stream, true)?;
        } else {
            self.trace.unmatched_frees += 1;
        }
        match self.keys {
            Keys::Ids => self.known.insert(key, None),
            Keys::Addresses => self.known.remove(&key),
        };
        Ok(())
    }

    pub(super) fn infer_free(&mut self, key: i128, stream: i128) -> Result<()> {
        self.trace.inferred_frees += 1;
        self.free(key, None, stream)
    }

    /// Notes a request that failed, and gives it to the caller to add what else the file knows.
    pub(super) fn oom(&mut self, requested: u64) -> &mut Oom {
        let Trace { ops, ooms, peak_live, .. } = &mut self.trace;
        let (after, index, live) = (ops.len(), ooms.len(), self.live_bytes);
        ooms.push(Oom { after, requested, live, earlier_peak: *peak_live, ..Oom::default() });
        &mut ooms[index]
    }

    fn push(&mut self, allocation: u32, stream: i128, is_free: bool) -> Result<()> {
        let unseen = self.streams.len() as u16;
        let stream = *self.streams.entry(stream).or_insert(unseen);
        ensure!(self.streams.len() <= MOST_STREAMS, "there are more than {MOST_STREAMS} streams");
        self.trace.ops.push(Op { allocation, stream, is_free });
        Ok(())
    }

    fn name(&self, key: i128) -> String {
        if self.keys == Keys::Ids { format!("id {key}") } else { format!("address {key:#x}") }
    }

    pub(super) fn finish(self) -> Trace {
        let peak_with_baseline = self.trace.peak_with_baseline.max(self.trace.peak_live);
        Trace { streams: self.streams.len(), peak_with_baseline, ..self.trace }
    }
}
