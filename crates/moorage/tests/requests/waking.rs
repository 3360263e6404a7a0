//! Tasks that await fences sleep, and are woken when the fence passes or fails.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{pin::Pin, thread};

use moorage::backend::sim::{Call, Sim};
use moorage::memory::{MemoryType, Span};
use moorage::pool::Growth;
use moorage::stream::{Event, FenceFuture, Ownership, Queue};
use moorage::{Error, Fence, Result, Stream, Ticket};

use crate::support::*;

/// A fence behind a kernel that has not run.
fn pending(sim: &Sim, stream: &Stream) -> Fence {
    sim.enqueue(stream, || ()).unwrap();
    stream.fence().unwrap()
}

/// A task that has polled `fence` once, and found it pending.
fn asleep_on(fence: &Fence) -> (Arc<Task>, FenceFuture) {
    let (task, mut future) = (Task::new(), fence.into_future());
    assert_eq!(task.poll(&mut future), Poll::Pending);
    (task, future)
}

#[track_caller]
fn outcome_once_woken((task, future): (Arc<Task>, FenceFuture)) -> Result<()> {
    eventually(|| task.was_woken());
    task.run(future)
}

/// Awaits `fence`, and counts the polls.
fn polls_to_await(fence: &Fence) -> u128 {
    let (mut future, mut polls) = (fence.into_future(), 0);
    let counting = std::future::poll_fn(|context| {
        polls += 1;
        Pin::new(&mut future).poll(context)
    });
    Task::new().run(counting).unwrap();
    polls
}

#[test]
fn a_task_is_polled_once_before_its_kernel_ends_and_once_after() {
    let sim = Sim::builder().worker_thread().build().unwrap();
    let (stream, start) = (sim.stream().unwrap(), Instant::now());
    sim.enqueue(&stream, || thread::sleep(10 * BRIEFLY)).unwrap();
    let polls = polls_to_await(&stream.fence().unwrap());
    // A task looks once a second, in case its driver has gone.
    let most = 2 + u128::from(start.elapsed().as_secs());
    let calls = sim.calls();
    assert!(polls <= most && calls.of(Call::Query) as u128 <= most, "{polls} polls, {calls:?}");
    assert!(calls.of(Call::Callback) <= 1 && calls.of(Call::Wait) == 0, "{calls:?}");
}

#[test]
fn a_fence_that_has_passed_needs_no_callback() {
    let sim = Sim::new();
    let fence = sim.stream().unwrap().fence().unwrap();
    assert_eq!(Task::new().poll(&mut fence.into_future()), Poll::Ready(Ok(())));
    assert_eq!(sim.calls().of(Call::Callback), 0);
}

#[test]
fn cancelled_futures_leave_nothing_with_a_stream_or_a_ticket() {
    let (sim, (ticket, of_ticket), start) = (Sim::new(), Ticket::new(), Instant::now());
    let stream = sim.stream().unwrap();
    let fences = [pending(&sim, &stream), of_ticket];
    let survivors = fences.each_ref().map(asleep_on);
    for fence in fences.iter().cycle().take(200_000) {
        let (task, future) = asleep_on(fence);
        drop(future);
        // The wake thread has it for a moment, if it comes by just now.
        eventually(|| Arc::strong_count(&task) == 1);
    }
    let calls = sim.calls();
    assert_eq!(calls.of(Call::Callback), 1);
    assert!(calls.of(Call::Query) as u64 <= 2 + start.elapsed().as_secs(), "{calls:?}");
    sim.finish(&stream);
    complete(ticket);
    assert_eq!(survivors.map(outcome_once_woken), [Ok(()), Ok(())]);
}

#[test]
fn a_future_keeps_only_the_waker_of_its_last_poll() {
    let (sim, (ticket, of_ticket)) = (Sim::new(), Ticket::new());
    let stream = sim.stream().unwrap();
    let moved = [pending(&sim, &stream), of_ticket].map(|fence| {
        let ((first, mut future), second) = (asleep_on(&fence), Task::new());
        (0..1000).for_each(|_| assert!(second.poll(&mut future).is_pending()));
        eventually(|| Arc::strong_count(&first) == 1 && Arc::strong_count(&second) <= 2);
        (second, future)
    });
    assert_eq!(sim.calls().of(Call::Callback), 1);
    sim.finish(&stream);
    complete(ticket);
    assert_eq!(moved.map(outcome_once_woken), [Ok(()), Ok(())]);
}

