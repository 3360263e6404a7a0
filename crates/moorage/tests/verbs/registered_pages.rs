//! The keys of a pool of pages, before and after a trim or a sleep.

use moorage::backend::verbs::{MemoryRegion, Verbs};
use moorage::{Access, Buffer, Pool};

use crate::process::{alone, limit_locked_memory};
use crate::queue_pair::REFUSED;
use crate::sleep::{elastic, while_asleep};
use crate::{peer, target};

const MIB: usize = 1 << 20;

fn exposed_pool(verbs: &Verbs) -> Pool {
    // SAFETY: peers write only while no slice is alive, and to buffers that the test keeps.
    unsafe { elastic().expose(verbs.domain(), Access::REMOTE_WRITE) }.build().unwrap()
}

fn target_of(buffer: &Buffer) -> (u64, u32) {
    target(&buffer.describe(Access::REMOTE_WRITE).unwrap())
}

/// Writes to both ends of a buffer with `key`, and finds the bytes there.
#[track_caller]
fn assert_lands(verbs: &Verbs, buffer: &Buffer, key: u32, bytes: &[u8]) {
    for offset in [0, buffer.len() - bytes.len()] {
        assert_eq!(peer(verbs).write(buffer.address().offset(offset).0 as u64, key, bytes), Ok(()));
        assert_eq!(&buffer.as_slice().unwrap()[offset..][..bytes.len()], bytes);
    }
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_key_from_before_a_trim_is_refused() {
    let verbs = Verbs::open().unwrap();
    let pool = exposed_pool(&verbs);
    let (loan, ticket) = pool.alloc(2 * MIB).unwrap().lend(Access::REMOTE_WRITE).unwrap();
    let (_, lent_key) = target(loan.descriptor());
    let first = pool.alloc(6 * MIB).unwrap();
    let (address, old) = target_of(&first);
    assert_lands(&verbs, &first, old, b"soon");
    drop(first);
    assert_eq!(pool.trim(), Ok(6 * MIB));
    assert_eq!(peer(&verbs).write(address, old, b"late"), Err(REFUSED));

    let next = pool.alloc(6 * MIB).unwrap();
    let (same_address, new) = target_of(&next);
    assert_eq!(same_address, address);
    assert_lands(&verbs, &next, new, b"live");
    assert_eq!(peer(&verbs).write(address, old, b"late"), Err(REFUSED));
    assert_eq!(&next.as_slice().unwrap()[..4], b"live");

    assert_eq!(peer(&verbs).write(loan.span().address.0 as u64, lent_key, b"lent"), Ok(()));
    // SAFETY: the write has completed.
    unsafe { ticket.complete() };
    assert_eq!(&loan.wait().unwrap().as_slice().unwrap()[..4], b"lent");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_key_from_before_a_sleep_is_refused_and_its_handle_stays_an_object() {
    let verbs = Verbs::open().unwrap();
    let pool = exposed_pool(&verbs);
    let buffer = pool.alloc(5 * MIB).unwrap();
    let (address, old) = (buffer.address().0 as u64, buffer.handle::<MemoryRegion>().unwrap());
    assert_lands(&verbs, &buffer, old.rkey(), b"soon");
    let assert_refused = || {
        assert_eq!(peer(&verbs).write(address, old.rkey(), b"late"), Err(REFUSED));
        assert!(old.as_raw().is_null());
    };
    // SAFETY: no slice is alive.
    unsafe { while_asleep(&pool, assert_refused) };
    assert_refused();
    assert_eq!(&buffer.as_slice().unwrap()[..4], b"soon");

    let (_, new) = target_of(&buffer);
    assert_eq!(buffer.handle::<MemoryRegion>().unwrap().rkey(), new);
    assert_lands(&verbs, &buffer, new, b"live");
}

#[test]
#[ignore = "needs Soft-RoCE"]
fn a_pool_at_the_limit_on_locked_memory_refuses_and_recovers() {
    alone(|| {
        // A card serves only the credentials that opened it.
        limit_locked_memory(24 * MIB);
        let pool = exposed_pool(&Verbs::open().unwrap());
        let with_key = || pool.alloc(3 * MIB).inspect(|buffer| _ = target_of(buffer));
        let held: Vec<_> = std::iter::from_fn(|| with_key().ok()).take(9).collect();
        assert!((4..=8).contains(&held.len()), "{} buffers, {:?}", held.len(), pool.stats());
        let error = with_key().unwrap_err();
        assert!(error.is_exhaustion() && error.to_string().contains("RLIMIT_MEMLOCK"), "{error}");
        drop(held);
        pool.alloc(20 * MIB).unwrap();
    });
}
