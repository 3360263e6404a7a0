//! Waiting for a round: spinning, then yielding, then sleeping.

use std::time::{Duration, Instant};
use std::{hint, thread};

use super::LocalGroup;
use super::board::Board;
use super::fault::Fault;
use crate::error::Result;
use crate::symmetric::Patience;

/// How long a rank yields before it starts to sleep and to look for deaths.
const AWAKE: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(500);
/// For a rank that must serve its peers meanwhile.
const SHORT_NAP: Duration = Duration::from_micros(20);

/// Some microseconds' worth, or none if the awaited rank may need this core.
pub(super) fn spins(board: &Board) -> u32 {
    if board.is_crowded() { 0 } else { 256 }
}

impl LocalGroup {
    /// Returns once every rank has posted `round`.
    #[inline]
    pub(super) fn wait(&self, round: u64, patience: Patience<'_>) -> Result<()> {
        let mut spins = self.spins;
        for peer in (0..self.board.size()).filter(|&peer| peer != self.rank) {
            while !self.board.has_posted(peer, round) {
                if spins == 0 {
                    return self.wait_since(Instant::now(), peer, round, patience);
                }
                spins -= 1;
                hint::spin_loop();
            }
        }
        Ok(())
    }

    /// The ranks below `next` have posted.
    #[inline(never)]
    pub(super) fn wait_since(
        &self,
        start: Instant,
        mut next: usize,
        round: u64,
        patience: Patience<'_>,
    ) -> Result<()> {
        loop {
            if let Some(progress) = patience.progress {
                progress();
            }
            let waited = start.elapsed();
            // Read before the slots: a fault in the next round does not undo this one.
            let fault = self.board.fault();
            let mut missing =
                (next..self.board.size()).filter(|&peer| !self.board.has_posted(peer, round));
            let Some(first) = missing.next() else { return Ok(()) };
            next = first;
            if let Some(fault) = fault {
                return Err(fault.into());
            }
            if waited < AWAKE.min(patience.timeout) {
                thread::yield_now();
                continue;
            }
            let mut last = first;
            for peer in [first].into_iter().chain(missing) {
                // It may have posted just before it went.
                if self.is_gone(peer) && !self.board.has_posted(peer, round) {
                    return Err(self.board.report(Fault::gone(peer)).into());
                }
                last = peer;
            }
            if waited >= patience.timeout {
                // The last, since rank 0 itself waits for latecomers while they join.
                return Err(self.board.report(Fault::late(last, patience.timeout)).into());
            }
            thread::sleep(if patience.progress.is_some() { SHORT_NAP } else { NAP });
        }
    }

    /// Only rank 0 sees every death, but no round ends without rank 0 either.
    fn is_gone(&self, peer: usize) -> bool {
        self.board.has_left(peer) || self.links.line_to(peer).is_some_and(|line| line.is_closed())
    }
}
