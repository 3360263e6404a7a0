//! Running a test in a process of its own, with a second process as its target.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io, ptr, slice, thread};

use moorage::backend::ucx::Ucx;
use moorage::memory::{Allocation, RemoteAddress, Source, Span};
use moorage::region::{Registration, Rma, Window};
use moorage::{Access, Address, Descriptor, MemoryType};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Long enough for a loaded machine.
pub(crate) const LONG: Duration = Duration::from_secs(30);
/// For waits that are meant to run out.
pub(crate) const SHORT: Duration = Duration::from_millis(50);
/// The size of the memory that a target exposes.
pub(crate) const LEN: usize = 16 << 20;

pub(crate) type Settings = &'static [(&'static str, &'static str)];
pub(crate) const SHM: Settings = &[("UCX_TLS", "self,sm")];
/// Since UCX 1.22 can copy between processes through the kernel, only this needs the target's help.
pub(crate) const SHM_WITHOUT_CMA: Settings = &[("UCX_TLS", "self,mm")];
pub(crate) const TCP: Settings = &[("UCX_TLS", "tcp"), ("UCX_NET_DEVICES", "lo")];

pub(crate) const ROLE: &str = "MOORAGE_TEST_ROLE";
/// Set for a target whose worker detects dead peers.
const DETECTS: &str = "MOORAGE_TEST_DETECTS";

/// The running test, in another role.
pub(crate) fn this_test(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let name = thread::current().name().unwrap().to_owned();
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(ROLE, role);
    command
}

/// Runs `body` in a new process with these variables. It must pass, with no complaint from UCX.
pub(crate) fn isolated(settings: Settings, body: impl FnOnce()) {
    if let Some(output) = isolated_with_output(settings, body) {
        assert!(!output.contains("UCX  WARN") && !output.contains("UCX  ERROR"), "{output}");
    }
}

/// As [`isolated`], but gives the first process what the new one printed.
pub(crate) fn isolated_with_output(settings: Settings, body: impl FnOnce()) -> Option<String> {
    match env::var(ROLE).as_deref() {
        Err(_) => {
            let output = this_test("body").envs(settings.iter().copied()).output().unwrap();
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(
                output.status.success() && text.contains("1 passed"),
                "{}\n{text}",
                output.status
            );
            return Some(text);
        }
        Ok(role) => {
            // SAFETY: it only sets a timer, whose signal ends a process that hangs.
            unsafe { libc::alarm(120) };
            match role {
                "body" => body(),
                "Allocated" => serve(Backing::Allocated),
                _ => serve(Backing::Registered),
            }
        }
    }
    None
}

/// Where exposed memory comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Backing {
    Allocated,
    Registered,
}

/// Zeroed memory with all remote rights.
pub(crate) struct Exposed {
    pub(crate) span: Span,
    pub(crate) key: Vec<u8>,
    allocated: Option<(Arc<dyn Source>, Allocation)>,
    registered: Option<Box<dyn Registration>>,
}

impl Exposed {
    pub(crate) fn new(ucx: &Ucx, backing: Backing, len: usize) -> Self {
        let span = |address| Span { address, len, memory: MemoryType::HOST };
        if backing == Backing::Allocated {
            // SAFETY: tests read the bytes only when no transfer is in flight.
            let source = unsafe { ucx.exposed_source(Access::REMOTE_ALL) };
            let allocation = source.allocate(len, 8).unwrap();
            let key = allocation.registration.as_ref().unwrap().registration.key().to_vec();
            let span = span(allocation.address);
            return Self { span, key, allocated: Some((source, allocation)), registered: None };
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the mapping is new, and stays until it is deregistered.
        unsafe {
            let start = mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE);
            let span = span(Address::of(start.unwrap()));
            let registration = ucx.domain().register(span, Access::REMOTE_ALL).unwrap();
            let key = registration.key().to_vec();
            Self { span, key, allocated: None, registered: Some(registration) }
        }
    }

    pub(crate) fn open(&self, rma: &dyn Rma) -> Box<dyn Window> {
        let address = RemoteAddress(self.span.address.0 as u64);
        // SAFETY: the key is of this span.
        unsafe { rma.open(&self.key, address, self.span.len) }.unwrap()
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the span is mapped, and tests call this only when no transfer is in flight.
        unsafe { slice::from_raw_parts(self.span.address.as_ptr(), self.span.len) }
    }
}

