//! The importer's end of a connection to a loan's owner.

use std::time::Duration;

use super::protocol::{self, BATCH, Key, Request, Wanted, unavailable};
use crate::error::{Error, Result, check_bounds};
use crate::memory::ExportedPart;
use crate::os::socket::{Answer, Line, Peer, Received};
use crate::process::Origin;
use crate::sync::{Deadline, interrupt};

/// How long a drop waits for the owner to take note.
const DROP_PATIENCE: Duration = Duration::from_secs(1);
/// How often a wait asks whether the owner still lives.
const NAP: Duration = Duration::from_millis(10);

/// While it lives, the owner counts a mapping. So drop it only after unmapping.
#[derive(Debug)]
pub(super) struct Connection {
    line: Line,
    /// Whether the owner has already failed to answer in time.
    is_owner_late: bool,
    pub(super) origin: Origin,
}

impl Connection {
    /// Gets the parts of a range, whose lengths add up to it.
    pub(super) fn open(
        key: Key,
        wanted: Wanted,
        timeout: Duration,
    ) -> Result<(Self, Vec<ExportedPart>)> {
        let (address, deadline) = (protocol::address(key.socket)?, Deadline::after(timeout));
        let late = || Error::Timeout { what: "the answer of a loan's owner", after: timeout };
        let line = loop {
            match Line::connect(&address)? {
                Answer::SameUser(line) => break line,
                Answer::OtherUser => return Err(unavailable("its owner is another user")),
                Answer::Nobody => {
                    return Err(unavailable(
                        "its pool or process has ended, or is on another machine or in another \
                         network namespace",
                    ));
                }
                Answer::Busy if deadline.has_passed() => return Err(late()),
                Answer::Busy => interrupt::check().map(|()| std::thread::sleep(NAP))?,
            }
        };
        let mut connection = Self { line, is_owner_late: false, origin: Origin::here() };
        let parts = connection.fetch(wanted, deadline);
        connection.is_owner_late = matches!(parts, Ok(None) | Err(Error::Interrupted));
        Ok((connection, parts?.ok_or_else(late)?))
    }

    /// `None` at the deadline.
    fn fetch(&self, wanted: Wanted, deadline: Deadline) -> Result<Option<Vec<ExportedPart>>> {
        let (mut parts, mut missing) = (Vec::new(), wanted.len);
        // If the owner has hung up, receiving tells why.
        self.line.send(&Request::Map(wanted).encode(), None)?;
        loop {
            let (part, left) = match self.line.receive()? {
                Received::Message(answer, file) => {
                    protocol::decode_answer(&answer, file, wanted.len)?
                }
                Received::Nothing if deadline.has_passed() => return Ok(None),
                Received::Nothing if self.await_owner(deadline) => {
                    interrupt::check()?;
                    continue;
                }
                Received::Nothing | Received::Closed => {
                    return Err(unavailable("its owner ended, or hung up, before it had answered"));
                }
            };
            check_bounds(part.offset, part.len, part.object_len)
                .map_err(|_| protocol::garbled())?;
            missing = missing.checked_sub(part.len).ok_or_else(protocol::garbled)?;
            parts.push(part);
            match (left, missing) {
                (0, 0) => return Ok(Some(parts)),
                (0, _) | (_, 0) => return Err(protocol::garbled()),
                _ if parts.len() % BATCH == 0 => {
                    _ = self.line.send(&Request::More.encode(), None)?
                }
                _ => {}
            }
        }
    }

    /// Sleeps until there may be a message, or returns `false` if the owner has ended.
    fn await_owner(&self, deadline: Deadline) -> bool {
        let is_alive = self.line.peer() != Ok(Peer::Ended);
        if is_alive {
            self.line.wait(deadline.remaining().map_or(NAP, |left| left.min(NAP)));
        }
        is_alive
    }

    pub(super) fn is_owner_gone(&self) -> bool {
        self.line.is_closed() || self.line.peer() == Ok(Peer::Ended)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A forked child only closes its copy of the socket, since the parent still maps.
        if !self.origin.is_here() {
            return;
        }
        if self.line.send(&Request::Done.encode(), None) != Ok(true) || self.is_owner_late {
            return;
        }
        let deadline = Deadline::after(DROP_PATIENCE);
        while !deadline.has_passed() {
            match self.line.receive() {
                Ok(Received::Closed) => break,
                Ok(Received::Nothing) if !self.await_owner(deadline) => break,
                // After a failure, parts may still have been on their way.
                _ => {}
            }
        }
    }
}
