//! A request's stay in the queue: what it waits for, for how long, and how it sleeps.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::pressure::{Blocked, Grant, Queued, Refusal};
use super::quarantine::Allowance;
use super::{Engine, Settings, Want};
use crate::error::Awaited;
use crate::pool::growth::Shortage;
use crate::stream::{Point, State};
use crate::sync::wait_queue::Turn;
use crate::sync::{Deadline, interrupt, is_inside_backend_call, lock, wake};

/// The wait for streams whose memory is too little to serve the request. It is short, and not none,
/// because finishing work often drops more.
const DOUBTFUL_PATIENCE: Duration = Duration::from_millis(500);
/// After this long, a wait is worth a pass over the heap to see which streams really matter.
const LONG_WAIT: Duration = Duration::from_millis(2);
/// How long a thread watches streams, or else sleeps, before it serves the queue again unasked.
const WATCH: Duration = Duration::from_millis(10);
const NAP: Duration = Duration::from_millis(100);
/// A task's first look at some streams only notes how far they are, so it needs a second.
const STEPS_PER_POLL: usize = 2;
/// A thread looks at the streams that it watches after pauses that grow between these.
const SHORTEST_PAUSE: Duration = Duration::from_micros(10);
const LONGEST_PAUSE: Duration = Duration::from_micros(500);

/// What a request may wait for.
#[derive(Clone, Copy)]
pub(in crate::pool) enum Wait {
    Never,
    /// For streams and tickets, as long as the pool's patience allows.
    ForPending,
    /// For those and for other holders, this long.
    UpTo(Duration),
    /// For all of them without end, as a task.
    AsTask,
}

/// A [`Wait`], from the moment that its request arrived.
#[derive(Clone, Copy)]
pub(super) struct Patience {
    wait: Wait,
    arrived: Instant,
    most: Duration,
    for_tickets: Duration,
}

/// What may yet come free for a request that could not be served.
pub(super) struct Outlook {
    /// The latest point of each stream that holds back memory.
    streams: Vec<Point>,
    tickets: bool,
    /// Whether the request would fit, by a count of bytes, once all that is pending had come free.
    could_serve: bool,
    /// Whether the pool has buffers out, or a quota. Otherwise no drop is sure to wake a task.
    has_holders: bool,
    /// Whether no wait can help. Either too much is in quarantine for good, or the driver is short and
    /// the pool knows of nothing that could come back.
    is_hopeless: bool,
    allowance: Allowance,
}

impl Outlook {
    pub(super) fn has_pending(&self) -> bool {
        self.tickets || !self.streams.is_empty()
    }

    pub(super) fn has_streams(&self) -> bool {
        !self.streams.is_empty()
    }

    /// Whether one of its streams has finished since.
    pub(super) fn is_outdated(&self) -> bool {
        self.streams.iter().any(Point::has_passed)
    }

    pub(super) fn awaited(&self) -> Option<Awaited> {
        let awaited = if self.streams.is_empty() { Awaited::Tickets } else { Awaited::Streams };
        (self.could_serve && self.has_pending()).then_some(awaited)
    }
}

impl Patience {
    fn new(wait: Wait, settings: &Settings) -> Self {
        let (most, for_tickets) = match wait {
            Wait::Never => (Duration::ZERO, Duration::ZERO),
            Wait::ForPending => (settings.patience, settings.ticket_patience),
            Wait::UpTo(timeout) => (timeout, timeout),
            Wait::AsTask => (Duration::MAX, Duration::MAX),
        };
        Self { wait, arrived: Instant::now(), most, for_tickets }
    }

    fn deadline(&self) -> Deadline {
        Deadline::after_start(self.arrived, self.most)
    }

    /// A request that never waits polls every stream once, since it has no other chance.
    pub(super) fn end_of_polling(&self) -> Deadline {
        if self.may_wait() { self.deadline() } else { Deadline::NEVER }
    }

    pub(super) fn may_wait(&self) -> bool {
        !self.most.is_zero()
    }

    pub(super) fn has_run_out(&self) -> bool {
        self.deadline().has_passed()
    }

