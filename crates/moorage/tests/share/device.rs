//! Device memory, on the simulator: many parts, copies on streams, and failing drivers.

use std::thread;
use std::time::Duration;

use moorage::backend::sim::{Call, Sim};
use moorage::conformance::{Outcome, Report};
use moorage::pool::{Growth, Loan};
use moorage::share::Import;
use moorage::{ByteSize, Descriptor, Error, Kind, Pool, Result, Ticket};

use crate::support::*;

const PAGE: usize = 64 << 10;

fn gpu() -> Sim {
    Sim::builder().page_size(ByteSize(PAGE)).build().unwrap()
}

fn pool_on(gpu: &Sim, growth: Growth) -> Pool {
    let builder = Pool::builder(gpu.source(Kind::Device).unwrap()).growth(growth);
    // SAFETY: the tests touch only what is on loan.
    unsafe { builder.step(ByteSize(PAGE)).shareable() }.build().unwrap()
}

fn lend_on(gpu: &Sim, pool: &Pool, len: usize) -> (Loan, Ticket) {
    let mut buffer = pool.alloc(len).unwrap();
    buffer.upload(0, &pattern(len), &gpu.stream().unwrap()).unwrap();
    buffer.lend(ALL).unwrap()
}

/// A loan of more pages than travel at once.
pub(crate) fn loan_of_many_parts() -> (Loan, Ticket) {
    let gpu = gpu();
    lend_on(&gpu, &pool_on(&gpu, Growth::Pages), 100 * PAGE)
}

pub(crate) fn open_for(gpu: &Sim, descriptor: &Descriptor) -> Result<Import> {
    open_on(descriptor, &gpu.source(Kind::Device).unwrap())
}

fn shares_both_ways(growth: Growth) {
    const LEN: usize = 100 * PAGE;
    let peer = Peer::start(|link| {
        let (gpu, descriptor, whole) = (gpu(), link.receive(), pattern(LEN));
        let stream = gpu.stream().unwrap();
        // These end before, at and after the end of a batch of parts.
        for len in [1, 15 * PAGE, 16 * PAGE, 17 * PAGE, 32 * PAGE, LEN - 7] {
            let import = open_for(&gpu, &descriptor.part(7, len).unwrap()).unwrap();
            let mut bytes = vec![0; len];
            import.download(0, &mut bytes, &stream).unwrap();
            assert!(bytes == whole[7..][..len]);
            assert!(matches!(import.read(0, &mut [0]), Err(Error::NotCpuAccessible(_))));
        }
        open_for(&gpu, &descriptor).unwrap().upload(0, &vec![9; LEN], &stream).unwrap();
        assert_eq!((gpu.violations(), gpu.allocations()), (vec![], 0));
    });
    let gpu = gpu();
    let pool = pool_on(&gpu, growth);
    let neighbour = pool.alloc(300).unwrap();
    let (loan, ticket) = lend_on(&gpu, &pool, LEN);
    peer.link.send(loan.descriptor());
    peer.finish();
    complete(ticket);
    let mut bytes = vec![0; LEN];
    loan.wait().unwrap().download(0, &mut bytes, &gpu.stream().unwrap()).unwrap();
    assert!(bytes.iter().all(|&byte| byte == 9));
    drop((neighbour, pool));
    assert_eq!((gpu.violations(), gpu.allocated_bytes()), (vec![], 0));
}

#[test]
fn a_hundred_pages_are_shared() {
    shares_both_ways(Growth::Pages);
}

#[test]
fn segments_are_shared() {
    shares_both_ways(Growth::Segments);
}

#[test]
fn copies_on_two_streams_are_ordered() {
    let gpu = gpu();
    let (pool, [first, second]) =
        (pool_on(&gpu, Growth::Pages), [(); 2].map(|()| gpu.stream().unwrap()));
    let (loan, ticket) = lend_on(&gpu, &pool, 100);
    let mut import = open_for(&gpu, loan.descriptor()).unwrap();
    let (mut sevens, mut target) = (pool.alloc(10).unwrap(), pool.alloc(6).unwrap());
    sevens.fill(7, &first).unwrap();
    sevens.copy_to_import(1..4, &mut import, 50, &first).unwrap();
    target.copy_from_import(1, &import, 49..54, &second).unwrap();
    let (mut bytes, old) = ([0; 5], pattern(100));
    target.download(1, &mut bytes, &second).unwrap();
    assert_eq!(bytes, [old[49], 7, 7, 7, old[53]]);
    assert_fails(target.copy_from_import(0, &import, 0..7, &first), "out of bounds");
    assert_fails(sevens.copy_to_import(0..10, &mut import, 91, &first), "out of bounds");
    complete(ticket);
    assert_eq!(gpu.violations(), [""; 0]);
}

