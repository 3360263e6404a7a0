//! Finding the driver, and saying why there is none.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use libloading::Library;
use moorage::Error;
use moorage::backend::cuda::Cuda;
use moorage::backend::hip::Hip;
use moorage_doubles::Double::{self, Hip6};

use crate::assert_says;
use crate::child::{before_loading, on};
use crate::rig::open;

/// Makes an empty folder the child's whole library path.
fn own_folder(name: &str, command: &mut Command) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gpu-loading").join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    command.env("LD_LIBRARY_PATH", &folder).env("ROCM_PATH", &folder);
    folder
}

fn is_installed(files: &[&str]) -> bool {
    // SAFETY: each name means a vendor's driver.
    files.iter().any(|&file| unsafe { Library::new(file) }.map(std::mem::forget).is_ok())
}

#[test]
fn devices_are_counted_and_described() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_GPUS", "3"), ("MOORAGE_DOUBLE_MEMORY", "1GiB")], |rig| {
        assert_eq!(if rig.is_cuda() { Cuda::count() } else { Hip::count() }, Ok(3));
        let vendor = if rig.is_cuda() { "cuda" } else { "hip" };
        let gpu = open(rig.double, 2).unwrap();
        assert_eq!(gpu.to_string(), format!("{vendor}:2"));
        assert_eq!(gpu.name(), format!("{} test double 2", rig.double.name()));
        assert_eq!((gpu.ordinal(), gpu.raw_device(), gpu.total_memory()), (2, 2, 1 << 30));
        assert_eq!(gpu.raw_context().is_some(), rig.is_cuda());

        let calls = rig.calls(c"");
        assert_eq!(open(rig.double, 2).unwrap().raw_context(), gpu.raw_context());
        for ordinal in [3, 1 << 31, u32::MAX] {
            let words =
                format!("{vendor}:{ordinal} is not available: the last device is {vendor}:2");
            assert_says(open(rig.double, ordinal), &words);
        }
        assert_eq!(rig.calls(c""), calls);
    });
}

#[test]
fn without_a_driver_the_error_lists_what_was_tried() {
    let prepare = |_, command: &mut Command| drop(own_folder("none", command));
    before_loading(&[Double::Cuda, Hip6], prepare, |double| match open(double, 0) {
        Err(Error::Unavailable { reason, .. }) if !is_installed(double.files()) => {
            assert!(reason.starts_with("tried "), "{reason}");
            assert!(double.files().iter().all(|file| reason.contains(file)), "{reason}");
        }
        // This machine has the real thing, which no library path hides.
        _ => assert!(is_installed(double.files())),
    });
}

#[test]
fn a_driver_without_devices_says_so() {
    let prepare = |_, command: &mut Command| {
        command.env("MOORAGE_DOUBLE_GPUS", "0");
    };
    before_loading(&Double::ALL, prepare, |double| {
        assert_says(open(double, 0), "is not available: no device: ");
    });
}

#[test]
fn a_missing_symbol_is_named() {
    let prepare = |double: Double, command: &mut Command| {
        let folder = own_folder("hollow", command);
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let libc = maps.split_whitespace().find(|word| word.contains("/libc.so")).unwrap();
        double.files().iter().for_each(|file| symlink(libc, folder.join(file)).unwrap());
    };
    before_loading(&[Double::Cuda, Hip6], prepare, |double| {
        let symbol = if double == Double::Cuda { "cuInit" } else { "hipRuntimeGetVersion" };
        assert_says(open(double, 0), &format!("is not available: its library lacks {symbol}"));
    });
}

#[test]
fn a_stub_is_named() {
    let prepare = |_, command: &mut Command| {
        command.env("MOORAGE_DOUBLE_STUB", "libcuda.so.1");
    };
    before_loading(&[Double::Cuda], prepare, |_| assert_says(Cuda::count(), "stub library"));
}

#[test]
fn a_stub_does_not_hide_the_driver_behind_it() {
    let prepare = |_, command: &mut Command| {
        let (folder, library) = (own_folder("stub", command), Double::library().unwrap());
        fs::copy(&library, folder.join("libcuda.so")).unwrap();
        symlink(&library, folder.join("libcuda.so.1")).unwrap();
        command.env("MOORAGE_DOUBLE_STUB", "libcuda.so");
    };
    before_loading(&[Double::Cuda], prepare, |_| {
        assert_eq!(cudarc::driver::result::init().unwrap_err().0 as u32, 34);
        Cuda::open(1).unwrap().stream().unwrap().synchronize().unwrap();
    });
}

#[test]
fn a_runtime_that_is_loaded_already_wins_over_a_newer_one() {
    let prepare = |_, command: &mut Command| {
        let (folder, library) = (own_folder("two", command), Double::library().unwrap());
        fs::copy(&library, folder.join("libamdhip64.so.7")).unwrap();
        symlink(&library, folder.join("libamdhip64.so.6")).unwrap();
        command.env("MOORAGE_DOUBLE_STUB", "libamdhip64.so.7");
    };
    before_loading(&[Hip6], prepare, |_| {
        assert!(is_installed(&["libamdhip64.so.6"]));
        assert_eq!(Hip::count(), Ok(2));
    });
}

#[test]
#[ignore = "needs scripts/with-double around it"]
fn the_script_puts_a_double_in_place() {
    let double = Double::from_env().unwrap();
    assert_eq!(open(double, 0).unwrap().name(), format!("{} test double 0", double.name()));
}
