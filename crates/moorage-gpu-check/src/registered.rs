//! Pages that a transport registers, through a trim and a sleep.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use moorage::device::Transport;
use moorage::memory::Span;
use moorage::pool::{Contents, Growth};
use moorage::{Access, Buffer, Device, Error, Kind, Pool, Stream};

use crate::MIB;
use crate::machine::{Machine, Skipped, pattern};

pub(crate) fn ucx(machine: &Machine) -> Result<String> {
    register(machine, "ucx")
}

pub(crate) fn verbs(machine: &Machine) -> Result<String> {
    register(machine, "verbs")
}

fn register(machine: &Machine, name: &str) -> Result<String> {
    let transport =
        Transport::open(name, &Device::best()?).map_err(|it| Skipped(it.to_string()))?;
    let (source, domain) = (machine.gpu.source(Kind::Device)?, Arc::clone(&transport.domain));
    if !domain.supports(source.memory_type()) {
        bail!(Skipped(format!("{name} takes no {} memory here", source.memory_type())));
    }
    let builder = Pool::builder(source).growth(Growth::Pages).suspendable();
    // SAFETY: the only peer is this process, which stays within its loans.
    let pool = match unsafe { builder.expose(domain, Access::REMOTE_READ) }.build() {
        Err(Error::Unsupported(why)) => bail!(Skipped(why)),
        built => built?,
    };
    let (stream, free) = (machine.gpu.stream()?, machine.driver.free_memory()?);
    let (_neighbour, buffer) = (pool.alloc(MIB + 256)?, pool.alloc(9 * MIB)?);
    drop(pool.alloc(256 * MIB)?);
    let (reserved, handles) = (pool.reserved(), machine.mappings_under(&buffer)?.len());
    pool.trim()?;
    machine.expect_given_back(free, reserved)?;

    let _ballast = pool.alloc(256 * MIB)?;
    let buffer = lend(buffer, 1, &transport, &stream)?;
    // A transfer may have made the transport take memory of its own, so this is measured anew.
    let (reserved, free) = (pool.reserved(), machine.driver.free_memory()?);
    pool.suspend(Contents::Discard)?;
    machine.expect_given_back(free + reserved, reserved)?;
    pool.resume()?;
    lend(buffer, 2, &transport, &stream)?;
    let done = if transport.loopback.is_some() { "reads" } else { "registers" };
    Ok(format!(
        "{name} {done} a buffer (handles: {handles}), and keeps no memory from a trim or a sleep"
    ))
}

/// Lends the buffer with a pattern in it, and reads that through the transport if it makes transfers.
fn lend(mut buffer: Buffer, seed: u8, transport: &Transport, stream: &Stream) -> Result<Buffer> {
    let written = pattern(buffer.len(), seed);
    buffer.upload(0, &written, stream)?;
    let (loan, ticket) = buffer.lend(Access::REMOTE_READ)?;
    if let Some(rma) = &transport.loopback {
        // After a failure the transfer may still run, so its target is never freed.
        let seen = vec![0u8; written.len()].leak();
        // SAFETY: the descriptor is of this loan, which outlasts the window.
        unsafe {
            let window = loan.descriptor().open(&**rma)?;
            window.get(Span::host(&raw mut *seen), 0)?;
            window.flush(Duration::from_secs(10))?;
        }
        ensure!(*seen == *written, "the transport read other bytes");
    }
    // SAFETY: the transfer has ended, and the window is closed.
    unsafe { ticket.complete() };
    Ok(loan.wait()?)
}
