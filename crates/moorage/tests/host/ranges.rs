use moorage::backend::host::{Host, HostSourceBuilder, limits};
use moorage::{Error, Kind};

use crate::kernel::{mapping, page, resident};

#[test]
fn holes_give_back_memory_without_splitting_the_mapping() {
    let (step, size) = (4 * page(), 1024 * page());
    let range = HostSourceBuilder::new().prefault().build().unwrap().reserve(size, step).unwrap();
    let start = range.address();
    assert_eq!((start.0 % step, resident(start, size)), (0, 0));
    // SAFETY: pages are committed before they are used, and not used after they are given back.
    unsafe {
        range.commit(0, size).unwrap();
        assert_eq!(resident(start, size), size);
        start.as_ptr::<u8>().write_bytes(9, size);
        for offset in (0..size).step_by(2 * step) {
            range.decommit(offset, step).unwrap();
        }
        assert_eq!(resident(start, size), size / 2);
        assert!(mapping(start).0 >= start.0 + size);
        range.commit(0, step).unwrap();
        assert_eq!((*start.as_ptr::<u8>(), *start.offset(step).as_ptr::<u8>()), (0, 9));
    }
}

#[test]
fn offsets_past_four_gibibytes_are_distinct() {
    let range = Host::source(Kind::Host).unwrap().reserve(1 << 33, page()).unwrap();
    let offsets = [0, 1 << 31, 1 << 32, (1 << 33) - page()];
    let word = |offset| range.address().offset(offset).as_ptr::<usize>();
    // SAFETY: each page is committed once, before it is used.
    unsafe {
        for offset in offsets {
            range.commit(offset, page()).unwrap();
            word(offset).write(offset);
        }
        assert_eq!(offsets.map(|offset| word(offset).read()), offsets);
    }
}

#[test]
fn commits_stop_at_what_the_machine_can_back() {
    let (size, step) = (1 << 44, 64 << 20);
    let source = Host::source(Kind::Host).unwrap();
    let fill = || {
        let range = source.reserve(size, step).unwrap();
        // SAFETY: each page is committed once, and none is used.
        unsafe {
            assert!(range.commit(0, size).unwrap_err().is_exhaustion());
            let refused = (0..size).step_by(step).find(|&at| range.commit(at, step).is_err());
            range.decommit(0, step).unwrap();
            range.commit(refused.unwrap(), step).unwrap();
            refused.unwrap()
        }
    };
    let (limits, backed) = (limits(), fill());
    assert!(backed + step > limits.physical_memory.min(limits.cgroup_memory.unwrap_or(usize::MAX)));
    assert_eq!(fill(), backed, "a dropped range returns its share");
}

#[test]
fn senseless_ranges_are_refused() {
    let source = Host::source(Kind::Host).unwrap();
    for (size, step) in [(0, page()), (page(), 0), (page(), 64), (page() + 1, page())] {
        assert!(matches!(source.reserve(size, step), Err(Error::Invalid { .. })));
    }
    assert!(source.reserve(1 << 62, page()).unwrap_err().is_exhaustion());
    let pinned = Host::source(Kind::Pinned).unwrap();
    assert!(!pinned.prefers_pages());
    assert!(matches!(pinned.reserve(page(), page()), Err(Error::Unsupported(_))));
}
