//! Launching kernels, and seeing what that cost and what a buffer then waits for.

use moorage::backend::sim::{Call, Sim};
use moorage::{Buffer, Error, Pool, Result, Stream};

use crate::support::*;

/// One size that thread caches take, and one that goes to the heap.
pub(crate) const SIZES: [usize; 2] = [4 * KIB, 2 * MIB];

/// A kernel under a plain guard.
pub(crate) fn launch(sim: &Sim, buffer: &mut Buffer, stream: &Stream) -> Result<()> {
    buffer.use_on(stream).and_then(|_guard| sim.enqueue(stream, || ()))
}

/// A kernel that only reads, under a plain guard.
pub(crate) fn launch_reader(sim: &Sim, buffer: &Buffer, stream: &Stream) -> Result<()> {
    buffer.read_on(stream).and_then(|_guard| sim.enqueue(stream, || ()))
}

/// A buffer whose kernel is enqueued under a plain guard, and has not run.
pub(crate) fn busy(sim: &Sim, pool: &Pool, len: usize, stream: &Stream) -> Result<Buffer> {
    let mut buffer = pool.alloc_on(len, stream)?;
    launch(sim, &mut buffer, stream).map(|()| buffer)
}

/// How many calls of one kind `work` makes.
pub(crate) fn count<T>(sim: &Sim, call: Call, work: impl FnOnce() -> Result<T>) -> Result<usize> {
    let before = sim.calls().of(call);
    work().map(|_| sim.calls().of(call) - before)
}

/// Runs the stream's work so far, adds a kernel that does not run, and says whether that kernel
/// keeps the CPU from `buffer`.
pub(crate) fn waits_for_later_work(sim: &Sim, buffer: &mut Buffer, stream: &Stream) -> bool {
    assert!(sim.finish(stream));
    sim.enqueue(stream, || ()).unwrap();
    let outcome = buffer.try_as_mut_slice().map(drop);
    assert!(matches!(outcome, Ok(()) | Err(Error::Busy(_))), "{outcome:?}");
    assert!(sim.finish(stream) && buffer.try_as_mut_slice().is_ok());
    outcome.is_err()
}

/// Keeps a stream that stands for the application's.
pub(crate) fn keep(sim: &Sim, theirs: &Stream) -> Result<Stream> {
    // SAFETY: each test drops `theirs` last, and launches its graphs on it.
    unsafe { sim.kept_stream(theirs.raw()) }
}

/// As [`keep`], for an application that reports its captures.
pub(crate) fn keep_reported(sim: &Sim, theirs: &Stream) -> Result<Stream> {
    // SAFETY: the tests capture on such a stream only inside a scope.
    keep(sim, theirs).inspect(|kept| unsafe { kept.report_captures() })
}
