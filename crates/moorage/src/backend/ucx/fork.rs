//! Noticing `fork` without a system call, which would cost more than a put to shared memory.

use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::error::{Error, Result};
use crate::process::Origin;

/// Tells a forked child from the process that made it.
#[derive(Debug)]
pub(super) struct ForkMark {
    /// A byte that is 1 here and that the kernel clears in a child, if the kernel can.
    byte: Option<NonNull<u8>>,
    origin: Origin,
}

// SAFETY: it owns its page, which is only read after construction.
unsafe impl Send for ForkMark {}
// SAFETY: as above.
unsafe impl Sync for ForkMark {}

impl ForkMark {
    pub(super) fn new() -> Self {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the calls act on a new private page that nothing else knows of.
        let byte = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), 1, protection, MapFlags::PRIVATE).ok().and_then(
                |page| {
                    // Left at 0, the byte sends every check to `origin`.
                    let is_wiped = mm::madvise(page, 1, Advice::LinuxWipeOnFork).is_ok();
                    page.cast::<u8>().write(is_wiped.into());
                    NonNull::new(page.cast())
                },
            )
        };
        Self { byte, origin: Origin::here() }
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        // SAFETY: the page is mapped until `self` drops. The read is volatile because `fork`
        // changes the byte behind the compiler's back.
        let is_marked = self.byte.is_some_and(|byte| unsafe { byte.read_volatile() } == 1);
        if is_marked || self.origin.is_here() { Ok(()) } else { Err(Error::Forked) }
    }
}

impl Drop for ForkMark {
    fn drop(&mut self) {
        if let Some(byte) = self.byte {
            // SAFETY: `new` mapped the page, and nothing else refers to it.
            let _ = unsafe { mm::munmap(byte.as_ptr().cast(), 1) };
        }
    }
}
