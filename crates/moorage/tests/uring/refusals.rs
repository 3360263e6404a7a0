//! What the domain refuses, and how it says so.

use std::fs::File;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use io_uring::IoUring;
use moorage::backend::uring::Uring;
use moorage::memory::{Span, Vendor};
use moorage::region::{Domain, Registration};
use moorage::{Access, Error, Kind, MemoryType};

use crate::fixed_read::ring_fd;
use crate::pages::Pages;
use crate::process::{alone, give_up_root, limit_locked_memory};
use crate::{PAGE, index, register, ring_with};

#[track_caller]
fn assert_says(error: &Error, words: &str) {
    assert!(error.to_string().contains(words), "{error}");
}

/// A ring whose buffers may lock `bytes`. Call it only when [`alone`].
fn limited_ring(slots: usize, bytes: usize) -> (IoUring, Arc<dyn Domain>) {
    // Root's rings are never counted, and a ring may itself count against the limit.
    give_up_root();
    let ring = ring_with(slots);
    limit_locked_memory(bytes);
    ring
}

/// Waits for room under the locked-memory limit, which all the user's processes share.
fn register_in_the_end(domain: &Arc<dyn Domain>, span: Span) -> Box<dyn Registration> {
    let start = Instant::now();
    loop {
        match register(domain, span) {
            Ok(registration) => return registration,
            Err(error) => assert!(start.elapsed() < Duration::from_secs(30), "{error}"),
        }
        thread::sleep(Duration::from_millis(20));
    }
}

/// Makes `io_uring_setup` fail on this thread, as a container's filter does.
fn deny_io_uring(errno: i32) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, 1, libc::SYS_io_uring_setup as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the program outlives the call, which copies it.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
}

#[test]
#[ignore = "needs io_uring"]
fn a_private_ring_takes_host_memory_and_gives_no_remote_rights() {
    let uring = Uring::open().unwrap();
    let domain = uring.domain();
    assert!(Arc::ptr_eq(&domain, &uring.domain()));
    assert_eq!((domain.name(), domain.max_registration()), ("uring", 1 << 30));
    let supported = [Kind::Host, Kind::Pinned, Kind::Device, Kind::Managed]
        .map(|kind| domain.supports(MemoryType::new(kind, Vendor::Cuda, 0)));
    assert_eq!(supported, [true, true, false, false]);

    let pages = Pages::new(PAGE);
    for access in [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
        // SAFETY: the span is mapped.
        assert_says(&unsafe { domain.register(pages.0, access) }.unwrap_err(), "remote rights");
    }
    register(&domain, pages.0).unwrap().deregister().unwrap();
}

#[test]
#[ignore = "needs io_uring"]
fn a_full_table_is_exhaustion_until_a_slot_is_freed() {
    let (ring, domain) = ring_with(2);
    drop(ring);
    let pages = Pages::new(PAGE);
    let [_first, second] = [(); 2].map(|()| register(&domain, pages.0).unwrap());
    let error = register(&domain, pages.0).unwrap_err();
    assert!(error.is_exhaustion());
    assert_says(&error, "all 2 slots");

    let freed = index(&*second);
    second.deregister().unwrap();
    assert_eq!(index(&*register(&domain, pages.0).unwrap()), freed);
}

#[test]
#[ignore = "needs io_uring"]
fn read_only_memory_is_refused_and_costs_no_slot() {
    let (_ring, domain) = ring_with(1);
    let (fixed, writable) = (Pages::new(PAGE), Pages::new(PAGE));
    fixed.make_read_only();
    let error = register(&domain, fixed.0).unwrap_err();
    assert!(!error.is_exhaustion());
    assert_says(&error, "read-only");
    register(&domain, writable.0).unwrap();
}

#[test]
#[ignore = "needs io_uring"]
fn the_locked_memory_limit_is_named_and_nothing_leaks() {
    alone(|| {
        let (limit, requested) = (256 << 10, 1 << 20);
        let (_ring, domain) = limited_ring(1, limit);
        let pages = Pages::new(requested);
        for _ in 0..3 {
            let error = register(&domain, pages.0).unwrap_err();
            assert_eq!(error, Error::LockedMemoryLimit { requested, limit });
        }
        register_in_the_end(&domain, pages.0.part(0, limit / 4).unwrap()).deregister().unwrap();
    });
}

#[test]
#[ignore = "needs io_uring"]
fn a_ring_takes_one_table() {
    let (ring, domain) = ring_with(1);
    assert_says(&Uring::on_ring(ring_fd(&ring), 1).unwrap_err(), "already has a table");

    ring.submitter().unregister_buffers().unwrap();
    assert!(!register(&domain, Pages::new(PAGE).0).unwrap_err().is_exhaustion());
    Uring::on_ring(ring_fd(&ring), 1).unwrap();
}

#[test]
#[ignore = "needs io_uring"]
fn another_kind_of_descriptor_is_refused() {
    let error = Uring::on_ring(File::open("/dev/null").unwrap(), 1).unwrap_err();
    assert_says(&error, "not an io_uring");
}

#[test]
fn a_slot_count_out_of_range_is_refused() {
    for slots in [0, Uring::MAX_SLOTS + 1, (1 << 32) + 1, usize::MAX] {
        let error = Uring::on_ring(File::open("/dev/null").unwrap(), slots).unwrap_err();
        assert_says(&error, "from 1 to 16384");
    }
}

#[test]
#[ignore = "needs io_uring"]
fn a_single_issuer_ring_refuses_other_threads() {
    let ring: IoUring = IoUring::builder().setup_single_issuer().build(2).unwrap();
    let domain = Uring::on_ring(ring_fd(&ring), 1).unwrap().domain();
    let pages = Pages::new(PAGE);
    let elsewhere = thread::scope(|scope| scope.spawn(|| register(&domain, pages.0)).join());
    assert_says(&elsewhere.unwrap().unwrap_err(), "single-issuer");
    register(&domain, pages.0).unwrap().deregister().unwrap();
}

#[test]
#[ignore = "needs seccomp"]
fn a_sandbox_without_io_uring_makes_it_unavailable() {
    for (errno, words) in [(libc::ENOSYS, "lacks io_uring"), (libc::EPERM, "forbids io_uring")] {
        let open = thread::spawn(move || {
            deny_io_uring(errno);
            Uring::open()
        });
        let error = open.join().unwrap().unwrap_err();
        assert!(matches!(error, Error::Unavailable { .. }), "{error}");
        assert_says(&error, words);
    }
}

#[test]
#[ignore = "needs io_uring"]
fn deregistering_gives_locked_memory_back_in_the_end() {
    alone(|| {
        let (_ring, domain) = limited_ring(2, 256 << 10);
        let pages = Pages::new(160 << 10);
        let first = register_in_the_end(&domain, pages.0);
        assert!(register(&domain, pages.0).unwrap_err().is_exhaustion());

        first.deregister().unwrap();
        register_in_the_end(&domain, pages.0).deregister().unwrap();
    });
}
