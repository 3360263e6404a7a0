//! Pools of a driver's memory.

use std::thread;
use std::time::Duration;

use moorage::backend::gpu::Gpu;
use moorage::pool::Growth;
use moorage::{Error, Kind, Pool};
use moorage_doubles::Double::{self, Hip6};

use crate::child::{on, on_all};
use crate::pages::MAPPING;
use crate::rig::DEINITIALIZED;
use crate::streams::{MOMENT, wrap};
use crate::{MIB, PAGE};

pub(crate) fn pool(gpu: &Gpu, kind: Kind) -> Pool {
    Pool::builder(gpu.source(kind).unwrap()).build().unwrap()
}

#[test]
fn a_warm_pool_calls_no_driver() {
    on_all(|rig| {
        let (pool, stream) = (pool(&rig.gpu, Kind::Device), rig.gpu.stream().unwrap());
        let round = || {
            for len in [100, 64 << 10, 3 * MIB] {
                drop(pool.alloc_on(len, &stream).unwrap().use_on(&stream).unwrap());
            }
        };
        round();
        assert_eq!(rig.calls(c"MemCreate") > 0, rig.is_cuda());
        let calls = rig.calls(c"");
        (0..100).for_each(|_| round());
        assert_eq!(rig.calls(c""), calls);
    });
}

#[test]
fn busy_bytes_go_only_to_their_own_stream() {
    on_all(|rig| {
        for len in [4096, 3 * MIB] {
            let pool = pool(&rig.gpu, Kind::Device);
            let [first, second] = [(); 2].map(|()| rig.gpu.stream().unwrap());
            let mut buffer = pool.alloc_on(len, &first).unwrap();
            let (address, stall) = (buffer.address(), rig.stall(first.raw()));
            buffer.fill(1, &first).unwrap();
            drop(buffer);

            let mut theirs = pool.alloc_on(len, &second).unwrap();
            theirs.fill(2, &second).unwrap();
            second.synchronize().unwrap();
            let mut ours = pool.alloc_on(len, &first).unwrap();
            assert_eq!(ours.address(), address);
            // It inherited the fence, so this waits for the first fill.
            ours.fill(3, &second).unwrap();
            assert_eq!(second.fence().unwrap().wait_timeout(MOMENT), Ok(false));
            drop(stall);
            second.synchronize().unwrap();
            assert_eq!((rig.value(theirs.address(), len), rig.value(address, len)), (2, 3));
        }
    });
}

#[test]
fn two_threads_default_streams_do_not_share_busy_bytes() {
    on_all(|rig| {
        let (pool, stream) = (pool(&rig.gpu, Kind::Device), wrap(&rig.gpu, 2).unwrap());
        let mut buffer = pool.alloc_on(3 * MIB, &stream).unwrap();
        let (address, _stall) = (buffer.address(), rig.stall(2));
        buffer.fill(1, &stream).unwrap();
        drop(buffer);
        let allocate = || pool.alloc_on(3 * MIB, &wrap(&rig.gpu, 2).unwrap()).unwrap().address();
        assert_ne!(thread::scope(|scope| scope.spawn(allocate).join().unwrap()), address);
    });
}

#[test]
fn a_busy_buffer_and_then_its_pool_are_dropped_on_other_threads() {
    on_all(|rig| {
        for kind in [Kind::Device, Kind::Pinned] {
            let (pool, stream) = (pool(&rig.other, kind), rig.other.stream().unwrap());
            let (mut buffer, stall) = (pool.alloc(3 * MIB).unwrap(), rig.stall(stream.raw()));
            buffer.fill(1, &stream).unwrap();
            let calls = rig.calls(c"");
            thread::spawn(move || drop(buffer)).join().unwrap();
            assert_eq!((rig.calls(c""), pool.stats().pending), (calls, 3 * MIB));
            drop(stall);
            thread::spawn(move || drop(pool)).join().unwrap();
            assert_eq!(rig.used(&rig.other), 0);
        }
    });
}

#[test]
fn a_trim_that_the_driver_blocks_stalls_no_other_thread() {
    on(&[Hip6], &[], |rig| {
        let (pool, stream) = (pool(&rig.gpu, Kind::Device), rig.gpu.stream().unwrap());
        let [_kept, small] = [(); 2].map(|()| pool.alloc(256).unwrap());
        drop(pool.alloc(64 * MIB).unwrap());
        let stall = rig.stall(stream.raw());
        thread::scope(|scope| {
            let trim = scope.spawn(|| pool.trim().unwrap());
            while rig.calls(c"hipFree") == 0 {
                thread::yield_now();
            }
            drop(small);
            pool.alloc(256).unwrap();
            assert!(!trim.is_finished());
            drop(stall);
            assert!(trim.join().unwrap() >= 64 * MIB);
        });
    });
}

#[test]
fn a_full_gpu_is_reclaimed_before_a_request_fails() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_MEMORY", "32MiB")], |rig| {
        let (pool, stream) = (pool(&rig.gpu, Kind::Device), rig.gpu.stream().unwrap());
        let mut buffers: Vec<_> = (0..4).map(|_| pool.alloc(8 * MIB).unwrap()).collect();
        let Err(Error::OutOfMemory(report)) = pool.alloc(MIB) else { panic!("there is room") };
        assert_eq!((report.live, report.reserved), (32 * MIB, 32 * MIB));
        buffers.iter_mut().for_each(|buffer| buffer.fill(1, &stream).unwrap());
        drop(buffers);
        let whole = pool.alloc(32 * MIB).unwrap();
        rig.assert_usable(whole.address(), whole.len());
    });
}

#[test]
fn growth_by_pages_gives_holes_back() {
    on(MAPPING, &[], |rig| {
        let source = rig.gpu.source(Kind::Device).unwrap();
        let pool = Pool::builder(source).growth(Growth::Pages).build().unwrap();
        let [first, hole, last] = [(); 3].map(|()| pool.alloc(2 * PAGE).unwrap());
        drop(hole);
        assert_eq!((pool.trim(), rig.used(&rig.gpu)), (Ok(2 * PAGE), 4 * PAGE));
        rig.assert_usable(first.address(), first.len());
        rig.assert_usable(last.address(), last.len());
    });
}

#[test]
fn a_pool_dropped_after_shutdown_calls_nothing() {
    on_all(|rig| {
        let builder = Pool::builder(rig.gpu.source(Kind::Device).unwrap());
        let pool = builder.patience(Duration::MAX).build().unwrap();
        let (stream, mut buffer) = (rig.gpu.stream().unwrap(), pool.alloc(MIB).unwrap());
        buffer.fill(1, &stream).unwrap();
        rig.fail(c"", 0, DEINITIALIZED);
        assert_eq!(buffer.fill(2, &stream), Err(Error::ShutDown));
        let calls = rig.calls(c"");
        drop((buffer, pool, stream));
        moorage::collect();
        assert_eq!(rig.calls(c""), calls);
    });
}
