//! Devices and versions whose pages do not work as they claim.

use std::thread;

use moorage::pool::Growth;
use moorage::{Address, Kind, Pool};
use moorage_doubles::Double::{Cuda, Hip6, Hip7};

use crate::child::{before_loading, on};
use crate::pools::pool;
use crate::rig::{ILLEGAL_ADDRESS, OUT_OF_MEMORY, Rig, ok, open, raw};
use crate::{MIB, PAGE, assert_says};

pub(crate) const QUIRKS: &str = "MOORAGE_DOUBLE_QUIRKS";
pub(crate) const VERSION: &str = "MOORAGE_DOUBLE_VERSION";

pub(crate) fn by_pages(rig: &Rig) -> moorage::Result<Pool> {
    Pool::builder(rig.gpu.source(Kind::Device)?).growth(Growth::Pages).build()
}

/// Whether a default pool has pages. Either way its memory must work.
fn default_pool_has_pages(rig: &Rig) -> bool {
    let (pool, before) = (pool(&rig.gpu, Kind::Device), rig.calls(c"MemCreate"));
    let buffer = pool.alloc(3 * PAGE).unwrap();
    rig.assert_usable(buffer.address(), buffer.len());
    rig.calls(c"MemCreate") > before
}

#[test]
fn a_device_that_cannot_open_pages_for_cards_gets_plain_pages() {
    on(&[Cuda], &[(QUIRKS, "broken-rdma")], |rig| assert!(default_pool_has_pages(rig)));
}

#[test]
fn a_device_that_reserves_no_addresses_gets_segments() {
    on(&[Cuda], &[(QUIRKS, "no-addresses")], |rig| {
        assert!(!default_pool_has_pages(rig));
        for words in ["CUDA 12.9", "cuMemAddressReserve", "Growth::Segments"] {
            assert_says(by_pages(rig), words);
        }
    });
}

#[test]
fn a_trial_that_fails_at_any_step_leaves_nothing_behind() {
    on(&[Cuda], &[("MOORAGE_DOUBLE_GPUS", "8")], |rig| {
        for (ordinal, step) in (2..).zip([c"AddressReserve", c"MemCreate", c"MemMap", c"SetAccess"])
        {
            let trials = rig.calls(c"AddressReserve");
            rig.fail(step, 0, ILLEGAL_ADDRESS);
            assert!(open(Cuda, ordinal).unwrap().source(Kind::Device).unwrap().prefers_pages());
            assert_eq!((rig.calls(c"AddressReserve") - trials, rig.live()), (2, 0), "{step:?}");
            assert_eq!(rig.current(), 0);
        }
    });
}

#[test]
fn a_gpu_that_is_full_when_it_is_opened_keeps_its_pages() {
    on(&[Cuda], &[("MOORAGE_DOUBLE_GPUS", "3")], |rig| {
        let creates = rig.calls(c"MemCreate");
        rig.fail(c"MemCreate", 0, OUT_OF_MEMORY);
        assert!(open(Cuda, 2).unwrap().source(Kind::Device).unwrap().prefers_pages());
        assert_eq!(rig.calls(c"MemCreate") - creates, 1);
    });
}

#[test]
fn opening_a_gpu_spoils_no_capture() {
    on(&[Cuda], &[("MOORAGE_DOUBLE_GPUS", "3")], |rig| {
        let stream = rig.gpu.stream().unwrap();
        rig.begin_capture(stream.raw());
        assert!(open(Cuda, 2).unwrap().source(Kind::Device).unwrap().prefers_pages());
        assert!(rig.end_capture(stream.raw()).is_ok());
    });
}

#[test]
fn the_environment_can_force_segments_and_skip_the_trial() {
    on(&[Cuda], &[("MOORAGE_CUDA_GROWTH", "segments")], |rig| {
        assert!(!default_pool_has_pages(rig));
        assert_eq!(rig.calls(c"AddressReserve"), 0);
    });
}

#[test]
fn an_unknown_growth_in_the_environment_is_an_error() {
    let prepare = |_, command: &mut std::process::Command| {
        command.env("MOORAGE_CUDA_GROWTH", "segment");
    };
    before_loading(&[Cuda], prepare, |it| assert_says(open(it, 0), "invalid MOORAGE_CUDA_GROWTH"));
}

