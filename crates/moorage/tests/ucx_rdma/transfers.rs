//! Who moves the bytes: the card from registered memory, and the CPU from the rest.

use std::time::Instant;
use std::{slice, thread};

use moorage::Access;
use moorage::backend::ucx::Ucx;
use moorage::memory::Span;

use crate::support::*;

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn a_put_from_registered_memory_is_zero_copy() {
    isolated(CARD, || {
        let pair = Pair::new(LEN);
        let ones = pages_of(1, LEN, None);
        // SAFETY: the pages are never unmapped, and the card writes the last byte at most once.
        unsafe {
            let registration = pair.ucx.domain().register(ones, Access::LOCAL).unwrap();
            pair.window.put(ones, 0).unwrap();
            // Copies would stop once UCX's send buffers were full, since nobody makes progress.
            let (last, start) = (pair.memory.span.address.offset(LEN - 1), Instant::now());
            while last.as_ptr::<u8>().read_volatile() != 1 {
                assert!(start.elapsed() < LONG, "the put waits for the CPU");
                thread::sleep(SHORT);
            }
            pair.window.flush(LONG).unwrap();
            registration.deregister().unwrap();
        }
        assert!(pair.memory.bytes() == vec![1; LEN]);
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn the_card_reads_the_pages_that_were_registered() {
    isolated(CARD, || {
        let pair = Pair::new(MIB);
        let span = pages_of(1, 2 * MIB, None);
        let (inner, sent) = (span.part(4096, 4096).unwrap(), span.part(MIB, MIB).unwrap());
        // SAFETY: the addresses stay mapped, and nothing refers to the pages that are replaced.
        unsafe {
            // None of the nearest registrations is the one that holds the put.
            let spans = [span].into_iter().chain([inner; 40]);
            let keys: Vec<_> =
                spans.map(|it| pair.ucx.domain().register(it, Access::LOCAL)).collect();
            pages_of(2, span.len, Some(span.address));
            pair.window.put(sent, 0).unwrap();
            pair.window.flush(LONG).unwrap();
            keys.into_iter().for_each(|key| key.unwrap().deregister().unwrap());
        }
        assert!(pair.memory.bytes() == vec![if is_oldest_ucx() { 2 } else { 1 }; MIB]);
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn unregistered_memory_may_be_read_only_and_is_never_pinned() {
    isolated(CARD, || {
        give_up_exemption();
        let (pair, data) = (Pair::new(2 * MIB), pattern(2 * MIB));
        let (source, back) = (read_only(&data), pages_of(0, data.len(), None));
        let round_trip = |len| {
            let (source, back): (Span, Span) =
                (source.part(0, len).unwrap(), back.part(0, len).unwrap());
            // SAFETY: the pages are never unmapped, and are read only after the flush.
            unsafe {
                pair.window.put(source, 0).unwrap();
                pair.window.flush(LONG).unwrap();
                pair.window.get(back, 0).unwrap();
                pair.window.flush(LONG).unwrap();
                assert!(slice::from_raw_parts(back.address.as_ptr::<u8>(), len) == &data[..len]);
            }
        };
        [1, 1000, 70_001, MIB].into_iter().for_each(round_trip);
        limit_pinning(0);
        round_trip(2 * MIB);
    });
}

#[test]
#[ignore = "needs UCX and Soft-RoCE"]
fn the_first_put_on_an_established_connection_does_not_wait_for_its_target() {
    isolated(CARD, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let memory = Exposed::new(&owner, Backing::Registered, 4096);
        // SAFETY: the address is a worker's.
        let rma = unsafe { ucx.connect(&owner.address()) }.unwrap();
        serving(&owner, || rma.establish(LONG)).unwrap();
        write(&*memory.open(&*rma), b"here").unwrap();
        assert_eq!(memory.bytes()[..4], *b"here");
    });
}
