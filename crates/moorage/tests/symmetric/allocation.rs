//! Allocating, resizing and freeing, as OpenSHMEM 1.5 has them.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use moorage::symmetric::Symmetric;
use moorage::{ByteSize, Error, Ticket};

use crate::support::*;

#[test]
fn allocations_are_aligned_for_any_type_or_as_asked_on_every_rank() {
    with_heaps(3, |heap| {
        heap.grow(ByteSize(2 * SEGMENT)).unwrap();
        for alignment in [1, 1, 8, 64, 4096, 2 * MIB] {
            let block = heap.malloc_aligned::<u8>(3, alignment).unwrap();
            for rank in 0..3 {
                assert_eq!(heap.ptr(block, rank).unwrap().unwrap().addr() % alignment.max(16), 0);
            }
        }
        assert_eq!(heap.align::<u8>(24, 1).unwrap_err(), Error::Alignment(24));
        assert_eq!(heap.align::<u8>(0, 1).unwrap_err(), Error::Alignment(0));
        assert_fails(heap.align::<u8>(4 * MIB, 1), "above the heap's");
    });
}

#[test]
fn calls_that_do_nothing_wait_for_nobody() {
    with_heaps(2, |heap| {
        if heap.rank() == 0 {
            let empty = heap.malloc::<u64>(0).unwrap();
            assert!(empty.is_empty() && heap.calloc::<u8>(0).unwrap().is_empty());
            assert!(heap.malloc::<()>(9).unwrap().is_empty());
            assert!(heap.realloc(empty, 0).unwrap().is_empty());
            assert_eq!((heap.size_of(empty), heap.free(empty)), (Ok(0), Ok(())));
        }
        assert_eq!(heap.allocated(), 0);
    });
}

#[test]
fn calloc_zeroes_used_memory_and_never_erases_a_fast_put() {
    on_every_carrier(|heap| {
        for round in 1..=30_u8 {
            let block = heap.calloc::<u8>(64 << 10).unwrap();
            let last = block.view(block.len() - 1..).unwrap();
            heap.put(last, &[round], next(heap)).unwrap();
            heap.barrier().unwrap();
            let mut expected = vec![0; block.len()];
            expected[block.len() - 1] = round;
            assert!(heap.to_vec(block, heap.rank()).unwrap() == expected);
            heap.put(block, &vec![0xff; block.len()], heap.rank()).unwrap();
            heap.free(block).unwrap();
        }
    });
}

#[test]
fn sizes_that_overflow_or_do_not_fit_are_errors_and_harm_nothing() {
    with_heaps(2, |heap| {
        let kept = heap.malloc::<u64>(1).unwrap();
        for count in [usize::MAX, usize::MAX / 8 + 1, usize::MAX / 16 + 1] {
            assert!(matches!(heap.calloc::<u64>(count), Err(Error::Overflow { .. })));
            assert!(matches!(heap.realloc(kept, count), Err(Error::Overflow { .. })));
        }
        assert_fails(heap.malloc::<u8>(isize::MAX as usize), "overflow");
        for bytes in [SEGMENT, 2 * GIB, 4 * GIB + 16, 1 << 48, 1 << 62] {
            assert_fails(heap.malloc::<u8>(bytes), "16 of 2097152 bytes in use");
        }
        assert_fails(heap.grow(ByteSize(usize::MAX)), "overflow");
        assert_fails(heap.grow(ByteSize(1 << 48)), "exceed a heap's limits");
        assert_eq!((heap.size_of(kept), heap.capacity()), (Ok(8), SEGMENT));
        pass_round(heap);
    });
}

#[test]
fn realloc_stays_in_place_where_it_can() {
    with_heaps(2, |heap| {
        let old = heap.realloc(Symmetric::<u32>::empty(), 100).unwrap();
        let grown = heap.realloc(old, 1000).unwrap();
        let shrunk = heap.realloc(grown, 4).unwrap();
        assert_eq!([grown.offset(), shrunk.offset()], [old.offset(); 2]);
        assert_eq!((shrunk.len(), heap.allocated()), (4, 16));
        assert_fails(heap.size_of(grown), "was freed or resized");
        assert!(heap.realloc(shrunk, 0).unwrap().is_empty());
        assert_eq!(heap.allocated(), 0);
    });
}

