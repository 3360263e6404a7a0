//! Ranks that differ, dawdle or panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use moorage::backend::shm::Shm;
use moorage::backend::sim::Sim;
use moorage::symmetric::{CallbackGroup, Group, Symmetric, SymmetricHeap, SymmetricHeapBuilder};
use moorage::{ByteSize, Kind, Result, Ticket};

use crate::support::*;

/// A group that only gathers, and lets `edit` change each message that this rank sends.
fn editing(group: Arc<dyn Group>, edit: impl Fn(&mut [u8]) + Send + 'static) -> Arc<dyn Group> {
    // SAFETY: each rank's bytes arrive as sent. No test edits a key or an export.
    let callback = unsafe {
        CallbackGroup::new(group.rank(), group.size(), move |mine, all, patience| {
            let mut sent = mine.to_vec();
            edit(&mut sent);
            group.all_gather(&sent, all, patience)?;
            all[group.rank() * mine.len()..][..mine.len()].copy_from_slice(mine);
            Ok(())
        })
    };
    Arc::new(callback.unwrap())
}

fn by_key(group: Arc<dyn Group>) -> SymmetricHeapBuilder {
    SymmetricHeap::on_shared(group, Shm::sharing_by_key()).size(ByteSize(SEGMENT))
}

#[test]
fn every_rank_gets_the_same_error_for_a_difference_and_carries_on() {
    type Call = fn(&mut SymmetricHeap, [Symmetric; 2], usize) -> Result<()>;
    let cases: [(Call, &str); 10] = [
        (
            |heap, _, odd| heap.malloc::<u8>(100 + odd).map(drop),
            "rank 2 called malloc(size 101, alignment 16), where rank 0 called malloc(size 100,",
        ),
        (|heap, _, odd| heap.align::<u8>(64 << odd, 8).map(drop), "alignment 128"),
        (|heap, _, odd| heap.align::<u8>(64 + odd, 8).map(drop), "failed in malloc: alignment 65"),
        (|heap, _, odd| heap.calloc::<u8>(8 + odd * GIB).map(drop), "calloc(size 1073741832"),
        (|heap, _, odd| heap.alloc_many(&[(8, 1), (8 + odd, 1)]).map(drop), "alloc_many(count 2"),
        (|heap, live, odd| heap.free(live[odd]), "called free(offset 16)"),
        (|heap, live, odd| heap.realloc(live[0], 1 - odd).map(drop), "rank 0 called realloc"),
        (|heap, live, odd| heap.realloc(live[0], 50 + odd).map(drop), "size 51"),
        (|heap, _, odd| heap.grow(ByteSize(SEGMENT << odd)), "grow(size 4194304)"),
        (|heap, _, odd| if odd == 1 { heap.destroy() } else { heap.barrier() }, "destroy()"),
    ];
    for (call, cause) in cases {
        let outcome = the_same(with_heaps(4, |heap| {
            let live = [(); 2].map(|()| heap.malloc(16).unwrap());
            let outcome = call(heap, live, usize::from(heap.rank() == 2));
            assert_eq!((heap.allocated(), heap.capacity()), (32, SEGMENT));
            pass_round(heap);
            outcome
        }));
        assert_blames(outcome, 2, cause);
    }
}

#[test]
fn ranks_that_build_different_heaps_are_told_how() {
    type Odd = fn(Arc<dyn Group>) -> SymmetricHeapBuilder;
    let cases: [(Odd, &str); 5] = [
        (|group| on_shm(group).size(ByteSize(2 * SEGMENT)), "grow(size 4194304)"),
        (|group| on_shm(group).unchecked(), "creates an unchecked heap"),
        (|group| on_shm(group).grow_to(ByteSize(GIB)), "growing to 1073741824"),
        (|group| on_device(group, &Sim::new()), "Sim Device memory"),
        (|it| on_network(it, &SimNetwork::new(Sim::new().domain(), Kind::Host)), "the network"),
    ];
    for (odd, cause) in cases {
        let outcome = the_same(in_threads(2, |group| {
            let builder = if group.rank() == 1 { odd } else { on_shm };
            let outcome = builder(group.clone()).build().map(drop);
            run(on_shm(group), pass_round);
            outcome
        }));
        assert_blames(outcome, 1, cause);
    }
}

