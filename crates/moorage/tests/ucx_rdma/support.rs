//! Two workers on one card, and ways to see what the card holds.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{fs, ptr, thread};

use moorage::backend::ucx::Ucx;
use moorage::memory::Span;
use moorage::region::{Rma, Window};
use moorage::{Address, MemoryType, Result};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

pub(crate) use crate::harness::*;

pub(crate) const MIB: usize = 1 << 20;

/// Without the last two, UCX 1.13 does not connect over Soft-RoCE.
pub(crate) const CARD: Settings = &[
    ("UCX_TLS", "rc_verbs,ud_verbs,self"),
    ("UCX_NET_DEVICES", "rxe0:1"),
    ("UCX_IB_GID_INDEX", "1"),
    ("UCX_UD_ETH_DGID_CHECK", "n"),
];

/// As [`CARD`], with UCX's caches on, as they are by default in a program's own context.
pub(crate) const CACHING_CARD: Settings =
    &[CARD[0], CARD[1], CARD[2], CARD[3], ("UCX_RCACHE_ENABLE", "y")];

/// UCX 1.13 ignores the handle of a transfer's local side, and registers those bytes again.
pub(crate) fn is_oldest_ucx() -> bool {
    Ucx::version().unwrap().starts_with("1.13.")
}

/// A worker that is connected to the owner of some memory. The owner makes no call of its own.
pub(crate) struct Pair {
    pub(crate) ucx: Ucx,
    pub(crate) owner: Ucx,
    pub(crate) rma: Arc<dyn Rma>,
    pub(crate) window: Box<dyn Window>,
    pub(crate) memory: Exposed,
}

impl Pair {
    pub(crate) fn new(len: usize) -> Self {
        let (ucx, owner) = (Ucx::open().unwrap(), Ucx::open().unwrap());
        let memory = Exposed::new(&owner, Backing::Registered, len);
        // SAFETY: the address is a worker's.
        let rma = unsafe { ucx.connect(&owner.address()) }.unwrap();
        let window = memory.open(&*rma);
        serving(&owner, || write(&*window, &[0])).unwrap();
        Self { ucx, owner, rma, window, memory }
    }
}

/// Runs `body` while another thread makes progress for `ucx`.
pub(crate) fn serving<T>(ucx: &Ucx, body: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                ucx.progress().unwrap();
                thread::yield_now();
            }
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        is_done.store(true, SeqCst);
        outcome.unwrap()
    })
}

/// Puts `bytes` at the start of a window, and flushes.
pub(crate) fn write(window: &dyn Window, bytes: &'static [u8]) -> Result<()> {
    // SAFETY: the bytes are static, and the memory behind every window is the test's own.
    unsafe { window.put(Span::host(bytes), 0) }?;
    window.flush(LONG)
}

/// New pages full of `byte` that are never unmapped, in place of those at `address` if it is given.
pub(crate) fn pages_of(byte: u8, len: usize, address: Option<Address>) -> Span {
    let flags = MapFlags::PRIVATE | address.map_or(MapFlags::empty(), |_| MapFlags::FIXED);
    let hint = address.map_or(ptr::null_mut(), Address::as_ptr);
    // SAFETY: the pages are new, or replace ones from this function to which nothing refers.
    unsafe {
        let start = mmap_anonymous(hint, len, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
        start.cast::<u8>().write_bytes(byte, len);
        Span { address: Address::of(start), len, memory: MemoryType::HOST }
    }
}

/// Pages that hold `bytes`, cannot be written, and are never unmapped.
pub(crate) fn read_only(bytes: &[u8]) -> Span {
    let span = pages_of(0, bytes.len(), None);
    // SAFETY: the pages are new and as long as `bytes`.
    unsafe {
        span.address.as_ptr::<u8>().copy_from(bytes.as_ptr(), span.len);
        mprotect(span.address.as_ptr(), span.len, MprotectFlags::READ).unwrap();
    }
    span
}

/// The bytes that cards have pinned for this process.
pub(crate) fn pinned() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
}

/// Puts this thread and its later ones under the limit on locked memory, which starts out infinite.
/// Call it before opening UCX, since a card serves only the credentials that opened it.
pub(crate) fn give_up_exemption() {
    setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None }).unwrap();
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

/// After [`give_up_exemption`], lets only `more` bytes more be pinned. Gives the limit.
pub(crate) fn limit_pinning(more: usize) -> usize {
    let limit = pinned() + more;
    setrlimit(Resource::Memlock, Rlimit { current: Some(limit as u64), maximum: None }).unwrap();
    limit
}
