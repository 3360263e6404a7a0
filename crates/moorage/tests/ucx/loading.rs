//! Finding the library, and what loading it does to the process.

use std::{fs, mem, ptr};

use moorage::Error;
use moorage::backend::ucx::Ucx;

use crate::harness::*;

fn assert_unavailable(expected: &str) {
    let error = Ucx::open().unwrap_err();
    assert!(matches!(error, Error::Unavailable { .. }), "{error:?}");
    let text = error.to_string();
    assert!(text.starts_with("ucx is not available: ") && text.contains(expected), "{text}");
}

#[test]
fn a_missing_library_is_named_and_not_replaced() {
    isolated(&[("MOORAGE_UCX_LIBRARY", "libmoorage-absent.so")], || {
        assert_unavailable("tried libmoorage-absent.so (cannot open");
        assert_eq!(Ucx::version().unwrap_err(), Ucx::open().unwrap_err());
    });
}

#[test]
fn a_library_that_is_not_ucx_is_refused() {
    isolated(&[("MOORAGE_UCX_LIBRARY", "libc.so.6")], || assert_unavailable("ucs_status_string"));
}

#[test]
#[ignore = "needs UCX"]
fn having_no_transport_names_the_setting() {
    isolated_with_output(&[("UCX_TLS", "absent")], || assert_unavailable("UCX_TLS"));
}

#[test]
#[ignore = "needs UCX"]
fn asking_for_the_version_starts_no_thread() {
    isolated(SHM, || {
        let threads = || fs::read_dir("/proc/self/task").unwrap().count();
        let before = threads();
        assert!(Ucx::version().unwrap().starts_with("1."));
        assert_eq!(threads(), before);
    });
}

fn handlers() -> Vec<libc::sighandler_t> {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only reads.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    };
    (1..32).map(handler).collect()
}

#[test]
#[ignore = "needs UCX"]
fn signal_handlers_are_left_alone() {
    isolated(SHM, || {
        let before = handlers();
        let _ucx = Ucx::open().unwrap();
        assert_eq!(handlers(), before);
    });
}

#[test]
#[ignore = "needs UCX"]
fn works_without_patching_munmap() {
    isolated(&[("UCX_TLS", "self,sm"), ("UCX_MEM_EVENTS", "n")], || {
        // SAFETY: the C library's code is readable. UCX's hook would overwrite its first bytes.
        let munmap = || unsafe { (libc::munmap as *const [u8; 16]).read_volatile() };
        let before = munmap();
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let window = target.window(&ucx);
        target.work();
        // SAFETY: the target allows everything, and the local bytes are never freed.
        unsafe { window.put(leaked(LEN), 0) }.unwrap();
        window.flush(LONG).unwrap();
        assert!(target.bytes() == pattern(LEN));
        assert_eq!(munmap(), before);
    });
}

#[test]
#[ignore = "needs UCX"]
fn signal_handlers_are_installed_on_request() {
    isolated(&[("UCX_TLS", "self,sm"), ("UCX_HANDLE_ERRORS", "bt")], || {
        let before = handlers();
        let _ucx = Ucx::open().unwrap();
        assert_ne!(handlers(), before);
    });
}
