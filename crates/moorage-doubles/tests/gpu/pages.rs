//! Growth by pages.

use moorage::Kind;
use moorage::memory::Reservation;
use moorage_doubles::Double::{self, Cuda, Hip5, Hip6, Hip7};

use crate::child::on;
use crate::rig::{ILLEGAL_ADDRESS, OUT_OF_MEMORY, Rig};
use crate::{PAGE, assert_says};

pub(crate) const MAPPING: &[Double] = &[Cuda, Hip6, Hip7];

pub(crate) fn reserve(rig: &Rig, pages: usize) -> Box<dyn Reservation> {
    rig.gpu.source(Kind::Device).unwrap().reserve(pages * PAGE, PAGE).unwrap()
}

#[test]
fn any_page_of_a_run_can_be_given_back() {
    on(MAPPING, &[], |rig| {
        let range = reserve(rig, 1 << 15);
        let page = |number| range.address().offset(number * PAGE);
        assert!(page(0).0.is_multiple_of(PAGE));
        // SAFETY: the pages are in the range, in the right state, and idle.
        unsafe {
            range.commit(PAGE, 3 * PAGE).unwrap();
            rig.assert_usable(page(1), 3 * PAGE);
            range.decommit(2 * PAGE, PAGE).unwrap();
            assert_eq!(rig.used(&rig.gpu), 2 * PAGE);
            assert_ne!(rig.try_fill(0, page(2), 1, 0), 0);
            assert_eq!(rig.value(page(1), PAGE), rig.value(page(3), PAGE));
            range.commit(2 * PAGE, PAGE).unwrap();
        }
        rig.assert_usable(page(1), 3 * PAGE);
        drop(range);
        assert_eq!(rig.used(&rig.gpu), 0);
    });
}

#[test]
fn a_commit_that_fails_at_any_step_commits_nothing() {
    on(MAPPING, &[], |rig| {
        let range = reserve(rig, 4);
        // SAFETY: the pages are in the range, and each attempt leaves the last three empty.
        let commit = |offset, len| unsafe { range.commit(offset, len) };
        commit(0, PAGE).unwrap();
        let (live, calls) = (rig.live(), rig.calls(c"Mem"));
        commit(PAGE, 3 * PAGE).unwrap();
        let steps = rig.calls(c"Mem") - calls;
        assert_eq!(steps, 7);
        // SAFETY: they were just committed.
        unsafe { range.decommit(PAGE, 3 * PAGE) }.unwrap();
        for step in 0..steps {
            rig.fail(c"Mem", step, OUT_OF_MEMORY);
            assert!(commit(PAGE, 3 * PAGE).unwrap_err().is_exhaustion());
            assert_eq!((rig.live(), rig.used(&rig.gpu)), (live, PAGE), "step {step}");
        }
        rig.assert_usable(range.address(), PAGE);
    });
}

#[test]
fn a_decommit_that_fails_at_any_step_frees_the_rest_when_it_is_tried_again() {
    on(MAPPING, &[], |rig| {
        let range = reserve(rig, 3);
        for step in 0..6 {
            // SAFETY: the pages are in the range, in the right state, and idle.
            unsafe {
                range.commit(0, 3 * PAGE).unwrap();
                rig.assert_usable(range.address(), 3 * PAGE);
                rig.fail(c"Mem", step, ILLEGAL_ADDRESS);
                range.decommit(0, 3 * PAGE).unwrap_err();
                assert_eq!(rig.used(&rig.gpu), PAGE, "step {step}");
                range.decommit(0, 3 * PAGE).unwrap();
            }
            assert_eq!(rig.used(&rig.gpu), 0, "step {step}");
        }
    });
}

#[test]
fn a_commit_clears_what_a_failed_one_could_not_undo() {
    on(MAPPING, &[], |rig| {
        let range = reserve(rig, 2);
        rig.fail(c"SetAccess", 0, OUT_OF_MEMORY);
        rig.fail_too(c"Unmap", 1, ILLEGAL_ADDRESS);
        // SAFETY: the pages are in the range, and the first attempt commits none.
        let commit = || unsafe { range.commit(0, 2 * PAGE) };
        assert!(commit().unwrap_err().is_exhaustion());
        assert_eq!(rig.used(&rig.gpu), PAGE);
        commit().unwrap();
        assert_eq!(rig.used(&rig.gpu), 2 * PAGE);
        rig.assert_usable(range.address(), 2 * PAGE);
    });
}

#[test]
fn sizes_off_the_granularity_never_reach_the_driver() {
    on(MAPPING, &[], |rig| {
        let (source, calls) = (rig.gpu.source(Kind::Device).unwrap(), rig.calls(c""));
        assert_says(source.reserve(PAGE, 4096), "page size");
        assert_says(source.reserve(6 * PAGE, 3 * PAGE), "page size");
        assert_says(source.reserve(PAGE + 4096, PAGE), "not a positive multiple");
        assert_says(source.reserve(0, PAGE), "not a positive multiple");
        assert_says(source.reserve(1 << 63, PAGE), "overflow");
        assert_eq!(rig.calls(c""), calls);
        assert!(source.reserve(1 << 62, PAGE).unwrap_err().is_exhaustion());
    });
}

#[test]
fn rocm_5_cannot_grow_by_pages() {
    on(&[Hip5], &[], |rig| {
        assert_says(rig.gpu.source(Kind::Device).unwrap().reserve(PAGE, PAGE), "cannot grow");
    });
}