impl Drop for Exposed {
    fn drop(&mut self) {
        if let Some((source, allocation)) = self.allocated.take() {
            // SAFETY: it came from this source, and the test is done with it.
            unsafe { source.release(allocation) }.unwrap();
        }
        if let Some(registration) = self.registered.take() {
            registration.deregister().unwrap();
            // SAFETY: `new` mapped it, and the test is done with it.
            unsafe { munmap(self.span.address.as_ptr(), self.span.len) }.unwrap();
        }
    }
}

pub(crate) fn send(mut socket: &UnixStream, message: &[u8]) {
    socket.write_all(&message.len().to_ne_bytes()).unwrap();
    socket.write_all(message).unwrap();
}

pub(crate) fn receive(mut socket: &UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 8];
    socket.read_exact(&mut len)?;
    let mut message = vec![0; usize::from_ne_bytes(len)];
    socket.read_exact(&mut message).map(|()| message)
}

/// The target's side: it obeys orders on its standard input, and starts out idle.
fn serve(backing: Backing) {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    let detecting = env::var_os(DETECTS).map(|_| Ucx::builder().detect_dead_peers());
    let ucx = detecting.unwrap_or_default().open().unwrap();
    let memory = Exposed::new(&ucx, backing, LEN);
    send(&socket, &ucx.address());
    send(&socket, &memory.key);
    send(&socket, &memory.span.address.0.to_ne_bytes());
    while let Ok(order) = receive(&socket) {
        if order == b"write" {
            start_writing(&ucx, &socket);
        }
        if order == b"swap" {
            swap(&ucx, &socket);
            continue;
        }
        send(&socket, if order == b"dump" { memory.bytes() } else { b"" });
        while order == b"work" && !has_input(&socket) {
            ucx.progress().unwrap();
            thread::yield_now();
        }
    }
}

/// Completes one put to the memory that arrives on the socket, and leaves more in flight.
fn start_writing(ucx: &Ucx, socket: &UnixStream) {
    let [address, key, start] = [(); 3].map(|()| receive(socket).unwrap());
    let start = RemoteAddress(u64::from_ne_bytes(start.try_into().unwrap()));
    // SAFETY: the address and key are as the test's UCX made them, and the bytes are never freed.
    unsafe {
        let window = ucx.connect(&address).unwrap().open(&key, start, LEN).unwrap();
        window.put(leaked(8), 0).unwrap();
        window.flush(LONG).unwrap();
        send(socket, b"");
        receive(socket).unwrap();
        (0..100).for_each(|_| window.put(leaked(8), 0).unwrap());
        window.put(leaked(LEN), 0).unwrap();
    }
}

/// Answers with the bytes of the loan that arrives on the socket, once it has replaced them.
fn swap(ucx: &Ucx, socket: &UnixStream) {
    let [address, descriptor, new] = [(); 3].map(|()| receive(socket).unwrap());
    let (descriptor, mut old) = (Descriptor::from_bytes(&descriptor).unwrap(), vec![0; new.len()]);
    // SAFETY: the test keeps the loan until the answer, and each transfer is flushed.
    unsafe {
        let window = descriptor.open(&*ucx.connect(&address).unwrap()).unwrap();
        window.get(Span::host(&raw mut *old), 0).unwrap();
        window.flush(LONG).unwrap();
        window.put(Span::host(&*new), 0).unwrap();
        window.flush(LONG).unwrap();
    }
    send(socket, &old);
}

pub(crate) fn has_input(socket: &UnixStream) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())).unwrap() > 0
}

/// A process that exposes [`LEN`] bytes.
pub(crate) struct Target {
    process: Child,
    socket: UnixStream,
    pub(crate) address: Vec<u8>,
    pub(crate) key: Vec<u8>,
    pub(crate) start: RemoteAddress,
    is_killed: bool,
}

impl Target {
    /// It makes no progress until told to [`work`](Self::work).
    pub(crate) fn start(backing: Backing) -> Self {
        Self::spawn(&mut this_test(&format!("{backing:?}")))
    }

