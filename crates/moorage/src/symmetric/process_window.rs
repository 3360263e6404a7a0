//! The way to a range of private memory in another process on this machine.
//!
//! Peers could map such a range only if its pages were replaced by shared ones. That would lose what
//! other threads write to those pages meanwhile, and would leave them shared with forked children.
//! So the kernel copies instead, through the owner's `/proc/PID/mem`.
//!
//! The kernel's copy of a word is not atomic. Each rank therefore has a page of locks that all map,
//! and whoever reads or writes a single word of its range, the owner too, holds that word's lock.
//! A lock names its holder, so that the others can take it from a rank that has died.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Duration;

use super::access::copy_shared;
use super::agreement::Council;
use super::segment::Reach;
use crate::error::{Error, Result, check_bounds};
use crate::memory::{Address, Span};
use crate::region::{Atomic, Width, Window, forward_to_atomic};
use crate::sync::Deadline;

/// The bytes of a rank's locks.
pub(super) const LOCKS: usize = 4096;
/// Each lock has a cache line.
const LOCK_SPACING: usize = 64;
/// A lock that is held has its holder's rank plus one.
const FREE: u64 = 0;
/// Where among its locks a rank leaves a random word, by which a peer knows its process.
const TOKEN: usize = 8;

#[derive(Debug)]
struct ProcessWindow {
    /// Each rank's memory, with `None` for this rank's.
    memories: Arc<[Option<File>]>,
    own_rank: usize,
    /// The rank whose range it is.
    target: usize,
    /// The range's address in its own process.
    start: Address,
    len: usize,
    /// Mapped for as long as the window lasts.
    locks: Address,
    /// How long a put or get waits for a lock, whose holder may have been stopped.
    timeout: Duration,
}

/// Gives each rank's [`Reach`] a window on its `len` bytes, in place of the mapping of its locks.
///
/// Collective: it makes every collective whatever fails here, so that the ranks stay in step.
pub(super) fn open_all(
    council: &Council,
    passes_files: bool,
    own_locks: Address,
    len: usize,
    reach: &mut [Reach],
) -> Result<()> {
    let own_rank = council.group.rank();
    let locks_of = |(rank, reach): (usize, &mut Reach)| match rank == own_rank {
        true => Some(own_locks),
        false => reach.mapped.take(),
    };
    let locks: Vec<_> = reach.iter_mut().enumerate().map(locks_of).collect();
    // SAFETY: the locks are this rank's, and no peer uses them before the next collective.
    unsafe { own_locks.as_ptr::<u8>().write_bytes(0, LOCKS) };
    let memories = Arc::<[_]>::from(match passes_files {
        true => exchange_files(council),
        false => open_by_pid(council, own_locks, &locks),
    }?);
    for (rank, locks) in locks.into_iter().enumerate() {
        let locks = locks.filter(|_| memories[rank].is_some() || rank == own_rank);
        let locks =
            locks.ok_or_else(|| Error::Peer { rank, reason: "cannot be reached".into() })?;
        reach[rank].window = Some(Box::new(ProcessWindow {
            memories: Arc::clone(&memories),
            own_rank,
            target: rank,
            start: Address(reach[rank].start as usize),
            len,
            locks,
            timeout: council.timeout,
        }));
    }
    Ok(())
}

