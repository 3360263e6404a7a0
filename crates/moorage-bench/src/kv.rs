//! A request's cache blocks as one batch: lent against single loans, and read against bare UCX.

use std::ffi::c_int;
use std::hint::black_box;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::backend::ucx::Ucx;
use moorage::memory::Source;
use moorage::pool::BlockPool;
use moorage::region::{Domain, Domains};
use moorage::{Access, Batch, Buffer, Kind, ListDescriptor};
use serde::{Deserialize, Serialize};

use crate::rounds::{Outcome, interleave, time};
use crate::ucx::compile_for_ucx;

const BLOCKS: usize = 1024;
const BLOCK: usize = 64 << 10;
const READ: Access = Access::REMOTE_READ;

/// Every second block of a pool, shuffled. No two are neighbours, so none can be merged.
fn scattered(
    source: Arc<dyn Source>,
    domain: Arc<dyn Domain>,
    access: Access,
    segments: usize,
) -> Result<Vec<Buffer>> {
    // SAFETY: the only peer is the reader below, which reads what is on loan.
    let domains = unsafe { Domains::new().expose(domain, access) };
    let builder = BlockPool::builder(source, BLOCK).blocks_per_segment(2 * BLOCKS / segments);
    let pool = builder.domains(domains).build()?;
    let mut all = (0..2 * BLOCKS).map(|_| pool.acquire()).collect::<Result<Vec<_>, _>>()?;
    all.sort_unstable_by_key(Buffer::address);
    let mut blocks: Vec<_> = all.into_iter().step_by(2).collect();
    // The lender and the reader differ in their rights, and so in their orders.
    fastrand::Rng::with_seed(access.bits().into()).shuffle(&mut blocks);
    Ok(blocks)
}

/// Returns the bytes for the wire.
fn lend_as_batch(blocks: &[Buffer]) -> Result<usize> {
    let (loan, ticket) = Batch::new().read(blocks).lend(READ)?;
    let bytes = black_box(loan.descriptor().to_bytes()).len();
    // SAFETY: the list went to nobody.
    unsafe { ticket.complete() };
    loan.wait()?;
    Ok(bytes)
}

/// As [`lend_as_batch`], with a loan for each block. All are out at once, as a request needs.
fn lend_singly(blocks: &mut Vec<Buffer>) -> Result<usize> {
    let (mut loans, mut bytes) = (Vec::with_capacity(blocks.len()), 0);
    for block in blocks.drain(..) {
        let (loan, ticket) = block.lend(READ)?;
        bytes += black_box(loan.descriptor().to_bytes()).len();
        loans.push((loan, ticket));
    }
    for (loan, ticket) in loans {
        // SAFETY: the descriptor went to nobody.
        unsafe { ticket.complete() };
        blocks.push(loan.wait()?);
    }
    Ok(bytes)
}

/// The times of a batch and of single loans, and their bytes.
fn lend_from(segments: usize) -> Result<([f64; 2], [usize; 2])> {
    const REQUESTS: usize = 20;
    let domain = Sim::new().domain().domain();
    let blocks = || scattered(Host::source(Kind::Host)?, Arc::clone(&domain), READ, segments);
    let (batch, mut singles) = (blocks()?, blocks()?);
    let bytes = [lend_as_batch(&batch)?, lend_singly(&mut singles)?];
    let times = interleave([
        &mut || time(REQUESTS, || (0..REQUESTS).try_for_each(|_| lend_as_batch(&batch).map(drop))),
        &mut || {
            time(REQUESTS, || (0..REQUESTS).try_for_each(|_| lend_singly(&mut singles).map(drop)))
        },
    ])?;
    Ok((times, bytes))
}

pub(crate) fn lend() -> Result<Outcome> {
    let (times, [bytes, peer_bytes]) = lend_from(1)?;
    let ([ours, theirs], [spread_bytes, _]) = lend_from(16)?;
    Ok(Outcome::new("single loans", times)
        .with("bytes", bytes as f64)
        .with("peer_bytes", peer_bytes as f64)
        .with("speed_in_16_segments", theirs / ours)
        .with("bytes_in_16_segments", spread_bytes as f64))
}

/// What the lender tells the reader.
#[derive(Serialize, Deserialize)]
struct Offer {
    address: Vec<u8>,
    list: Vec<u8>,
}

/// This program again, as the `role` of [`play`], with UCX kept to shared memory.
fn process_for(role: &str, peer: &Path) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["--kv-role", role]).arg(peer).env("UCX_TLS", "self,sm");
    Ok(command)
}

/// Starts a lender, which starts a reader, which prints both times.
pub(crate) fn transfer() -> Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let peer = folder.path().join("peer.so");
    compile_for_ucx(include_str!("../peers/ucx_get.c"), &peer, "-lucp")?;
    let output = process_for("lender", &peer)?.stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "the lender ended with {}", output.status);
    let printed = String::from_utf8_lossy(&output.stdout);
    let times = printed.lines().find_map(|line| line.strip_prefix("ns "));
    let times = serde_json::from_str(times.context("the reader printed no time")?)?;
    Ok(Outcome::new(format!("bare UCX {}", Ucx::version()?), times))
}

