//! Allocations: what they hold, where they go, and who can touch them.

use moorage::backend::sim::Sim;
use moorage::memory::{Chunk, Span, Vendor};
use moorage::{Address, ByteSize, Error, Kind, MemoryType};

use crate::support::*;

const KINDS: [Kind; 3] = [Kind::Device, Kind::Pinned, Kind::Managed];

fn faults(touch: impl FnOnce()) -> bool {
    let status = in_child(|| {
        touch();
        true
    });
    assert!(status == 0 || libc::WTERMSIG(status) == libc::SIGSEGV, "status {status}");
    status != 0
}

#[test]
fn only_device_memory_faults_when_the_cpu_touches_it() {
    let (sim, numbers) = (Sim::new(), Sim::builder().address_only().build().unwrap());
    for (sim, kind) in KINDS.map(|kind| (&sim, kind)).into_iter().chain([(&numbers, Kind::Device)])
    {
        let chunk = try_chunk(sim, kind, MIB).unwrap();
        let stream = sim.stream().unwrap();
        fill(&stream, chunk.span(), 1).unwrap();
        stream.synchronize().unwrap();
        let byte = chunk.span().address.offset(MIB - 1).as_ptr::<u8>();
        // SAFETY: the byte is live, and a fault ends only the child.
        let load = faults(|| _ = unsafe { byte.read_volatile() });
        // SAFETY: as for the load.
        let store = faults(|| unsafe { byte.write_volatile(2) });
        assert_eq!([load, store], [kind == Kind::Device; 2], "{kind}");
    }
}

#[test]
fn a_freed_address_comes_back_at_once_and_dirty() {
    let sim = Sim::new();
    let stream = sim.stream().unwrap();
    for kind in KINDS {
        let [_before, freed, _after] = [(); 3].map(|()| try_chunk(&sim, kind, 70_000).unwrap());
        let span = freed.span();
        assert!(holds(&sim, span, Sim::DIRTY));
        fill(&stream, span, 0).unwrap();
        stream.synchronize().unwrap();
        assert!(holds(&sim, span, 0));
        drop(freed);
        let again = try_chunk(&sim, kind, 70_000).unwrap();
        assert_eq!(again.span(), span);
        assert!(holds(&sim, span, Sim::DIRTY));
    }
    assert_clean(&sim);
}

#[test]
fn a_write_leaves_the_bytes_around_it_dirty() {
    let sim = Sim::new();
    let chunk = chunk(&sim, 16_384);
    write(&sim, chunk.span().part(4090, 12).unwrap(), &[7; 12]);
    let mut expected = vec![Sim::DIRTY; 16_384];
    expected[4090..4102].fill(7);
    assert_eq!(read(&sim, chunk.span()), expected);
}

#[test]
fn large_pinned_memory_is_dirty_in_samples() {
    let sim = Sim::new();
    let chunk = try_chunk(&sim, Kind::Pinned, 64 * MIB + 8192).unwrap();
    for (offset, len) in [(0, 4 * MIB), (17 * MIB, 4096), (64 * MIB + 4096, 4096)] {
        assert!(holds(&sim, chunk.span().part(offset, len).unwrap(), Sim::DIRTY), "at {offset}");
    }
}

#[test]
fn allocations_are_aligned_and_share_no_page() {
    let (sim, page) = (Sim::new(), rustix::param::page_size());
    for kind in KINDS {
        let aligned = |power: u32| Chunk::new(sim.source(kind).unwrap(), 1, 1 << power).unwrap();
        let chunks: Vec<_> = (0..=30).map(aligned).collect();
        let mut pages = std::collections::HashSet::new();
        for (power, chunk) in chunks.iter().enumerate() {
            let Span { address, memory, .. } = chunk.span();
            assert_eq!(memory, MemoryType::new(kind, Vendor::Sim, sim.ordinal()));
            assert!(address.0.is_multiple_of(1 << power) && pages.insert(address.0 / page));
        }
    }
    assert_eq!((sim.allocations(), sim.allocated_bytes()), (0, 0));
}

