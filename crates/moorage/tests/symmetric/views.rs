//! The view with which a kernel finds a peer's copy.

use moorage::ByteSize;
use moorage::symmetric::SymmetricHeap;

use crate::support::*;

fn check_view(heap: &mut SymmetricHeap) {
    let (first, early) = (heap.malloc::<u8>(100).unwrap(), heap.kernel_view().unwrap());
    heap.grow(ByteSize(2 * SEGMENT)).unwrap();
    let (second, view) = (heap.malloc::<u8>(2 * SEGMENT).unwrap(), heap.kernel_view().unwrap());
    let own = |part| heap.ptr(part, heap.rank()).unwrap().unwrap();
    for part in [first, first.view(99..).unwrap(), second.view(2 * SEGMENT - 1..).unwrap()] {
        for rank in 0..heap.ranks() {
            assert_eq!(view.ptr(own(part), rank), heap.ptr(part, rank).unwrap());
        }
        assert_eq!([heap.ranks(), usize::MAX].map(|rank| view.ptr(own(part), rank)), [None; 2]);
    }
    assert_eq!(early.ptr(own(second), heap.rank()), None);
    assert_eq!(view.ptr(&raw const view, heap.rank()), None);
}

#[test]
fn a_view_agrees_with_ptr_in_every_segment() {
    on_every_carrier(check_view);
}

#[test]
fn parts_at_no_fixed_stride_are_listed_for_as_long_as_there_is_room() {
    // So many ranks of one process reach each other at their own addresses.
    with_heaps(65, |heap| {
        let word = heap.malloc::<u32>(1).unwrap();
        let (view, own) =
            (heap.kernel_view().unwrap(), heap.ptr(word, heap.rank()).unwrap().unwrap());
        assert!((0..65).all(|rank| view.ptr(own, rank) == heap.ptr(word, rank).unwrap()));
        heap.grow(ByteSize(1)).unwrap();
        assert_fails(heap.kernel_view(), "128 scattered parts");
    });
    with_heaps(1, |heap| {
        (0..16).for_each(|_| heap.grow(ByteSize(1)).unwrap());
        assert_fails(heap.kernel_view(), "16 segments");
    });
}
