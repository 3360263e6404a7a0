//! Pools that give their memory back to the driver, and take it again at the same addresses.

use moorage::pool::{Contents, PoolBuilder};
use moorage::{Buffer, Error, Kind, Pool};
use moorage_doubles::Double::{Cuda, Hip7};

use crate::child::on;
use crate::growth::{MEMORY, handles};
use crate::pages::MAPPING;
use crate::peer_access::is_open;
use crate::pools::pool;
use crate::quirks::VERSION;
use crate::rig::{ILLEGAL_ADDRESS, Rig};
use crate::{MIB, PAGE};

pub(crate) fn suspendable(rig: &Rig) -> PoolBuilder {
    Pool::builder(rig.gpu.source(Kind::Device).unwrap()).suspendable()
}

/// Buffers of these lengths, each filled with its number from 1 on.
pub(crate) fn filled(rig: &Rig, pool: &Pool, lens: &[usize]) -> Vec<Buffer> {
    let stream = rig.gpu.stream().unwrap();
    let fill = |(&len, value)| {
        let mut buffer = pool.alloc(len).unwrap();
        buffer.fill(value, &stream).unwrap();
        buffer
    };
    lens.iter().zip(1..).map(fill).collect()
}

#[track_caller]
pub(crate) fn assert_filled(rig: &Rig, buffers: &[Buffer]) {
    for (buffer, value) in buffers.iter().zip(1..) {
        assert_eq!(rig.value(buffer.address(), buffer.len()), value);
    }
}

pub(crate) fn suspend_into(rig: &Rig, sleeper: &Pool, store: &Pool) -> moorage::Result<usize> {
    sleeper.suspend(Contents::Keep { store, stream: &rig.gpu.stream().unwrap() })
}

fn assert_sleeps(rig: &Rig, lens: &[usize]) {
    let store = pool(&rig.gpu, Kind::Pinned);
    let pool = suspendable(rig).build().unwrap();
    let buffers = filled(rig, &pool, lens);
    for _ in 0..2 {
        let used = rig.used(&rig.gpu);
        suspend_into(rig, &pool, &store).unwrap();
        assert_eq!((rig.used(&rig.gpu), handles(rig)), (0, 0));
        assert_ne!(rig.try_fill(0, buffers[0].address(), 1, 0), 0);
        pool.resume().unwrap();
        assert_filled(rig, &buffers);
        assert!(rig.used(&rig.gpu) <= used && rig.used(&rig.gpu) == pool.reserved());
    }
}

#[test]
fn the_driver_gets_all_memory_back_and_contents_survive() {
    on(MAPPING, &[], |rig| assert_sleeps(rig, &[100, 3 * MIB, 70 * MIB, 4096, 21 * MIB]));
}

#[test]
fn rocm_7_2_gets_its_memory_back_too() {
    on(&[Hip7], &[(VERSION, "7.2")], |rig| assert_sleeps(rig, &[100, 5 * MIB]));
}

#[test]
fn driver_calls_are_proportional_to_handles_and_large_pages_stay_large() {
    on(&[Cuda], &[], |rig| {
        let pool = suspendable(rig).build().unwrap();
        let _large = [1 << 30, 100 * MIB].map(|len| pool.alloc(len).unwrap());
        let _small: Vec<_> = (0..2000).map(|_| pool.alloc(4096).unwrap()).collect();
        let (before, calls) = (handles(rig), rig.calls(c""));
        assert!(before < 50, "{before}");
        pool.suspend(Contents::Discard).unwrap();
        pool.resume().unwrap();
        let calls = rig.calls(c"") - calls;
        assert!(
            handles(rig) <= before && calls <= 5 * before,
            "{calls} calls for {before} handles"
        );
    });
}

#[test]
fn peers_have_their_rights_again_after_waking() {
    on(MAPPING, &[], |rig| {
        let pool = suspendable(rig).build().unwrap();
        let buffers = [PAGE, 30 * MIB].map(|len| pool.alloc(len).unwrap());
        let after_a_sleep = || {
            pool.suspend(Contents::Discard).unwrap();
            pool.resume().unwrap();
            buffers.each_ref().map(|buffer| is_open(rig, buffer))
        };
        assert_eq!(after_a_sleep(), [false; 2]);
        pool.grant_access(&rig.other).unwrap();
        assert_eq!(after_a_sleep(), [true; 2]);
    });
}

#[test]
fn a_graph_replays_after_a_sleep() {
    on(MAPPING, &[], |rig| {
        let store = pool(&rig.gpu, Kind::Pinned);
        let (pool, stream) = (suspendable(rig).build().unwrap(), rig.gpu.stream().unwrap());
        let [mut input, mut output] = [(); 2].map(|()| pool.alloc(3 * MIB).unwrap());
        let scope = stream.capture_scope().unwrap();
        rig.begin_capture(stream.raw());
        let mut temporary = pool.alloc_on(3 * MIB, &stream).unwrap();
        temporary.copy_from(&input, &stream).unwrap();
        output.copy_from(&temporary, &stream).unwrap();
        drop(temporary);
        let graph = rig.end_capture(stream.raw()).unwrap();
        drop(scope);
        for value in 1..=2 {
            input.fill(value, &stream).unwrap();
            suspend_into(rig, &pool, &store).unwrap();
            assert_eq!(rig.used(&rig.gpu), 0);
            pool.resume().unwrap();
            graph.launch(stream.raw());
            stream.synchronize().unwrap();
            assert_eq!(rig.value(output.address(), output.len()), value);
        }
    });
}

#[test]
fn waking_on_a_full_device_fails_and_succeeds_once_there_is_room() {
    on(MAPPING, &[(MEMORY, "64MiB")], |rig| {
        let store = pool(&rig.gpu, Kind::Pinned);
        let pool = suspendable(rig).build().unwrap();
        let buffers = filled(rig, &pool, &[3 * MIB, 30 * MIB, 5 * MIB]);
        suspend_into(rig, &pool, &store).unwrap();
        let rival = rig.chunk(Kind::Device, 40 * MIB);
        assert!(pool.resume().unwrap_err().is_exhaustion());
        assert_eq!((pool.is_suspended(), rig.used(&rig.gpu)), (true, 40 * MIB));
        assert_eq!(pool.alloc(1).unwrap_err(), Error::Suspended);
        drop(rival);
        pool.resume().unwrap();
        assert_filled(rig, &buffers);
    });
}

#[test]
fn a_failure_to_unmap_or_map_any_page_loses_nothing() {
    on(MAPPING, &[], |rig| {
        let store = pool(&rig.gpu, Kind::Pinned);
        let pool = suspendable(rig).build().unwrap();
        let buffers = filled(rig, &pool, &[PAGE, PAGE]);
        let calls = [c"Unmap", c"MemRelease", c"MemCreate", c"MemMap"];
        let steps = calls.into_iter().flat_map(|call| [(call, 0), (call, 1)]);
        for (call, skip) in steps.chain([(c"SetAccess", 0)]) {
            rig.fail(call, skip, ILLEGAL_ADDRESS);
            let outcome = suspend_into(rig, &pool, &store).and_then(|_| pool.resume());
            assert!(outcome.is_err(), "{call:?} {skip}");
            if pool.is_suspended() {
                pool.resume().unwrap();
            }
            assert_filled(rig, &buffers);
            assert_eq!((rig.used(&rig.gpu), pool.reserved()), (2 * PAGE, 2 * PAGE), "{call:?}");
        }
    });
}