    pub(super) fn is_task(&self) -> bool {
        matches!(self.wait, Wait::AsTask)
    }

    pub(super) fn waits_for_holders(&self) -> bool {
        matches!(self.wait, Wait::UpTo(_) | Wait::AsTask)
    }

    pub(super) fn waits_for_pending(&self, outlook: &Outlook) -> bool {
        let lasts = |time: Duration| self.arrived.elapsed() < time.min(self.most);
        let for_streams = match outlook.could_serve {
            true => self.most,
            // No timer would wake a task at the end of a short wait.
            false if self.is_task() => Duration::ZERO,
            false => DOUBTFUL_PATIENCE,
        };
        (!outlook.streams.is_empty() && lasts(for_streams))
            || (outlook.tickets && outlook.could_serve && lasts(self.for_tickets))
    }

    pub(super) fn waits(&self, outlook: &Outlook) -> bool {
        match self.wait {
            _ if outlook.is_hopeless => false,
            Wait::UpTo(_) => !self.has_run_out(),
            Wait::AsTask => outlook.has_holders || self.waits_for_pending(outlook),
            Wait::Never | Wait::ForPending => self.waits_for_pending(outlook),
        }
    }
}

impl Engine {
    /// Whether a stream holds back any of its memory.
    pub(super) fn awaits_streams(&self) -> bool {
        self.arenas.all().any(|arena| arena.lock().is_ok_and(|it| it.heap.awaited_streams() > 0))
    }

    pub(super) fn outlook(self: &Arc<Self>, shortage: &Shortage, request: &Queued) -> Outlook {
        let (want, patience) = (request.want(), request.patience);
        let mut of_rivals = Vec::new();
        let (mut streams, mut tickets, mut has_holders) = (Vec::new(), false, false);
        let (mut unavailable, pools) = (want.bytes(), self.competitors(shortage));
        let is_at_quota = matches!(shortage, Shortage::Quota(_));
        for pool in &pools {
            let is_own = Arc::ptr_eq(pool, self);
            if !is_own && pool.keeps_its_memory() {
                unavailable = unavailable.saturating_add(pool.reserved());
                continue;
            }
            unavailable =
                unavailable.saturating_add(if is_at_quota { 0 } else { pool.accounts.lost() });
            for mut arena in pool.arenas.all().filter_map(|arena| arena.lock().ok()) {
                // A task may get no later look, and a batch gets one for each block that comes back.
                if want.count > 1 || patience.is_task() {
                    arena.forget_new_stale_marks();
                } else if patience.arrived.elapsed() > LONG_WAIT {
                    arena.heap.forget_stale_marks();
                }
                let awaited = arena.heap.next_awaited(usize::MAX);
                if is_own { &mut streams } else { &mut of_rivals }.extend(awaited);
                // Only a pool in the same budget tells us when its ticket settles.
                tickets |= arena.heap.awaits_tickets()
                    && (is_own || matches!(shortage, Shortage::Budget) || !patience.is_task());
                has_holders |= is_own && arena.heap.issued() > 0;
                unavailable = unavailable.saturating_add(arena.heap.unavailable());
            }
        }
        // The pools on one device are not gated for each other, so theirs may be work without end.
        if matches!(shortage, Shortage::Driver(_)) {
            // A block shows only one of its fences at a time, so a stream may come into view late.
            let mut horizons = lock(&request.horizons);
            of_rivals.retain_mut(|Point { timeline, epoch }| {
                let horizon = horizons.entry(timeline.id).or_insert_with(|| timeline.open_epoch());
                *epoch = (*epoch).min(*horizon);
                timeline.passed_epoch() < *epoch
            });
        }
        streams.append(&mut of_rivals);
        let allowance = self.allowance(shortage, &want, &pools);
        let could_serve = match shortage {
            Shortage::Limit | Shortage::Budget => allowance.limit >= Some(unavailable),
            Shortage::Quota(_) if want.count == 1 => true,
            _ => allowance.limit.is_none_or(|limit| unavailable <= limit),
        };
        has_holders |= is_at_quota;
        let expects_nothing = streams.is_empty() && !(has_holders || tickets);
        let is_hopeless = allowance.rules_out(want.bytes())
            || (matches!(shortage, Shortage::Driver(_)) && expects_nothing);
        Outlook { streams, tickets, could_serve, has_holders, is_hopeless, allowance }
    }

