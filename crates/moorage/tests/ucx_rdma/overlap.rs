//! Registrations of the same addresses, at once or one after another.

use moorage::memory::{RemoteAddress, Span};
use moorage::region::Registration;
use moorage::{Access, Error, Result};
use rustix::mm::{Advice, madvise};

use crate::support::*;

/// Call it only with spans of [`pages_of`].
fn expose(pair: &Pair, span: Span) -> Result<Box<dyn Registration>> {
    // SAFETY: the pages are never unmapped, and are read only between transfers.
    unsafe { pair.owner.domain().register(span, Access::REMOTE_ALL) }
}

/// Writes to the start of `span`, and gives what the owner then finds there.
fn write_with(pair: &Pair, key: &[u8], span: Span, bytes: &'static [u8; 4]) -> Result<[u8; 4]> {
    // SAFETY: the key is or was of these pages, which are never unmapped.
    unsafe {
        write(&*pair.rma.open(key, RemoteAddress(span.address.0 as u64), span.len)?, bytes)?;
        Ok(span.address.as_ptr::<[u8; 4]>().read_volatile())
    }
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn overlapping_keys_pin_and_end_apart() {
    isolated_with_output(CARD, || {
        let (pair, span) = (Pair::new(4096), pages_of(0, 3 * MIB, None));
        assert!(pair.owner.domain().allows_overlap());
        let part = |start, len| span.part(start * MIB, len * MIB).unwrap();
        let before = pinned();
        let [front, back] = [part(0, 2), part(1, 2)].map(|it| expose(&pair, it).unwrap());
        assert_eq!(pinned() - before, 4 * MIB);
        front.revoke().unwrap();
        assert_eq!(pinned() - before, 2 * MIB);
        assert_eq!(write_with(&pair, back.key(), part(1, 1), b"live"), Ok(*b"live"));
        assert!(write_with(&pair, front.key(), part(1, 1), b"dead").is_err());
        back.deregister().unwrap();
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn overlapping_keys_count_twice_against_the_limit() {
    isolated_with_output(CARD, || {
        give_up_exemption();
        let (pair, span) = (Pair::new(4096), pages_of(0, 4 * MIB, None));
        let limit = limit_pinning(6 * MIB);
        let first = expose(&pair, span).unwrap();
        let error = expose(&pair, span).unwrap_err();
        assert_eq!(error, Error::LockedMemoryLimit { requested: span.len, limit });
        first.deregister().unwrap();
        expose(&pair, span).unwrap().deregister().unwrap();
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn ending_a_key_waits_for_a_put_whose_bytes_have_another() {
    isolated(CARD, || {
        let (pair, ones) = (Pair::new(LEN), pages_of(1, LEN, None));
        // SAFETY: the pages are never unmapped.
        unsafe {
            let first = pair.ucx.domain().register(ones, Access::LOCAL).unwrap();
            pair.window.put(ones, 0).unwrap();
            let second = pair.ucx.domain().register(ones, Access::LOCAL).unwrap();
            first.deregister().unwrap();
            pair.window.flush(LONG).unwrap();
            second.deregister().unwrap();
        }
        assert!(pair.memory.bytes() == vec![1; LEN]);
    });
}

/// UCX's hooks do not see a system call that bypasses libc, as the host's sources do.
#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_cache_of_ucx_keeps_no_pages_that_were_given_back() {
    isolated(CACHING_CARD, || {
        let (pair, span) = (Pair::new(4096), pages_of(0, 4 * MIB, None));
        for bytes in [b"once", b"more"] {
            let key = expose(&pair, span).unwrap();
            assert_eq!(write_with(&pair, key.key(), span, bytes), Ok(*bytes));
            let before = pinned();
            key.deregister().unwrap();
            // The cache keeps one spare page of Moorage's.
            assert!(before - pinned() >= span.len - 4096);
            // SAFETY: nothing refers to the pages.
            unsafe { madvise(span.address.as_ptr(), span.len, Advice::LinuxDontNeed) }.unwrap();
        }
    });
}
