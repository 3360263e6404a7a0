//! Device memory across processes.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;

use moorage::backend::gpu::Share;
use moorage::memory::Export;
use moorage_doubles::Double;
use rustix::net::{self, RecvAncillaryMessage, SendAncillaryMessage};

use crate::child::{assert_passed, command, on, on_all, test_of};
use crate::pages::MAPPING;
use crate::rig::Rig;
use crate::{PAGE, assert_says};

const SECOND_RANK: &str = "MOORAGE_TEST_SECOND_RANK";
const SIZE: usize = 2 * PAGE;

/// Gives `body` a socket to one more process, and that process. There it gets only the socket.
fn beside_a_peer(test: &str, body: impl FnOnce(&UnixStream, Option<Child>)) {
    if std::env::var_os(SECOND_RANK).is_some() {
        return body(&std::io::stdin().as_fd().try_clone_to_owned().unwrap().into(), None);
    }
    let (ours, theirs) = UnixStream::pair().unwrap();
    let peer = command(test).env(SECOND_RANK, "1").stdin(OwnedFd::from(theirs)).spawn();
    body(&ours, Some(peer.unwrap()));
}

/// Runs `body` here as rank 0, and in one more process as rank 1.
pub(crate) fn as_two_ranks<F: FnOnce(usize, &UnixStream)>(body: F) {
    beside_a_peer(test_of::<F>(), |socket, peer| {
        body(peer.is_none().into(), socket);
        if let Some(peer) = peer {
            assert_passed("rank 1", &peer.wait_with_output().unwrap());
        }
    });
}

/// Runs `body` as two ranks, and then kills rank 1. Only rank 0 returns.
pub(crate) fn until_rank_1_is_killed<T, F: FnOnce(usize, &UnixStream) -> T>(body: F) -> T {
    let mut kept = None;
    beside_a_peer(test_of::<F>(), |socket, peer| {
        kept = Some(body(peer.is_none().into(), socket));
        barrier(socket);
        let Some(mut peer) = peer else {
            barrier(socket);
            unreachable!("rank 0 comes to no second barrier");
        };
        peer.kill().unwrap();
        peer.wait().unwrap();
    });
    kept.unwrap()
}

pub(crate) fn barrier(mut socket: &UnixStream) {
    socket.write_all(&[0]).unwrap();
    socket.read_exact(&mut [0]).unwrap();
}

fn exchange(mut socket: &UnixStream, export: Export) -> Export {
    let file = match export {
        Export::File(file) => file,
        Export::Bytes(mut bytes) => {
            socket.write_all(&bytes).unwrap();
            socket.read_exact(&mut bytes).unwrap();
            return Export::Bytes(bytes);
        }
    };
    let (mut space, files) = ([MaybeUninit::uninit(); 64], [file.as_fd()]);
    let mut control = net::SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, net::SendFlags::empty()).unwrap();
    let (mut control, flags) = (net::RecvAncillaryBuffer::new(&mut space), net::RecvFlags::empty());
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags).unwrap();
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        panic!("no descriptor arrived");
    };
    Export::File(files.next().unwrap())
}

/// Each rank, on its own GPU, reads the other's part and then overwrites it.
fn read_and_write(rig: &Rig, how: Share, rank: usize, socket: &UnixStream) {
    let (gpu, peer) = ([&rig.gpu, &rig.other][rank], 1 - rank);
    let stream = gpu.stream().unwrap();
    let fill = |at, value: usize| {
        assert_eq!(rig.try_fill(stream.raw(), at, SIZE, value as u8), 0);
        stream.synchronize().unwrap();
    };
    let mut parts = gpu.sharing(how).unwrap().create(SIZE, rank, 2).unwrap();
    let ours = parts.address();
    assert!(ours.0.is_multiple_of(PAGE));
    fill(ours, 10 + rank);
    let export = exchange(socket, parts.export().unwrap());
    // SAFETY: it is the peer's, of the same size.
    let theirs = unsafe { parts.attach(peer, export) }.unwrap();
    if how == Share::File {
        assert_eq!(theirs.0 + rank * SIZE, ours.0 + peer * SIZE);
    }
    assert_eq!(usize::from(rig.value(theirs, SIZE)), 10 + peer);
    fill(theirs, 20 + rank);
    barrier(socket);
    assert_eq!(usize::from(rig.value(ours, SIZE)), 20 + peer);
    // SAFETY: the peer's part is not used again.
    unsafe { parts.detach() }.unwrap();
    barrier(socket);
}

#[test]
fn two_processes_share_by_file_descriptor() {
    on(MAPPING, &[], |rig| {
        as_two_ranks(|rank, socket| read_and_write(rig, Share::File, rank, socket))
    });
}

#[test]
fn two_processes_share_by_handle() {
    on_all(|rig| as_two_ranks(|rank, socket| read_and_write(rig, Share::Handle, rank, socket)));
}

#[test]
fn a_handle_carries_the_offset_of_a_padded_part() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_MISALIGN", "1")], |rig| {
        as_two_ranks(|rank, socket| read_and_write(rig, Share::Handle, rank, socket));
    });
}

#[test]
fn bad_ranks_sizes_and_exports_are_errors() {
    on_all(|rig| {
        for how in [Share::Handle, Share::File] {
            if (rig.double, how) == (Double::Hip5, Share::File) {
                assert_says(rig.gpu.sharing(how), "no sharing by file descriptor");
                continue;
            }
            let sharing = rig.gpu.sharing(how).unwrap();
            assert_says(sharing.create(PAGE, 2, 2), "2 is not one of 2 ranks");
            assert_says(sharing.create(PAGE + 1, 0, 2), "not a positive multiple");
            assert!(sharing.create(1 << 40, 0, 2).unwrap_err().is_exhaustion());

            let mut parts = sharing.create(PAGE, 0, 2).unwrap();
            let [first, second] = [(); 2].map(|()| parts.export().unwrap());
            // SAFETY: each attempt is refused, by the backend or by the double.
            let mut attach = |rank, export| unsafe { parts.attach(rank, export) };
            assert_says(attach(0, first), "cannot attach itself");
            assert_says(attach(2, second), "2 is not one of 2 ranks");
            assert_says(attach(1, Export::Bytes(vec![0; 71])), "invalid export");
            assert_says(attach(1, Export::Bytes(vec![0; 72])), "invalid");
            assert_says(
                attach(1, Export::File(File::open("/dev/null").unwrap().into())),
                "invalid",
            );
            rig.assert_usable(parts.address(), PAGE);
        }
    });
}
