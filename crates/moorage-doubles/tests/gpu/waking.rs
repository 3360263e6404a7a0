//! Tasks and timed waits sleep until the driver calls back, from a side stream.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use moorage::stream::FenceFuture;
use moorage::{Error, Fence, Kind, Result, Stream};

use crate::assert_says;
use crate::child::on_all;
use crate::kept::keep;
use crate::pools::pool;
use crate::rig::{ILLEGAL_ADDRESS, OUT_OF_MEMORY, Rig};
use crate::streams::wrap;

const A_WHILE: Duration = Duration::from_millis(200);
const PATIENTLY: Duration = Duration::from_secs(60);

/// A waker that calls the driver, which the double forbids in a callback.
struct Bell(Sender<()>, Stream);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        let _ = self.1.fence();
        let _ = self.0.send(());
    }
}

/// A task that is polled only when it is woken.
struct Task<F = FenceFuture> {
    future: F,
    bell: Arc<Bell>,
    wakes: Receiver<()>,
    polls: u64,
}

impl<F: Future<Output = Result<()>> + Unpin> Task<F> {
    #[track_caller]
    fn asleep_on(rig: &Rig, future: impl IntoFuture<IntoFuture = F>) -> Self {
        let (ring, wakes) = mpsc::channel();
        let bell = Arc::new(Bell(ring, rig.other.stream().unwrap()));
        let mut task = Self { future: future.into_future(), bell, wakes, polls: 0 };
        assert_eq!(task.poll(), Poll::Pending);
        task
    }

    fn poll(&mut self) -> Poll<Result<()>> {
        self.polls += 1;
        let waker = Waker::from(Arc::clone(&self.bell));
        Pin::new(&mut self.future).poll(&mut Context::from_waker(&waker))
    }

    fn run_for(&mut self, time: Duration) -> Poll<Result<()>> {
        let start = Instant::now();
        while self.wakes.recv_timeout(time.saturating_sub(start.elapsed())).is_ok() {
            if let Poll::Ready(outcome) = self.poll() {
                return Poll::Ready(outcome);
            }
        }
        Poll::Pending
    }

    /// Its outcome, and how often it was polled.
    #[track_caller]
    fn finish(mut self) -> (Result<()>, u64) {
        let Poll::Ready(outcome) = self.run_for(PATIENTLY) else { panic!("it was not woken") };
        drop(self.future);
        // The bell's stream must be gone before the rig counts what is left.
        while Arc::strong_count(&self.bell) > 1 {
            thread::yield_now();
        }
        (outcome, self.polls)
    }
}

fn stalled(rig: &Rig, stream: &Stream) -> (Sender<()>, Fence) {
    (rig.stall(stream.raw()), stream.fence().unwrap())
}

#[test]
fn a_task_sleeps_through_the_work_of_every_sort_of_stream() {
    on_all(|rig| {
        let made = rig.gpu.stream().unwrap();
        let borrowed = [made.raw(), 0, 2].map(|raw| wrap(&rig.gpu, raw).unwrap());
        for stream in [made.clone(), keep(&rig.gpu, made.raw()).unwrap()].iter().chain(&borrowed) {
            let ((stall, fence), start) = (stalled(rig, stream), Instant::now());
            let before = [c"EventQuery", c"AddCallback"].map(|name| rig.calls(name));
            let mut task = Task::asleep_on(rig, fence);
            assert_eq!(task.run_for(A_WHILE / 4), Poll::Pending);
            drop(stall);
            // A task looks once a second, in case its driver has gone.
            let ((outcome, polls), most) = (task.finish(), 2 + start.elapsed().as_secs());
            assert!(outcome.is_ok() && polls <= most, "{outcome:?} after {polls} polls");
            assert!((rig.calls(c"EventQuery") - before[0]) as u64 <= most);
            assert_eq!(rig.calls(c"AddCallback") - before[1], 1);
        }
    });
}

