//! Everything that the driver knows.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use moorage::backend::sim::Sim;
use moorage::{ByteSize, Stream};

use crate::access::Block;
use crate::context::Primary;
use crate::event::EventRecord;
use crate::exported::Exported;
use crate::graph::{Graph, UserObject};
use crate::ipc::Opened;
use crate::mapping::{Created, Range};
use crate::settings::MOST_GPUS;
use crate::status::crash;
use crate::stream::Line;

/// One simulated device plays all the GPUs, so that their streams can wait for each other.
pub(crate) static SIM: LazyLock<Sim> = LazyLock::new(|| {
    let builder = Sim::builder().page_size(ByteSize(host_page())).worker_thread();
    builder.build().unwrap_or_else(|error| crash(error))
});

/// Queued work locks it too, so nobody waits for a stream while holding it.
#[derive(Default)]
pub(crate) struct State {
    last_handle: usize,
    pub(crate) contexts: [Primary; MOST_GPUS],
    /// By their first address, as are the ranges.
    pub(crate) blocks: BTreeMap<usize, Block>,
    pub(crate) ranges: BTreeMap<usize, Range>,
    pub(crate) physicals: HashMap<usize, Arc<Created>>,
    pub(crate) exported: Vec<Exported>,
    /// The IPC handles that are open, by GPU and inode.
    pub(crate) opened: HashMap<(usize, u64), Opened>,
    pub(crate) streams: HashMap<usize, Line>,
    /// The keys in `streams`, by GPU and by thread. The legacy stream has no thread.
    pub(crate) default_streams: HashMap<(usize, Option<i32>), usize>,
    /// For each GPU, a stream that waits for its other streams when asked, and for those that are destroyed.
    pub(crate) gatherers: [Option<Stream>; MOST_GPUS],
    pub(crate) events: HashMap<usize, EventRecord>,
    /// Graphs and their executables.
    pub(crate) graphs: HashMap<usize, Arc<Graph>>,
    pub(crate) objects: HashMap<usize, Arc<UserObject>>,
    /// The text of each module.
    pub(crate) modules: HashMap<usize, String>,
}

impl State {
    /// A handle or an id that was never used before.
    pub(crate) fn handle(&mut self) -> usize {
        self.last_handle += 16;
        self.last_handle
    }
}

pub(crate) fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    lock(&STATE)
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn host_page() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Unlike std's id, it can be had while a thread ends.
pub(crate) fn thread_id() -> i32 {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::gettid() }
}