    /// As [`start`](Self::start), with a worker that detects dead peers.
    pub(crate) fn start_detecting(backing: Backing) -> Self {
        Self::spawn(this_test(&format!("{backing:?}")).env(DETECTS, "1"))
    }

    fn spawn(command: &mut Command) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        let process = command.stdin(OwnedFd::from(theirs)).spawn();
        let [address, key, start] = [(); 3].map(|()| receive(&socket).unwrap());
        let start = RemoteAddress(u64::from_ne_bytes(start.try_into().unwrap()));
        Self { process: process.unwrap(), socket, address, key, start, is_killed: false }
    }

    pub(crate) fn window(&self, ucx: &Ucx) -> Box<dyn Window> {
        // SAFETY: the address and key are as the target's UCX made them.
        unsafe { ucx.connect(&self.address).unwrap().open(&self.key, self.start, LEN) }.unwrap()
    }

    fn order(&self, order: &[u8]) -> Vec<u8> {
        send(&self.socket, order);
        receive(&self.socket).unwrap()
    }

    /// Has it make progress until the next order.
    pub(crate) fn work(&self) {
        self.order(b"work");
    }

    pub(crate) fn rest(&self) {
        self.order(b"rest");
    }

    /// Its memory, as it sees it. It rests afterwards.
    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.order(b"dump")
    }

    /// Has it write to `memory`, and returns with puts in flight that we have not served.
    pub(crate) fn write_to(&self, ucx: &Ucx, memory: &Exposed) {
        let start = memory.span.address.0.to_ne_bytes();
        for message in [&b"write"[..], &ucx.address(), &memory.key, &start] {
            send(&self.socket, message);
        }
        self.serve_until_answer(ucx);
        self.order(b"continue");
    }

    /// Has it read a loan and then write `new` there. Gives what it read.
    pub(crate) fn swap(&self, ucx: &Ucx, loan: &Descriptor, new: &[u8]) -> Vec<u8> {
        for message in [&b"swap"[..], &ucx.address(), &loan.to_bytes(), new] {
            send(&self.socket, message);
        }
        self.serve_until_answer(ucx)
    }

    fn serve_until_answer(&self, ucx: &Ucx) -> Vec<u8> {
        while !has_input(&self.socket) {
            ucx.progress().unwrap();
            thread::yield_now();
        }
        receive(&self.socket).unwrap()
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.is_killed = true;
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
        let status = self.process.wait().unwrap();
        assert!(status.success() || self.is_killed || thread::panicking(), "target: {status}");
    }
}

/// This process's open files, and its mappings of shared memory.
pub(crate) fn resources() -> [usize; 2] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let shared = maps.lines().filter(|line| line.contains(" rw-s ")).count();
    [fs::read_dir("/proc/self/fd").unwrap().count(), shared]
}

/// Bytes in which a misplaced run shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (1..=251).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

/// A local span of [`pattern`] that is never freed, for transfers that no flush will confirm.
pub(crate) fn leaked(len: usize) -> Span {
    Span::host(&raw mut *pattern(len).leak())
}

/// Declares a module of tests for each function, which takes [`Settings`].
macro_rules! on_both_transports {
    ($($test:ident),*) => {$(
        mod $test {
            $crate::harness::on_both_transports!(@ $test: shm SHM, tcp TCP);
        }
    )*};
    (@ $test:ident: $($name:ident $settings:ident),*) => {$(
        #[test]
        #[ignore = "needs UCX"]
        fn $name() {
            super::$test($crate::harness::$settings);
        }
    )*};
}
pub(crate) use on_both_transports;

/// Declares a module of tests for each function, which takes a [`Backing`], on both transports.
macro_rules! on_every_path {
    ($($test:ident),*) => {$(
        mod $test {
            $crate::harness::on_every_path!(@ $test:
                shm_allocated SHM Allocated, shm_registered SHM Registered,
                tcp_allocated TCP Allocated, tcp_registered TCP Registered);
        }
    )*};
    (@ $test:ident: $($name:ident $settings:ident $backing:ident),*) => {$(
        #[test]
        #[ignore = "needs UCX"]
        fn $name() {
            use $crate::harness::{self, Backing};
            super::$test(harness::$settings, Backing::$backing);
        }
    )*};
}
pub(crate) use on_every_path;
