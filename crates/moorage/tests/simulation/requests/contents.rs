//! The bytes that a piece must hold. A few samples stand for them all.

use std::ops::Range;

use moorage::backend::sim::Sim;
use moorage::memory::Span;

use super::Host;
use crate::model::Model;

const SAMPLES: usize = 6;

#[derive(Clone, Default)]
pub(crate) struct Contents {
    /// Offsets and their bytes. There are none while the contents are unknown.
    pub(crate) samples: Vec<(usize, u8)>,
    /// They last until the pool discards its contents again.
    pub(crate) discards: u64,
}

impl Contents {
    /// New ones, with a sample at each end.
    pub(super) fn random(random: &mut fastrand::Rng, len: usize, discards: u64) -> Self {
        let mut offsets: Vec<_> = (0..SAMPLES).map(|at| at * (len - 1) / (SAMPLES - 1)).collect();
        offsets.dedup();
        Self { samples: offsets.into_iter().map(|at| (at, random.u8(..))).collect(), discards }
    }

    /// What can be checked of them now. That is exact while their pool cannot sleep.
    pub(super) fn as_of(&self, host: &dyn Host, pool: usize) -> Self {
        let discards = host.discards(pool);
        let has_lasted = host.has_bytes() && self.discards == discards;
        Self { samples: if has_lasted { self.samples.clone() } else { Vec::new() }, discards }
    }

    pub(super) fn part(&self, range: Range<usize>) -> Self {
        let inside = self.samples.iter().filter(|(at, _)| range.contains(at));
        Self { samples: inside.map(|&(at, byte)| (at - range.start, byte)).collect(), ..*self }
    }

    /// Adds those of the part at `offset`.
    pub(super) fn append(&mut self, offset: usize, next: &Self) {
        if next.discards > self.discards {
            *self = Self { samples: Vec::new(), ..*next };
        }
        if next.discards == self.discards {
            self.samples.extend(next.samples.iter().map(|&(at, byte)| (offset + at, byte)));
        }
    }

    /// The simulator reports a read of pages that have no memory.
    pub(super) fn check(&self, sim: &Sim, model: &Model, span: Span) {
        for &(offset, byte) in &self.samples {
            let mut found = [0];
            let _ = sim.read(span.address.offset(offset), &mut found);
            model.require(found == [byte], "a reader did not find the last write");
        }
    }

    /// # Safety
    ///
    /// A guard or a loan lets the caller write `span`.
    pub(super) unsafe fn write(&self, sim: &Sim, span: Span) {
        for &(offset, byte) in &self.samples {
            // SAFETY: the caller's promise.
            let _ = unsafe { sim.write(span.address.offset(offset), &[byte]) };
        }
    }
}
