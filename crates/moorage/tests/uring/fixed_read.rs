//! One real read into a fixed buffer.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd};

use io_uring::{IoUring, opcode, types};
use moorage::Address;
use rustix::fs::{MemfdFlags, memfd_create};

pub(crate) fn ring_fd(ring: &IoUring) -> BorrowedFd<'_> {
    // SAFETY: the ring keeps its descriptor open while it is borrowed.
    unsafe { BorrowedFd::borrow_raw(ring.as_raw_fd()) }
}

/// Has the kernel read `contents` from a file to `address`, through the fixed buffer at `index`.
///
/// # Safety
///
/// No reference points to the bytes that the buffer holds for this address.
pub(crate) unsafe fn fixed_read(
    ring: &mut IoUring,
    index: u16,
    address: Address,
    contents: &[u8],
) -> io::Result<()> {
    let mut file = File::from(memfd_create("contents", MemfdFlags::CLOEXEC)?);
    file.write_all(contents)?;
    let (fd, len) = (types::Fd(file.as_raw_fd()), contents.len() as u32);
    let read = opcode::ReadFixed::new(fd, address.as_ptr(), len, index).offset(0).build();
    // SAFETY: the file outlives the read, which ends below. The caller vouches for the bytes.
    unsafe { ring.submission().push(&read) }.unwrap();
    ring.submit_and_wait(1)?;
    let result = ring.completion().next().unwrap().result();
    if result < 0 {
        return Err(io::Error::from_raw_os_error(-result));
    }
    assert_eq!(result as u32, len, "a short read");
    Ok(())
}
