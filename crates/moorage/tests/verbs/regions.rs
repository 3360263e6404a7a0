//! Regions that are registered with the card, alone or beside another domain.

use moorage::backend::verbs::{MemoryRegion, Verbs};
use moorage::memory::Span;
use moorage::region::{Domains, Region};
use moorage::{Access, Error};

use crate::pages::Pages;
use crate::queue_pair::REFUSED;
use crate::{PAGE, assert_says, peer, target};

fn exposed(domains: Domains, verbs: &Verbs) -> Domains {
    // SAFETY: these tests register only `Pages`, which gives out no references.
    unsafe { domains.expose(verbs.domain(), Access::REMOTE_WRITE) }
}

fn borrow(span: Span, domains: &Domains) -> Region {
    // SAFETY: each test drops its regions before its `Pages`.
    unsafe { Region::borrow(span, domains) }.unwrap()
}

/// The address and rkey under which a peer would reach the region.
fn target_of(region: &Region) -> (u64, u32) {
    let (descriptor, ticket) = region.lend(Access::REMOTE_WRITE).unwrap();
    // SAFETY: nothing is in flight.
    unsafe { ticket.complete() };
    target(&descriptor)
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_region_moves_from_one_protection_domain_to_another() {
    let [old, new] = [(); 2].map(|()| Verbs::open().unwrap());
    let pages = Pages::new(PAGE);
    let mut region = borrow(pages.0, &exposed(Domains::new(), &old));
    let (at, old_key) = target_of(&region);
    peer(&old).write(at, old_key, b"old").unwrap();

    region.set_domains(&exposed(Domains::new(), &new)).unwrap();
    let (_, new_key) = target_of(&region);
    assert_eq!(region.handle::<MemoryRegion>().unwrap().rkey(), new_key);
    peer(&new).write(at, new_key, b"new").unwrap();
    assert_eq!(peer(&old).write(at, old_key, b"bad"), Err(REFUSED));
    assert_eq!(pages.read(0, 3), b"new");
}

#[cfg(feature = "uring")]
#[test]
#[ignore = "needs Soft-RoCE"]
fn a_refusal_by_another_domain_leaves_the_key_working() {
    let verbs = Verbs::open().unwrap();
    let pages = Pages::new(PAGE);
    let mut region = borrow(pages.0, &exposed(Domains::new(), &verbs));
    let (at, key) = target_of(&region);

    let uring = moorage::backend::uring::Uring::open().unwrap().domain();
    // SAFETY: io_uring refuses remote rights.
    let refusing = unsafe { Domains::new().expose(uring, Access::REMOTE_WRITE) };
    assert_says(&region.set_domains(&refusing).unwrap_err(), "remote rights");
    peer(&verbs).write(at, key, b"still").unwrap();
    assert_eq!(pages.read(0, 5), b"still");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_key_cannot_be_withdrawn_during_a_loan() {
    let verbs = Verbs::open().unwrap();
    let pages = Pages::new(PAGE);
    let mut region = borrow(pages.0, &exposed(Domains::new(), &verbs));
    let (descriptor, ticket) = region.lend(Access::REMOTE_WRITE).unwrap();
    let (at, key) = target(&descriptor);
    let error = region.set_domains(&Domains::new()).unwrap_err();
    assert!(matches!(error, Error::Busy(_)));
    assert_says(&error, "loan");
    peer(&verbs).write(at, key, b"lent").unwrap();

    // SAFETY: the write has completed.
    unsafe { ticket.complete() };
    region.set_domains(&Domains::new()).unwrap();
    assert_eq!(peer(&verbs).write(at, key, b"late"), Err(REFUSED));
    assert_eq!(pages.read(0, 4), b"lent");
}