#[test]
fn a_peer_of_another_version_is_named() {
    let fields = [(0, "and placement 99"), (2, "wire 99"), (4, "protocol 99")];
    for (at, cause) in fields {
        let outcomes = in_threads(3, |group| {
            let is_newer = group.rank() == 2;
            let edit = move |frame: &mut [u8]| frame[at] = if is_newer { 99 } else { frame[at] };
            let outcome = by_key(editing(group.clone(), edit)).build().map(drop);
            // Only what the third rank sends is newer, so it carries on until this stops it.
            assert!(group.barrier(LONG.into()).is_err());
            outcome
        });
        assert!(outcomes[2].is_err());
        assert_blames(the_same(outcomes[..2].to_vec()), 2, cause);
    }
}

#[test]
fn ranks_on_different_heaps_of_one_group_are_stopped() {
    in_threads(2, |group| {
        let mut heaps = [(); 2].map(|()| on_shm(group.clone()).build().unwrap());
        assert_blames(heaps[group.rank()].malloc::<u8>(8), 1, "on another heap than rank 0");
        for heap in &mut heaps {
            pass_round(heap);
            heap.destroy().unwrap();
        }
    });
}

#[test]
fn unchecked_ranks_that_differ_are_caught_at_the_next_collective() {
    in_threads(2, |group| {
        let mut heap = on_shm(group).unchecked().build().unwrap();
        pass_round(&mut heap);
        heap.malloc::<u8>(100 << heap.rank()).unwrap();
        assert_blames(heap.barrier(), 1, "diverged");
        assert_blames(heap.destroy(), 1, "diverged");
    });
}

#[test]
fn a_rank_that_never_arrives_poisons_the_heap() {
    let heaps = in_threads(2, |group| {
        let mut heap = on_shm(group).timeout(SHORT * 10).build().unwrap();
        let word = heap.malloc::<u64>(1).unwrap();
        (heap, word)
    });
    for (mut heap, word) in heaps {
        assert_blames(heap.malloc::<u8>(1), 1, "did not arrive within 2s");
        assert_blames(heap.put(word, &[1], 0), 1, "did not arrive");
        assert_blames(heap.destroy(), 1, "did not arrive");
    }
}

#[test]
fn a_fence_that_never_passes_poisons_the_heap() {
    in_threads(1, |group| {
        let mut heap = on_shm(group).timeout(SHORT).build().unwrap();
        let (block, (_ticket, fence)) = (heap.malloc::<u8>(1).unwrap(), Ticket::new());
        heap.hold_until(block, fence).unwrap();
        assert_fails(heap.free(block), "a fence on the heap timed out");
        assert_fails(heap.barrier(), "a fence on the heap timed out");
    });
}

#[test]
fn a_heap_works_over_the_users_own_all_gather() {
    in_threads(3, |group| {
        let callback = editing(group, |_| ());
        run(by_key(callback.clone()), pass_round);
        assert_fails(on_shm(callback).build(), "cannot pass file descriptors");
    });
}

#[test]
fn a_group_that_panics_ends_the_heap() {
    static ARMED: AtomicBool = AtomicBool::new(false);
    in_threads(1, |group| {
        let faulty = editing(group, |_| assert!(!ARMED.swap(false, Ordering::Relaxed)));
        let mut heap = by_key(faulty).build().unwrap();
        ARMED.store(true, Ordering::Relaxed);
        assert!(catch_unwind(AssertUnwindSafe(|| heap.malloc::<u8>(1))).is_err());
        assert_fails(heap.malloc::<u8>(1), "panicked");
        assert_fails(heap.destroy(), "panicked");
    });
}
