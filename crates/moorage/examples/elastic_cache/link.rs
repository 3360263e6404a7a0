//! The control channel between two processes. A real service would use its RPC layer.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use moorage::backend::ucx::Ucx;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::Result;

const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000 };

/// Whole messages, in order, to and from the other process.
pub(crate) struct Link(UnixStream);

impl Link {
    /// Runs this program again with `role` as its argument, and the link's far end as its input.
    pub(crate) fn spawn(role: &str) -> Result<(Self, Child)> {
        let (near, far) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        Ok((Self(near), command.arg(role).stdin(OwnedFd::from(far)).spawn()?))
    }

    /// The far end, in the process that [`spawn`](Self::spawn) started. That process now ends with its
    /// parent, even in the middle of a transfer.
    pub(crate) fn to_parent() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub(crate) fn send(&self, message: &[u8]) -> Result<()> {
        let len = u16::try_from(message.len())?.to_le_bytes();
        let sent = (&self.0).write_all(&[&len, message].concat());
        Ok(sent.map_err(|cause| format!("cannot reach the other process: {cause}"))?)
    }

    /// The next message, or `None` after the last. It drives UCX while it waits: without an RDMA
    /// card, that is when a peer's write lands.
    pub(crate) fn receive(&self, ucx: &Ucx) -> Result<Option<Vec<u8>>> {
        while poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&NAP))? == 0 {
            ucx.progress()?;
        }
        self.receive_without_ucx()
    }

    /// As [`receive`](Self::receive), where no transfer depends on this process.
    pub(crate) fn receive_without_ucx(&self) -> Result<Option<Vec<u8>>> {
        let mut len = [0; 2];
        match (&self.0).read_exact(&mut len) {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            outcome => outcome?,
        }
        let mut message = vec![0; u16::from_le_bytes(len).into()];
        (&self.0).read_exact(&mut message)?;
        Ok(Some(message))
    }

    /// Says that this side has sent its last message.
    pub(crate) fn finish(&self) {
        // It fails only if the other side has gone, which then needs no telling.
        let _ = self.0.shutdown(Shutdown::Write);
    }
}
