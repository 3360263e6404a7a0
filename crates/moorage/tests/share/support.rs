//! A second process, and short forms of the calls that every test makes.

use std::io::{Read, Write, stdin};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use moorage::backend::host::Host;
use moorage::memory::Source;
use moorage::pool::{Growth, Loan};
use moorage::share::Import;
use moorage::{Access, Descriptor, Kind, Pool, Result, Ticket};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

pub(crate) const MIB: usize = 1 << 20;
pub(crate) const ALL: Access = Access::REMOTE_ALL;
/// Reached only when something is wrong.
pub(crate) const LONG: Duration = Duration::from_secs(60);

const MARKER: &str = "MOORAGE_TEST_COPY";

/// One end of the socket between a test and its [`Peer`].
pub(crate) struct Link(UnixStream);

impl Link {
    pub(crate) fn send_bytes(&self, bytes: &[u8]) {
        (&self.0).write_all(&[&bytes.len().to_ne_bytes(), bytes].concat()).unwrap();
    }

    pub(crate) fn receive_bytes(&self) -> Vec<u8> {
        self.0.set_read_timeout(Some(LONG)).unwrap();
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len).expect("the other process has failed");
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }

    pub(crate) fn send(&self, descriptor: &Descriptor) {
        self.send_bytes(&descriptor.to_bytes());
    }

    pub(crate) fn receive(&self) -> Descriptor {
        Descriptor::from_bytes(&self.receive_bytes()).unwrap()
    }

    /// Returns once both processes have come to this point.
    pub(crate) fn meet(&self, point: &str) {
        self.send_bytes(point.as_bytes());
        assert_eq!(String::from_utf8_lossy(&self.receive_bytes()), point);
    }

    /// Waits to be killed.
    pub(crate) fn idle(&self) {
        self.receive_bytes();
    }
}

/// A second process, which is killed if the test fails.
pub(crate) struct Peer {
    process: Child,
    pub(crate) link: Link,
}

impl Peer {
    /// Runs the calling test again, where this call runs `body` and exits. So call it first.
    pub(crate) fn start(body: impl FnOnce(Link)) -> Self {
        Self::start_under(&[], body)
    }

    /// As [`start`](Self::start), through a command that takes a program and its arguments.
    pub(crate) fn start_under(wrapper: &[&str], body: impl FnOnce(Link)) -> Self {
        if env::var_os(MARKER).is_some() {
            body(Link(stdin().as_fd().try_clone_to_owned().unwrap().into()));
            std::process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut words = wrapper.iter().map(Into::into).chain([env::current_exe().unwrap()]);
        let mut command = Command::new(words.next().unwrap());
        command.args(words);
        command.arg(thread::current().name().unwrap()).env(MARKER, "1");
        command.args(["--exact", "--include-ignored", "--nocapture"]);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Self { process: command.spawn().unwrap(), link: Link(ours) }
    }

    pub(crate) fn finish(mut self) {
        assert!(self.process.wait().unwrap().success(), "the other process has failed");
    }

    /// As `kill -9` does. It stays a zombie until this is dropped.
    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
    }

    /// Runs `body` while the process is stopped.
    pub(crate) fn while_stopped(&self, body: impl FnOnce()) {
        let process = Pid::from_child(&self.process);
        kill_process(process, Signal::STOP).unwrap();
        waitpid(Some(process), WaitOptions::UNTRACED).unwrap();
        body();
        kill_process(process, Signal::CONT).unwrap();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// Runs `body` in a process of its own, where no other test makes threads, files or mappings.
pub(crate) fn alone(body: impl FnOnce()) {
    let peer = Peer::start(|link| {
        body();
        link.meet("done");
    });
    peer.link.meet("done");
    peer.finish();
}

pub(crate) fn host() -> Arc<dyn Source> {
    Host::source(Kind::Host).unwrap()
}

pub(crate) fn shareable(source: Arc<dyn Source>, growth: Growth) -> Pool {
    // SAFETY: the tests touch only what is on loan.
    unsafe { Pool::builder(source).growth(growth).shareable() }.build().unwrap()
}

pub(crate) fn host_pool() -> Pool {
    shareable(host(), Growth::Pages)
}

/// Bytes that no shift maps onto themselves.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|place| (place.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56) as u8).collect()
}

/// Lends a buffer that holds the [`pattern`].
pub(crate) fn lend(pool: &Pool, len: usize, access: Access) -> (Loan, Ticket) {
    let mut buffer = pool.alloc(len).unwrap();
    buffer.as_mut_slice().unwrap().copy_from_slice(&pattern(len));
    buffer.lend(access).unwrap()
}

pub(crate) fn complete(ticket: Ticket) {
    // SAFETY: no transport has the descriptors of these tests.
    unsafe { ticket.complete() };
}

pub(crate) fn open_on(descriptor: &Descriptor, source: &Arc<dyn Source>) -> Result<Import> {
    // SAFETY: the descriptors are a pool's, and no copy in these tests races with a write.
    unsafe { Import::open(descriptor, source) }
}

pub(crate) fn open(descriptor: &Descriptor) -> Result<Import> {
    open_on(descriptor, &host())
}

pub(crate) fn contents(import: &Import) -> Vec<u8> {
    let mut bytes = vec![0; import.len()];
    import.read(0, &mut bytes).unwrap();
    bytes
}

#[track_caller]
pub(crate) fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

#[track_caller]
pub(crate) fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "it never came true");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The lines of `/proc/self/maps` that are of shared files.
pub(crate) fn shared_mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("memfd:moorage")).map(String::from).collect()
}

/// The memory behind the shared files that this process has open.
pub(crate) fn shared_bytes() -> usize {
    use std::os::unix::fs::MetadataExt;

    let files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let is_shared = |name: std::path::PathBuf| name.to_string_lossy().contains("memfd:moorage");
    let shared = files.filter(|path| fs::read_link(path).is_ok_and(is_shared));
    shared.map(|path| fs::metadata(path).unwrap().blocks() as usize * 512).sum()
}
