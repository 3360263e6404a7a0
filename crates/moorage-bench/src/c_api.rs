//! The C API, as a C program meets it: through the shared library that lies beside this program.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

use crate::rounds::{Outcome, interleave, missing};
use crate::ucx::compile;

const TIMED_STEPS: usize = 4_000_000;
const COUNTED_STEPS: usize = 100_000;

/// `peers/c_calls.c`, with jemalloc as its `malloc`.
struct Program {
    file: PathBuf,
    folder: tempfile::TempDir,
}

fn output_of(command: &mut Command) -> Result<Output> {
    let name = command.get_program().display().to_string();
    let output =
        command.output().map_err(|cause| missing(format!("cannot run {name}: {cause}")))?;
    ensure!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(output)
}

impl Program {
    fn build() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let header = include_str!("../peers/moorage.h");
        std::fs::write(folder.path().join("moorage.h"), header)?;
        let this = std::env::current_exe()?;
        let library = this.parent().unwrap_or(Path::new("/")).display();
        let flags = [
            format!("-I{}", folder.path().display()),
            format!("-L{library}"),
            format!("-Wl,-rpath,{library}"),
            "-l:libmoorage.so".into(),
            "-ljemalloc".into(),
            "-pthread".into(),
        ];
        let file = folder.path().join("c_calls");
        compile("cc", include_str!("../peers/c_calls.c"), &file, &flags).map_err(|cause| {
            missing(format!("it needs libmoorage.so and jemalloc, as in scripts/bench ({cause})"))
        })?;
        Ok(Self { file, folder })
    }

    fn time(&self, path: &str, threads: usize) -> Result<f64> {
        let numbers = [TIMED_STEPS, threads].map(|it| it.to_string());
        let output = output_of(Command::new(&self.file).arg(path).args(numbers))?;
        Ok(String::from_utf8(output.stdout)?.trim().parse()?)
    }

    /// The instructions of a warm step, with the caller's loop: what a run of twice the length adds.
    fn count(&self, path: &str) -> Result<f64> {
        let total = |steps: usize| -> Result<f64> {
            let mut valgrind = Command::new("valgrind");
            valgrind.current_dir(&self.folder).arg("--tool=callgrind").arg(&self.file);
            let report = output_of(valgrind.args([path, &steps.to_string(), "1"]))?.stderr;
            let report = String::from_utf8(report)?;
            let line = report.lines().find_map(|line| line.split_once("Collected :"));
            Ok(line.context("callgrind gave no total")?.1.trim().parse()?)
        };
        Ok(((total(2 * COUNTED_STEPS)? - total(COUNTED_STEPS)?) / COUNTED_STEPS as f64).round())
    }
}

pub(crate) fn against_jemalloc(path: &str) -> Result<Outcome> {
    let program = Program::build()?;
    let times = interleave([&mut || program.time(path, 1), &mut || program.time("peer", 1)])?;
    Ok(Outcome::new("jemalloc", times)
        .with("instructions", program.count(path)?)
        .with("peer_instructions", program.count("peer")?))
}

pub(crate) fn on_two_threads(path: &str) -> Result<Outcome> {
    let program = Program::build()?;
    let times = interleave([&mut || program.time(path, 2), &mut || program.time(path, 1)])?;
    Ok(Outcome::new("one thread", times))
}
