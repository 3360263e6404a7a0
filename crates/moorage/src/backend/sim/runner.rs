//! Running queued work: on the thread that asks, or on a worker.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, PoisonError};

use super::device::Device;
use super::schedule::{LineId, Mark, Obstacle, Schedule};
use crate::error::{Error, Result};
use crate::sync::{Deadline, ThreadId, lock};

impl Device {
    /// Runs the next work of a line on this thread, if nothing holds it up.
    pub(super) fn step(self: &Arc<Self>, id: LineId) -> bool {
        let started = lock(&self.schedule).start(id);
        let Some((serial, work)) = started else { return false };
        // The work is dropped in here too: with no lock held, and before it counts as over.
        let crash = catch_unwind(AssertUnwindSafe(move || work.run(self))).err().map(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            self.violation("a kernel", format_args!("panicked: {text}"))
        });
        self.announce(|schedule| schedule.end(Mark { line: id, serial }, crash));
        true
    }

    /// Runs or awaits all that `mark` depends on. Returns `false` at the deadline, or at a stall
    /// if there is no deadline to wait for it until.
    pub(super) fn drive(self: &Arc<Self>, mark: Mark, patience: Option<Deadline>) -> Result<bool> {
        let deadline = patience.unwrap_or(Deadline::NEVER);
        let mut path = vec![mark];
        loop {
            let schedule = lock(&self.schedule);
            if !self.is_alive() {
                return Err(Error::ShutDown);
            }
            match schedule.obstacle(&mut path) {
                None => return Ok(true),
                Some(Obstacle::Runnable(line)) if !self.settings.worker_thread => {
                    drop(schedule);
                    self.step(line);
                }
                Some(Obstacle::Running(thread)) if thread == ThreadId::current() => {
                    return Err(Error::Busy("the kernel that is waiting for it"));
                }
                Some(Obstacle::Stall) if patience.is_none() => return Ok(false),
                Some(_) if deadline.has_passed() => return Ok(false),
                Some(_) => self.sleep(schedule, deadline),
            }
        }
    }

    /// The life of a worker thread, which ends once its line is done and `is_open` says no.
    pub(super) fn serve(self: &Arc<Self>, line: LineId, is_open: impl Fn() -> bool) {
        loop {
            let schedule = lock(&self.schedule);
            if !self.is_alive() || (schedule.has_passed(schedule.mark(line)) && !is_open()) {
                return;
            }
            if schedule.can_start(line) {
                drop(schedule);
                self.step(line);
            } else {
                self.sleep(schedule, Deadline::NEVER);
            }
        }
    }

    /// Waits for every stream to be done, if this device's frees do.
    pub(super) fn block_free(&self) -> Result<()> {
        if !self.settings.blocking_free {
            return Ok(());
        }
        let busy = |schedule: &mut Schedule| self.is_alive() && !schedule.is_idle();
        drop(self.changed.wait_while(lock(&self.schedule), busy).map_err(PoisonError::into_inner));
        self.check_alive()
    }

    fn sleep(&self, schedule: MutexGuard<'_, Schedule>, deadline: Deadline) {
        match deadline.remaining() {
            Some(timeout) => drop(self.changed.wait_timeout(schedule, timeout)),
            None => drop(self.changed.wait(schedule)),
        }
    }
}
