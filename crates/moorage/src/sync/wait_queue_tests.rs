//! Under loom, waiters that follow the pool's protocol are served in order and lose no wake-up. A
//! lost one shows as a deadlock.

use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::Notify;

use super::{Turn, WaitQueue};
use crate::sync::modelled::Lock;

/// A pool of numbered blocks.
struct Pool {
    free: Lock<Vec<u8>>,
    serving: Lock<()>,
    queue: WaitQueue<(), u8>,
}

struct Alarm(Notify);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

impl Pool {
    fn empty() -> Arc<Self> {
        Arc::new(Self { free: Lock::default(), serving: Lock::default(), queue: WaitQueue::new() })
    }

    fn give(&self, block: u8) {
        self.free.lock().insert(0, block);
        self.queue.note_change().into_iter().for_each(Waker::wake);
    }

    fn serve(&self) {
        let (serving, mut outcomes) = (self.serving.lock(), Vec::new());
        while let Some((turn, ())) = self.queue.head() {
            let Some(block) = self.free.lock().pop() else { break };
            outcomes.push(self.queue.grant(turn, block));
        }
        drop(serving);
        for outcome in outcomes {
            outcome.map_or_else(
                |unclaimed| self.give(unclaimed),
                |it| it.into_iter().for_each(Waker::wake),
            );
        }
    }

    /// Serves, and then falls asleep unless that served `turn`. Gives whether it is asleep.
    fn step(&self, turn: Turn, alarm: &Arc<Alarm>) -> Result<u8, bool> {
        drop(self.queue.rouse(turn));
        let changes = self.queue.changes();
        self.serve();
        let sleep = || self.queue.sleep(turn, Arc::clone(alarm).into(), changes).is_ok();
        self.queue.collect(turn).ok_or_else(sleep)
    }

    fn wait(&self, turn: Turn) -> u8 {
        let alarm = Arc::new(Alarm(Notify::new()));
        loop {
            match self.step(turn, &alarm) {
                Ok(block) => return block,
                Err(true) => alarm.0.wait(),
                Err(false) => {}
            }
        }
    }
}

fn model(body: fn()) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(body);
}

#[test]
fn loom_blocks_go_to_the_waiters_in_order() {
    model(|| {
        let pool = Pool::empty();
        let waiters = [(); 2].map(|()| {
            let (pool, turn) = (Arc::clone(&pool), pool.queue.join(()));
            loom::thread::spawn(move || pool.wait(turn))
        });
        pool.give(1);
        pool.give(2);
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [1, 2]);
    });
}

#[test]
fn loom_one_change_that_serves_two_waiters_wakes_both() {
    model(|| {
        let pool = Pool::empty();
        let waiters = [(); 2].map(|()| {
            let (pool, turn) = (Arc::clone(&pool), pool.queue.join(()));
            loom::thread::spawn(move || pool.wait(turn))
        });
        pool.free.lock().extend([2, 1]);
        pool.queue.note_change().into_iter().for_each(Waker::wake);
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [1, 2]);
    });
}

#[test]
fn loom_a_grant_that_follows_no_change_is_not_slept_through() {
    model(|| {
        let pool = Pool::empty();
        let (waiting, turn) = (Arc::clone(&pool), pool.queue.join(()));
        let waiter = loom::thread::spawn(move || waiting.wait(turn));
        // A stream's progress is no change: whoever serves the queue comes upon it.
        pool.free.lock().push(7);
        pool.serve();
        assert_eq!(waiter.join().unwrap(), 7);
    });
}

#[test]
fn loom_a_cancelled_head_passes_its_block_and_its_wake_up_on() {
    model(|| {
        let pool = Pool::empty();
        let [head, next] = [(); 2].map(|()| pool.queue.join(()));
        assert_eq!(pool.step(head, &Arc::new(Alarm(Notify::new()))), Err(true));
        let [waiting, giving] = [(); 2].map(|()| Arc::clone(&pool));
        let waiter = loom::thread::spawn(move || waiting.wait(next));
        let giver = loom::thread::spawn(move || giving.give(7));
        drop(pool.queue.rouse(head));
        match pool.queue.leave(head) {
            Ok(block) => pool.give(block),
            Err(_) => pool.queue.note_change().into_iter().for_each(Waker::wake),
        }
        giver.join().unwrap();
        assert_eq!(waiter.join().unwrap(), 7);
    });
}
