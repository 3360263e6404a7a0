//! A pool lets another GPU's kernels into its memory.

use moorage::backend::gpu::Variant;
use moorage::pool::{BlockPool, Growth};
use moorage::{Buffer, Kind, MemoryType, Pool};
use moorage_doubles::Double::{self, Hip5};

use crate::child::{on, on_all};
use crate::pages::MAPPING;
use crate::quirks::by_pages;
use crate::rig::{ILLEGAL_ADDRESS, Rig, open, raw};
use crate::{MIB, PAGE, assert_says};

/// Gives `work` a pool of each sort of device memory in turn.
fn each_sort(rig: &Rig, mut work: impl FnMut(Pool)) {
    if rig.double != Hip5 {
        work(by_pages(rig).unwrap());
    }
    work(Pool::builder(rig.gpu.variant(Variant::DriverPool).unwrap()).build().unwrap());
    // Last, since this grant is for every plain allocation of the GPU.
    let plain = Pool::builder(rig.gpu.source(Kind::Device).unwrap());
    work(plain.growth(Growth::Segments).build().unwrap());
}

/// Whether the driver lets the other GPU touch both ends of a buffer.
pub(crate) fn is_open(rig: &Rig, buffer: &Buffer) -> bool {
    let stream = rig.other.stream().unwrap();
    let touches = [0, buffer.len() - 1].map(|offset| {
        let at = buffer.address().offset(offset).0;
        rig.with(&rig.other, || match rig.is_cuda() {
            true => raw!(rig, cuMemsetD8Async(at, 0u8, 1usize, stream.raw())) == 0,
            false => raw!(rig, hipMemsetAsync(at, 0i32, 1usize, stream.raw())) == 0,
        })
    });
    stream.synchronize().unwrap();
    assert_eq!(touches[0], touches[1]);
    touches[0]
}

#[test]
fn a_grant_covers_old_memory_and_later_growth_of_every_sort() {
    on_all(|rig| {
        let (own, theirs) = (rig.gpu.stream().unwrap(), rig.other.stream().unwrap());
        each_sort(rig, |pool| {
            let [mut old, hole, mut above] = [PAGE; 3].map(|len| pool.alloc(len).unwrap());
            drop(hole);
            pool.trim().unwrap();
            assert!(!is_open(rig, &old));
            assert_says(old.fill(1, &theirs), "`grant_access`");

            pool.grant_access(&rig.other).unwrap();
            let [mut refill, mut later] = [PAGE, 24 * MIB].map(|len| pool.alloc(len).unwrap());
            for buffer in [&mut old, &mut above, &mut refill, &mut later] {
                let mut seen = [0; 8];
                buffer.fill(7, &theirs).unwrap();
                buffer.download(buffer.len() - 8, &mut seen, &own).unwrap();
                assert_eq!(seen, [7; 8]);
                buffer.upload(0, &[9; 8], &theirs).unwrap();
                buffer.download(0, &mut seen, &theirs).unwrap();
                assert_eq!(seen, [9; 8]);
            }
        });
    });
}

#[test]
fn a_grant_covers_later_ranges_and_no_other_pool_of_pages() {
    on(&[Double::Cuda], &[("MOORAGE_DOUBLE_MEMORY", "32GiB")], |rig| {
        let [pool, other] = [(); 2].map(|()| by_pages(rig).unwrap());
        pool.grant_access(&rig.other).unwrap();
        let ranges = rig.calls(c"AddressReserve");
        assert!(is_open(rig, &pool.alloc(10 << 30).unwrap()));
        assert!(rig.calls(c"AddressReserve") > ranges);
        assert!(!is_open(rig, &other.alloc(PAGE).unwrap()));
    });
}

#[test]
fn a_grant_that_fails_at_any_step_opens_nothing() {
    on(MAPPING, &[("MOORAGE_DOUBLE_MEMORY", "32GiB")], |rig| {
        let (pool, theirs) = (by_pages(rig).unwrap(), rig.other.stream().unwrap());
        // Two runs in the first range, and one in a second.
        let [low, hole, high] = [PAGE; 3].map(|len| pool.alloc(len).unwrap());
        let far = pool.alloc(9 << 30).unwrap();
        drop(hole);
        pool.trim().unwrap();
        for step in 0..3 {
            rig.fail(c"MemSetAccess", step, ILLEGAL_ADDRESS);
            assert_says(pool.grant_access(&rig.other), "(code 700)");
            let later = pool.alloc(PAGE).unwrap();
            assert!([&low, &high, &far, &later].iter().all(|it| !is_open(rig, it)), "step {step}");
            assert_says(low.read_on(&theirs), "cannot reach");
            drop(later);
            pool.trim().unwrap();
        }
        pool.grant_access(&rig.other).unwrap();
        assert!([&low, &high, &far].iter().all(|it| is_open(rig, it)));
    });
}

#[test]
fn peer_access_that_is_enabled_already_is_no_error() {
    on_all(|rig| {
        let theirs = rig.other.stream().unwrap();
        for _ in 0..2 {
            let pool =
                BlockPool::builder(rig.gpu.source(Kind::Device).unwrap(), MIB).build().unwrap();
            pool.grant_access(&rig.other).unwrap();
            let mut block = pool.acquire().unwrap();
            block.fill(3, &theirs).unwrap();
            block.wait().unwrap();
            assert_eq!(rig.value(block.address(), MIB), 3);
        }
        assert_eq!(rig.calls(c"EnablePeerAccess"), 2);
        assert!(rig.is_cuda() || raw!(rig, hipGetLastError()) == 0);
    });
}

#[test]
fn a_grant_admits_only_that_peer() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_GPUS", "3")], |rig| {
        let third = open(rig.double, 2).unwrap().stream().unwrap();
        each_sort(rig, |pool| {
            pool.grant_access(&rig.other).unwrap();
            assert_says(pool.alloc(MIB).unwrap().fill(1, &third), "cannot reach");
        });
    });
}

#[test]
fn a_gpu_without_a_path_is_refused_by_name() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_QUIRKS", "no-peers")], |rig| {
        let driver = if rig.is_cuda() { "CUDA 12.9 gives" } else { "ROCm" };
        let absent = MemoryType::new(Kind::Device, rig.gpu.vendor(), 9);
        each_sort(rig, |pool| {
            assert_says(pool.grant_access(&rig.other), driver);
            assert_says(pool.grant_access(&rig.other), "`copy_from` needs none");
            assert_says(pool.grant_access(MemoryType::HOST), "only another GPU of its driver");
            assert_says(pool.grant_access(absent), ":9 is not available");
        });
    });
}
