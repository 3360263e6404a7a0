//! Unix sockets that never block, carry whole messages, and have no file to leave behind.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::event::{self, PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::{Pid, PidfdFlags, geteuid, pidfd_open};

use super::refusal;
use crate::error::{Error, Result};
use crate::sync::Deadline;

/// The most bytes that arrive of one message.
pub(crate) const LONGEST_MESSAGE: usize = 2048;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// In the abstract namespace. It has no permissions, so each end checks the other's user.
pub(crate) fn address(name: &str) -> Result<SocketAddrUnix> {
    let name = format!("moorage/{name}");
    SocketAddrUnix::new_abstract_name(name.as_bytes()).map_err(|errno| Error::os("bind", errno))
}

fn open() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
        .map_err(|errno| refusal("socket", 0, errno))
}

#[derive(Debug)]
pub(crate) struct Listener(OwnedFd);

impl Listener {
    /// A child that another thread forked holds the last listener's name until it execs, so a name
    /// in use gets until `deadline` to come free. `None` if it does not.
    pub(crate) fn new(
        address: &SocketAddrUnix,
        backlog: usize,
        deadline: Deadline,
    ) -> Result<Option<Self>> {
        let socket = open()?;
        let bind = || match net::bind(&socket, address) {
            Err(Errno::ADDRINUSE) => Ok(false),
            outcome => outcome.map(|()| true).map_err(|errno| Error::os("bind", errno)),
        };
        if !deadline.poll(bind)? {
            return Ok(None);
        }
        net::listen(&socket, backlog as i32).map_err(|errno| Error::os("listen", errno))?;
        Ok(Some(Self(socket)))
    }

    /// The next caller, if there is one and it is this user.
    pub(crate) fn accept(&self) -> Result<Option<Line>> {
        match net::accept_with(&self.0, FLAGS) {
            Ok(socket) => Ok(Some(Line(socket)).filter(Line::is_same_user)),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(errno) => Err(refusal("accept", 0, errno)),
        }
    }

    /// Sleeps until there may be a caller, or a message on one of `lines`.
    pub(crate) fn wait(&self, lines: &[Line], most: Duration) {
        let sockets = lines.iter().map(|line| &line.0).chain([&self.0]);
        poll(&mut sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect::<Vec<_>>(), most);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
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
pub(crate) struct Line(OwnedFd);

pub(crate) enum Received {
    Message(Vec<u8>, Option<OwnedFd>),
    Nothing,
    Closed,
}

/// Who answers at an address.
pub(crate) enum Answer {
    SameUser(Line),
    OtherUser,
    /// A listener that has too many callers waiting.
    Busy,
    Nobody,
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Line {
    pub(crate) fn connect(address: &SocketAddrUnix) -> Result<Answer> {
        let line = Self(open()?);
        match net::connect(&line.0, address) {
            Ok(()) if line.is_same_user() => Ok(Answer::SameUser(line)),
            Ok(()) => Ok(Answer::OtherUser),
            Err(Errno::AGAIN | Errno::INTR) => Ok(Answer::Busy),
            Err(Errno::CONNREFUSED) => Ok(Answer::Nobody),
            Err(errno) => Err(Error::os("connect", errno)),
        }
    }

    fn is_same_user(&self) -> bool {
        self.credentials().is_some_and(|peer| peer.uid == geteuid().as_raw())
    }

    /// Whether the process at the other end has ended. The line does not show that: a forked child
    /// keeps it open, and a living process can close it. Fails if no file can be opened to ask.
    pub(crate) fn peer(&self) -> Result<Peer> {
        let by_number = || {
            let number = self.credentials().and_then(|peer| Pid::from_raw(peer.pid));
            pidfd_open(number.ok_or(Errno::NODATA)?, PidfdFlags::empty())
        };
        let is_shortage = |errno| matches!(errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM);
        let process = match self.peer_pidfd() {
            Err(errno) if !is_shortage(errno) => by_number(),
            opened => opened,
        };
        let process = match process {
            Ok(process) => process,
            Err(Errno::SRCH) => return Ok(Peer::Ended),
            Err(errno) if is_shortage(errno) => return Err(refusal("pidfd_open", 0, errno)),
            Err(_) => return Ok(Peer::Unknown),
        };
        let mut process = [PollFd::new(&process, PollFlags::IN)];
        poll(&mut process, Duration::ZERO);
        Ok(if process[0].revents().contains(PollFlags::IN) { Peer::Ended } else { Peer::Alive })
    }

    /// From Linux 6.5 on. Unlike a process's number, it is never reused, and it works across PID
    /// namespaces.
    fn peer_pidfd(&self) -> Result<OwnedFd, Errno> {
        let mut file: libc::c_int = -1;
        let mut len = size_of_val(&file) as libc::socklen_t;
        let (socket, out) = (self.0.as_raw_fd(), (&raw mut file).cast());
        // SAFETY: `out` has room for `len` bytes. On success it is a new descriptor, which nobody
        // else owns, and which closes on exec.
        unsafe {
            match libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERPIDFD, out, &mut len) {
                0 if file >= 0 => Ok(OwnedFd::from_raw_fd(file)),
                0 => Err(Errno::NODATA),
                _ => Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)),
            }
        }
    }

    fn credentials(&self) -> Option<libc::ucred> {
        // Not through rustix, whose type cannot hold the 0 of a process in another PID namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        let (socket, out) = (self.0.as_raw_fd(), (&raw mut peer).cast());
        // SAFETY: `out` has room for `len` bytes.
        let status =
            unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
        (status == 0).then_some(peer)
    }

    /// `false` if the other end has closed. The protocol never fills the socket's buffer.
    pub(crate) fn send(&self, bytes: &[u8], file: Option<BorrowedFd<'_>>) -> Result<bool> {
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

    pub(crate) fn receive(&self) -> Result<Received> {
        let mut bytes = [0; LONGEST_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let len = match net::recvmsg(&self.0, parts, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(got) if got.flags.contains(ReturnFlags::CTRUNC) => {
                return Err(refusal("recvmsg", 0, Errno::MFILE));
            }
            Ok(got) if got.bytes > 0 => got.bytes,
            Ok(_) => return Ok(Received::Closed),
            // The other end closed with messages unread. That is said once, ahead of its last words.
            Err(Errno::CONNRESET) => return self.receive(),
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
    pub(crate) fn wait(&self, most: Duration) {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], most);
    }

    /// Whether the other end has closed, as it does when its process dies.
    pub(crate) fn is_closed(&self) -> bool {
        let mut socket = [PollFd::new(&self.0, PollFlags::empty())];
        poll(&mut socket, Duration::ZERO);
        socket[0].revents().contains(PollFlags::HUP)
    }

    /// Closes it for both ends, even if a forked child holds the socket too.
    pub(crate) fn hang_up(self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}

/// What is known of the process at the other end of a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Alive,
    /// It has closed all its files too.
    Ended,
    /// The kernel cannot tell: before Linux 5.3, or before 6.5 from another PID namespace.
    Unknown,
}

/// A failure is as good as waking early: every caller looks again, and has a deadline.
fn poll(sockets: &mut [PollFd<'_>], most: Duration) {
    let _ = event::poll(sockets, Some(&Timespec::try_from(most).unwrap_or_default()));
}
