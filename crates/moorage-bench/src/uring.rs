//! Reads into a registered pool, against registering the buffer for each read.

use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use io_uring::{IoUring, opcode, types};
use moorage::backend::host::Host;
use moorage::backend::uring::{FixedBuffer, Uring};
use moorage::memory::Span;
use moorage::region::{Domains, Region};
use moorage::{Kind, Pool};

use crate::rounds::{Outcome, interleave, missing, time};

const LEN: usize = 1 << 20;
const READS: usize = 300;

/// The file is in the page cache.
pub(crate) fn registered_read() -> Result<Outcome> {
    let ring = IoUring::new(4).map_err(|cause| missing(format!("it needs io_uring: {cause}")))?;
    // SAFETY: the ring outlives the borrow.
    let domain = Uring::on_ring(unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }, 16)
        .map_err(missing)?
        .domain();
    let mut file = tempfile::tempfile()?;
    file.write_all(&vec![7; LEN])?;
    let ring = std::cell::RefCell::new(ring);
    let read = |span: Span, fixed: Option<&FixedBuffer>| {
        let (ring, index) =
            (&mut *ring.borrow_mut(), fixed.context("it is not registered")?.index());
        let entry = opcode::ReadFixed::new(
            types::Fd(file.as_raw_fd()),
            span.address.as_ptr(),
            LEN as u32,
            index,
        );
        // SAFETY: the read ends below, and nothing else uses the buffer until then.
        unsafe { ring.submission().push(&entry.offset(0).build()) }?;
        ring.submit_and_wait(1)?;
        ensure!(
            ring.completion().next().map(|it| it.result()) == Some(LEN as i32),
            "a read failed"
        );
        Ok(())
    };

    let domains = Domains::new().require(domain);
    let registered = Pool::builder(Host::source(Kind::Host)?).domains(domains.clone()).build()?;
    let plain = Pool::builder(Host::source(Kind::Host)?).build()?;
    let ours =
        |_| registered.alloc(LEN).map_err(Into::into).and_then(|it| read(it.span(), it.handle()));
    let theirs = |_| {
        let buffer = plain.alloc(LEN)?;
        // SAFETY: the buffer outlives the region.
        let region = unsafe { Region::borrow(buffer.span(), &domains) }?;
        read(buffer.span(), region.handle())
    };
    let times = interleave([&mut || time(READS, || (0..READS).try_for_each(ours)), &mut || {
        time(READS, || (0..READS).try_for_each(theirs))
    }])?;
    Ok(Outcome::new("registering for each read", times))
}
