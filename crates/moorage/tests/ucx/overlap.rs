//! Registrations that overlap, and ones that end while their object lives.

use std::any::Any;

use moorage::backend::ucx::{Ucx, UcxRegistration};
use moorage::{Access, Error};

use crate::harness::*;

#[test]
#[ignore = "needs UCX"]
fn overlap_is_allowed_without_a_cache() {
    isolated(SHM, || assert!(Ucx::open().unwrap().domain().allows_overlap()));
}

#[test]
#[ignore = "needs UCX"]
fn overlap_is_not_allowed_with_a_cache() {
    isolated(&[("UCX_TLS", "self,sm"), ("UCX_RCACHE_ENABLE", "y")], || {
        assert!(!Ucx::open().unwrap().domain().allows_overlap());
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_transfer_holds_only_the_last_registration_of_its_bytes() {
    isolated(TCP, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let (window, local) = (target.window(&ucx), leaked(LEN));
        // SAFETY: the bytes are never freed, and the target allows everything.
        let [first, second] = unsafe {
            let first = ucx.domain().register(local, Access::LOCAL).unwrap();
            window.get(local, 0).unwrap();
            [first, ucx.domain().register(local, Access::LOCAL).unwrap()]
        };
        first.deregister().unwrap();
        assert_eq!(second.revoke(), Err(Error::Busy("a UCX transfer")));
        target.work();
        window.flush(LONG).unwrap();
        second.revoke().unwrap();
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_revoked_registration_has_its_key_and_no_handle() {
    isolated(SHM, || {
        // SAFETY: the bytes are never freed.
        let registration =
            unsafe { Ucx::open().unwrap().domain().register(leaked(64), Access::LOCAL) }.unwrap();
        let own: &UcxRegistration = (&*registration as &dyn Any).downcast_ref().unwrap();
        let key = registration.key().to_vec();
        assert!(!own.as_raw().is_null());
        registration.revoke().unwrap();
        assert!(own.as_raw().is_null() && registration.key() == key);
    });
}
