//! Acquiring batches of blocks, in every form, and cancelling the tasks that wait for them.

use std::time::Duration;

use moorage::pool::AcquireBatch;
use moorage::{Awaited, Buffer, Error, Result, Stream};

use crate::actor::{Actor, MOST_HELD};
use crate::oracle::{Ask, BLOCK_LEN, BLOCKS};
use crate::tasks::Task;

/// A request that has been polled and not served.
struct Waiting<'a> {
    task: Task<AcquireBatch<'a>>,
    ask: Ask,
}

impl<'a> Actor<'a> {
    fn ask_for_batch(&mut self) -> Ask {
        let most = if self.random.bool() { 3 } else { self.world.setup.limits.quota };
        let (count, began) = (self.random.usize(1..=most), self.world.oracle.tick());
        Ask { pool: BLOCKS, len: BLOCK_LEN, count, alignment: 64, began }
    }

    /// A request that waits for nothing can be judged only if nothing is pending, and no other is ahead.
    fn prepare_to_judge(&mut self) -> bool {
        let judges = self.is_alone && self.world.injections.is_none() && self.random.bool();
        judges && self.host.finish_all()
    }

    pub(crate) fn acquire_batch(&mut self) -> Option<()> {
        (self.held.len() < MOST_HELD).then_some(())?;
        let (world, ask, judges) = (self.world, self.ask_for_batch(), self.prepare_to_judge());
        let stream = self.random.bool().then(|| self.stream());
        let outcome = match (&stream, self.random.u8(..4)) {
            (Some(stream), _) => world.blocks.acquire_batch_on(ask.count, stream).map(Some),
            (None, 0) => world.blocks.acquire_batch(ask.count).map(Some),
            (None, 1) => match world.blocks.try_acquire_batch(ask.count) {
                Err(Error::OutOfMemory(_)) if !judges => Ok(None),
                outcome => outcome,
            },
            (None, 2) => match world.blocks.acquire_batch_timeout(ask.count, Duration::ZERO) {
                Err(Error::Timeout { .. }) => Ok(None),
                Err(Error::OutOfMemory(_)) if !judges => Ok(None),
                outcome => outcome.map(Some),
            },
            (None, _) => {
                let refused =
                    Task::new(world.blocks.acquire_batch_async(world.setup.limits.quota + 1))
                        .poll();
                assert!(matches!(refused, Some(Err(Error::Invalid { .. }))), "{refused:?}");
                return None;
            }
        };
        match outcome.transpose() {
            Some(outcome) => return self.take_batch(ask, stream.as_ref(), outcome),
            None if judges => world.oracle.met_quota(ask),
            None => world.oracle.withdrawn(ask),
        }
        None
    }

    pub(crate) fn warm_up_blocks(&mut self) -> Option<()> {
        let ask = self.ask_for_batch();
        let outcome = self.world.blocks.warm_up(ask.count);
        self.world.oracle.withdrawn(ask);
        let is_odd = |cause: &&Error| !matches!(cause, Error::OutOfMemory(_));
        outcome.as_ref().err().filter(is_odd).inspect(|cause| self.host.excuse(cause));
        outcome.ok()
    }

    fn take_batch(
        &mut self,
        ask: Ask,
        stream: Option<&Stream>,
        outcome: Result<Vec<Buffer>>,
    ) -> Option<()> {
        let blocks = match outcome {
            Ok(blocks) => blocks,
            Err(_) if self.world.injections.is_some() => return None,
            Err(Error::OutOfMemory(error)) if error.awaited != Some(Awaited::Streams) => {
                self.world.oracle.refused(ask, &error);
                return None;
            }
            Err(cause) => panic!("{cause}"),
        };
        assert!(blocks.len() == ask.count && blocks.is_sorted_by_key(Buffer::address));
        for block in blocks {
            let held = self.take(ask, block);
            self.keep(held, stream);
        }
        Some(())
    }

    /// Two tasks wait while blocks come back. Whatever is not served by then is cancelled.
    pub(crate) fn await_batches(&mut self) -> Option<()> {
        (self.held.len() < MOST_HELD).then_some(())?;
        let (first, second) = (self.start_task(), self.start_task());
        let mut queue: Vec<_> = self.poll(first).into_iter().chain([second]).collect();
        self.poll_last(&mut queue);
        while !queue.is_empty() {
            self.drop_blocks();
            match self.random.u8(..3) {
                0 => self.poll_last(&mut queue),
                _ => _ = self.cancel(queue.remove(0)),
            }
        }
        Some(())
    }

    fn start_task(&mut self) -> Waiting<'a> {
        let ask = self.ask_for_batch();
        Waiting { task: Task::new(self.world.blocks.acquire_batch_async(ask.count)), ask }
    }

    /// Gives the request back if it is still waiting.
    fn poll(&mut self, mut waiting: Waiting<'a>) -> Option<Waiting<'a>> {
        let Some(outcome) = waiting.task.poll() else { return Some(waiting) };
        self.world
            .model
            .count_if("tasks that got blocks", self.take_batch(waiting.ask, None, outcome));
        None
    }

    /// Once a task has its blocks, the one ahead of it has its answer too.
    fn poll_last(&mut self, queue: &mut Vec<Waiting<'a>>) {
        let (last, held) = (queue.pop(), self.held.len());
        queue.extend(last.and_then(|last| self.poll(last)));
        if self.held.len() > held {
            let ahead = queue.pop().and_then(|ahead| self.poll(ahead));
            assert!(ahead.is_none(), "a batch overtook an earlier one");
        }
    }

    fn drop_blocks(&mut self) {
        for _ in 0..self.random.u8(..4) {
            let place = self.held.iter().position(|held| held.block.pool == BLOCKS);
            place.into_iter().for_each(|at| self.held.swap_remove(at).drop_in(self.world));
        }
    }

    /// Cancels the first task, which may have been served unseen.
    fn cancel(&mut self, waiting: Waiting<'a>) -> Option<()> {
        let Waiting { task, ask } =
            if self.prepare_to_judge() { self.judge(waiting)? } else { waiting };
        drop(task);
        self.world.oracle.withdrawn(ask);
        self.world.model.count("cancelled batches");
        Some(())
    }

    /// With the streams idle, the first task sleeps only if there is no room, and a drop that makes room
    /// wakes it. Gives the request back if it is still waiting.
    fn judge(&mut self, mut waiting: Waiting<'a>) -> Option<Waiting<'a>> {
        waiting = self.poll(waiting)?;
        while waiting.task.is_woken(Duration::ZERO) {
            waiting = self.poll(waiting)?;
        }
        self.world.oracle.kept_waiting(&mut waiting.ask);
        self.drop_blocks();
        let was_woken = waiting.task.witness();
        let waiting = self.poll(waiting);
        assert!(waiting.is_some() || was_woken(), "a task slept while it could be served");
        waiting
    }
}
