//! Telling a forked child from the process that made an object.

use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::error::{Error, Result};

/// The process in which an object was made. A child must leave the parent's drivers alone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        Self(process_id())
    }

    #[inline]
    pub(crate) fn is_here(self) -> bool {
        self.0 == process_id()
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.is_here() { Ok(()) } else { Err(Error::Forked) }
    }
}

/// Stands for the page where the kernel will not give one. It stays 0.
static NO_PAGE: AtomicU32 = AtomicU32::new(0);
/// No lock guards it, since a child could inherit that lock held.
static PAGE: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());

/// Kept in a page that the kernel zeroes in a child, so that it takes no system call and no hook.
fn process_id() -> u32 {
    // SAFETY: the pointer is null, or to a word that is never unmapped.
    let known = unsafe { PAGE.load(Ordering::Acquire).as_ref() }.unwrap_or_else(map_page);
    match known.load(Ordering::Relaxed) {
        0 if ptr::eq(known, &NO_PAGE) => std::process::id(),
        0 => {
            known.store(std::process::id(), Ordering::Relaxed);
            std::process::id()
        }
        id => id,
    }
}

/// Threads that race here each map a page, and all of those work.
#[cold]
fn map_page() -> &'static AtomicU32 {
    let (len, rights) = (size_of::<AtomicU32>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: the mapping is new, zeroed and aligned, and is either unmapped here or kept for good.
    let word = unsafe {
        match mmap_anonymous(ptr::null_mut(), len, rights, MapFlags::PRIVATE) {
            Ok(page) if madvise(page, len, Advice::LinuxWipeOnFork).is_ok() => &*page.cast(),
            refused => {
                let _ = refused.and_then(|page| munmap(page, len));
                &NO_PAGE
            }
        }
    };
    PAGE.store(ptr::from_ref(word).cast_mut(), Ordering::Release);
    word
}
