//! What a shareable source exports, and what an importer makes of it, within one process.

use std::fs::File;
use std::sync::Arc;

use moorage::backend::gpu::Variant;
use moorage::memory::{Chunk, Export, ExportedPart, Mapped, Reservation, Source, Span};
use moorage::{Kind, Result};
use moorage_doubles::Double::{self, Cuda, Hip5};

use crate::child::{on, on_all};
use crate::pages::MAPPING;
use crate::quirks::QUIRKS;
use crate::rig::{ILLEGAL_ADDRESS, Rig};
use crate::{MIB, PAGE, assert_says};

fn shareable(rig: &Rig) -> Arc<dyn Source> {
    rig.gpu.source(Kind::Device).unwrap().shareable().unwrap()
}

/// A range whose first four pages are committed, on CUDA with the middle two as one, and filled with 7.
fn four_pages(rig: &Rig, source: &dyn Source) -> (Box<dyn Reservation>, Span) {
    let range = source.reserve(8 * PAGE, PAGE).unwrap();
    // SAFETY: the pages are in the range, and empty.
    unsafe { range.commit_pieces(0, &[PAGE, 2 * PAGE, PAGE]) }.unwrap();
    let span = Span { address: range.address(), len: 4 * PAGE, memory: source.memory_type() };
    rig.fill(0, span, 7);
    rig.synchronize(0);
    (range, span)
}

fn export(source: &dyn Source, span: Span) -> Result<Vec<ExportedPart>> {
    // SAFETY: each test keeps the span, or has it refused.
    unsafe { source.export(span) }
}

fn import(rig: &Rig, parts: Vec<ExportedPart>, writable: bool) -> Result<Box<dyn Mapped>> {
    // SAFETY: the parts are exported ones, or are refused by the backend or by the double.
    unsafe { rig.gpu.source(Kind::Device)?.import(parts, writable) }
}

#[test]
fn a_span_has_one_part_for_each_handle_under_it() {
    on(MAPPING, &[], |rig| {
        let source = shareable(rig);
        let [_first, (_range, all), _last] = [(); 3].map(|()| four_pages(rig, &*source));
        let span = all.part(MIB, 3 * PAGE).unwrap();
        let parts = export(&*source, span).unwrap();
        let shapes: Vec<_> = parts.iter().map(|it| [it.object_len, it.offset, it.len]).collect();
        let middle = if rig.is_cuda() { vec![2 * PAGE] } else { vec![PAGE; 2] };
        let middle = middle.into_iter().map(|len| [len, 0, len]).collect();
        assert_eq!(shapes, [vec![[PAGE, MIB, MIB]], middle, vec![[PAGE, 0, MIB]]].concat());

        let mapped = import(rig, parts, true).unwrap();
        assert_eq!(rig.value(mapped.address(), span.len), 7);
        rig.assert_usable(mapped.address(), span.len);
        assert_eq!(rig.value(span.address, span.len), 0x3C);
        assert_eq!(
            [all.address, span.address.offset(span.len)].map(|at| rig.value(at, MIB)),
            [7; 2]
        );
    });
}

#[test]
fn pages_that_are_not_writable_are_mapped_for_reading() {
    on(MAPPING, &[], |rig| {
        let source = shareable(rig);
        let (_range, span) = four_pages(rig, &*source);
        let mapped = import(rig, export(&*source, span).unwrap(), false).unwrap();
        assert_ne!(rig.try_fill(0, mapped.address().offset(3 * PAGE), 1, 0), 0);
        assert_eq!(rig.value(mapped.address(), span.len), 7);
    });
}

#[test]
fn an_import_keeps_its_pages_until_it_is_dropped() {
    on(MAPPING, &[], |rig| {
        let source = shareable(rig);
        let (range, all) = four_pages(rig, &*source);
        let mapped = import(rig, export(&*source, all.part(9, 1).unwrap()).unwrap(), true).unwrap();
        drop(range);
        assert_eq!((rig.used(&rig.gpu), rig.value(mapped.address(), 1)), (PAGE, 7));
        drop(mapped);
        assert_eq!(rig.used(&rig.gpu), 0);
    });
}

#[test]
fn an_export_or_import_that_fails_at_any_step_leaves_nothing() {
    on(MAPPING, &[], |rig| {
        let source = shareable(rig);
        let (range, span) = four_pages(rig, &*source);
        let share = || import(rig, export(&*source, span)?, true);
        let (live, calls) = (rig.live(), rig.calls(c"Mem"));
        let (mapped, steps) = (share().unwrap(), rig.calls(c"Mem") - calls);
        // An export, an import and a mapping for each handle, and one range that is opened once.
        assert_eq!(steps, if rig.is_cuda() { 3 * 3 + 2 } else { 3 * 4 + 2 });
        drop(mapped);
        for step in 0..steps {
            rig.fail(c"Mem", step, ILLEGAL_ADDRESS);
            assert_says(share(), "700");
            assert_eq!(rig.live(), live, "step {step}");
        }
        drop(range);
        assert_eq!(rig.used(&rig.gpu), 0);
    });
}

