//! The io_uring domain, against the real kernel.
#![cfg(feature = "uring")]

mod cache;
mod fixed_read;
mod loans;
mod pages;
mod process;
mod reads;
mod refusals;
mod registered_pages;
mod sleep;

use std::any::Any;
use std::sync::Arc;

use io_uring::IoUring;
use moorage::backend::uring::{FixedBuffer, Uring};
use moorage::memory::Span;
use moorage::region::{Domain, Registration};
use moorage::{Access, Result};

use crate::fixed_read::ring_fd;

const PAGE: usize = 4096;

fn ring_with(slots: usize) -> (IoUring, Arc<dyn Domain>) {
    let ring = IoUring::new(2).unwrap();
    let domain = Uring::on_ring(ring_fd(&ring), slots).unwrap().domain();
    (ring, domain)
}

fn register(domain: &Arc<dyn Domain>, span: Span) -> Result<Box<dyn Registration>> {
    // SAFETY: the tests pass spans of their own mappings.
    unsafe { domain.register(span, Access::LOCAL) }
}

fn index(registration: &dyn Registration) -> u16 {
    (registration as &dyn Any).downcast_ref::<FixedBuffer>().unwrap().index()
}
