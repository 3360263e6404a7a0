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
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| Settings {
    double: match env::var_os("MOORAGE_DOUBLE") {
        Some(name) => Double::from_env().unwrap_or_else(|| crash(format!("no double is {name:?}"))),
        None => Double::Cuda,
    },
    gpus: parsed("MOORAGE_DOUBLE_GPUS", 2).min(MOST_GPUS),
    memory: parsed("MOORAGE_DOUBLE_MEMORY", ByteSize(4 << 30)).0,
    misalign: env::var_os("MOORAGE_DOUBLE_MISALIGN").is_some(),
    stub: env::var_os("MOORAGE_DOUBLE_STUB").is_some_and(|file| is_loaded_as(&file)),
});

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
