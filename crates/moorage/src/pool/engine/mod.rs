//! What a pool's handles and buffers share. This is the only code that holds two locks at once.
//!
//! | File | Has |
//! |---|---|
//! | `alloc.rs` | An allocation, from the thread's cache to the point where the pool cannot grow |
//! | `batch.rs` | An allocation of many blocks, all or none |
//! | `temporaries.rs` | An allocation on a stream that is capturing a graph |
//! | `free.rs` | A drop |
//! | `parts.rs` | A block that is split among several buffers |
//! | `arena.rs` | A heap behind its lock, and how threads spread over several |
//! | `reclaim.rs` | Making cached and pending blocks free, and trimming |
//! | `grow.rs` | Moving memory from the driver to the heap |
//! | `give_back.rs` | Moving it back |
//! | `keys.rs` | Giving each block of registered pages its keys |
//! | `limits.rs` | Limits that are lowered |
//! | `sleep.rs` | Giving all memory back while the addresses stay |
//! | `warm_up.rs` | Setting aside more than one segment may have |
//! | `peers.rs` | Other GPUs that may use the memory |
//! | `pressure.rs` | Serving requests for which there is no room |
//! | `waiting.rs` | How long those wait, and what for |
//! | `quarantine.rs` | Whether only quarantined memory could serve them |
//! | `rivals.rs` | Pools that share a budget |
//! | `figures.rs` | Statistics and the census, for which `live_peak.rs` and `loan_book.rs` keep count |
//! | `lifecycle.rs` | Closing, and what outlives a pool |

mod alloc;
mod arena;
mod batch;
mod figures;
mod free;
mod give_back;
mod grow;
mod keys;
mod lease;
mod lifecycle;
mod limits;
mod live_peak;
mod loan_book;
mod parts;
mod peers;
mod pressure;
mod quarantine;
mod reclaim;
mod rivals;
mod sleep;
mod temporaries;
mod trace;
mod waiting;
mod warm_up;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;

pub(super) use self::alloc::Want;
use self::arena::Arenas;
pub(super) use self::free::free_as_latest;
use self::grow::Grower;
use self::lease::Lease;
pub(super) use self::lease::Leased;
pub(super) use self::lifecycle::OpenPool;
pub use self::lifecycle::collect;
use self::loan_book::LoanBook;
pub(super) use self::pressure::Refusal;
use self::pressure::{Grant, Queued};
pub(super) use self::rivals::Rivals;
use self::sleep::Asleep;
use self::trace::Recorder;
pub use self::trace::trace_path;
pub(super) use self::waiting::{Wait, Waiter};
use super::cache::Caches;
use super::growth::{Accounts, Backing};
use crate::error::Result;
use crate::memory::MemoryType;
use crate::process::Origin;
use crate::share::Exporter;
use crate::stream::Activity;
use crate::sync::CallLock;
use crate::sync::spin::SpinLock;
use crate::sync::wait_queue::WaitQueue;

/// A pool's options, once they are checked.
pub(super) struct Settings {
    pub(super) memory: MemoryType,
    pub(super) alignment: usize,
    /// Whether each use of a buffer ends with an event.
    pub(super) prompt_fences: bool,
    /// What hands loans to other processes, if the pool is shareable.
    pub(super) exporter: Option<Exporter>,
    /// False in pass-through mode.
    pub(super) reuses: bool,
    /// Whether its memory is a framework's, all of which it has from the start.
    pub(super) is_adopted: bool,
    /// Whether it is a block pool.
    pub(super) has_one_size: bool,
    /// Whether a lease needs to know its segment.
    pub(super) keyed: bool,
    /// Whether it has registered pages, whose keys a buffer looks up when it is asked for them.
    pub(super) finds_keys: bool,
    /// Its page, if each block must be checked for an extent, because those overlap.
    pub(super) page_under_extents: Option<usize>,
    /// Whether its segments are runs of pages that can sleep, and so can wake without a key.
    pub(super) segments_may_lack_keys: bool,
    /// Whether a block from the free space can be handed out as it is.
    pub(super) places_plainly: bool,
    /// The work on all its buffers, if it can sleep.
    pub(super) activity: Option<Arc<Activity>>,
    pub(super) thread_cache: usize,
    /// Whether `MOORAGE_TRACE` applies to it.
    pub(super) heeds_trace_variable: bool,
    /// How long a request waits for streams.
    pub(super) patience: Duration,
    /// How long it waits for tickets, within that.
    pub(super) ticket_patience: Duration,
    /// How long the pool's drop waits for streams.
    pub(super) closing_patience: Duration,
}

