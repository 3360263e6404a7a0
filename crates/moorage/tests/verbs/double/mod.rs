//! Failures and call sequences that only a double of libibverbs can show.

mod dma_buf;

use std::path::PathBuf;
use std::process::{self, Command};
use std::{env, fs, thread};

use moorage::backend::verbs::Verbs;
use moorage::{Access, Error};

use crate::gpu::{Driver, gpu_span};
use crate::pages::Pages;
use crate::process::{alone_with, fork};
use crate::{PAGE, assert_says, region, register};

/// Runs `body` in a process that loads `double.c` as libibverbs.
fn with_double(body: impl FnOnce()) {
    with_double_built(&[], body);
}

fn with_double_built(options: &[&str], body: impl FnOnce()) {
    let name = format!("verbs-{}-{:?}", process::id(), thread::current().id());
    let folder = env::temp_dir().join(name);
    let prepare = |command: &mut Command| {
        fs::create_dir_all(&folder).unwrap();
        let built = Command::new("cc")
            .args(["-shared", "-fPIC", "-o"])
            .arg(folder.join("libibverbs.so.1"))
            .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs/double.c"))
            .args(options)
            .status();
        assert!(built.unwrap().success());
        command.env("LD_LIBRARY_PATH", &folder);
        command.env("DOUBLE_FAULTS", &folder).env("DOUBLE_LOG", folder.join("log"));
    };
    alone_with(prepare, body);
    let _ = fs::remove_dir_all(folder);
}

/// Makes a function fail with `errno` from now on, or with 0 succeed again.
fn fail(function: &str, errno: i32) {
    let folder = PathBuf::from(env::var_os("DOUBLE_FAULTS").unwrap());
    fs::write(folder.join(function), errno.to_string()).unwrap();
}

/// The calls made since the last look.
fn calls() -> Vec<String> {
    let path = env::var_os("DOUBLE_LOG").unwrap();
    let log = fs::read_to_string(&path).unwrap();
    fs::write(path, "").unwrap();
    log.lines().map(String::from).collect()
}

