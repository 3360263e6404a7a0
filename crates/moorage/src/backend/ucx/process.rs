//! The address of a link, which also names its process, and what that process's end proves.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use crate::error::{Error, Result};
use crate::os::{refusal, words};

const TAG: words::Tag = *b"MOORLNK1";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Which process, of all on any machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    /// The kernel's boot ID, by which UCX too tells machines apart.
    machine: u128,
    pid_namespace: u64,
    pid: u64,
}

impl Identity {
    pub(super) fn own() -> Result<Self> {
        let text = fs::read_to_string(BOOT_ID).map_err(|cause| Error::os(BOOT_ID, cause))?;
        let machine = u128::from_str_radix(&text.trim().replace('-', ""), 16)
            .map_err(|cause| Error::invalid(BOOT_ID, cause))?;
        let namespace = fs::metadata("/proc/self/ns/pid");
        let pid_namespace = namespace.map_err(|cause| Error::os("/proc/self/ns/pid", cause))?.ino();
        Ok(Self { machine, pid_namespace, pid: std::process::id().into() })
    }

    /// The address of a link: the tag, this identity, UCX's address, and a CRC-32 of all that.
    pub(super) fn encode(self, worker: &[u8]) -> Vec<u8> {
        let Self { machine, pid_namespace, pid } = self;
        let head = [machine as u64, (machine >> 64) as u64, pid_namespace, pid];
        let mut bytes = words::encode(TAG, &head);
        bytes.extend(worker);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// Gives UCX's address too.
    pub(super) fn decode(bytes: &[u8]) -> Result<(Self, &[u8])> {
        let invalid = |reason| Error::invalid("link address", reason);
        let foreign = || invalid("it does not come from `Link::address`");
        let (body, checksum) = bytes.split_last_chunk().ok_or_else(foreign)?;
        let ([low, high, pid_namespace, pid], worker) =
            words::decode_head(TAG, body).ok_or_else(foreign)?;
        if crc32fast::hash(body) != u32::from_le_bytes(*checksum) || worker.is_empty() {
            return Err(invalid("it is damaged or cut short"));
        }
        Ok((Self { machine: u128::from(high) << 64 | u128::from(low), pid_namespace, pid }, worker))
    }
}

/// What we know of the process at the other end of a link.
#[derive(Debug)]
pub(super) enum Process {
    /// The link has not been connected.
    Unknown,
    /// On another machine.
    Remote,
    /// On this machine, with its pidfd.
    Watched(OwnedFd),
    /// On this machine, and its end cannot be seen for this reason.
    Hidden(&'static str),
    Ended,
}

impl Process {
    /// If the number has been reused, a stranger is watched. That proves nothing false, since the
    /// peer has then ended already.
    pub(super) fn find(peer: Identity, own: Identity) -> Result<Self> {
        if peer.machine != own.machine {
            return Ok(Self::Remote);
        }
        if peer.pid_namespace != own.pid_namespace {
            return Ok(Self::Hidden("it is in another PID namespace"));
        }
        let pid = i32::try_from(peer.pid).ok().and_then(Pid::from_raw);
        let pid = pid.ok_or_else(|| Error::invalid("link address", "it names no process"))?;
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(file) => Ok(Self::Watched(file)),
            Err(Errno::SRCH) => Ok(Self::Ended),
            Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                Err(refusal("pidfd_open", 0, errno))
            }
            Err(_) => Ok(Self::Hidden("`pidfd_open`, of Linux 5.3, was refused")),
        }
    }

    /// Whether all its threads are known to have exited.
    pub(super) fn has_ended(&self) -> bool {
        let Self::Watched(file) = self else { return matches!(self, Self::Ended) };
        let mut file = [PollFd::new(file, PollFlags::IN)];
        poll(&mut file, Some(&Timespec::default())).is_ok()
            && file[0].revents().contains(PollFlags::IN)
    }

    /// Whether it must end before it has surely lost access, or an error if we could not tell.
    pub(super) fn must_end(&self, bypass: Bypass) -> Result<bool> {
        let why = match self {
            Self::Ended => return Ok(false),
            Self::Watched(_) => return Ok(bypass != Bypass::None),
            _ if bypass == Bypass::None => return Ok(false),
            Self::Remote if bypass == Bypass::OnThisMachine => return Ok(false),
            Self::Remote => {
                "it is on another machine, which NVLink may join to this one (rule \
                 that out with UCX_CUDA_IPC_ENABLE_MNNVL=n)"
            }
            Self::Hidden(why) => why,
            Self::Unknown => "the link was never connected to it",
        };
        Err(Error::Unsupported(format!(
            "the peer may reach our memory directly until its process ends, and that cannot be \
             seen: {why}; a UCX_TLS with only network transports needs no such proof"
        )))
    }
}

/// Which peers may reach our memory without going through one of our UCP workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Bypass {
    None,
    /// By mapping it, or through the kernel or a GPU's driver.
    OnThisMachine,
    /// Also over NVLink between machines.
    #[default]
    Anywhere,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn golden_version_1_keeps_its_form() {
        let bytes = b"MOORLNK1\x02\0\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\
                      \x03\0\0\0\0\0\0\0\x04\0\0\0\0\0\0\0ucx\x4a\xbd\x49\x62";
        let identity = Identity { machine: 1 << 64 | 2, pid_namespace: 3, pid: 4 };
        assert_eq!(Identity::decode(bytes), Ok((identity, &b"ucx"[..])));
        assert_eq!(identity.encode(b"ucx"), bytes);
    }

    #[test]
    fn an_address_is_read_back_and_any_damage_is_refused() {
        let own = Identity::own().unwrap();
        let bytes = own.encode(b"worker");
        assert_eq!(Identity::decode(&bytes), Ok((own, &b"worker"[..])));
        for at in 0..bytes.len() {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1;
            assert!(Identity::decode(&damaged).is_err() && Identity::decode(&bytes[..at]).is_err());
        }
    }

    #[test]
    fn only_a_peer_that_may_bypass_the_worker_must_end() {
        let own = Identity::own().unwrap();
        let verdicts = |process: Process| {
            [Bypass::None, Bypass::OnThisMachine, Bypass::Anywhere]
                .map(|it| process.must_end(it).ok())
        };
        let of = |peer| verdicts(Process::find(peer, own).unwrap());
        assert_eq!(of(own), [Some(false), Some(true), Some(true)]);
        assert_eq!(of(Identity { machine: !own.machine, ..own }), [Some(false), Some(false), None]);
        assert_eq!(of(Identity { pid_namespace: 0, ..own }), [Some(false), None, None]);
        assert_eq!(of(Identity { pid: i32::MAX as u64, ..own }), [Some(false); 3]);
        assert_eq!(verdicts(Process::Unknown), [Some(false), None, None]);
    }
}
