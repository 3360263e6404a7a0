//! A record of deregistrations that are yet to come, are under way or have failed, for regions whose
//! drop has nobody to tell.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::sync::{Backoff, lock};

thread_local! {
    /// Whether this thread is inside a deregistration, where a domain may call back.
    static IS_DEREGISTERING: Cell<bool> = const { Cell::new(false) };
}

/// No other lock is taken under this one.
#[derive(Debug, Default)]
pub(super) struct Deregistrations(Mutex<Record>);

#[derive(Debug, Default)]
struct Record {
    /// How many regions there have been, and so the number of the next.
    regions: u64,
    /// By number, the addresses of the regions that have not ended and that no invalidation can find.
    unlisted: BTreeMap<u64, Range<usize>>,
    /// By the region's number: its addresses, and how many [`UnderWay`] it has.
    under_way: BTreeMap<u64, (Range<usize>, usize)>,
    /// Their keys may work for good, so none is ever removed.
    failed: Vec<(Range<usize>, Error)>,
}

/// How one region reports to the record.
#[derive(Clone, Debug)]
pub(super) struct Reporter {
    record: Arc<Deregistrations>,
    number: u64,
    addresses: Range<usize>,
}

/// While this lives, whoever asks about a region's addresses waits for its outcome.
#[derive(Debug)]
pub(super) struct UnderWay(Reporter);

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

impl Deregistrations {
    pub(super) fn reporter(self: &Arc<Self>, addresses: Range<usize>) -> Reporter {
        let mut record = lock(&self.0);
        let number = record.regions;
        record.regions += 1;
        record.unlisted.insert(number, addresses.clone());
        Reporter { record: Arc::clone(self), number, addresses }
    }

    /// How many regions there have been.
    pub(super) fn regions(&self) -> u64 {
        lock(&self.0).regions
    }

    pub(super) fn failures(&self) -> u64 {
        lock(&self.0).failed.len() as u64
    }

    /// Waits for those under way that overlap `addresses`, and calls `help` meanwhile. Regions that
    /// are made later do not count, so other threads cannot keep it waiting for ever.
    pub(super) fn wait_for(&self, addresses: &Range<usize>, help: impl Fn()) {
        // It would wait for itself, or for a thread that waits for it in the same way.
        if IS_DEREGISTERING.get() {
            return;
        }
        let (existing, mut backoff) = (..lock(&self.0).regions, Backoff::default());
        while lock(&self.0).under_way.range(existing).any(|(_, (it, _))| overlap(it, addresses)) {
            help();
            backoff.pause();
        }
    }

    /// Fails with the cause of the first failure that overlaps `addresses`, or else if one of the first
    /// `regions` overlaps them, is unlisted and has not ended.
    pub(super) fn check(&self, addresses: &Range<usize>, regions: u64) -> Result<()> {
        let Record { failed, unlisted, .. } = &*lock(&self.0);
        if let Some((_, cause)) = failed.iter().find(|(it, _)| overlap(it, addresses)) {
            return Err(cause.clone());
        }
        match unlisted.range(..regions).any(|(_, it)| overlap(it, addresses)) {
            true => Err(Error::Busy("a holder or a loan of a registration, whose key still works")),
            false => Ok(()),
        }
    }
}

impl Reporter {
    pub(super) fn note_unlisted(&self) {
        lock(&self.record.0).unlisted.insert(self.number, self.addresses.clone());
    }

    pub(super) fn note_listed_or_ended(&self) {
        lock(&self.record.0).unlisted.remove(&self.number);
    }

    pub(super) fn begin(&self) -> UnderWay {
        let under_way = &mut lock(&self.record.0).under_way;
        under_way.entry(self.number).or_insert((self.addresses.clone(), 0)).1 += 1;
        UnderWay(self.clone())
    }

    /// Runs `deregister`, and notes its failure or its panic.
    pub(super) fn run(&self, deregister: impl FnOnce() -> Result<()>) {
        let was_inside = IS_DEREGISTERING.replace(true);
        let outcome = catch_unwind(AssertUnwindSafe(deregister));
        IS_DEREGISTERING.set(was_inside);
        match outcome {
            Ok(outcome) => outcome.unwrap_or_else(|cause| self.note_failure(cause)),
            Err(panic) => {
                self.note_failure(Error::Busy("a registration that could not be ended"));
                resume_unwind(panic);
            }
        }
    }

    pub(super) fn note_failure(&self, cause: Error) {
        lock(&self.record.0).failed.push((self.addresses.clone(), cause.clone()));
        #[cfg(feature = "tracing")]
        tracing::warn!(target: "moorage", %cause, "a registration could not be ended");
    }
}

impl Drop for UnderWay {
    fn drop(&mut self) {
        let under_way = &mut lock(&self.0.record.0).under_way;
        match under_way.get_mut(&self.0.number) {
            Some((_, count)) if *count > 1 => *count -= 1,
            _ => drop(under_way.remove(&self.0.number)),
        }
    }
}
