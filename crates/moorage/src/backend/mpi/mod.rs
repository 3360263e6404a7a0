//! The ranks of an MPI job, on any number of machines.
//!
//! ```no_run
//! use std::time::Duration;
//! use moorage::backend::mpi::MpiGroup;
//! use moorage::symmetric::Group;
//!
//! let timeout = Duration::from_secs(60);
//! let group = MpiGroup::world(timeout)?;
//! let mut all = vec![0; group.size()];
//! group.all_gather(&[group.rank() as u8], &mut all, timeout.into())?;
//! group.close(timeout)?;
//! # Ok::<(), moorage::Error>(())
//! ```

mod request;

use std::ffi::c_int;
use std::fmt::{self, Debug};
use std::mem::ManuallyDrop;
use std::sync::Mutex;
use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

/// The version of the `mpi` crate whose communicators [`MpiGroup::new`] takes.
pub use mpi as rsmpi;
use mpi::environment::{self, Universe};
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::{Threading, ffi};
use request::check;

use crate::error::{Error, Result};
use crate::process::Origin;
use crate::symmetric::group::collective::{Intent, Lockstep, check_lengths};
use crate::symmetric::{Group, Patience};
use crate::sync::{Deadline, lock};

/// Every all-gather starts with frames of one length, since MPI's own may corrupt memory or hang
/// if ranks differ. A frame is an [`Intent`], then the bytes if they fit.
const FRAME: usize = 64;
const HEADER: usize = size_of::<u64>();

/// A [`Group`] over its own copy of an MPI communicator.
///
/// An all-gather of up to 56 bytes is one `MPI_Iallgather`, and a larger one is two. MPI does not
/// say who is missing, so a late rank gives [`Error::Timeout`]; if a rank dies, mpirun ends the
/// job. After a failure, exit without finalizing, which would wait for the missing rank.
///
/// Below `MPI_THREAD_MULTIPLE`, only MPI's main thread can use it. It cannot pass file
/// descriptors. Dropping it makes no MPI call: [`close`](Self::close) it first.
pub struct MpiGroup {
    communicator: Handle,
    rank: usize,
    size: usize,
    lockstep: Lockstep,
    /// Locked while `progress` uses the communicator, and while `close` ends it.
    is_closed: Mutex<bool>,
    /// Present if this group started MPI. Dropping the inner value finalizes.
    universe: Mutex<Option<ManuallyDrop<Universe>>>,
    origin: Origin,
}

struct Handle(ffi::MPI_Comm);

// SAFETY: a handle is only a name, and `check_caller` precedes every use.
unsafe impl Send for Handle {}
// SAFETY: as above; `lockstep` also keeps collectives on one communicator from overlapping.
unsafe impl Sync for Handle {}

impl MpiGroup {
    /// All ranks of the job. Collective.
    ///
    /// Starts MPI with `MPI_THREAD_MULTIPLE` unless the program already has; the timeout cannot
    /// cover that step.
    pub fn world(timeout: Duration) -> Result<Self> {
        let started = mpi::initialize_with_threading(Threading::Multiple);
        let universe = started.map(|(universe, _)| ManuallyDrop::new(universe));
        let group = Self::new(&SimpleCommunicator::world(), timeout)?;
        *lock(&group.universe) = universe;
        Ok(group)
    }

    /// The ranks of `communicator`, whose own messages it never meets. Collective.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] if MPI has not been initialized, or has been finalized.
    /// [`Error::Unsupported`] on any thread but MPI's main one, unless MPI has `MPI_THREAD_MULTIPLE`.
    pub fn new(communicator: &SimpleCommunicator, timeout: Duration) -> Result<Self> {
        check_caller()?;
        // SAFETY: this thread may call MPI, and the communicator is live.
        unsafe { Self::over_copy_of(communicator.as_raw(), timeout) }
    }