/// `peer` is the library that was compiled from `peers/ucx_get.c`.
pub(crate) fn play(role: &str, peer: &Path) -> Result<()> {
    match role {
        "lender" => lender(peer),
        "reader" => reader(peer),
        _ => bail!("{role:?} is no role"),
    }
}

/// What each word of a block holds, by its place in the request.
fn mark(place: usize) -> [u8; 8] {
    (place as u64 + 1).to_le_bytes()
}

fn lender(peer: &Path) -> Result<()> {
    // It only has connections to answer, so it leaves the cores to the reader.
    let ucx = Ucx::builder().progress_thread(Duration::from_millis(10)).open()?;
    // SAFETY: the reader only reads, and only what is on loan.
    let mut blocks = scattered(unsafe { ucx.exposed_source(READ) }, ucx.domain(), READ, 1)?;
    for (place, block) in blocks.iter_mut().enumerate() {
        block.as_mut_slice()?.as_chunks_mut().0.fill(mark(place));
    }
    let (loan, ticket) = Batch::new().read(&blocks).lend(READ)?;
    let offer = Offer { address: ucx.address(), list: loan.descriptor().to_bytes() };
    let mut reader = process_for("reader", peer)?.stdin(Stdio::piped()).spawn()?;
    let input = reader.stdin.take().context("the reader has no input")?;
    let (sent, status) = (serde_json::to_writer(input, &offer), reader.wait()?);
    // SAFETY: the reader has ended.
    unsafe { ticket.complete() };
    ensure!(status.success(), "the reader ended with {status}");
    Ok(sent?)
}

/// Both sides read the same blocks into the same blocks, in this one process.
fn reader(peer: &Path) -> Result<()> {
    let offer: Offer = serde_json::from_reader(std::io::stdin().lock())?;
    let ucx = Ucx::open()?;
    // SAFETY: the lender sent its own address.
    let rma = unsafe { ucx.connect(&offer.address) }?;
    let blocks = scattered(ucx.source(), ucx.domain(), Access::LOCAL, 1)?;
    let bare = bare_get(peer, &offer, &blocks)?;
    let ours = |blocks: &mut [Buffer]| {
        let list = ListDescriptor::from_bytes(&offer.list)?;
        // SAFETY: the lender made the list, and its loan lasts until this process has ended.
        let transfer = unsafe { Batch::new().write(blocks).get(&list, &*rma) }?;
        Ok(transfer.wait_timeout(Duration::from_secs(60))?)
    };
    let blocks = std::cell::RefCell::new(blocks);
    let times = interleave([&mut || time_reading(&mut blocks.borrow_mut(), ours), &mut || {
        time_reading(&mut blocks.borrow_mut(), |_| bare())
    }])?;
    println!("ns {times:?}");
    Ok(())
}

/// Times `read`, and checks every byte that it brought.
fn time_reading(blocks: &mut [Buffer], read: impl Fn(&mut [Buffer]) -> Result<()>) -> Result<f64> {
    const REQUESTS: usize = 10;
    blocks.iter_mut().try_for_each(|block| block.as_mut_slice().map(|bytes| bytes.fill(0)))?;
    let elapsed = time(REQUESTS, || (0..REQUESTS).try_for_each(|_| read(blocks)))?;
    for (place, block) in blocks.iter_mut().enumerate() {
        let words = block.as_mut_slice()?.as_chunks().0;
        ensure!(words.iter().all(|word| *word == mark(place)), "block {place} has other bytes");
    }
    Ok(elapsed)
}

/// Connects the C peer, and gives a call that reads into `blocks`. Its key is unpacked and its addresses
/// are listed here, so that it is timed for nothing but the gets and the flush.
fn bare_get(
    peer: &Path,
    offer: &Offer,
    blocks: &[Buffer],
) -> Result<impl Fn() -> Result<()> + use<>> {
    type Connect = extern "C" fn(*const u8, *const u8) -> c_int;
    type Get = extern "C" fn(*const usize, *const u64, usize, usize) -> c_int;
    let list = ListDescriptor::from_bytes(&offer.list)?;
    let [group] = list.groups() else { bail!("the blocks have more than one key") };
    let key = group.key("ucx").context("the blocks have no key for UCX")?;
    // SAFETY: the library is `peers/ucx_get.c`, which has these types. It is never unloaded.
    let (connect, get) = unsafe {
        let library: &Library = Box::leak(Box::new(Library::new(peer)?));
        (library.get::<Connect>("peer_connect")?, library.get::<Get>("peer_get")?)
    };
    ensure!(connect(offer.address.as_ptr(), key.as_ptr()) == 0, "bare UCX did not connect");
    let local: Vec<_> = blocks.iter().map(|block| block.address().0).collect();
    let remote: Vec<_> = list.entries().iter().map(|entry| entry.address.0).collect();
    Ok(move || {
        ensure!(get(local.as_ptr(), remote.as_ptr(), BLOCKS, BLOCK) == 0, "bare UCX failed");
        Ok(())
    })
}
