//! Running a test in a process of its own, with a second process as its lender.

use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use moorage::backend::host::Host;
use moorage::backend::nixl::{Nixl, NixlConnection};
use moorage::pool::BlockPool;
use moorage::region::Domains;
use moorage::{Access, Batch, Buffer, Kind, ListDescriptor};

/// Long enough for a loaded machine.
pub(crate) const LONG: Duration = Duration::from_secs(30);
/// For waits that are meant to run out.
pub(crate) const SHORT: Duration = Duration::from_millis(50);
pub(crate) const BLOCK: usize = 64 << 10;

pub(crate) type Settings = &'static [(&'static str, &'static str)];
pub(crate) const TCP: Settings = &[("UCX_TLS", "tcp,self")];
pub(crate) const SHM: Settings = &[("UCX_TLS", "sm,tcp,self")];

const ROLE: &str = "MOORAGE_TEST_ROLE";

pub(crate) fn read_write() -> Access {
    Access::REMOTE_READ | Access::REMOTE_WRITE
}

/// Whether this process is the one that starts the others.
pub(crate) fn is_first_process() -> bool {
    env::var_os(ROLE).is_none()
}

/// The running test, in another role.
fn this_test(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    let name = thread::current().name().unwrap().to_owned();
    command.args([&name, "--exact", "--include-ignored", "--nocapture"]).env(ROLE, role);
    command
}

/// Runs `body` in a new process with these variables, where it must pass.
pub(crate) fn in_own_process(settings: Settings, body: impl FnOnce()) {
    if !is_first_process() {
        // SAFETY: it only sets a timer, whose signal ends a process that hangs.
        unsafe { libc::alarm(120) };
        return body();
    }
    let mut command = this_test("body");
    command.env_remove("NIXL_ETCD_ENDPOINTS").env_remove("NIXL_TCPSTORE_ENDPOINT");
    command.envs([("NIXL_TELEMETRY_ENABLE", "n"), ("UCX_NET_DEVICES", "lo")]);
    // The wheel's libibverbs would load the system's drivers, and their two libnl crash at exit.
    command.env("UCX_MODULES", "^ib");
    let output = command.envs(settings.iter().copied()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains("1 passed"), "{}\n{text}", output.status);
    print!("{text}");
}

/// As [`in_own_process`], for a test that loads NIXL.
pub(crate) fn isolated(settings: Settings, body: impl FnOnce()) {
    // The kernel puts some tunnels in every namespace, but no route leads to them.
    let routes = fs::read_to_string("/proc/net/route").unwrap();
    assert!(routes.lines().count() <= 1, "this needs a namespace with only loopback:\n{routes}");
    in_own_process(settings, body);
}

/// Runs `lender` and `borrower` in two processes, each with an agent. They have met, and no more.
pub(crate) fn in_two_processes(
    settings: Settings,
    lender: impl FnOnce(&Nixl, &Channel),
    borrower: impl FnOnce(&Nixl, &mut Lender),
) {
    isolated(settings, || {
        if env::var(ROLE).unwrap() == "lender" {
            let channel = Channel(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
            let nixl = Nixl::open("lender").unwrap();
            channel.send(&nixl.address());
            lender(&nixl, &channel);
        } else {
            let nixl = Nixl::open("borrower").unwrap();
            borrower(&nixl, &mut Lender::start(&nixl));
        }
    });
}

pub(crate) struct Channel(UnixStream);

impl Channel {
    pub(crate) fn send(&self, message: &[u8]) {
        (&self.0).write_all(&[&message.len().to_ne_bytes(), message].concat()).unwrap();
    }

    pub(crate) fn receive(&self) -> Vec<u8> {
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len).unwrap();
        let mut message = vec![0; usize::from_ne_bytes(len)];
        (&self.0).read_exact(&mut message).unwrap();
        message
    }

    /// Lends `buffers` until the borrower says that it is [`done`](Lender::done).
    pub(crate) fn lend(&self, buffers: &mut [Buffer]) -> ListDescriptor {
        let (loan, ticket) = Batch::new().write(buffers).lend(read_write()).unwrap();
        let list = loan.descriptor().clone();
        self.send(&list.to_bytes());
        self.receive();
        // SAFETY: the borrower's transfers have ended.
        unsafe { ticket.complete() };
        loan.wait().unwrap();
        list
    }
}

