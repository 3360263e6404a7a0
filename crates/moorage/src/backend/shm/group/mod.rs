//! The ranks of one machine.

mod board;
mod fault;
mod job;
mod launch;
mod launchers;
mod links;
mod meeting;
mod wait;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use board::{BULK, Board};
use fault::Fault;
pub use job::Job;
pub use launch::launch;
use links::Links;

use crate::error::{Error, Result};
use crate::process::Origin;
use crate::symmetric::group::collective::{Intent, Lockstep, check_lengths, check_rank};
use crate::symmetric::{Group, Patience};

/// A [`Group`] of processes or threads on one machine, which talk through shared memory.
///
/// An all-gather of up to 48 bytes writes one cache line and reads one of each peer. It makes no
/// system call unless a peer is some microseconds late, or ranks outnumber cores: then it yields,
/// and after 2 ms it sleeps. Larger ones move 16 KiB a rank at a time.
///
/// A rank that dies, drops its group, is late or makes a different call gives every rank the same
/// [`Error::Peer`]. Nothing stays behind in any folder. A forked child may only drop the group.
///
/// ```
/// use std::time::Duration;
/// use moorage::backend::shm::LocalGroup;
/// use moorage::symmetric::Group;
///
/// let ranks = LocalGroup::threads(3)?;
/// std::thread::scope(|scope| {
///     for group in ranks {
///         scope.spawn(move || {
///             let (mine, mut all) = ([group.rank() as u8 * 10], [0; 3]);
///             group.all_gather(&mine, &mut all, Duration::from_secs(30).into()).unwrap();
///             assert_eq!(all, [0, 10, 20]);
///         });
///     }
/// });
/// # Ok::<(), moorage::Error>(())
/// ```
#[derive(Debug)]
// Each rank writes its own on every call, and those of `threads` are neighbours.
#[repr(align(128))]
pub struct LocalGroup {
    board: Arc<Board>,
    rank: usize,
    /// The last round that this rank posted. Touched only during a collective.
    round: AtomicU64,
    lockstep: Lockstep,
    spins: u32,
    links: Links,
    origin: Origin,
}

impl LocalGroup {
    /// The most ranks in a group.
    pub const MAX_SIZE: usize = 4096;

    /// How long [`from_env`](Self::from_env) waits for the other ranks.
    pub const JOIN_TIMEOUT: Duration = Duration::from_secs(60);

    /// Meets the other ranks that give this `name`, of 1 to 80 bytes. Collective.
    ///
    /// They belong to one user and one network namespace, and may come in any order. The name is
    /// free again when this returns. Rank 0 keeps a socket open for each peer.
    ///
    /// # Errors
    ///
    /// [`Error::Peer`] names a rank that was late, died, came twice or gave another size.
    /// [`Error::Invalid`] for a rank, a size or a name that is out of range, and if another rank 0 or
    /// another user has the name.
    pub fn join(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        check_size(size)?;
        check_rank(rank, size)?;
        let start = Instant::now();
        let (board, links) = if rank == 0 {
            meeting::host(name, size, timeout).map(|(board, lines)| (board, Links::Hub(lines)))?
        } else {
            let (board, line) = meeting::visit(name, rank, size, timeout)?;
            (board, Links::Spoke(line))
        };
        let mut group = Self::new(Arc::new(board), rank, links);
        group.await_arrivals(start, timeout)?;
        group.spins = wait::spins(&group.board);
        Ok(group)
    }

    /// All the ranks of a new group, in order, for one thread each. They hold no file open.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        check_size(size)?;
        let board = Arc::new(Board::create(size)?.0);
        let shelves: Arc<[_]> = (0..size).map(|_| Mutex::default()).collect();
        let rank = |rank| Self::new(Arc::clone(&board), rank, Links::Threads(Arc::clone(&shelves)));
        Ok((0..size).map(rank).collect())
    }

    fn new(board: Arc<Board>, rank: usize, links: Links) -> Self {
        let (round, lockstep, spins) =
            (AtomicU64::new(0), Lockstep::default(), wait::spins(&board));
        Self { board, rank, round, lockstep, spins, links, origin: Origin::here() }
    }

    /// The first round, whose timeout has been running since `start`.
    fn await_arrivals(&self, start: Instant, timeout: Duration) -> Result<()> {
        self.round.store(1, Relaxed);
        self.board.post(self.rank, 1, Intent::BARRIER, &[]);
        self.wait_since(start, 0, 1, timeout.into())
    }

    #[inline]
    fn collective(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.lockstep
            .run(|| body().inspect_err(|_| _ = self.board.report(Fault::failed(self.rank))))
    }

    /// Posts `bytes`, waits for every peer to post with the same intent, and returns the round.
    #[inline]
    fn round(&self, intent: Intent, bytes: &[u8], patience: Patience<'_>) -> Result<u64> {
        if let Some(fault) = self.board.fault() {
            return Err(fault.into());
        }
        let round = self.round.load(Relaxed) + 1;
        self.round.store(round, Relaxed);
        self.board.post(self.rank, round, intent, bytes);
        self.wait(round, patience)?;
        Intent::check_all((0..self.size()).map(|rank| self.board.intent(rank, round)))?;
        Ok(round)
    }
}

// SAFETY: only this user's processes can join, and each writes only its own rank's place.
unsafe impl Group for LocalGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.board.size()
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8], patience: Patience<'_>) -> Result<()> {
        self.collective(|| {
            check_lengths(mine, all, self.size())?;
            let (len, mut done) = (mine.len(), 0);
            loop {
                let piece = &mine[done..len.min(done + BULK)];
                let round = self.round(Intent::all_gather(len), piece, patience)?;
                for rank in 0..self.size() {
                    self.board.read(rank, round, &mut all[rank * len + done..][..piece.len()]);
                }
                done += piece.len();
                if done == len {
                    return Ok(());
                }
            }
        })
    }

    fn barrier(&self, patience: Patience<'_>) -> Result<()> {
        self.collective(|| self.round(Intent::BARRIER, &[], patience).map(drop))
    }

    fn exchange_files(
        &self,
        mine: BorrowedFd<'_>,
        each: &mut dyn FnMut(usize, OwnedFd),
        patience: Patience<'_>,
    ) -> Result<()> {
        self.collective(|| self.pass_files(mine, each, patience))
    }
}

impl Drop for LocalGroup {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.board.leave(self.rank);
        }
    }
}

fn check_size(size: usize) -> Result<()> {
    if (1..=LocalGroup::MAX_SIZE).contains(&size) {
        return Ok(());
    }
    let reason = format!("{size} is not from 1 to {}", LocalGroup::MAX_SIZE);
    Err(Error::invalid("number of ranks", reason))
}
