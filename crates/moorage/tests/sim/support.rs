//! Short forms of the backend's calls.
//!
//! The device checks every access to its own memory, so these stay sound where a test misuses it.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use moorage::backend::sim::{Sim, SimDomain, SimQueue};
use moorage::memory::{Chunk, Reservation, Span};
use moorage::region::Registration;
use moorage::stream::Queue;
use moorage::{Access, Kind, Result, Stream};

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const GIB: usize = 1 << 30;

/// For what must not happen.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(20);
/// For what must.
pub(crate) const PATIENTLY: Duration = Duration::from_secs(60);

pub(crate) fn try_chunk(sim: &Sim, kind: Kind, len: usize) -> Result<Chunk> {
    Chunk::new(sim.source(kind)?, len, 256)
}

pub(crate) fn chunk(sim: &Sim, len: usize) -> Chunk {
    try_chunk(sim, Kind::Device, len).unwrap()
}

pub(crate) fn queue(stream: &Stream) -> &SimQueue {
    stream.downcast().unwrap()
}

pub(crate) fn fill(stream: &Stream, target: Span, value: u8) -> Result<()> {
    // SAFETY: the memory is the device's, and no test holds a reference into it.
    unsafe { queue(stream).fill(target, value) }
}

pub(crate) fn copy(stream: &Stream, target: Span, source: Span) -> Result<()> {
    // SAFETY: as for `fill`.
    unsafe { queue(stream).copy(target, source) }
}

/// The bytes of a span that is live, or is device memory.
pub(crate) fn read(sim: &Sim, span: Span) -> Vec<u8> {
    if span.memory.is_cpu_accessible() {
        // SAFETY: the span is live, and nothing writes it during the copy.
        return unsafe { std::slice::from_raw_parts(span.address.as_ptr(), span.len) }.to_vec();
    }
    let mut bytes = vec![0; span.len];
    sim.read(span.address, &mut bytes).unwrap();
    bytes
}

/// Writes device memory.
pub(crate) fn write(sim: &Sim, span: Span, bytes: &[u8]) {
    assert_eq!(span.len, bytes.len());
    // SAFETY: the test owns the span.
    unsafe { sim.write(span.address, bytes) }.unwrap();
}

pub(crate) fn holds(sim: &Sim, span: Span, value: u8) -> bool {
    read(sim, span) == vec![value; span.len]
}

/// Bytes that differ wherever a copy could be misplaced.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

pub(crate) fn register(
    card: &SimDomain,
    span: Span,
    access: Access,
) -> Result<Box<dyn Registration>> {
    // SAFETY: no transfer starts but those of the test, which owns the span.
    unsafe { card.domain().register(span, access) }
}

/// A reserved range of device memory, counted in pages.
pub(crate) struct Pages {
    range: Box<dyn Reservation>,
    all: Span,
    page: usize,
}

impl Pages {
    pub(crate) fn reserve(sim: &Sim, count: usize) -> Result<Self> {
        let source = sim.source(Kind::Device)?;
        let page = source.page_size().unwrap();
        let range = source.reserve(count * page, page)?;
        let all =
            Span { address: range.address(), len: count * page, memory: source.memory_type() };
        Ok(Self { range, all, page })
    }

    pub(crate) fn span(&self, first: usize, count: usize) -> Span {
        self.all.part(first * self.page, count * self.page).unwrap()
    }

    pub(crate) fn commit(&self, first: usize, count: usize) -> Result<()> {
        // SAFETY: the device checks the pages.
        unsafe { self.range.commit(first * self.page, count * self.page) }
    }

    pub(crate) fn decommit(&self, first: usize, count: usize) -> Result<()> {
        // SAFETY: the device checks the pages.
        unsafe { self.range.decommit(first * self.page, count * self.page) }
    }
}

/// The order in which kernels ran.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<usize>>>);

impl Log {
    pub(crate) fn enqueue(&self, sim: &Sim, stream: &Stream, id: usize) {
        let log = self.clone();
        sim.enqueue(stream, move || log.0.lock().unwrap().push(id)).unwrap();
    }

    pub(crate) fn ran(&self) -> Vec<usize> {
        self.0.lock().unwrap().clone()
    }
}

/// Runs `child` in a forked process, and returns its wait status. `true` exits with 0.
pub(crate) fn in_child(child: impl FnOnce() -> bool) -> i32 {
    // SAFETY: the child takes no lock that another thread may hold, bar the allocator's, which
    // `fork` resets. It never returns into the harness.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            // A fault leaves no core file.
            libc::prctl(libc::PR_SET_DUMPABLE, 0);
            libc::_exit(i32::from(!child()));
        }
        let mut status = 0;
        assert_eq!(libc::waitpid(pid, &mut status, 0), pid);
        status
    }
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(outcome: Result<T>, cause: &str) {
    let text = outcome.unwrap_err().to_string();
    assert!(text.contains(cause), "{text:?} does not say {cause:?}");
}

/// Checks that there is one violation for each text, and that it holds that text.
#[track_caller]
pub(crate) fn assert_violations(sim: &Sim, texts: &[&str]) {
    let found = sim.violations();
    let alike = found.iter().zip(texts).all(|(line, text)| line.contains(text));
    assert!(alike && found.len() == texts.len(), "expected {texts:?}, found {found:?}");
}

#[track_caller]
pub(crate) fn assert_clean(sim: &Sim) {
    assert_violations(sim, &[]);
}
