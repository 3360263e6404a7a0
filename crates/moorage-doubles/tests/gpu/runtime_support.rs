//! What the double of the CUDA runtime, and PyTorch above it, need from the driver's double.

use std::ffi::CStr;
use std::time::Duration;

use moorage::Kind;
use moorage_doubles::Double::Cuda;

use crate::MIB;
use crate::child::on;
use crate::rig::{ok, raw};

#[test]
fn a_function_is_found_in_the_form_that_its_caller_expects() {
    on(&[Cuda], &[], |rig| {
        let find = |name: &CStr, version: i32| {
            let (mut address, mut absent) = (1usize, 9u32);
            let name = name.as_ptr();
            ok!(rig, cuGetProcAddress_v2(name, &raw mut address, version, 0u64, &raw mut absent));
            assert_eq!(absent, u32::from(address == 0));
            address
        };
        for (name, version, exported) in [
            (c"cuMemMap", 12_000, "cuMemMap"),
            (c"cuMemAlloc", 12_000, "cuMemAlloc_v2"),
            (c"cuStreamGetCaptureInfo", 12_000, "cuStreamGetCaptureInfo_v2"),
            (c"cuStreamGetCaptureInfo", 13_000, "cuStreamGetCaptureInfo_v3"),
        ] {
            assert_eq!(find(name, version), rig.function::<usize>(exported));
        }
        for absent in [c"cuMemcpyBatchAsync", c"cuGetExportTable", c"malloc"] {
            assert_eq!(find(absent, 13_000), 0);
        }
    });
}

#[test]
fn a_stream_remembers_its_flags_and_its_priority_within_the_range() {
    on(&[Cuda], &[], |rig| {
        rig.with(&rig.gpu, || {
            let (mut least, mut greatest) = (9i32, 9i32);
            ok!(rig, cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest));
            for (flags, asked, given) in [(0u32, 7, least), (1, -1, -1), (1, -99, greatest)] {
                let (mut stream, mut seen) = (0usize, (9u32, 9i32));
                ok!(rig, cuStreamCreateWithPriority(&raw mut stream, flags, asked));
                ok!(rig, cuStreamGetFlags(stream, &raw mut seen.0));
                ok!(rig, cuStreamGetPriority(stream, &raw mut seen.1));
                assert_eq!(seen, (flags, given));
                rig.destroy_stream(stream);
            }
        });
    });
}

#[test]
fn timed_events_measure_the_work_between_them() {
    on(&[Cuda], &[], |rig| {
        let (stream, mut events) = (rig.create_stream(&rig.gpu, false), [0usize; 2]);
        for event in &mut events {
            rig.with(&rig.gpu, || ok!(rig, cuEventCreate(event, 0u32)));
        }
        let elapsed = |start: usize, end: usize| {
            let mut milliseconds = 0f32;
            (raw!(rig, cuEventElapsedTime_v2(&raw mut milliseconds, start, end)), milliseconds)
        };
        let [start, end] = events;
        assert_eq!(elapsed(start, end).0, 400);
        ok!(rig, cuEventRecord(start, stream));
        rig.synchronize(stream);
        let stall = rig.stall(stream);
        ok!(rig, cuEventRecord(end, stream));
        assert_eq!(elapsed(start, end).0, 600);
        std::thread::sleep(Duration::from_millis(5));
        drop(stall);
        let untimed = rig.record(stream);
        rig.synchronize(stream);
        assert!(matches!(elapsed(start, end), (0, 5.0..)));
        assert_eq!(elapsed(end, start).1, -elapsed(start, end).1);
        assert_eq!(elapsed(start, untimed).0, 400);
        for event in [start, end, untimed] {
            ok!(rig, cuEventDestroy_v2(event));
        }
        rig.destroy_stream(stream);
    });
}

#[test]
fn a_capture_names_its_graph_and_outlasts_a_drain() {
    on(&[Cuda], &[], |rig| {
        let (stream, chunk) = (rig.gpu.stream().unwrap(), rig.chunk(Kind::Device, MIB));
        let other = rig.gpu.stream().unwrap();
        rig.fill(other.raw(), chunk.span(), 7);
        rig.begin_capture(stream.raw());
        (0..3).for_each(|value| rig.fill(stream.raw(), chunk.span(), value));
        ok!(rig, moorage_double_drain(0i32));
        let (mut status, mut graph, mut nodes, null) = (0u32, 0usize, 0usize, 0usize);
        let (status_out, graph_out) = (&raw mut status, &raw mut graph);
        ok!(
            rig,
            cuStreamGetCaptureInfo_v3(stream.raw(), status_out, null, graph_out, null, null, null)
        );
        ok!(rig, cuGraphGetNodes(graph, null, &raw mut nodes));
        assert_eq!((status, nodes), (1, 3));
        rig.end_capture(stream.raw()).unwrap();
        assert_eq!(rig.value(chunk.span().address, MIB), 7);
    });
}

#[test]
fn words_are_written_whole_and_only_where_aligned() {
    on(&[Cuda], &[], |rig| {
        let chunk = rig.chunk(Kind::Device, MIB);
        let (start, mut words) = (chunk.span().address.0, [0u32; 3]);
        rig.with(&rig.gpu, || {
            assert_eq!(raw!(rig, cuMemsetD32Async(start + 1, 0u32, 1usize, 0usize)), 1);
            ok!(rig, cuMemsetD32Async(start, 0x0102_0304u32, 3usize, 0usize));
            ok!(rig, cuStreamWriteValue32_v2(0usize, start + 4, 5u32, 0u32));
            ok!(rig, cuMemcpy(&raw mut words, start, 12usize));
        });
        assert_eq!(words, [0x0102_0304, 5, 0x0102_0304]);
    });
}

#[test]
fn each_gpu_has_its_own_uuid() {
    on(&[Cuda], &[], |rig| {
        let mut uuids = [[0u8; 16]; 2];
        ok!(rig, cuDeviceGetUuid_v2(&raw mut uuids[0], 0i32));
        ok!(rig, cuDeviceGetUuid_v2(&raw mut uuids[1], 1i32));
        assert_ne!(uuids[0], uuids[1]);
    });
}
