//! Dma-bufs, and where in them a span lies.

use std::fs::File;
use std::os::unix::fs::FileExt;

use moorage::memory::{Chunk, Span};
use moorage::{Address, Kind, MemoryType};
use moorage_doubles::Double::{Cuda, Hip5, Hip6, Hip7};
use rustix::param::page_size;

use crate::child::{on, on_all};
use crate::pages::{MAPPING, reserve};
use crate::rig::{Rig, ok};
use crate::{MIB, PAGE, assert_says};

/// Checks that a card which is given the span's dma-buf and offset would see the span's bytes.
#[track_caller]
fn assert_exports(rig: &Rig, span: Span) {
    rig.fill(0, span, 0x5A);
    rig.synchronize(0);
    let dma_buf = rig.gpu.inspector().dma_buf_around(span).unwrap();
    let mut seen = vec![0; span.len];
    File::from(dma_buf.file).read_exact_at(&mut seen, dma_buf.offset as u64).unwrap();
    assert!(seen == vec![0x5A; span.len]);
}

fn device_span(rig: &Rig, address: Address, len: usize) -> Span {
    Span { address, len, memory: MemoryType::from(&rig.gpu) }
}

#[test]
fn a_dma_buf_covers_whole_pages_of_device_memory() {
    on_all(|rig| {
        let (chunk, inspector) = (rig.chunk(Kind::Device, PAGE), rig.gpu.inspector());
        let span = chunk.span().part(0, 100).unwrap();
        if rig.double == Hip5 {
            return assert_says(inspector.dma_buf(span), "no dma-buf support under ROCm 5.7");
        }
        let size = File::from(inspector.dma_buf(span).unwrap()).metadata().unwrap().len();
        assert_eq!(size as usize, if rig.is_cuda() { page_size() } else { PAGE });
        assert_says(inspector.dma_buf(span.part(1, 9).unwrap()), "start no page");
        assert_says(inspector.dma_buf(Span::host(&[0u8; 8])), "no dma-buf for host memory");
    });
}

#[test]
fn a_span_inside_an_allocation_is_found_at_its_offset() {
    on(MAPPING, &[], |rig| {
        let chunk = rig.chunk(Kind::Device, 2 * PAGE);
        let inner = chunk.span().part(MIB, page_size()).unwrap();
        assert_exports(rig, inner);
        match rig.is_cuda() {
            true => drop(rig.gpu.inspector().dma_buf(inner).unwrap()),
            false => assert_says(rig.gpu.inspector().dma_buf(inner), "use `dma_buf_around`"),
        }
    });
}

#[test]
fn a_padded_segment_is_found_at_its_offset() {
    on(MAPPING, &[("MOORAGE_DOUBLE_MISALIGN", "1")], |rig| {
        let chunk = Chunk::new(rig.gpu.source(Kind::Device).unwrap(), PAGE, 4 * PAGE).unwrap();
        assert_exports(rig, chunk.span());
    });
}

#[test]
fn a_small_allocation_is_found_among_its_neighbours() {
    on(MAPPING, &[], |rig| {
        let mut start = 0usize;
        rig.with(&rig.gpu, || ok!(rig, cuMemAlloc_v2 | hipMalloc(&raw mut start, 4 * page_size())));
        let first_page = Address(start.next_multiple_of(page_size()));
        assert_exports(rig, device_span(rig, first_page, page_size()));
        rig.with(&rig.gpu, || ok!(rig, cuMemFree_v2 | hipFree(start)));
    });
}

#[test]
fn only_cuda_exports_several_mappings_and_no_export_keeps_memory() {
    on(MAPPING, &[], |rig| {
        let range = reserve(rig, 2);
        // SAFETY: the pages are in the range, and empty.
        unsafe { range.commit(0, 2 * PAGE) }.unwrap();
        assert_exports(rig, device_span(rig, range.address().offset(PAGE + MIB), MIB));
        let across = device_span(rig, range.address().offset(MIB), PAGE);
        match rig.is_cuda() {
            true => assert_exports(rig, across),
            false => assert_says(rig.gpu.inspector().dma_buf_around(across), "Growth::Segments"),
        }
        drop(range);
        assert_eq!(rig.used(&rig.gpu), 0);
    });
}

#[test]
fn an_open_dma_buf_keeps_the_pages_under_it() {
    on(&[Cuda], &[], |rig| {
        let range = reserve(rig, 3);
        // SAFETY: the pages are in the range, and empty.
        unsafe { range.commit(0, 3 * PAGE) }.unwrap();
        let span = device_span(rig, range.address().offset(MIB), PAGE);
        let dma_buf = rig.gpu.inspector().dma_buf(span).unwrap();
        drop(range);
        assert_eq!(rig.used(&rig.gpu), 2 * PAGE);
        drop(dma_buf);
        assert_eq!(rig.used(&rig.gpu), 0);
    });
}

#[test]
fn only_the_pcie_inspector_asks_for_a_mapping_through_pcie() {
    on(&[Cuda], &[], |rig| {
        let chunk = rig.chunk(Kind::Device, PAGE);
        rig.gpu.inspector().dma_buf_around(chunk.span()).unwrap();
        assert_eq!(rig.calls(c"through PCIe"), 0);
        rig.gpu.pcie_inspector().unwrap().dma_buf_around(chunk.span()).unwrap();
        assert_eq!(rig.calls(c"through PCIe"), 1);
    });
}

#[test]
fn an_older_cuda_has_no_mapping_through_pcie() {
    on(&[Cuda], &[("MOORAGE_DOUBLE_VERSION", "12.6")], |rig| {
        assert_says(rig.gpu.pcie_inspector(), "CUDA 12.6 cannot map a dma-buf of cuda:0");
    });
}

#[test]
fn hip_has_no_mapping_through_pcie() {
    on(&[Hip6, Hip7], &[], |rig| assert_says(rig.gpu.pcie_inspector(), "use `inspector`"));
}
