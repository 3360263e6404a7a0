//! Pages for NCCL, looked at through the calls that NCCL makes of a buffer.

use moorage::backend::gpu::Variant;
use moorage::pool::{Contents, Growth, PoolBuilder};
use moorage::{Buffer, ByteSize, Kind, Pool};
use moorage_doubles::Double::{Cuda, Hip5, Hip6, Hip7};

use crate::child::on;
use crate::quirks::{QUIRKS, VERSION};
use crate::registered_pages::{key_span, with_card};
use crate::rig::{OUT_OF_MEMORY, Rig, ok};
use crate::{MIB, PAGE, assert_says};

const FILE: u32 = 1;
const FABRIC: u32 = 8;
const NOT_SUPPORTED: u32 = 801;

/// `CUmemAllocationProp`.
#[derive(Debug, Default, PartialEq)]
#[repr(C)]
struct Properties {
    sort: u32,
    handle_types: u32,
    location: [u32; 2],
    windows: usize,
    compression: u8,
    rdma: u8,
    reserved: [u8; 6],
}

/// What `ncclMemAlloc` asks for on GPU 0.
fn wanted(handle_types: u32) -> Properties {
    Properties { sort: 1, handle_types, location: [1, 0], rdma: 1, ..Properties::default() }
}

fn for_nccl(rig: &Rig) -> PoolBuilder {
    Pool::builder(rig.gpu.source(Kind::Device).unwrap()).for_nccl()
}

/// The start and length of each handle under a buffer, all of which must have these handle types.
fn handles_under(rig: &Rig, buffer: &Buffer, handle_types: u32) -> Vec<(usize, usize)> {
    let (mut at, mut found) = (buffer.address().0, Vec::new());
    while at < buffer.address().0 + buffer.len() {
        let (mut start, mut len, mut handle) = (0usize, 0usize, 0usize);
        let mut properties = Properties::default();
        rig.with(&rig.gpu, || ok!(rig, cuMemGetAddressRange_v2(&raw mut start, &raw mut len, at)));
        ok!(rig, cuMemRetainAllocationHandle(&raw mut handle, at));
        ok!(rig, cuMemGetAllocationPropertiesFromHandle(&raw mut properties, handle));
        ok!(rig, cuMemRelease(handle));
        assert_eq!(properties, wanted(handle_types));
        found.push((start, len));
        at = start + len;
    }
    found
}

/// Checks NCCL's conditions on buffers of several sizes, and returns the recommended granularity.
fn assert_accepted(rig: &Rig, handle_types: u32) -> usize {
    let (mut recommended, properties) = (0usize, wanted(handle_types));
    ok!(rig, cuMemGetAllocationGranularity(&raw mut recommended, &properties, 1u32));
    let pool = for_nccl(rig).build().unwrap();
    let buffers = [100, 3 * MIB, 100 * MIB, 4096, 21 * MIB].map(|len| pool.alloc(len).unwrap());
    let mut spans = Vec::new();
    for buffer in &buffers {
        assert!(buffer.address().0.is_multiple_of(recommended));
        for (start, len) in handles_under(rig, buffer, handle_types) {
            assert!((start | len).is_multiple_of(recommended), "{len} bytes at {start:#x}");
        }
        rig.assert_usable(buffer.address(), 100);
        spans.push((buffer.address().0, buffer.len().next_multiple_of(recommended)));
    }
    // NCCL rounds a buffer's size up, and must not meet another buffer there.
    spans.sort_unstable();
    assert!(spans.windows(2).all(|it| it[0].0 + it[0].1 <= it[1].0));
    recommended
}

#[test]
fn pages_have_both_handle_types() {
    on(&[Cuda], &[], |rig| assert_eq!(assert_accepted(rig, FILE | FABRIC), PAGE));
}

#[test]
fn pages_have_the_recommended_granularity() {
    on(&[Cuda], &[(QUIRKS, "coarse")], |rig| {
        assert_eq!(assert_accepted(rig, FILE | FABRIC), 4 * PAGE);
        let plain = rig.gpu.source(Kind::Device).unwrap();
        let shared = plain.for_nccl().unwrap().shareable().unwrap();
        assert_eq!([plain.page_size(), shared.page_size()], [Some(PAGE), Some(4 * PAGE)]);
    });
}

#[test]
fn a_device_without_a_fabric_is_asked_for_none() {
    on(&[Cuda], &[(QUIRKS, "no-fabric")], |rig| assert_eq!(assert_accepted(rig, FILE), PAGE));
}

