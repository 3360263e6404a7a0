//! The most bytes that a pool's arenas have had out at once, which includes what caches hold.
//!
//! One arena just keeps its maximum. Several must not meet at one counter for each block, so each gets
//! an *allowance*, and the allowances add up to at most the peak. An arena that passes its allowance
//! adds up what all of them have, raises the peak if it must, and deals the allowances out afresh.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::sync::spin::SpinLock;

/// The peak is raised by this share of a thread cache more for each arena, or a growing pool would
/// deal at every block.
const MARGIN_DIVISOR: usize = 8;

/// What the arenas of a pool share.
pub(super) struct LivePeak {
    book: SpinLock<Book>,
    margin: usize,
}

#[derive(Default)]
struct Book {
    peak: usize,
    shares: Vec<Arc<Share>>,
}

/// Aligned so that two arenas never write one line.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    issued: AtomicUsize,
    allowance: AtomicUsize,
}

/// One arena's part, under that arena's lock.
#[derive(Default)]
pub(super) struct Gauge {
    /// The peak while the arena is alone, and 0 from then on.
    alone: usize,
    shared: Option<(Arc<Share>, Arc<LivePeak>)>,
}

impl LivePeak {
    pub(super) fn new(thread_cache: usize) -> Arc<Self> {
        let margin = thread_cache.min(4 << 20) / MARGIN_DIVISOR;
        Arc::new(Self { book: SpinLock::new(Book::default()), margin })
    }

    /// `asker` gets half of what the peak leaves, since it is the one that is growing.
    #[cold]
    fn deal(&self, asker: &Arc<Share>, restarts: bool) {
        // It fails only in a forked child.
        let Ok(mut book) = self.book.lock() else { return };
        // An arena publishes before it reads its allowance. So either its block is in this sum, or it
        // finds no allowance or the new one.
        book.shares.iter().for_each(|share| share.allowance.store(0, SeqCst));
        let read = || book.shares.iter().map(|share| share.issued.load(SeqCst));
        // One pass could count a block that one arena frees and then the block that another places.
        let first: Vec<_> = read().collect();
        let issued: Vec<_> = read().zip(first).map(|(second, first)| second.min(first)).collect();
        let (total, margins) = (issued.iter().sum::<usize>(), self.margin * issued.len());
        if restarts {
            book.peak = total;
        } else if book.peak < total + margins / 2 {
            book.peak = total + margins;
        }
        let half = (book.peak - total) / 2;
        for (share, own) in book.shares.iter().zip(&issued) {
            let bonus = if Arc::ptr_eq(share, asker) { half } else { 0 };
            share.allowance.store(own + half / issued.len() + bonus, SeqCst);
        }
    }
}

impl Gauge {
    /// Joins the other arenas for good, with `issued` bytes out.
    pub(super) fn join(&mut self, peak: &Arc<LivePeak>, issued: usize) {
        if self.shared.is_none()
            && let Ok(mut book) = peak.book.lock()
        {
            let share = Arc::new(Share { issued: issued.into(), allowance: 0.into() });
            book.peak = book.peak.max(std::mem::take(&mut self.alone));
            book.shares.push(Arc::clone(&share));
            self.shared = Some((share, Arc::clone(peak)));
        }
    }

    #[inline(always)]
    pub(super) fn note_rise(&mut self, issued: usize) {
        if issued > self.alone {
            self.pass_own_peak(issued);
        }
    }

    #[inline(never)]
    fn pass_own_peak(&mut self, issued: usize) {
        let Some((share, peak)) = &self.shared else { return self.alone = issued };
        share.issued.store(issued, SeqCst);
        if issued > share.allowance.load(SeqCst) {
            peak.deal(share, false);
        }
    }

    #[inline(always)]
    pub(super) fn note_fall(&self, issued: usize) {
        if let Some((share, _)) = &self.shared {
            share.issued.store(issued, Relaxed);
        }
    }

    /// The peak of the whole pool.
    pub(super) fn peak(&self) -> usize {
        let shared = self.shared.as_ref().and_then(|(_, peak)| peak.book.lock().ok());
        shared.map_or(self.alone, |book| book.peak)
    }

    /// Starts the peak of the whole pool afresh.
    pub(super) fn restart(&mut self, issued: usize) {
        match &self.shared {
            Some((share, peak)) => peak.deal(share, true),
            None => self.alone = issued,
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_peak_of_several_arenas_is_that_of_their_sum() {
        for thread_cache in [0, 800] {
            let (peak, mut random) = (LivePeak::new(thread_cache), fastrand::Rng::with_seed(1));
            let mut arenas: [(Gauge, usize); 3] = Default::default();
            arenas[0].0.note_rise(5000);
            arenas.iter_mut().for_each(|(gauge, _)| gauge.join(&peak, 0));
            let mut most = 5000;
            for step in 1..if cfg!(miri) { 300 } else { 20_000 } {
                let (gauge, issued) = &mut arenas[random.usize(..3)];
                let before = std::mem::replace(issued, random.usize(..4000));
                if *issued > before {
                    gauge.note_rise(*issued)
                } else {
                    gauge.note_fall(*issued)
                }
                let total = arenas.iter().map(|(_, issued)| issued).sum();
                most = most.max(total);
                if step % 50 == 0 {
                    arenas[0].0.restart(arenas[0].1);
                    most = total;
                }
                let found = arenas[0].0.peak();
                assert!(
                    (most..=most + thread_cache * 3 / 8).contains(&found),
                    "{found} for {most}"
                );
            }
        }
    }
}