#[test]
fn cancelling_one_of_a_tasks_two_futures_leaves_the_other_its_wake() {
    let (ticket, fence) = Ticket::new();
    let ((task, kept), mut cancelled) = (asleep_on(&fence), fence.into_future());
    assert!(task.poll(&mut cancelled).is_pending());
    drop(cancelled);
    complete(ticket);
    assert_eq!(outcome_once_woken((task, kept)), Ok(()));
}

#[test]
fn a_task_waits_neither_for_later_work_nor_for_another_stream() {
    let sim = Sim::new();
    let [stream, other] = [(); 2].map(|()| sim.stream().unwrap());
    let (early, late) = (pending(&sim, &stream), pending(&sim, &stream));
    let [_of_other, (task, mut late), early] =
        [&pending(&sim, &other), &late, &early].map(asleep_on);
    sim.advance(&stream, 1);
    assert_eq!(outcome_once_woken(early), Ok(()));
    assert!(task.poll(&mut late).is_pending());
}

#[test]
fn a_task_learns_that_its_kernel_its_stream_its_driver_or_its_ticket_has_failed() {
    let sim = Sim::new();
    let [crashing, failing, last] = [(); 3].map(|()| sim.stream().unwrap());
    sim.enqueue(&crashing, || std::panic::resume_unwind(Box::new("a fault"))).unwrap();
    let sleeper = asleep_on(&crashing.fence().unwrap());
    sim.finish(&crashing);
    assert_fails(outcome_once_woken(sleeper), "a fault");

    let sleeper = asleep_on(&pending(&sim, &failing));
    sim.fail_nth_of(Call::Record, 0);
    failing.fence().unwrap_err();
    assert_fails(outcome_once_woken(sleeper), "injected");

    let sleeper = asleep_on(&pending(&sim, &last));
    sim.shut_down();
    assert_eq!(outcome_once_woken(sleeper), Err(Error::ShutDown));

    let (ticket, fence) = Ticket::new();
    let sleeper = asleep_on(&fence);
    drop(ticket);
    assert_eq!(outcome_once_woken(sleeper), Err(Error::Abandoned));
}

#[test]
fn a_lazy_fence_wakes_its_task_even_after_its_stream_is_dropped() {
    let sim = Sim::new();
    let (pool, stream) = (fixed(&sim, Growth::Segments, MIB), sim.stream().unwrap());
    let mut buffer = pool.alloc(KIB).unwrap();
    let guard = buffer.use_on(&stream).unwrap();
    sim.enqueue(&stream, || ()).unwrap();
    drop(guard);
    assert_eq!(sim.calls().of(Call::Record), 0);
    let (task, mut future) = (Task::new(), Box::pin(buffer.wait_async()));
    assert!(task.poll(&mut future).is_pending());
    drop(stream);
    sim.finish_all();
    eventually(|| task.was_woken());
    task.run(future).unwrap();
    assert_clean(&sim);
}

#[test]
fn a_refused_callback_fails_nothing() {
    let sim = Sim::new();
    let (stream, refusal) = (sim.stream().unwrap(), sim.fail_nth_of(Call::Callback, 0));
    let sleeper = asleep_on(&pending(&sim, &stream));
    assert!(refusal.fired() && sim.finish(&stream));
    assert_eq!(outcome_once_woken(sleeper), Ok(()));
}

/// A waker that runs a closure.
struct Inline<F>(F);

impl<F: Fn() + Send + Sync + 'static> Wake for Inline<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

fn poll_with(future: &mut FenceFuture, on_wake: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(Inline(on_wake)));
    assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
}

#[test]
fn a_waker_may_poll_and_drop_its_own_future() {
    let (sim, (ticket, of_ticket)) = (Sim::new(), Ticket::new());
    let (stream, (report, reports)) = (sim.stream().unwrap(), mpsc::channel());
    for fence in [pending(&sim, &stream), of_ticket] {
        let slot = Arc::new(Mutex::new(Some(fence.into_future())));
        let (own, report) = (Arc::clone(&slot), report.clone());
        poll_with(slot.lock().unwrap().as_mut().unwrap(), move || {
            let future = own.lock().unwrap().take().unwrap();
            report.send(Task::new().poll(&mut { future }).is_ready()).unwrap();
        });
    }
    sim.finish(&stream);
    complete(ticket);
    assert_eq!([(); 2].map(|()| reports.recv_timeout(PATIENTLY)), [Ok(true); 2]);
}

