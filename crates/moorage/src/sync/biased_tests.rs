//! The lock admits one thread at a time: exhaustively under loom, and under stress on real cores.

use super::{Barriers, BiasedLock};

#[cfg(loom)]
mod model {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::SeqCst;

    use super::{Barriers, BiasedLock};

    /// Loom has no one-sided barrier. If the heavy one `RUNS`, the light one stands for the full
    /// barrier that it forces on the owner. If not, the light one is nothing, as on a real core.
    struct Modelled<const RUNS: bool>;

    impl<const RUNS: bool> Barriers for Modelled<RUNS> {
        const ENTRIES_FOR_BIAS: u8 = 0;

        fn light() {
            if RUNS {
                loom::sync::atomic::fence(SeqCst);
            }
        }

        fn heavy() -> bool {
            RUNS
        }

        fn has_heavy() -> bool {
            true
        }
    }

    /// An owner takes an item and puts another, while a visitor flushes twice.
    fn no_item_is_lost_or_taken_twice<B: Barriers + 'static>(starts_biased: bool) {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(4);
        model.check(move || {
            let lock = Arc::new(BiasedLock::<_, B>::new(vec![1]));
            if starts_biased {
                // SAFETY: this is the only owner.
                unsafe { lock.enter((), |_, ()| ()) }.unwrap();
            }
            let visited = Arc::clone(&lock);
            let flusher = loom::thread::spawn(move || {
                let mut flushed = Vec::new();
                for _ in 0..2 {
                    // SAFETY: this is the only visitor.
                    unsafe { BiasedLock::visit(&[&*visited], |cache| flushed.append(cache)) };
                }
                flushed
            });
            // SAFETY: this is the only owner.
            let (taken, refused) = unsafe {
                (lock.enter((), |cache, ()| cache.pop()), lock.enter(2, |cache, it| cache.push(it)))
            };
            let mut all = flusher.join().unwrap();
            all.extend(taken.ok().flatten().into_iter().chain(refused.err()));
            // SAFETY: the visitor has ended.
            unsafe { lock.enter((), |cache, ()| all.append(cache)) }.unwrap();
            all.sort_unstable();
            assert_eq!(all, [1, 2]);
        });
    }

    #[test]
    fn loom_the_bias_comes_and_goes_without_an_overlap() {
        [false, true].into_iter().for_each(no_item_is_lost_or_taken_twice::<Modelled<true>>);
    }

    #[test]
    fn loom_a_refused_barrier_lets_no_visitor_in_before_the_owner_acknowledges() {
        [false, true].into_iter().for_each(no_item_is_lost_or_taken_twice::<Modelled<false>>);
    }
}

#[cfg(not(loom))]
mod stress {
    use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
    use std::time::{Duration, Instant};

    use super::{Barriers, BiasedLock};
    use crate::sync::biased::Kernel;

    /// The kernel's barriers, or without `REAL` a heavy one that only claims to have run. The bias
    /// comes back at once, so that most visits meet it.
    struct Eager<const REAL: bool>;

    impl<const REAL: bool> Barriers for Eager<REAL> {
        const ENTRIES_FOR_BIAS: u8 = 0;

        fn light() {
            Kernel::light();
        }

        fn heavy() -> bool {
            !REAL || Kernel::heavy()
        }

        fn has_heavy() -> bool {
            Kernel::has_heavy()
        }
    }

    /// Whether owner and visitor were ever inside together. The value is empty and the evidence
    /// atomic, so that a broken lock is not undefined behaviour here.
    fn overlaps<B: Barriers>(patience: Duration) -> bool {
        let lock = BiasedLock::<(), B>::new(());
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
                    let _ = unsafe { lock.enter((), count) };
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
                unsafe { BiasedLock::visit(&[&lock], watch) };
                (0..20).for_each(|_| std::hint::spin_loop());
            }
            done.store(true, Relaxed);
            overlapped
        })
    }

    #[test]
    fn owner_and_visitor_never_overlap() {
        assert!(!overlaps::<Kernel>(Duration::from_secs(1)));
        assert!(!overlaps::<Eager<true>>(Duration::from_secs(1)));
    }

    #[test]
    #[ignore = "needs an optimised build and two cores"]
    fn the_stress_notices_a_missing_barrier() {
        assert!(overlaps::<Eager<false>>(Duration::from_secs(120)));
        assert!(!overlaps::<Eager<true>>(Duration::from_secs(5)));
    }

    #[test]
    fn only_a_visit_to_a_biased_lock_runs_the_heavy_barrier() {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        struct Counted;

        impl Barriers for Counted {
            fn light() {}

            fn heavy() -> bool {
                RUNS.fetch_add(1, Relaxed) < usize::MAX
            }

            fn has_heavy() -> bool {
                true
            }
        }

        let lock = BiasedLock::<(), Counted>::new(());
        for (entries, runs) in [(10, 0), (1000, 1), (10, 1), (10, 1), (1000, 2)] {
            // SAFETY: one thread does all of it in turn.
            unsafe {
                (0..entries).for_each(|_| lock.enter((), |(), ()| ()).unwrap());
                BiasedLock::visit(&[&lock], |()| ());
            }
            assert_eq!(RUNS.load(Relaxed), runs);
        }
    }
}
