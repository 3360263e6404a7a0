//! Running a test with `layer.c` between the loader and PoCL.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use libloading::Library;

use crate::support::{alone, is_alone, scratch};

static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = scratch("layer").join("liblayer.so");
    if !is_alone() {
        // Another run may have the file loaded, so it is replaced and not rewritten.
        let fresh = path.with_extension(std::process::id().to_string());
        let built = Command::new(env::var_os("CC").unwrap_or("cc".into()))
            .args(["-shared", "-fPIC", "-Wall", "-Werror", "-o"])
            .arg(&fresh)
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/opencl/layer.c"))
            .status();
        assert!(built.unwrap().success());
        std::fs::rename(fresh, &path).unwrap();
    }
    path
});

pub(crate) fn with_layer(body: impl FnOnce()) {
    alone(&[("OPENCL_LAYERS", PATH.as_os_str())], body);
}

pub(crate) fn set(name: &str, value: i64) {
    variable(name).store(value, Ordering::SeqCst);
}

pub(crate) fn count(name: &str) -> i64 {
    variable(name).load(Ordering::SeqCst)
}

fn variable(name: &str) -> &'static AtomicI64 {
    // SAFETY: the layer has no initialisers.
    static LAYER: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(&*PATH) }.unwrap());
    // SAFETY: the layer's variables are all `atomic_long`, and it is never unloaded.
    unsafe { &**LAYER.get::<*const AtomicI64>(name).unwrap() }
}
