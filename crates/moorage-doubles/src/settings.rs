//! What the environment asks the double to be.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::FromStr;
use std::sync::LazyLock;

use moorage::ByteSize;

use crate::Double;
use crate::status::crash;

pub(crate) const MOST_GPUS: usize = 8;

pub(crate) struct Settings {
    pub(crate) double: Double,
    pub(crate) gpus: usize,
    pub(crate) memory: usize,
    pub(crate) misalign: bool,
    pub(crate) stub: bool,
    /// Of CUDA or ROCm: major and minor.
    pub(crate) version: (i32, i32),
    quirks: Vec<Quirk>,
}

/// What only some machines do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quirk {
    /// CUDA waits for all the GPU's work before it frees, unmaps or sets access.
    BlockingFree,
    /// The GPU claims pages for network cards, and then cannot open them.
    BrokenRdma,
    /// The GPU claims virtual memory management, and then reserves no addresses.
    NoAddresses,
    /// No GPU can reach another's memory.
    NoPeers,
    /// The GPU shares the system's memory, and reports less free than it can get.
    Integrated,
    /// The driver counts as free some memory that it will not give.
    OverstatesFree,
    /// The GPU shares no pages by file descriptor.
    NoFiles,
    /// The GPU claims to share pages by file descriptor, and then exports none.
    BrokenFiles,
    /// Network cards reach plain allocations, and no pages.
    NoMappedRdma,
    /// Network cards reach none of the GPU's memory.
    NoRdma,
    /// The GPU has no fabric handles.
    NoFabric,
    /// The GPU has fabric handles, and the process lacks the IMEX channel that permits them.
    NoImex,
    /// The recommended granularity is four times the least.
    Coarse,
}

impl Quirk {
    fn named(name: &str) -> Self {
        match name {
            "blocking-free" => Self::BlockingFree,
            "broken-rdma" => Self::BrokenRdma,
            "no-addresses" => Self::NoAddresses,
            "no-peers" => Self::NoPeers,
            "overstates-free" => Self::OverstatesFree,
            "integrated" => Self::Integrated,
            "no-files" => Self::NoFiles,
            "broken-files" => Self::BrokenFiles,
            "no-mapped-rdma" => Self::NoMappedRdma,
            "no-rdma" => Self::NoRdma,
            "no-fabric" => Self::NoFabric,
            "no-imex" => Self::NoImex,
            "coarse" => Self::Coarse,
            _ => crash(format!("no quirk is {name:?}")),
        }
    }

    pub(crate) fn is_on(self) -> bool {
        SETTINGS.quirks.contains(&self)
    }
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    double: double(),
    gpus: parsed("MOORAGE_DOUBLE_GPUS", 2).min(MOST_GPUS),
    memory: parsed("MOORAGE_DOUBLE_MEMORY", ByteSize(4 << 30)).0,
    misalign: env::var_os("MOORAGE_DOUBLE_MISALIGN").is_some(),
    stub: env::var_os("MOORAGE_DOUBLE_STUB").is_some_and(|file| is_loaded_as(&file)),
    version: version(),
    quirks: (env::var("MOORAGE_DOUBLE_QUIRKS").iter())
        .flat_map(|names| names.split_terminator(',').map(Quirk::named))
        .collect(),
});

fn double() -> Double {
    let Some(name) = env::var_os("MOORAGE_DOUBLE") else { return Double::Cuda };
    Double::from_env().unwrap_or_else(|| crash(format!("no double is {name:?}")))
}

fn version() -> (i32, i32) {
    let usual = match double() {
        Double::Cuda => (12, 9),
        Double::Hip5 => (5, 7),
        Double::Hip6 => (6, 3),
        Double::Hip7 => (7, 1),
    };
    let Ok(text) = env::var("MOORAGE_DOUBLE_VERSION") else { return usual };
    let numbers = text.split_once('.').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    (numbers.filter(|&(major, _)| major == usual.0 || double() == Double::Cuda))
        .unwrap_or_else(|| crash(format!("{} has no version {text:?}", double().name())))
}

/// The version of ROCm that it plays, unless it plays CUDA.
pub(crate) fn rocm() -> Option<(i32, i32)> {
    (!is_cuda()).then_some(SETTINGS.version)
}

pub(crate) fn is_cuda() -> bool {
    SETTINGS.double == Double::Cuda
}

pub(crate) fn is_hip_5() -> bool {
    SETTINGS.double == Double::Hip5
}

fn parsed<T: FromStr>(name: &str, default: T) -> T {
    let Ok(text) = env::var(name) else { return default };
    text.parse().unwrap_or_else(|_| crash(format!("{name} cannot be {text:?}")))
}

fn is_loaded_as(file: &OsStr) -> bool {
    // SAFETY: zeros are a value of this C struct. On success its name is a C string.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        libc::dladdr((&raw const SETTINGS).cast(), &raw mut found) != 0
            && Path::new(OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()))
                .ends_with(file)
    }
}
