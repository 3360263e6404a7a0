//! Owned, foreign and kept streams, and the copies that they make.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use moorage::pool::BlockPool;
use moorage::{Buffer, Error, Kind, Stream};

use crate::MIB;
use crate::machine::{Machine, Skipped, Sort, expect};

/// Long enough for work that nothing holds up.
pub(crate) const MOMENT: Duration = Duration::from_millis(50);

/// Another stream's copy must wait for a fill on `stream`, and the CPU must not.
fn check_order(machine: &Machine, stream: &Stream) -> Result<()> {
    let (pool, other) = (machine.pool(Kind::Device)?, machine.gpu.stream()?);
    let (mut from, mut to) = (pool.alloc(MIB)?, pool.alloc(MIB)?);
    // A driver may wait for all streams when it first loads its fill and its copy.
    from.fill(1, stream)?;
    to.copy_from(&from, &other)?;
    other.synchronize()?;

    let stall = machine.driver.stall(stream)?;
    from.fill(2, stream)?;
    to.copy_from(&from, &other)?;
    ensure!(!other.fence()?.wait_timeout(MOMENT)?, "the copy ran early, or a call blocked");
    drop(stall);
    expect(&to, 2, &other)
}

pub(crate) fn order(machine: &Machine) -> Result<String> {
    for sort in Sort::ALL {
        check_order(machine, &machine.stream(sort)?).with_context(|| format!("{sort:?}"))?;
    }
    for raw in [0, 2] {
        // SAFETY: it is a default stream.
        let stream = unsafe { machine.gpu.foreign_stream(raw) }?;
        check_order(machine, &stream).with_context(|| format!("default stream {raw}"))?;
    }
    Ok("owned, foreign, kept and default streams are waited for".into())
}

pub(crate) fn green(machine: &Machine) -> Result<String> {
    if !machine.driver.is_cuda() {
        bail!(Skipped("only CUDA has green contexts".into()));
    }
    // SAFETY: neither the stream nor its context is ever destroyed.
    let stream = unsafe { machine.gpu.foreign_stream(machine.driver.create_green_stream()?) }?;
    check_order(machine, &stream)?;
    Ok("a green context's stream is waited for".into())
}

/// The GPU's own fence must follow a stream of which it was told nothing.
pub(crate) fn all(machine: &Machine) -> Result<String> {
    let stream = machine.stream(Sort::Foreign)?;
    // A driver may wait for all streams when it first makes such an event.
    machine.gpu.fence()?.wait()?;
    let (stall, is_resumed) = (machine.driver.stall(&stream)?, AtomicBool::new(false));
    let blocked = std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(4 * MOMENT);
            is_resumed.store(true, SeqCst);
            drop(stall);
        });
        let fence = machine.gpu.fence()?;
        let blocked = is_resumed.load(SeqCst);
        fence.wait()?;
        ensure!(is_resumed.load(SeqCst), "the fence passed before the stream's work");
        Ok(blocked)
    })?;
    let start = Instant::now();
    (0..1000).try_for_each(|_| machine.gpu.fence().map(drop))?;
    let how = if blocked { "synchronises" } else { "does not block" };
    Ok(format!("a fence of all streams {how}, and takes {:.1?} when idle", start.elapsed() / 1000))
}

/// Buffers outlive their streams, whose memory later streams take over and capture with.
pub(crate) fn lifetime(machine: &Machine) -> Result<String> {
    let (pool, mut buffers) = (machine.pool(Kind::Device)?, Vec::new());
    for (value, sort) in (1..=30).zip(Sort::ALL.into_iter().cycle()) {
        let (stream, mut buffer) = (machine.stream(sort)?, pool.alloc(MIB)?);
        buffer.fill(value, &stream)?;
        let raw = stream.raw();
        drop(stream);
        if sort != Sort::Owned {
            // SAFETY: the machine created it, and its handle is gone.
            unsafe { machine.driver.destroy_stream(raw) }?;
        }
        buffers.push((buffer, value));
    }
    let (reader, mut scratch) = (machine.gpu.stream()?, pool.alloc(MIB)?);
    for (buffer, value) in &mut buffers {
        let heir = machine.stream(Sort::Foreign)?;
        machine.driver.capture(&heir, || {
            scratch.fill(0, &heir)?;
            Ok(buffer.wait()?)
        })?;
        expect(buffer, *value, &reader)?;
    }
    Ok(format!("{} buffers outlived their streams", buffers.len()))
}

