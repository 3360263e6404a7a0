//! A UCP worker behind the one lock that serialises all calls to UCX.

use std::ffi::c_uint;
use std::mem::{self, ManuallyDrop};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, iter};

use super::alarm::Alarm;
use super::api::*;
use super::builder::UcxBuilder;
use super::context::{self, Context, Mapping};
use super::handle::WorkerHandle;
use super::keys::Key;
use super::links::Links;
use super::locked::Locked;
use super::outcome::News;
use super::peer::{Local, Operation, Peer, call_of};
use super::peers::Peers;
use super::progress_thread::ProgressThread;
use super::staging::Slots;
use super::table::Table;
use crate::backend::host::backable_memory;
use crate::error::{Error, Result};
use crate::memory::{Address, MemoryType};
use crate::process::Origin;
use crate::sync::{Ceiling, Deadline, lock};

/// One in this many operations makes progress, so that a thread which polls with operations that
/// complete at once still serves its peers.
const CALLS_PER_PROGRESS: u32 = 32;
/// One progress visits no more endpoints than this, however many dead peers left work unfinished.
const TURNS_PER_PROGRESS: usize = 8;
/// How long a deregistration waits for transfers that could have used another mapping.
const PATIENCE: Duration = Duration::from_secs(10);
const BUSY: Error = Error::Busy("a UCX transfer");

/// What every object of one [`Ucx`](super::Ucx) shares, so that they can drop in any order.
pub(super) struct Worker {
    pub(super) api: &'static Api,
    pub(super) address: Arc<[u8]>,
    /// The bytes that its sources have allocated.
    pub(super) promised: Ceiling,
    pub(super) registers_each_transfer: bool,
    pub(super) allows_overlap: bool,
    /// How many threads and event loops make progress for tasks that sleep.
    pub(super) drivers: AtomicUsize,
    memory_types: u64,
    origin: Origin,
    progress_thread: Option<ProgressThread>,
    /// Leaked in a forked child, where another thread may have left it half changed, and while
    /// requests are in progress, which UCX cannot cancel. Only the progress thread shares it.
    state: ManuallyDrop<Arc<Mutex<State>>>,
}

/// All that UCX lets only one thread use at a time.
pub(super) struct State {
    // These drop first, since the endpoints' callbacks write to `peers`, and `context` drops last.
    handle: WorkerHandle,
    pub(super) links: Links,
    pub(super) alarm: Option<Alarm>,
    own_address: Arc<[u8]>,
    pub(super) detects_dead_peers: bool,
    pub(super) peers: Peers,
    /// One for each window.
    pub(super) keys: Table<Key>,
    pub(super) slots: Slots,
    /// Memory of the GPU that is current whenever the state is [`Locked`].
    pub(super) gpu: Option<MemoryType>,
    calls: u32,
    pub(super) context: Context,
}

// SAFETY: the worker is in serialised mode, so any thread may use these handles while it has the
// state to itself. No `Rc` in it is shared with anything outside the lock.
unsafe impl Send for State {}

impl Worker {
    pub(super) fn new(context: Context, options: &UcxBuilder) -> Result<Self> {
        let (api, memory_types) = (context.api, context.memory_types()?);
        let Context { registers_each_transfer, allows_overlap, .. } = context;
        let state = State::new(context, options)?;
        let (address, state) = (Arc::clone(&state.own_address), Arc::new(Mutex::new(state)));
        let start = |pause| ProgressThread::start(Arc::clone(&state), pause);
        Ok(Self {
            api,
            address,
            promised: Ceiling::new(backable_memory()),
            registers_each_transfer,
            allows_overlap,
            drivers: AtomicUsize::new(options.progress_pause.is_some().into()),
            memory_types,
            origin: Origin::here(),
            progress_thread: options.progress_pause.map(start).transpose()?,
            state: ManuallyDrop::new(state),
        })
    }

