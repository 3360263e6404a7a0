//! Giving all memory back while the addresses stay, and getting it again.
//!
//! A pool that is asleep is gated, and its [`Activity`] refuses new work. Its heap goes on as before:
//! buffers may be dropped, and their pages are forgotten before the pool wakes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::lease::Leased;
use super::{Engine, Want, lifecycle};
use crate::error::{Error, Obstacles, Result};
use crate::memory::{Address, Span};
use crate::pool::growth::{Paging, Shortage};
use crate::pool::heap::{Runs, size_of_run};
use crate::region::new_generation;
use crate::share::Exporter;
use crate::stream::{Activity, Stream};
use crate::sync::Deadline;

/// Contents are kept in buffers of at most this size, so that a store by segments can reuse them.
const LARGEST_COPY: u64 = 256 << 20;
/// A smaller hole is quicker to copy than to go around.
const LEAST_SKIPPED: usize = 256 << 10;

/// What a pool that is asleep needs to wake.
pub(super) struct Asleep {
    /// `None` if the contents were discarded.
    kept: Option<Kept>,
}

/// A copy of a pool's contents.
struct Kept {
    stream: Stream,
    /// Runs of the pool, each with a block of the store.
    copies: Vec<(Range<u64>, Leased)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Out,
    Back,
}

/// A pool on its way to sleep. Unless this is forgotten, it does not get there.
struct Attempt<'a>(&'a Engine);

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.0.reopen();
    }
}

impl Engine {
    #[inline]
    pub(in crate::pool) fn check_awake(&self) -> Result<()> {
        self.settings.activity.as_ref().map_or(Ok(()), |activity| activity.check_open())
    }

    /// That of descriptors which have no domain's key. It is 0 until the pool has slept.
    pub(in crate::pool) fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    fn activity(&self) -> Result<&Activity> {
        self.origin.check()?;
        self.settings.activity.as_deref().ok_or_else(|| {
            Error::Unsupported("this pool cannot sleep; build it with `suspendable`".into())
        })
    }

    /// Lets requests and uses in again.
    fn reopen(&self) {
        self.settings.activity.iter().for_each(|activity| activity.open());
        self.remove_gate();
    }

    fn with_paging<T>(&self, work: impl FnOnce(&mut Paging) -> Result<T>) -> Result<T> {
        self.with_backing(|backing| work(backing.paging().ok_or(Error::ShutDown)?))
    }

    /// Puts the pool to sleep, and returns the bytes that went back. With `keep`, that stream first
    /// copies the contents to that store.
    ///
    /// # Safety
    ///
    /// The CPU does not touch the pool's memory from this call until the pool has woken.
    pub(in crate::pool) unsafe fn suspend(
        self: &Arc<Self>,
        keep: Option<(&Arc<Engine>, &Stream)>,
    ) -> Result<usize> {
        let activity = self.activity()?;
        let mut state = self.sleep.lock_first()?;
        if state.is_some() {
            return Err(Error::Suspended);
        }
        keep.map_or(Ok(()), |(store, stream)| self.check_can_keep(store, stream))?;
        activity.close().map_err(|obstacles| self.cannot_suspend(obstacles))?;
        self.add_gate();
        let attempt = Attempt(self);
        self.notify();
        let patience = self.settings.patience;
        if !activity.wait(Deadline::after(patience))? {
            return Err(Error::Timeout { what: "work on the pool's buffers", after: patience });
        }
        keep.map_or(Ok(()), |(_, stream)| self.await_earlier_work(stream))?;
        self.reclaim_all()?;
        // No handle is given out from now on. A ticket can still have come, by `hold_until`.
        let handles = self.extents().all().iter().filter(|it| it.has_irrevocable_handle()).count();
        let obstacles = Obstacles { handles, ..activity.close().err().unwrap_or_default() };
        if obstacles != Obstacles::default() {
            return Err(self.cannot_suspend(obstacles));
        }
        let (reserved, lost) = self.with_paging(|_| Ok((self.reserved(), self.accounts.lost())))?;
        // Idle pages that would not go by themselves go with the rest, unless they are quarantined.
        let idle = self.give_back_beyond(0).err().filter(|_| self.accounts.lost() > lost);
        // The store grows under its own lock, and a thread never has two of those.
        let mut kept = keep.map(|(store, stream)| self.make_room_in(store, stream)).transpose()?;
        let released = self.with_paging(|paging| {
            kept.iter_mut().try_for_each(|kept| self.copy(kept, Direction::Out, paging))?;
            std::mem::forget(attempt);
            *state = Some(Asleep { kept });
            self.generation.store(new_generation(), SeqCst);
            // SAFETY: no work is left, none is let in, and the caller speaks for the CPU.
            unsafe { paging.sleep(&self.accounts) }.map(|_| reserved - self.reserved())
        });
        event!(debug, asleep = self.accounts.asleep(), "a pool was suspended");
        drop(state);
        // A request of another pool may be waiting for the budget.
        self.notify();
        released.and_then(|released| idle.map_or(Ok(released), Err))
    }

    fn check_can_keep(&self, store: &Self, stream: &Stream) -> Result<()> {
        if store.settings.activity.is_some() {
            return Err(Error::invalid(
                "store",
                "it is `suspendable`, and so could lose the contents",
            ));
        }
        stream.check()?;
        stream.refuse_capture()?;
        [self, store].iter().try_for_each(|pool| stream.check_copies(pool.settings.memory))
    }

