//! One file that becomes readable when any UCP worker of a [`Ucx`](super::Ucx) needs progress.
//!
//! It is an epoll set of the workers' own files, the processes of linked peers, a bell and a timer.
//! The bell is for work that our own calls start. The timer is for work that UCX does not announce:
//! room in a peer's full queue, and anything over shared memory from another network namespace.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::handle::WorkerHandle;
use crate::error::Result;
use crate::os::refusal;

/// Unless the timer has a fixed pause, it doubles between these two while there is no work.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// The longest while a worker cannot be armed, so that only the timer finds its work.
const LONGEST_UNARMED_PAUSE: Duration = Duration::from_millis(25);
/// After this many surprises in a row, the signals are taken to be lost and the pause stays short.
const MOST_SURPRISES: u32 = 3;

/// The mark of the timer in the set, and that of all else.
const TIMER: u64 = 0;
const SIGNAL: u64 = 1;

#[derive(Debug)]
pub(super) struct Alarm {
    pub(super) set: Arc<OwnedFd>,
    bell: OwnedFd,
    timer: OwnedFd,
    shortest_pause: Duration,
    longest_pause: Duration,
    pause: Duration,
    /// The next pause if a worker cannot be armed. It starts at zero, since the usual cause is work
    /// that has just come in.
    unarmed_pause: Duration,
    /// Whether it has been set, and the bell has not rung since.
    pub(super) is_set: bool,
    were_all_armed: bool,
    /// How often in a row the timer found work that an armed worker had not announced.
    surprises: u32,
}

impl Alarm {
    pub(super) fn new(fixed_pause: Option<Duration>) -> Result<Self> {
        let shortest_pause = fixed_pause.unwrap_or(SHORTEST_PAUSE);
        let failed = |call| move |errno| refusal(call, 0, errno);
        let set = epoll::create(CreateFlags::CLOEXEC).map_err(failed("epoll_create1"))?;
        // It starts out rung, so that a loop may begin with its wait.
        let bell = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let alarm = Self {
            set: Arc::new(set),
            bell: bell.map_err(failed("eventfd"))?,
            timer: timer.map_err(failed("timerfd_create"))?,
            shortest_pause,
            longest_pause: fixed_pause.unwrap_or(LONGEST_PAUSE),
            pause: shortest_pause,
            unarmed_pause: Duration::ZERO,
            is_set: false,
            were_all_armed: false,
            surprises: 0,
        };
        alarm.add(alarm.bell.as_fd(), SIGNAL, EventFlags::IN)?;
        alarm.add(alarm.timer.as_fd(), TIMER, EventFlags::IN)?;
        Ok(alarm)
    }

    fn add(&self, file: BorrowedFd<'_>, mark: u64, flags: EventFlags) -> Result<()> {
        epoll::add(&self.set, file, EventData::new_u64(mark), flags)
            .map_err(|errno| refusal("epoll_ctl", 0, errno))
    }

    /// Goes off once for `file`, until that is closed. A worker that cannot be armed may leave its
    /// file readable, so each [`set`](Self::set) asks anew for those that can.
    pub(super) fn watch(&self, file: BorrowedFd<'_>) -> Result<()> {
        self.add(file, SIGNAL, EventFlags::IN | EventFlags::ONESHOT)
    }

    #[cold]
    pub(super) fn ring(&mut self) {
        self.is_set = false;
        // It fails only if the count is full, and then it is ringing already.
        let _ = rustix::io::write(&self.bell, &1_u64.to_ne_bytes());
    }

    /// Call it before making progress. Tells whether anything but the timer went off.
    pub(super) fn silence(&mut self) -> bool {
        const AT_ONCE: usize = 32;
        let (mut events, mut was_signalled) = ([MaybeUninit::uninit(); AT_ONCE], false);
        while let Ok((events, _)) = epoll::wait(&self.set, &mut events, Some(&Timespec::default()))
        {
            was_signalled |= events.iter().any(|event| event.data.u64() == SIGNAL);
            if events.len() < AT_ONCE {
                break;
            }
        }
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        self.is_set = false;
        was_signalled
    }

    /// Call it after the progress that followed [`silence`](Self::silence).
    pub(super) fn note_round(&mut self, was_signalled: bool, found_work: bool) {
        if found_work {
            let is_surprise = !was_signalled && self.were_all_armed;
            self.surprises = if is_surprise { self.surprises.saturating_add(1) } else { 0 };
        }
        if found_work || was_signalled {
            (self.pause, self.unarmed_pause) = (self.shortest_pause, Duration::ZERO);
        }
    }

    /// Arms the workers and starts the timer.
    pub(super) fn set<'a>(
        &mut self,
        workers: impl Iterator<Item = &'a WorkerHandle>,
    ) -> Result<()> {
        self.were_all_armed = true;
        for worker in workers {
            // The first refusal may be for a signal whose work has been done.
            if worker.arm() || worker.arm() {
                let (mark, flags) =
                    (EventData::new_u64(SIGNAL), EventFlags::IN | EventFlags::ONESHOT);
                epoll::modify(&self.set, worker.file()?, mark, flags)
                    .map_err(|errno| refusal("epoll_ctl", 0, errno))?;
            } else {
                self.were_all_armed = false;
            }
        }
        let trusts_signals = self.surprises < MOST_SURPRISES;
        let mut pause =
            if trusts_signals { self.pause.min(self.longest_pause) } else { self.shortest_pause };
        self.pause = pause.saturating_mul(2);
        if !self.were_all_armed {
            pause = pause.min(self.unarmed_pause);
            self.unarmed_pause =
                (2 * self.unarmed_pause).clamp(SHORTEST_PAUSE, LONGEST_UNARMED_PAUSE);
        }
        // To the timer zero means never, which suits only a pause that is too long for it.
        let it_value = pause.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
        let time = Itimerspec { it_interval: Timespec::default(), it_value };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time)
            .map_err(|errno| refusal("timerfd_settime", 0, errno))?;
        self.is_set = true;
        Ok(())
    }
}

#[cfg(all(test, not(loom), not(miri)))]
mod tests {
    use super::*;

    /// The time on the timer after many rounds that found no work.
    fn idle_pause(fixed_pause: Option<Duration>) -> Duration {
        let mut alarm = Alarm::new(fixed_pause).unwrap();
        (0..20).for_each(|_| alarm.set([].into_iter()).unwrap());
        rustix::time::timerfd_gettime(&alarm.timer).unwrap().it_value.try_into().unwrap()
    }

    #[test]
    fn a_progress_threads_pause_never_grows() {
        let pause = Duration::from_millis(1);
        assert!(idle_pause(Some(pause)) <= pause);
        assert!(idle_pause(None) <= LONGEST_PAUSE);
    }
}
