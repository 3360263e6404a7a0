//! Long runs. Where a step here scanned all that is live, a test would take minutes.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use moorage::backend::sim::Sim;
use moorage::memory::Chunk;
use moorage::stream::Queue;
use moorage::{Access, Kind};

use crate::support::*;

const MANY: usize = 50_000;

thread_local! {
    /// The bytes that this thread allocated, less those that it freed.
    static HEAP: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set(HEAP.get() + layout.size() as isize);
        // SAFETY: the contract is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.set(HEAP.get() - layout.size() as isize);
        // SAFETY: the contract is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn address_only() -> Sim {
    Sim::builder().address_only().build().unwrap()
}

#[test]
fn the_books_do_not_grow_with_the_number_of_operations() {
    let sim = Sim::new();
    let (steady, pages) = (sim.stream().unwrap(), Pages::reserve(&sim, MANY).unwrap());
    let round = |round: usize| {
        let (chunk, stream) = (chunk(&sim, 256 << (round % 12)), sim.stream().unwrap());
        let key = register(&sim.domain(), chunk.span(), Access::LOCAL).unwrap();
        let (page, stall) = (round % MANY, sim.stall(&stream));
        pages.commit(page, 1).unwrap();
        fill(&stream, pages.span(page, 1).part(4096, 8).unwrap(), 0).unwrap();
        queue(&steady).wait_event(&*queue(&stream).record().unwrap()).unwrap();
        drop((stream, stall));
        steady.synchronize().unwrap();
        pages.decommit(page, 1).unwrap();
        key.deregister().unwrap();
    };
    (0..100).for_each(round);
    let warm = HEAP.get();
    (0..MANY).for_each(round);
    let growth = HEAP.get() - warm;
    assert!(growth < 1024, "{growth} bytes more after {:?}", sim.calls());
    assert_clean(&sim);
}

#[test]
fn many_holes_that_are_too_short_or_misaligned() {
    let (sim, page) = (address_only(), rustix::param::page_size());
    let source = sim.source(Kind::Device).unwrap();
    let mut chunks: Vec<_> = (0..2 * MANY).map(|_| chunk(&sim, page)).collect();
    chunks.retain(|chunk| chunk.span().address.0.is_multiple_of(2 * page));
    for _ in 0..MANY {
        chunks.push(chunk(&sim, 2 * page));
        chunks.push(Chunk::new(source.clone(), page, 2 * page).unwrap());
    }
    assert_eq!(sim.device_bytes(), 4 * MANY * page);
    chunks.sort_by_key(|chunk| chunk.span().address);
    let end = |chunk: &Chunk| chunk.span().address.offset(chunk.span().len);
    assert!(chunks.windows(2).all(|pair| end(&pair[0]) <= pair[1].span().address));
}

#[test]
fn many_releases_among_many_keys_and_much_queued_work() {
    let sim = address_only();
    let stream = sim.stream().unwrap();
    let pairs = (0..MANY).map(|_| (chunk(&sim, 4096), chunk(&sim, 4096)));
    let (busy, idle): (Vec<_>, Vec<_>) = pairs.unzip();
    for chunk in &busy {
        register(&sim.domain(), chunk.span(), Access::LOCAL).unwrap();
        fill(&stream, chunk.span(), 0).unwrap();
    }
    drop(idle);
    for left in (0..MANY).rev() {
        assert_eq!((sim.advance(&stream, 1), sim.queued(&stream)), (1, left));
        assert_eq!(sim.allocated_bytes(), MANY * 4096);
    }
    assert_clean(&sim);
}

#[test]
fn a_long_chain_of_streams_that_wait_for_each_other() {
    let (sim, log) = (address_only(), Log::default());
    let mut last = sim.stream().unwrap();
    for id in 0..MANY {
        let next = sim.stream().unwrap();
        queue(&next).wait_event(&*queue(&last).record().unwrap()).unwrap();
        log.enqueue(&sim, &next, id);
        last = next;
    }
    last.synchronize().unwrap();
    assert!(log.ran().into_iter().eq(0..MANY));
}

#[test]
fn backed_memory_costs_only_what_is_touched() {
    let sim = Sim::new();
    let chunks: Vec<_> = (0..400).map(|_| chunk(&sim, 256 * MIB)).collect();
    assert_eq!(sim.device_bytes(), 100 * GIB);
    let end = |chunk: &Chunk| chunk.span().part(256 * MIB - 8, 8).unwrap();
    for (index, chunk) in chunks.iter().enumerate() {
        write(&sim, end(chunk), &index.to_ne_bytes());
    }
    for (index, chunk) in chunks.iter().enumerate() {
        assert_eq!(read(&sim, end(chunk)), index.to_ne_bytes());
    }
    // SAFETY: the structure is plain numbers, which the kernel fills in.
    let peak_kib = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        assert_eq!(libc::getrusage(libc::RUSAGE_SELF, &mut usage), 0);
        usage.ru_maxrss
    };
    assert!(peak_kib < 1 << 20, "the process grew to {peak_kib} KiB");
}
