//! Finding the calling thread's [`Warm`] without a function call.
//!
//! In a shared library for x86-64, Rust reaches a thread-local through `__tls_get_addr`. With the
//! registers that must be saved around it, that is a third of a warm allocation. A *TLS descriptor* does
//! the same in four instructions and saves every register. Unlike the initial-exec model, it cannot make
//! `dlopen` fail. Stable Rust has no flag for it, so one word is declared and reached by hand. On AArch64
//! descriptors are the default.

use moorage::pool::Warm;

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    ".pushsection .tbss.moorage_this_thread, \"awT\", @nobits",
    ".globl moorage_this_thread",
    ".hidden moorage_this_thread",
    ".type moorage_this_thread, @tls_object",
    ".size moorage_this_thread, 8",
    ".balign 8",
    "moorage_this_thread: .zero 8",
    ".popsection",
);

/// Where this thread's copy of the word lies, from the thread pointer.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn offset_of_word() -> isize {
    let offset;
    // SAFETY: this is the ABI's sequence, which changes only `rax` and the flags. Before 2.40, glibc may
    // also change vector registers on a thread's first call into a library that `dlopen` loaded.
    unsafe {
        std::arch::asm!(
            "leaq moorage_this_thread@tlsdesc(%rip), %rax",
            "call *moorage_this_thread@tlscall(%rax)",
            out("rax") offset,
            out("xmm0") _, out("xmm1") _, out("xmm2") _, out("xmm3") _,
            out("xmm4") _, out("xmm5") _, out("xmm6") _, out("xmm7") _,
            out("xmm8") _, out("xmm9") _, out("xmm10") _, out("xmm11") _,
            out("xmm12") _, out("xmm13") _, out("xmm14") _, out("xmm15") _,
            options(att_syntax),
        );
    }
    offset
}

/// `None` until the thread has called [`remember`].
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn warm() -> Option<Warm> {
    let word: *const ();
    // SAFETY: the word is this thread's own. It is zero, or holds what `remember` stored on this thread.
    unsafe {
        std::arch::asm!(
            "movq %fs:({0}), {0}",
            inout(reg) offset_of_word() as *const () => word,
            options(att_syntax, nostack, preserves_flags, readonly),
        );
        std::mem::transmute::<*const (), Option<Warm>>(word)
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub(crate) fn remember() {
    // SAFETY: the word is this thread's own, and a `Warm` is laid out as a pointer.
    unsafe {
        std::arch::asm!(
            "movq {}, %fs:({})",
            in(reg) std::mem::transmute::<Warm, *const ()>(Warm::get()),
            in(reg) offset_of_word(),
            options(att_syntax, nostack, preserves_flags),
        );
    }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
pub(crate) fn warm() -> Option<Warm> {
    Some(Warm::get())
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn remember() {}
