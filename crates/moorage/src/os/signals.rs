//! Keeping the program's signals away from a thread of the library.

use std::mem::MaybeUninit;
use std::{io, ptr, thread};

/// Starts a thread that takes no signals but those of its own faults.
///
/// A program may block a signal in all the threads that it knows of, to receive it by `sigwait` or a
/// `signalfd`. The kernel would then deliver it here, which for most signals ends the process.
pub(crate) fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    let builder = thread::Builder::new().name(name.into());
    let (mut blocked, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises the set, and the mask that changes is only this thread's.
    unsafe {
        libc::sigfillset(blocked.as_mut_ptr());
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGSYS] {
            libc::sigdelset(blocked.as_mut_ptr(), fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), before.as_mut_ptr());
    }
    // The new thread inherits the mask, so it is never without it.
    let spawned = builder.spawn(body);
    // SAFETY: the call above initialised `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    spawned
}
