//! The loans of a shareable pool, imported by a second process for another GPU.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use moorage::backend::gpu::Variant;
use moorage::pool::{Growth, Loan, PoolBuilder};
use moorage::share::Import;
use moorage::{Access, Buffer, ByteSize, Descriptor, Kind, Pool};
use moorage_doubles::Double::{self, Cuda, Hip6, Hip7};

use crate::child::on;
use crate::pages::MAPPING;
use crate::quirks::QUIRKS;
use crate::rig::Rig;
use crate::sharing::{as_two_ranks, barrier, until_rank_1_is_killed};
use crate::{MIB, PAGE};

fn shareable(rig: &Rig) -> PoolBuilder {
    // SAFETY: each importer touches only its loans.
    unsafe { Pool::builder(rig.gpu.source(Kind::Device).unwrap()).shareable() }
}

/// Bytes that show a shift by any number of pages.
fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let cycle: Vec<u8> = (0..251).map(|it| (it + seed) as u8).collect();
    cycle.repeat(len / 251 + 1)[..len].to_vec()
}

/// Fills a buffer with a pattern, and sends the descriptor of its loan.
fn lend(
    rig: &Rig,
    mut buffer: Buffer,
    access: Access,
    mut socket: &UnixStream,
) -> impl FnOnce() -> Loan + use<> {
    buffer.upload(0, &pattern(buffer.len(), 0), &rig.gpu.stream().unwrap()).unwrap();
    let (loan, ticket) = buffer.lend(access).unwrap();
    let message = loan.descriptor().to_bytes();
    socket.write_all(&[&message.len().to_le_bytes(), &message[..]].concat()).unwrap();
    move || {
        // SAFETY: no transport has the descriptor.
        unsafe { ticket.complete() };
        loan
    }
}

fn import(rig: &Rig, mut socket: &UnixStream) -> Import {
    let mut len = [0; size_of::<usize>()];
    socket.read_exact(&mut len).unwrap();
    let mut message = vec![0; usize::from_le_bytes(len)];
    socket.read_exact(&mut message).unwrap();
    let source = rig.other.source(Kind::Device).unwrap();
    // SAFETY: the descriptor is the other rank's, which leaves the bytes alone.
    unsafe { Import::open(&Descriptor::from_bytes(&message).unwrap(), &source) }.unwrap()
}

#[track_caller]
fn assert_has_pattern(rig: &Rig, import: &Import) {
    let mut seen = vec![0; import.len()];
    import.download(0, &mut seen, &rig.other.stream().unwrap()).unwrap();
    assert!(seen == pattern(import.len(), 0));
}

/// Rank 0 lends neighbours in one pool. Rank 1 holds them all, and rewrites and drops one at a time.
fn lend_and_import(rig: &Rig, rank: usize, socket: &UnixStream, builder: PoolBuilder) {
    let lens = [1000, 4096, 3 * MIB + 256, 21 * MIB];
    if rank == 1 {
        for mut import in lens.map(|_| import(rig, socket)) {
            assert_eq!(import.span().memory.device, 1);
            assert_has_pattern(rig, &import);
            import.upload(0, &pattern(import.len(), 9), &rig.other.stream().unwrap()).unwrap();
        }
        return barrier(socket);
    }
    let (pool, stream) = (builder.build().unwrap(), rig.gpu.stream().unwrap());
    let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
    let loans = lens.map(|len| lend(rig, pool.alloc(len).unwrap(), access, socket));
    barrier(socket);
    for end_loan in loans {
        let buffer = end_loan().wait().unwrap();
        let mut seen = vec![0; buffer.len()];
        buffer.download(0, &mut seen, &stream).unwrap();
        assert!(seen == pattern(buffer.len(), 9));
    }
    pool.trim().unwrap();
    assert_eq!(rig.used(&rig.gpu), 0);
}

#[test]
fn pages_go_by_file_descriptor() {
    on(MAPPING, &[], |rig| {
        as_two_ranks(|rank, socket| {
            lend_and_import(rig, rank, socket, shareable(rig).growth(Growth::Pages));
            assert_eq!(rig.calls(c"Ipc"), 0);
        });
    });
}

#[test]
fn pages_for_nccl_are_shared_too() {
    on(&[Cuda], &[(QUIRKS, "coarse")], |rig| {
        as_two_ranks(|rank, socket| lend_and_import(rig, rank, socket, shareable(rig).for_nccl()));
    });
}

#[test]
fn several_loans_of_a_padded_segment_go_by_one_handle() {
    on(&Double::ALL, &[("MOORAGE_DOUBLE_MISALIGN", "1")], |rig| {
        as_two_ranks(|rank, socket| {
            let builder = shareable(rig).growth(Growth::Segments).step(ByteSize::mib(32));
            lend_and_import(rig, rank, socket, builder.alignment(4096));
            assert_eq!(rig.calls(c"IpcOpen"), 4 * rank);
        });
    });
}

#[test]
fn a_default_pool_uses_segments_where_pages_cannot_be_exported() {
    on(&[Cuda], &[(QUIRKS, "broken-files")], |rig| {
        as_two_ranks(|rank, socket| lend_and_import(rig, rank, socket, shareable(rig)));
    });
}

#[test]
fn uncached_memory_is_shared_as_segments() {
    on(&[Hip6, Hip7], &[], |rig| {
        as_two_ranks(|rank, socket| {
            let builder = Pool::builder(rig.gpu.variant(Variant::Uncached).unwrap());
            // SAFETY: the importer touches only its loans.
            lend_and_import(rig, rank, socket, unsafe { builder.shareable() });
        });
    });
}

#[test]
fn a_killed_importer_gives_back_the_loan_and_its_pages() {
    on(MAPPING, &[], |rig| {
        let pool = shareable(rig).growth(Growth::Pages).build().unwrap();
        let (end_loan, _) = until_rank_1_is_killed(|rank, socket| match rank {
            0 => {
                (Some(lend(rig, pool.alloc(2 * PAGE).unwrap(), Access::REMOTE_READ, socket)), None)
            }
            _ => (None, Some(import(rig, socket))),
        });
        drop(end_loan.unwrap()().wait().unwrap());
        assert_eq!((pool.trim(), rig.used(&rig.gpu)), (Ok(2 * PAGE), 0));
    });
}

#[test]
fn imported_pages_outlive_a_killed_owner() {
    on(MAPPING, &[], |rig| {
        let pool = shareable(rig).growth(Growth::Pages).build().unwrap();
        let (imported, _) = until_rank_1_is_killed(|rank, socket| match rank {
            0 => (Some(import(rig, socket)), None),
            _ => (None, Some(lend(rig, pool.alloc(3 * MIB).unwrap(), Access::REMOTE_READ, socket))),
        });
        let imported = imported.unwrap();
        assert!(imported.is_owner_gone());
        assert_has_pattern(rig, &imported);
    });
}
