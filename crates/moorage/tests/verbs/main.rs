//! The verbs domain. Its tests need Soft-RoCE, which `scripts/soft-roce` supplies, or build a
//! double of libibverbs against the real headers.
#![cfg(feature = "verbs")]

mod devices;
mod double;
mod gpu;
mod loans;
#[path = "../uring/pages.rs"]
mod pages;
#[path = "../uring/process.rs"]
mod process;
mod queue_pair;
mod regions;
mod registered_pages;
#[path = "../uring/sleep.rs"]
mod sleep;
mod transfers;

use std::any::Any;

use moorage::backend::verbs::{MemoryRegion, Verbs};
use moorage::memory::Span;
use moorage::region::Registration;
use moorage::{Access, Descriptor, Error, Result};

use crate::queue_pair::QueuePair;

const PAGE: usize = 4096;

fn register(verbs: &Verbs, span: Span, access: Access) -> Result<Box<dyn Registration>> {
    // SAFETY: the tests pass spans of `Pages`, which gives out no references.
    unsafe { verbs.domain().register(span, access) }
}

fn region(registration: &dyn Registration) -> &MemoryRegion {
    (registration as &dyn Any).downcast_ref().unwrap()
}

/// The rkey, as a peer finds it.
fn rkey(registration: &dyn Registration) -> u32 {
    u32::from_le_bytes(registration.key().try_into().unwrap())
}

/// The address and rkey that a peer reads from the descriptor's wire form.
fn target(descriptor: &Descriptor) -> (u64, u32) {
    let received = Descriptor::from_bytes(&descriptor.to_bytes()).unwrap();
    let key = received.key("verbs").unwrap().try_into().unwrap();
    (received.address().0, u32::from_le_bytes(key))
}

fn remote(span: Span, offset: usize) -> u64 {
    span.address.offset(offset).0 as u64
}

fn peer(verbs: &Verbs) -> QueuePair {
    // SAFETY: each test drops its peers before its `Verbs`, and gives them only keys of `Pages`.
    unsafe { QueuePair::connect(verbs.protection_domain()) }
}

#[track_caller]
fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}