    /// The copies are awaited under the growth lock and without end, so nothing may be ahead of them.
    fn await_earlier_work(&self, stream: &Stream) -> Result<()> {
        let (what, after) = ("the stream that is to copy the contents", self.settings.patience);
        stream.fence()?.wait_timeout(after)?.then_some(()).ok_or(Error::Timeout { what, after })
    }

    fn cannot_suspend(&self, obstacles: Obstacles) -> Error {
        let mappings = self.settings.exporter.as_ref().map_or(0, Exporter::mappings);
        Error::CannotSuspend(Obstacles { mappings, ..obstacles })
    }

    /// Allocates as much of `store` as the pool has contents. It cannot grow any more.
    fn make_room_in(&self, store: &Arc<Self>, stream: &Stream) -> Result<Kept> {
        let is_large = |hole: &Range<u64>| size_of_run(hole) >= LEAST_SKIPPED;
        let holes: Runs = self.arenas.base().lock()?.heap.free_runs().filter(is_large).collect();
        let contents: Vec<_> = self.with_paging(|paging| {
            Ok(paging.ranges.mapped().iter().flat_map(|run| holes.outside(run)).collect())
        })?;
        let parts = contents.into_iter().flat_map(|run| {
            let starts = run.clone().step_by(LARGEST_COPY as usize);
            starts.map(move |start| start..(start + LARGEST_COPY).min(run.end))
        });
        let unit_shift = store.settings.alignment.ilog2();
        let alloc = |part: Range<u64>| {
            store.alloc(size_of_run(&part), 1, None, unit_shift).map(|block| (part, block))
        };
        Ok(Kept { stream: stream.clone(), copies: parts.map(alloc).collect::<Result<_>>()? })
    }

    /// Copies what is still mapped, and waits for that.
    fn copy(&self, kept: &mut Kept, direction: Direction, paging: &mut Paging) -> Result<()> {
        let (stream, memory) = (&kept.stream, self.settings.memory);
        let enqueued = kept.copies.iter_mut().try_for_each(|(run, block)| {
            let (of_store, address) = (block.engine.settings.memory, block.address);
            let _guard = block.uses.write_on(stream, false)?;
            paging.ranges.mapped().within(run.clone()).try_for_each(|part| {
                let (len, offset) = (size_of_run(&part), (part.start - run.start) as usize);
                let own = Span { address: Address(part.start as usize), len, memory };
                let copy = Span { address: address.offset(offset), len, memory: of_store };
                let (target, source) =
                    if direction == Direction::Out { (copy, own) } else { (own, copy) };
                // SAFETY: the guard keeps the copy. The growth lock keeps the pages mapped until the
                // stream has passed, or else they stay for good, and nothing else uses them.
                unsafe {
                    if direction == Direction::Back {
                        paging.ranges.prefault(&part);
                    }
                    stream.live_queue()?.copy(target, source)
                }
            })
        });
        stream.synchronize().inspect_err(|_| paging.abandon()).and(enqueued)
    }

    /// Wakes the pool, if it is asleep. `stream` replaces the one that copied its contents out.
    pub(in crate::pool) fn resume(self: &Arc<Self>, stream: Option<&Stream>) -> Result<()> {
        self.activity()?;
        let mut state = self.sleep.lock_first()?;
        let Some(Asleep { kept }) = &mut *state else { return Ok(()) };
        if let Some(kept) = kept {
            if let Some(stream) = stream {
                kept.copies
                    .iter()
                    .try_for_each(|(_, it)| self.check_can_keep(&it.engine, stream))?;
                kept.stream = stream.clone();
            }
            self.await_earlier_work(&kept.stream)?;
        }
        // What was dropped meanwhile needs no memory. A failure only leaves more to wake.
        let _ = self.trim(0);
        let mut wake = || {
            let restore = |paging: &mut Paging| {
                kept.iter_mut().try_for_each(|kept| self.copy(kept, Direction::Back, paging))
            };
            self.with_paging(|paging| Ok(paging.wake(&self.accounts, restore)))?
        };
        let mut woken = wake();
        // Behind the budget there may be the driver.
        for _ in 0..2 {
            let Err(shortage @ (Shortage::Budget | Shortage::Driver(_))) = &woken else { break };
            let rivals = self.rivals_for(shortage);
            let released = rivals.iter().filter(|rival| rival.trim(0) != Ok(0)).count();
            if released + lifecycle::collect_closed() == 0 {
                break;
            }
            woken = wake();
        }
        if let Err(shortage) = woken {
            return Err(self.explain(shortage.into(), &Want::reserve(self.accounts.asleep(), 1)));
        }
        if self.settings.segments_may_lack_keys && self.with_paging(|it| Ok(it.stuck().len()))? > 0
        {
            // From now on no block goes out unless it has been checked for a key.
            self.add_gate();
        }
        let copies = state.take();
        self.reopen();
        drop((state, copies));
        event!(debug, reserved = self.reserved(), "a pool woke");
        Ok(())
    }

    /// Lets go of the contents that a pool has kept, since nobody can wake it any more.
    pub(super) fn forget_contents(&self) {
        let kept = self.sleep.lock().ok().and_then(|mut state| state.as_mut()?.kept.take());
        drop(kept);
    }
}
