//! A ring's sparse table of fixed buffers, and which of its slots are free.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::{fmt, ptr};

use rustix::io::Errno;
use rustix::io_uring::{
    IoringRegisterOp, IoringRsrcFlags, io_uring_ptr, io_uring_register, io_uring_rsrc_register,
    io_uring_rsrc_update2, iovec,
};
use rustix::process::{Resource, getrlimit};

use super::{Uring, unavailable};
use crate::error::{Error, Result};
use crate::memory::Span;
use crate::process::Origin;
use crate::sync::lock;

const CALL: &str = "io_uring_register";

pub(super) struct Table {
    ring: OwnedFd,
    slots: usize,
    /// Oldest first, so that a stale index fails for as long as possible before it names another
    /// buffer. Never locked during a system call.
    free: Mutex<VecDeque<u16>>,
    /// A forked child shares the ring, so its updates would change the parent's table.
    origin: Origin,
}

impl Table {
    pub(super) fn install(ring: OwnedFd, slots: usize) -> Result<Self> {
        if !(1..=Uring::MAX_SLOTS).contains(&slots) {
            let reason = format!("{slots} is not from 1 to {}", Uring::MAX_SLOTS);
            return Err(Error::invalid("slot count", reason));
        }
        let mut request = io_uring_rsrc_register::default();
        request.nr = slots as u32;
        request.flags = IoringRsrcFlags::REGISTER_SPARSE;
        // SAFETY: this is the operation's argument type, and a sparse request points to nothing.
        unsafe { call(&ring, IoringRegisterOp::RegisterBuffers2, &request) }
            .map_err(install_error)?;
        let free = Mutex::new((0..slots as u16).collect());
        Ok(Self { ring, slots, free, origin: Origin::here() })
    }

    /// Pins a span in a free slot, and returns the slot's index.
    pub(super) fn fill(&self, span: Span) -> Result<u16> {
        self.origin.check()?;
        let index = lock(&self.free).pop_front().ok_or_else(|| Error::Exhausted {
            call: CALL,
            requested: span.len,
            detail: format!("all {} slots of the ring's buffer table are taken; raise `slots` of `Uring::on_ring`", self.slots),
        })?;
        if let Err(errno) = self.update(index, span.address.as_ptr(), span.len) {
            lock(&self.free).push_front(index);
            return Err(fill_error(errno, span));
        }
        Ok(index)
    }

    /// Empties a slot. If that fails, the slot stays taken.
    pub(super) fn clear(&self, index: u16) -> Result<()> {
        self.origin.check()?;
        self.update(index, ptr::null_mut(), 0).map_err(update_error)?;
        lock(&self.free).push_back(index);
        Ok(())
    }

    fn update(&self, index: u16, start: *mut u8, len: usize) -> Result<(), Errno> {
        let mut buffer = iovec { iov_base: start.cast(), iov_len: len };
        let mut request = io_uring_rsrc_update2::default();
        request.offset = index.into();
        request.data = io_uring_ptr::new((&raw mut buffer).cast());
        request.nr = 1;
        // SAFETY: this is the operation's argument type, and its one `iovec` outlives the call.
        // The kernel checks the range and pins it, but touches it only for a later submission.
        unsafe { call(&self.ring, IoringRegisterOp::RegisterBuffersUpdate, &request) }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("ring", &self.ring)
            .field("slots", &self.slots)
            .finish_non_exhaustive()
    }
}

/// # Safety
///
/// `operation` takes a `T` and its size, and the pointers in `request` are valid for it.
unsafe fn call<T>(ring: &OwnedFd, operation: IoringRegisterOp, request: &T) -> Result<(), Errno> {
    rustix::io::retry_on_intr(|| {
        // SAFETY: the caller vouches for the request.
        unsafe {
            io_uring_register(ring, operation, ptr::from_ref(request).cast(), size_of::<T>() as u32)
        }
    })
    .map(drop)
}

fn install_error(errno: Errno) -> Error {
    let explain = |hint| unavailable(format!("{}; {hint}", Error::os(CALL, errno)));
    match errno {
        Errno::BUSY => Error::invalid("ring", "it already has a table of fixed buffers"),
        Errno::OPNOTSUPP => Error::invalid("ring", "the descriptor is not an io_uring"),
        Errno::INVAL => explain("a sparse table of buffers needs Linux 5.19"),
        Errno::NOSYS => explain("the kernel lacks io_uring, or a sandbox hides it"),
        Errno::PERM | Errno::ACCESS => explain("a sandbox or the ring's restrictions forbid it"),
        _ => update_error(errno),
    }
}

fn fill_error(errno: Errno, span: Span) -> Error {
    let requested = span.len;
    match (errno, getrlimit(Resource::Memlock).current) {
        // The kernel does not show the user's count, but little else makes pinning give ENOMEM.
        (Errno::NOMEM, Some(limit)) => {
            Error::LockedMemoryLimit { requested, limit: limit as usize }
        }
        (Errno::NOMEM, None) => Error::Exhausted {
            call: CALL,
            requested,
            detail:
                "the kernel is out of memory; add memory, or raise the control group's memory.max"
                    .into(),
        },
        (Errno::FAULT | Errno::OPNOTSUPP, _) => Error::invalid(
            "span",
            format_args!(
                "io_uring cannot pin the {requested} bytes at {}: they are unmapped, read-only \
                 or part of a file on disk",
                span.address
            ),
        ),
        _ => update_error(errno),
    }
}

fn update_error(errno: Errno) -> Error {
    match errno {
        Errno::EXIST => {
            Error::Unsupported("a single-issuer ring takes calls only from its own thread".into())
        }
        Errno::NXIO => Error::invalid("ring", "its table of fixed buffers was removed"),
        _ => Error::os(CALL, errno),
    }
}