#[test]
fn polling_and_cancelling_cost_the_driver_nothing_more() {
    on_all(|rig| {
        let stream = rig.gpu.stream().unwrap();
        let ((stall, fence), start) = (stalled(rig, &stream), Instant::now());
        let (mut task, before) = (Task::asleep_on(rig, &fence), rig.calls(c""));
        for _ in 0..1000 {
            let (mut cancelled, mut context) =
                ((&fence).into_future(), Context::from_waker(Waker::noop()));
            assert!(Pin::new(&mut cancelled).poll(&mut context).is_pending());
            assert!(task.poll().is_pending());
        }
        assert!((rig.calls(c"") - before) as u64 <= 20 * start.elapsed().as_secs());
        drop(stall);
        assert_eq!((task.finish().0, rig.calls(c"AddCallback")), (Ok(()), 1));
    });
}

#[test]
fn no_task_waits_for_work_that_is_not_its_own() {
    on_all(|rig| {
        let [stream, other] = [(); 2].map(|()| rig.gpu.stream().unwrap());
        let (stalls, fences): (Vec<_>, Vec<_>) =
            [&stream, &stream, &other].map(|stream| stalled(rig, stream)).into_iter().unzip();
        let created = rig.calls(c"StreamCreate");
        // The driver is asked about the earliest event last.
        let mut tasks: Vec<_> = fences.iter().rev().map(|it| Task::asleep_on(rig, it)).collect();
        for stall in stalls {
            drop(stall);
            assert_eq!(tasks.pop().unwrap().finish().0, Ok(()));
        }
        // No callback was behind another. Each task's waker has a stream too.
        assert_eq!((rig.calls(c"AddCallback"), rig.calls(c"StreamCreate") - created), (3, 6));
    });
}

#[test]
fn the_events_of_one_stream_share_a_side_stream_and_a_gpu_has_at_most_four() {
    on_all(|rig| {
        let streams = [(); 6].map(|()| rig.gpu.stream().unwrap());
        let (stalls, fences): (Vec<_>, Vec<_>) =
            streams.iter().flat_map(|it| [stalled(rig, it), stalled(rig, it)]).unzip();
        let created = rig.calls(c"StreamCreate");
        let tasks: Vec<_> = fences.iter().map(|fence| Task::asleep_on(rig, fence)).collect();
        // Each task's waker has a stream too.
        assert_eq!(rig.calls(c"StreamCreate") - created - tasks.len(), 4);
        assert_eq!(rig.calls(c"AddCallback"), 8);
        // The last streams have no callbacks, and pass while the first are still stalled.
        for (stalls, task) in stalls.rchunks(2).zip(tasks.into_iter().rev().step_by(2)) {
            stalls.iter().for_each(|stall| stall.send(()).unwrap());
            assert_eq!(task.finish().0, Ok(()));
        }
    });
}

#[test]
fn a_refused_side_stream_or_callback_fails_nothing() {
    on_all(|rig| {
        let stream = rig.gpu.stream().unwrap();
        for call in [c"StreamWaitEvent", c"AddCallback"] {
            let (stall, fence) = stalled(rig, &stream);
            rig.fail(call, 0, OUT_OF_MEMORY);
            let task = Task::asleep_on(rig, fence);
            drop(stall);
            assert_eq!(task.finish().0, Ok(()));
        }
    });
}

#[test]
fn a_task_learns_of_a_fault() {
    on_all(|rig| {
        let stream = rig.gpu.stream().unwrap();
        let (stall, fence) = stalled(rig, &stream);
        let task = Task::asleep_on(rig, fence);
        rig.fail(c"EventQuery", 0, ILLEGAL_ADDRESS);
        drop(stall);
        assert_says(task.finish().0, "EventQuery");
    });
}

#[test]
fn a_task_is_woken_after_its_stream_is_gone() {
    on_all(|rig| {
        let raw = rig.create_stream(&rig.gpu, false);
        for (stream, is_owned) in [(rig.gpu.stream(), true), (wrap(&rig.gpu, raw), false)] {
            let stream = stream.unwrap();
            let (stall, fence) = stalled(rig, &stream);
            let task = Task::asleep_on(rig, fence);
            // HIP waits for a stream's work before it destroys it.
            let opener = thread::spawn(move || (thread::sleep(A_WHILE / 4), drop(stall)));
            drop(stream);
            if !is_owned {
                rig.destroy_stream(raw);
            }
            opener.join().unwrap();
            assert_eq!(task.finish().0, Ok(()));
        }
    });
}

