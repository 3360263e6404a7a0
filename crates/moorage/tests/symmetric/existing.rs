//! Ranges of the program's own that are made symmetric.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use moorage::backend::shm::Shm;
use moorage::backend::sim::Sim;
use moorage::memory::Span;
use moorage::symmetric::{Symmetric, SymmetricHeap};
use moorage::{Address, Batch, ByteSize, Kind, Pool, Result};

use crate::ranks::in_processes;
use crate::support::*;
use crate::word_checks::{ROOM, check_all};

/// Memory that is never freed, and whose byte `i` is `i + salt`.
fn leaked(len: usize, salt: usize) -> Span {
    let mut words = vec![0_u128; len.div_ceil(16)];
    let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    bytes.iter_mut().enumerate().for_each(|(at, byte)| *byte = (at + salt) as u8);
    Span::host(&raw mut bytemuck::cast_slice_mut(words.leak())[..len])
}

fn share(heap: &mut SymmetricHeap, span: Span) -> Result<Symmetric> {
    // SAFETY: the tests give memory that is leaked or static, or that the heap refuses.
    unsafe { heap.make_symmetric(span) }
}

fn use_an_unaligned_range(heap: &mut SymmetricHeap) {
    let (len, capacity) = (3 * 4096 + 1, heap.capacity());
    let span = leaked(len + 3, heap.rank()).part(3, len).unwrap();
    let range = share(heap, span).unwrap();
    assert_eq!(heap.ptr(range, heap.rank()), Ok(Some(span.address.as_ptr())));
    assert_eq!((heap.size_of(range), heap.capacity()), (Ok(len), capacity));
    let contents = (3..len + 3).map(|at| (at + next(heap)) as u8);
    assert!(heap.to_vec(range, next(heap)).unwrap().into_iter().eq(contents));
    heap.barrier().unwrap();
    heap.put(range, &vec![heap.rank() as u8; len], next(heap)).unwrap();
    heap.barrier().unwrap();
    // SAFETY: the byte is this rank's, and no peer writes it now.
    assert_eq!(unsafe { *span.address.offset(len - 1).as_ptr::<u8>() }, previous(heap) as u8);

    assert_fails(range.view(..8).unwrap().cast::<u64>(), "no array");
    check_all(heap, range.view(5..5 + ROOM).unwrap());
    assert_fails(heap.free(range), "made symmetric");
    assert_fails(heap.realloc(range, 1), "made symmetric");
    heap.grow(ByteSize(SEGMENT)).unwrap();
    heap.align::<u8>(SEGMENT, 1).unwrap();
    pass_round(heap);
}

#[test]
fn a_range_keeps_its_contents_and_takes_every_operation() {
    with_heaps(3, use_an_unaligned_range);
    let sim = Sim::new();
    let network = SimNetwork::new(sim.domain(), Kind::Host);
    in_threads(3, |group| run(on_network(group, &network), use_an_unaligned_range));
    assert_clean(&sim);
}

#[test]
fn processes_reach_each_others_ranges_with_and_without_passing_files() {
    in_processes(&[3], |group| {
        let group = Arc::new(group);
        run(on_shm(group.clone()), use_an_unaligned_range);
        let by_key = SymmetricHeap::on_shared(group, Shm::sharing_by_key());
        run(by_key.size(ByteSize(SEGMENT)), use_an_unaligned_range);
    });
}

#[test]
fn a_word_that_is_aligned_on_one_rank_only_is_refused_on_the_other() {
    let check = |heap: &mut SymmetricHeap| {
        let range = share(heap, leaked(32, 0).part(heap.rank() * 4, 16).unwrap()).unwrap();
        if heap.rank() == 0 {
            assert_fails(heap.fetch_add(range.cast().unwrap(), 1, 1), "not a multiple of 8");
            assert_eq!(
                heap.atomic_fetch(range.cast().unwrap(), 1),
                Ok(u32::from_ne_bytes([4, 5, 6, 7]))
            );
        }
        pass_round(heap);
    };
    with_heaps(2, check);
    let network = SimNetwork::new(Sim::new().domain(), Kind::Host);
    in_threads(2, |group| run(on_network(group, &network), check));
}

#[test]
fn a_neighbour_on_the_same_page_loses_no_write() {
    static WORDS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; 3];
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        let counter = scope.spawn(|| {
            let count = (0..).take_while(|_| !is_over.load(Relaxed));
            count.inspect(|_| _ = WORDS[1].fetch_add(1, Relaxed)).count() as u64
        });
        with_heaps(2, |heap| {
            let own = std::ptr::slice_from_raw_parts(WORDS[2 * heap.rank()].as_ptr().cast(), 8);
            let word = share(heap, Span::host(own)).unwrap().cast::<u64>().unwrap();
            heap.fetch_add(word, 5 + heap.rank() as u64, next(heap)).unwrap();
        });
        is_over.store(true, Relaxed);
        let count = counter.join().unwrap();
        assert_eq!(WORDS.each_ref().map(|it| it.load(Relaxed)), [6, count, 5]);
    });
}

#[test]
fn device_memory_goes_through_the_host_to_a_range_that_is_not_mapped() {
    with_heaps(2, |heap| {
        let (sim, len) = (Sim::new(), MIB + 7);
        let pool = Pool::builder(sim.source(Kind::Device).unwrap()).build().unwrap();
        let range = share(heap, leaked(len, heap.rank())).unwrap();
        let mut buffer = pool.alloc(len).unwrap();
        heap.copy_with(&sim.stream().unwrap());
        heap.start_get_batch(range, Batch::new().write([&mut buffer]), next(heap)).unwrap();
        heap.barrier().unwrap();
        heap.start_put_batch(range, Batch::new().read([&buffer]), heap.rank()).unwrap();
        heap.barrier().unwrap();
        heap.start_put_batch(range, Batch::new().read([&buffer]), next(heap)).unwrap();
        heap.barrier().unwrap();
        let own = (0..len).map(|at| (at + heap.rank()) as u8);
        assert!(heap.to_vec(range, heap.rank()).unwrap().into_iter().eq(own));
    });
}

#[test]
fn a_bad_range_on_one_rank_fails_all_and_leaves_the_heap_whole() {
    with_heaps(2, |heap| {
        let (good, block) = (leaked(16, 0), heap.malloc::<u8>(16).unwrap());
        let at = |address| Span { address, ..good };
        let device = Sim::new().source(Kind::Device).unwrap().memory_type();
        for (bad, cause) in [
            (at(Address(0)), "not all mapped and writable"),
            (Span::host(&b"sixteen of const"[..]), "not all mapped and writable"),
            (at(Address(usize::MAX - 8)), "no range"),
            (Span { len: 0, ..good }, "no range"),
            (Span { len: 8, ..good }, "make_symmetric(size 8)"),
            (at(Address::of(heap.ptr(block, heap.rank()).unwrap().unwrap())), "overlap"),
            (Span { memory: device, ..good }, "on a network"),
        ] {
            assert_blames(share(heap, [good, bad][heap.rank()]), 1, cause);
        }
        share(heap, good).unwrap();
        assert_fails(share(heap, good.part(15, 1).unwrap()), "overlap");
        pass_round(heap);
    });
}
