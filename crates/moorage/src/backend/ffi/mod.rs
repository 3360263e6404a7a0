//! Loading vendor libraries at run time.

pub(crate) mod bindings;
#[cfg(test)]
pub(crate) mod headers;

use std::ffi::OsStr;
use std::mem::ManuallyDrop;

use libloading::Library;

use crate::error::{Error, Result};

/// A library that is never unloaded, since drivers leave threads and exit handlers behind. So its
/// functions outlive this.
#[derive(Debug)]
pub(crate) struct Loaded(ManuallyDrop<Library>);

impl Loaded {
    pub(crate) fn for_good(library: Library) -> Self {
        Self(ManuallyDrop::new(library))
    }
}

/// Opens the first of `files` that loads. If none does, `backend` is unavailable.
///
/// # Safety
///
/// Loading runs the library's initialisers, so each name must mean the vendor's library.
pub(crate) unsafe fn open(backend: &str, files: &[impl AsRef<OsStr>]) -> Result<Loaded> {
    let mut failures = Vec::new();
    for file in files.iter().map(AsRef::as_ref) {
        // SAFETY: the caller vouches for the initialisers, and no finaliser runs before exit.
        match unsafe { Library::new(file) } {
            Ok(library) => return Ok(Loaded::for_good(library)),
            Err(error) => {
                let (file, why) = (file.display(), dlerror(&error));
                let why = why.strip_prefix(&format!("{file}: ")).unwrap_or(&why);
                failures.push(format!("{file} ({why})"));
            }
        }
    }
    Err(Error::Unavailable {
        name: backend.to_owned(),
        reason: format!("tried {}", failures.join(", ")),
    })
}

/// The dynamic linker's own words, which say more than the error that wraps them.
fn dlerror(error: &libloading::Error) -> String {
    std::error::Error::source(error).map_or_else(|| error.to_string(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn opens_the_first_library_that_loads() {
        // SAFETY: one name means nothing, and the other the C library.
        let library = unsafe { open("c", &["libmoorage-absent.so", "libc.so.6"]) }.unwrap();
        // SAFETY: the symbol is only looked up.
        assert!(unsafe { library.0.get::<*const ()>("getpid") }.is_ok());
    }

    #[test]
    fn says_why_each_library_failed() {
        // SAFETY: neither name means a library.
        let error = unsafe { open("thing", &["libmoorage-absent.so", "/dev/null"]) }.unwrap_err();
        let text = error.to_string();
        assert!(text.starts_with("thing is not available: tried libmoorage-absent.so (cannot "));
        assert!(text.ends_with("/dev/null (file too short)"), "{text}");
    }
}
