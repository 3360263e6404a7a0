//! Finding the library, taking an agent, and what its domain accepts.

use std::ptr;
use std::sync::Arc;

use moorage::backend::nixl::Nixl;
use moorage::conformance::{Outcome, Report};
use moorage::device::Transport;
use moorage::memory::{RemoteAddress, Span, Vendor};
use moorage::region::Rma;
use moorage::{Access, Device, Kind, MemoryType};

use crate::harness::*;
use crate::raw::{self, Handle, capi};

/// Runs the conformance suite on the memory of `lender`, through a connection from `borrower`.
pub(crate) fn assert_conforms(lender: &Nixl, borrower: &Nixl) {
    let (mut transport, mut report) = (Transport::new(lender.domain()), Report::new());
    // SAFETY: the address is an agent's.
    transport.loopback = Some(Arc::new(unsafe { borrower.connect(&lender.address()) }.unwrap()));
    report.check_transport(&transport, &Device::host());
    let others = report.checks().iter().filter(|check| check.outcome != Outcome::Passed);
    let skipped = ["atomics reach a lent buffer", "overlapping registrations end apart"];
    assert!(report.failed() == 0 && others.map(|check| check.name).eq(skipped), "{report}");
}

#[test]
fn a_missing_library_is_named() {
    in_own_process(&[("MOORAGE_NIXL_LIBRARY", "libmoorage-absent.so")], || {
        assert_fails_with(Nixl::open("a"), "nixl is not available: tried libmoorage-absent.so");
    });
}

#[test]
fn a_library_that_is_not_nixl_is_refused() {
    in_own_process(&[("MOORAGE_NIXL_LIBRARY", "libc.so.6")], || {
        assert_fails_with(Nixl::open("a"), "its library lacks nixl_capi_");
    });
}

#[test]
fn a_null_agent_and_a_bad_name_are_refused() {
    // SAFETY: a null agent is never used.
    assert_fails_with(unsafe { Nixl::from_raw(ptr::null_mut(), ()) }, "it is null");
    assert_fails_with(Nixl::open(""), "it is empty");
    assert_fails_with(Nixl::open("a\0b"), "a zero byte");
}

#[test]
#[ignore = "needs NIXL"]
fn it_conforms_on_one_agent_and_between_two() {
    isolated(TCP, || {
        let [first, second] = ["first", "second"].map(|name| Nixl::open(name).unwrap());
        assert_conforms(&first, &first);
        assert_conforms(&first, &second);
    });
}

#[test]
#[ignore = "needs NIXL"]
fn the_owner_of_an_agent_is_kept_until_the_last_registration_ends() {
    isolated(TCP, || {
        let (agent, owner) = (raw::create_agent(c"mine"), Arc::new(()));
        // SAFETY: nothing else uses the agent until the owner is dropped.
        let nixl = unsafe { Nixl::from_raw(agent, owner.clone()) }.unwrap();
        assert_eq!(nixl.as_raw(), Ok(agent));
        assert_conforms(&nixl, &Nixl::open("other").unwrap());
        let pool = block_pool(&nixl);
        drop((pool.acquire().unwrap(), nixl));
        assert_eq!(Arc::strong_count(&owner), 2);
        drop(pool);
        assert_eq!(Arc::strong_count(&owner), 1);
        // SAFETY: Moorage is done with the agent, and did not destroy it.
        assert_eq!(unsafe { capi!(destroy_agent(agent)) }, 0);
    });
}

#[test]
#[ignore = "needs NIXL"]
fn the_address_of_a_pointer_to_a_cpp_agent_serves_as_its_handle() {
    isolated(TCP, || {
        // SAFETY: the C API's struct is one pointer, to the C++ agent.
        let mut cpp_agent = unsafe { *raw::create_agent(c"mine").cast::<Handle>() };
        // SAFETY: the pointer outlives all that is made here, and nothing else uses the agent.
        let nixl = unsafe { Nixl::from_raw((&raw mut cpp_agent).cast(), ()) }.unwrap();
        assert_conforms(&nixl, &nixl);
    });
}

#[test]
#[ignore = "needs NIXL"]
fn bad_addresses_and_keys_are_named() {
    isolated(TCP, || {
        let nixl = Nixl::open("a").unwrap();
        // SAFETY: each address and key is our own, or is refused before it is used.
        unsafe {
            assert_fails_with(nixl.connect(b"nonsense"), "invalid NIXL address");
            let own = nixl.connect(&nixl.address()).unwrap();
            assert_fails_with(own.open(b"nonsense", RemoteAddress(8), 8), "invalid NIXL key");
        }
    });
}

#[test]
#[ignore = "needs NIXL"]
fn the_domain_says_what_it_refuses() {
    isolated(TCP, || {
        let domain = Nixl::open("a").unwrap().domain();
        let span = Span::host(vec![0; BLOCK].leak());
        // SAFETY: the bytes are never freed, and no peer gets a key.
        let register = |span, access| unsafe { domain.register(span, access) };
        assert_fails_with(register(span, Access::REMOTE_ALL), "no atomic operations");

        let on_gpu = Span { memory: MemoryType::new(Kind::Device, Vendor::Cuda, 0), ..span };
        let refused = register(on_gpu, Access::LOCAL).unwrap_err();
        assert!(!refused.is_exhaustion(), "{refused}");
        assert_fails_with::<()>(Err(refused), "nixl_capi_register_mem failed");

        let whole = register(span, Access::LOCAL).unwrap();
        assert_fails_with(register(span.part(8, 8).unwrap(), Access::LOCAL), "would overlap");
        whole.deregister().unwrap();
        register(span.part(8, 8).unwrap(), Access::LOCAL).unwrap().deregister().unwrap();
    });
}
