//! Each misuse that the device reports.

use std::thread;

use moorage::backend::sim::Sim;
use moorage::memory::{Allocation, Span};
use moorage::stream::Queue;
use moorage::{Access, Error, Kind};

use crate::support::*;

#[test]
fn releasing_under_queued_work() {
    for kind in [Kind::Device, Kind::Pinned] {
        let sim = Sim::new();
        let stream = sim.stream().unwrap();
        let [source, target, bystander] = [(); 3].map(|()| try_chunk(&sim, kind, 4096).unwrap());
        copy(&stream, target.span(), source.span()).unwrap();
        drop(bystander);
        assert_clean(&sim);
        drop(source);
        stream.synchronize().unwrap();
        drop(target);
        assert_violations(&sim, &["still named by queued work", "a copy: 4096 bytes"]);
    }
}

#[test]
fn releasing_twice_spares_the_next_owner() {
    let sim = Sim::new();
    let source = sim.source(Kind::Device).unwrap();
    let first = source.allocate(256, 256).unwrap();
    let (address, again) = (first.address, Allocation::new(first.address, first.len, first.token));
    // SAFETY: nothing uses it.
    unsafe { source.release(first) }.unwrap();
    let next = chunk(&sim, 256);
    assert_eq!(next.span().address, address);
    // SAFETY: the device checks the allocation.
    assert_eq!(unsafe { source.release(again) }, Err(Error::UnknownAddress(address)));
    assert!(holds(&sim, next.span(), Sim::DIRTY));
    assert_violations(&sim, &["released twice"]);
}

#[test]
fn releasing_or_registering_out_of_order() {
    let (sim, other) = (Sim::new(), Sim::new());
    let chunk = chunk(&sim, 4096);
    let span = chunk.span();
    let _key = register(&other.domain(), span.part(4095, 1).unwrap(), Access::LOCAL).unwrap();
    drop(chunk);
    assert_fails(register(&sim.domain(), span, Access::LOCAL), "released");
    assert_violations(&sim, &["still registered", "sim register"]);
}

#[test]
fn running_past_the_end_writes_nothing() {
    let sim = Sim::new();
    let (stream, page) = (sim.stream().unwrap(), rustix::param::page_size());
    let (small, whole, next) = (chunk(&sim, 256), chunk(&sim, page), chunk(&sim, page));
    assert_eq!(whole.span().address.offset(page), next.span().address);
    for (chunk, len) in [(&small, 257), (&whole, page + 1), (&whole, usize::MAX)] {
        fill(&stream, Span { len, ..chunk.span() }, 0).unwrap();
    }
    stream.synchronize().unwrap();
    assert!([small, whole, next].iter().all(|chunk| holds(&sim, chunk.span(), Sim::DIRTY)));
    assert_violations(&sim, &["out of bounds"; 3]);
}

#[test]
fn copying_onto_the_source() {
    let sim = Sim::new();
    let (stream, chunk) = (sim.stream().unwrap(), chunk(&sim, 512));
    let part = |offset| chunk.span().part(offset, 256).unwrap();
    copy(&stream, part(256), part(0)).unwrap();
    copy(&stream, part(255), part(0)).unwrap();
    assert_violations(&sim, &["overlap their source"]);
}

#[test]
fn mistaking_which_pages_are_committed() {
    let sim = Sim::new();
    let (stream, pages) = (sim.stream().unwrap(), Pages::reserve(&sim, 4).unwrap());
    pages.commit(1, 1).unwrap();
    assert_fails(pages.commit(0, 2), "already committed");
    assert_fails(pages.decommit(1, 2), "not committed");
    assert_eq!(sim.device_bytes(), 2 * MIB);
    fill(&stream, pages.span(1, 1), 0).unwrap();
    pages.decommit(1, 1).unwrap();
    stream.synchronize().unwrap();
    fill(&stream, pages.span(3, 1), 0).unwrap();
    drop(pages);
    let expected = ["already", "not committed", "sim decommit", "a fill", "dropping a mapping"];
    assert_violations(&sim, &expected);
}

#[test]
fn reading_what_is_not_device_memory() {
    let sim = Sim::new();
    let (pinned, ordinary) = (try_chunk(&sim, Kind::Pinned, 256).unwrap(), [0_u8; 8]);
    assert_fails(sim.read(pinned.span().address, &mut [0; 8]), "not device memory");
    assert_fails(sim.read(Span::host(&ordinary).address, &mut [0; 8]), "out of bounds");
    assert_violations(&sim, &["a read or write"; 2]);
}

#[test]
fn using_the_wrong_thread_or_device() {
    let (sim, other) = (Sim::new(), Sim::new());
    let stream = sim.per_thread_stream().unwrap();
    let elsewhere = thread::scope(|scope| scope.spawn(|| queue(&stream).record()).join().unwrap());
    assert_eq!(elsewhere.unwrap_err(), Error::WrongThread);
    assert_violations(&sim, &["another thread"]);
    assert_fails(other.enqueue(&stream, || ()), "invalid stream");
    assert_violations(&other, &[&format!("the stream is sim:{}'s", sim.ordinal())]);
}

#[test]
fn a_panic_in_a_kernel_fails_later_events_of_its_stream() {
    let sim = Sim::new();
    let (stream, other) = (sim.foreign_stream().unwrap(), sim.stream().unwrap());
    let earlier = stream.fence().unwrap();
    sim.enqueue(&stream, || panic!("index {} is too large", 7)).unwrap();
    assert!(sim.finish(&stream));
    assert_eq!((earlier.poll(), other.synchronize()), (Ok(true), Ok(())));
    assert_fails(stream.synchronize(), "index 7 is too large");
    assert_violations(&sim, &["a kernel: panicked"]);
}

#[test]
fn calling_or_destroying_after_a_shutdown() {
    let sim = Sim::new();
    let event = queue(&sim.stream().unwrap()).record().unwrap();
    let pages = Pages::reserve(&sim, 1).unwrap();
    sim.shut_down();
    assert_eq!(pages.commit(0, 1), Err(Error::ShutDown));
    drop((event, pages));
    assert_violations(
        &sim,
        &["called after shutdown", "an event: destroyed", "a mapping: destroyed"],
    );
}

#[test]
fn a_flood_of_them_is_counted_and_not_kept() {
    let sim = Sim::new();
    let address = chunk(&sim, 256).span().address;
    assert!((0..1500).all(|_| sim.read(address, &mut [0]).is_err()));
    assert_eq!(sim.violations()[1000..], ["and 500 more"]);
}