#[test]
fn a_task_outlasts_a_capture_without_spinning_or_spoiling_it() {
    on_all(|rig| {
        let (pool, made) = (pool(&rig.gpu, Kind::Device), rig.gpu.stream().unwrap());
        let (stream, mut buffer) = (keep(&rig.gpu, made.raw()).unwrap(), pool.alloc(64).unwrap());
        let (stall, recorded) = stalled(rig, &made);
        drop(buffer.use_on(&stream).unwrap());
        rig.begin_capture(made.raw());
        // One fence has its event, and the other cannot get one.
        let (start, lazy) = (Instant::now(), Box::pin(buffer.wait_async()));
        let (recorded, mut lazy) = (Task::asleep_on(rig, recorded), Task::asleep_on(rig, lazy));
        drop(stall);
        assert_eq!(lazy.run_for(A_WHILE), Poll::Pending);
        assert!(u128::from(lazy.polls) <= 100 + start.elapsed().as_millis() / 10);
        rig.end_capture(made.raw()).unwrap();
        assert_eq!([recorded.finish().0, lazy.finish().0], [Ok(()), Ok(())]);
    });
}

#[test]
fn a_forked_child_gets_an_error_from_a_sleeping_future_and_may_drop_it() {
    on_all(|rig| {
        let stream = rig.gpu.stream().unwrap();
        let (stall, fence) = stalled(rig, &stream);
        let mut task = Task::asleep_on(rig, fence);
        // SAFETY: the child only polls and drops, and the double aborts it if that calls the driver.
        unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let is_refused = task.poll() == Poll::Ready(Err(Error::Forked));
                drop(task.future);
                libc::_exit(i32::from(!is_refused));
            }
            assert_eq!((libc::waitpid(child, &raw mut status, 0), status), (child, 0));
        }
        drop(stall);
        assert_eq!(task.finish().0, Ok(()));
    });
}

#[test]
fn timed_waits_sleep_and_share_one_callback() {
    on_all(|rig| {
        let stream = rig.gpu.stream().unwrap();
        let (stall, fence) = stalled(rig, &stream);
        while rig.calls(c"AddCallback") == 0 {
            assert_eq!(fence.wait_timeout(A_WHILE / 10), Ok(false));
        }
        let before = rig.calls(c"EventQuery");
        assert_eq!(fence.wait_timeout(A_WHILE), Ok(false));
        assert!(rig.calls(c"EventQuery") - before <= 2 + A_WHILE.as_millis() as usize / 20);
        let opener = thread::spawn(move || (thread::sleep(A_WHILE / 4), drop(stall)));
        assert_eq!(fence.wait_timeout(PATIENTLY), Ok(true));
        opener.join().unwrap();
        assert_eq!(rig.calls(c"AddCallback"), 1);
    });
}

#[test]
fn the_wake_thread_runs_only_while_it_is_needed() {
    on_all(|rig| {
        let is_running = || {
            let name = |task: std::fs::DirEntry| std::fs::read(task.path().join("comm"));
            let mut tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            tasks.any(|task| name(task).is_ok_and(|name| name == b"moorage-wake\n"))
        };
        let stream = rig.gpu.stream().unwrap();
        let (stall, fence) = stalled(rig, &stream);
        assert_eq!((fence.wait_timeout(A_WHILE / 10), is_running()), (Ok(false), false));
        let task = Task::asleep_on(rig, fence);
        drop(stall);
        assert_eq!(task.finish().0, Ok(()));
        while is_running() {
            thread::sleep(A_WHILE / 10);
        }
        // It starts again.
        let (stall, fence) = stalled(rig, &stream);
        let task = Task::asleep_on(rig, fence);
        drop(stall);
        assert_eq!(task.finish().0, Ok(()));
    });
}