    /// As [`new`](Self::new), for a communicator of C or Fortran code. It takes the number that
    /// `MPI_Comm_c2f` gives, whose type is the same in every MPI.
    ///
    /// # Safety
    ///
    /// The number is that of a live communicator, or of `MPI_COMM_NULL`.
    pub unsafe fn from_fortran(communicator: c_int, timeout: Duration) -> Result<Self> {
        check_caller()?;
        let refusal = |why| Err(Error::invalid("communicator", format!("{communicator} is {why}")));
        // SAFETY: this thread may call MPI, and only a live communicator is passed to it. Open MPI
        // gives a null pointer for a number that it does not know.
        unsafe {
            let (original, mut joins_groups) = (ffi::RSMPI_Comm_f2c(communicator), 0);
            if original == ffi::RSMPI_COMM_NULL || original == std::mem::zeroed() {
                return refusal("not a live one");
            }
            check("MPI_Comm_test_inter", ffi::MPI_Comm_test_inter(original, &mut joins_groups))?;
            if joins_groups != 0 {
                return refusal("an intercommunicator");
            }
            Self::over_copy_of(original, timeout)
        }
    }

    /// # Safety
    ///
    /// This thread may call MPI, and the communicator is live.
    unsafe fn over_copy_of(original: ffi::MPI_Comm, timeout: Duration) -> Result<Self> {
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the caller's promise. MPI writes the copy's name to the box. That copy is ours, and
        // live when its error handler is set.
        let copy = unsafe {
            check("MPI_Comm_rank", ffi::MPI_Comm_rank(original, &mut rank))?;
            check("MPI_Comm_size", ffi::MPI_Comm_size(original, &mut size))?;
            let start = |copy: &mut _, request: &mut _| ffi::MPI_Comm_idup(original, copy, request);
            let (name, deadline) = (Box::new(ffi::RSMPI_COMM_NULL), Deadline::after(timeout));
            let copy = *request::run("MPI_Comm_idup", name, start, deadline, timeout.into())?;
            let code = ffi::MPI_Comm_set_errhandler(copy, ffi::RSMPI_ERRORS_RETURN);
            check("MPI_Comm_set_errhandler", code).map(|()| copy)?
        };
        Ok(Self {
            communicator: Handle(copy),
            rank: rank as usize,
            size: size as usize,
            lockstep: Lockstep::default(),
            is_closed: Mutex::new(false),
            universe: Mutex::default(),
            origin: Origin::here(),
        })
    }

    /// Frees the communicator once every rank has called it. Collective.
    ///
    /// If [`world`](Self::world) started MPI for this group, it also finalizes MPI: call it on the
    /// same thread, and when no other thread uses MPI.
    pub fn close(&self, timeout: Duration) -> Result<()> {
        self.check_caller()?;
        if lock(&self.universe).is_some() && !is_main_thread() {
            return Err(Error::Unsupported("only the thread that started MPI can end it".into()));
        }
        self.collective(|| {
            self.gather_frames(Intent::CLOSE, &[], Deadline::after(timeout), timeout.into())?;
            let mut is_closed = lock(&self.is_closed);
            *is_closed = true;
            let mut copy = self.communicator.0;
            // SAFETY: the communicator is ours and idle, and the flag keeps later calls from it.
            check("MPI_Comm_free", unsafe { ffi::MPI_Comm_free(&mut copy) })?;
            drop(lock(&self.universe).take().map(ManuallyDrop::into_inner));
            Ok(())
        })
    }

    fn check_caller(&self) -> Result<()> {
        self.origin.check()?;
        check_caller()
    }

    /// A call from the wrong thread or process leaves the group whole, since it sent nothing.
    fn collective(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.check_caller()?;
        self.lockstep.run(|| {
            if *lock(&self.is_closed) {
                return Err(Error::invalid("group", "it was closed"));
            }
            fence(Ordering::SeqCst);
            body().inspect(|()| fence(Ordering::SeqCst))
        })
    }

    /// The frames of all ranks, if they have the same `intent`.
    fn gather_frames(
        &self,
        intent: Intent,
        bytes: &[u8],
        deadline: Deadline,
        patience: Patience<'_>,
    ) -> Result<Vec<u8>> {
        let mut frame = [&intent.0.to_le_bytes(), bytes].concat();
        frame.resize(FRAME, 0);
        let frames = self.gather(frame, deadline, patience)?;
        let intents = frames.chunks(FRAME).filter_map(|frame| frame.first_chunk().copied());
        Intent::check_all(intents.map(|word| Intent(u64::from_le_bytes(word))))?;
        Ok(frames)
    }

