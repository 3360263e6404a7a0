//! Bad input gets its own error, and leaves the allocator usable.

use moorage_range::{Error, RangeAllocator};

#[test]
fn a_freed_handle_cannot_free_the_next_owner() {
    let mut space = RangeAllocator::new(64);
    let old = space.alloc(64).unwrap();
    space.free(old).unwrap();
    assert_eq!(space.free(old), Err(Error::Stale { offset: 0 }));
    let new = space.alloc(64).unwrap();
    assert_eq!(space.free(old), Err(Error::Stale { offset: 0 }));
    assert_eq!(space.resize(old, 1), Err(Error::Stale { offset: 0 }));
    assert_eq!(space.size_of(new), Ok(64));
}

#[test]
fn another_allocators_handle_is_refused() {
    let (mut ours, mut theirs) = (RangeAllocator::new(64), RangeAllocator::new(64));
    let (own, foreign) = (ours.alloc(8).unwrap(), theirs.alloc(8).unwrap());
    assert_eq!(ours.free(foreign), Err(Error::Foreign));
    assert_eq!(ours.free(own), Ok(()));
}

#[test]
fn misuse_and_exhaustion_have_different_errors() {
    let mut space = RangeAllocator::new(1024);
    let block = space.alloc(100).unwrap();
    assert_eq!(space.alloc(0), Err(Error::ZeroSize));
    assert_eq!(space.alloc_aligned(0, 64), Err(Error::ZeroSize));
    assert_eq!(space.resize(block, 0), Err(Error::ZeroSize));
    for alignment in [0, 24] {
        assert_eq!(space.alloc_aligned(8, alignment), Err(Error::Alignment(alignment)));
        assert_eq!(space.realloc(block, 8, alignment), Err(Error::Alignment(alignment)));
    }
    for (size, alignment) in [(925, 1), (-50_i64 as u64, 1), (u64::MAX, 4096), (1, 1 << 63)] {
        assert_eq!(space.alloc_aligned(size, alignment), Err(Error::Exhausted { size, alignment }));
    }
    assert_eq!(space.free_range(9, u64::MAX), Err(Error::Overflow { offset: 9, size: u64::MAX }));
    assert_eq!(space.free_at(50), Err(Error::NotAllocated { offset: 50 }));
    assert_eq!(space.set_limit(99), Err(Error::Occupied { offset: 99, size: 1 }));
    assert_eq!(space.add_span(1000, 100), Err(Error::Occupied { offset: 1000, size: 100 }));
    assert_eq!(space.alloc(924).unwrap().offset(), 100);
}

#[test]
fn the_limit_cannot_grow_into_a_span() {
    let mut space = RangeAllocator::new(10);
    space.add_span(20, 10).unwrap();
    assert_eq!(space.set_limit(21), Err(Error::Occupied { offset: 0, size: 21 }));
    assert_eq!(space.set_limit(20), Ok(()));
    assert_eq!(space.alloc(21), Err(Error::Exhausted { size: 21, alignment: 1 }));
}