#[track_caller]
fn assert_unavailable(words: &str) {
    for error in [Verbs::devices().unwrap_err(), Verbs::open().unwrap_err()] {
        assert!(matches!(&error, Error::Unavailable { name, .. } if name == "verbs"), "{error}");
        assert_says(&error, words);
    }
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn a_missing_library_is_unavailable() {
    with_double_built(&["-DWITHOUT_SYMBOLS"], || assert_unavailable("libibverbs.so.1"));
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn a_missing_kernel_module_or_device_is_unavailable() {
    with_double(|| {
        fail("ibv_get_device_list", libc::ENOSYS);
        assert_unavailable("ib_uverbs");
        fail("ibv_get_device_list", libc::ENODEV);
        assert_unavailable("no device");
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn opening_undoes_its_steps_when_one_fails() {
    with_double(|| {
        for (step, undone) in [
            ("ibv_open_device", &[][..]),
            ("ibv_alloc_pd", &["ibv_close_device()"]),
            ("ibv_query_device", &["ibv_dealloc_pd()", "ibv_close_device()"]),
        ] {
            fail(step, libc::EACCES);
            assert_says(&Verbs::open().unwrap_err(), &format!("{step} failed: Permission denied"));
            let calls = calls();
            let failed = calls.iter().position(|call| call.starts_with(step)).unwrap();
            assert_eq!(calls[failed + 1..], [undone, &["ibv_free_device_list()"]].concat());
            fail(step, 0);
        }
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn limits_and_keys_come_from_the_chosen_device() {
    with_double(|| {
        assert_eq!(Verbs::devices().unwrap(), ["first", "second"]);
        assert_eq!(Verbs::open().unwrap().device_name(), "first");
        let verbs = Verbs::open_device("second").unwrap();
        assert_eq!(verbs.domain().max_registration(), 5 << 30);

        let pages = Pages::new(PAGE);
        let error = register(&verbs, pages.0, Access::REMOTE_ALL).unwrap_err();
        assert_says(&error, "second has no atomic");
        assert_says(&error, "`expose_for`");
        let registration = register(&verbs, pages.0, Access::REMOTE_READ).unwrap();
        assert_eq!(registration.key(), [4, 3, 2, 1]);
        let region = region(&*registration);
        assert_eq!((region.lkey(), region.rkey()), (0x0a0b_0c0d, 0x0102_0304));
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn the_default_device_is_the_first_with_an_active_port() {
    with_double(|| {
        for (port, state, default) in [
            ("first/ports/1", "1: DOWN", "first"),
            ("second/ports/1", "2: INIT", "first"),
            ("second/ports/2", "4: ACTIVE", "second"),
            ("first/ports/1", "4: ACTIVE", "first"),
        ] {
            let port = PathBuf::from(env::var_os("DOUBLE_FAULTS").unwrap()).join(port);
            fs::create_dir_all(&port).unwrap();
            fs::write(port.join("state"), format!("{state}\n")).unwrap();
            assert_eq!(Verbs::open().unwrap().device_name(), default);
        }
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn relaxed_ordering_reaches_both_routes_and_yields_to_an_old_library() {
    with_double(|| {
        let (pages, gpu) = (Pages::new(PAGE), gpu_span(0x10_0000, PAGE));
        let ordered = Verbs::open().unwrap().with_inspector(Driver::new(gpu));
        let relaxed = ordered.clone().with_relaxed_ordering();
        assert_eq!(relaxed.protection_domain(), ordered.protection_domain());
        let calls_of = |verbs, span| {
            calls();
            register(verbs, span, Access::REMOTE_WRITE).unwrap();
            calls()
        };
        let at = pages.0.address.0;
        let plain = format!("ibv_reg_mr({at:#x}, 0x1000, access 3)");
        let flagged = format!("ibv_reg_mr_iova2({at:#x}, 0x1000, iova {at:#x}, access 0x100003)");
        assert_eq!(calls_of(&ordered, pages.0), [&*plain]);
        assert_eq!(calls_of(&relaxed, pages.0), [&*flagged]);
        assert!(calls_of(&relaxed, gpu)[0].ends_with(&format!("access {})", 0x10_0003)));
        fail("ibv_reg_mr_iova2", libc::EOPNOTSUPP);
        assert_eq!(calls_of(&relaxed, pages.0), [flagged, plain]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn running_out_of_keys_is_exhaustion_and_not_the_locked_memory_limit() {
    with_double(|| {
        let (verbs, pages) = (Verbs::open().unwrap(), Pages::new(PAGE));
        for errno in [libc::ENOMEM, libc::ENOSPC, libc::EAGAIN] {
            fail("ibv_reg_mr", errno);
            let error = register(&verbs, pages.0, Access::LOCAL).unwrap_err();
            assert!(matches!(error, Error::Exhausted { requested: PAGE, .. }), "{error}");
            assert_says(&error, "memory keys");
        }
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn a_region_that_cannot_be_deregistered_keeps_the_device_open() {
    with_double(|| {
        let pages = Pages::new(PAGE);
        let registration = register(&Verbs::open().unwrap(), pages.0, Access::LOCAL).unwrap();
        fail("ibv_dereg_mr", libc::EBUSY);
        fail("ibv_dealloc_pd", libc::EBUSY);
        calls();
        assert_says(&registration.deregister().unwrap_err(), "ibv_dereg_mr failed");
        assert_eq!(calls(), ["ibv_dereg_mr()", "ibv_dealloc_pd()"]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn a_forked_child_makes_no_call() {
    with_double(|| {
        let (verbs, pages) = (Verbs::open().unwrap(), Pages::new(PAGE));
        let registration = register(&verbs, pages.0, Access::LOCAL).unwrap();
        calls();
        let (verbs, registration) = fork(
            (verbs, registration),
            |(_verbs, registration)| assert_eq!(registration.deregister(), Err(Error::Forked)),
            |_| {},
        );
        drop(verbs);
        assert_eq!(calls(), [""; 0]);
        registration.deregister().unwrap();
        assert_eq!(calls(), ["ibv_dereg_mr()", "ibv_dealloc_pd()", "ibv_close_device()"]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn a_dma_buf_covers_whole_pages_and_the_region_only_the_span() {
    with_double(|| {
        let [other, owner] =
            [0x10_0000, 0x7_0000_0000].map(|at| Driver::new(gpu_span(at, 8 << 30)));
        let verbs = Verbs::open().unwrap().with_inspector(other.clone());
        let verbs = verbs.with_inspector(owner.clone());
        calls();
        let span = gpu_span(0x7_0000_1f00, 0x1_0000_0200);
        register(&verbs, span, Access::REMOTE_WRITE).unwrap();

        assert_eq!(*other.exported.lock().unwrap(), []);
        assert_eq!(*owner.exported.lock().unwrap(), [gpu_span(0x7_0000_1000, 0x1_0000_2000)]);
        let expected = "0xf00, 0x100000200, iova 0x700001f00, file of 0x100002000, access 3";
        assert_eq!(calls(), [format!("ibv_reg_dmabuf_mr({expected})")]);
    });
}

#[test]
#[ignore = "needs libibverbs-dev"]
fn exhaustion_of_either_route_stays_exhaustion() {
    with_double(|| {
        let span = gpu_span(0x10_0000, PAGE);
        let verbs = Verbs::open().unwrap().with_inspector(Driver::new(span));
        for (dma_buf, by_address) in [(libc::ENOMEM, libc::EFAULT), (libc::EINVAL, libc::ENOMEM)] {
            fail("ibv_reg_dmabuf_mr", dma_buf);
            fail("ibv_reg_mr", by_address);
            assert!(register(&verbs, span, Access::LOCAL).unwrap_err().is_exhaustion());
        }
    });
}
