//! Threads, file descriptors and mappings: none stays behind, and running out is an error.

use std::fs::{self, File};
use std::path::Path;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};

use moorage::backend::sim::Sim;
use moorage::pool::{Growth, LoanFuture};
use moorage::{Pool, collect};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::device::{loan_of_many_parts, open_for};
use crate::support::*;

/// This process's threads, open files and shared mappings.
fn holdings() -> [usize; 3] {
    let count = |folder| fs::read_dir(folder).unwrap().count();
    [count("/proc/self/task"), count("/proc/self/fd"), shared_mappings().len()]
}

/// Opens files until the process can have only `room` more.
fn use_up_files(room: usize) -> Vec<File> {
    setrlimit(Resource::Nofile, Rlimit { current: Some(256), ..getrlimit(Resource::Nofile) })
        .unwrap();
    let mut files: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - room);
    files
}

#[test]
fn nothing_stays_behind() {
    alone(|| {
        let before = holdings();
        for growth in [Growth::Pages, Growth::Segments, Growth::PassThrough] {
            let pool = shareable(host(), growth);
            let (loan, ticket) = lend(&pool, 3 * MIB, ALL);
            let import = open(loan.descriptor()).unwrap();
            assert_eq!(holdings()[0], before[0] + 1);
            complete(ticket);
            drop((import, loan, pool));
            eventually(|| holdings() == before);
        }
    });
}

#[test]
fn a_build_that_fails_leaves_no_thread() {
    alone(|| {
        let before = holdings();
        // SAFETY: nothing is lent.
        let builder = || unsafe { Pool::builder(host()).shareable() };
        assert_fails(builder().trace("/dev/null/trace.csv").build(), "Not a directory");
        for room in 0..3 {
            let (builder, _files) = (builder(), use_up_files(room));
            assert_fails(builder.build(), "ulimit -n");
        }
        eventually(|| holdings() == before);
    });
}

#[test]
fn the_owner_closes_exported_files_at_once() {
    alone(|| {
        let ((loan, ticket), gpu) = (loan_of_many_parts(), Sim::new());
        let before = holdings()[1];
        let _import = open_for(&gpu, loan.descriptor()).unwrap();
        // The two ends of the connection.
        eventually(|| holdings()[1] == before + 2);
        complete(ticket);
    });
}

#[test]
fn a_pool_that_is_dropped_under_a_mapping_goes_after_it() {
    let owner = Peer::start(|link| {
        let (before, pool) = (holdings(), host_pool());
        let (loan, ticket) = lend(&pool, 3 * MIB, ALL);
        link.send(loan.descriptor());
        link.meet("mapped");
        complete(ticket);
        drop((loan, pool));
        assert_eq!(collect(), 0);
        link.meet("dropped");
        link.meet("unmapped");
        assert!(collect() >= 3 * MIB);
        eventually(|| holdings() == before);
    });
    let import = open(&owner.link.receive()).unwrap();
    owner.link.meet("mapped");
    owner.link.meet("dropped");
    assert!(contents(&import) == pattern(3 * MIB) && !import.is_owner_gone());
    drop(import);
    owner.link.meet("unmapped");
    owner.finish();
}

/// Drops a loan and its pool on the thread that wakes it.
struct DropOnWake(Mutex<Option<(LoanFuture, Pool)>>);

impl Wake for DropOnWake {
    fn wake(self: Arc<Self>) {
        assert_eq!(std::thread::current().name(), Some("moorage-share"));
        drop(self.0.lock().unwrap().take());
    }
}

#[test]
fn a_pool_may_end_on_its_own_thread() {
    alone(|| {
        let (before, pool) = (holdings(), host_pool());
        let (loan, ticket) = lend(&pool, 100, ALL);
        let import = open(loan.descriptor()).unwrap();
        complete(ticket);
        let (task, mut future) = (Arc::new(DropOnWake(Mutex::default())), loan.into_future());
        let waker = Waker::from(Arc::clone(&task));
        assert!(pin!(&mut future).poll(&mut Context::from_waker(&waker)).is_pending());
        *task.0.lock().unwrap() = Some((future, pool));
        drop(import);
        eventually(|| holdings() == before);
    });
}

