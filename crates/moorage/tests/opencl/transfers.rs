//! Fills and copies.

use moorage::Kind;
use moorage::memory::{Chunk, Span};
use moorage::stream::Queue;

use crate::layer::{self, with_layer};
use crate::raw::Gate;
use crate::support::*;

const LEN: usize = 64 << 10;

/// Calls `test` with `LEN` bytes of host memory, and then of each kind of SVM.
fn in_each_memory(mut test: impl FnMut(Span)) {
    let mut host = vec![0u8; LEN];
    test(Span::host(&raw mut host[..]));
    for kind in KINDS {
        test(Chunk::new(device().source(kind).unwrap(), LEN, 128).unwrap().span());
    }
}

fn pattern() -> Vec<u8> {
    (0..LEN).map(|index| (index % 251) as u8).collect()
}

fn fill_parts_of_each_memory() {
    let stream = device().stream().unwrap();
    let parts = [(0, LEN), (0, 1), (1, 4096), (2, 6), (64, 4097), (128, 12_288), (3, LEN - 4)];
    in_each_memory(|span| {
        for ((offset, len), value) in parts.into_iter().zip([0, 255, 1, 2, 3, 4, 5]) {
            let mut expected = pattern();
            upload(&stream, span, &expected);
            // SAFETY: the span outlives the download, which waits for the fill.
            unsafe { queue(&stream).fill(span.part(offset, len).unwrap(), value) }.unwrap();
            expected[offset..][..len].fill(value);
            assert!(download(&stream, span) == expected, "{len} at {offset} of {span:?}");
        }
    });
}

#[test]
#[ignore = "needs PoCL"]
fn a_fill_sets_its_span_and_no_more() {
    fill_parts_of_each_memory();
}

#[test]
#[ignore = "needs PoCL"]
fn host_memory_is_filled_where_the_driver_fills_only_svm() {
    with_layer(|| {
        let _stream = device().stream().unwrap();
        assert_eq!(layer::count("queues"), 1, "the layer is not in use");
        fill_parts_of_each_memory();
    });
}

#[test]
#[ignore = "needs PoCL"]
fn a_copy_moves_its_span_between_any_two_memories() {
    let stream = device().stream().unwrap();
    in_each_memory(|source| {
        upload(&stream, source, &pattern());
        in_each_memory(|target| {
            upload(&stream, target, &[0xff; LEN]);
            let (to, from) = (target.part(7, 9001).unwrap(), source.part(130, 9001).unwrap());
            // SAFETY: the spans are apart and outlive the download, which waits for the copy.
            unsafe { queue(&stream).copy(to, from) }.unwrap();
            let mut expected = vec![0xff; LEN];
            expected[7..][..9001].copy_from_slice(&pattern()[130..][..9001]);
            assert!(download(&stream, target) == expected, "{source:?} to {target:?}");
        });
    });
}

#[test]
#[ignore = "needs PoCL"]
fn fills_and_copies_wait_their_turn_and_the_caller_does_not() {
    let device = device();
    let (held, observer) = (device.stream().unwrap(), device.stream().unwrap());
    in_each_memory(|span| {
        upload(&held, span, &[1; LEN]);
        let [low, high] = [0, LEN / 2].map(|offset| span.part(offset, LEN / 2).unwrap());
        let gate = Gate::hold(&device, &held);
        // SAFETY: the halves are apart and outlive the last download, which waits for this work.
        unsafe { queue(&held).fill(low, 2).and(queue(&held).copy(high, low)) }.unwrap();
        assert_eq!(held.fence().unwrap().wait_timeout(A_WHILE), Ok(false));
        assert!(download(&observer, span) == [1; LEN]);
        drop(gate);
        assert!(download(&held, span) == [2; LEN]);
    });
}

#[test]
#[ignore = "needs PoCL"]
fn fills_copies_and_markers_are_flushed() {
    with_layer(|| {
        let (stream, a, b) =
            (device().stream().unwrap(), chunk(Kind::Device, 1), chunk(Kind::Pinned, 1));
        // SAFETY: the chunks outlive the wait below.
        unsafe { queue(&stream).fill(a.span(), 1) }.unwrap();
        assert_eq!(layer::count("unflushed"), 0);
        // SAFETY: as above.
        unsafe { queue(&stream).copy(b.span(), a.span()) }.unwrap();
        assert_eq!(layer::count("unflushed"), 0);
        let event = queue(&stream).record().unwrap();
        assert_eq!((layer::count("unflushed"), layer::count("events")), (0, 1));
        assert_eq!(event.wait(None), Ok(true));
    });
}
