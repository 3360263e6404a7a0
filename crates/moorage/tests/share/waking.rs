//! A task that is woken for one shared loan finds the others that ended with it.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};

use moorage::pool::RangeLending;
use moorage::{Fence, Ticket};

use crate::support::*;

/// Notes whether all its fences had passed when it was first woken.
struct Witness(Vec<Fence>, OnceLock<bool>);

impl Wake for Witness {
    fn wake(self: Arc<Self>) {
        self.1.get_or_init(|| self.0.iter().all(|fence| fence.poll() == Ok(true)));
    }
}

fn assert_pass_together(fences: Vec<Fence>, end: impl FnOnce()) {
    let mut futures: Vec<_> = fences.iter().map(IntoFuture::into_future).collect();
    let witness = Arc::new(Witness(fences, OnceLock::new()));
    let waker = Waker::from(Arc::clone(&witness));
    for future in &mut futures {
        assert!(Pin::new(future).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    end();
    assert_eq!(witness.1.get(), Some(&true));
}

/// A ticket, and the fences at which the loans of its ranges end.
fn lend_ranges(pool: &moorage::Pool, count: usize) -> (Ticket, Vec<Fence>) {
    let mut lending = RangeLending::new(64 * count);
    // SAFETY: the descriptors go unused.
    let add = |_| unsafe { lending.add(&pool.alloc(64).unwrap(), 0, 64, ALL) }.unwrap().1;
    let fences = (0..count).map(add).collect();
    (lending.begin().0, fences)
}

#[test]
fn a_recall_ends_every_shared_loan_before_it_wakes_a_task() {
    let (pool, peer) = (host_pool(), moorage::Peer::new());
    let owe = |(ticket, fences)| peer.owes(&ticket).map(|_| fences).unwrap();
    let fences = [(); 2].map(|()| owe(lend_ranges(&pool, 1))).concat();
    // SAFETY: nobody was told of the loans.
    assert_pass_together(fences, || _ = unsafe { peer.recall() });
}

#[test]
fn a_ticket_ends_all_its_shared_ranges_before_it_wakes_a_task() {
    let pool = host_pool();
    let (ticket, fences) = lend_ranges(&pool, 2);
    assert_pass_together(fences, || complete(ticket));
}
