//! The files that a replay writes.
//!
//! None may be the trace. Each is written beside its place, and moved there only once all are whole.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::player::Played;
use super::report::Report;
use super::{Args, plot};
use crate::output::{bad_input, printable};
use crate::trace::Trace;

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

pub(super) struct Outputs {
    placements: Option<Target>,
    plot: Option<Target>,
    /// Where `MOORAGE_TRACE` has the replay record itself.
    recording: Option<(Target, Option<NamedTempFile>)>,
    /// Why it does not, though that is set.
    pub(super) note: Option<String>,
}

/// A place that was checked before the run.
struct Target {
    /// As the user gave it.
    name: PathBuf,
    /// With all links followed.
    path: PathBuf,
    earlier: Option<Metadata>,
    /// Whether it is a pipe, a device or an open descriptor, which no other file can replace.
    is_direct: bool,
}

impl Target {
    fn at(name: &Path) -> Result<Self> {
        let (mut path, earlier) = (name.to_owned(), fs::metadata(name).ok());
        let mut is_direct = earlier.as_ref().is_some_and(|it| !it.is_file());
        // The last link may lead to a file that does not exist yet.
        for _ in (0..MOST_LINKS).filter(|_| earlier.as_ref().is_none_or(Metadata::is_file)) {
            ensure!(!path.as_os_str().as_bytes().ends_with(b"/"), "it names a folder");
            let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
            let folder = fs::canonicalize(folder.unwrap_or(Path::new(".")))?;
            path = folder.join(path.file_name().context("it names no file")?);
            is_direct = folder.starts_with("/proc");
            match fs::read_link(&path) {
                Ok(next) if !is_direct => path = folder.join(next),
                _ => break,
            }
        }
        ensure!(is_direct || !path.is_symlink(), "its links form a loop");
        Ok(Self { name: name.into(), path, earlier, is_direct })
    }

    /// Two names of one file, as hard links are, lead to different paths.
    fn is(&self, other: &Self) -> bool {
        match (&self.earlier, &other.earlier) {
            (Some(a), Some(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
            _ => self.path == other.path,
        }
    }

    fn check_writable(&self) -> Result<()> {
        match &self.earlier {
            Some(it) if it.is_dir() => bail!("it is a folder"),
            Some(it) if it.is_file() => drop(File::options().write(true).open(&self.path)?),
            _ => {}
        }
        Ok(self.draft().map(drop)?)
    }

    /// A new file that will take its place.
    fn draft(&self) -> io::Result<Option<NamedTempFile>> {
        if self.is_direct {
            return Ok(None);
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(".moorage-").permissions(Permissions::from_mode(0o666));
        let draft = builder.tempfile_in(self.path.with_file_name(""))?;
        if let Some(earlier) = &self.earlier {
            draft.as_file().set_permissions(earlier.permissions())?;
        }
        Ok(Some(draft))
    }

    fn fill(
        &self,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(&Self, Option<NamedTempFile>)> {
        let filled = self.draft().and_then(|draft| {
            let file = draft.as_ref().map_or_else(
                || File::options().append(true).open(&self.path),
                |it| it.as_file().try_clone(),
            );
            let mut out = BufWriter::new(file?);
            fill(&mut out).and_then(|()| out.flush()).map(|()| (self, draft))
        });
        filled.with_context(|| self.failure())
    }

    fn failure(&self) -> String {
        format!("cannot write {}", self.name.display())
    }
}

/// Whether `trace` is what a later pool recorded while the first recorded to `first`, as `run.1.csv` is
/// beside `run.csv`.
fn is_of_same_run(trace: &Path, first: &Path) -> bool {
    let numbered =
        if first.extension().is_some() { trace.with_extension("") } else { trace.into() };
    let number = numbered.extension().and_then(|it| it.to_str()?.parse::<usize>().ok());
    number.is_some() && numbered.with_extension(first.extension().unwrap_or_default()) == first
}

impl Outputs {
    pub(super) fn prepare(args: &Args) -> Result<Self> {
        let trace = Target::at(&args.file)?;
        let checked = |name: &Path, other: Option<&Target>| {
            let target = Target::at(name).and_then(|target| {
                ensure!(!target.is(&trace), "it is the trace");
                ensure!(!other.is_some_and(|it| target.is(it)), "it is another output");
                target.check_writable().map(|()| target)
            });
            target.map_err(|cause| bad_input(format!("cannot write {}: {cause:#}", name.display())))
        };
        let placements = args.placements.as_ref().map(|it| checked(it, None)).transpose()?;
        let plot = args.plot.as_ref().map(|it| checked(it, placements.as_ref())).transpose()?;
        let (mut recording, mut note) = (None, None);
        if let Some(name) = moorage::pool::trace_path() {
            let is_taken = |it: Target| {
                is_of_same_run(&trace.path, &it.path)
                    || placements.iter().chain(&plot).chain([&trace]).any(|taken| it.is(taken))
            };
            if Target::at(&name).is_ok_and(is_taken) {
                let name = printable(&name.to_string_lossy());
                note = Some(format!("MOORAGE_TRACE was ignored, so as not to record over {name}."));
            } else {
                let target = checked(&name, None)?;
                let draft = target.draft().with_context(|| target.failure())?;
                recording = Some((target, draft));
            }
        }
        Ok(Self { placements, plot, recording, note })
    }

    /// Where the replay's pool is to record.
    pub(super) fn recording(&self) -> Option<&Path> {
        let (target, draft) = self.recording.as_ref()?;
        Some(draft.as_ref().map_or(&target.path, NamedTempFile::path))
    }

    pub(super) fn write(self, trace: &Trace, played: &Played, report: &Report) -> Result<()> {
        let (recorded, draft) = self.recording.unzip();
        let mut drafts = Vec::from_iter(recorded.as_ref().zip(draft));
        if let Some(target) = &self.placements {
            drafts.push(target.fill(|out| write_placements(out, trace, played))?);
        }
        if let Some(target) = &self.plot {
            drafts.push(target.fill(|out| plot::draw(out, trace, played, report))?);
        }
        let has_nothing = played.ops == 0 && played.refusal.is_some();
        for (target, draft) in drafts {
            let Some(draft) = draft else { continue };
            if has_nothing && target.earlier.as_ref().is_some_and(|it| it.len() > 0) {
                let name = printable(&target.name.to_string_lossy());
                let _ = writeln!(
                    io::stderr(),
                    "moorage: nothing was placed, so {name} stays as it was"
                );
            } else {
                draft.persist(&target.path).with_context(|| target.failure())?;
            }
        }
        Ok(())
    }
}

fn write_placements(out: &mut dyn Write, trace: &Trace, played: &Played) -> io::Result<()> {
    writeln!(out, "id,address,size")?;
    let mut placed = trace.allocations.iter().zip(&played.history.addresses);
    placed.try_for_each(|(it, address)| writeln!(out, "{},{address},{}", it.id, it.size))
}
