//! UCX as a peer: a C file, compiled against the installed headers when a benchmark needs it.

use std::ffi::{c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use libloading::{Library, Symbol};

use crate::rounds::missing;

pub(crate) struct UcxPeer {
    pub(crate) name: String,
    /// Never unloaded, since UCX starts a thread.
    library: &'static Library,
}

pub(crate) struct UcxCache<'a> {
    peer: &'a UcxPeer,
    raw: usize,
}

/// Writes `source` to `output`'s folder and compiles it. Any failure means that the peer is missing.
pub(crate) fn compile(compiler: &str, source: &str, output: &Path, flags: &[String]) -> Result<()> {
    let file = output.with_extension("c");
    std::fs::write(&file, source)?;
    let compiled =
        Command::new(compiler).arg("-O2").arg(&file).arg("-o").arg(output).args(flags).output();
    let compiled = compiled.map_err(|cause| missing(format!("cannot run {compiler}: {cause}")))?;
    let messages = String::from_utf8_lossy(&compiled.stderr);
    let first_error = messages.lines().find_map(|line| Some(line.split_once("error: ")?.1));
    ensure!(
        compiled.status.success(),
        missing(format!("the peer does not compile: {}", first_error.unwrap_or(&messages)))
    );
    Ok(())
}

/// Makes a shared library that links one of UCX's. Takes the UCX that `MOORAGE_UCX_LIBRARY` lies in,
/// or else the system's.
pub(crate) fn compile_for_ucx(source: &str, output: &Path, link_flag: &str) -> Result<()> {
    let mut flags = vec!["-shared".into(), "-fPIC".into()];
    let chosen = std::env::var_os("MOORAGE_UCX_LIBRARY").map(PathBuf::from);
    if let Some(lib) = chosen.as_ref().and_then(|it| it.parent()).map(|it| it.display()) {
        flags.extend([
            format!("-I{lib}/../include"),
            format!("-L{lib}"),
            format!("-Wl,-rpath,{lib}"),
        ]);
    }
    flags.push(link_flag.into());
    compile("cc", source, output, &flags).map_err(|cause| {
        missing(format!("it needs UCX 1.22 with its headers, as scripts/bench installs ({cause})"))
    })
}

impl UcxPeer {
    pub(crate) fn build() -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let output = folder.path().join("peer.so");
        compile_for_ucx(include_str!("../peers/ucx.c"), &output, "-lucs")?;
        // SAFETY: the library is the file above, and UCX's own initialisers.
        let library = unsafe { Library::new(&output) }?;
        let mut peer = Self { name: String::new(), library: Box::leak(Box::new(library)) };
        peer.name = format!(
            "UCX 1.{}",
            peer.function::<extern "C" fn() -> c_uint>("peer_minor_version")?()
        );
        Ok(peer)
    }

    fn function<F>(&self, name: &str) -> Result<Symbol<'static, F>> {
        // SAFETY: each caller in this file gives the type that `peers/ucx.c` declares.
        Ok(unsafe { self.library.get(name) }?)
    }

    pub(crate) fn pool_pairs(&self, block: usize, pairs: usize) -> Result<()> {
        let status =
            self.function::<extern "C" fn(usize, usize) -> c_int>("peer_pool_pairs")?(block, pairs);
        ensure!(status == 0, "UCX's pool failed");
        Ok(())
    }

    pub(crate) fn cache(&self) -> Result<UcxCache<'_>> {
        let raw = self.function::<extern "C" fn() -> *mut c_void>("peer_cache_create")?() as usize;
        ensure!(raw != 0, "UCX made no cache");
        Ok(UcxCache { peer: self, raw })
    }
}

impl UcxCache<'_> {
    pub(crate) fn look_up(&self, addresses: &[usize], len: usize) -> Result<()> {
        type LookUp = extern "C" fn(usize, *const usize, usize, usize) -> c_int;
        let look_up = self.peer.function::<LookUp>("peer_cache_look_up")?;
        ensure!(
            look_up(self.raw, addresses.as_ptr(), addresses.len(), len) == 0,
            "UCX's cache failed"
        );
        Ok(())
    }

    pub(crate) fn misses(&self) -> Result<u64> {
        Ok(self.peer.function::<extern "C" fn() -> u64>("peer_cache_misses")?())
    }
}

impl Drop for UcxCache<'_> {
    fn drop(&mut self) {
        if let Ok(destroy) = self.peer.function::<extern "C" fn(usize)>("peer_cache_destroy") {
            destroy(self.raw);
        }
    }
}
