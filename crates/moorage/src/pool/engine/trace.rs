//! Writing a pool's allocations and frees as a trace that `moorage replay` reads.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use super::lease::Lease;
use super::{Engine, Want};
use crate::error::{Error, Result};
use crate::sync::lock;

/// Noted in memory under the base arena's lock, since a drop must not write to a file.
pub(super) struct Entry {
    is_free: bool,
    address: usize,
    len: usize,
    /// The stream's id, or 0 for none.
    stream: u64,
}

impl Entry {
    /// Empty buffers and warm-ups have no entries.
    fn new(is_free: bool, lease: &Lease, stream: Option<u64>) -> Option<Self> {
        let (address, len) = (lease.address.0, lease.len);
        (len != 0).then_some(Self { is_free, address, len, stream: stream.unwrap_or(0) })
    }

    pub(super) fn of_allocation(lease: &Lease, want: &Want) -> Option<Self> {
        Self::new(false, lease, want.need.stream.map(|stream| stream.id))
    }

    pub(super) fn of_free(lease: &Lease) -> Option<Self> {
        // Epoch 0 is what an earlier owner left behind.
        let last = lease.uses.last().filter(|last| last.epoch != 0);
        Self::new(true, lease, last.map(|last| last.timeline.id))
    }
}

pub(super) struct Recorder {
    file: File,
    path: PathBuf,
    /// The ids of the live allocations, by address.
    ids: HashMap<usize, u64>,
    next_id: u64,
    streams: HashMap<u64, usize>,
    /// After a failed write the file has a gap, so nothing more goes into it.
    failure: Option<Error>,
}

/// The file in which `MOORAGE_TRACE` has the first pool of this process record, if it is set.
#[doc(hidden)]
pub fn trace_path() -> Option<PathBuf> {
    let pattern = std::env::var_os("MOORAGE_TRACE").filter(|value| !value.is_empty())?;
    let with_id = pattern.to_str().map(|text| text.replace("%p", &std::process::id().to_string()));
    Some(with_id.map_or(pattern.into(), PathBuf::from))
}

impl Recorder {
    /// Where `MOORAGE_TRACE` wants the next pool's trace, if it is set.
    pub(super) fn path_from_environment() -> Option<PathBuf> {
        static POOLS: AtomicUsize = AtomicUsize::new(0);
        let path = trace_path()?;
        Some(match (POOLS.fetch_add(1, Ordering::Relaxed), path.extension()) {
            (0, _) => path,
            (pool, Some(extension)) => {
                path.with_extension(format!("{pool}.{}", extension.display()))
            }
            (pool, None) => path.with_extension(pool.to_string()),
        })
    }

    pub(super) fn create(path: &Path) -> Result<Self> {
        let mut file = File::create(path).map_err(|cause| unwritable(path, &cause))?;
        file.write_all(b"op,id,size,stream\n").map_err(|cause| unwritable(path, &cause))?;
        let (ids, streams) = Default::default();
        Ok(Self { file, path: path.into(), ids, next_id: 0, streams, failure: None })
    }

    fn write(&mut self, entries: Vec<Entry>) -> Result<()> {
        let mut rows = String::new();
        for Entry { is_free, address, len, stream } in entries {
            let (op, id) = if is_free {
                ("free", self.ids.remove(&address).unwrap_or(self.next_id))
            } else {
                self.ids.insert(address, self.next_id);
                self.next_id += 1;
                ("alloc", self.next_id - 1)
            };
            let unseen = self.streams.len() + 1;
            let stream =
                if stream == 0 { 0 } else { *self.streams.entry(stream).or_insert(unseen) };
            let _ = writeln!(rows, "{op},{id},{len},{stream}");
        }
        if self.failure.is_none() {
            let written = self.file.write_all(rows.as_bytes());
            self.failure = written.err().map(|cause| unwritable(&self.path, &cause));
        }
        self.failure.clone().map_or(Ok(()), Err)
    }
}

fn unwritable(path: &Path, cause: &std::io::Error) -> Error {
    Error::invalid("trace file", format!("cannot write {}: {cause}", path.display()))
}

impl Engine {
    #[cold]
    pub(super) fn note_in_trace(&self, entry: Option<Entry>) {
        if let Ok(mut base) = self.arenas.base().lock() {
            base.journal.get_or_insert_default().extend(entry);
        }
    }

    /// Writes what was noted since the last call, if the pool records.
    pub(in crate::pool) fn flush_trace(&self) -> Result<()> {
        let Some(recorder) = &self.recorder else { return Ok(()) };
        self.origin.check()?;
        let mut recorder = lock(recorder);
        let entries = self.arenas.base().lock()?.journal.as_mut().map(std::mem::take);
        recorder.write(entries.unwrap_or_default())
    }

    /// As [`flush_trace`](Self::flush_trace), which will report a failure that this meets.
    pub(in crate::pool) fn write_trace(&self) {
        let _ = self.flush_trace();
    }
}
