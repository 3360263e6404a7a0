//! Fixed reads into buffers that a pool has lent to the kernel.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::time::Duration;

use io_uring::{IoUring, opcode, types};
use moorage::backend::host::Host;
use moorage::backend::uring::FixedBuffer;
use moorage::pool::Loan;
use moorage::{Access, Error, Kind, Pool};

use crate::fixed_read::fixed_read;
use crate::{PAGE, ring_with};

fn ring_and_pool() -> (IoUring, Pool) {
    let (ring, domain) = ring_with(4);
    (ring, Pool::builder(Host::source(Kind::Host).unwrap()).require(domain).build().unwrap())
}

fn slot(loan: &Loan) -> u16 {
    loan.handle::<FixedBuffer>().unwrap().index()
}

#[test]
#[ignore = "needs io_uring"]
fn reads_land_in_lent_buffers_that_share_one_registration() {
    let (mut ring, pool) = ring_and_pool();
    let contents = |round: u8| vec![round; 1000 * usize::from(round)];
    let buffers = [1, 2, 3, 4].map(|round| {
        let (loan, ticket) =
            pool.alloc(contents(round).len()).unwrap().lend(Access::LOCAL).unwrap();
        // SAFETY: the bytes are on loan, and the read is over when `fixed_read` returns.
        unsafe {
            fixed_read(&mut ring, slot(&loan), loan.span().address, &contents(round)).unwrap();
            ticket.complete();
        }
        (round, loan.wait().unwrap())
    });
    for (round, buffer) in &buffers {
        assert_eq!(buffer.as_slice().unwrap(), contents(*round));
    }
    assert_eq!(pool.stats().registrations, 1);
}

#[test]
#[ignore = "needs io_uring"]
fn a_read_that_outlasts_its_loan_harms_no_other_buffer() {
    let (mut ring, pool) = ring_and_pool();
    let (pipe, mut writer) = io::pipe().unwrap();
    let (loan, ticket) = pool.alloc(PAGE).unwrap().lend(Access::LOCAL).unwrap();
    let (address, slot) = (loan.span().address, slot(&loan));
    let read = opcode::ReadFixed::new(types::Fd(pipe.as_raw_fd()), address.as_ptr(), 4, slot);
    // SAFETY: the pipe stays open, and the ticket pending, until the read has completed.
    unsafe { ring.submission().push(&read.offset(u64::MAX).build()) }.unwrap();
    ring.submit().unwrap();

    let cause = Error::from(loan.wait_timeout(Duration::from_millis(20)).unwrap_err());
    assert!(matches!(cause, Error::Timeout { .. }), "{cause}");
    assert_eq!((pool.trim(), pool.stats().pending), (Ok(0), PAGE));
    let mut next = pool.alloc(PAGE).unwrap();
    next.as_mut_slice().unwrap().fill(7);

    writer.write_all(b"late").unwrap();
    ring.submit_and_wait(1).unwrap();
    assert_eq!(ring.completion().next().unwrap().result(), 4);
    // SAFETY: the ticket keeps the bytes mapped, and the read has completed.
    unsafe {
        assert_eq!(&address.as_ptr::<[u8; 4]>().read_volatile(), b"late");
        ticket.complete();
    }
    assert_eq!(next.as_slice().unwrap(), [7; PAGE]);

    drop(next);
    pool.trim().unwrap();
    assert_eq!(pool.reserved(), 0);
    // SAFETY: the slot is empty, or else holds pages that nothing refers to.
    let refusal = unsafe { fixed_read(&mut ring, slot, address, b"gone") }.unwrap_err();
    assert_eq!(refusal.raw_os_error(), Some(libc::EFAULT));
}
