//! Writing a pool's allocations and frees as a trace that `moorage replay` reads.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs::File;
use std::io::Write as _;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, Result};
use crate::pool::engine::Shared;
use crate::stream::Timeline;
use crate::sync::lock;

/// Noted in memory under the heap's lock, since a drop must not write to a file.
pub(in crate::pool) struct Entry {
    is_free: bool,
    address: usize,
    len: usize,
    /// Tells streams apart, and is 0 for none.
    stream: usize,
}

impl Entry {
    pub(in crate::pool) fn new(
        is_free: bool,
        address: usize,
        len: usize,
        on: Option<&Arc<Timeline>>,
    ) -> Self {
        Self { is_free, address, len, stream: on.map_or(0, |it| Arc::as_ptr(it).addr()) }
    }
}

pub(in crate::pool) struct Recorder {
    file: File,
    path: PathBuf,
    /// The ids of the live allocations, by address.
    ids: HashMap<usize, u64>,
    next_id: u64,
    streams: HashMap<usize, usize>,
    /// After a failed write the file has a gap, so nothing more goes into it.
    failure: Option<Error>,
}

impl Recorder {
    /// Where `MOORAGE_TRACE` wants the next pool's trace, if it is set.
    pub(in crate::pool) fn path_from_environment() -> Option<PathBuf> {
        static POOLS: AtomicUsize = AtomicUsize::new(0);
        let pattern = std::env::var_os("MOORAGE_TRACE").filter(|value| !value.is_empty())?;
        let with_id =
            pattern.to_str().map(|text| text.replace("%p", &std::process::id().to_string()));
        let path = with_id.map_or(pattern.into(), PathBuf::from);
        Some(match (POOLS.fetch_add(1, Ordering::Relaxed), path.extension()) {
            (0, _) => path,
            (pool, Some(extension)) => {
                path.with_extension(format!("{pool}.{}", extension.display()))
            }
            (pool, None) => path.with_extension(pool.to_string()),
        })
    }

    pub(in crate::pool) fn create(path: &Path) -> Result<Self> {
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

impl Shared {
    /// Writes what was noted since the last call, if the pool records.
    #[cold]
    pub(in crate::pool) fn flush_trace(&self) -> Result<()> {
        let Some(recorder) = &self.recorder else { return Ok(()) };
        self.origin.check()?;
        let mut recorder = lock(recorder);
        let entries = self.heap.lock()?.journal.as_mut().map(std::mem::take);
        recorder.write(entries.unwrap_or_default())
    }
}
