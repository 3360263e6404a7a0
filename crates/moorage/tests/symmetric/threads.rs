//! Threads that use a heap while another is in its collectives, and ranks that are very late.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use moorage::backend::shm::{LocalGroup, Shm};
use moorage::symmetric::{CallbackGroup, Comparison, Group, SymmetricHeap};
use moorage::{ByteSize, Error};

use crate::support::*;

#[test]
fn threads_put_and_count_while_the_heap_allocates_frees_and_grows() {
    on_every_carrier(|heap| {
        let (words, is_over) = (heap.calloc::<u64>(2).unwrap(), AtomicBool::new(false));
        let counts = thread::scope(|scope| {
            let workers = [0, 1].map(|lane| {
                let (heap, word, is_over) =
                    (heap.accessor(), words.view(lane..=lane).unwrap(), &is_over);
                scope.spawn(move || {
                    for count in 1.. {
                        heap.put(word, &[count], next(&heap)).unwrap();
                        heap.flush().unwrap();
                        assert_eq!(heap.atomic_fetch(word, next(&heap)), Ok(count));
                        if is_over.load(SeqCst) {
                            return count;
                        }
                        thread::yield_now();
                    }
                    unreachable!()
                })
            });
            // More than the tables of slots and of segments start with.
            let blocks = heap.alloc_many(&[(16, 1); 300]).unwrap();
            (0..9).for_each(|_| heap.grow(ByteSize(1)).unwrap());
            blocks.into_iter().step_by(30).for_each(|it| heap.free(it).unwrap());
            is_over.store(true, SeqCst);
            workers.map(|it| it.join().unwrap())
        });
        assert_eq!(heap.to_vec(words, next(heap)).unwrap(), counts);
        assert_eq!(heap.accessor().capacity(), 10 * SEGMENT);
    });
}

#[test]
fn a_collective_that_waits_for_a_rank_holds_up_no_thread() {
    with_heaps(2, |heap| {
        let (word, accessor) = (heap.calloc::<i32>(1).unwrap(), heap.accessor());
        let await_count =
            |count| accessor.wait_until_compares(word, Comparison::Ge, count, LONG).unwrap();
        thread::scope(|scope| {
            if heap.rank() == 0 {
                scope.spawn(|| {
                    for count in 1..=100 {
                        accessor.put(word, &[count], 1).unwrap();
                        await_count(count);
                    }
                });
            } else {
                for count in 1..=100 {
                    await_count(count);
                    heap.atomic_add(word, 1, 0).unwrap();
                }
            }
            heap.malloc::<u8>(1).unwrap();
        });
        assert_eq!(heap.atomic_fetch(word, heap.rank()), Ok(100));
    });
}

#[test]
fn an_accessor_sees_later_allocations_and_keeps_the_heap_from_being_destroyed() {
    with_heaps(2, |heap| {
        let accessor = (heap.rank() == 1).then(|| heap.accessor().clone());
        heap.grow(ByteSize(2 * SEGMENT)).unwrap();
        let block = heap.calloc::<u8>(SEGMENT + 1).unwrap();
        assert_blames(heap.destroy(), 1, "an accessor");
        let reader = accessor.as_deref().unwrap_or(heap);
        assert_eq!((reader.size_of(block), reader.allocated()), (Ok(SEGMENT + 1), SEGMENT + 16));
        heap.free(block).unwrap();
        assert_fails(accessor.as_deref().unwrap_or(heap).put(block, &[1], 0), "was freed");
    });
}

#[test]
fn without_a_timeout_every_collective_is_told_to_wait_for_ever() {
    let timeouts = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&timeouts);
    // SAFETY: with one rank, copying is an all-gather.
    let group = unsafe {
        CallbackGroup::new(0, 1, move |mine, all, patience| {
            seen.lock().unwrap().push(patience.timeout);
            all.copy_from_slice(mine);
            Ok(())
        })
    };
    let builder = SymmetricHeap::on_shared(Arc::new(group.unwrap()), Shm::sharing_by_key());
    run(builder.no_timeout(), pass_round);
    let timeouts = timeouts.lock().unwrap();
    assert!(timeouts.len() > 5 && timeouts.iter().all(|&it| it == Duration::MAX));
}

#[test]
fn without_a_timeout_a_late_rank_is_awaited_and_one_that_has_gone_is_not() {
    thread::scope(|scope| {
        for group in LocalGroup::threads(2).unwrap() {
            scope.spawn(move || {
                let is_late = group.rank() == 1;
                let mut heap = on_shm(Arc::new(group)).timeout(SHORT).no_timeout().build().unwrap();
                thread::sleep(if is_late { 2 * SHORT } else { Duration::ZERO });
                heap.barrier().unwrap();
                assert!(is_late || matches!(heap.barrier(), Err(Error::Peer { rank: 1, .. })));
            });
        }
    });
}
