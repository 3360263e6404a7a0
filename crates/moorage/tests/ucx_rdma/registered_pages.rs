//! The keys of a pool of pages, before and after a trim or a sleep.

use moorage::{Access, Buffer, Descriptor, Error, Pool, Result};

use crate::sleep::{elastic, while_asleep};
use crate::support::*;

fn exposed_pool(pair: &Pair) -> Pool {
    // SAFETY: the peer writes only while no slice is alive, and to buffers that the test keeps.
    unsafe { elastic().expose(pair.owner.domain(), Access::REMOTE_WRITE) }.build().unwrap()
}

fn describe(buffer: &Buffer) -> Descriptor {
    buffer.describe(Access::REMOTE_WRITE).unwrap()
}

/// Writes to the start of what `descriptor` names. The owner helps to replace a failed endpoint.
fn write_to(pair: &Pair, descriptor: &Descriptor, bytes: &'static [u8]) -> Result<()> {
    // SAFETY: the key is of a buffer that the test keeps, or else the card refuses it.
    serving(&pair.owner, || write(&*unsafe { descriptor.open(&*pair.rma) }?, bytes))
}

/// A write with `old` must fail, and one with the buffer's own key must land.
#[track_caller]
fn assert_only_the_new_key_works(pair: &Pair, old: &Descriptor, buffer: &Buffer) {
    write_to(pair, &describe(buffer), b"live").unwrap();
    assert!(matches!(write_to(pair, old, b"dead"), Err(Error::Driver { .. })));
    assert_eq!(&buffer.as_slice().unwrap()[..4], b"live");
}

fn a_trim_ends_a_key(settings: Settings) {
    isolated_with_output(settings, || {
        let pair = Pair::new(4096);
        let pool = exposed_pool(&pair);
        // This key is taken before the pool grows, so that it covers none of the pages that go.
        let kept = pool.alloc(2 * MIB).unwrap();
        let (kept_key, first) = (describe(&kept), pool.alloc(6 * MIB).unwrap());
        let old = describe(&first);
        write_to(&pair, &old, b"soon").unwrap();
        let before = pinned();
        drop(first);
        pool.trim().unwrap();
        let (after, stats) = (pinned(), pool.stats());
        assert!(
            before - after >= 5 * MIB,
            "{before} bytes were pinned, and {after} are: {stats:?}"
        );
        assert!(!pool.is_current(&old));
        write_to(&pair, &kept_key, b"kept").unwrap();
        assert_eq!(&kept.as_slice().unwrap()[..4], b"kept");
        assert_only_the_new_key_works(&pair, &old, &pool.alloc(6 * MIB).unwrap());
    });
}

fn a_sleep_ends_a_key(settings: Settings) {
    isolated_with_output(settings, || {
        let pair = Pair::new(4096);
        let pool = exposed_pool(&pair);
        let buffer = pool.alloc(6 * MIB).unwrap();
        let old = describe(&buffer);
        write_to(&pair, &old, b"soon").unwrap();
        let before = pinned();
        // SAFETY: no slice is alive.
        unsafe { while_asleep(&pool, || assert!(before - pinned() >= 5 * MIB)) };
        assert_eq!(&buffer.as_slice().unwrap()[..4], b"soon");
        assert_only_the_new_key_works(&pair, &old, &buffer);
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_key_from_before_a_trim_is_refused() {
    a_trim_ends_a_key(CARD);
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_key_from_before_a_trim_is_refused_despite_a_cache() {
    a_trim_ends_a_key(CACHING_CARD);
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_key_from_before_a_sleep_is_refused() {
    a_sleep_ends_a_key(CARD);
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_key_from_before_a_sleep_is_refused_despite_a_cache() {
    a_sleep_ends_a_key(CACHING_CARD);
}