/// The borrower's view of the other process.
pub(crate) struct Lender {
    process: Child,
    pub(crate) channel: Channel,
    pub(crate) connection: NixlConnection,
    is_killed: bool,
}

impl Lender {
    pub(crate) fn start(nixl: &Nixl) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let process = this_test("lender").stdin(OwnedFd::from(theirs)).spawn().unwrap();
        let channel = Channel(ours);
        // SAFETY: the address is the lender's.
        let connection = unsafe { nixl.connect(&channel.receive()) }.unwrap();
        Self { process, channel, connection, is_killed: false }
    }

    pub(crate) fn list(&self) -> ListDescriptor {
        ListDescriptor::from_bytes(&self.channel.receive()).unwrap()
    }

    pub(crate) fn done(&self) {
        self.channel.send(b"");
    }

    /// Returns once it has stopped, after which it serves nothing over TCP.
    pub(crate) fn stop(&self) {
        // SAFETY: the process is our child, and has not been reaped.
        unsafe {
            libc::kill(self.process.id() as i32, libc::SIGSTOP);
            libc::waitpid(self.process.id() as i32, &mut 0, libc::WUNTRACED);
        }
    }

    pub(crate) fn resume(&self) {
        // SAFETY: the process is our child, and has not been reaped.
        unsafe { libc::kill(self.process.id() as i32, libc::SIGCONT) };
    }

    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        self.is_killed = true;
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        if thread::panicking() {
            self.kill();
        }
        let status = self.process.wait().unwrap();
        assert!(status.success() || self.is_killed, "lender: {status}");
    }
}

pub(crate) fn exposing(nixl: &Nixl) -> Domains {
    // SAFETY: the tests' peers touch only what is on loan to them.
    unsafe { Domains::new().expose(nixl.domain(), read_write()) }
}

/// A pool of blocks, 64 to a segment.
pub(crate) fn block_pool(nixl: &Nixl) -> BlockPool {
    let builder = BlockPool::builder(Host::source(Kind::Host).unwrap(), BLOCK);
    builder.blocks_per_segment(64).domains(exposing(nixl)).build().unwrap()
}

pub(crate) fn acquire(pool: &BlockPool, blocks: usize) -> Vec<Buffer> {
    (0..blocks).map(|_| pool.acquire().unwrap()).collect()
}

/// Bytes in which a misplaced run, or one of another `seed`, shows.
pub(crate) fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed as u64).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub(crate) fn fill(buffers: &mut [Buffer], seed: usize) {
    for (at, buffer) in buffers.iter_mut().enumerate() {
        let bytes = pattern(buffer.len(), seed << 16 | at);
        buffer.as_mut_slice().unwrap().copy_from_slice(&bytes);
    }
}

#[track_caller]
pub(crate) fn verify(buffers: &[Buffer], seed: usize) {
    for (at, buffer) in buffers.iter().enumerate() {
        let expected = pattern(buffer.len(), seed << 16 | at);
        assert!(buffer.as_slice().unwrap() == expected, "buffer {at} of seed {seed} differs");
    }
}

/// Runs a future on this thread, and also says how often it was polled.
pub(crate) fn block_on<F: Future>(future: F) -> (F::Output, usize) {
    struct Unpark(thread::Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut polls) = (Waker::from(Arc::new(Unpark(thread::current()))), 0);
    let mut future = std::pin::pin!(future);
    loop {
        polls += 1;
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return (output, polls),
            Poll::Pending => thread::park(),
        }
    }
}

#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < LONG, "it never held");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
pub(crate) fn assert_fails_with<T>(result: moorage::Result<T>, words: &str) {
    let text = result.err().expect("it succeeded").to_string();
    assert!(text.contains(words), "{text}");
}
