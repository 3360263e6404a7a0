//! The conformance checks pass a sound backend, and notice one that breaks its contract.

use std::cell::RefCell;
use std::sync::Arc;

use moorage::backend::host::{Host, HostSourceBuilder};
use moorage::backend::sim::Sim;
use moorage::conformance::{Outcome, Report};
use moorage::device::Transport;
use moorage::memory::Span;
use moorage::region::{Domain, Registration};
use moorage::{Access, Device, Kind, MemoryType, Result};

/// Wipes what it registers.
#[derive(Debug)]
struct Wiping(Arc<dyn Domain>);

// SAFETY: it breaks the contract on purpose, on bytes to which the checks hold no reference.
unsafe impl Domain for Wiping {
    fn name(&self) -> &str {
        "wiping"
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory.is_host()
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        // SAFETY: the span is mapped host memory.
        unsafe {
            span.address.as_ptr::<u8>().write_bytes(0, span.len);
            self.0.register(span, access)
        }
    }
}

fn failures_of(domain: Arc<dyn Domain>) -> Vec<&'static str> {
    let mut report = Report::new();
    report.check_transport(&Transport::new(domain), &Device::host());
    let failed = report.checks().iter().filter(|it| matches!(it.outcome, Outcome::Failed(_)));
    failed.map(|check| check.name).collect()
}

#[test]
fn a_domain_that_changes_the_bytes_fails() {
    let sound = Sim::new().domain().domain();
    assert_eq!(failures_of(sound.clone()), [""; 0]);
    assert_eq!(failures_of(Arc::new(Wiping(sound))), ["registering leaves the bytes alone"]);
}

/// Claims to allow overlap, whatever the domain inside it does.
#[derive(Debug)]
struct Boasting(Arc<dyn Domain>);

// SAFETY: the registrations are those of the domain inside.
unsafe impl Domain for Boasting {
    fn name(&self) -> &str {
        "boasting"
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory.is_host()
    }

    fn allows_overlap(&self) -> bool {
        true
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        // SAFETY: the caller's promise.
        unsafe { self.0.register(span, access) }
    }
}

#[test]
fn a_domain_that_wrongly_allows_overlap_fails() {
    let exclusive = Sim::new().domain_builder().exclusive().build().unwrap().domain();
    assert_eq!(failures_of(exclusive.clone()), [""; 0]);
    let failures = failures_of(Arc::new(Boasting(exclusive)));
    assert!(failures.contains(&"overlapping registrations end apart"), "{failures:?}");
}

#[test]
fn every_kind_of_simulated_stream_conforms() {
    let mut report = Report::new();
    for sim in [Sim::new(), Sim::builder().worker_thread().build().unwrap()] {
        let source = sim.source(Kind::Device).unwrap();
        report.check_queue("owned", &source, || sim.stream());
        report.check_queue("foreign", &source, || sim.foreign_stream());
        let theirs = RefCell::new(Vec::new());
        report.check_queue("kept", &source, || {
            let stream = sim.foreign_stream()?;
            theirs.borrow_mut().push(stream.clone());
            // SAFETY: the application's streams outlive the checks, which capture nothing.
            unsafe { sim.kept_stream(stream.raw()) }
        });
        assert_eq!(sim.violations(), [""; 0]);
    }
    assert_eq!((report.passed(), report.failed()), (48, 0), "{report}");
}

#[test]
fn the_hosts_and_a_cards_sources_conform() {
    let mut report = Report::new();
    let prefaulted = HostSourceBuilder::new().prefault().build();
    for source in [prefaulted, Sim::new().domain().source(Kind::Pinned)] {
        report.check_source("source", &source.unwrap(), &Host::stream());
    }
    assert!(report.passed() >= 12 && report.failed() == 0, "{report}");
}
