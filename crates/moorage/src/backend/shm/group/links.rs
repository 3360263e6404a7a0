//! Passing file descriptors between ranks.
//!
//! Every wait is a round on the board, after which the message is known to be there.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use super::LocalGroup;
use super::fault::Fault;
use crate::backend::host::memfd;
use crate::error::Result;
use crate::os::socket::{Line, Received};
use crate::symmetric::Patience;
use crate::symmetric::group::collective::Intent;
use crate::sync::lock;

/// A rank's descriptor, for as long as that rank is in the exchange.
type Shelf = Mutex<Option<RawFd>>;

type Each<'a> = &'a mut dyn FnMut(usize, OwnedFd);

/// What a rank has besides the board.
#[derive(Debug)]
pub(super) enum Links {
    /// Rank 0 of several processes: a line to each rank from 1 on.
    Hub(Vec<Line>),
    /// Any other: a line to rank 0.
    Spoke(Line),
    Threads(Arc<[Shelf]>),
}

impl Links {
    pub(super) fn line_to(&self, peer: usize) -> Option<&Line> {
        match self {
            Self::Hub(lines) => lines.get(peer.checked_sub(1)?),
            Self::Spoke(line) => (peer == 0).then_some(line),
            Self::Threads(_) => None,
        }
    }
}

impl LocalGroup {
    /// One file travels in each round, since the kernel limits the descriptors in flight.
    pub(super) fn pass_files(
        &self,
        mine: BorrowedFd<'_>,
        each: Each<'_>,
        patience: Patience<'_>,
    ) -> Result<()> {
        let meet = || self.round(Intent::FILES, &[], patience).map(drop);
        let owners = 0..self.board.size();
        match &self.links {
            Links::Hub(lines) => {
                meet()?;
                for owner in owners {
                    let line = self.links.line_to(owner);
                    let theirs = line.map(|line| self.receive(line, owner)).transpose()?;
                    let file = theirs.as_ref().map_or(mine, AsFd::as_fd);
                    for (peer, line) in (1..).zip(lines).filter(|&(peer, _)| peer != owner) {
                        self.send(line, peer, file)?;
                    }
                    meet()?;
                    theirs.into_iter().for_each(|file| each(owner, file));
                }
            }
            Links::Spoke(line) => {
                self.send(line, 0, mine)?;
                meet()?;
                for owner in owners {
                    meet()?;
                    if owner != self.rank {
                        each(owner, self.receive(line, 0)?);
                    }
                }
            }
            Links::Threads(shelves) => {
                let _shown = Shown::new(&shelves[self.rank], mine);
                meet()?;
                for owner in owners.filter(|&owner| owner != self.rank) {
                    each(owner, self.copy(&shelves[owner], owner)?);
                }
                meet()?;
            }
        }
        Ok(())
    }

    fn send(&self, line: &Line, peer: usize, file: BorrowedFd<'_>) -> Result<()> {
        if line.send(&[0], Some(file))? {
            return Ok(());
        }
        Err(self.board.report(Fault::gone(peer)).into())
    }

    fn receive(&self, line: &Line, peer: usize) -> Result<OwnedFd> {
        match line.receive()? {
            Received::Message(_, Some(file)) => Ok(file),
            _ => Err(self.board.report(Fault::gone(peer)).into()),
        }
    }

    fn copy(&self, shelf: &Shelf, owner: usize) -> Result<OwnedFd> {
        let shelf = lock(shelf);
        let raw = shelf.ok_or_else(|| self.board.report(Fault::failed(owner)))?;
        // SAFETY: its owner borrows it until it has emptied the shelf, which our lock holds off.
        memfd::duplicate(unsafe { BorrowedFd::borrow_raw(raw) })
    }
}

/// Keeps a descriptor on a shelf. A copy for each of 256 ranks would strain `ulimit -n`.
struct Shown<'a>(&'a Shelf);

impl<'a> Shown<'a> {
    fn new(shelf: &'a Shelf, file: BorrowedFd<'a>) -> Self {
        *lock(shelf) = Some(file.as_raw_fd());
        Self(shelf)
    }
}

impl Drop for Shown<'_> {
    fn drop(&mut self) {
        *lock(self.0) = None;
    }
}