#[test]
fn the_capacity_limits_device_memory_alone() {
    let sim = Sim::builder().capacity(ByteSize::mib(4)).build().unwrap();
    let capacities = KINDS.map(|kind| sim.source(kind).unwrap().capacity());
    assert_eq!(capacities, [Some(4 * MIB), None, None]);

    let (most, _pinned) = (chunk(&sim, 3 * MIB), try_chunk(&sim, Kind::Pinned, 8 * MIB).unwrap());
    let refusal = try_chunk(&sim, Kind::Device, MIB + 256).unwrap_err();
    assert!(matches!(refusal, Error::Exhausted { requested, .. } if requested == MIB + 256));
    assert_eq!(
        (sim.allocations(), sim.device_bytes(), sim.allocated_bytes()),
        (2, 3 * MIB, 11 * MIB)
    );

    drop((chunk(&sim, MIB), most));
    assert_eq!(chunk(&sim, 4 * MIB).span().len, 4 * MIB);
    assert_clean(&sim);
}

#[test]
fn an_address_only_device_holds_100_gib() {
    let sim = Sim::builder().address_only().build().unwrap();
    let stream = sim.stream().unwrap();
    let sizes = [2 * GIB - 256, 2 * GIB + 256, 4 * GIB - 256, 4 * GIB + 256, 88 * GIB];
    let chunks = sizes.map(|size| chunk(&sim, size));
    assert_eq!(sim.device_bytes(), 100 * GIB);
    let mut spans = chunks.each_ref().map(Chunk::span);
    spans.sort_by_key(|span| span.address);
    assert!(spans.windows(2).all(|pair| pair[0].address.offset(pair[0].len) <= pair[1].address));

    for span in spans {
        fill(&stream, span, 1).unwrap();
    }
    copy(&stream, chunks[4].span().part(0, sizes[3]).unwrap(), chunks[3].span()).unwrap();
    stream.synchronize().unwrap();
    assert!(holds(&sim, chunks[4].span().part(87 * GIB, 4096).unwrap(), Sim::DIRTY));

    drop(chunks);
    assert_eq!(sim.device_bytes(), 0);
    assert_clean(&sim);
    assert_fails(sim.source(Kind::Pinned), "address-only");
    assert_fails(sim.sharing().create(2 * MIB, 0, 1), "address-only");
}

#[test]
fn bad_requests_name_their_cause_and_take_nothing() {
    for sim in [Sim::new(), Sim::builder().address_only().build().unwrap()] {
        let source = sim.source(Kind::Device).unwrap();
        assert_fails(source.allocate(0, 256), "empty");
        assert_eq!(source.allocate(256, 0).unwrap_err(), Error::Alignment(0));
        assert_eq!(source.allocate(256, 24).unwrap_err(), Error::Alignment(24));
        for (size, alignment) in
            [(usize::MAX, 1), (usize::MAX - 255, 1), (1 << 60, 1), (1, 1 << 63)]
        {
            assert!(source.allocate(size, alignment).unwrap_err().is_exhaustion());
        }
        assert_fails(sim.source(Kind::Host), "no pageable memory");
        assert_eq!((sim.allocations(), sim.allocated_bytes()), (0, 0));
        assert_eq!(chunk(&sim, 1).span().len, 256);
    }
    for page in [0, 512, 3 * MIB] {
        assert_fails(Sim::builder().page_size(ByteSize(page)).build(), "page size");
    }
}

#[test]
fn the_inspector_tells_a_recycled_address_by_its_id() {
    let sim = Sim::new();
    let inspect = |address| sim.inspector().inspect(address).unwrap();
    for kind in KINDS {
        let first = try_chunk(&sim, kind, 1024).unwrap();
        let span = first.span();
        let old = inspect(span.address.offset(1023)).unwrap();
        assert_eq!(old.span, span);
        assert_eq!(inspect(span.address.offset(1024)), None);
        assert_eq!(Sim::new().inspector().inspect(span.address), Ok(None));
        drop(first);
        assert_eq!(inspect(span.address), None);

        let _second = try_chunk(&sim, kind, 1024).unwrap();
        let new = inspect(span.address).unwrap();
        assert!(new.span == old.span && new.id != old.id);
    }
    for unknown in [Address(0), Address::of(&sim), Address(usize::MAX)] {
        assert_eq!(inspect(unknown), None);
    }
}

#[test]
fn a_forked_child_drops_everything_without_a_call() {
    let sim = Sim::new();
    let (stream, chunk) = (sim.stream().unwrap(), chunk(&sim, 256));
    let held = (chunk, Pages::reserve(&sim, 1).unwrap(), stream.fence().unwrap(), stream);
    let calls = sim.calls();
    let status = in_child(|| {
        drop(held);
        (sim.calls(), sim.allocations()) == (calls, 2) && sim.stream().err() == Some(Error::Forked)
    });
    assert_eq!(status, 0);
}
