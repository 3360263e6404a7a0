//! The gate admits one thread at a time: exhaustively under loom, and under stress on real cores.

use super::{Barrier, Gate};

#[cfg(loom)]
#[test]
fn loom_no_cached_item_is_lost_or_taken_twice() {
    loom::model(|| {
        let gate = std::sync::Arc::new(Gate::new(vec![1], Barrier::Owner));
        let visited = std::sync::Arc::clone(&gate);
        let flusher = loom::thread::spawn(move || {
            let mut flushed = Vec::new();
            // SAFETY: this is the only visitor.
            unsafe { Gate::visit(&[&*visited], Barrier::Owner, |cache| flushed.append(cache)) };
            flushed
        });
        // SAFETY: this is the only owner.
        let (taken, refused) = unsafe {
            (gate.enter((), |cache, ()| cache.pop()), gate.enter(2, |cache, new| cache.push(new)))
        };
        let mut all = flusher.join().unwrap();
        all.extend(taken.ok().flatten().into_iter().chain(refused.err()));
        // SAFETY: the visitor has ended.
        unsafe { gate.enter((), |cache, ()| all.append(cache)) }.unwrap();
        all.sort_unstable();
        assert_eq!(all, [1, 2]);
    });
}

#[cfg(not(loom))]
mod stress {
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
    use std::time::{Duration, Instant};

    use super::{Barrier, Gate};

    /// Whether owner and visitor were ever inside together. The value is empty and the evidence
    /// atomic, so that a broken gate is not undefined behaviour here.
    fn overlaps(barrier: Barrier, patience: Duration) -> bool {
        let gate = Gate::new((), barrier);
        let (done, entries) = (AtomicBool::new(false), AtomicU64::new(0));
        let mut cold = vec![0u8; 64 << 20];
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut place = 0;
                while !done.load(Relaxed) {
                    // Stores that miss the cache keep `busy` in the store buffer for longer.
                    for _ in 0..4 {
                        place = (place + 1_000_003 * 64) % cold.len();
                        *std::hint::black_box(&mut cold[place]) = 1;
                    }
                    let count = |(): &mut (), ()| entries.store(entries.load(Relaxed) + 1, Relaxed);
                    // SAFETY: this is the only owner.
                    let _ = unsafe { gate.enter((), count) };
                }
            });
            let (start, mut overlapped) = (Instant::now(), false);
            while !overlapped && start.elapsed() < patience {
                let watch = |(): &mut ()| {
                    let before = entries.load(Relaxed);
                    (0..20).for_each(|_| std::hint::spin_loop());
                    overlapped = entries.load(Relaxed) != before;
                };
                // SAFETY: this is the only visitor.
                unsafe { Gate::visit(&[&gate], barrier, watch) };
            }
            done.store(true, Relaxed);
            overlapped
        })
    }

    #[test]
    fn owner_and_visitor_never_overlap() {
        for barrier in [Barrier::best(), Barrier::Owner] {
            assert!(!overlaps(barrier, Duration::from_secs(1)), "{barrier:?}");
        }
    }

    #[test]
    #[ignore = "needs an optimised build and two cores"]
    fn the_stress_notices_a_missing_barrier() {
        assert!(overlaps(Barrier::Missing, Duration::from_secs(120)));
        assert!(!overlaps(Barrier::best(), Duration::from_secs(5)));
    }
}
