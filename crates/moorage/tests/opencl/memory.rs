//! Allocating shared virtual memory.

use std::slice;

use moorage::memory::Chunk;
use moorage::stream::Queue;
use moorage::{ByteSize, Error, Kind, Pool};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::layer::{self, with_layer};
use crate::support::*;

#[test]
#[ignore = "needs PoCL"]
fn sources_grow_by_segments_and_know_their_kind() {
    let device = device();
    for kind in KINDS {
        let source = device.source(kind).unwrap();
        assert_eq!(source.memory_type().to_string(), format!("opencl:0 {kind}"));
        assert_eq!(source.capacity(), Some(device.total_memory()));
        assert_eq!(source.page_size(), None);
    }
    assert!(matches!(device.source(Kind::Host), Err(Error::Unsupported(_))));
}

fn allocate_at_every_alignment() {
    let stream = device().stream().unwrap();
    for (kind, shift) in KINDS.into_iter().flat_map(|kind| (0..=22).map(move |n| (kind, n))) {
        let chunk = Chunk::new(device().source(kind).unwrap(), 8192, 1 << shift).unwrap();
        assert!(chunk.span().address.0.is_multiple_of(1 << shift), "{chunk:?} at 2^{shift}");
        // SAFETY: the chunk outlives the download, which waits for the fill.
        unsafe { queue(&stream).fill(chunk.span(), shift) }.unwrap();
        assert_eq!(download(&stream, chunk.span()), [shift; 8192]);
    }
}

#[test]
#[ignore = "needs PoCL"]
fn any_alignment_is_met() {
    allocate_at_every_alignment();
}

#[test]
#[ignore = "needs PoCL"]
fn aligned_memory_stays_inside_its_allocation_and_all_is_freed() {
    with_layer(|| {
        let _first = chunk(Kind::Device, 1);
        allocate_at_every_alignment();
        assert_eq!(layer::count("allocations"), 1);
    });
}

#[test]
#[ignore = "needs PoCL"]
fn memory_that_the_cpu_reaches_is_zeroed_and_the_rest_is_untouched() {
    with_layer(|| {
        for kind in [Kind::Managed, Kind::Pinned] {
            let chunk = Chunk::new(device().source(kind).unwrap(), 8192, 4096).unwrap();
            // SAFETY: the CPU reaches this kind, and no stream uses the chunk.
            let bytes = unsafe { slice::from_raw_parts(chunk.span().address.as_ptr::<u8>(), 8192) };
            assert_eq!(bytes, [0; 8192]);
        }
        let dirty = chunk(Kind::Device, 4096);
        assert_eq!(download(&device().stream().unwrap(), dirty.span()), [0xa5; 4096]);
    });
}

#[test]
#[ignore = "needs PoCL"]
fn nothing_stands_in_for_fine_grained_memory() {
    with_layer(|| {
        layer::set("hidden_svm_bits", !1);
        for kind in [Kind::Managed, Kind::Pinned] {
            let error = device().source(kind).unwrap_err();
            assert!(matches!(error, Error::Unsupported(_)));
            assert_says(error, &format!("no fine-grained shared virtual memory, so no {kind}"));
        }
        assert_eq!(chunk(Kind::Device, 1).span().len, 4096);
    });
}

#[test]
#[ignore = "needs PoCL"]
fn more_than_the_largest_allocation_is_exhaustion() {
    with_layer(|| {
        const LARGEST: usize = 1 << 20;
        layer::set("largest_allocation", LARGEST as i64);
        let source = device().source(Kind::Device).unwrap();
        Chunk::new(source.clone(), LARGEST, 128).unwrap();
        for (size, alignment) in [(LARGEST + 1, 1), (LARGEST, 256), (usize::MAX, 1), (1, 1 << 63)] {
            let error = source.allocate(size, alignment).unwrap_err();
            assert!(error.is_exhaustion());
            assert_says(&error, "largest allocation of opencl:0");
            assert_says(&error, "(1048576 bytes)");
        }
        assert_eq!(source.allocate(1, 3).unwrap_err(), Error::Alignment(3));
        assert_says(source.allocate(0, 1).unwrap_err(), "cannot be empty");
        assert_eq!(layer::count("allocations"), 0);
    });
}

#[test]
#[ignore = "needs PoCL"]
fn running_out_is_exhaustion_and_giving_back_cures_it() {
    alone(&[], || {
        const SIZE: usize = 128 << 20;
        let source = device().source(Kind::Device).unwrap();
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: usize = statm.split(' ').next().unwrap().parse().unwrap();
        let current = Some((pages * rustix::param::page_size() + 8 * SIZE) as u64);
        setrlimit(Resource::As, Rlimit { current, ..getrlimit(Resource::As) }).unwrap();

        let mut held = Vec::new();
        let error = loop {
            match Chunk::new(source.clone(), SIZE, 1) {
                Ok(chunk) => held.push(chunk),
                Err(error) => break error,
            }
        };
        assert!(error.is_exhaustion(), "{error:?}");
        held.clear();
        Chunk::new(source, SIZE, 1).unwrap();
    });
}

#[test]
#[ignore = "needs PoCL"]
fn a_pool_keeps_its_segments_within_the_largest_allocation() {
    with_layer(|| {
        const LARGEST: usize = 1 << 20;
        layer::set("largest_allocation", LARGEST as i64);
        let builder = Pool::builder(device().source(Kind::Device).unwrap());
        let pool = builder.step(ByteSize(4 * LARGEST)).build().unwrap();
        let _held = [1, LARGEST / 2].map(|len| pool.alloc(len).unwrap());
        assert_says(pool.alloc(LARGEST + 1).unwrap_err(), "largest allocation of opencl:0");
    });
}
