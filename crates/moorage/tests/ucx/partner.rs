//! A second process that lends or borrows blocks, and that a test may stop or kill.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::sync::Arc;
use std::{env, io, thread};

use moorage::backend::ucx::{Link, Ucx};
use moorage::pool::Batch;
use moorage::region::{Direction, ListDescriptor, Rma};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::blocks::*;
use crate::harness::*;

/// How many blocks a partner lends or borrows.
pub(crate) const BLOCKS: usize = 64;
/// The seed of the bytes that it lends or puts.
pub(crate) const THEIRS: usize = 77;

/// As [`isolated_with_output`], for a body that starts partners.
pub(crate) fn with_partners(settings: Settings, body: impl FnOnce()) {
    if env::var(ROLE).as_deref() == Ok("partner") {
        // SAFETY: it only sets a timer, whose signal ends a process that hangs.
        unsafe { libc::alarm(120) };
        return obey(&UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap()));
    }
    isolated_with_output(settings, body);
}

pub(crate) fn detecting() -> Ucx {
    Ucx::builder().survive_tcp_resets().open().unwrap()
}

/// The partner's side. It makes progress only while an order says so.
fn obey(socket: &UnixStream) {
    let how = receive(socket).unwrap();
    let ucx = if how == b"plain" { Ucx::open().unwrap() } else { detecting() };
    let link = (how == b"link").then(|| ucx.link().unwrap());
    send(socket, &link.as_ref().map_or_else(|| ucx.address(), Link::address));
    // SAFETY: the test answers with the address of its link.
    let rma = link.as_ref().map(|it| unsafe { it.connect(&receive(socket).unwrap()) }.unwrap());
    send(socket, b"");
    let mut kept = Vec::new();
    while let Ok(order) = receive(socket) {
        match &order[..] {
            b"Allocated" | b"Registered" => {
                let backing =
                    if order == b"Allocated" { Backing::Allocated } else { Backing::Registered };
                kept = filled(&block_pool(&ucx, backing, BLOCKS), BLOCKS, THEIRS);
                send(socket, &list_of(&kept).to_bytes());
            }
            b"Get" | b"Put" => {
                let list = ListDescriptor::from_bytes(&receive(socket).unwrap()).unwrap();
                let pool = block_pool(&ucx, Backing::Registered, BLOCKS);
                let (mut blocks, rma) =
                    (filled(&pool, list.len(), THEIRS), rma.as_deref().unwrap());
                // SAFETY: a test that takes its loan back keeps the memory mapped, and watches it.
                let mut transfer = || unsafe {
                    let batch = Batch::new().write(&mut blocks);
                    let started =
                        if order == b"Get" { batch.get(&list, rma) } else { batch.put(&list, rma) };
                    started.and_then(|it| it.wait_timeout(LONG))
                };
                transfer().unwrap();
                send(socket, b"");
                while !has_input(socket) && transfer().is_ok() {}
                send(socket, b"");
            }
            _ => send(socket, b""),
        }
        while order == b"work" && !has_input(socket) {
            ucx.progress().unwrap();
            thread::yield_now();
        }
    }
    drop(kept);
}

/// It is killed when this drops.
pub(crate) struct Partner {
    process: Child,
    socket: UnixStream,
}

impl Partner {
    fn start(how: &[u8]) -> (Self, Vec<u8>) {
        let (socket, theirs) = UnixStream::pair().unwrap();
        // UCX 1.22 spins for half a second as it installs its memory hooks, and a test may need 100 partners.
        let mut command = this_test("partner");
        let process =
            command.env("UCX_MEM_EVENTS", "n").stdin(OwnedFd::from(theirs)).spawn().unwrap();
        send(&socket, how);
        let address = receive(&socket).unwrap();
        (Self { process, socket }, address)
    }

    pub(crate) fn linked(link: &Link) -> (Self, Arc<dyn Rma>) {
        let (partner, address) = Self::start(b"link");
        // SAFETY: the address is its link's.
        let rma = unsafe { link.connect(&address) }.unwrap();
        partner.order(&link.address());
        (partner, rma)
    }

    /// One that `ucx` reaches through its own worker.
    pub(crate) fn unlinked(ucx: &Ucx, detects_dead_peers: bool) -> (Self, Arc<dyn Rma>) {
        let (partner, address) = Self::start(if detects_dead_peers { b"detect" } else { b"plain" });
        receive(&partner.socket).unwrap();
        // SAFETY: the address is its worker's.
        (partner, unsafe { ucx.connect(&address) }.unwrap())
    }

    fn order(&self, order: &[u8]) -> Vec<u8> {
        send(&self.socket, order);
        receive(&self.socket).unwrap()
    }

    /// Has it lend [`BLOCKS`] for good, and make progress from now on.
    pub(crate) fn lend(&self, backing: Backing) -> ListDescriptor {
        let list = self.order(format!("{backing:?}").as_bytes());
        self.order(b"work");
        ListDescriptor::from_bytes(&list).unwrap()
    }

    /// Has it get or put a list again and again, and returns once the first time has succeeded.
    pub(crate) fn repeat(&self, ucx: &Ucx, direction: Direction, list: &ListDescriptor) {
        send(&self.socket, format!("{direction:?}").as_bytes());
        send(&self.socket, &list.to_bytes());
        self.serve_until_answer(ucx);
    }

    /// After [`repeat`](Self::repeat), the next answer says that a transfer has failed.
    pub(crate) fn has_answered(&self) -> bool {
        has_input(&self.socket)
    }

    fn serve_until_answer(&self, ucx: &Ucx) {
        drive(&[ucx], || self.has_answered());
        receive(&self.socket).unwrap();
    }

    /// It does not wait for the signal's effect.
    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    /// UCX's own check takes a process for alive until it has been waited for.
    pub(crate) fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    pub(crate) fn stop(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED).unwrap();
    }
}

impl Drop for Partner {
    fn drop(&mut self) {
        self.kill();
    }
}