    /// Call it only inside [`collective`](Self::collective), with one length on every rank.
    fn gather(&self, mine: Vec<u8>, deadline: Deadline, patience: Patience<'_>) -> Result<Vec<u8>> {
        let len = mine.len();
        let count = c_int::try_from(len).map_err(|_| {
            Error::Unsupported(format!("MPI cannot gather {len} bytes from a rank in one call"))
        })?;
        let memory = Box::new((mine, vec![0_u8; len * self.size]));
        // SAFETY: `collective` checked the thread and that the communicator is live. The box owns
        // both buffers, which hold `count` bytes and `count` for each rank.
        let memory = unsafe {
            let (byte, communicator) = (ffi::RSMPI_UINT8_T, self.communicator.0);
            let start = |(mine, all): &mut (Vec<u8>, Vec<u8>), request: &mut _| {
                let (mine, all) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
                ffi::MPI_Iallgather(mine, count, byte, all, count, byte, communicator, request)
            };
            request::run("MPI_Iallgather", memory, start, deadline, patience)?
        };
        Ok(memory.1)
    }
}

// SAFETY: MPI delivers each rank's bytes, on a communicator that nothing else uses.
unsafe impl Group for MpiGroup {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, mine: &[u8], all: &mut [u8], patience: Patience<'_>) -> Result<()> {
        self.collective(|| {
            check_lengths(mine, all, self.size)?;
            let (len, deadline) = (mine.len(), Deadline::after(patience.timeout));
            if len > FRAME - HEADER {
                self.gather_frames(Intent::all_gather(len), &[], deadline, patience)?;
                all.copy_from_slice(&self.gather(mine.to_vec(), deadline, patience)?);
                return Ok(());
            }
            let frames = self.gather_frames(Intent::all_gather(len), mine, deadline, patience)?;
            for (rank, frame) in frames.chunks(FRAME).enumerate() {
                all[rank * len..][..len].copy_from_slice(&frame[HEADER..][..len]);
            }
            Ok(())
        })
    }

    fn barrier(&self, patience: Patience<'_>) -> Result<()> {
        self.all_gather(&[], &mut [], patience)
    }

    /// Does nothing on a thread that may not call MPI.
    fn progress(&self) {
        let Ok(is_closed) = self.is_closed.try_lock() else { return };
        if *is_closed || self.check_caller().is_err() {
            return;
        }
        // MPI has no call for progress alone, but a probe must make some. It takes no message.
        let (communicator, mut found) = (self.communicator.0, 0);
        // SAFETY: this thread may call MPI, and the lock keeps the communicator live.
        unsafe {
            let (source, tag) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG);
            ffi::MPI_Iprobe(source, tag, communicator, &mut found, ffi::RSMPI_STATUS_IGNORE);
        }
    }
}

impl Debug for MpiGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, size, .. } = self;
        f.debug_struct("MpiGroup").field("rank", rank).field("size", size).finish_non_exhaustive()
    }
}

/// MPI aborts the process on a call that it is not ready for.
fn check_caller() -> Result<()> {
    let absent = |reason: &str| Error::Unavailable { name: "MPI".into(), reason: reason.into() };
    if !environment::is_initialized() {
        return Err(absent("it has not been initialized"));
    }
    if environment::is_finalized() {
        return Err(absent("it has been finalized"));
    }
    if environment::threading_support() == Threading::Multiple || is_main_thread() {
        return Ok(());
    }
    Err(Error::Unsupported(
        "below MPI_THREAD_MULTIPLE, only MPI's main thread can use a group".into(),
    ))
}

/// Call it only while MPI runs.
fn is_main_thread() -> bool {
    let mut flag = 0;
    // SAFETY: any thread may ask this at any level.
    unsafe { ffi::MPI_Is_thread_main(&mut flag) };
    flag != 0
}
