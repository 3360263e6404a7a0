//! Unix sockets that never block, carry whole messages, and have no file to leave behind.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

use crate::backend::host::refusal;
use crate::error::{Error, Result};
use crate::sync::Deadline;

/// What an address has room for, after the prefix.
const LONGEST_NAME: usize = 80;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// In the abstract namespace. It has no permissions, so each end checks the other's user.
pub(super) fn address(name: &str) -> Result<SocketAddrUnix> {
    if !(1..=LONGEST_NAME).contains(&name.len()) {
        let reason = format!("it has {} bytes, and must have 1 to {LONGEST_NAME}", name.len());
        return Err(Error::invalid("group name", reason));
    }
    let name = format!("moorage/{}/{name}", geteuid().as_raw());
    SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(|errno| Error::os("bind", errno))
}

fn open() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map_err(|errno| refusal("socket", 0, errno))
}

#[derive(Debug)]
pub(super) struct Listener(OwnedFd);

impl Listener {
    /// A child that another thread forked holds the last listener's name until it execs, so a name
    /// in use gets until `deadline` to come free.
    pub(super) fn new(
        address: &SocketAddrUnix,
        backlog: usize,
        deadline: Deadline,
    ) -> Result<Self> {
        let socket = open()?;
        let bind = || match net::bind(&socket, address) {
            Err(Errno::ADDRINUSE) => Ok(false),
            outcome => outcome.map(|()| true).map_err(|errno| Error::os("bind", errno)),
        };
        if !deadline.poll(bind)? {
            return Err(Error::invalid("group name", "another rank 0 is waiting under it"));
        }
        net::listen(&socket, backlog as i32).map_err(|errno| Error::os("listen", errno))?;
        Ok(Self(socket))
    }

    /// The next caller, if there is one and it is this user.
    pub(super) fn accept(&self) -> Result<Option<Line>> {
        match net::accept_with(&self.0, FLAGS) {
            Ok(socket) => Ok(Some(Line(socket)).filter(Line::is_same_user)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(errno) => Err(refusal("accept", 0, errno)),
        }
    }

    /// Sleeps until there may be a caller, or a message on one of `lines`.
    pub(super) fn wait(&self, lines: &[Line], most: Duration) {
        let sockets = lines.iter().map(|line| &line.0).chain([&self.0]);
        poll(&mut sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect::<Vec<_>>(), most);
    }
}

impl Drop for Listener {
    /// A forked child may hold the socket too, and would leave callers unanswered.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}

/// A connection to a process of this user.
#[derive(Debug)]
pub(super) struct Line(OwnedFd);

pub(super) enum Received {
    Message(Vec<u8>, Option<OwnedFd>),
    Nothing,
    Closed,
}

impl Line {
    /// `None` if nobody answers yet.
    pub(super) fn connect(address: &SocketAddrUnix) -> Result<Option<Self>> {
        let line = Self(open()?);
        match net::connect(&line.0, address) {
            Ok(()) if line.is_same_user() => Ok(Some(line)),
            Ok(()) => Err(Error::invalid("group name", "another user is listening under it")),
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(errno) => Err(Error::os("connect", errno)),
        }
    }

    fn is_same_user(&self) -> bool {
        // Not through rustix, whose type cannot hold the 0 of a process in another PID namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, out) = (self.0.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `out` has room for `len` bytes.
        let status =
            unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
        status == 0 && peer.uid == geteuid().as_raw()
    }

    /// `false` if the other end has closed. The protocol never fills the socket's buffer.
    pub(super) fn send(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        match net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(true),
            Err(Errno::PIPE | Errno::CONNRESET) => Ok(false),
            // Descriptors in flight count against the limit on open files.
            Err(Errno::TOOMANYREFS) => Err(refusal("sendmsg", 0, Errno::MFILE)),
            Err(errno) => Err(refusal("sendmsg", 0, errno)),
        }
    }

    pub(super) fn receive(&self) -> Result<Received> {
        let mut bytes = [0; 64];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = match net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(got) if got.flags.contains(ReturnFlags::CTRUNC) => {
                return Err(refusal("recvmsg", 0, Errno::MFILE));
            }
            Ok(got) if got.bytes > 0 => got.bytes,
            Ok(_) | Err(Errno::CONNRESET) => return Ok(Received::Closed),
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Received::Nothing),
            Err(errno) => return Err(refusal("recvmsg", 0, errno)),
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok(Received::Message(bytes[..len].to_vec(), file))
    }

    /// Sleeps until there may be a message.
    pub(super) fn wait(&self, most: Duration) {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], most);
    }

    /// Whether the other end has closed, as it does when its process dies.
    pub(super) fn is_closed(&self) -> bool {
        let mut socket = [PollFd::new(&self.0, PollFlags::empty())];
        poll(&mut socket, Duration::ZERO);
        socket[0].revents().contains(PollFlags::HUP)
    }
}

/// A failure is as good as waking early: every caller looks again, and has a deadline.
fn poll(sockets: &mut [PollFd<'_>], most: Duration) {
    let _ = event::poll(sockets, Some(&Timespec::try_from(most).unwrap_or_default()));
}
