//! Short forms of what most tests set up and check.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::{Growth, PoolBuilder};
use moorage::{Buffer, ByteSize, Error, Kind, OutOfMemory, Pool, Result, Stream, Ticket};

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// For what must not happen.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(20);
/// For what must.
pub(crate) const PATIENTLY: Duration = Duration::from_secs(60);

pub(crate) const GROWTHS: [Growth; 2] = [Growth::Pages, Growth::Segments];
pub(crate) const MODES: [Growth; 3] = [Growth::Pages, Growth::Segments, Growth::PassThrough];

pub(crate) fn on_device(sim: &Sim, growth: Growth) -> PoolBuilder {
    Pool::builder(sim.source(Kind::Device).unwrap()).growth(growth).patience(PATIENTLY)
}

pub(crate) fn on_pinned(sim: &Sim) -> PoolBuilder {
    Pool::builder(sim.source(Kind::Pinned).unwrap()).patience(PATIENTLY)
}

pub(crate) fn on_host(growth: Growth) -> PoolBuilder {
    Pool::builder(Host::source(Kind::Host).unwrap()).growth(growth)
}

/// A device pool that has all of its `size` in one piece, and soon gives up on a stalled stream.
pub(crate) fn fixed(sim: &Sim, growth: Growth, size: usize) -> Pool {
    let size = ByteSize(size);
    let pool = on_device(sim, growth).limit(size).patience(10 * BRIEFLY).build().unwrap();
    pool.warm_up(size).unwrap();
    pool
}

/// A buffer whose fill is enqueued and has not run.
pub(crate) fn filled(pool: &Pool, len: usize, byte: u8, stream: &Stream) -> Buffer {
    let mut buffer = pool.alloc_on(len, stream).unwrap();
    buffer.fill(byte, stream).unwrap();
    buffer
}

/// Whether device memory has only `byte` now, whatever is queued.
pub(crate) fn holds(sim: &Sim, buffer: &Buffer, byte: u8) -> bool {
    let mut bytes = vec![0; buffer.len()];
    sim.read(buffer.address(), &mut bytes).unwrap();
    bytes == vec![byte; buffer.len()]
}

/// Bytes that differ wherever a copy could be misplaced.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub(crate) fn complete(ticket: Ticket) {
    // SAFETY: each test has ended its transfers, if it made any, when it calls this.
    unsafe { ticket.complete() };
}

#[track_caller]
pub(crate) fn assert_disjoint<'a>(buffers: impl IntoIterator<Item = &'a Buffer>) {
    let mut spans: Vec<_> = buffers.into_iter().map(|it| (it.address().0, it.len())).collect();
    spans.sort_unstable();
    for pair in spans.windows(2) {
        assert!(pair[0].0 + pair[0].1 <= pair[1].0, "{pair:x?} overlap");
    }
}

#[track_caller]
pub(crate) fn out_of_memory<T: Debug>(outcome: Result<T>) -> OutOfMemory {
    match outcome {
        Err(Error::OutOfMemory(figures)) => *figures,
        other => panic!("{other:?} is not out of memory"),
    }
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(outcome: Result<T>, cause: &str) {
    let text = outcome.unwrap_err().to_string();
    assert!(text.contains(cause), "{text:?} does not say {cause:?}");
}

#[track_caller]
pub(crate) fn assert_clean(sim: &Sim) {
    assert_eq!(sim.violations(), [""; 0]);
}

#[track_caller]
pub(crate) fn eventually(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENTLY, "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Any test's pool may be collecting this one's memory at the moment, so this asks until it is gone.
#[track_caller]
pub(crate) fn assert_all_released(sim: &Sim) {
    eventually(|| {
        moorage::collect();
        (sim.allocations(), sim.allocated_bytes(), sim.registrations()) == (0, 0, 0)
    });
    assert_clean(sim);
}

/// An executor's task, polled by hand.
#[derive(Default)]
pub(crate) struct Task(AtomicUsize);

impl Task {
    pub(crate) fn new() -> Arc<Self> {
        Arc::default()
    }

    pub(crate) fn poll<F: Future + Unpin>(self: &Arc<Self>, future: &mut F) -> Poll<F::Output> {
        std::pin::Pin::new(future).poll(&mut Context::from_waker(&Waker::from(Arc::clone(self))))
    }

    /// Whether it was woken since the last call.
    pub(crate) fn was_woken(&self) -> bool {
        self.0.swap(0, Ordering::SeqCst) > 0
    }

    /// Polls only when woken, so a lost wake-up fails the test.
    pub(crate) fn run<F: Future + Unpin>(self: &Arc<Self>, mut future: F) -> F::Output {
        loop {
            if let Poll::Ready(output) = self.poll(&mut future) {
                return output;
            }
            eventually(|| self.was_woken());
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}
