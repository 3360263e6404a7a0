//! Groups of MPI's ranks. The functions always exist, so that programs link with either build.

use std::ffi::c_int;
use std::mem::MaybeUninit;

#[cfg(feature = "mpi")]
pub(super) use moorage::backend::mpi::MpiGroup;

#[cfg(not(feature = "mpi"))]
pub(super) use self::absent::MpiGroup;
use super::moorage_group;
use crate::arguments::{create, required, timeout};
use crate::status::{guard, moorage_status};

#[cfg(feature = "mpi")]
impl From<MpiGroup> for moorage_group {
    fn from(group: MpiGroup) -> Self {
        let group = std::sync::Arc::new(group);
        Self { mpi: Some(group.clone()), group, passes_files: false }
    }
}

#[cfg(not(feature = "mpi"))]
mod absent {
    use std::ffi::c_int;
    use std::time::Duration;

    use moorage::{Error, Result};

    /// In a build without MPI, no such group can be made.
    #[derive(Debug)]
    pub(in crate::group) enum MpiGroup {}

    impl MpiGroup {
        pub(super) fn world(_: Duration) -> Result<Self> {
            let reason = "libmoorage was built without it; build with --features mpi, or give \
                          MPI_Allgather to moorage_group_create";
            Err(Error::Unavailable { name: "MPI".into(), reason: reason.into() })
        }

        pub(super) unsafe fn from_fortran(_: c_int, timeout: Duration) -> Result<Self> {
            Self::world(timeout)
        }

        pub(super) fn close(&self, _: Duration) -> Result<()> {
            match *self {}
        }
    }

    impl From<MpiGroup> for super::moorage_group {
        fn from(group: MpiGroup) -> Self {
            match group {}
        }
    }
}

/// Makes a group over its own copy of a communicator, which you give as MPI_Comm_c2f(communicator).
/// Collective, and a negative timeout is for ever. Below MPI_THREAD_MULTIPLE, only MPI's main thread
/// can make the group's collectives. It needs a library built with the feature "mpi", against the
/// program's MPI, and is otherwise MOORAGE_UNAVAILABLE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn moorage_group_from_mpi(
    communicator: c_int,
    timeout_ms: i64,
    group: Option<&mut MaybeUninit<*mut moorage_group>>,
) -> moorage_status {
    create(group, || {
        // SAFETY: the number is a communicator's.
        Ok(unsafe { MpiGroup::from_fortran(communicator, timeout(timeout_ms)) }?.into())
    })
}

/// As moorage_group_from_mpi, of MPI_COMM_WORLD. It starts MPI unless the program has.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_from_mpi_world(
    timeout_ms: i64,
    group: Option<&mut MaybeUninit<*mut moorage_group>>,
) -> moorage_status {
    create(group, || Ok(MpiGroup::world(timeout(timeout_ms))?.into()))
}

/// Frees an MPI group's communicator, and finalizes MPI if that group started it. Collective: call it
/// after the group's heaps are destroyed, and before moorage_group_destroy, which makes no MPI call.
/// Other groups need nothing.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_group_close(
    group: Option<&moorage_group>,
    timeout_ms: i64,
) -> moorage_status {
    guard(|| {
        let mpi = required(group, "group")?.mpi.as_ref();
        Ok(mpi.map_or(Ok(()), |it| it.close(timeout(timeout_ms)))?)
    })
}
