//! What growth by pages costs, in handles and calls.

use moorage::pool::{BlockPool, Growth};
use moorage::{Buffer, ByteSize, Error, Kind, Limit, Pool};
use moorage_doubles::Double::{Cuda, Hip6, Hip7};

use crate::child::on;
use crate::pages::{MAPPING, reserve};
use crate::pools::pool;
use crate::quirks::by_pages;
use crate::rig::{OUT_OF_MEMORY, Rig};
use crate::{MIB, PAGE, assert_says};

const GIB: usize = 1 << 30;
pub(crate) const MEMORY: &str = "MOORAGE_DOUBLE_MEMORY";

pub(crate) fn handles(rig: &Rig) -> usize {
    rig.function::<extern "C" fn() -> usize>("moorage_double_handles")()
}

/// The calls of `cuMemCreate` and `cuMemMap` that `work` makes.
fn creates_and_maps(rig: &Rig, work: impl FnOnce()) -> [usize; 2] {
    let count = || [c"MemCreate", c"MemMap"].map(|part| rig.calls(part));
    let before = count();
    work();
    [0, 1].map(|at| count()[at] - before[at])
}

#[track_caller]
fn assert_refused(outcome: moorage::Result<Buffer>, words: &str) {
    let Err(Error::OutOfMemory(report)) = outcome else { panic!("{outcome:?}") };
    assert!(report.met == Limit::Driver && report.to_string().contains(words), "{report}");
}

#[test]
fn sixty_gibibytes_in_large_buffers_take_at_most_3072_handles() {
    on(&[Cuda], &[(MEMORY, "80GiB")], |rig| {
        let even = [60 * GIB, GIB, 64 * MIB, 20 * MIB].map(|len| len..len + 1);
        let odd = [33, 41, 67].map(|mib| mib * MIB + 256..mib * MIB + 257);
        let unlimited = even.into_iter().chain(odd).chain([20 * MIB..64 * MIB, 64 * MIB..GIB]);
        let limited = [(Some(ByteSize::gib(61)), 64 * MIB..128 * MIB)];
        for (limit, lens) in unlimited.map(|lens| (None, lens)).chain(limited) {
            let pool = Pool::builder(rig.gpu.source(Kind::Device).unwrap());
            let pool = if let Some(limit) = limit { pool.limit(limit) } else { pool };
            let (pool, mut left, mut buffers) = (pool.build().unwrap(), 60 * GIB, Vec::new());
            let [creates, _] = creates_and_maps(rig, || {
                while left >= lens.start {
                    let len = lens.start + buffers.len() * 7_919_000 % lens.len();
                    buffers.push(pool.alloc(len.min(left)).unwrap());
                    left -= len.min(left).next_multiple_of(256);
                }
            });
            assert!(creates <= 3072 && creates == handles(rig), "{creates} for {lens:?}");
            assert!(rig.used(&rig.gpu) == pool.reserved() && pool.reserved() > 59 * GIB);
            let last = buffers.last().unwrap();
            rig.assert_usable(last.address().offset(last.len() - 4096), 4096);
            drop(buffers);
            pool.trim().unwrap();
            assert_eq!((handles(rig), rig.used(&rig.gpu)), (0, 0));
        }
    });
}

#[test]
fn a_fill_and_a_copy_cross_large_and_small_pages() {
    on(&[Cuda], &[], |rig| {
        let pool = pool(&rig.gpu, Kind::Device);
        let (_small, large) = (pool.alloc(MIB).unwrap(), pool.alloc(42 * MIB).unwrap());
        assert_eq!(handles(rig), 3);
        rig.assert_usable(large.address(), large.len());
    });
}

#[test]
fn all_handles_of_a_hip_range_have_one_size() {
    on(&[Hip6, Hip7], &[], |rig| {
        let pool = by_pages(rig).unwrap();
        let _buffers = [PAGE, 32 * PAGE, 3 * PAGE].map(|len| pool.alloc(len).unwrap());
        assert_eq!(handles(rig), 36);

        let large = Pool::builder(rig.gpu.source(Kind::Device).unwrap()).growth(Growth::Pages);
        let _buffer = large.step(ByteSize::mib(32)).build().unwrap().alloc(64 * MIB).unwrap();
        assert_eq!(handles(rig), 38);
        drop(_buffer);
        moorage::collect();

        let range = reserve(rig, 8);
        // SAFETY: the pages are in the range, and empty.
        unsafe { range.commit_pieces(0, &[PAGE, 4 * PAGE]) }.unwrap();
        assert_eq!(handles(rig), 41);
    });
}

