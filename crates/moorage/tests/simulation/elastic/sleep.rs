//! Putting a pool to sleep and waking it, and whether each refusal was deserved.

use moorage::pool::{Contents, Warm};
use moorage::{Error, Limit};

use super::actor::Actor;
use super::shape::Failures;
use crate::actor::win_bias;

impl Actor<'_> {
    /// First ends the transfers, which would be in the way.
    pub(super) fn sleep(&mut self, keeps: bool) -> Option<()> {
        self.end_transfers();
        self.client().end_all_loans();
        let pool = &self.tenant().pool;
        if self.world.shape.thread_cache > 0 && pool.alloc(1).is_ok() {
            win_bias(pool, 1);
        }
        self.suspend(keeps, 0)?;
        let is_served = self.is_alone && Warm::get().alloc(pool, 1, 0, None).is_some();
        assert!(!is_served, "a sleeping pool's cache served a request");
        Some(())
    }

    pub(super) fn try_sleep(&mut self) -> Option<()> {
        let (keeps, stream) = (self.random.bool(), self.stream());
        let held = self.random.bool().then(|| self.pick_buffer(|_| true)).flatten();
        let guard = held.as_ref().and_then(|held| self.if_awake(held.buffer.read_on(&stream)));
        let slept = self.suspend(keeps, guard.iter().count());
        drop(guard);
        self.world.held.lock().unwrap().extend(held);
        slept
    }

    /// `guards` is how many this thread has on the pool's buffers.
    fn suspend(&mut self, keeps: bool, guards: usize) -> Option<()> {
        let (world, tenant, stream) = (self.world, self.tenant(), self.stream());
        let _transition = tenant.transition.lock().unwrap();
        let keep = Contents::Keep { store: &world.store, stream: &stream };
        let (was_asleep, reserved) = (tenant.history().is_asleep, tenant.pool.reserved());
        let outcome = tenant.pool.suspend(if keeps { keep } else { Contents::Discard });
        if was_asleep {
            assert_eq!(outcome, Err(Error::Suspended));
            return None;
        }
        let (is_asleep, damage) = (tenant.pool.is_suspended(), world.damage());
        assert!(is_asleep == outcome.is_ok() || (is_asleep && damage >= Failures::GivingBack));
        assert!(!is_asleep || guards == 0, "a pool slept under a guard");
        if self.is_alone && damage < Failures::Streams {
            self.check_obstacles(outcome.as_ref().err(), guards);
        }
        match outcome {
            Ok(released) if self.is_exact() => assert_eq!(released, reserved),
            Ok(_) => {}
            Err(Error::CannotSuspend(_)) => world.count("refused sleeps"),
            // Another thread may be in the middle of a capture.
            Err(Error::Busy("a stream that is capturing a graph")) if !self.is_alone => {}
            // Where it is device memory, the store competes with the pools.
            Err(Error::OutOfMemory(_)) if keeps && !world.shape.has_bytes => {}
            Err(cause) => self.excuse(&cause),
        }
        is_asleep.then(|| {
            let mut history = tenant.history.lock().unwrap();
            history.is_asleep = true;
            history.sleeps += 1;
            history.discards += u64::from(!keeps);
        })
    }

    /// A refusal counts exactly what is in the way, and with nothing in the way there is none.
    fn check_obstacles(&self, refusal: Option<&Error>, guards: usize) {
        let transfers = self.world.transfers.lock().unwrap();
        let own = || transfers.iter().filter(|it| it.facts.owner == self.owner);
        let shelved = self.world.shelved(self.owner);
        let imports = own().filter(|it| it.import.is_some()).count();
        let mut expected = [own().count() + shelved.tickets, imports, guards, 0];
        match refusal {
            Some(Error::CannotSuspend(it)) => {
                // A forgotten guard counts until its buffer is next borrowed exclusively.
                if shelved.may_have_forgotten_guards {
                    expected[2] = guards.max(it.guards);
                }
                // In a shareable pool each range of a loan may end apart, and then counts for one.
                if self.world.shape.shareable {
                    expected[0] = it.loans.clamp(expected[0], own().count() + shelved.lent.len());
                }
                assert_eq!([it.loans, it.mappings, it.guards, it.abandoned + it.handles], expected);
                assert_ne!(expected, [0; 4]);
            }
            _ => assert_eq!(expected, [0; 4], "these were in the way, and it gave {refusal:?}"),
        }
    }

    pub(super) fn wake(&mut self) -> Option<()> {
        let (world, tenant) = (self.world, self.tenant());
        let _transition = tenant.transition.lock().unwrap();
        let (was_asleep, outcome) = (tenant.history().is_asleep, tenant.pool.resume());
        assert_eq!(tenant.pool.is_suspended(), outcome.is_err());
        tenant.history.lock().unwrap().is_asleep = outcome.is_err();
        match outcome {
            Ok(()) => was_asleep.then_some(()),
            Err(cause) => {
                assert!(was_asleep, "{cause}");
                world.count("failed wakes");
                match &cause {
                    Error::OutOfMemory(error) if self.is_exact() => self.judge_wake(error.met),
                    Error::OutOfMemory(_) => {}
                    _ => self.excuse(&cause),
                }
                None
            }
        }
    }

    /// A pool needs only its live pages to wake. It does not wait for the other's pending memory.
    fn judge_wake(&self, met: Limit) {
        let (world, needed) = (self.world, self.tenant().pool.stats().suspended);
        assert!(needed <= world.pinned_bytes(self.owner), "a pool would wake with idle pages");
        assert!(self.is_met(met, needed, world.budget.used() + needed), "{met:?} had room");
    }
}
