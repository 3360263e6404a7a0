//! How processes find each other: rank 0 listens, and hands the board to each rank that calls.

use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::net::SocketAddrUnix;
use rustix::process::geteuid;

use super::board::Board;
use super::fault::Fault;
use crate::error::{Error, Result};
use crate::os::socket::{self, Answer, Line, Listener, Received};
use crate::os::words::{self, Tag};
use crate::sync::Deadline;

/// Followed by a rank and a size. The digit is the version of the messages and of the board.
const HELLO: Tag = *b"MOORhey1";
/// Followed by a [`Fault`], or by 0 with the board's file.
const ANSWER: Tag = *b"MOORans1";

/// How often a sleeping rank looks at the clock and the board.
const NAP: Duration = Duration::from_millis(5);

/// How long rank 0 waits for a name that is in use.
const NAME_GRACE: Duration = Duration::from_secs(1);

/// What an address has room for, after the prefix.
const LONGEST_NAME: usize = 80;

fn address(name: &str) -> Result<SocketAddrUnix> {
    if !(1..=LONGEST_NAME).contains(&name.len()) {
        let reason = format!("it has {} bytes, and must have 1 to {LONGEST_NAME}", name.len());
        return Err(Error::invalid("group name", reason));
    }
    socket::address(&format!("{}/{name}", geteuid().as_raw()))
}

/// Admits all other ranks, and returns the lines to them in order.
pub(super) fn host(name: &str, size: usize, timeout: Duration) -> Result<(Board, Vec<Line>)> {
    let deadline = Deadline::after(timeout);
    let address = address(name)?;
    let (board, file) = Board::create(size)?;
    let name_deadline = Deadline::after(timeout.min(NAME_GRACE));
    let taken = || Error::invalid("group name", "another rank 0 is waiting under it");
    let listen = || Listener::new(&address, size, name_deadline)?.ok_or_else(taken);
    let mut lobby = Lobby {
        listener: (size > 1).then(listen).transpose()?,
        callers: Vec::new(),
        admitted: (1..size).map(|_| None).collect(),
        board: &board,
        file: file.as_fd(),
    };
    while let Some(missing) = lobby.admitted.iter().rposition(Option::is_none) {
        lobby.serve().inspect_err(|_| _ = board.report(Fault::failed(0)))?;
        if deadline.has_passed() && lobby.admitted[missing].is_none() {
            board.report(Fault::late(missing + 1, timeout));
        }
        if let Some(fault) = board.fault() {
            return Err(fault.into());
        }
    }
    let lines = lobby.admitted.into_iter().flatten().collect();
    Ok((board, lines))
}

struct Lobby<'a> {
    /// `None` once all have called.
    listener: Option<Listener>,
    /// Those who have yet to say who they are.
    callers: Vec<Line>,
    /// From rank 1 on.
    admitted: Vec<Option<Line>>,
    board: &'a Board,
    file: BorrowedFd<'a>,
}

impl Lobby<'_> {
    fn serve(&mut self) -> Result<()> {
        if let Some(listener) = &self.listener {
            listener.wait(&self.callers, NAP);
            self.callers.extend(listener.accept()?);
        }
        for line in std::mem::take(&mut self.callers) {
            match line.receive()? {
                Received::Message(hello, _) => self.answer(line, &hello)?,
                Received::Nothing => self.callers.push(line),
                Received::Closed => {}
            }
        }
        Ok(())
    }

    fn answer(&mut self, line: Line, hello: &[u8]) -> Result<()> {
        let rank = match self.identify(hello) {
            Ok(rank) => rank,
            Err(fault) => {
                let Fault(word) = self.board.report(fault);
                return line.send(&words::encode(ANSWER, &[word.get()]), None).map(drop);
            }
        };
        if self.admitted.iter().filter(|line| line.is_none()).count() == 1 {
            // Before any rank can return, so that the name is free for its next group.
            self.listener = None;
        }
        if !line.send(&words::encode(ANSWER, &[0]), Some(self.file))? {
            self.board.report(Fault::gone(rank));
        }
        self.admitted[rank - 1] = Some(line);
        Ok(())
    }

    fn identify(&self, hello: &[u8]) -> Result<usize, Fault> {
        let [rank, size] = words::decode(HELLO, hello).ok_or(Fault::other_version())?;
        let rank = rank as usize;
        if size != self.board.size() as u64 {
            return Err(Fault::other_size(rank, size));
        }
        match self.admitted.get(rank.wrapping_sub(1)) {
            Some(None) => Ok(rank),
            _ => Err(Fault::twice(rank)),
        }
    }
}

/// Calls rank 0 until it answers, and returns the line to it.
pub(super) fn visit(
    name: &str,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> Result<(Board, Line)> {
    let deadline = Deadline::after(timeout);
    let address = address(name)?;
    let line = loop {
        match Line::connect(&address)? {
            Answer::SameUser(line) => break line,
            Answer::OtherUser => {
                return Err(Error::invalid("group name", "another user is listening under it"));
            }
            _ if deadline.has_passed() => return Err(Fault::late(0, timeout).into()),
            Answer::Busy | Answer::Nobody => std::thread::sleep(NAP),
        }
    };
    // If rank 0 has gone, receiving tells.
    line.send(&words::encode(HELLO, &[rank as u64, size as u64]), None)?;
    let (answer, file) = loop {
        match line.receive()? {
            Received::Message(answer, file) => break (answer, file),
            Received::Closed => return Err(Fault::gone(0).into()),
            Received::Nothing if deadline.has_passed() => {
                return Err(Fault::late(0, timeout).into());
            }
            Received::Nothing => line.wait(NAP),
        }
    };
    match (words::decode(ANSWER, &answer), file) {
        (Some([0]), Some(file)) => Ok((Board::open(file.as_fd(), size)?, line)),
        (answer, _) => {
            let fault = answer.and_then(|[word]| NonZeroU64::new(word));
            Err(fault.map_or(Fault::other_version(), Fault).into())
        }
    }
}
