//! Pairing a file's frees with its allocations.

use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;

use super::{Allocation, Op, Trace};

const MOST_STREAMS: usize = 1024;

/// How a file names its allocations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keys {
    /// Each is named once, so freeing one twice is a mistake in the file.
    Ids,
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

    pub(super) fn alloc(&mut self, key: i128, size: u64, stream: i128) -> Result<()> {
        // A file within the size limit cannot hold 2^32 allocations.
        let allocation = self.trace.allocations.len() as u32;
        if self.known.insert(key, Some(allocation)).flatten().is_some() {
            bail!("{} is allocated again before it is freed", self.name(key));
        }
        self.live_bytes = self.live_bytes.checked_add(size).context("the live bytes overflow")?;
        self.trace.peak_live = self.trace.peak_live.max(self.live_bytes);
        let id = if self.keys == Keys::Ids { key } else { allocation.into() };
        self.trace.allocations.push(Allocation { id, size: size as usize });
        self.push(allocation, stream, false)
    }

    pub(super) fn free(&mut self, key: i128, size: Option<u64>, stream: i128) -> Result<()> {
        let known = match self.keys {
            Keys::Ids => self.known.insert(key, None),
            Keys::Addresses => self.known.remove(&key),
        };
        let Some(known) = known else {
            self.trace.unmatched_frees += 1;
            return Ok(());
        };
        let allocation = known.with_context(|| format!("{} is freed twice", self.name(key)))?;
        let allocated = self.trace.allocations[allocation as usize].size as u64;
        if let Some(size) = size.filter(|&size| size != allocated) {
            bail!("{} has {allocated} bytes, but is freed with {size}", self.name(key));
        }
        self.live_bytes -= allocated;
        self.push(allocation, stream, true)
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
        Trace { streams: self.streams.len(), ..self.trace }
    }
}
