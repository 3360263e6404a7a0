//! Exported files, each of which keeps physical memory from being freed until it is closed.
//!
//! The caller's file carries a lock. The kernel lifts that once every copy of the descriptor is closed
//! and every mapping of it has ended, in any process.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::sync::Arc;

use crate::mapping::Created;
use crate::state::State;
use crate::status::*;

pub(crate) struct Exported {
    /// The same file, opened apart from the caller's.
    witness: File,
    _memory: Vec<Arc<Created>>,
}

fn reopen(file: &impl AsFd) -> Outcome<File> {
    let path = format!("/proc/self/fd/{}", file.as_fd().as_raw_fd());
    File::options().read(true).write(true).open(path).or(Err(OUT_OF_MEMORY))
}

fn try_lock(file: &File, how: i32) -> bool {
    // SAFETY: the descriptor is open.
    unsafe { libc::flock(file.as_raw_fd(), how | libc::LOCK_NB) == 0 }
}

impl State {
    /// A descriptor of `file` for the caller, which keeps `memory`.
    pub(crate) fn hand_out(&mut self, file: &impl AsFd, memory: Vec<Arc<Created>>) -> Outcome<i32> {
        self.forget_closed_files();
        let (theirs, witness) = (reopen(file)?, reopen(file)?);
        require(try_lock(&theirs, libc::LOCK_SH), NOT_SUPPORTED)?;
        self.exported.push(Exported { witness, _memory: memory });
        Ok(theirs.into_raw_fd())
    }

    /// Frees what only closed files kept. It comes before each look at how much memory is in use.
    pub(crate) fn forget_closed_files(&mut self) {
        self.exported.retain(|it| {
            !(try_lock(&it.witness, libc::LOCK_EX) && try_lock(&it.witness, libc::LOCK_UN))
        });
    }
}
