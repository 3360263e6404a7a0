//! Putting the shared library where a child process looks for its driver.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// A driver that the library can play.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Double {
    /// The driver of CUDA 12.9.
    Cuda,
    /// The runtime of ROCm 5.7.
    Hip5,
    /// The runtime of ROCm 6.3.
    Hip6,
    /// The runtime of ROCm 7.1.
    Hip7,
}

impl Double {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Cuda, Self::Hip5, Self::Hip6, Self::Hip7];

    /// Its value of `MOORAGE_DOUBLE`.
    pub fn name(self) -> &'static str {
        ["cuda", "hip5", "hip6", "hip7"][self as usize]
    }

    /// The one that `MOORAGE_DOUBLE` names.
    pub fn from_env() -> Option<Self> {
        let name = env::var("MOORAGE_DOUBLE").ok()?;
        Self::ALL.into_iter().find(|double| double.name() == name)
    }

    /// Every name of its vendor's library, so that no installed version is found instead.
    pub fn files(self) -> &'static [&'static str] {
        match self {
            Self::Cuda => &["libcuda.so", "libcuda.so.1"],
            _ => &["libamdhip64.so", "libamdhip64.so.5", "libamdhip64.so.6", "libamdhip64.so.7"],
        }
    }

    /// The shared library, which Cargo builds beside every test that depends on this crate.
    pub fn library() -> io::Result<PathBuf> {
        let library = env::current_exe()?.with_file_name("libmoorage_doubles.so");
        if library.exists() {
            return Ok(library);
        }
        Err(io::Error::new(ErrorKind::NotFound, format!("{} is not built", library.display())))
    }

    /// Makes `command` and its children load this double. For use in a test.
    pub fn apply(self, command: &mut Command) -> io::Result<()> {
        let folder = Self::library()?.with_file_name("doubles").join(self.name());
        fs::create_dir_all(&folder)?;
        for file in self.files() {
            match std::os::unix::fs::symlink("../../libmoorage_doubles.so", folder.join(file)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        let mut path = folder.into_os_string();
        if let Some(rest) = env::var_os("LD_LIBRARY_PATH").filter(|rest| !rest.is_empty()) {
            path.push(":");
            path.push(rest);
        }
        command.env("LD_LIBRARY_PATH", path).env("MOORAGE_DOUBLE", self.name());
        Ok(())
    }
}
