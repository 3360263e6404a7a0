//! The doubles do refuse what the drivers refuse, or the other tests would prove little.

use moorage::Kind;
use moorage::backend::gpu::Share;
use moorage::memory::Export;
use moorage_doubles::Double::{self, Cuda, Hip5};

use crate::child::{aborts, on, on_all};
use crate::rig::{ok, raw};
use crate::{MIB, PAGE};

#[test]
fn cuda_needs_a_current_context_and_one_context_for_an_event() {
    on(&[Cuda], &[], |rig| {
        let mut handle = 0usize;
        assert_eq!(raw!(rig, cuMemAlloc_v2(&raw mut handle, MIB)), 201);
        rig.with(&rig.other, || ok!(rig, cuEventCreate(&raw mut handle, 2u32)));
        let stream = rig.gpu.stream().unwrap();
        assert_eq!(raw!(rig, cuEventRecord(handle, stream.raw())), 400);
        ok!(rig, cuEventDestroy_v2(handle));
    });
}

#[test]
fn mappings_are_granular_closed_at_first_and_unmapped_whole() {
    on(&[Cuda], &[], |rig| {
        let (mut start, mut physical) = (0usize, 0usize);
        let properties = [1u32, 0, 1, 0, 0, 0, 0, 0];
        assert_eq!(raw!(rig, cuMemCreate(&raw mut physical, MIB, &properties, 0u64)), 1);
        ok!(rig, cuMemCreate(&raw mut physical, 2 * PAGE, &properties, 0u64));
        ok!(rig, cuMemAddressReserve(&raw mut start, 4 * PAGE, 0usize, 0usize, 0u64));
        assert_eq!(raw!(rig, cuMemMap(start + MIB, 2 * PAGE, 0usize, physical, 0u64)), 1);
        ok!(rig, cuMemMap(start, 2 * PAGE, 0usize, physical, 0u64));
        assert_eq!(rig.try_fill(0, moorage::Address(start), 1, 0), 1);
        assert_eq!(raw!(rig, cuMemUnmap(start, PAGE)), 1);
        assert_eq!(raw!(rig, cuMemAddressFree(start, 4 * PAGE)), 1);
        ok!(rig, cuMemUnmap(start, 2 * PAGE));
        ok!(rig, cuMemRelease(physical));
        ok!(rig, cuMemAddressFree(start, 4 * PAGE));
    });
}

#[test]
fn a_plain_allocation_on_any_thread_spoils_a_global_capture() {
    on_all(|rig| {
        let stream = rig.gpu.stream().unwrap();
        rig.begin_capture(stream.raw());
        let allocate =
            || rig.with(&rig.gpu, || raw!(rig, cuMemAlloc_v2 | hipMalloc(&mut 0usize, MIB)));
        assert_eq!(std::thread::scope(|scope| scope.spawn(allocate).join().unwrap()), 900);
        assert_eq!(rig.end_capture(stream.raw()).err(), Some(901));
    });
}

#[test]
fn a_captured_event_cannot_be_polled() {
    on_all(|rig| {
        let (stream, mut event) = (rig.gpu.stream().unwrap(), 0usize);
        rig.with(&rig.gpu, || {
            ok!(rig, cuEventCreate | hipEventCreateWithFlags(&raw mut event, 2u32))
        });
        rig.begin_capture(stream.raw());
        ok!(rig, cuEventRecord | hipEventRecord(event, stream.raw()));
        rig.end_capture(stream.raw()).unwrap();
        assert_eq!(raw!(rig, cuEventQuery | hipEventQuery(event)), 907);
        ok!(rig, cuEventDestroy_v2 | hipEventDestroy(event));
    });
}

#[test]
fn rocm_5_numbers_memory_types_differently() {
    on(&Double::ALL[1..], &[], |rig| {
        let query = |address: usize| {
            let mut attributes = [0u64; 4];
            (raw!(rig, hipPointerGetAttributes(&raw mut attributes, address)), attributes[0] as u32)
        };
        let [pinned, device] = [Kind::Pinned, Kind::Device].map(|kind| rig.chunk(kind, MIB));
        let answers = [pinned.span().address.0, device.span().address.0, 8].map(query);
        let expected = match rig.double {
            Hip5 => [(0, 0), (0, 1), (1, 0)],
            _ => [(0, 1), (0, 2), (0, 0)],
        };
        assert_eq!(answers, expected);
    });
}

#[test]
fn a_handle_cannot_be_opened_where_it_was_made() {
    on_all(|rig| {
        let mut parts = rig.gpu.sharing(Share::Handle).unwrap().create(PAGE, 0, 2).unwrap();
        let export: Export = parts.export().unwrap();
        // SAFETY: the double refuses it.
        crate::assert_says(unsafe { parts.attach(1, export) }, "(code 201)");
    });
}

#[test]
fn work_on_freed_memory_aborts() {
    aborts(&[Cuda], "after they were freed", |rig| {
        let (stream, chunk) = (rig.gpu.stream().unwrap(), rig.chunk(Kind::Device, MIB));
        let stall = rig.stall(stream.raw());
        rig.fill(stream.raw(), chunk.span(), 1);
        drop((chunk, stall));
        stream.synchronize().unwrap();
    });
}

#[test]
fn a_destroyed_stream_aborts() {
    aborts(&Double::ALL, "was destroyed", |rig| {
        let raw = rig.gpu.stream().unwrap().raw();
        rig.synchronize(raw);
    });
}