#[test]
fn a_waker_that_panics_keeps_no_other_task_asleep() {
    let sim = Sim::new();
    let stream = sim.stream().unwrap();
    let fence = pending(&sim, &stream);
    let mut panicking = (&fence).into_future();
    poll_with(&mut panicking, || std::panic::resume_unwind(Box::new(())));
    let sleeper = asleep_on(&fence);
    sim.finish(&stream);
    assert_eq!(outcome_once_woken(sleeper), Ok(()));
}

#[test]
fn wakers_run_on_a_thread_that_takes_no_signals() {
    let sim = Sim::new();
    let (stream, (report, reports)) = (sim.stream().unwrap(), mpsc::channel());
    let mut future = pending(&sim, &stream).into_future();
    poll_with(&mut future, move || {
        report.send(std::fs::read_to_string("/proc/thread-self/status").unwrap()).unwrap();
    });
    sim.finish(&stream);
    let status = reports.recv_timeout(PATIENTLY).unwrap();
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    assert_eq!(field("Name:"), "moorage-wake");
    assert_ne!(u64::from_str_radix(field("SigBlk:"), 16).unwrap() & 1 << (libc::SIGTERM - 1), 0);
}

/// A backend whose events complete when a test says so, and that has no callbacks or rings too early.
#[derive(Clone, Debug, Default)]
struct Plain {
    is_done: Arc<AtomicBool>,
    queries: Arc<AtomicUsize>,
    rings_early: bool,
}

// SAFETY: it does no work.
unsafe impl Queue for Plain {
    fn device_name(&self) -> String {
        "plain".into()
    }

    fn ownership(&self) -> Ownership {
        Ownership::Owned
    }

    fn raw(&self) -> usize {
        0
    }

    fn reaches(&self, _: MemoryType) -> bool {
        true
    }

    unsafe fn fill(&self, _: Span, _: u8) -> Result<()> {
        Err(Error::Unsupported("fills".into()))
    }

    unsafe fn copy(&self, _: Span, _: Span) -> Result<()> {
        Err(Error::Unsupported("copies".into()))
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(self.clone()))
    }

    fn wait_event(&self, _: &dyn Event) -> Result<bool> {
        Ok(false)
    }
}

// SAFETY: there is no work before it.
unsafe impl Event for Plain {
    fn query(&self) -> Result<bool> {
        self.queries.fetch_add(1, SeqCst);
        Ok(self.is_done.load(SeqCst))
    }

    fn wake_when_complete(&self, waker: Waker) -> bool {
        self.rings_early.then(|| waker.wake()).is_some()
    }
}

/// The most looks that growing pauses allow: about 90 on the way to 10 ms, and then one in each.
fn most_looks(waited: Duration) -> u128 {
    100 + waited.as_millis() / 10
}

#[test]
fn a_backend_without_sound_callbacks_is_asked_after_growing_pauses() {
    for rings_early in [false, true] {
        let (plain, start) = (Plain { rings_early, ..Plain::default() }, Instant::now());
        let fence = Stream::new(plain.clone()).fence().unwrap();
        let (task, mut future) = asleep_on(&fence);
        while start.elapsed() < 15 * BRIEFLY {
            match task.was_woken() {
                true => assert!(task.poll(&mut future).is_pending()),
                false => thread::yield_now(),
            }
        }
        let queries = plain.queries.load(SeqCst) as u128;
        assert!(queries <= most_looks(start.elapsed()), "{queries} queries");
        plain.is_done.store(true, SeqCst);
        assert_eq!(outcome_once_woken((task, future)), Ok(()));
    }
}

#[test]
fn so_is_one_that_a_thread_waits_for() {
    let (plain, start) = (Plain::default(), Instant::now());
    let fence = Stream::new(plain.clone()).fence().unwrap();
    assert_eq!(fence.wait_timeout(25 * BRIEFLY), Ok(false));
    // The first millisecond takes up to 220 more.
    let queries = plain.queries.load(SeqCst) as u128;
    assert!(queries <= 220 + most_looks(start.elapsed()), "{queries} queries");
    plain.is_done.store(true, SeqCst);
    assert_eq!(fence.wait_timeout(PATIENTLY), Ok(true));
}
