//! GPU memory, played by host memory and files.
//!
//! Soft-RoCE takes no dma-buf, so it shows the fall-back, and the double shows the arguments.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use moorage::backend::verbs::Verbs;
use moorage::memory::{Inspected, Inspector, Span, Vendor};
use moorage::{Access, Address, Error, Kind, MemoryType, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::pages::Pages;
use crate::{PAGE, assert_says, peer, register, remote, rkey};

const GPU: MemoryType = MemoryType::new(Kind::Device, Vendor::Other, 0);

/// A driver with one allocation, which exports plain files of the right size.
#[derive(Debug)]
pub(crate) struct Driver {
    allocation: Span,
    pub(crate) exported: Mutex<Vec<Span>>,
}

impl Driver {
    pub(crate) fn new(allocation: Span) -> Arc<Self> {
        Arc::new(Self { allocation, exported: Mutex::default() })
    }
}

impl Inspector for Driver {
    fn inspect(&self, address: Address) -> Result<Option<Inspected>> {
        let inside = address.0.wrapping_sub(self.allocation.address.0) < self.allocation.len;
        Ok(inside.then(|| Inspected::new(self.allocation, 1)))
    }

    fn dma_buf(&self, span: Span) -> Result<OwnedFd> {
        self.exported.lock().unwrap().push(span);
        let file = File::from(memfd_create("dma-buf", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(span.len as u64).unwrap();
        Ok(file.into())
    }
}

pub(crate) fn gpu_span(address: usize, len: usize) -> Span {
    Span { address: Address(address), len, memory: GPU }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn gpu_memory_is_supported_only_with_an_inspector() {
    let supported = |verbs: &Verbs| {
        [Kind::Host, Kind::Pinned, Kind::Device, Kind::Managed]
            .map(|kind| verbs.domain().supports(MemoryType::new(kind, Vendor::Other, 0)))
    };
    let plain = Verbs::open().unwrap();
    let extended = plain.clone().with_inspector(Driver::new(gpu_span(PAGE, PAGE)));
    assert_eq!(supported(&plain), [true, true, false, false]);
    assert_eq!(supported(&extended), [true, true, true, false]);
    assert_eq!(plain.protection_domain(), extended.protection_domain());
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_card_that_refuses_the_dma_buf_gets_the_address() {
    let pages = Pages::new(PAGE);
    let span = Span { memory: GPU, ..pages.0 };
    let driver = Driver::new(span);
    let verbs = Verbs::open().unwrap().with_inspector(driver.clone());
    let registration = register(&verbs, span, Access::REMOTE_WRITE).unwrap();
    assert_eq!(*driver.exported.lock().unwrap(), [span]);
    peer(&verbs).write(remote(span, 0), rkey(&*registration), b"peer").unwrap();
    assert_eq!(pages.read(0, 4), b"peer");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn both_causes_are_reported_when_both_routes_fail() {
    let pages = Pages::new(2 * PAGE);
    pages.make_read_only();
    let [known, unknown] = [0, PAGE].map(|at| gpu_span(pages.0.address.0 + at, PAGE));
    let verbs = Verbs::open().unwrap().with_inspector(Driver::new(known));
    for (span, first) in [(known, "ibv_reg_dmabuf_mr failed"), (unknown, "no inspector knows")] {
        let error = register(&verbs, span, Access::LOCAL).unwrap_err();
        assert!(matches!(error, Error::Unsupported(_)), "{error}");
        assert_says(&error, first);
        assert_says(&error, "ibv_reg_mr failed: Bad address");
    }
}