    /// Queues a request, and blocks until it is served or refused.
    pub(super) fn alloc_in_turn(self: &Arc<Self>, want: &Want, wait: Wait) -> Grant {
        // Whoever serves the queue may be waiting for the lock under which the backend was called.
        if is_inside_backend_call() {
            return Ok(self.climb(want, Deadline::NEVER, || ())?);
        }
        let mut waiter = Waiter::join(self, want, wait);
        loop {
            match waiter.step(|| Waker::from(Arc::new(Unpark(thread::current())))) {
                Step::Done(grant) => return grant,
                Step::Asleep(blocked) => {
                    waiter.rest(&blocked);
                    interrupt::check()?;
                }
                Step::Again => {}
            }
        }
    }
}

/// A place in a pool's queue. Dropping it leaves the queue, and loses nothing.
pub(in crate::pool) struct Waiter<'a> {
    engine: &'a Arc<Engine>,
    turn: Turn,
    patience: Patience,
    /// The bytes that it asks for.
    bytes: usize,
    /// How far each stream had come when a task last looked at those that it watches, by id.
    progress: BTreeMap<u64, u64>,
    /// Whether it is still in the queue, or has a grant waiting.
    is_queued: bool,
    /// Whether it may have been woken for a change that it has not looked at.
    has_slept: bool,
}

enum Step {
    Done(Grant),
    /// It will be woken, but by streams only if it watches them.
    Asleep(Blocked),
    /// Something changed while it looked.
    Again,
}

impl<'a> Waiter<'a> {
    pub(in crate::pool) fn join(engine: &'a Arc<Engine>, want: &Want, wait: Wait) -> Self {
        let patience = Patience::new(wait, &engine.settings);
        engine.add_gate();
        let turn = engine.waiters.join(Queued::new(want, patience));
        let (bytes, progress) = (want.bytes(), BTreeMap::new());
        Self { engine, turn, patience, bytes, progress, is_queued: true, has_slept: false }
    }

    /// Serves the queue, and falls asleep if that did not serve this request.
    fn step(&mut self, waker: impl FnOnce() -> Waker) -> Step {
        let (engine, queue) = (self.engine, &self.engine.waiters);
        if let Err(cause) = engine.origin.check() {
            return Step::Done(Err(cause.into()));
        }
        drop(queue.rouse(self.turn));
        let changes = queue.changes();
        let served = engine.serve();
        // The head watches the streams, and may have fallen asleep while it was not the head.
        if let Ok(Some(head)) = &served
            && !head.outlook.streams.is_empty()
        {
            queue.rouse(head.turn).into_iter().for_each(wake);
        }
        if let Some(grant) = queue.collect(self.turn) {
            self.is_queued = false;
            return Step::Done(grant);
        }
        let head = match served {
            Ok(Some(head)) => head,
            Ok(None) => return Step::Again,
            Err(cause) => return Step::Done(self.leave().unwrap_or(Err(cause.into()))),
        };
        let is_sure = queue.changes() == changes || self.patience.has_run_out();
        // A task stays for its own turn, since the head's outlook may be worse than its own.
        let gives_up = head.outlook.allowance.rules_out(self.bytes)
            || (!self.patience.is_task() && !self.patience.waits(&head.outlook) && is_sure);
        if head.turn != self.turn && gives_up {
            // If the head's time has run out too, this request is about to have its own turn.
            if !head.patience.waits(&head.outlook) {
                return Step::Again;
            }
            let refusal = Refusal { shortage: head.shortage, awaited: head.outlook.awaited() };
            return Step::Done(self.leave().unwrap_or(Err(refusal)));
        }
        self.has_slept = true;
        queue.sleep(self.turn, waker(), changes).map_or(Step::Again, |()| Step::Asleep(head))
    }