/// Maps a handle of each size side by side with HIP's own calls, and opens each by itself. Gives the
/// status of each opening, and then that of a fill of them all.
fn map_by_hand(rig: &Rig, sizes: [usize; 2]) -> [u32; 3] {
    let (mut start, len) = (0usize, sizes[0] + sizes[1]);
    let (properties, access) = ([1u32, 0, 1, 0, 0, 0, 0, 0], [1u32, 0, 3]);
    ok!(rig, hipMemAddressReserve(&raw mut start, len, 0usize, 0usize, 0u64));
    let mappings = [(start, sizes[0]), (start + sizes[0], sizes[1])].map(|(at, size)| {
        let mut physical = 0usize;
        ok!(rig, hipMemCreate(&raw mut physical, size, &properties, 0u64));
        ok!(rig, hipMemMap(at, size, 0usize, physical, 0u64));
        (at, size, physical, raw!(rig, hipMemSetAccess(at, size, &access, 1usize)))
    });
    let filled = rig.try_fill(0, Address(start), len, 0);
    rig.synchronize(0);
    for (at, size, physical, _) in mappings {
        raw!(rig, hipMemUnmap(at, size));
        ok!(rig, hipMemRelease(physical));
    }
    ok!(rig, hipMemAddressFree(start, len));
    [mappings[0].3, mappings[1].3, filled]
}

#[test]
fn rocm_7_opens_only_mappings_of_one_size() {
    on(&[Hip6, Hip7], &[], |rig| {
        assert_eq!(map_by_hand(rig, [PAGE, PAGE]), [0; 3]);
        let expected = if rig.double == Hip7 { [0, 1, 1] } else { [0; 3] };
        assert_eq!(map_by_hand(rig, [2 * PAGE, PAGE]), expected);
    });
}

fn assert_too_old_for_pages(rig: &Rig, version: &str) {
    assert_says(by_pages(rig), &format!("under ROCm {version}: that needs ROCm 6.3; use"));
    assert!(!default_pool_has_pages(rig));
}

#[test]
fn rocm_6_1_is_refused_pages() {
    on(&[Hip6], &[(VERSION, "6.1")], |rig| {
        assert_eq!(map_by_hand(rig, [PAGE, PAGE]), [1; 3]);
        assert_too_old_for_pages(rig, "6.1");
    });
}

#[test]
fn rocm_6_2_is_refused_pages() {
    on(&[Hip6], &[(VERSION, "6.2")], |rig| {
        assert_eq!(map_by_hand(rig, [PAGE, PAGE]), [0, 0, 1]);
        assert_too_old_for_pages(rig, "6.2");
    });
}

#[test]
fn rocm_7_2_gets_each_page_back_and_the_pool_keeps_its_addresses() {
    on(&[Hip7], &[(VERSION, "7.2")], |rig| {
        let pool = by_pages(rig).unwrap();
        for _ in 0..2 {
            let [first, second] = [(); 2].map(|()| pool.alloc(2 * PAGE).unwrap());
            drop(second);
            assert_eq!((pool.trim(), rig.used(&rig.gpu)), (Ok(2 * PAGE), 2 * PAGE));
            rig.assert_usable(first.address(), first.len());
            drop(first);
            assert_eq!((pool.trim(), rig.used(&rig.gpu)), (Ok(2 * PAGE), 0));
        }
        assert_eq!(rig.calls(c"AddressFree"), 0);
    });
}

/// While `trim` waits in `call` for a stalled stream, drops and warm requests go on.
fn assert_only_the_trim_waits(rig: &Rig, pool: &Pool, stream: usize, call: &std::ffi::CStr) {
    let [_kept, small] = [(); 2].map(|()| pool.alloc(256).unwrap());
    drop(pool.alloc(8 * MIB).unwrap());
    let (stall, calls) = (rig.stall(stream), rig.calls(call));
    thread::scope(|scope| {
        let trim = scope.spawn(|| pool.trim().unwrap());
        while rig.calls(call) == calls {
            thread::yield_now();
        }
        drop(small);
        pool.alloc(256).unwrap();
        assert!(!trim.is_finished());
        drop(stall);
        assert!(trim.join().unwrap() >= 8 * MIB);
    });
}

#[test]
fn a_cuda_free_or_unmapping_that_waits_stalls_only_its_own_thread() {
    on(&[Cuda], &[(QUIRKS, "blocking-free")], |rig| {
        let stream = rig.gpu.stream().unwrap();
        for (growth, call) in [(Growth::Pages, c"Unmap"), (Growth::Segments, c"MemFree")] {
            let pool = Pool::builder(rig.gpu.source(Kind::Device).unwrap()).growth(growth);
            assert_only_the_trim_waits(rig, &pool.build().unwrap(), stream.raw(), call);
        }
    });
}

#[test]
fn hip_unmaps_behind_the_blocking_streams() {
    on(&[Hip6, Hip7], &[], |rig| {
        let stream = rig.create_stream(&rig.gpu, true);
        assert_only_the_trim_waits(rig, &by_pages(rig).unwrap(), stream, c"Unmap");
        rig.destroy_stream(stream);
    });
}
