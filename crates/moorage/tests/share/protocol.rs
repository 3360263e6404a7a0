//! The bytes of the key and of the messages, which other releases rely on, and importers that are
//! silent or garbled.

use std::os::fd::OwnedFd;
use std::time::Duration;

use moorage::Descriptor;
use moorage::backend::sim::Sim;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::device::{loan_of_many_parts, open_for};
use crate::support::*;

/// A connection to a pool's socket, made from what the key is known to hold.
pub(crate) struct Caller(OwnedFd);

impl Caller {
    pub(crate) fn new(descriptor: &Descriptor) -> Self {
        let key = descriptor.key("share").unwrap();
        assert_eq!((&key[..8], key.len()), (&b"MOORshr1"[..], 32));
        let name =
            format!("moorage/share/{:016x}", u64::from_le_bytes(key[8..16].try_into().unwrap()));
        let socket = net::socket_with(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )
        .unwrap();
        set_socket_timeout(&socket, Timeout::Recv, Some(LONG)).unwrap();
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap())
            .unwrap();
        Self(socket)
    }

    /// If the owner has hung up, [`receive`](Self::receive) shows that.
    fn send(&self, message: &[u8]) {
        let _ = net::send(&self.0, message, SendFlags::NOSIGNAL);
    }

    pub(crate) fn ask(&self, descriptor: &Descriptor) {
        let secret = &descriptor.key("share").unwrap()[16..];
        let range =
            [descriptor.address().0, descriptor.len() as u64, descriptor.access().bits().into()];
        self.send(&[b"MOORmap1", secret, range.map(u64::to_le_bytes).as_flattened()].concat());
    }

    /// Empty once the owner has hung up. The kernel closes any file that comes with it.
    pub(crate) fn receive(&self) -> Vec<u8> {
        let mut message = [0; 256];
        match net::recv(&self.0, &mut message, RecvFlags::empty()) {
            Err(rustix::io::Errno::CONNRESET) => self.receive(),
            received => message[..received.unwrap().0].to_vec(),
        }
    }
}

#[test]
fn golden_version_1_is_answered() {
    let pool = shareable(host(), moorage::pool::Growth::PassThrough);
    let (loan, ticket) = lend(&pool, 1 << 16, ALL);
    let (caller, part) = (Caller::new(loan.descriptor()), loan.descriptor().part(5, 9).unwrap());
    caller.ask(&part);
    let left_size_offset_and_len = [0u64, 1 << 16, 5, 9].map(u64::to_le_bytes);
    assert_eq!(caller.receive(), [b"MOORprt1", left_size_offset_and_len.as_flattened()].concat());
    complete(ticket);
    assert_eq!(loan.poll(), Ok(false));
    caller.send(b"MOORdon1");
    assert_eq!((caller.receive(), loan.poll()), (vec![], Ok(true)));

    let late = Caller::new(&part);
    late.ask(&part);
    assert_eq!(late.receive(), b"MOORref1\x01\0\0\0\0\0\0\0its loan has ended");
}

#[test]
fn golden_parts_come_sixteen_at_a_time() {
    let (loan, ticket) = loan_of_many_parts();
    let caller = Caller::new(loan.descriptor());
    caller.ask(loan.descriptor());
    for left in (0..100u64).rev() {
        assert_eq!(caller.receive()[8..16], left.to_le_bytes());
        if (100 - left) % 16 == 0 {
            assert!(net::recv(&caller.0, &mut [0; 8], RecvFlags::DONTWAIT).is_err());
            caller.send(b"MOORmor1");
        }
    }
    caller.send(b"MOORdon1");
    complete(ticket);
    loan.wait_timeout(LONG).unwrap();
}

#[test]
fn garbled_requests_are_refused() {
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    for message in [&b"x"[..], b"MOORmap1", b"MOORmor1", b"MOORmap2", &[0xFF; 48], &[0; 10_000]] {
        let caller = Caller::new(loan.descriptor());
        caller.send(message);
        assert!(caller.receive().ends_with(b"damaged, or from another version"));
        assert_eq!(caller.receive(), []);
    }
    assert_eq!(contents(&open(loan.descriptor()).unwrap()), pattern(100));
    complete(ticket);
    assert_eq!(loan.poll(), Ok(true));
}

#[test]
fn nothing_but_done_ends_a_mapping() {
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    let caller = Caller::new(loan.descriptor());
    caller.ask(loan.descriptor());
    caller.receive();
    caller.send(b"nonsense");
    caller.ask(loan.descriptor());
    // The owner takes turns, so it has read both by the time it has served this.
    drop(open(loan.descriptor()).unwrap());
    assert_eq!(loan.mappings(), 1);
    caller.send(b"MOORdon1");
    assert_eq!((caller.receive(), loan.mappings()), (vec![], 0));
    complete(ticket);
}

#[test]
fn silent_and_slow_importers_hold_up_nobody_and_are_dropped() {
    let (loan, ticket) = loan_of_many_parts();
    let [silent, slow] = [(); 2].map(|()| Caller::new(loan.descriptor()));
    slow.ask(loan.descriptor());
    drop(open_for(&Sim::new(), loan.descriptor()).unwrap());
    complete(ticket);
    assert_eq!(loan.mappings(), 1);
    loan.wait_timeout(LONG).unwrap();
    assert_eq!(silent.receive(), []);
}

/// Has the loan that `link` sends counted as mapped, closes the connection, and lives on.
pub(crate) fn close_without_a_word(link: Link) {
    let descriptor = link.receive();
    let caller = Caller::new(&descriptor);
    caller.ask(&descriptor);
    caller.receive();
    drop(caller);
    link.meet("closed");
    link.idle();
}

#[test]
fn a_mapping_whose_line_closes_without_a_word_lasts_as_long_as_its_process() {
    let mut peer = Peer::start(close_without_a_word);
    let (loan, ticket) = lend(&host_pool(), 100, ALL);
    peer.link.send(loan.descriptor());
    peer.link.meet("closed");
    complete(ticket);
    // This is longer than the owner waits for anything.
    let loan = loan.wait_timeout(Duration::from_secs(11)).unwrap_err().value;
    peer.kill();
    loan.wait_timeout(LONG).unwrap();
}
