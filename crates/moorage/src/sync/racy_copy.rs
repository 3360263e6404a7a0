//! Copying bytes that another thread or process may be writing, which then come out mixed.
//!
//! In `ptr::copy` such a race is undefined behaviour. In inline assembly it is not: the compiler must
//! take the block for what the machine does, and that is a relaxed atomic access to each byte.

/// # Safety
///
/// Both ranges are mapped, and nothing else holds a reference into `target`.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
#[inline]
pub(crate) unsafe fn racy_copy(target: *mut u8, source: *const u8, len: usize) {
    let memmove: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: this is a call by the C convention, for which the stack is aligned on entry to the
    // block. The caller vouches for the ranges.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!(
            "call {}", in(reg) memmove, in("rdi") target, in("rsi") source, in("rdx") len,
            clobber_abi("C"),
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!(
            "blr {}", in(reg) memmove, in("x0") target, in("x1") source, in("x2") len,
            clobber_abi("C"),
        );
    }
}

/// # Safety
///
/// Both ranges are mapped, and nothing else holds a reference into `target`.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) unsafe fn racy_copy(target: *mut u8, source: *const u8, len: usize) {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    // SAFETY: the caller vouches for the ranges, and the source is only read.
    let copy = |at| unsafe {
        let byte = AtomicU8::from_ptr(source.add(at).cast_mut()).load(Relaxed);
        AtomicU8::from_ptr(target.add(at)).store(byte, Relaxed);
    };
    // The ranges may overlap, so each byte is read before it is overwritten.
    if target.cast_const() <= source {
        (0..len).for_each(copy);
    } else {
        (0..len).rev().for_each(copy);
    }
}
