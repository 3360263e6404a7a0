//! Tickets that a peer owes, and getting their memory back.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::thread;

use moorage::stream::Debts;
use moorage::{Batch, Error, Fence, Kind, Peer, Result, Ticket};

use crate::rig::*;
use crate::support::*;

fn recall(peer: &Peer) -> usize {
    // SAFETY: no test sends a descriptor anywhere.
    unsafe { peer.recall() }
}

fn answer(peer: &Peer, number: u64) -> bool {
    // SAFETY: as in `recall`.
    unsafe { peer.complete(number) }
}

#[test]
fn no_block_is_lost_with_a_hundred_peers() -> Result<()> {
    let rig = Rig::new();
    let pool = rig.blocks(Kind::Device, 16).quota(48).build()?;
    for _ in 0..100 {
        let (peer, mut blocks) = (Peer::new(), take(&pool, 48));
        let (single, frozen) = (blocks.remove(0).lend(WRITE)?, blocks.remove(0).freeze());
        let tickets = [single.1, frozen.lend()?.1, Batch::new().write(&mut blocks).lend(WRITE)?.1];
        tickets.iter().try_for_each(|ticket| peer.owes(ticket).map(drop))?;
        let [_kept, dropped @ ..] = tickets;
        drop((dropped, single.0, frozen, blocks));
        let Debts { tickets, left_to_peer, bytes, oldest, .. } = peer.debts();
        assert_eq!((tickets, left_to_peer, bytes, oldest.is_some()), (3, 2, 48 * BLOCK, true));
        assert!(pool.try_acquire()?.is_none());
        assert_eq!((recall(&peer), peer.debts()), (3, Debts::default()));
    }
    drop(pool);
    assert_all_released(&rig.sim);
    Ok(())
}

#[test]
fn a_late_answer_ends_the_ticket_of_a_cancelled_request_and_no_other() -> Result<()> {
    let peer = Peer::new();
    let [(cancelled, late), (held, later)] = [(); 2].map(|()| Ticket::new());
    let numbers = [peer.owes(&cancelled)?, peer.owes(&held)?];
    drop(cancelled);
    assert_eq!((late.poll(), answer(&peer, 99)), (Ok(false), false));
    assert!(answer(&peer, numbers[0]) && !answer(&peer, numbers[0]));
    assert_eq!((late.poll(), later.poll()), (Ok(true), Ok(false)));
    complete(held);
    assert_eq!((later.poll(), peer.debts().tickets), (Ok(true), 0));
    assert!(!answer(&peer, numbers[1]));
    Ok(())
}

#[test]
fn a_recalled_loan_does_not_pass_for_one_whose_bytes_arrived() -> Result<()> {
    let (rig, peer, task) = (Rig::new(), Peer::new(), Task::new());
    let pool = rig.blocks(Kind::Pinned, 4).quota(4).build()?;
    let (mut written, read) = (take(&pool, 1), take(&pool, 1));
    let (writing, first) = Batch::new().write(&mut written).lend(WRITE)?;
    let (reading, second) = Batch::new().read(&read).lend(READ)?;
    let ((one_write, third), (one_read, fourth)) =
        (pool.acquire()?.lend(WRITE)?, pool.acquire()?.lend(READ)?);
    [&first, &second, &third, &fourth].iter().try_for_each(|it| peer.owes(it).map(drop))?;
    let one_read = one_read.take_back().unwrap_err().value;
    let mut writing = writing.into_future();
    assert!(task.poll(&mut writing).is_pending());
    assert!(recall(&peer) == 4 && task.was_woken());
    // Completing it afterwards changes nothing.
    complete(first);
    assert_eq!(
        (task.run(writing), reading.detach().wait()),
        (Err(Error::Recalled), Err(Error::Recalled))
    );
    assert_eq!(one_write.poll(), Err(Error::Recalled));
    assert_eq!(task.run(one_write.into_future()).unwrap_err(), Error::Recalled);
    assert_eq!(task.run(Box::pin(one_read.wait_async())), Err(Error::Recalled));
    assert!(one_read.take_back().is_ok() && written[0].try_as_mut_slice().is_ok());
    assert_eq!(take(&pool, 2).len(), 2);
    Ok(())
}

#[test]
fn a_ticket_is_abandoned_only_once_both_it_and_its_peer_are_dropped() -> Result<()> {
    for peer_goes_first in [false, true] {
        let (peer, (ticket, fence)) = (Peer::new(), Ticket::new());
        peer.owes(&ticket)?;
        assert_fails(Peer::new().owes(&ticket), "a peer owes it already");
        let mut owners: Vec<Box<dyn Send>> = vec![Box::new(peer), Box::new(ticket)];
        owners.remove(usize::from(!peer_goes_first));
        assert_eq!(fence.poll(), Ok(false));
        drop(owners);
        assert_eq!(fence.poll(), Err(Error::Abandoned));
    }
    Ok(())
}

#[test]
fn a_recall_misses_no_ticket_that_is_handed_over_or_dropped_meanwhile() {
    for _ in 0..50 {
        let peer = Peer::new();
        let lend = || {
            let (ticket, fence) = Ticket::new();
            assert!(matches!(peer.owes(&ticket), Ok(_) | Err(Error::Recalled)));
            fence
        };
        let fences = thread::scope(|scope| {
            let lender = scope.spawn(|| (0..200).map(|_| lend()).collect::<Vec<_>>());
            eventually(|| peer.debts().tickets > 0);
            recall(&peer);
            lender.join().unwrap()
        });
        assert_eq!(peer.owes(&Ticket::new().0), Err(Error::Recalled));
        assert!(fences.iter().chain([&lend()]).all(|fence| fence.poll() == Ok(true)));
    }
}

#[test]
fn a_recall_ends_all_its_tickets_before_it_wakes_a_task() -> Result<()> {
    struct Looking(Vec<Fence>, AtomicUsize);

    impl Wake for Looking {
        fn wake(self: Arc<Self>) {
            self.1.fetch_add(self.0.iter().filter(|it| it.poll() == Ok(true)).count(), SeqCst);
        }
    }

    let (peer, (tickets, fences)): (_, (Vec<_>, _)) =
        (Peer::new(), (0..3).map(|_| Ticket::new()).unzip());
    tickets.iter().try_for_each(|ticket| peer.owes(ticket).map(drop))?;
    let task = Arc::new(Looking(fences, AtomicUsize::new(0)));
    let (waker, mut first) = (Waker::from(Arc::clone(&task)), task.0[0].clone().into_future());
    assert!(Pin::new(&mut first).poll(&mut Context::from_waker(&waker)).is_pending());
    recall(&peer);
    assert_eq!(task.1.load(SeqCst), 3);
    Ok(())
}

#[test]
fn an_answer_from_an_old_connection_ends_no_loan_of_a_new_one() -> Result<()> {
    let [(old, (first, _)), (new, (second, fence))] =
        [(); 2].map(|()| (Peer::new(), moorage::Ticket::new()));
    let (stale, _) = (old.owes(&first)?, new.owes(&second)?);
    // SAFETY: the tickets hold no memory.
    assert!(!unsafe { new.complete(stale) });
    assert_eq!(fence.poll(), Ok(false));
    Ok(())
}
