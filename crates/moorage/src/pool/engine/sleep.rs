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

/// Contents are kept in buffers of at most this size, which any store can supply.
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

/// Lets the pool work again when it is dropped, unless it is forgotten.
struct Drowsy<'a>(&'a Arc<Engine>, &'a Activity);

impl Drop for Drowsy<'_> {
    fn drop(&mut self) {
        self.1.open();
        self.0.remove_gate();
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
        let mut state = self.sleep.lock()?;
        if state.is_some() {
            return Err(Error::Suspended);
        }
        keep.map_or(Ok(()), |(store, stream)| self.check_can_keep(store, stream))?;
        activity.close().map_err(|obstacles| self.cannot_suspend(obstacles))?;
        self.add_gate();
        let drowsy = Drowsy(self, activity);
        self.notify();
        let patience = self.settings.patience;
        if !activity.wait(Deadline::after(patience))? {
            return Err(Error::Timeout { what: "work on the pool's buffers", after: patience });
        }
        self.reclaim_all()?;
        self.check_no_handle_or_late_ticket(activity)?;
        let (reserved, lost) = self.with_paging(|_| Ok((self.reserved(), self.accounts.lost())))?;
        // Idle pages that would not go by themselves go with the rest, unless they are quarantined.
        let idle = self.give_back_beyond(0).err().filter(|_| self.accounts.lost() > lost);
        // The store grows under its own lock, and a thread never has two of those.
        let mut kept = keep.map(|(store, stream)| self.make_room_in(store, stream)).transpose()?;
        let released = self.with_paging(|paging| {
            kept.iter_mut().try_for_each(|kept| self.copy(kept, Direction::Out, paging))?;
            std::mem::forget(drowsy);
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

    fn check_can_keep(self: &Arc<Self>, store: &Arc<Self>, stream: &Stream) -> Result<()> {
        if Arc::ptr_eq(self, store) {
            return Err(Error::invalid("store", "a pool cannot keep its contents in itself"));
        }
        stream.check()?;
        stream.refuse_capture()?;
        [self, store].iter().try_for_each(|pool| stream.check_copies(pool.settings.memory))
    }

    /// For a pool that gives out no more handles, and whose caches have let go of theirs.
    fn check_no_handle_or_late_ticket(&self, activity: &Activity) -> Result<()> {
        let handles = self.extents().all().iter().filter(|it| it.is_held_by_handle()).count();
        match activity.close() {
            Ok(()) if handles == 0 => Ok(()),
            late => {
                Err(self.cannot_suspend(Obstacles { handles, ..late.err().unwrap_or_default() }))
            }
        }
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
        stream.check()?;
        stream.refuse_capture()?;
        let enqueued = kept.copies.iter_mut().try_for_each(|(run, block)| {
            let (store, address) = (Arc::clone(&block.engine), block.address);
            store.settings.activity.iter().for_each(|activity| block.uses.report_to(activity));
            let _guard = block.uses.write_on(stream, false)?;
            paging.ranges.mapped().within(run.clone()).try_for_each(|part| {
                let (len, offset) = (size_of_run(&part), (part.start - run.start) as usize);
                let own = Span { address: Address(part.start as usize), len, memory };
                let copy =
                    Span { address: address.offset(offset), len, memory: store.settings.memory };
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

    /// Wakes the pool, if it is asleep.
    pub(in crate::pool) fn resume(self: &Arc<Self>) -> Result<()> {
        let activity = self.activity()?;
        let mut state = self.sleep.lock()?;
        let Some(Asleep { kept }) = &mut *state else { return Ok(()) };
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
        let copies = state.take();
        drop(Drowsy(self, activity));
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