    /// The only way to reach UCX, and closed to a forked child.
    #[inline]
    pub(super) fn lock(&self) -> Result<Locked<'_>> {
        self.origin.check()?;
        Ok(Locked::new(lock(&self.state)))
    }

    /// A waker that the progress thread runs may wait for a transfer, and must then make progress.
    pub(super) fn is_served_by_another_thread(&self) -> bool {
        self.progress_thread.as_ref().is_some_and(|thread| !thread.is_current())
    }

    pub(super) fn check_process(&self) -> Result<()> {
        self.origin.check()
    }

    /// UCX's number for a memory type that this context supports.
    #[inline]
    pub(super) fn memory_type(&self, memory: MemoryType) -> Result<c_uint> {
        context::memory_type(memory)
            .filter(|number| self.memory_types >> number & 1 == 1)
            .ok_or_else(|| Error::Unsupported(format!("this UCX cannot reach {memory} memory")))
    }

    pub(super) fn progress(&self) -> Result<()> {
        self.lock()?.progress();
        Ok(())
    }

    /// Ends a mapping of the caller's bytes.
    ///
    /// A transfer finds its local mapping by address. Where mappings overlap, it may hold one that
    /// is rightly ending, while its bytes stay registered through another. That is no misuse, so
    /// this waits for such a transfer.
    ///
    /// # Safety
    ///
    /// It is live on this context, and UCX did not allocate its bytes.
    pub(super) unsafe fn deregister(&self, mapping: Mapping) -> Result<()> {
        let has_ended = Deadline::after(PATIENCE).poll(|| {
            let mut state = self.lock()?;
            if state.move_transfers_off(mapping)? {
                // SAFETY: the caller's promise.
                return unsafe { state.unmap(mapping) }.map(|_| true);
            }
            state.context.close(mapping);
            state.progress();
            Ok(false)
        })?;
        has_ended.then_some(()).ok_or(BUSY)
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("version", &self.api.version()).finish_non_exhaustive()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let thread = self.progress_thread.take();
        if !self.origin.is_here() {
            return mem::forget(thread);
        }
        thread.into_iter().for_each(|thread| thread.stop(&self.state));
        let mut state = Locked::new(lock(&self.state));
        state.cut_all_links();
        state.advance(usize::MAX);
        let is_idle = state.peers.are_idle();
        state.peers.abandon_lists();
        // UCX destroys its CUDA streams only if their context is current.
        let _current = state.unlock();
        if is_idle {
            // SAFETY: this is the field's last use.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}

impl State {
    fn new(context: Context, options: &UcxBuilder) -> Result<Self> {
        // SAFETY: the state keeps both behind one lock, and drops the context last.
        let handle = unsafe { WorkerHandle::new(&context) }?;
        let pause = options.progress_pause.filter(|pause| !pause.is_zero());
        let alarm = options.sleeps().then(|| Alarm::new(pause)).transpose()?;
        if let Some(alarm) = &alarm {
            alarm.watch(handle.file()?)?;
        }
        Ok(Self {
            own_address: handle.address()?,
            handle,
            links: Links::default(),
            alarm,
            detects_dead_peers: options.detects_dead_peers,
            peers: Peers::default(),
            keys: Table::default(),
            slots: Slots::new(context.api),
            gpu: None,
            calls: 0,
            context,
        })
    }

    /// Runs the workers while they find work, so that a caller which then sleeps does not hold up a
    /// long transfer. Tells if they found any.
    pub(super) fn progress(&mut self) -> bool {
        let mut found_work = self.handle.run();
        if !self.links.is_empty() {
            found_work |= self.progress_links();
        }
        // This may have used up UCX's signal for an endpoint that gets no turn now.
        self.peers.has_new_work |= found_work && self.peers.busy_count() > TURNS_PER_PROGRESS;
        self.advance(TURNS_PER_PROGRESS);
        self.peers.sweep_keys_if_due();
        found_work
    }

    /// Makes progress for a driver, and sets the alarm for its next turn. Tells if it found work.
    pub(super) fn serve(&mut self) -> Result<bool> {
        let was_signalled = self.alarm.as_mut().is_some_and(Alarm::silence);
        let found_work = self.progress();
        // Nothing would announce an endpoint that has only missed its turn.
        self.advance(usize::MAX);
        if let Some(alarm) = &mut self.alarm {
            alarm.note_round(was_signalled, found_work);
            if found_work {
                alarm.ring();
            } else {
                alarm.set(iter::once(&self.handle).chain(self.links.workers()))?;
            }
        }
        Ok(found_work)
    }

    /// Wakes every task that waits for a transfer or a disconnect.
    pub(super) fn rouse_all(&mut self) {
        let awaited = self.peers.outcomes().chain(self.links.ends());
        let news: Vec<_> = awaited.cloned().map(News::Roused).collect();
        self.peers.news.extend(news);
    }

    /// Call it at the start of each operation.
    #[inline]
    pub(super) fn progress_now_and_then(&mut self) {
        self.calls = self.calls.wrapping_add(1);
        if self.calls.is_multiple_of(CALLS_PER_PROGRESS) {
            self.progress();
        }
    }

    #[inline]
    fn advance(&mut self, turns: usize) {
        self.peers.advance(turns, &mut self.context, &mut self.slots);
    }

    /// Starts an operation whose local side lies in `mapping`, if that is given. Where that saves a
    /// registration, and `may_stage` allows it, the bytes go through slots.
    ///
    /// # Safety
    ///
    /// As for [`Peer::start`].
    #[inline]
    pub(super) unsafe fn start(
        &mut self,
        index: usize,
        operation: Operation,
        memory_type: c_uint,
        mapping: Option<Address>,
        may_stage: bool,
    ) -> Result<()> {
        let Self { context, peers, slots, .. } = self;
        let Operation { direction, local: start, len, .. } = operation;
        // With the handle, a card need not register the local bytes again.
        let is_bound = context.passes_handles();
        let local = mapping.map(|mapping| Local { start, len, mapping, is_bound });
        let is_staged = may_stage
            && context.registers_each_transfer
            && mapping.is_none()
            && memory_type == UCS_MEMORY_TYPE_HOST;
        // SAFETY: the caller's promise.
        unsafe {
            if is_staged {
                slots.accept(context, &mut peers[index], operation)
            } else {
                (peers[index].start(operation, memory_type, local, None))
                    .map_err(|status| context.api.error(call_of(direction), status))
            }
        }
    }

    /// Holds the healthy endpoint to `address`, which is connected now if there is none. If the
    /// last one lost work and no call has said so, this one does.
    ///
    /// # Safety
    ///
    /// `address` is a whole worker address.
    pub(super) unsafe fn connect(&mut self, address: &[u8]) -> Result<usize> {
        if let Some(status) = self.peers.take_unreported_loss(address) {
            let cause = self.context.api.describe(status);
            let detail = format!(
                "{cause}; the last endpoint to this peer failed, and its unflushed transfers may \
                 be lost"
            );
            return Err(Error::Driver { call: "ucp_ep_create", code: status.into(), detail });
        }
        // UCX's transport within a worker cannot be watched, and need not be.
        let is_watched = self.detects_dead_peers && *address != *self.own_address;
        // SAFETY: we have the live worker to ourselves. The caller vouches for the rest.
        let connect =
            || unsafe { Peer::connect(self.context.api, self.handle.raw, address, is_watched) };
        self.peers.hold_or_connect(address, connect)
    }

    /// Has a mapping's transfers hold another, and tells whether all could. One whose bytes have no
    /// other mapping is an error.
    fn move_transfers_off(&mut self, mapping: Mapping) -> Result<bool> {
        self.advance(usize::MAX);
        let (mut is_needed, mut must_wait) = (false, false);
        self.peers.for_each_holder(mapping.handle, |local| {
            match self.context.other_covering(mapping, local.start, local.len) {
                // Neighbours in a list go as one, and each may lie in a mapping of its own.
                None if self.context.others_cover(mapping, local.start, local.len) => {
                    must_wait = true;
                }
                None => is_needed = true,
                Some(_) if local.is_bound => must_wait = true,
                Some(other) => local.mapping = other,
            }
        });
        if is_needed { Err(BUSY) } else { Ok(!must_wait) }
    }

    /// Ends a mapping, unless a transfer still uses its handle. Gives its length.
    ///
    /// # Safety
    ///
    /// It is live on this context, and if UCX allocated the bytes their owner is done with them.
    pub(super) unsafe fn unmap(&mut self, mapping: Mapping) -> Result<usize> {
        self.advance(usize::MAX);
        let mut is_held = false;
        self.peers.for_each_holder(mapping.handle, |_| is_held = true);
        if is_held {
            return Err(BUSY);
        }
        // SAFETY: no request uses it, and the caller vouches for the rest.
        unsafe { self.context.unmap(mapping) }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.slots.shrink_to(&mut self.context, 0);
    }
}