#[test]
fn a_moving_realloc_keeps_the_alignment_and_a_slow_ranks_put() {
    on_every_carrier(|heap| {
        let old = heap.align::<usize>(4096, 512).unwrap();
        let _in_the_way = heap.align::<u8>(4096, 1).unwrap();
        thread::sleep(SHORT / 10 * heap.rank() as u32);
        heap.put(old, &[heap.rank(); 512], next(heap)).unwrap();
        let new = heap.realloc(old, 2000).unwrap();
        assert!(new.offset() != old.offset() && new.offset() % 4096 == 0);
        assert_eq!(heap.to_vec(new, next(heap)).unwrap()[..512], [heap.rank(); 512]);
        assert_eq!(heap.allocated(), 2000 * 8 + 16);
    });
}

#[test]
fn a_realloc_that_fails_keeps_the_data() {
    with_heaps(2, |heap| {
        let block = heap.malloc::<u8>(MIB).unwrap();
        heap.put(block, b"precious", heap.rank()).unwrap();
        assert!(heap.realloc(block, 3 * MIB).unwrap_err().is_exhaustion());
        assert_eq!(heap.to_vec(block, next(heap)).unwrap()[..8], *b"precious");
    });
}

#[test]
fn several_allocations_are_made_together_or_not_at_all() {
    with_heaps(2, |heap| {
        assert!(heap.alloc_many(&[(MIB, 1), (100, 1), (MIB, 1)]).unwrap_err().is_exhaustion());
        assert_eq!(heap.alloc_many(&[(8, 1), (8, 3)]).unwrap_err(), Error::Alignment(3));
        assert_eq!(heap.allocated(), 0);
        let blocks = heap.alloc_many(&[(10, 1), (0, 1), (20, 256)]).unwrap();
        assert_eq!(blocks.iter().map(|block| block.len()).collect::<Vec<_>>(), [10, 0, 20]);
        assert_eq!((blocks[2].offset() % 256, heap.allocated()), (0, 48));
        blocks.into_iter().for_each(|block| heap.free(block).unwrap());
    });
}

#[test]
fn freed_neighbours_join_and_sizes_round_only_to_sixteen() {
    with_heaps(2, |heap| {
        let blocks = [1, MIB + 1, 33, 70_000].map(|bytes| heap.malloc::<u8>(bytes).unwrap());
        assert_eq!(heap.allocated(), 16 + MIB + 16 + 48 + 70_000);
        [2, 0, 3, 1].into_iter().for_each(|place| heap.free(blocks[place]).unwrap());
        assert_eq!(heap.malloc::<u8>(SEGMENT).unwrap().offset(), 0);
    });
}

#[test]
fn a_thousand_views_reserve_nothing_more() {
    with_heaps(2, |heap| {
        let block = heap.malloc::<u64>(SEGMENT * 6 / 10 / 8).unwrap();
        let before = heap.allocated();
        let views: Vec<_> = (1..=1000).map(|start| block.view(start..).unwrap()).collect();
        assert!(views.iter().all(|&view| heap.size_of(view) == Ok(block.len() * 8)));
        assert!(views.iter().all(|&view| heap.ptr(view, next(heap)).is_ok()));
        assert_eq!((heap.allocated(), heap.capacity()), (before, SEGMENT));
        assert_fails(heap.free(views[0]), "only a view");
        heap.free(block).unwrap();
        assert!(heap.allocated() == 0 && views.iter().all(|&view| heap.ptr(view, 0).is_err()));
    });
}

#[test]
fn no_rank_frees_before_every_ranks_fences_have_passed() {
    let finished = AtomicBool::new(false);
    with_heaps(2, |heap| {
        let block = heap.malloc::<u8>(64).unwrap();
        thread::scope(|scope| {
            if heap.rank() == 1 {
                let (ticket, fence) = Ticket::new();
                heap.hold_until(block.view(8..).unwrap(), fence).unwrap();
                scope.spawn(|| {
                    thread::sleep(SHORT);
                    finished.store(true, Ordering::SeqCst);
                    // SAFETY: the ticket stands for no transfer.
                    unsafe { ticket.complete() };
                });
            }
            heap.free(block).unwrap();
            assert!(finished.load(Ordering::SeqCst));
        });
    });
}

#[test]
fn a_dropped_ticket_keeps_its_allocation_on_every_rank() {
    in_threads(2, |group| {
        let mut heap = on_shm(group).build().unwrap();
        let block = heap.malloc::<u8>(64).unwrap();
        if heap.rank() == 1 {
            heap.hold_until(block, Ticket::new().1).unwrap();
        }
        assert_blames(heap.free(block), 1, "failed in free: a ticket was dropped");
        assert_blames(heap.realloc(block, 1), 1, "failed in realloc");
        assert_blames(heap.destroy(), 1, "failed in destroy");
        assert_eq!(heap.allocated(), 64);
        pass_round(&mut heap);
    });
}
