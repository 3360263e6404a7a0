//! What a pool does when nothing free fits, from the cheapest step to the last resort.

use std::sync::Arc;

use super::lifecycle;
use crate::error::{Error, OutOfMemory, Result};
use crate::pool::engine::lease::Record;
use crate::pool::engine::{Backing, Shared};
use crate::pool::growth::accounts::Shortage;
use crate::pool::heap::Need;
use crate::stream::Stream;
use crate::sync::Deadline;

/// The steps after a failure to grow. The request is tried again after each.
#[derive(Clone, Copy, Debug)]
enum Step {
    FlushCaches,
    AwaitStreams,
    GiveBackEnough,
    GiveBackAll,
    AskOtherPools,
    AwaitOtherPools,
}

impl Shared {
    #[cold]
    pub(in crate::pool) fn take_slowly(self: &Arc<Self>, need: &Need) -> Result<Box<Record>> {
        use Step::*;
        self.origin.check()?;
        if !self.reuses {
            self.collect(None)?;
            self.give_back(usize::MAX)?;
        }
        let deadline = Deadline::after(self.patience);
        let mut steps = [
            FlushCaches,
            AwaitStreams,
            GiveBackEnough,
            GiveBackAll,
            AskOtherPools,
            AwaitOtherPools,
        ]
        .into_iter();
        loop {
            let shortage = match self.take_or_grow(need) {
                Ok(record) => return Ok(record),
                Err(Shortage::Fatal(cause)) => return Err(cause),
                Err(shortage) => shortage,
            };
            let hopeless = self.ledger.ceiling().is_some_and(|ceiling| need.size > ceiling);
            let step = steps.next().filter(|_| !hopeless);
            #[cfg(feature = "tracing")]
            step.inspect(|step| tracing::debug!(target: "moorage", bytes = need.size, ?step, "a pool reclaims"));
            match step {
                Some(FlushCaches) => self.flush()?,
                Some(AwaitStreams) => {
                    if let Some(record) = self.take_as_streams_finish(need, deadline)? {
                        return Ok(record);
                    }
                }
                // Memory that will not go is counted as lost, and the rest may still do.
                Some(GiveBackEnough) => drop(self.give_back(need.size)),
                Some(GiveBackAll) => drop(self.flush().and_then(|()| self.give_back(usize::MAX))),
                Some(AskOtherPools) => lifecycle::squeeze_rivals(self, &shortage, None),
                Some(AwaitOtherPools) => lifecycle::squeeze_rivals(self, &shortage, Some(deadline)),
                None => return Err(self.out_of_memory(need, shortage)),
            }
        }
    }

    /// Uses whatever has come free, and grows if that is not enough. Waits for no stream.
    pub(in crate::pool) fn take_or_grow(
        self: &Arc<Self>,
        need: &Need,
    ) -> Result<Box<Record>, Shortage> {
        self.origin.check()?;
        self.take_back_all(self.caches.flush_own())?;
        self.heap.lock()?.unpark(need.stream);
        if let Some(record) = self.take_free(need)? {
            return Ok(record);
        }
        self.collect(need.stream)?;
        lifecycle::collect();
        let mut backing = self.backing.lock()?;
        // Other threads can take new pages first, but each round makes the pool larger.
        loop {
            if let Some(record) = self.take_free(need)? {
                return Ok(record);
            }
            match &mut *backing {
                Backing::Pages(pages) => pages.grow(self, need)?,
                Backing::Segments(segments) => return segments.grow(self, need),
            }
        }
    }

    /// Asks the streams how far they are, and frees what waited for them or only for `stream`.
    pub(in crate::pool) fn collect(&self, stream: Option<&Stream>) -> Result<()> {
        let points = self.heap.lock()?.awaited_points();
        // A failure marks its stream, which quarantines the bytes.
        points.iter().for_each(|point| drop(point.poll()));
        let mut heap = self.heap.lock()?;
        heap.taints.sweep();
        heap.unpark(stream);
        Ok(())
    }

    pub(in crate::pool) fn flush(&self) -> Result<()> {
        self.take_back_all(self.caches.flush_all())
    }

    /// The streams take turns, so that a stalled one cannot hide the progress of another.
    fn take_as_streams_finish(
        self: &Arc<Self>,
        need: &Need,
        deadline: Deadline,
    ) -> Result<Option<Box<Record>>> {
        let mut found = None;
        self.await_streams(deadline, || {
            self.heap.lock()?.unpark(need.stream);
            found = self.take_free(need)?;
            Ok(found.is_some())
        })?;
        Ok(found)
    }

    /// Waits until no stream holds back memory, or `satisfied`, or the deadline.
    pub(in crate::pool) fn await_streams(
        &self,
        deadline: Deadline,
        mut satisfied: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        const TURN: std::time::Duration = std::time::Duration::from_millis(1);
        let mut points = self.heap.lock()?.awaited_points();
        while !points.is_empty() && !deadline.has_passed() {
            points.retain(|point| point.wait(Deadline::after(TURN)) == Ok(false));
            self.collect(None)?;
            if satisfied()? {
                break;
            }
        }
        Ok(())
    }

    /// Returns idle memory to the driver until `wanted` bytes are gone, and says how many are.
    pub(in crate::pool) fn give_back(&self, wanted: usize) -> Result<usize> {
        match &mut *self.backing.lock()? {
            Backing::Pages(pages) => pages.give_back(self, wanted),
            Backing::Segments(segments) => segments.give_back(self, wanted),
        }
    }

    /// Gives back all that is idle beyond `keep` reserved bytes, after waiting until `deadline`.
    pub(in crate::pool) fn trim(&self, keep: usize, deadline: Option<Deadline>) -> Result<usize> {
        self.origin.check()?;
        self.flush()?;
        self.collect(None)?;
        if let Some(deadline) = deadline {
            self.await_streams(deadline, || Ok(false))?;
        }
        self.give_back(self.ledger.reserved().saturating_sub(keep))
    }

    pub(in crate::pool) fn out_of_memory(&self, need: &Need, shortage: Shortage) -> Error {
        let stats = self.stats();
        #[cfg(feature = "tracing")]
        tracing::warn!(target: "moorage", bytes = need.size, ?stats, "a pool is out of memory");
        let (limit, cause) = match shortage {
            Shortage::Limit => (self.ledger.limit, None),
            Shortage::Budget => (self.ledger.budget.as_ref().map(|budget| budget.limit()), None),
            Shortage::Driver(cause) | Shortage::Fatal(cause) => {
                (self.ledger.ceiling(), Some(cause))
            }
        };
        Error::OutOfMemory(Box::new(OutOfMemory {
            requested: if need.len == 0 { need.size } else { need.len },
            live: stats.live,
            pending: stats.pending,
            quarantined: stats.quarantined,
            reserved: stats.reserved,
            largest_gap: stats.largest_gap,
            limit,
            cause,
        }))
    }
}
