//! Memory that each rank of a job allocates for itself, exports, and maps from its peers.

use std::collections::BTreeSet;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, IntoRawFd};
use std::sync::Arc;

use moorage::Error;
use moorage::backend::gpu::Share;
use moorage::backend::shm::Shm;
use moorage::memory::{Export, SharedMemory, Sharing};

use crate::arguments::{create, give, required, unknown_field};
use crate::device::moorage_device;
use crate::status::{Outcome, destroy, guard, invalid, moorage_status};

/// Parts travel as file descriptors, and part r lies r times the size after part 0. A GPU needs virtual
/// memory management, and for HIP, ROCm 6.3.
pub const MOORAGE_SHARE_FILE: u32 = 0;
/// Parts travel as plain bytes. On a GPU that is the classic IPC handle: the driver places each part
/// where it likes, and no two ranks may be in one process.
pub const MOORAGE_SHARE_HANDLE: u32 = 1;
/// The room that an export has for a handle.
pub const MOORAGE_MAX_EXPORT: usize = 128;

/// One rank's part of a device's own memory, and its mappings of the other ranks' parts. It has no
/// fences, so finish all work on them before you detach or destroy it.
#[derive(Debug)]
pub struct moorage_shared_memory {
    memory: Box<dyn SharedMemory>,
    size: usize,
    rank: usize,
    attached: BTreeSet<usize>,
}

/// What another process needs to map a rank's part. Send it as it is, but `file` over a Unix socket.
#[repr(C)]
#[derive(Debug)]
pub struct moorage_export {
    /// Whose part it is.
    pub rank: usize,
    /// The bytes of the part.
    pub size: usize,
    /// A file descriptor for you to close, or -1 if the part travels as a handle.
    pub file: c_int,
    /// How many bytes of `handle` count.
    pub handle_size: u32,
    /// The handle.
    pub handle: [u8; MOORAGE_MAX_EXPORT],
    /// Room for later fields. Send it with the rest.
    pub spare: [u64; 4],
}

impl moorage_export {
    fn to_export(&self) -> Outcome<Export> {
        if self.spare != [0; 4] {
            return Err(unknown_field());
        }
        if self.file < 0 {
            let handle = self.handle.get(..self.handle_size as usize);
            let handle =
                handle.ok_or_else(|| invalid("handle_size is above MOORAGE_MAX_EXPORT"))?;
            return Ok(Export::Bytes(handle.into()));
        }
        // SAFETY: the caller keeps the file open during the call. A closed one gets an error.
        let copy = unsafe { BorrowedFd::borrow_raw(self.file) }.try_clone_to_owned();
        copy.map(Export::File).map_err(|cause| invalid(format!("file {}: {cause}", self.file)))
    }
}

fn sharing_of(device: Option<&moorage_device>, how: u32) -> Outcome<Arc<dyn Sharing>> {
    let device = &required(device, "device")?.0;
    let how = match how {
        MOORAGE_SHARE_FILE => Share::File,
        MOORAGE_SHARE_HANDLE => Share::Handle,
        _ => return Err(invalid(format!("{how} is no MOORAGE_SHARE"))),
    };
    Ok(match (device.as_gpu(), device.as_sim(), device.name(), how) {
        (Some(gpu), ..) => gpu.sharing(how),
        (_, Some(sim), _, Share::File) => Ok(sim.sharing()),
        (_, _, "host", Share::File) => Ok(Shm::sharing()),
        (_, _, "host", _) => Ok(Shm::sharing_by_key()),
        (_, _, name, _) => Err(Error::Unsupported(format!("{name} cannot share memory that way"))),
    }?)
}

/// The power of two that divides the size of a part, for one MOORAGE_SHARE.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_granularity(
    device: Option<&moorage_device>,
    how: u32,
    granularity: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    give(granularity, || Ok(sharing_of(device, how)?.granularity()))
}

/// Allocates the part of `rank`, one of `ranks` parts of `size` bytes each. `how` is a MOORAGE_SHARE.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_create(
    device: Option<&moorage_device>,
    how: u32,
    size: usize,
    rank: usize,
    ranks: usize,
    memory: Option<&mut MaybeUninit<*mut moorage_shared_memory>>,
) -> moorage_status {
    create(memory, || {
        let memory = sharing_of(device, how)?.create(size, rank, ranks)?;
        Ok(moorage_shared_memory { memory, size, rank, attached: BTreeSet::new() })
    })
}

/// Unmaps every part, and frees this rank's.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_destroy(memory: Option<Box<moorage_shared_memory>>) {
    destroy(memory);
}

/// Where this rank's part starts. Null gives null.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_address(
    memory: Option<&moorage_shared_memory>,
) -> *mut c_void {
    memory.map_or(std::ptr::null_mut(), |shared| shared.memory.address().as_ptr())
}

/// What a peer needs to map this rank's part. Keep the part until every peer has attached it.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_export(
    memory: Option<&moorage_shared_memory>,
    exported: Option<&mut MaybeUninit<moorage_export>>,
) -> moorage_status {
    give(exported, || {
        let moorage_shared_memory { ref memory, size, rank, .. } = *required(memory, "memory")?;
        let (file, bytes) = match memory.export()? {
            Export::File(file) => (file.into_raw_fd(), Vec::new()),
            Export::Bytes(bytes) => (-1, bytes),
        };
        let mut handle = [0; MOORAGE_MAX_EXPORT];
        let too_long = || Error::Unsupported(format!("a handle of {} bytes", bytes.len()));
        handle.get_mut(..bytes.len()).ok_or_else(too_long)?.copy_from_slice(&bytes);
        Ok(moorage_export {
            rank,
            size,
            file,
            handle_size: bytes.len() as u32,
            handle,
            spare: [0; 4],
        })
    })
}

/// Maps the part that another rank exported, and gives its address. Its file stays yours to close.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_attach(
    memory: Option<&mut moorage_shared_memory>,
    exported: Option<&moorage_export>,
    address: Option<&mut MaybeUninit<*mut c_void>>,
) -> moorage_status {
    give(address, || {
        let (shared, exported) = (required(memory, "memory")?, required(exported, "exported")?);
        let (rank, theirs, ours) = (exported.rank, exported.size, shared.size);
        if theirs != ours {
            return Err(invalid(format!("rank {rank} has {theirs} bytes, and this one {ours}")));
        }
        if shared.attached.contains(&rank) {
            return Err(invalid(format!("rank {rank} has been attached before")));
        }
        // SAFETY: the export names its rank, has the same size, and was not attached before.
        let address = unsafe { shared.memory.attach(rank, exported.to_export()?) }?;
        shared.attached.insert(rank);
        Ok(address.as_ptr())
    })
}

/// Promises that the other ranks' parts are not used again, and unmaps them where a driver forbids
/// freeing a part that a peer maps. Every rank calls it, and passes a barrier, before any destroys its own.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_shared_memory_detach(
    memory: Option<&mut moorage_shared_memory>,
) -> moorage_status {
    // SAFETY: the promise in the comment above.
    guard(|| Ok(unsafe { required(memory, "memory")?.memory.detach() }?))
}