/// What every warm request reads comes first, and is hardly ever written.
#[repr(C)]
pub(super) struct Engine {
    /// The reasons why no request may be served out of turn: one for each waiter, one while a rival
    /// waits for the budget, one while it is overdrawn or asleep, and one for good once it is closed.
    /// While there is any, the pool is *gated*: its thread caches take nothing, and each drop tells the
    /// waiters.
    gates: AtomicUsize,
    /// Set from the end of a loop's pass to the next request. Thread caches take nothing meanwhile.
    is_between_passes: AtomicBool,
    settings: Settings,
    caches: Caches<Box<Lease>>,
    arenas: Arenas,
    /// The growth lock. It is held across driver calls, so no drop and no warm request takes it.
    /// `None` once a closed pool has released everything.
    grower: CallLock<Option<Grower>>,
    accounts: Accounts,
    /// Held while the pool goes to sleep or wakes. `None` while it is awake.
    sleep: CallLock<Option<Asleep>>,
    generation: AtomicU64,
    is_overdrawn: AtomicBool,
    waiters: WaitQueue<Queued, Grant>,
    rivals: Arc<Rivals>,
    recorder: Option<Mutex<Recorder>>,
    /// Boxed, so that a loan writes no cache line that requests read.
    loans: Box<SpinLock<LoanBook>>,
    id: u64,
    origin: Origin,
    /// Whether its last handle is gone.
    is_closed: AtomicBool,
    /// Whether it is closed, and something has come back to it since it was last swept.
    is_due: AtomicBool,
}

/// Tells a pool that a fence on its pending memory may have passed or failed.
struct OnFence(Weak<Engine>);

impl Wake for OnFence {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.upgrade().filter(|engine| engine.is_gated()).inspect(|engine| engine.notify());
    }
}

impl Engine {
    pub(super) fn open(
        mut settings: Settings,
        backing: Backing,
        accounts: Accounts,
        rivals: Arc<Rivals>,
        trace: Option<PathBuf>,
    ) -> Result<(Arc<Self>, Arc<OpenPool>)> {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let trace = trace
            .or_else(|| settings.heeds_trace_variable.then(Recorder::path_from_environment)?);
        let recorder = trace.as_deref().map(Recorder::create).transpose()?;
        if recorder.is_some() {
            settings.thread_cache = 0;
        }
        let engine = Arc::new_cyclic(|engine| {
            let on_fence = Waker::from(Arc::new(OnFence(Weak::clone(engine))));
            Self {
                gates: AtomicUsize::new(0),
                is_between_passes: false.into(),
                caches: Caches::new(),
                arenas: Arenas::new(backing.layout(), on_fence, recorder.is_some(), &settings),
                grower: CallLock::new(Some(Grower::new(backing))),
                sleep: CallLock::new(None),
                generation: AtomicU64::new(0),
                is_overdrawn: false.into(),
                waiters: WaitQueue::new(),
                recorder: recorder.map(Mutex::new),
                loans: Box::new(SpinLock::new(LoanBook::default())),
                id: IDS.fetch_add(1, Ordering::Relaxed),
                origin: Origin::here(),
                is_closed: false.into(),
                is_due: false.into(),
                settings,
                accounts,
                rivals,
            }
        });
        engine.reserve_first_range()?;
        let handle = OpenPool::enrol(&engine);
        Ok((engine, handle))
    }

    #[inline(always)]
    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(super) fn reserved(&self) -> usize {
        self.accounts.reserved()
    }

    /// False in a forked child.
    pub(super) fn is_here(&self) -> bool {
        self.origin.is_here()
    }

    pub(super) fn check_here(&self) -> Result<()> {
        self.origin.check()
    }

    /// Whoever adds a gate locks each heap and cache afterwards. So an answer that is read under one
    /// of those locks is never too late.
    #[inline(always)]
    fn is_gated(&self) -> bool {
        self.gates.load(Ordering::SeqCst) != 0
    }

    fn add_gate(&self) {
        self.gates.fetch_add(1, Ordering::SeqCst);
    }

    fn remove_gate(&self) {
        self.gates.fetch_sub(1, Ordering::SeqCst);
    }
}