#[test]
fn bad_spans_and_parts_are_errors() {
    on(MAPPING, &[], |rig| {
        let source = shareable(rig);
        let (_range, span) = four_pages(rig, &*source);
        let past = Span { len: span.len + 1, ..span };
        assert_says(export(&*source, past), &span.address.offset(span.len).to_string());
        assert_says(export(&*rig.gpu.source(Kind::Device).unwrap(), span), "not made `shareable`");

        let spoiled = |spoil: fn(&mut Vec<ExportedPart>)| {
            let mut parts = export(&*source, span).unwrap();
            spoil(&mut parts);
            import(rig, parts, true)
        };
        assert_says(spoiled(Vec::clear), "no part");
        assert_says(spoiled(|it| it[0].offset = usize::MAX), "outside its object");
        assert_says(spoiled(|it| it[0].len -= 1), "leave a gap");
        assert_says(spoiled(|it| it.last_mut().unwrap().object_len += 1), "not whole pages");
        assert_says(spoiled(|it| it.last_mut().unwrap().object_len += PAGE), "MemMap");
        assert_says(spoiled(|it| it[1].object = Export::Bytes(vec![0; 64])), "not a file");
        assert_says(
            spoiled(|it| it[1].object = Export::File(File::open("/dev/null").unwrap().into())),
            "ImportFromShareableHandle",
        );
        let handle = |len| vec![ExportedPart::new(Export::Bytes(vec![0; len]), PAGE, 0, 1)];
        assert_says(import(rig, handle(63), true), "not an IPC handle");
        assert_says(import(rig, handle(64), true), "IpcOpenMemHandle");
    });
}

#[test]
fn a_segment_is_a_part_of_its_padded_allocation_and_only_for_other_processes() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_MISALIGN", "1")], |rig| {
        let source = shareable(rig);
        let chunk = Chunk::new(Arc::clone(&source), PAGE, PAGE).unwrap();
        let span = chunk.span().part(100, 200).unwrap();
        let base = rig.gpu.inspector().inspect(span.address).unwrap().unwrap().span.address;
        assert!(base < chunk.span().address);
        let parts = export(&*source, span).unwrap();
        let [ExportedPart { object_len, offset, len, .. }] = parts[..] else { panic!("{parts:?}") };
        assert_eq!([object_len, offset, len], [2 * PAGE, span.address.0 - base.0, 200]);
        assert_says(import(rig, parts, true), "no process can open its own");
    });
}

#[test]
fn memory_that_the_driver_cannot_export_says_why() {
    on_all(|rig| {
        let refusals = [
            (rig.gpu.source(Kind::Pinned), "share host memory"),
            (rig.gpu.variant(Variant::WriteCombined), "share host memory"),
            (rig.gpu.source(Kind::Managed), "use device memory"),
            (rig.gpu.variant(Variant::DriverPool), "made with no handle type"),
        ];
        for (source, words) in refusals {
            // SAFETY: no pool comes of it.
            assert_says(
                unsafe { moorage::Pool::builder(source.unwrap()).shareable() }.build(),
                words,
            );
        }
    });
}

fn assert_only_segments(rig: &Rig, words: &str) {
    let source = shareable(rig);
    assert!(source.page_size().is_none() && !source.prefers_pages());
    assert_says(source.reserve(PAGE, PAGE), words);
    let chunk = Chunk::new(Arc::clone(&source), PAGE, 256).unwrap();
    assert_eq!(export(&*source, chunk.span()).unwrap().len(), 1);
}

#[test]
fn a_device_that_exports_no_files_shares_segments() {
    on(&[Cuda], &[(QUIRKS, "no-files")], |rig| {
        assert_only_segments(rig, "shares no pages by file descriptor");
        let file = Export::File(File::open("/dev/null").unwrap().into());
        let parts = vec![ExportedPart::new(file, PAGE, 0, 1)];
        assert_says(import(rig, parts, true), "no way to import pages");
    });
}

#[test]
fn a_device_that_only_claims_to_export_files_shares_segments() {
    on(&[Cuda], &[(QUIRKS, "broken-files")], |rig| {
        assert_only_segments(rig, "cuMemExportToShareableHandle");
    });
}

#[test]
fn rocm_5_shares_segments() {
    on(&[Hip5], &[], |rig| assert_only_segments(rig, "that needs ROCm 6.3"));
}