#[test]
fn a_drop_does_not_unmap_under_a_copy() {
    let gpu = gpu();
    let (pool, stream) = (pool_on(&gpu, Growth::Pages), gpu.stream().unwrap());
    let (loan, ticket) = lend_on(&gpu, &pool, 100);
    let (import, mut target) =
        (open_for(&gpu, loan.descriptor()).unwrap(), pool.alloc(100).unwrap());
    complete(ticket);
    let stall = gpu.stall(&stream);
    target.copy_from_import(0, &import, 0..100, &stream).unwrap();
    let dropping = thread::spawn(|| drop(import));
    let loan = loan.wait_timeout(Duration::from_millis(50)).unwrap_err().value;
    drop(stall);
    dropping.join().unwrap();
    assert_eq!((loan.poll(), gpu.violations()), (Ok(true), vec![]));
}

#[test]
fn after_a_failed_stream_the_mapping_stays() {
    let gpu = gpu();
    let (pool, stream) = (pool_on(&gpu, Growth::Pages), gpu.stream().unwrap());
    let (loan, ticket) = lend_on(&gpu, &pool, 100);
    let (import, mut target) =
        (open_for(&gpu, loan.descriptor()).unwrap(), pool.alloc(100).unwrap());
    complete(ticket);
    gpu.fail_nth_of(Call::Record, 0);
    assert_fails(target.copy_from_import(0, &import, 0..100, &stream), "an injected failure");
    drop(import);
    assert_eq!((loan.mappings(), loan.poll(), gpu.violations()), (1, Ok(false), vec![]));
}

#[test]
fn a_failed_export_or_import_leaves_no_mapping() {
    let gpu = gpu();
    let (loan, ticket) = lend_on(&gpu, &pool_on(&gpu, Growth::Pages), 40 * PAGE);
    for call in [Call::Export, Call::Attach] {
        gpu.fail_nth_of(call, 0);
        assert_fails(open_for(&gpu, loan.descriptor()), "an injected failure");
        gpu.fail_nth_of(call, 0).exhausted();
        assert!(open_for(&gpu, loan.descriptor()).unwrap_err().is_exhaustion());
        assert_eq!(loan.mappings(), 0);
    }
    open_for(&gpu, loan.descriptor()).unwrap();
    complete(ticket);
    assert_eq!((loan.poll(), gpu.violations()), (Ok(true), vec![]));
}

#[test]
fn a_commit_that_runs_out_midway_keeps_nothing() {
    let gpu =
        Sim::builder().page_size(ByteSize(PAGE)).capacity(ByteSize(4 * PAGE)).build().unwrap();
    let source = gpu.source(Kind::Device).unwrap().shareable().unwrap();
    let range = source.reserve(8 * PAGE, PAGE).unwrap();
    // SAFETY: the pages are in the range, and the first commit fails.
    unsafe {
        assert!(range.commit(0, 5 * PAGE).unwrap_err().is_exhaustion());
        assert_eq!(gpu.device_bytes(), 0);
        range.commit(0, 4 * PAGE).unwrap();
    }
}

#[test]
fn memory_that_the_simulator_cannot_share_is_refused_at_build() {
    let address_only = Sim::builder().address_only().build().unwrap();
    for source in [gpu().source(Kind::Pinned), address_only.source(Kind::Device)] {
        // SAFETY: nothing is lent.
        let builder = unsafe { Pool::builder(source.unwrap()).shareable() };
        assert_fails(builder.build(), "shares only device memory");
    }
}

#[test]
fn the_conformance_checks_map_the_hosts_and_the_simulators_loans() {
    let (gpu, mut report) = (gpu(), Report::new());
    report.check_source("host", &host(), &moorage::backend::host::Host::stream());
    report.check_source("sim", &gpu.source(Kind::Device).unwrap(), &gpu.stream().unwrap());
    let shared = report.checks().iter().filter(|check| check.name.starts_with("shared"));
    assert_eq!(shared.filter(|it| matches!(it.outcome, Outcome::Passed)).count(), 4, "{report}");
}
