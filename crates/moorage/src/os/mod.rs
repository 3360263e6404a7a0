//! What the core and the backends both ask of the kernel, mostly to talk to other processes.

pub(crate) mod signals;
pub(crate) mod socket;
pub(crate) mod words;

use rustix::io::Errno;

use crate::error::Error;

/// The error for a call that asked the kernel for `requested` bytes.
pub(crate) fn refusal(call: &'static str, requested: usize, errno: Errno) -> Error {
    let detail = match errno {
        Errno::NOMEM | Errno::AGAIN | Errno::NOSPC => {
            "the kernel is out of memory, address space (raise it with `ulimit -v`) or mappings \
             (raise vm.max_map_count)"
        }
        Errno::MFILE | Errno::NFILE => "too many open files; raise the limit with `ulimit -n`",
        _ => return Error::os(call, errno),
    };
    Error::Exhausted { call, requested, detail: detail.into() }
}
