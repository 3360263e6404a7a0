//! The files that a replay writes.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use crate::trace::Trace;
use anyhow::{Context, Result};

use super::player::History;
use crate::output::bad_input;

/// A path that is checked before the run, and written only after a run that succeeds.
pub(super) struct OutputFile(PathBuf);

/// What identifies a file that may not exist yet.
fn resolved(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|_| {
        let folder =
            path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        Ok(fs::canonicalize(folder)?.join(path.file_name().unwrap_or_default()))
    })
}

impl OutputFile {
    pub(super) fn prepare<const N: usize>(
        paths: [&Option<PathBuf>; N],
        input: &Path,
    ) -> Result<[Option<Self>; N]> {
        let mut taken: Vec<_> = resolved(input).into_iter().collect();
        for path in paths.into_iter().flatten() {
            let refuse = |why: &dyn std::fmt::Display| {
                bad_input(format!("cannot write {}: {why}", path.display()))
            };
            let file = resolved(path).map_err(|cause| refuse(&cause))?;
            if file.is_dir() {
                return Err(refuse(&"it is a folder"));
            }
            if taken.contains(&file) {
                return Err(refuse(&"it is the trace, or another output"));
            }
            taken.push(file);
        }
        Ok(paths.map(|path| path.clone().map(Self)))
    }

    pub(super) fn write(self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        let written = File::create(&self.0).and_then(|file| {
            let mut out = BufWriter::new(file);
            fill(&mut out).and_then(|()| out.flush())
        });
        written.with_context(|| format!("cannot write {}", self.0.display()))
    }
}

pub(super) fn write_placements(
    out: &mut dyn Write,
    trace: &Trace,
    history: &History,
) -> io::Result<()> {
    writeln!(out, "id,address,size")?;
    let mut placed = trace.allocations.iter().zip(&history.addresses);
    placed.try_for_each(|(it, address)| writeln!(out, "{},{address},{}", it.id, it.size))
}
