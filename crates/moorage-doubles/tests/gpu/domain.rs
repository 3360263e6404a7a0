//! Pinning host memory through the domains `cuda` and `hip`.

use moorage::backend::gpu::Gpu;
use moorage::memory::{Chunk, Span};
use moorage::region::{Domains, Region};
use moorage::{Access, Kind, Result};

use crate::child::on_all;
use crate::rig::{ILLEGAL_ADDRESS, OUT_OF_MEMORY};
use crate::{MIB, assert_says};

fn pin(gpu: &Gpu, span: Span) -> Result<Region> {
    // SAFETY: each test's memory outlives its regions.
    unsafe { Region::borrow(span, &Domains::new().require(gpu.domain())) }
}

#[test]
fn registered_memory_is_pinned_until_its_region_ends() {
    on_all(|rig| {
        let mut bytes = vec![7u8; MIB];
        let (span, inspector) = (Span::host(&raw mut bytes[..]), rig.gpu.inspector());
        assert_eq!(rig.gpu.domain().name(), rig.gpu.vendor().to_string());
        let region = pin(&rig.gpu, span).unwrap();
        let found = inspector.inspect(span.address.offset(9)).unwrap().unwrap().span;
        assert_eq!(
            (found.address, found.len, found.memory.kind),
            (span.address, MIB, Kind::Pinned)
        );

        // A copy into pageable memory would block here.
        let (device, stream) = (rig.chunk(Kind::Device, MIB), rig.gpu.stream().unwrap());
        let stall = rig.stall(stream.raw());
        rig.fill(stream.raw(), device.span(), 9);
        rig.copy(stream.raw(), span.address, device.span().address, MIB);
        drop(stall);
        stream.synchronize().unwrap();

        region.release().unwrap();
        assert_eq!(inspector.inspect(span.address), Ok(None));
        assert!(bytes == vec![9; MIB]);
    });
}

#[test]
fn an_overlap_is_refused_and_leaves_the_first_registration() {
    on_all(|rig| {
        let bytes = vec![0u8; 4 * MIB];
        let part = |start, len| Span::host(&bytes[start * MIB..][..len * MIB]);
        let first = pin(&rig.gpu, part(1, 2)).unwrap();
        for (start, len) in [(1, 2), (0, 2), (2, 2), (2, 1), (0, 4)] {
            assert_says(pin(&rig.other, part(start, len)), "already registered");
        }
        first.release().unwrap();
    });
}

#[test]
fn the_drivers_own_pinned_memory_needs_no_call_and_device_memory_is_refused() {
    on_all(|rig| {
        let [pinned, device]: [Chunk; 2] =
            [Kind::Pinned, Kind::Device].map(|it| rig.chunk(it, MIB));
        pin(&rig.gpu, pinned.span()).unwrap().release().unwrap();
        assert_says(pin(&rig.gpu, device.span()), "refused to register");
        assert_eq!(rig.calls(c"egister"), 0);
    });
}

#[test]
fn a_revoked_registration_unpins_once_and_may_be_tried_again() {
    on_all(|rig| {
        let (bytes, domain) = (vec![0u8; MIB], rig.gpu.domain());
        let span = Span::host(&bytes[..]);
        // SAFETY: the vector outlives the registration.
        let registration = unsafe { domain.register(span, Access::LOCAL) }.unwrap();
        assert!(registration.is_revocable() && !domain.allows_overlap());
        rig.fail(c"Unregister", 0, ILLEGAL_ADDRESS);
        registration.revoke().unwrap_err();
        registration.revoke().unwrap();
        assert_eq!(rig.gpu.inspector().inspect(span.address), Ok(None));

        let _next = pin(&rig.gpu, span).unwrap();
        registration.revoke().unwrap();
        assert!(rig.gpu.inspector().inspect(span.address).unwrap().is_some());
    });
}

#[test]
fn running_out_of_lockable_memory_is_exhaustion() {
    on_all(|rig| {
        let bytes = vec![0u8; MIB];
        rig.fail(c"HostRegister", 0, OUT_OF_MEMORY);
        assert!(pin(&rig.gpu, Span::host(&bytes[..])).unwrap_err().is_exhaustion());
        pin(&rig.gpu, Span::host(&bytes[..])).unwrap();
    });
}
