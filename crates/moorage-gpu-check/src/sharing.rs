//! A buffer that a second process maps.

use std::io::{Read, Write, stdin};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use moorage::pool::Growth;
use moorage::share::Import;
use moorage::{Access, Descriptor, Error, Kind, Pool};

use crate::MIB;
use crate::machine::{Machine, Skipped, expect_pattern, pattern};

/// The argument with which this program is the second process.
pub(crate) const IMPORTER: &str = "--import";

pub(crate) fn pages(machine: &Machine) -> Result<String> {
    share(machine, Growth::Pages)
}

pub(crate) fn segments(machine: &Machine) -> Result<String> {
    share(machine, Growth::Segments)
}

/// Lends a buffer that starts and ends inside a page, beside a neighbour that must not change.
fn share(machine: &Machine, growth: Growth) -> Result<String> {
    let builder = Pool::builder(machine.gpu.source(Kind::Device)?).growth(growth);
    // SAFETY: the importer touches only its loan.
    let pool = match unsafe { builder.shareable() }.build() {
        Err(Error::Unsupported(why)) => bail!(Skipped(why)),
        built => built?,
    };
    let (stream, free) = (machine.gpu.stream()?, machine.driver.free_memory()?);
    drop(pool.alloc(80 * MIB)?);
    let (mut neighbour, mut buffer) = (pool.alloc(MIB + 256)?, pool.alloc(70 * MIB)?);
    neighbour.upload(0, &pattern(neighbour.len(), 0), &stream)?;
    buffer.upload(0, &pattern(buffer.len(), 1), &stream)?;
    let (loan, ticket) = buffer.lend(Access::REMOTE_READ | Access::REMOTE_WRITE)?;

    let mut command = Command::new(std::env::current_exe()?);
    let mut importer =
        command.arg(IMPORTER).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    importer.stdin.take().context("no pipe")?.write_all(&loan.descriptor().to_bytes())?;
    let output = importer.wait_with_output()?;
    ensure!(output.status.success(), "the second process failed: {}", output.status);
    // SAFETY: no transport has the descriptor.
    unsafe { ticket.complete() };
    let buffer = loan.wait_timeout(Duration::from_secs(10)).map_err(Error::from)?;
    expect_pattern(&buffer, 2, &stream)?;
    expect_pattern(&neighbour, 0, &stream)?;

    let reserved = pool.reserved();
    drop((neighbour, buffer));
    pool.trim()?;
    machine.expect_given_back(free, reserved)?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Maps the loan whose descriptor is its input twice, checks it, and rewrites it.
pub(crate) fn import(machine: &Machine) -> Result<String> {
    let mut message = Vec::new();
    stdin().read_to_end(&mut message)?;
    let (descriptor, source) =
        (Descriptor::from_bytes(&message)?, machine.gpu.source(Kind::Device)?);
    let (stream, start) = (machine.gpu.stream()?, Instant::now());
    // SAFETY: the descriptor is the parent's, which leaves the bytes alone meanwhile.
    let open = || unsafe { Import::open(&descriptor, &source) };
    let (first, opening) = (open()?, start.elapsed());
    // The second must outlive the first, though a driver gives both the same mapping of a segment.
    let mut import = open()?;
    drop(first);
    let mut seen = vec![0; import.len()];
    import.download(0, &mut seen, &stream)?;
    ensure!(seen == pattern(seen.len(), 1), "the import shows other bytes");
    import.upload(0, &pattern(seen.len(), 2), &stream)?;
    Ok(format!(
        "a second process mapped {} MiB in {opening:.1?}, and wrote to them",
        seen.len() / MIB
    ))
}