fn open(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// Each rank opens its own memory and passes that on, which needs no right to trace a process.
fn exchange_files(council: &Council) -> Result<Vec<Option<File>>> {
    let own = open("/proc/thread-self/mem");
    let failures = council.gather_word(own.is_err().into())?;
    let own = own.map_err(|cause| Error::os("opening /proc/self/mem", cause))?;
    if let Some(rank) = failures.iter().position(|&has_failed| has_failed != 0) {
        return Err(Error::Peer { rank, reason: "cannot open its own /proc/self/mem".into() });
    }
    let mut files: Vec<_> = failures.iter().map(|_| None).collect();
    council.collective(|group, patience| {
        group.exchange_files(own.as_fd(), &mut |rank, it| files[rank] = Some(it.into()), patience)
    })?;
    Ok(files)
}

fn open_by_pid(
    council: &Council,
    own_locks: Address,
    locks: &[Option<Address>],
) -> Result<Vec<Option<File>>> {
    // SAFETY: the word is aligned, and lies among locks that are mapped.
    let token_of = |locks: Address| unsafe { AtomicU64::from_ptr(locks.offset(TOKEN).as_ptr()) };
    token_of(own_locks).store(RandomState::new().hash_one(own_locks), Ordering::Relaxed);
    let pids = council.gather_word(std::process::id().into())?;
    let tokens_at = council.gather_word(own_locks.offset(TOKEN).0 as u64)?;
    let open_rank = |(rank, locks): (usize, &Option<Address>)| {
        let Some(locks) = locks.filter(|_| rank != council.group.rank()) else { return Ok(None) };
        let (path, mut token) = (format!("/proc/{}/mem", pids[rank]), [0; 8]);
        let opened =
            open(&path).and_then(|it| it.read_exact_at(&mut token, tokens_at[rank]).map(|()| it));
        let cause = match opened {
            Ok(file) if u64::from_ne_bytes(token) == token_of(locks).load(Ordering::Relaxed) => {
                return Ok(Some(file));
            }
            Ok(_) => "it is another process".into(),
            Err(cause) => cause.to_string(),
        };
        Err(Error::Unsupported(format!(
            "rank {rank} cannot be reached through {path} ({cause}); where kernel.yama.ptrace_scope \
             forbids that, use a local group, which passes files"
        )))
    };
    locks.iter().enumerate().map(open_rank).collect()
}

impl ProcessWindow {
    /// Runs `work` on `len` bytes at `offset`, under their lock if they are no more than a word.
    fn with_range<T>(
        &self,
        (offset, len): (usize, usize),
        timeout: Duration,
        work: impl FnOnce(Address) -> Result<T>,
    ) -> Result<T> {
        check_bounds(offset, len, self.len)?;
        let address = self.start.offset(offset);
        if len > 8 {
            return work(address);
        }
        let lock = self.locks.offset(address.0 / 8 % (LOCKS / LOCK_SPACING) * LOCK_SPACING);
        // SAFETY: the word is aligned and mapped, and is only ever used as an atomic.
        let lock = unsafe { AtomicU64::from_ptr(lock.as_ptr()) };
        let own = self.own_rank as u64 + 1;
        let take_from =
            |held| lock.compare_exchange(held, own, Ordering::SeqCst, Ordering::Relaxed);
        let take = || match take_from(FREE) {
            Ok(_) => Ok(true),
            Err(held) => Ok(self.has_ended(held as usize - 1) && take_from(held).is_ok()),
        };
        if take_from(FREE).is_err() && !Deadline::after(timeout).poll(take)? {
            return Err(Error::Timeout { what: "the lock of a symmetric word", after: timeout });
        }
        let outcome = work(address);
        lock.store(FREE, Ordering::SeqCst);
        outcome
    }

    /// A read gives no bytes, and no error, only once the last thread of its process has gone. So
    /// no copy by that rank is still running.
    fn has_ended(&self, rank: usize) -> bool {
        let memory = self.memories.get(rank).and_then(Option::as_ref);
        memory.is_some_and(|it| matches!(it.read_at(&mut [0], 0), Ok(0)))
    }

    /// # Safety
    ///
    /// `local` is memory that the CPU can read, and `remote` starts as many bytes of the range.
    unsafe fn write(&self, local: Span, remote: Address) -> Result<()> {
        let Some(file) = &self.memories[self.target] else {
            // SAFETY: the caller's promise, and the range is this process's.
            unsafe { copy_shared(remote, local.address, local.len) };
            return Ok(());
        };
        // SAFETY: the kernel reads only what is left of `local`.
        repeat("pwrite", local, |at, len, done| unsafe {
            libc::pwrite(file.as_raw_fd(), at.as_ptr(), len, remote.offset(done).0 as libc::off_t)
        })
    }

    /// # Safety
    ///
    /// As for [`write`](Self::write), and the CPU can write `local`.
    unsafe fn read(&self, local: Span, remote: Address) -> Result<()> {
        let Some(file) = &self.memories[self.target] else {
            // SAFETY: the caller's promise, and the range is this process's.
            unsafe { copy_shared(local.address, remote, local.len) };
            return Ok(());
        };
        // SAFETY: the kernel writes only what is left of `local`.
        repeat("pread", local, |at, len, done| unsafe {
            libc::pread(file.as_raw_fd(), at.as_ptr(), len, remote.offset(done).0 as libc::off_t)
        })
    }
}

/// Calls `copy` with what is left of `local` and with how much is done, until all is. It takes no
/// slice, since peers may be writing `local` too.
fn repeat(
    call: &'static str,
    local: Span,
    copy: impl Fn(Address, usize, usize) -> isize,
) -> Result<()> {
    let mut done = 0;
    while done < local.len {
        match copy(local.address.offset(done), local.len - done, done) {
            0 => {
                return Err(Error::Driver {
                    call,
                    code: 0,
                    detail: "the process has ended".into(),
                });
            }
            ..0 => match io::Error::last_os_error() {
                cause if cause.kind() == io::ErrorKind::Interrupted => {}
                cause => return Err(Error::os(call, cause)),
            },
            copied => done += copied as usize,
        }
    }
    Ok(())
}

fn check_reaches(local: Span) -> Result<()> {
    local.memory.is_cpu_accessible().then_some(()).ok_or(Error::NotCpuAccessible(local.memory))
}

// SAFETY: each copy is over when its call returns.
unsafe impl Window for ProcessWindow {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        check_reaches(local)?;
        // SAFETY: the caller vouches for `local`, and the remote bytes are in bounds.
        self.with_range((offset, local.len), self.timeout, |at| unsafe { self.write(local, at) })
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        check_reaches(local)?;
        // SAFETY: as above.
        self.with_range((offset, local.len), self.timeout, |at| unsafe { self.read(local, at) })
    }

    forward_to_atomic!();

    unsafe fn atomic(
        &self,
        offset: usize,
        width: Width,
        operation: Atomic,
        timeout: Duration,
    ) -> Result<u64> {
        self.with_range((offset, width.bytes()), timeout, |remote| {
            width.check_aligned(remote.0 as u64)?;
            let mut word = 0_u64;
            let copy = Span::host(std::ptr::slice_from_raw_parts_mut(
                (&raw mut word).cast(),
                width.bytes(),
            ));
            // SAFETY: the copy is aligned and ours alone, and the remote word is in bounds.
            unsafe {
                self.read(copy, remote)?;
                let held = operation.apply(width, copy.address);
                if Atomic::Fetch.apply(width, copy.address) != held {
                    self.write(copy, remote)?;
                }
                Ok(held)
            }
        })
    }

    fn flush(&self, _: Duration) -> Result<()> {
        fence(Ordering::SeqCst);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_lock_is_taken_from_a_dead_rank_and_not_from_a_live_one() {
        let mut peer =
            Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // Its echo shows that it has its own memory by now.
        peer.stdin.as_ref().unwrap().write_all(b"x").unwrap();
        peer.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let memory = open(&format!("/proc/{}/mem", peer.id())).unwrap();
        let (word, held_by_rank_1) = (AtomicU64::new(5), [const { AtomicU64::new(2) }; LOCKS / 8]);
        let window = ProcessWindow {
            memories: [None, Some(memory)].into(),
            own_rank: 0,
            target: 0,
            start: Address::of(&word),
            len: 8,
            locks: Address::of(&held_by_rank_1),
            timeout: Duration::ZERO,
        };
        // SAFETY: the word is this test's.
        let add = |timeout| unsafe { window.fetch_add(0, 1, timeout) };
        assert!(matches!(add(Duration::ZERO), Err(Error::Timeout { .. })));
        peer.kill().and_then(|()| peer.wait()).unwrap();
        assert_eq!([add(Duration::from_secs(30)), add(Duration::ZERO)], [Ok(5), Ok(6)]);
    }
}
