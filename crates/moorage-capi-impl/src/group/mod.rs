//! The ranks of a job.

pub mod mpi;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::Arc;

use moorage::backend::shm::LocalGroup;
use moorage::symmetric::{CallbackGroup, Group, Patience};

use crate::arguments::{Context, create, read_versioned, required, timeout};
use crate::status::{call_back, destroy, moorage_status};

/// The ranks of one job.
#[derive(Debug)]
pub struct moorage_group {
    pub(crate) group: Arc<dyn Group>,
    pub(crate) passes_files: bool,
    /// The same group, if it must be closed.
    mpi: Option<Arc<mpi::MpiGroup>>,
}

impl From<LocalGroup> for moorage_group {
    fn from(group: LocalGroup) -> Self {
        Self { group: Arc::new(group), passes_files: true, mpi: None }
    }
}

/// The time that an all-gather has, and the work that it must keep going.
#[derive(Debug)]
pub struct moorage_wait<'a>(Patience<'a>);

/// Your own all-gather, such as MPI_Allgather.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_group_callbacks {
    /// sizeof(moorage_group_callbacks).
    pub struct_size: usize,
    /// This rank.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// The first argument of `all_gather`. Keep it until the group and its heaps are destroyed.
    pub context: *mut c_void,
    /// Fills `all` with the `size` bytes of `mine` of each rank in turn, and returns 0. On a heap
    /// over UCX, it must call moorage_wait_progress while it waits.
    /// An errno is no status: see moorage_set_callback_error.
    pub all_gather: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            mine: *const c_void,
            all: *mut c_void,
            size: usize,
            wait: *const moorage_wait,
        ) -> c_int,
    >,
}

/// Joins the ranks that mpirun, srun or torchrun started on this machine, or those that have
/// MOORAGE_RANK, MOORAGE_SIZE and MOORAGE_JOB. With no launcher it is a group of one. Collective.
/// It waits for a minute at most.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_from_env(
    group: Option<&mut MaybeUninit<*mut moorage_group>>,
) -> moorage_status {
    create(group, || Ok(LocalGroup::from_env()?.into()))
}

/// As moorage_group_from_env, with another timeout. Negative is for ever.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_from_env_timeout(
    timeout_ms: i64,
    group: Option<&mut MaybeUninit<*mut moorage_group>>,
) -> moorage_status {
    create(group, || Ok(LocalGroup::from_env_timeout(timeout(timeout_ms))?.into()))
}

/// Makes a local group of the ranks of another, which must all be on this machine. Unlike callbacks
/// and MPI it passes files, so ranks need no right to open each other's /proc. Collective on `ranks`.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_from_group(
    ranks: Option<&moorage_group>,
    timeout_ms: i64,
    group: Option<&mut MaybeUninit<*mut moorage_group>>,
) -> moorage_status {
    create(group, || {
        Ok(LocalGroup::from_group(&*required(ranks, "ranks")?.group, timeout(timeout_ms))?.into())
    })
}

/// Makes a group of your callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_group_create(
    callbacks: *const moorage_group_callbacks,
    group: Option<&mut MaybeUninit<*mut moorage_group>>,
) -> moorage_status {
    create(group, || {
        // SAFETY: `callbacks` is null or has the size that it states.
        let table = unsafe { read_versioned(callbacks) }?;
        let (all_gather, context) =
            (required(table.all_gather, "all_gather")?, Context(table.context));
        let gather = move |mine: &[u8], all: &mut [u8], patience: Patience| {
            let (from, to, wait) =
                (mine.as_ptr().cast(), all.as_mut_ptr().cast(), moorage_wait(patience));
            // SAFETY: the user's own callback, with its context and arrays of the promised sizes.
            call_back("all_gather", mine.len(), || unsafe {
                all_gather(context.get(), from, to, mine.len(), &wait)
            })
        };
        // SAFETY: the callback is an all-gather, as the header asks.
        let group = unsafe { CallbackGroup::new(table.rank, table.size, gather) }?;
        Ok(moorage_group { group: Arc::new(group), passes_files: false, mpi: None })
    })
}

/// Ends a group's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_destroy(group: Option<Box<moorage_group>>) {
    destroy(group);
}

/// This rank. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_rank(group: Option<&moorage_group>) -> usize {
    group.map_or(0, |it| it.group.rank())
}

/// How many ranks there are. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_size(group: Option<&moorage_group>) -> usize {
    group.map_or(0, |it| it.group.size())
}

/// The milliseconds after which an all-gather should fail, or INT64_MAX for never. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_wait_timeout_ms(wait: Option<&moorage_wait>) -> i64 {
    wait.map_or(0, |wait| wait.0.timeout.as_millis().try_into().unwrap_or(i64::MAX))
}

/// Lets the heap's transport serve peers.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_wait_progress(wait: Option<&moorage_wait>) -> moorage_status {
    crate::status::guard(|| {
        required(wait, "wait")?.0.progress.inspect(|progress| progress());
        Ok(())
    })
}
