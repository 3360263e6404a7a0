//! The opt-in hook that keeps UCX from aborting when a TCP peer dies.
//!
//! UCX answers a peer's get or put from within its receive handler, and aborts if that send fails.
//! No check beforehand helps, since the peer can die at any instant. So the hook reports a send on a
//! dead socket as one that must wait. UCX queues the answer, and then learns of the death from its
//! next receive, which it handles well.
//!
//! It replaces one entry in `libuct`'s table of imported functions, for the life of the process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::{ptr, slice};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::api::*;
use crate::error::{Error, Result};

type SendFunction = unsafe extern "C" fn(c_int, *const c_void, *mut usize) -> Status;

static ORIGINAL: OnceLock<SendFunction> = OnceLock::new();

/// Installs the hook on the first call. The outcome holds for the life of the process.
pub(super) fn install(api: &Api) -> Result<()> {
    static OUTCOME: OnceLock<Result<()>> = OnceLock::new();
    OUTCOME.get_or_init(|| replace_send(api)).clone()
}

fn replace_send(api: &Api) -> Result<()> {
    let missing = || {
        let reason = "`survive_tcp_resets` cannot find where this build of UCX sends on a socket";
        Error::Unsupported(reason.into())
    };
    let original = api.ucs_socket_send_nb.ok_or_else(missing)?;
    let in_libuct = api.uct_worker_destroy.ok_or_else(missing)?;
    // SAFETY: that function is in a loaded library, which stays loaded.
    let entry = unsafe { find_import(in_libuct as *const c_void, c"ucs_socket_send_nb") };
    let entry = entry.ok_or_else(missing)?;
    ORIGINAL.get_or_init(|| original);
    // The table may be read-only by now. This way its page keeps its protection.
    let address = (send as SendFunction as usize).to_ne_bytes();
    (File::options().write(true).open("/proc/self/mem"))
        .and_then(|memory| memory.write_all_at(&address, entry as u64))
        .map_err(|cause| Error::os("/proc/self/mem", cause))
}

unsafe extern "C" fn send(socket: c_int, bytes: *const c_void, len: *mut usize) -> Status {
    let original = ORIGINAL.get().expect("it is set before the hook is");
    // SAFETY: the arguments are UCX's own, and so the socket is open and `len` can be written.
    unsafe {
        let status = original(socket, bytes, len);
        if matches!(status, UCS_OK | UCS_ERR_NO_PROGRESS)
            || !is_dead(BorrowedFd::borrow_raw(socket))
        {
            return status;
        }
        *len = 0;
    }
    UCS_ERR_NO_PROGRESS
}

/// Whether it is closed in both directions, so that a receive will say so too.
fn is_dead(socket: BorrowedFd<'_>) -> bool {
    let mut socket = [PollFd::new(&socket, PollFlags::empty())];
    let polled = rustix::io::retry_on_intr(|| poll(&mut socket, Some(&Timespec::default())));
    polled.is_ok() && socket[0].revents().contains(PollFlags::HUP)
}

/// The start of glibc's `struct link_map`.
#[repr(C)]
struct LinkMap {
    base: usize,
    name: *const c_char,
    /// Pairs of a tag and a value, up to a tag of 0.
    dynamic: *const [usize; 2],
}

/// Where the library that holds `inside` keeps the address of the function `name`.
///
/// # Safety
///
/// `inside` is in a library that stays loaded.
#[cfg(all(target_env = "gnu", target_pointer_width = "64"))]
unsafe fn find_import(inside: *const c_void, name: &CStr) -> Option<usize> {
    const RTLD_DL_LINKMAP: c_int = 2;
    const DT_STRTAB: usize = 5;
    const DT_SYMTAB: usize = 6;
    /// The tags of the address and the size of each table of relocations: `DT_JMPREL` and `DT_RELA`.
    const TABLES: [(usize, usize); 2] = [(23, 2), (7, 8)];

    // SAFETY: the loader describes the library, whose tables are mapped and as ELF lays them out.
    unsafe {
        let (mut info, mut map) = (std::mem::zeroed(), ptr::null_mut());
        libc::dladdr1(inside, &mut info, &mut map, RTLD_DL_LINKMAP);
        let &LinkMap { base, dynamic, .. } = map.cast::<LinkMap>().as_ref()?;
        let value = |tag| {
            let mut pairs = (0..).map(|at| *dynamic.add(at)).take_while(|pair| pair[0] != 0);
            pairs.find(|pair| pair[0] == tag).map(|pair| pair[1])
        };
        // On some processors the loader leaves these relative.
        let address = |tag| value(tag).map(|it| if it < base { base + it } else { it });
        let names = ptr::with_exposed_provenance::<c_char>(address(DT_STRTAB)?);
        let symbols = ptr::with_exposed_provenance::<libc::Elf64_Sym>(address(DT_SYMTAB)?);
        let table = |(start, size)| {
            let start = ptr::with_exposed_provenance::<libc::Elf64_Rela>(address(start)?);
            Some(slice::from_raw_parts(start, value(size)? / size_of::<libc::Elf64_Rela>()))
        };
        let is_wanted = |relocation: &&libc::Elf64_Rela| {
            let symbol = &*symbols.add((relocation.r_info >> 32) as usize);
            CStr::from_ptr(names.add(symbol.st_name as usize)) == name
        };
        let found = TABLES.into_iter().filter_map(table).flatten().find(is_wanted)?;
        Some(base + found.r_offset as usize)
    }
}

#[cfg(not(all(target_env = "gnu", target_pointer_width = "64")))]
unsafe fn find_import(_: *const c_void, _: &CStr) -> Option<usize> {
    None
}