#[test]
fn an_owner_that_is_out_of_descriptors_says_so_and_recovers() {
    let owner = Peer::start(|link| {
        let (loan, ticket) = lend(&host_pool(), 100, ALL);
        link.send(loan.descriptor());
        // With none it cannot accept, and with one it cannot export.
        for room in [0, 1] {
            let _files = use_up_files(room);
            link.meet("used up");
            link.meet("refused");
            // The pool's thread may still be taking back its spare descriptor.
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
        link.meet("recovered");
        link.meet("mapped");
        complete(ticket);
        assert_eq!(loan.poll(), Ok(true));
    });
    let descriptor = owner.link.receive();
    for _ in 0..2 {
        owner.link.meet("used up");
        for _ in 0..3 {
            let refusal = open(&descriptor).unwrap_err();
            assert!(refusal.is_exhaustion());
            assert_fails::<()>(
                Err(refusal),
                "the loan's owner could not supply 100 B: too many open files",
            );
        }
        owner.link.meet("refused");
    }
    owner.link.meet("recovered");
    assert_eq!(contents(&open(&descriptor).unwrap()), pattern(100));
    owner.link.meet("mapped");
    owner.finish();
}

#[test]
fn an_importer_that_is_out_of_descriptors_says_so_and_keeps_no_loan() {
    let peer = Peer::start(|link| {
        let (descriptor, gpu) = (link.receive(), Sim::new());
        for room in [0, 1, 20] {
            let _files = use_up_files(room);
            assert_fails(open_for(&gpu, &descriptor), "ulimit -n");
        }
        link.meet("refused");
        link.meet("counted");
    });
    let (loan, ticket) = loan_of_many_parts();
    peer.link.send(loan.descriptor());
    peer.link.meet("refused");
    complete(ticket);
    assert_eq!(loan.poll(), Ok(true));
    peer.link.meet("counted");
    peer.finish();
}

#[test]
fn an_owner_that_is_out_of_descriptors_sees_an_importer_end() {
    let [owner, mut importer] = [b"owner", b"other"].map(|role| {
        let peer = Peer::start(|link| {
            if link.receive_bytes() != b"owner" {
                let _import = open(&link.receive()).unwrap();
                link.meet("mapped");
                return link.idle();
            }
            let (loan, ticket) = lend(&host_pool(), 100, ALL);
            link.send(loan.descriptor());
            link.meet("mapped");
            complete(ticket);
            // The pool's thread may still be closing the file that it sent.
            std::thread::sleep(std::time::Duration::from_millis(50));
            let _files = use_up_files(0);
            link.meet("used up");
            loan.wait_timeout(LONG).unwrap();
        });
        peer.link.send_bytes(role);
        peer
    });
    importer.link.send(&owner.link.receive());
    importer.link.meet("mapped");
    owner.link.meet("mapped");
    owner.link.meet("used up");
    importer.kill();
    owner.finish();
}

#[test]
fn a_loan_of_more_handles_than_descriptors_opens_in_parts() {
    let peer = Peer::start(|link| {
        let (descriptor, gpu, _files) = (link.receive(), Sim::new(), use_up_files(30));
        assert_fails(open_for(&gpu, &descriptor), "ulimit -n");
        let tenth = descriptor.len() / 10;
        let parts = (0..10).map(|place| descriptor.part(place * tenth, tenth).unwrap());
        let imports: Vec<_> = parts.map(|part| open_for(&gpu, &part).unwrap()).collect();
        let (mut last, stream) = (vec![0; tenth], gpu.stream().unwrap());
        imports[9].download(0, &mut last, &stream).unwrap();
        assert!(last == pattern(descriptor.len())[9 * tenth..]);
    });
    let (loan, ticket) = loan_of_many_parts();
    peer.link.send(loan.descriptor());
    peer.finish();
    complete(ticket);
}

/// The signals that a thread blocks, each at the bit below its number.
fn blocked_signals(thread: &Path) -> u64 {
    let status = fs::read_to_string(thread.join("status")).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
    u64::from_str_radix(mask.trim(), 16).unwrap()
}

#[test]
fn the_pools_thread_takes_none_of_the_programs_signals() {
    alone(|| {
        let this_thread = Path::new("/proc/thread-self");
        let (before, pool) = (blocked_signals(this_thread), host_pool());
        assert_eq!(blocked_signals(this_thread), before);
        // Once it has answered, the thread has its name.
        let (loan, ticket) = lend(&pool, 100, ALL);
        drop(open(loan.descriptor()).unwrap());
        let mut threads = fs::read_dir("/proc/self/task").unwrap().map(|it| it.unwrap().path());
        let thread = threads.find(|it| fs::read(it.join("comm")).unwrap() == b"moorage-share\n");
        let blocked = blocked_signals(&thread.unwrap());
        let signals = [libc::SIGTERM, libc::SIGCHLD, libc::SIGSEGV];
        assert_eq!(signals.map(|signal| blocked >> (signal - 1) & 1), [1, 1, 0]);
        complete(ticket);
    });
}
