//! What every source must do.

use std::sync::Arc;
use std::time::Duration;

use super::probe::{Stop, Verdict, ensure, ensure_holds, pattern};
use crate::error::{Error, Result};
use crate::memory::{Chunk, Source};
use crate::pool::{Growth, Pool, Request};
use crate::region::{Access, Descriptor};
use crate::share::Import;
use crate::stream::Stream;

type Check = fn(&Arc<dyn Source>, &Stream) -> Verdict;

pub(super) const CHECKS: [(&str, Check); 9] = [
    ("chunks are aligned and apart", chunks_are_aligned_and_apart),
    ("an impossible size is exhaustion", an_impossible_size_is_exhaustion),
    ("segments keep their data", |source, stream| keeps_data(source, stream, Growth::Segments)),
    ("pages keep their data", |source, stream| keeps_data(source, stream, Growth::Pages)),
    ("exact chunks keep their data", |source, on| keeps_data(source, on, Growth::PassThrough)),
    ("recycled memory is zeroed on request", recycled_memory_is_zeroed),
    ("any thread may allocate and release", any_thread_may_call),
    ("shared segments are mapped", |source, stream| maps_a_loan(source, stream, Growth::Segments)),
    ("shared pages are mapped", |source, stream| maps_a_loan(source, stream, Growth::Pages)),
];

fn chunks_are_aligned_and_apart(source: &Arc<dyn Source>, _: &Stream) -> Verdict {
    let mut chunks = Vec::new();
    for (size, alignment) in [(1, 1), (4097, 256), (100_000, 4096), (3, 65536), (65536, 2 << 20)] {
        let chunk = Chunk::new(Arc::clone(source), size, alignment)?;
        ensure(chunk.span().address.0.is_multiple_of(alignment), "a chunk is misaligned")?;
        chunks.push(chunk);
    }
    chunks.sort_by_key(|chunk| chunk.span().address);
    let apart =
        |low: &Chunk, high: &Chunk| low.span().address.0 + low.span().len <= high.span().address.0;
    ensure(chunks.is_sorted_by(apart), "two chunks overlap")?;
    Ok(chunks.into_iter().try_for_each(Chunk::release)?)
}

fn an_impossible_size_is_exhaustion(source: &Arc<dyn Source>, _: &Stream) -> Verdict {
    match Chunk::new(Arc::clone(source), 1 << 60, 1) {
        Ok(_) => Err(Stop::Fail("it granted an exbibyte".into())),
        Err(cause) if cause.is_exhaustion() => Ok(Chunk::new(Arc::clone(source), 1, 1)?.release()?),
        Err(cause) => Err(Stop::Fail(format!("a pool would not retry after: {cause}"))),
    }
}

/// Fills buffers, frees some, gives their memory back, fills the gaps, and reads all back.
fn keeps_data(source: &Arc<dyn Source>, stream: &Stream, growth: Growth) -> Verdict {
    if growth == Growth::Pages && source.page_size().is_none() {
        return Err(Stop::Skip("it cannot grow by pages".into()));
    }
    let pool = Pool::builder(Arc::clone(source)).growth(growth).build()?;
    // Pinned memory is often limited to 8 MiB, and never grows by pages.
    let large = if growth == Growth::Pages { 5 << 20 } else { 300_000 };
    let mut held = Vec::new();
    for round in 0..2 {
        for (index, len) in [1, large, 257, 70_001, 4096, large + 1].into_iter().enumerate() {
            let (mut buffer, data) = (pool.alloc(len)?, pattern(len, round * 8 + index));
            buffer.upload(0, &data, stream)?;
            held.push((buffer, data));
        }
        held.remove(1);
        pool.trim()?;
    }
    held.into_iter().try_for_each(|(buffer, data)| ensure_holds(&buffer, &data, stream))?;
    // A trim waits for no stream, and even an idle one may take a moment to say that it is.
    stream.synchronize()?;
    pool.trim()?;
    ensure(pool.stats().reserved == 0, "an idle pool kept memory after a trim")
}

fn recycled_memory_is_zeroed(source: &Arc<dyn Source>, stream: &Stream) -> Verdict {
    let pool = Pool::builder(Arc::clone(source)).build()?;
    pool.alloc_on(10_001, stream)?.fill(0xFF, stream)?;
    let buffer = pool.alloc_with(Request::new(10_001).on(stream).zeroed())?;
    ensure_holds(&buffer, &[0; 10_001], stream)
}

fn any_thread_may_call(source: &Arc<dyn Source>, _: &Stream) -> Verdict {
    let ours = Chunk::new(Arc::clone(source), 4096, 256)?;
    let source = Arc::clone(source);
    let elsewhere =
        std::thread::spawn(|| ours.release().and_then(|()| Chunk::new(source, 4096, 256)));
    let theirs = elsewhere.join().map_err(|_| Stop::Fail("the source panicked".into()))??;
    Ok(theirs.release()?)
}

/// Imports a part of a loan into this process. Each side must see what the other wrote.
fn maps_a_loan(source: &Arc<dyn Source>, stream: &Stream, growth: Growth) -> Verdict {
    // SAFETY: only this check has the descriptor, and it stays within the loan.
    let builder = unsafe { Pool::builder(Arc::clone(source)).growth(growth).shareable() };
    let pool = match builder.build() {
        Err(cause @ Error::Unavailable { .. }) => return Err(Stop::Skip(cause.to_string())),
        built => skip_if_unsupported(built)?,
    };
    let len = if growth == Growth::Pages { 5 << 20 } else { 300_000 };
    let (_neighbour, mut buffer) = (pool.alloc(1000)?, pool.alloc(len)?);
    let mut expected = pattern(len, 0);
    buffer.upload(0, &expected, stream)?;
    let (loan, ticket) = buffer.lend(Access::REMOTE_ALL)?;
    let (part, inner) =
        (loan.descriptor().part(4097, len - 5000), &mut expected[4097..][..len - 5000]);
    let replaced = replace_through_import(source, stream, &part?, inner);
    // SAFETY: no transport has the descriptor.
    unsafe { ticket.complete() };
    replaced?;
    ensure_holds(&loan.wait_timeout(Duration::from_secs(30))?, &expected, stream)
}

/// Checks that an import holds `bytes`, and then puts others in both.
fn replace_through_import(
    source: &Arc<dyn Source>,
    stream: &Stream,
    descriptor: &Descriptor,
    bytes: &mut [u8],
) -> Verdict {
    // SAFETY: the descriptor is a pool's, and nothing else touches the loan.
    let mut import = skip_if_unsupported(unsafe { Import::open(descriptor, source) })?;
    let mut found = vec![0; bytes.len()];
    import.download(0, &mut found, stream)?;
    ensure(found == bytes, "an import has other bytes than its loan")?;
    bytes.copy_from_slice(&pattern(bytes.len(), 1));
    Ok(import.upload(0, bytes, stream)?)
}

/// A source need not be shareable, and a driver need not import into the process that exported.
fn skip_if_unsupported<T>(outcome: Result<T>) -> Result<T, Stop> {
    outcome.map_err(|cause| match cause {
        Error::Unsupported(reason) => Stop::Skip(reason),
        cause => cause.into(),
    })
}
