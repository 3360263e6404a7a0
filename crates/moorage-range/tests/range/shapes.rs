//! Sizes, counts and layouts at the extremes.

use moorage_range::{RangeAllocator, Realloc};

#[test]
fn padding_stays_free() {
    let mut space = RangeAllocator::new(1024);
    let blocks = [space.alloc(1), space.alloc_aligned(64, 64), space.alloc(63)].map(Result::unwrap);
    assert_eq!(blocks.map(|block| block.offset()), [0, 64, 1]);
    blocks.into_iter().for_each(|block| space.free(block).unwrap());
    assert_eq!(space.alloc(1024).unwrap().offset(), 0);
}

#[test]
fn every_hole_takes_a_request_of_its_exact_size() {
    for size in 1..=4096 {
        let mut space = RangeAllocator::new(size + 1);
        let block = space.alloc(size).unwrap();
        space.alloc(1).unwrap();
        space.free(block).unwrap();
        assert_eq!(space.alloc(size).unwrap().offset(), 0);
    }
}

#[test]
fn a_fitting_hole_is_found_behind_many_that_are_too_small() {
    let mut space = RangeAllocator::new(u64::MAX);
    let sizes = [4100].into_iter().chain([4097; 20]);
    let blocks: Vec<_> = sizes.map(|size| (space.alloc(size), space.alloc(1)).0.unwrap()).collect();
    space.set_limit(space.top().offset).unwrap();
    blocks.into_iter().for_each(|block| space.free(block).unwrap());
    assert_eq!(space.alloc(4100).unwrap().offset(), 0);
}

#[test]
fn grants_no_more_than_it_has() {
    let mut space = RangeAllocator::new(1024);
    assert_eq!((0..8).filter(|_| space.alloc(1024).is_ok()).count(), 1);
    assert!(RangeAllocator::new(0).alloc(1).is_err());
}

#[test]
fn sizes_and_alignments_use_all_64_bits() {
    let mut space = RangeAllocator::new(u64::MAX);
    let mut next = 0;
    for size in [(1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32, (1 << 32) + 1] {
        let block = space.alloc(size).unwrap();
        assert_eq!((block.offset(), space.size_of(block)), (next, Ok(size)));
        next += size;
    }
    let last = space.alloc_aligned(u64::MAX >> 1, 1 << 63).unwrap();
    assert_eq!(last.offset(), 1 << 63);
    space.free_range(0, next).unwrap();
    space.free(last).unwrap();
    assert_eq!(space.alloc(u64::MAX).unwrap().offset(), 0);
}

#[test]
fn holds_a_million_blocks_and_merges_them_all() {
    const COUNT: u64 = 1 << 20;
    let mut space = RangeAllocator::new(COUNT);
    let blocks: Vec<_> = (0..COUNT).map(|_| space.alloc(1).unwrap()).collect();
    for first in [0, 1] {
        blocks.iter().skip(first).step_by(2).for_each(|&block| space.free(block).unwrap());
    }
    assert_eq!(space.alloc(COUNT).unwrap().offset(), 0);
}

#[test]
fn a_moving_realloc_keeps_the_old_block() {
    let mut space = RangeAllocator::new(100);
    let block = space.alloc(10).unwrap();
    assert_eq!(space.realloc(block, 20, 1), Ok(Realloc::InPlace));
    space.alloc(10).unwrap();
    let Ok(Realloc::Moved(new)) = space.realloc(block, 30, 1) else { panic!("it cannot stay") };
    assert_eq!((new.offset(), space.size_of(block)), (30, Ok(20)));
}

#[test]
fn the_halves_of_a_split_block_are_freed_apart() {
    let mut space = RangeAllocator::new(100);
    let head = space.alloc(100).unwrap();
    assert!(space.split_off(head, 0).is_err() && space.split_off(head, 100).is_err());
    let tail = space.split_off(head, 30).unwrap();
    space.free(head).unwrap();
    assert_eq!((tail.offset(), space.size_of(tail), space.allocated()), (30, Ok(70), 70));
}
