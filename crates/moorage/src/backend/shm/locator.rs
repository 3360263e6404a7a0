//! Finding another process's shared file without its help.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::os::refusal;

/// Names an open file of some process on this machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Locator {
    pub(super) process: u32,
    pub(super) descriptor: u32,
    /// Part of the file's name, since the other two numbers are soon used again.
    pub(super) token: u64,
}

impl Locator {
    pub(super) fn file_name(token: u64) -> String {
        format!("moorage-{token:016x}")
    }

    pub(super) fn to_words(self) -> [u64; 2] {
        [u64::from(self.process) << 32 | u64::from(self.descriptor), self.token]
    }

    pub(super) fn from_words([place, token]: [u64; 2]) -> Self {
        Self { process: (place >> 32) as u32, descriptor: place as u32, token }
    }

    /// The kernel allows this to the processes that may read the owner's `/proc` entries.
    pub(super) fn open(self) -> Result<OwnedFd> {
        let Self { process, descriptor, token } = self;
        let gone = || {
            let reason = format!(
                "process {process} does not hold its memory: that was released, or the process \
                 has ended, is on another machine or is in another PID namespace"
            );
            Error::invalid("shm key", reason)
        };
        let open = |path: &str, flags| {
            fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).map_err(|errno| match errno {
                Errno::NOENT | Errno::SRCH => gone(),
                Errno::ACCESS | Errno::PERM => Error::Unavailable {
                    name: format!("the shared memory of process {process}"),
                    reason: "the process belongs to another user, is not dumpable, or is in \
                             another user namespace, as in a rootless container of its own; \
                             `Shm::sharing` works across those namespaces, on a `LocalGroup`, \
                             which `LocalGroup::from_group` makes of any group"
                        .into(),
                },
                _ => refusal("open", 0, errno),
            })
        };
        // Only a path at first: the number may by now mean a device, which opening would disturb.
        let found = open(&format!("/proc/{process}/fd/{descriptor}"), OFlags::PATH)?;
        let path = format!("/proc/self/fd/{}", found.as_raw_fd());
        let name = fs::readlink(&path, Vec::new()).map_err(|errno| Error::os("readlink", errno))?;
        if !name.as_bytes().starts_with(format!("/memfd:{}", Self::file_name(token)).as_bytes()) {
            return Err(gone());
        }
        open(&path, OFlags::RDWR)
    }
}
