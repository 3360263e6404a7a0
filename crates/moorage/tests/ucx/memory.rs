//! The source and the domain, alone and under regions.

use std::slice;

use moorage::backend::host::Host;
use moorage::backend::ucx::{Ucx, UcxRegistration};
use moorage::memory::{Chunk, Span, Vendor};
use moorage::region::{Domains, Loopback, Region};
use moorage::{Access, Address, Descriptor, Error, Kind, MemoryType};

use crate::harness::*;

on_every_path!(a_descriptor_reaches_a_region);

fn a_descriptor_reaches_a_region(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let ucx = Ucx::open().unwrap();
        let data = pattern(1000);
        // SAFETY: the only peer is this thread, which reads the bytes after the flush.
        unsafe {
            let source = match backing {
                Backing::Allocated => ucx.exposed_source(Access::REMOTE_WRITE),
                Backing::Registered => Host::source(Kind::Host).unwrap(),
            };
            let domains = Domains::new().expose(ucx.domain(), Access::REMOTE_WRITE);
            let region = Region::new(Chunk::new(source, 1 << 20, 8).unwrap(), &domains).unwrap();
            assert!(!region.handle::<UcxRegistration>().unwrap().as_raw().is_null());

            let (descriptor, ticket) = region.lend(Access::REMOTE_WRITE).unwrap();
            let descriptor = Descriptor::from_bytes(&descriptor.to_bytes()).unwrap();
            let rma = ucx.connect(&ucx.address()).unwrap();
            let window = descriptor.part(5000, 1000).unwrap().open(&*rma).unwrap();
            window.put(Span::host(&data[..]), 0).unwrap();
            window.flush(LONG).unwrap();
            ticket.complete();

            let start = region.span().address.offset(5000);
            assert!(slice::from_raw_parts(start.as_ptr::<u8>(), 1000) == data);
            drop(window);
            region.release().unwrap();
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_loopback_key_reads_our_own_memory() {
    isolated(SHM, || {
        let ucx = Ucx::open().unwrap();
        let (data, mut copy) = (pattern(100_000), vec![0_u8; 100_000]);
        // SAFETY: the address is our own, and both vectors outlive the flush and the key.
        unsafe {
            let (rma, span) = (ucx.connect(&ucx.address()).unwrap(), Span::host(&data[..]));
            let loopback = Loopback::new(span, ucx.domain(), &*rma, Access::REMOTE_READ).unwrap();
            loopback.window().get(Span::host(&raw mut copy[..]), 0).unwrap();
            loopback.window().flush(LONG).unwrap();
        }
        assert!(copy == data);
    });
}

on_both_transports!(allocations_are_aligned_and_zeroed);

fn allocations_are_aligned_and_zeroed(settings: Settings) {
    isolated(settings, || {
        let source = Ucx::open().unwrap().source();
        for (size, alignment) in [(1, 1), (1, 1), (5000, 4096), (4096, 1 << 16), (9, 4 << 20)] {
            let chunk = Chunk::new(source.clone(), size, alignment).unwrap();
            let Span { address, len, .. } = chunk.span();
            assert!(address.0.is_multiple_of(alignment) && len >= size);
            // SAFETY: the chunk is host memory, and ours alone.
            let bytes = unsafe { slice::from_raw_parts_mut(address.as_ptr::<u8>(), len) };
            assert!(bytes.iter().all(|&byte| byte == 0));
            bytes.fill(0xff);
            chunk.release().unwrap();
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn impossible_requests_are_errors() {
    isolated(SHM, || {
        let ucx = Ucx::open().unwrap();
        let (source, domain) = (ucx.source(), ucx.domain());
        assert!(matches!(source.allocate(0, 8), Err(Error::Invalid { .. })));
        assert_eq!(source.allocate(4096, 24).unwrap_err(), Error::Alignment(24));
        assert!(source.allocate(1 << 50, 8).unwrap_err().is_exhaustion());
        assert!(source.allocate(4096, 1 << 63).unwrap_err().is_exhaustion());

        let span = Span::host(&[0_u8; 8][..]);
        let simulated = MemoryType::new(Kind::Device, Vendor::Sim, 0);
        assert!(domain.supports(MemoryType::HOST) && !domain.supports(simulated));
        // SAFETY: each span is refused before it reaches UCX.
        let refusal = |span| unsafe { domain.register(span, Access::LOCAL) }.unwrap_err();
        assert!(matches!(refusal(Span { len: 0, ..span }), Error::Invalid { .. }));
        assert!(matches!(refusal(Span { address: Address(0), ..span }), Error::Invalid { .. }));
        assert!(matches!(refusal(Span { memory: simulated, ..span }), Error::Unsupported(_)));
    });
}

#[test]
#[ignore = "needs UCX"]
fn the_local_side_of_a_transfer_stays_registered() {
    isolated(TCP, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let window = target.window(&ucx);
        let chunk = Chunk::new(ucx.source(), LEN, 8).unwrap();
        // SAFETY: a chunk whose release fails is never freed.
        unsafe { window.get(chunk.span(), 0) }.unwrap();
        assert_eq!(chunk.release(), Err(Error::Busy("a UCX transfer")));
        target.work();
        window.flush(LONG).unwrap();
    });
}
