//! One-sided transfers through a domain's keys.

use moorage::backend::sim::{Sim, SimDomain};
use moorage::memory::{RemoteAddress, Span};
use moorage::region::{Loopback, Registration, Window};
use moorage::{Access, Error, Kind, Result};

use crate::support::*;

fn open(card: &SimDomain, key: &[u8], span: Span) -> Result<Box<dyn Window>> {
    // SAFETY: a simulated domain checks its keys and their bounds.
    unsafe { card.rma().open(key, RemoteAddress(span.address.0 as u64), span.len) }
}

fn expose(sim: &Sim, span: Span, access: Access) -> (Box<dyn Registration>, Box<dyn Window>) {
    let key = register(&sim.domain(), span, access).unwrap();
    let window = open(&sim.domain(), key.key(), span).unwrap();
    (key, window)
}

fn put(window: &dyn Window, local: Span, offset: usize) -> Result<()> {
    // SAFETY: each test owns both ends until its last flush.
    unsafe { window.put(local, offset) }
}

fn get(window: &dyn Window, local: Span, offset: usize) -> Result<()> {
    // SAFETY: as for `put`.
    unsafe { window.get(local, offset) }
}

fn fetch_add(window: &dyn Window, offset: usize, value: u64) -> Result<u64> {
    // SAFETY: the test owns the word.
    unsafe { window.fetch_add(offset, value, PATIENTLY) }
}

#[test]
fn transfers_land_in_order_at_the_flush() {
    for kind in [Kind::Device, Kind::Pinned] {
        let sim = Sim::new();
        let remote = try_chunk(&sim, kind, 1024).unwrap();
        let (key, window) = expose(&sim, remote.span(), Access::REMOTE_ALL);
        let (sent, mut received) = (pattern(100), [0; 102]);
        put(&*window, Span::host(&*sent), 501).unwrap();
        get(&*window, Span::host(&raw mut received), 500).unwrap();
        assert!(holds(&sim, remote.span(), Sim::DIRTY));
        window.flush(PATIENTLY).unwrap();
        assert_eq!(received[..], [&[Sim::DIRTY], &*sent, &[Sim::DIRTY]].concat());
        key.deregister().unwrap();
        assert_clean(&sim);
    }
}

#[test]
fn a_transfer_crosses_devices() {
    let (sim, other, len) = (Sim::new(), Sim::new(), 2 * MIB + 512);
    let (local, remote, sent) = (chunk(&sim, len), chunk(&other, len), pattern(len));
    write(&sim, local.span(), &sent);
    let card = sim.domain();
    // SAFETY: the connection is the domain's own, and the chunk outlives the key.
    let loopback =
        unsafe { Loopback::new(remote.span(), card.domain(), &*card.rma(), Access::REMOTE_WRITE) };
    let loopback = loopback.unwrap();
    put(loopback.window(), local.span(), 0).unwrap();
    loopback.window().flush(PATIENTLY).unwrap();
    assert!(read(&other, remote.span()) == sent);
    drop((loopback, local, remote));
    [sim, other].iter().for_each(assert_clean);
}

#[test]
fn atomics_happen_at_once() {
    let sim = Sim::new();
    let remote = chunk(&sim, 256);
    let (_key, window) = expose(&sim, remote.span(), Access::REMOTE_ATOMIC);
    let word = remote.span().part(8, 8).unwrap();
    write(&sim, word, &40_u64.to_ne_bytes());
    // SAFETY: the test owns the word.
    let swap = |expected, new| unsafe { window.compare_swap(8, expected, new, PATIENTLY) };
    assert_eq!([fetch_add(&*window, 8, 2), swap(40, 1), swap(42, 7)], [Ok(40), Ok(42), Ok(42)]);
    assert_eq!(read(&sim, word), 7_u64.to_ne_bytes());
    assert_fails(fetch_add(&*window, 4, 1), "not a multiple of 8");
    assert_fails(fetch_add(&*window, 256, 1), "out of bounds");
}

#[test]
fn a_stale_key_does_not_reach_the_next_owner_of_its_address() {
    let sim = Sim::new();
    let (first, local) = (chunk(&sim, 256), Span::host(&[1; 8]));
    let span = first.span();
    let (key, window) = expose(&sim, span, Access::REMOTE_ALL);
    let packed = key.key().to_vec();
    put(&*window, local, 0).unwrap();
    key.deregister().unwrap();
    drop(first);

    let second = chunk(&sim, 256);
    assert_eq!(second.span(), span);
    let _fresh = expose(&sim, span, Access::REMOTE_ALL);
    assert_fails(window.flush(PATIENTLY), "stale");
    assert_fails(put(&*window, local, 0), "stale");
    assert_fails(fetch_add(&*window, 0, 1), "stale");
    assert_fails(open(&sim.domain(), &packed, span), "stale");
    assert!(holds(&sim, span, Sim::DIRTY));
    assert_clean(&sim);
}

#[test]
fn a_key_gives_only_its_rights() {
    let sim = Sim::new();
    let (remote, local) = (chunk(&sim, 256), chunk(&sim, 256));
    let rights = [Access::REMOTE_WRITE, Access::REMOTE_READ, Access::REMOTE_ATOMIC];
    for access in rights.into_iter().chain([Access::LOCAL]) {
        let (_key, window) = expose(&sim, remote.span(), access);
        let allowed = [
            put(&*window, local.span(), 0).is_ok(),
            get(&*window, local.span(), 0).is_ok(),
            fetch_add(&*window, 0, 0).is_ok(),
        ];
        assert_eq!(allowed, rights.map(|right| right == access), "{access}");
    }
    assert_clean(&sim);
}

#[test]
fn a_key_opens_only_its_span_in_its_own_domain() {
    let sim = Sim::new();
    let (card, chunk) = (sim.domain(), chunk(&sim, 1024));
    let part = |offset, len| chunk.span().part(offset, len).unwrap();
    let (key, window) = expose(&sim, part(256, 256), Access::REMOTE_ALL);
    for outside in [part(255, 2), part(511, 2)] {
        assert!(matches!(open(&card, key.key(), outside), Err(Error::OutOfBounds { .. })));
    }
    assert_fails(put(&*window, part(0, 2), 255), "out of bounds");
    assert_fails(get(&*window, part(0, 2), usize::MAX), "out of bounds");
    let stranger = sim.domain_builder().build().unwrap();
    assert_fails(open(&stranger, key.key(), part(256, 1)), "another domain");
    for garbled in [&[][..], &key.key()[1..], &[0; 16]] {
        assert_fails(open(&card, garbled, part(256, 1)), "invalid key");
    }
}

#[test]
fn a_dropped_window_moves_nothing() {
    let sim = Sim::new();
    let remote = chunk(&sim, 256);
    let (_key, window) = expose(&sim, remote.span(), Access::REMOTE_WRITE);
    put(&*window, Span::host(&[1; 8]), 0).unwrap();
    drop(window);
    assert!(holds(&sim, remote.span(), Sim::DIRTY));
}

#[test]
fn a_transfer_from_released_memory_is_a_violation() {
    let sim = Sim::new();
    let (remote, local) = (chunk(&sim, 256), chunk(&sim, 256));
    let (_key, window) = expose(&sim, remote.span(), Access::REMOTE_WRITE);
    put(&*window, local.span(), 0).unwrap();
    drop(local);
    assert_fails(window.flush(PATIENTLY), "released");
    assert_violations(&sim, &["sim put"]);
}