#[test]
fn a_driver_from_before_fabrics_is_asked_for_none() {
    on(&[Cuda], &[(VERSION, "12.2")], |rig| assert_eq!(assert_accepted(rig, FILE), PAGE));
}

#[test]
fn a_fabric_that_is_not_permitted_is_asked_for_once() {
    on(&[Cuda], &[(QUIRKS, "no-imex")], |rig| {
        assert_accepted(rig, FILE);
        assert_eq!(rig.calls(c"MemCreate"), rig.calls(c"MemMap") + 1);
    });
}

#[test]
fn only_a_refusal_gives_up_the_fabric() {
    on(&[Cuda], &[], |rig| {
        for (status, handle_types) in [(OUT_OF_MEMORY, FILE | FABRIC), (NOT_SUPPORTED, FILE)] {
            rig.fail(c"MemCreate", 0, status);
            assert_accepted(rig, handle_types);
        }
    });
}

#[test]
fn a_buffer_starts_a_handle_and_shares_none() {
    on(&[Cuda], &[], |rig| {
        let step = 16 * PAGE;
        let pool = for_nccl(rig).step(ByteSize(step)).build().unwrap();
        drop(pool.alloc(200 * MIB).unwrap());
        let buffers = [MIB, step, 40 * MIB].map(|len| pool.alloc(len).unwrap());
        for buffer in &buffers {
            let starts = (buffer.address().0..).step_by(step).take(buffer.len().div_ceil(step));
            let expected: Vec<_> = starts.map(|start| (start, step)).collect();
            assert_eq!(handles_under(rig, buffer, FILE | FABRIC), expected);
        }
    });
}

/// UCX's keys cover only their first handle.
#[test]
fn a_key_that_may_not_overlap_covers_one_handle_before_and_after_a_sleep() {
    on(&[Cuda], &[(QUIRKS, "coarse")], |rig| {
        let pool = with_card(rig, false).for_nccl().limit(ByteSize::mib(256)).build().unwrap();
        let buffers = [100, 9 * MIB, 100 * MIB].map(|len| pool.alloc(len).unwrap());
        for _ in 0..2 {
            for buffer in &buffers {
                let key = key_span(buffer);
                assert_eq!(handles_under(rig, buffer, FILE | FABRIC), [(key.address.0, key.len)]);
                assert!((buffer.address().0 | key.len).is_multiple_of(4 * PAGE));
            }
            pool.suspend(Contents::Discard).unwrap();
            assert_eq!(rig.used(&rig.gpu), 0);
            pool.resume().unwrap();
        }
    });
}

#[test]
fn buffers_share_no_handle_under_keys_that_overlap_or_after_a_sleep() {
    on(&[Cuda], &[(QUIRKS, "coarse")], |rig| {
        let page = 4 * PAGE;
        let pool = with_card(rig, true).for_nccl().limit(ByteSize(5 * page)).build().unwrap();
        let buffers = [100, 4096, 2 * page + 1].map(|len| pool.alloc(len).unwrap());
        assert!(pool.alloc(1).unwrap_err().is_exhaustion());
        pool.suspend(Contents::Discard).unwrap();
        pool.resume().unwrap();
        for buffer in &buffers {
            let starts = (buffer.address().0..).step_by(page).take(buffer.len().div_ceil(page));
            let expected: Vec<_> = starts.map(|start| (start, page)).collect();
            assert_eq!(handles_under(rig, buffer, FILE | FABRIC), expected);
        }
    });
}

#[test]
fn other_memory_and_other_growth_are_refused() {
    on(&[Cuda], &[], |rig| {
        assert_says(for_nccl(rig).growth(Growth::Segments).build(), "only by pages");
        for source in [rig.gpu.source(Kind::Pinned), rig.gpu.variant(Variant::DriverPool)] {
            assert_says(Pool::builder(source.unwrap()).for_nccl().build(), "only plain device");
        }
    });
}

#[test]
fn a_device_that_exports_no_pages_says_so() {
    on(&[Cuda], &[(QUIRKS, "broken-files")], |rig| {
        assert_says(for_nccl(rig).build(), "cuda:0 has no pages for NCCL: a trial");
    });
}

#[test]
fn hip_says_why_not() {
    on(&[Hip5, Hip6, Hip7], &[], |rig| assert_says(for_nccl(rig).build(), "leave out `for_nccl`"));
}