#[test]
fn a_commit_of_many_pages_can_still_be_decommitted_anywhere() {
    on(&[Cuda], &[], |rig| {
        let range = reserve(rig, 64);
        // SAFETY: the pages are in the range, and the backend refuses the one misuse.
        unsafe {
            range.commit(0, 32 * PAGE).unwrap();
            range.decommit(7 * PAGE, PAGE).unwrap();
            range.commit_pieces(32 * PAGE, &[16 * PAGE, 16 * PAGE]).unwrap();
            assert_says(range.decommit(31 * PAGE, 2 * PAGE), "only a part of a piece");
            assert_eq!(handles(rig), 33);
            range.decommit(31 * PAGE, 17 * PAGE).unwrap();
        }
        assert_eq!((handles(rig), rig.used(&rig.gpu)), (31, 46 * PAGE));
    });
}

#[test]
fn a_request_above_the_gpus_memory_creates_no_page_and_awaits_no_stream() {
    on(MAPPING, &[(MEMORY, "256MiB")], |rig| {
        let (pool, stream) = (by_pages(rig).unwrap(), rig.gpu.stream().unwrap());
        let (mut pending, _stall) = (pool.alloc(4 * MIB).unwrap(), rig.stall(stream.raw()));
        pending.fill(1, &stream).unwrap();
        drop(pending);
        let calls = rig.calls(c"");
        assert_refused(pool.alloc(320 * MIB), "there is only 256.00 MiB of");
        assert_eq!(rig.calls(c""), calls);
    });
}

#[test]
fn a_request_above_what_is_free_creates_no_page() {
    on(MAPPING, &[(MEMORY, "256MiB")], |rig| {
        let (pool, _others) = (by_pages(rig).unwrap(), rig.chunk(Kind::Device, 128 * MIB));
        let refuse = || assert_refused(pool.alloc(130 * MIB), "only 128.00 MiB of");
        assert_eq!(creates_and_maps(rig, refuse), [0, 0]);
        pool.alloc(128 * MIB).unwrap();
    });
}

#[test]
fn a_warm_up_above_what_is_free_allocates_no_segment() {
    on(MAPPING, &[(MEMORY, "256MiB")], |rig| {
        let pool = BlockPool::builder(rig.gpu.source(Kind::Device).unwrap(), 8 * MIB);
        let (pool, _others) =
            (pool.blocks_per_segment(1).build().unwrap(), rig.chunk(Kind::Device, 128 * MIB));
        let allocations = || rig.calls(c"MemAlloc_v2") + rig.calls(c"hipMalloc");
        let before = allocations();
        assert_says(pool.warm_up(17), "only 128.00 MiB of");
        pool.warm_up(16).unwrap();
        assert_eq!(allocations() - before, 16);
    });
}

#[test]
fn a_rivals_idle_memory_is_given_back_before_a_page_is_created() {
    on(&[Cuda], &[(MEMORY, "256MiB")], |rig| {
        let [pool, rival] = [(); 2].map(|()| pool(&rig.gpu, Kind::Device));
        rival.warm_up(ByteSize::mib(128)).unwrap();
        assert_eq!(creates_and_maps(rig, || drop(pool.alloc(192 * MIB).unwrap())), [6, 6]);
    });
}

#[test]
fn a_driver_that_has_less_than_it_says_is_tried_again_only_once_memory_is_freed() {
    let settings = [(MEMORY, "256MiB"), ("MOORAGE_DOUBLE_QUIRKS", "overstates-free")];
    on(&[Cuda], &settings, |rig| {
        let (pool, others) = (pool(&rig.gpu, Kind::Device), rig.chunk(Kind::Device, 2 * PAGE));
        let whole = 256 * MIB - PAGE;
        // Seven large pages, of which the last fails: once out of turn, and once in the queue.
        let refuse = || assert_refused(pool.alloc(whole), "cuMemCreate");
        assert_eq!(creates_and_maps(rig, refuse), [14, 0]);
        drop(others);
        pool.alloc(whole).unwrap();
    });
}

#[test]
fn a_passing_refusal_of_a_large_commit_is_retried() {
    on(&[Cuda], &[], |rig| {
        let pool = pool(&rig.gpu, Kind::Device);
        rig.fail(c"MemCreate", 1, OUT_OF_MEMORY);
        assert_eq!(creates_and_maps(rig, || drop(pool.alloc(64 * MIB).unwrap())), [4, 2]);
    });
}

#[test]
fn an_integrated_gpu_is_not_taken_at_its_word_on_what_is_free() {
    on(MAPPING, &[(MEMORY, "256MiB"), ("MOORAGE_DOUBLE_QUIRKS", "integrated")], |rig| {
        assert_eq!(by_pages(rig).unwrap().alloc(200 * MIB).unwrap().len(), 200 * MIB);
        moorage::collect();
    });
}
