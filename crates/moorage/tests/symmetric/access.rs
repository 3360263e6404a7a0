//! Reaching other ranks' copies.

use std::thread;
use std::time::Duration;

use moorage::backend::shm::Shm;
use moorage::memory::Span;
use moorage::symmetric::Symmetric;
use moorage::{ByteSize, Descriptor, Error};

use crate::support::*;

#[test]
fn puts_and_gets_of_any_size_and_offset_touch_only_their_bytes() {
    on_every_carrier(|heap| {
        let (block, mut expected) = (heap.calloc::<u8>(70_000).unwrap(), vec![0; 70_000]);
        for (offset, len) in [(0, 0), (1, 1), (8, 8), (17, 8), (33, 31), (4001, 65_999)] {
            let bytes =
                |rank: usize| (0..len).map(|at| (at % 251 + rank) as u8).collect::<Vec<_>>();
            let part = block.view(offset..offset + len).unwrap();
            heap.put(part, &bytes(heap.rank()), next(heap)).unwrap();
            heap.flush().unwrap();
            assert!(heap.to_vec(part, next(heap)).unwrap() == bytes(heap.rank()));
            expected[offset..][..len].copy_from_slice(&bytes(previous(heap)));
        }
        heap.barrier().unwrap();
        assert!(heap.to_vec(block, heap.rank()).unwrap() == expected);
    });
}

#[test]
fn peers_are_mapped_at_a_fixed_stride() {
    with_heaps(4, |heap| {
        let word = heap.calloc::<usize>(1).unwrap();
        let at = |rank| heap.ptr(word, rank).unwrap().unwrap();
        assert!((0..4).all(|rank| at(rank).addr() == at(0).addr() + rank * SEGMENT));
        // SAFETY: the word is mapped, and only this rank touches it before the barrier.
        unsafe { at(next(heap)).write(heap.rank()) };
        heap.barrier().unwrap();
        assert_eq!(heap.to_vec(word, heap.rank()).unwrap(), [previous(heap)]);
    });
}

#[test]
fn a_descriptor_reaches_a_peer_through_the_users_own_transport() {
    in_threads(2, |group| {
        // SAFETY: each window is closed before the heap is destroyed.
        run(unsafe { on_shm(group).expose(Shm::domain()) }, |heap| {
            let block = heap.calloc::<u8>(8).unwrap();
            let bytes = heap.descriptor(block.view(2..4).unwrap(), next(heap)).unwrap().to_bytes();
            // SAFETY: the peer made the descriptor, and the flush ends the transfer.
            unsafe {
                let window = Descriptor::from_bytes(&bytes).unwrap().open(&*Shm::rma()).unwrap();
                assert!(window.put(Span::host(&b"too"[..]), 0).is_err());
                window.put(Span::host(&b"ok"[..]), 0).unwrap();
                window.flush(LONG).unwrap();
            }
            heap.barrier().unwrap();
            assert_eq!(heap.to_vec(block, heap.rank()).unwrap(), *b"\0\0ok\0\0\0\0");
        });
    });
    with_heaps(1, |heap| {
        let block = heap.malloc::<u8>(1).unwrap();
        assert_fails(heap.descriptor(block, 0), "no domain exposes");
    });
}

#[test]
fn atomics_lose_no_update_and_elect_one_winner() {
    on_every_carrier(|heap| {
        let words = heap.calloc::<u64>(2).unwrap();
        let (counter, winner) = (words, words.view(1..).unwrap());
        let mine = heap.rank() as u64 + 1;
        let held = match heap.compare_swap(winner, 0, mine, 0) {
            // Only a network has atomics for device memory.
            Err(Error::NotCpuAccessible(_)) => return assert!(heap.descriptor(words, 0).is_err()),
            held => held.unwrap(),
        };
        for _ in 0..1000 {
            heap.fetch_add(counter, 1, 0).unwrap();
        }
        heap.barrier().unwrap();
        assert_eq!(heap.to_vec(words, 0).unwrap(), [3000, if held == 0 { mine } else { held }]);
    });
}