pub(crate) fn cost(machine: &Machine) -> Result<String> {
    const USES: u32 = 10_000;
    let (pool, _current) = (machine.pool(Kind::Device)?, machine.gpu.make_current()?);
    let mut times = Vec::new();
    for sort in Sort::ALL {
        let (stream, mut buffer, start) =
            (machine.stream(sort)?, pool.alloc(4096)?, Instant::now());
        (0..USES).try_for_each(|_| buffer.use_on(&stream).map(drop))?;
        times.push(format!("{sort:?} {:.1?}", start.elapsed() / USES));
        buffer.wait()?;
    }
    Ok(format!("one use takes: {}", times.join(", ")))
}

pub(crate) fn pinned_copy(machine: &Machine) -> Result<String> {
    let (pool, stream) = (machine.pool(Kind::Pinned)?, machine.gpu.stream()?);
    let (mut from, mut to) = (pool.alloc(MIB)?, pool.alloc(MIB)?);
    to.copy_from(&from, &stream)?;
    from.as_mut_slice()?.fill(7);
    let stall = machine.driver.stall(&stream)?;
    to.copy_from(&from, &stream)?;
    ensure!(matches!(to.try_as_slice(), Err(Error::Busy(_))), "the copy blocked, or ran early");
    drop(stall);
    expect(&to, 7, &stream)?;
    Ok("a copy between pinned buffers does not block".into())
}

/// Offloads a request's blocks, of which no two are neighbours, while their fills are still queued.
pub(crate) fn batched_copy(machine: &Machine) -> Result<String> {
    const BLOCKS: usize = 1024;
    let scattered = |kind| -> Result<Vec<Buffer>> {
        let pool = BlockPool::builder(machine.gpu.source(kind)?, 64 << 10).build()?;
        let mut all = (0..2 * BLOCKS).map(|_| pool.acquire()).collect::<Result<Vec<_>, _>>()?;
        all.sort_by_key(Buffer::address);
        Ok(all.into_iter().step_by(2).collect())
    };
    let (mut blocks, mut pinned) = (scattered(Kind::Device)?, scattered(Kind::Pinned)?);
    // SAFETY: it is a default stream.
    let (stream, legacy) = (machine.gpu.stream()?, unsafe { machine.gpu.foreign_stream(0) }?);
    for (stream, first) in [(&stream, 1), (&legacy, 2)] {
        let values = || (first..=255).cycle();
        blocks.iter_mut().zip(values()).try_for_each(|(block, value)| block.fill(value, stream))?;
        Buffer::copy_batch(&mut pinned, &blocks, stream)?;
        pinned.iter().zip(values()).try_for_each(|(block, value)| expect(block, value, stream))?;
    }
    let stall = machine.driver.stall(&stream)?;
    blocks[0].fill(0, &stream)?;
    Buffer::copy_batch(&mut pinned[..8], &blocks[..8], &stream)?;
    ensure!(matches!(pinned[0].try_as_slice(), Err(Error::Busy(_))), "it blocked, or ran early");
    drop(stall);
    expect(&pinned[0], 0, &stream)?;

    let start = Instant::now();
    Buffer::copy_batch(&mut pinned, &blocks, &stream)?;
    stream.synchronize()?;
    let (batched, start) = (start.elapsed(), Instant::now());
    pinned.iter_mut().zip(&blocks).try_for_each(|(to, from)| to.copy_from(from, &stream))?;
    stream.synchronize()?;
    Ok(format!("{BLOCKS} blocks take {batched:.1?} as a batch, and {:.1?} singly", start.elapsed()))
}

pub(crate) fn upload(machine: &Machine) -> Result<String> {
    let (pool, stream) = (machine.pool(Kind::Device)?, machine.gpu.stream()?);
    let bytes = Vec::from_iter(0..251).repeat(machine.gpu.total_memory().min(8 << 30) / 16 / 251);
    let (mut buffer, mut found) = (pool.alloc(bytes.len())?, vec![255; bytes.len()]);
    let rate = |start: Instant| bytes.len() as f64 / start.elapsed().as_secs_f64() / 1e9;
    let start = Instant::now();
    buffer.upload(0, &bytes, &stream)?;
    let (up, start) = (rate(start), Instant::now());
    buffer.download(0, &mut found, &stream)?;
    let down = rate(start);
    ensure!(found == bytes, "the download differs from the upload");
    Ok(format!("{} MiB went up at {up:.1} GB/s and down at {down:.1} GB/s", bytes.len() / MIB))
}

pub(crate) fn flush(machine: &Machine) -> Result<String> {
    match machine.gpu.flush_remote_writes() {
        Err(Error::Unsupported(why)) => bail!(Skipped(why)),
        flushed => Ok(flushed.map(|()| "the driver flushes a card's writes".into())?),
    }
}
