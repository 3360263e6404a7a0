//! Reserved ranges, committed page by page.

use moorage::backend::sim::Sim;
use moorage::{Access, ByteSize, Error, Kind};

use crate::support::*;

#[test]
fn only_committed_pages_count_against_the_capacity() {
    let sim = Sim::builder().capacity(ByteSize::mib(8)).build().unwrap();
    let pages = Pages::reserve(&sim, 1000).unwrap();
    assert!(pages.span(0, 1).address.0.is_multiple_of(2 * MIB));
    assert_eq!(sim.device_bytes(), 0);

    pages.commit(0, 3).unwrap();
    assert!(pages.commit(500, 2).unwrap_err().is_exhaustion());
    assert_eq!(sim.device_bytes(), 6 * MIB);
    pages.decommit(1, 1).unwrap();
    pages.commit(500, 2).unwrap();
    assert_eq!((sim.device_bytes(), sim.allocated_bytes()), (8 * MIB, 8 * MIB));

    drop(pages);
    assert_eq!((sim.allocations(), sim.device_bytes(), sim.allocated_bytes()), (0, 0, 0));
    assert_clean(&sim);
}

#[test]
fn a_hole_comes_back_dirty_and_spares_its_neighbours() {
    let sim = Sim::builder().page_size(ByteSize(65_536)).build().unwrap();
    let (stream, pages) = (sim.stream().unwrap(), Pages::reserve(&sim, 4).unwrap());
    pages.commit(0, 2).unwrap();
    pages.commit(2, 2).unwrap();
    fill(&stream, pages.span(0, 4), 9).unwrap();
    stream.synchronize().unwrap();

    pages.decommit(1, 2).unwrap();
    pages.commit(1, 2).unwrap();
    assert!(holds(&sim, pages.span(0, 1), 9) && holds(&sim, pages.span(3, 1), 9));
    assert!(holds(&sim, pages.span(1, 2), Sim::DIRTY));
    assert_clean(&sim);
}

#[test]
fn a_key_may_span_commits_and_never_covers_a_hole() {
    let sim = Sim::new();
    let (card, pages) = (sim.domain(), Pages::reserve(&sim, 4).unwrap());
    pages.commit(0, 2).unwrap();
    pages.commit(2, 1).unwrap();
    let _key = register(&card, pages.span(0, 3), Access::LOCAL).unwrap();
    assert_clean(&sim);

    assert_fails(register(&card, pages.span(2, 2), Access::LOCAL), "uncommitted");
    pages.decommit(1, 1).unwrap();
    assert_violations(&sim, &["uncommitted", "still registered"]);
}

#[test]
fn the_inspector_sees_each_commit_as_an_allocation() {
    let sim = Sim::new();
    let pages = Pages::reserve(&sim, 4).unwrap();
    let inspect = |page| sim.inspector().inspect(pages.span(page, 1).address).unwrap();
    pages.commit(0, 2).unwrap();
    pages.commit(2, 1).unwrap();
    let (first, second) = (inspect(1).unwrap(), inspect(2).unwrap());
    assert_eq!((first.span, second.span, inspect(3)), (pages.span(0, 2), pages.span(2, 1), None));

    pages.decommit(2, 1).unwrap();
    pages.commit(2, 1).unwrap();
    assert_ne!(inspect(2).unwrap().id, second.id);
}

#[test]
fn an_address_only_device_commits_100_gib() {
    let sim = Sim::builder().address_only().build().unwrap();
    let (stream, pages) = (sim.stream().unwrap(), Pages::reserve(&sim, 1 << 20).unwrap());
    let count = 100 * GIB / (2 * MIB);
    (0..count).step_by(10).try_for_each(|first| pages.commit(first, 10)).unwrap();
    assert_eq!(sim.device_bytes(), 100 * GIB);
    fill(&stream, pages.span(0, count), 0).unwrap();
    stream.synchronize().unwrap();
    pages.decommit(0, count).unwrap();
    assert_eq!(sim.device_bytes(), 0);
    assert_clean(&sim);
}

#[test]
fn bad_ranges_name_their_cause() {
    let sim = Sim::new();
    let source = sim.source(Kind::Device).unwrap();
    assert_fails(source.reserve(0, 2 * MIB), "invalid size");
    assert_fails(source.reserve(3 * MIB, 2 * MIB), "invalid size");
    assert_fails(source.reserve(2 * MIB, MIB), "invalid page");
    assert_fails(source.reserve(6 * MIB, 6 * MIB), "power of two");
    assert!(source.reserve(1 << 62, 2 * MIB).unwrap_err().is_exhaustion());
    let pinned = sim.source(Kind::Pinned).unwrap();
    assert_eq!(pinned.page_size(), None);
    assert_fails(pinned.reserve(2 * MIB, 2 * MIB), "cannot grow by pages");

    let range = source.reserve(8 * MIB, 4 * MIB).unwrap();
    // SAFETY: the device checks the pages.
    let commit = |offset, len| unsafe { range.commit(offset, len) };
    assert_fails(commit(2 * MIB, 4 * MIB), "invalid offset");
    assert_fails(commit(0, 2 * MIB), "invalid length");
    assert!(matches!(commit(4 * MIB, 8 * MIB), Err(Error::OutOfBounds { .. })));
    assert_eq!(sim.device_bytes(), 0);
}
