//! Device memory that ranks map from each other.

use std::fs::File;

use moorage::backend::sim::{Call, Sim};
use moorage::memory::{Export, SharedMemory, Span};
use moorage::{Address, ByteSize, Error, Result};

use crate::support::*;

const PART: usize = 65_536;

struct Rank {
    sim: Sim,
    memory: Box<dyn SharedMemory>,
    /// All parts, as this rank sees them.
    all: Span,
}

impl Rank {
    fn new(rank: usize, ranks: usize) -> Self {
        let sim =
            Sim::builder().page_size(ByteSize(PART)).capacity(ByteSize(PART)).build().unwrap();
        let memory = sim.sharing().create(PART, rank, ranks).unwrap();
        let address = Address(memory.address().0 - rank * PART);
        let all = Span { address, len: ranks * PART, memory: sim.sharing().memory_type() };
        Self { sim, memory, all }
    }

    fn attach(&mut self, rank: usize, export: Export) -> Result<Address> {
        // SAFETY: the device checks the rank and the export.
        unsafe { self.memory.attach(rank, export) }
    }

    fn part(&self, rank: usize) -> Span {
        self.all.part(rank * PART, PART).unwrap()
    }
}

fn connected<const RANKS: usize>() -> [Rank; RANKS] {
    let mut ranks = std::array::from_fn(|rank| Rank::new(rank, RANKS));
    for (rank, peer) in (0..RANKS).flat_map(|rank| (0..RANKS).map(move |peer| (rank, peer))) {
        if rank != peer {
            let export = ranks[peer].memory.export().unwrap();
            assert_eq!(ranks[rank].attach(peer, export), Ok(ranks[rank].part(peer).address));
        }
    }
    ranks
}

#[test]
fn ranks_see_one_range_and_pay_for_their_own_part() {
    let ranks = connected::<3>();
    assert!(holds(&ranks[0].sim, ranks[0].all, Sim::DIRTY));
    let (across, sent) = (|rank: &Rank| rank.all.part(100, 2 * PART).unwrap(), pattern(2 * PART));
    write(&ranks[1].sim, across(&ranks[1]), &sent);
    for rank in ranks {
        assert!(read(&rank.sim, across(&rank)) == sent);
        assert_eq!(rank.sim.device_bytes(), PART);
        assert!(rank.sim.sharing().create(PART, 0, 1).unwrap_err().is_exhaustion());
        drop(rank.memory);
        assert_eq!((rank.sim.allocations(), rank.sim.allocated_bytes()), (0, 0));
        assert_clean(&rank.sim);
    }
}

#[test]
fn a_stream_copies_between_parts() {
    let [first, second, third] = connected();
    let (stream, sent) = (first.sim.stream().unwrap(), pattern(PART));
    let straddling = first.all.part(1000, PART).unwrap();
    write(&first.sim, straddling, &sent);
    copy(&stream, first.part(2), straddling).unwrap();
    stream.synchronize().unwrap();
    assert!([second, third].iter().all(|rank| read(&rank.sim, rank.part(2)) == sent));
}

#[test]
fn a_part_is_out_of_reach_unless_it_is_attached() {
    let (alone, [mut detached, _peer]) = (Rank::new(0, 2), connected());
    // SAFETY: the device checks later uses.
    unsafe { detached.memory.detach() }.unwrap();
    for rank in [alone, detached] {
        assert!(holds(&rank.sim, rank.part(0), Sim::DIRTY));
        assert_fails(rank.sim.read(rank.part(1).address, &mut [0]), "uncommitted");
    }
}

#[test]
fn its_calls_can_be_made_to_fail() {
    let (mut rank, peer) = (Rank::new(0, 2), Rank::new(1, 2));
    let calls = [Call::Export, Call::Attach, Call::Detach];
    let failures = calls.map(|call| rank.sim.fail_nth_of(call, 0));
    assert_fails(rank.memory.export(), "injected");
    assert_fails(rank.attach(1, peer.memory.export().unwrap()), "injected");
    rank.attach(1, peer.memory.export().unwrap()).unwrap();
    // SAFETY: it fails, so the part stays.
    assert_fails(unsafe { rank.memory.detach() }, "injected");
    assert_eq!(failures.map(|failure| failure.struck()), calls.map(Some));
    assert!(holds(&rank.sim, rank.all, Sim::DIRTY));
}

#[test]
fn bad_sizes_ranks_and_exports_name_their_cause() {
    let (sim, mut rank, peer) = (Sim::new(), Rank::new(0, 2), Rank::new(1, 2));
    let sharing = sim.sharing();
    assert_fails(sharing.create(MIB, 0, 1), "invalid size");
    assert_fails(sharing.create(2 * MIB, 2, 2), "2 is not one of 2");
    assert!(matches!(sharing.create(2 * MIB, 0, usize::MAX), Err(Error::Overflow { .. })));
    assert_eq!(sim.allocations(), 0);

    let larger = sharing.create(2 * MIB, 0, 1).unwrap().export().unwrap();
    let ordinary = Export::File(File::open(std::env::current_exe().unwrap()).unwrap().into());
    for export in [larger, ordinary, Export::Bytes(vec![0; 64])] {
        assert_fails(rank.attach(1, export), "not a simulated part");
    }
    assert_fails(rank.attach(0, peer.memory.export().unwrap()), "already mapped");
    assert_fails(rank.attach(2, peer.memory.export().unwrap()), "2 is not one of 2");
}