    /// One step of a task. At the head of the queue, it has the streams that it waits for wake it.
    pub(in crate::pool) fn poll(&mut self, waker: &Waker) -> Poll<Grant> {
        // As in `alloc_in_turn`, a backend's callback must not wait for whoever serves the queue.
        let steps = if is_inside_backend_call() { 0 } else { STEPS_PER_POLL };
        for _ in 0..steps {
            match self.step(|| waker.clone()) {
                Step::Done(grant) => {
                    return Poll::Ready(grant.inspect(|_| self.engine.write_trace()));
                }
                Step::Asleep(head) if head.turn != self.turn => return Poll::Pending,
                Step::Asleep(head) if self.watch(&head.outlook.streams) => return Poll::Pending,
                Step::Asleep(_) | Step::Again => {}
            }
        }
        waker.wake_by_ref();
        Poll::Pending
    }

    /// Has `streams` wake the queue when they make progress. Returns false if one may have done so
    /// since the last step began, because it would not report that.
    ///
    /// They get the pool's waker and not the task's, so that they keep no cancelled task alive.
    fn watch(&mut self, streams: &[Point]) -> bool {
        let progress = || streams.iter().map(|it| (it.timeline.id, it.timeline.passed_epoch()));
        let has_moved = || progress().any(|(id, epoch)| self.progress.get(&id) != Some(&epoch));
        let is_watching = !has_moved() && {
            streams.iter().for_each(|it| it.wake_on_progress(&self.engine.arenas.on_fence));
            !has_moved()
        };
        if !is_watching {
            self.progress = progress().collect();
        }
        is_watching
    }

    /// Blocks until it is woken, a stream makes progress, or it is time to look again.
    fn rest(&self, head: &Blocked) {
        // A task at the head may never be polled, so the threads behind it watch in its place.
        let watches = head.turn == self.turn || head.patience.is_task();
        let streams = if watches { &head.outlook.streams[..] } else { &[] };
        let until = Deadline::after(if streams.is_empty() { NAP } else { WATCH });
        let is_asleep = || self.engine.waiters.is_asleep(self.turn);
        await_progress(streams, until, self.patience.deadline(), is_asleep);
    }

    /// Leaves the queue. Gives the grant, if one came first.
    fn leave(&mut self) -> Option<Grant> {
        let (engine, queue) = (self.engine, &self.engine.waiters);
        self.is_queued = false;
        drop(queue.rouse(self.turn));
        let left = queue.leave(self.turn);
        if left.is_err() {
            engine.remove_gate();
        }
        if matches!(left, Ok(Err(_))) {
            // A rival's thread may have refused it, and then the new head has yet to watch its streams.
            queue.note_change().into_iter().for_each(wake);
        } else if matches!(left, Err(was_head) if was_head || self.has_slept) {
            let next = queue.head().map(|(turn, _)| turn);
            let wakers = [engine.rivals.move_claim(engine, next), queue.note_change()];
            wakers.into_iter().flatten().for_each(wake);
        }
        left.ok()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        if self.engine.origin.is_here() {
            // A block that was granted goes back, and so to the next in line.
            drop(self.is_queued.then(|| self.leave()));
        }
    }
}

/// Blocks until one of `streams` makes progress or `goes_on` says no, or until one of the deadlines.
/// It looks at each stream at least once, unless the `strict` one passes.
pub(super) fn await_progress(
    streams: &[Point],
    lenient: Deadline,
    strict: Deadline,
    goes_on: impl Fn() -> bool,
) {
    let passed: Vec<_> = streams.iter().map(|point| point.timeline.passed_epoch()).collect();
    let mut pause = SHORTEST_PAUSE;
    while goes_on() {
        for (point, &before) in streams.iter().zip(&passed) {
            // A failure marks its stream, which is progress too.
            let _ = point.nudge();
            let has_moved =
                point.state() != State::Pending || point.timeline.passed_epoch() > before;
            if has_moved || strict.has_passed() {
                return;
            }
        }
        let left =
            [lenient, strict].into_iter().filter_map(Deadline::remaining).min().unwrap_or(NAP);
        if left.is_zero() {
            return;
        }
        thread::park_timeout(if streams.is_empty() { left } else { left.min(pause) });
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
