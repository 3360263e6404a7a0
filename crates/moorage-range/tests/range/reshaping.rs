//! The calls with which an owner moves memory in and out of an allocator.

use moorage_range::{Block, Error, Hole, RangeAllocator};

fn extents(holes: impl IntoIterator<Item = Hole>) -> Vec<(u64, u64)> {
    holes.into_iter().map(|hole| (hole.offset, hole.size)).collect()
}

fn blocks<const N: usize>(space: &mut RangeAllocator, sizes: [u64; N]) -> [Block; N] {
    sizes.map(|size| space.alloc(size).unwrap())
}

/// A full allocator, but for holes of these sizes that were freed in this order.
fn with_holes(sizes: impl IntoIterator<Item = u64>) -> RangeAllocator {
    let mut space = RangeAllocator::new(u64::MAX);
    let holes: Vec<_> = sizes.into_iter().map(|size| blocks(&mut space, [size, 1])[0]).collect();
    space.set_limit(space.top().offset).unwrap();
    holes.into_iter().for_each(|block| space.free(block).unwrap());
    space
}

#[test]
fn a_quick_allocation_looks_at_a_few_near_fits_and_not_at_all() {
    for (near_fits, found) in [(20, true), (1000, false)] {
        let mut space = with_holes([4100].into_iter().chain(vec![4097; near_fits]));
        assert_eq!(space.alloc_quick(4100, 1).is_ok(), found);
        assert_eq!(space.alloc(4100).is_ok(), !found);
    }
}

#[test]
fn holes_come_from_the_largest_down_whatever_their_alignment() {
    let sizes = [70, 1 << 40, 3, 5000, 64, 1, 1 << 20];
    let mut space = with_holes(sizes);
    assert!(space.alloc_aligned(1 << 50, 4096).is_err());
    let listed: Vec<_> = space.largest_holes().map(|hole| hole.size).collect();
    assert_eq!(listed, [1 << 40, 1 << 20, 5000, 70, 64, 3, 1]);
}

#[test]
fn a_freed_block_tells_its_hole_and_a_live_one_its_neighbours() -> Result<(), Error> {
    let mut space = RangeAllocator::new(100);
    let [a, b, c, d, e] = blocks(&mut space, [10; 5]);
    assert_eq!(extents([space.free_to_hole(a)?, space.free_to_hole(b)?]), [(0, 10), (0, 20)]);
    assert_eq!(extents([space.free_to_hole(d)?]), [(30, 10)]);
    assert_eq!(extents(space.holes_beside(c)?.into_iter().flatten()), [(0, 20), (30, 10)]);
    assert_eq!(extents([space.free_to_hole(e)?]), [(30, 70)]);
    let all = space.free_to_hole(c)?;
    assert_eq!(space.alloc_in(all, 0, 100)?.offset(), 0);
    assert_eq!(space.free_to_hole(c), Err(Error::Stale { offset: 20 }));
    Ok(())
}

#[test]
fn only_neighbours_join() -> Result<(), Error> {
    let mut space = RangeAllocator::new(30);
    let [a, b, c] = blocks(&mut space, [10; 3]);
    assert!(space.join(a, c).is_err() && space.join(b, a).is_err());
    assert_eq!(space.size_at(10)?, 10);
    space.join(a, b)?;
    assert!(space.size_of(a)? == 20 && space.free(b).is_err() && space.size_at(10).is_err());
    space.free(a).and(space.free(c))?;
    assert_eq!(extents(space.holes()), [(0, 30)]);
    Ok(())
}

#[test]
fn a_moved_main_range_stays_as_a_span() -> Result<(), Error> {
    for used in [60, 100] {
        let mut space = RangeAllocator::over(1000..1100);
        let [old] = blocks(&mut space, [used]);
        space.move_main(900)?;
        assert!(space.set_limit(1001).is_err());
        space.set_limit(1000)?;
        let whole = space.free_to_hole(old)?;
        assert_eq!(extents(space.holes()), [(1000, 100), (900, 100)]);
        assert!(space.alloc(101).is_err());
        space.remove_span(whole)?;
    }
    Ok(())
}

#[test]
fn a_hole_that_is_cut_out_leaves_two_spans() -> Result<(), Error> {
    let mut space = RangeAllocator::new(0);
    space.add_span(100, 30)?;
    let [low, middle, high] = blocks(&mut space, [10; 3]);
    let hole = space.free_to_hole(middle)?;
    space.cut_out(hole)?;
    assert!(space.cut_out(hole).is_err() && space.alloc(1).is_err());
    space.add_span(110, 10)?;
    for side in [low, high] {
        let hole = space.free_to_hole(side)?;
        space.remove_span(hole)?;
    }
    assert_eq!(extents(space.holes()), [(110, 10)]);

    let mut main = RangeAllocator::new(30);
    let [first, _] = blocks(&mut main, [10; 2]);
    let hole = main.free_to_hole(first)?;
    assert!(main.cut_out(hole).is_err() && main.cut_out(main.top()).is_err());
    Ok(())
}
