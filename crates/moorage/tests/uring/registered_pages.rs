//! Fixed reads into a pool of pages that grows, shrinks and sleeps.

use io_uring::IoUring;
use moorage::backend::uring::FixedBuffer;
use moorage::{Buffer, Pool};

use crate::fixed_read::fixed_read;
use crate::ring_with;
use crate::sleep::{elastic, while_asleep};

const MIB: usize = 1 << 20;

fn ring_and_pool(slots: usize) -> (IoUring, Pool) {
    let (ring, domain) = ring_with(slots);
    (ring, elastic().require(domain).build().unwrap())
}

/// Reads into both ends of a buffer, and finds the bytes there.
#[track_caller]
fn assert_lands(ring: &mut IoUring, buffer: &Buffer, bytes: &[u8]) {
    let slot = buffer.handle::<FixedBuffer>().unwrap().index();
    for offset in [0, buffer.len() - bytes.len()] {
        // SAFETY: no slice is alive.
        unsafe { fixed_read(ring, slot, buffer.address().offset(offset), bytes) }.unwrap();
        assert_eq!(&buffer.as_slice().unwrap()[offset..][..bytes.len()], bytes);
    }
}

#[test]
#[ignore = "needs io_uring"]
fn reads_land_in_pages_that_were_given_back_and_committed_again() {
    let (mut ring, pool) = ring_and_pool(16);
    // This slot is taken before the pool grows, so that it covers none of the pages that go.
    let kept = pool.alloc(1000).unwrap();
    assert_lands(&mut ring, &kept, b"kept");
    let first = pool.alloc(3 * MIB).unwrap();
    assert_lands(&mut ring, &first, b"first");
    let address = first.address();
    drop(first);
    assert!(pool.trim().unwrap() >= 2 * MIB);

    let next = pool.alloc(3 * MIB).unwrap();
    assert_eq!(next.address(), address);
    assert_lands(&mut ring, &next, b"again");
    assert_lands(&mut ring, &kept, b"more");
}

#[test]
#[ignore = "needs io_uring"]
fn reads_land_after_a_sleep_that_needs_no_second_slot() {
    let (mut ring, pool) = ring_and_pool(1);
    let buffer = pool.alloc(3 * MIB).unwrap();
    for bytes in [b"one", b"two", b"six"] {
        assert_lands(&mut ring, &buffer, bytes);
        let old = buffer.handle::<FixedBuffer>().unwrap();
        // SAFETY: no slice is alive, and the slot is empty during the sleep.
        unsafe {
            while_asleep(&pool, || {
                let refusal = fixed_read(&mut ring, old.index(), buffer.address(), b"bad");
                assert_eq!(refusal.unwrap_err().raw_os_error(), Some(libc::EFAULT));
            });
        }
        assert_eq!(&buffer.as_slice().unwrap()[..3], bytes);
    }
}

#[test]
#[ignore = "needs io_uring, and 128 MiB of locked memory"]
fn a_full_table_is_exhaustion_and_idle_slots_are_taken_back() {
    let (mut ring, pool) = ring_and_pool(2);
    let used = |ring: &mut IoUring, len| {
        pool.alloc(len).inspect(|buffer| assert_lands(ring, buffer, b"used"))
    };
    let held: Vec<_> = std::iter::from_fn(|| used(&mut ring, 5 * MIB).ok()).take(20).collect();
    assert!(held.len() >= 2);
    let error = used(&mut ring, 5 * MIB).unwrap_err();
    assert!(error.is_exhaustion() && error.to_string().contains("slots"), "{error}");
    held.iter().for_each(|buffer| assert_lands(&mut ring, buffer, b"held"));
    drop(held);
    (1..8).for_each(|round| drop(used(&mut ring, round * 9 * MIB).unwrap()));
}

#[test]
#[ignore = "needs io_uring, and 2 GiB of locked memory"]
fn a_buffer_near_the_longest_registration_lies_in_one_slot() {
    let (mut ring, pool) = ring_and_pool(16);
    let before = pool.alloc(3 * MIB + 1).unwrap();
    for len in [1024 * MIB - 4096, 1024 * MIB] {
        assert_lands(&mut ring, &pool.alloc(len).unwrap(), b"long");
    }
    assert_lands(&mut ring, &before, b"short");
    let error = pool.alloc(1024 * MIB + 1).unwrap_err();
    assert!(error.to_string().contains("uring"), "{error}");
}
