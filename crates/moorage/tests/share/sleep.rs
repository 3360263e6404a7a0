//! A shareable pool that is registered too, and sleeps.

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::{Contents, Growth};
use moorage::{Error, Kind, Pool, Result};

use crate::support::*;

fn sleeper() -> Pool {
    // SAFETY: the tests touch only what is on loan.
    unsafe { Pool::builder(host()).suspendable().shareable() }.build().unwrap()
}

fn suspend(pool: &Pool, contents: Contents<'_>) -> Result<usize> {
    // SAFETY: the tests hold no slice, and touch no buffer until the pool has woken.
    unsafe { pool.suspend_unchecked(contents) }
}

#[test]
fn a_mapping_keeps_its_pool_awake() {
    let peer = Peer::start(|link| {
        let import = open(&link.receive()).unwrap();
        link.meet("mapped");
        link.meet("refused");
        assert_eq!(contents(&import), pattern(5000));
    });
    let pool = sleeper();
    let (loan, ticket) = lend(&pool, 5000, ALL);
    peer.link.send(loan.descriptor());
    peer.link.meet("mapped");
    complete(ticket);
    drop(loan);
    let refusal = suspend(&pool, Contents::Discard);
    assert!(matches!(&refusal, Err(Error::CannotSuspend(it)) if it.mappings == 1), "{refusal:?}");
    peer.link.meet("refused");
    peer.finish();
    suspend(&pool, Contents::Discard).unwrap();
}

#[test]
fn a_pool_gives_up_its_blocks_in_sleep_and_shares_again_after() {
    const LEN: usize = 9 * MIB;
    let owner = Peer::start(|link| {
        let (pool, store, stream) =
            (sleeper(), Pool::builder(host()).build().unwrap(), Host::stream());
        let (loan, ticket) = lend(&pool, LEN, ALL);
        link.send(loan.descriptor());
        link.meet("written");
        complete(ticket);
        let buffer = loan.wait().unwrap();
        assert!(shared_bytes() >= LEN);
        suspend(&pool, Contents::Keep { store: &store, stream: &stream }).unwrap();
        assert_eq!(shared_bytes(), 0);
        let refused = buffer.lend(ALL).unwrap_err();
        assert_eq!(refused.cause, Error::Suspended);
        link.meet("asleep");
        link.meet("refused");
        pool.resume().unwrap();
        let (loan, ticket) = refused.value.lend(ALL).unwrap();
        link.send(loan.descriptor());
        link.meet("read");
        complete(ticket);
    });
    let old = owner.link.receive();
    open(&old).unwrap().write(0, b"kept").unwrap();
    owner.link.meet("written");
    owner.link.meet("asleep");
    assert_fails(open(&old), "its loan has ended");
    owner.link.meet("refused");
    let new = owner.link.receive();
    assert!(new.address() == old.address() && new.generation() != old.generation());
    assert_fails(open(&old), "its loan has ended");
    let bytes = contents(&open(&new).unwrap());
    assert!(&bytes[..4] == b"kept" && bytes[4..] == pattern(LEN)[4..]);
    owner.link.meet("read");
    owner.finish();
}

#[test]
fn registered_device_pages_are_shared_before_and_after_a_sleep() {
    const LEN: usize = 5 * MIB;
    let gpu = Sim::new();
    let (source, stream) = (gpu.source(Kind::Device).unwrap(), gpu.stream().unwrap());
    let builder = Pool::builder(source.clone()).growth(Growth::Pages).suspendable();
    // SAFETY: nobody opens the domain's key, and the imports stay within the loan.
    let pool = unsafe { builder.expose(gpu.domain().domain(), ALL).shareable() }.build().unwrap();
    let store = Pool::builder(gpu.source(Kind::Pinned).unwrap()).build().unwrap();
    let mut buffer = pool.alloc(LEN).unwrap();
    buffer.upload(0, &pattern(LEN), &stream).unwrap();
    for _ in 0..2 {
        let (loan, ticket) = buffer.lend(ALL).unwrap();
        assert_eq!(loan.descriptor().domains().len(), 2);
        let mut bytes = vec![0; LEN];
        open_on(loan.descriptor(), &source).unwrap().download(0, &mut bytes, &stream).unwrap();
        assert!(bytes == pattern(LEN));
        complete(ticket);
        buffer = loan.wait().unwrap();
        pool.suspend(Contents::Keep { store: &store, stream: &stream }).unwrap();
        assert_eq!((gpu.device_bytes(), gpu.registrations()), (0, 0));
        pool.resume().unwrap();
    }
    assert_eq!(gpu.violations(), [""; 0]);
}
