//! Under loom, a lazy fence never passes before its work, whoever records the events and when.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::{Point, Timeline};
use crate::error::{Error, Result};
use crate::memory::{MemoryType, Span};
use crate::stream::{Event, Fence, Ownership, Queue};
use crate::sync::Deadline;
use crate::sync::modelled::{AtomicU64, Lock};

/// A driver that counts the work it was given, and the work that has run.
#[derive(Debug)]
struct Counting {
    enqueued: Lock<u64>,
    run: Arc<AtomicU64>,
}

/// Completes once this much work has run. Waiting runs it.
#[derive(Debug)]
struct After(u64, Arc<AtomicU64>);

// SAFETY: it touches no memory, and an event has the count of the work before it.
unsafe impl Queue for Counting {
    fn device_name(&self) -> String {
        "counting".into()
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
        Ok(())
    }

    unsafe fn copy(&self, _: Span, _: Span) -> Result<()> {
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(After(*self.enqueued.lock(), Arc::clone(&self.run))))
    }

    fn wait_event(&self, _: &dyn Event) -> Result<bool> {
        Ok(false)
    }

    fn capture(&self) -> Result<Option<Fence>> {
        Ok(None)
    }
}

// SAFETY: it says yes only once its work has run.
unsafe impl Event for After {
    fn query(&self) -> Result<bool> {
        Ok(self.1.load(SeqCst) >= self.0)
    }

    fn wait(&self, _: Option<std::time::Duration>) -> Result<bool> {
        self.1.fetch_max(self.0, SeqCst);
        Ok(true)
    }
}

fn stream() -> (Arc<Counting>, Arc<dyn Queue>, Arc<Timeline>) {
    let driver = Arc::new(Counting { enqueued: Lock::default(), run: Arc::new(AtomicU64::new(0)) });
    let queue: Arc<dyn Queue> = driver.clone();
    let timeline = Arc::new(Timeline::new(&queue));
    (driver, queue, timeline)
}

/// A guard ends lazily, while another thread does `meanwhile` with an earlier point of the stream.
fn a_fence_covers_its_work(meanwhile: fn(&Point, &dyn Queue)) {
    loom::model(move || {
        let (driver, queue, timeline) = stream();
        let now = || Point { timeline: Arc::clone(&timeline), epoch: timeline.open_epoch() };
        let earlier = now();
        let other = loom::thread::spawn(move || meanwhile(&earlier, &*queue));
        *driver.enqueued.lock() += 1;
        let point = now();
        let has_run = || driver.run.load(SeqCst) == 1;
        assert!(!point.poll().unwrap() || has_run());
        other.join().unwrap();
        assert!(!point.has_passed() || has_run());
        assert!(point.wait(Deadline::NEVER).unwrap() && has_run());
        // The queue of stray events is not loom's, and must not keep anything past this run.
        timeline.events.lock().clear();
    });
}

#[test]
fn loom_a_lazy_fence_covers_its_work_while_another_thread_polls() {
    a_fence_covers_its_work(|earlier, _| drop(earlier.poll()));
}

#[test]
fn loom_a_lazy_fence_covers_its_work_while_another_thread_waits() {
    a_fence_covers_its_work(|earlier, _| drop(earlier.wait(Deadline::NEVER)));
}

#[test]
fn loom_a_lazy_fence_covers_its_work_while_another_thread_records() {
    a_fence_covers_its_work(|earlier, queue| drop(earlier.timeline.close(queue)));
}

#[test]
fn loom_a_fence_that_another_thread_saw_pass_shows_this_one_its_work() {
    loom::model(|| {
        let (driver, _, timeline) = stream();
        *driver.enqueued.lock() += 1;
        let point = Point { epoch: timeline.open_epoch(), timeline };
        let (seen, run) = (point.clone(), Arc::clone(&driver.run));
        let look = move || assert!(!seen.has_passed() || run.load(Relaxed) == 1);
        let other = loom::thread::spawn(look);
        driver.run.store(1, SeqCst);
        assert!(point.poll().unwrap());
        other.join().unwrap();
    });
}

#[test]
fn loom_a_late_waiter_for_an_early_fence_leaves_a_later_one_passed() {
    loom::model(|| {
        let (_, queue, timeline) = stream();
        let close =
            || Point { epoch: timeline.close(&*queue).unwrap(), timeline: timeline.clone() };
        let (early, late) = (close(), close());
        let other = loom::thread::spawn(move || early.wait(Deadline::NEVER));
        assert!(late.wait(Deadline::NEVER).unwrap() && other.join().unwrap().unwrap());
        assert!(late.has_passed());
    });
}

#[test]
fn loom_a_stream_that_fails_rings_the_alarm_that_a_task_is_just_taking() {
    loom::model(|| {
        let (_, _queue, timeline) = stream();
        let failing = Arc::clone(&timeline);
        let other = loom::thread::spawn(move || drop(failing.fail(Error::ShutDown)));
        let alarm = timeline.alarm_at(1);
        other.join().unwrap();
        assert!(alarm.is_none_or(|alarm| alarm.has_rung()));
    });
}