#[test]
fn a_flag_after_a_flush_announces_the_data() {
    on_every_carrier(|heap| {
        let (data, flag) = (heap.malloc::<u64>(100).unwrap(), heap.calloc::<u64>(1).unwrap());
        for round in 1..=20 {
            heap.put(data, &[round; 100], next(heap)).unwrap();
            heap.flush().unwrap();
            heap.put(flag, &[round], next(heap)).unwrap();
            heap.flush().unwrap();
            assert_eq!(heap.wait_until(flag, LONG, |seen| seen >= round), Ok(round));
            assert_eq!(heap.to_vec(data, heap.rank()).unwrap(), [round; 100]);
            heap.barrier().unwrap();
        }
        let missed = heap.wait_until(flag, Duration::from_millis(5), |seen| seen == 0);
        assert!(matches!(missed, Err(Error::Timeout { .. })));
    });
}

#[test]
fn threads_of_one_rank_may_put_at_once() {
    on_every_carrier(|heap| {
        let (block, target) = (heap.malloc::<usize>(400).unwrap(), next(heap));
        let shared = &*heap;
        let fill = |lane| {
            for at in (lane..400).step_by(4) {
                shared.put(block.view(at..).unwrap(), &[at], target).unwrap();
            }
        };
        thread::scope(|scope| (0..4).for_each(|lane| drop(scope.spawn(move || fill(lane)))));
        heap.barrier().unwrap();
        assert!(heap.to_vec(block, heap.rank()).unwrap().into_iter().eq(0..400));
    });
}

#[test]
fn bad_ranks_bounds_and_types_are_named() {
    on_every_carrier(|heap| {
        let block = heap.calloc::<u64>(4).unwrap();
        for rank in [3, usize::MAX] {
            assert_fails(heap.put(block, &[1], rank), "is not below 3");
            assert_fails(heap.ptr(block, rank), "is not below 3");
            assert_fails(heap.fetch_add(block, 1, rank), "is not below 3");
        }
        assert_fails(heap.put(block, &[1; 5], 0), "40 at offset 0 is out of bounds");
        assert_fails(heap.get(block.view(3..).unwrap(), &mut [0; 2], 0), "out of bounds");
        assert_fails(heap.fetch_add(block.view(4..).unwrap(), 1, 0), "out of bounds");
        assert!(block.view(2..5).is_err() && block.view(..=usize::MAX).is_err());
        let bytes = block.cast::<u8>().unwrap();
        assert_fails(bytes.view(4..12).unwrap().cast::<u64>(), "no array of u64");
        assert_fails(bytes.view(..12).unwrap().cast::<u64>(), "no array of u64");
        assert_fails(bytes.cast::<()>(), "no array of ()");
        heap.barrier().unwrap();
        assert_eq!(heap.to_vec(block, 0).unwrap(), [0; 4]);
    });
}

#[test]
fn freed_foreign_and_empty_handles_are_refused() {
    in_threads(2, |group| {
        let [mut heap, mut other] = [(); 2].map(|()| on_shm(group.clone()).build().unwrap());
        let (freed, foreign) = (heap.malloc::<u64>(1).unwrap(), other.malloc(1).unwrap());
        heap.free(freed).unwrap();
        let successor = heap.malloc::<u64>(1).unwrap();
        assert_eq!([freed.offset(), foreign.offset()], [successor.offset(); 2]);
        for handle in [freed, foreign] {
            assert_fails(heap.put(handle, &[1], 0), "invalid allocation");
            assert_fails(heap.free(handle), "invalid allocation");
            assert_fails(heap.realloc(handle, 2), "invalid allocation");
        }
        assert_fails(heap.ptr(Symmetric::<u8>::empty(), 0), "it is empty");
        assert_eq!(heap.size_of(successor), Ok(8));
        other.destroy().unwrap();
        heap.destroy().unwrap();

        assert_fails(heap.put(successor, &[1], 0), "it was destroyed");
        assert_fails(heap.malloc::<u8>(1), "it was destroyed");
        assert_fails(heap.free(successor), "it was destroyed");
        assert_fails(heap.grow(ByteSize(1)), "it was destroyed");
        assert_fails(heap.destroy(), "it was destroyed");
    });
}

#[test]
fn a_heap_that_is_dropped_leaves_its_memory_to_its_peers() {
    in_threads(2, |group| {
        let mut heap = on_shm(group.clone()).build().unwrap();
        let word = heap.calloc::<u64>(1).unwrap();
        let kept = (heap.rank() == 0).then_some(heap);
        group.barrier(LONG.into()).unwrap();
        if let Some(heap) = kept {
            heap.put(word, &[7], 1).unwrap();
            assert_eq!(heap.to_vec(word, 1).unwrap(), [7]);
        }
    });
}
