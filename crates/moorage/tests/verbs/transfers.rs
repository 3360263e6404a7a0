//! What a peer can and cannot do with our keys.

use moorage::backend::verbs::Verbs;
use moorage::{Access, Error};
use rdma_mummy_sys as sys;

use crate::pages::Pages;
use crate::process::{alone, fork};
use crate::queue_pair::REFUSED;
use crate::{PAGE, peer, region, register, remote, rkey};

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_peer_writes_reads_and_adds() {
    let verbs = Verbs::open().unwrap();
    let pages = Pages::new(16 * PAGE);
    let registration = register(&verbs, pages.0, Access::REMOTE_ALL).unwrap();
    let (mut peer, key) = (peer(&verbs), rkey(&*registration));

    let message: Vec<u8> = (0..5 * PAGE).map(|at| (at % 251) as u8).collect();
    peer.write(remote(pages.0, 1001), key, &message).unwrap();
    assert_eq!(pages.read(1001, message.len()), message);

    pages.write(10 * PAGE - 3, b"across");
    assert_eq!(peer.read(remote(pages.0, 10 * PAGE - 3), key, 6).unwrap(), b"across");

    pages.write(8, &40_u64.to_ne_bytes());
    assert_eq!(peer.fetch_add(remote(pages.0, 8), key, 2), Ok(40));
    assert_eq!(pages.read(8, 8), 42_u64.to_ne_bytes());
    registration.deregister().unwrap();
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn the_local_key_serves_as_a_source() {
    let verbs = Verbs::open().unwrap();
    let (from, to) = (Pages::new(PAGE), Pages::new(PAGE));
    from.write(7, b"moved");
    let source = register(&verbs, from.0, Access::LOCAL).unwrap();
    let target = register(&verbs, to.0, Access::REMOTE_WRITE).unwrap();

    let entry = sys::ibv_sge { addr: remote(from.0, 7), length: 5, lkey: region(&*source).lkey() };
    peer(&verbs).write_from(entry, remote(to.0, 0), region(&*target).rkey()).unwrap();
    assert_eq!(to.read(0, 5), b"moved");

    // SAFETY: the registration is alive.
    let raw = unsafe { region(&*target).as_raw().cast::<sys::ibv_mr>().read() };
    assert_eq!((raw.addr.addr(), raw.length, raw.rkey), (to.0.address.0, PAGE, rkey(&*target)));
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_key_gives_exactly_the_registered_rights() {
    let verbs = Verbs::open().unwrap();
    let (read, write, atomic) = (Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC);
    for access in [Access::LOCAL, read, write, atomic, read | write] {
        let pages = Pages::new(PAGE);
        let registration = register(&verbs, pages.0, access).unwrap();
        let (at, key) = (remote(pages.0, 0), rkey(&*registration));
        let expected = |right| if access.contains(right) { Ok(()) } else { Err(REFUSED) };

        assert_eq!(peer(&verbs).read(at, key, 8).map(drop), expected(read), "{access:?}");
        assert_eq!(peer(&verbs).fetch_add(at, key, 1).map(drop), expected(atomic), "{access:?}");
        assert_eq!(peer(&verbs).write(at + 8, key, &[1]), expected(write), "{access:?}");
        assert_eq!(pages.read(0, 8), u64::from(access.contains(atomic)).to_ne_bytes());
        assert_eq!(pages.read(8, 1), [u8::from(access.contains(write))]);
        registration.deregister().unwrap();
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_key_covers_its_span_and_not_the_rest_of_the_page() {
    let verbs = Verbs::open().unwrap();
    let pages = Pages::new(PAGE);
    let span = pages.0.part(100, 4).unwrap();
    let key = rkey(&*register(&verbs, span, Access::REMOTE_WRITE).unwrap());
    assert_eq!(peer(&verbs).write(remote(pages.0, 100), key, b"fits"), Ok(()));
    assert_eq!(peer(&verbs).write(remote(pages.0, 99), key, b"x"), Err(REFUSED));
    assert_eq!(peer(&verbs).write(remote(pages.0, 104), key, b"x"), Err(REFUSED));
    assert_eq!(pages.read(99, 6), b"\0fits\0");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_write_after_deregistration_is_refused() {
    let verbs = Verbs::open().unwrap();
    let pages = Pages::new(PAGE);
    let registration = register(&verbs, pages.0, Access::REMOTE_WRITE).unwrap();
    let (mut peer, at, key) = (peer(&verbs), remote(pages.0, 0), rkey(&*registration));
    peer.write(at, key, b"soon").unwrap();
    registration.deregister().unwrap();
    assert_eq!(peer.write(at, key, b"late"), Err(REFUSED));
    assert_eq!(pages.read(0, 4), b"soon");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_forked_child_keeps_its_variables_and_the_parent_its_keys() {
    alone(|| {
        let verbs = Verbs::open().unwrap();
        let pages = Pages::new(PAGE);
        pages.write(0, b"neighbour");
        let span = pages.0.part(64, 64).unwrap();
        let registration = register(&verbs, span, Access::REMOTE_WRITE).unwrap();
        let (verbs, registration) = fork(
            (verbs, registration),
            |(verbs, registration)| {
                assert_eq!(pages.read(0, 9), b"neighbour");
                assert_eq!(register(&verbs, span, Access::LOCAL).unwrap_err(), Error::Forked);
                assert_eq!(registration.deregister(), Err(Error::Forked));
            },
            // Were the page shared with the child, this would move the parent off it.
            |_| pages.write(0, b"rewritten"),
        );
        peer(&verbs).write(remote(span, 0), rkey(&*registration), b"landed").unwrap();
        assert_eq!(pages.read(64, 6), b"landed");
        registration.deregister().unwrap();
    });
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_revoked_key_is_refused_and_spares_one_that_overlaps_it() {
    let (verbs, pages) = (Verbs::open().unwrap(), Pages::new(3 * PAGE));
    assert!(verbs.domain().allows_overlap());
    let [front, back] = [0, PAGE].map(|offset| {
        register(&verbs, pages.0.part(offset, 2 * PAGE).unwrap(), Access::REMOTE_WRITE).unwrap()
    });
    let (shared, old) = (remote(pages.0, PAGE), rkey(&*front));
    front.revoke().unwrap();
    assert!(region(&*front).as_raw().is_null() && region(&*front).rkey() == old);
    assert_eq!(peer(&verbs).write(shared, rkey(&*back), b"live"), Ok(()));
    assert_eq!(peer(&verbs).write(shared, old, b"dead"), Err(REFUSED));
    assert_eq!(pages.read(PAGE, 4), b"live");
    back.deregister().unwrap();
}
