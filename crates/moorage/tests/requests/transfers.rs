//! Transfers of lists: the simulator's own, and the default that goes through windows.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Poll;
use std::time::{Duration, Instant};

use moorage::backend::shm::Shm;
use moorage::backend::sim::{Call, Sim, SimDomain};
use moorage::memory::{RemoteAddress, Span};
use moorage::pool::{Growth, Request};
use moorage::region::{Completion, Direction, Rma, Transfer, Window};
use moorage::{Access, Batch, Buffer, Error, Fence, ListDescriptor, Pool, Result, Ticket};

use crate::support::*;

const BLOCK: usize = 4 * KIB;

/// A peer's six blocks, which hold 1 to 6 and lie under two keys in turn, and six of ours that hold 0.
struct Blocks {
    sim: Sim,
    card: SimDomain,
    list: ListDescriptor,
    theirs: Vec<Buffer>,
    ours: Vec<Buffer>,
}

impl Blocks {
    fn new() -> Self {
        let (sim, access) = (Sim::new(), Access::REMOTE_READ | Access::REMOTE_WRITE);
        let (card, stream) = (sim.domain(), sim.stream().unwrap());
        // SAFETY: the only peer is the test, which makes no reference into the memory.
        let exposed = || unsafe { on_device(&sim, Growth::Segments).expose(card.domain(), access) };
        let pools = [(); 2].map(|()| exposed().build().unwrap());
        let block = |at: usize, byte| filled(&pools[at % 2], BLOCK, byte, &stream);
        let theirs: Vec<_> = (0..6).map(|at| block(at, at as u8 + 1)).collect();
        let ours = (0..6).map(|at| block(at, 0)).collect();
        stream.synchronize().unwrap();
        let descriptors: Vec<_> = theirs.iter().map(|it| it.describe(access).unwrap()).collect();
        let list = ListDescriptor::from_descriptors(access, &descriptors).unwrap();
        Self { sim, card, list, theirs, ours }
    }

    /// Moves `list` to or from our first blocks. Also gives the fence of the transfer's ticket.
    fn start(
        &self,
        list: &ListDescriptor,
        direction: Direction,
        rma: &dyn Rma,
    ) -> (Result<Transfer>, Fence) {
        let spans: Vec<_> = self.ours.iter().take(list.len()).map(Buffer::span).collect();
        let (ticket, fence) = Ticket::new();
        // SAFETY: each test keeps the blocks for as long as their bytes can move.
        (unsafe { list.transfer(direction, &spans, rma, ticket) }, fence)
    }

    fn get(&self, rma: &dyn Rma) -> (Transfer, Fence) {
        let (transfer, fence) = self.start(&self.list, Direction::Get, rma);
        (transfer.unwrap(), fence)
    }

    /// How many of our blocks have their peer's bytes.
    fn arrived(&self) -> usize {
        self.ours.iter().zip(1..).filter(|&(block, byte)| holds(&self.sim, block, byte)).count()
    }

    /// The card as a transport that has only windows.
    fn windows(&self) -> Plain<Arc<dyn Rma>> {
        Plain { inner: self.card.rma(), link: Arc::default() }
    }
}

#[derive(Debug, Default)]
struct Link {
    /// While this is set, flushes time out.
    is_slow: AtomicBool,
}

/// A transport, or one of its windows, that leaves lists to the default.
#[derive(Debug)]
struct Plain<T> {
    inner: T,
    link: Arc<Link>,
}

impl<T> Plain<T> {
    fn slowed(self) -> Self {
        self.link.is_slow.store(true, SeqCst);
        self
    }

    fn speed_up(&self) {
        self.link.is_slow.store(false, SeqCst);
    }
}

// SAFETY: its windows are the simulator's.
unsafe impl Rma for Plain<Arc<dyn Rma>> {
    fn domain_name(&self) -> &str {
        self.inner.domain_name()
    }

    unsafe fn open(&self, key: &[u8], at: RemoteAddress, len: usize) -> Result<Box<dyn Window>> {
        // SAFETY: the caller's promise.
        let inner = unsafe { self.inner.open(key, at, len) }?;
        Ok(Box::new(Plain { inner, link: Arc::clone(&self.link) }))
    }
}

// SAFETY: each call is passed on, or fails.
unsafe impl Window for Plain<Box<dyn Window>> {
    unsafe fn put(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.put(local, offset) }
    }

    unsafe fn get(&self, local: Span, offset: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.inner.get(local, offset) }
    }

    unsafe fn fetch_add(&self, _: usize, _: u64, _: Duration) -> Result<u64> {
        unreachable!("a list has no atomic operations")
    }

    unsafe fn compare_swap(&self, _: usize, _: u64, _: u64, _: Duration) -> Result<u64> {
        unreachable!("a list has no atomic operations")
    }

    fn flush(&self, timeout: Duration) -> Result<()> {
        if self.link.is_slow.load(SeqCst) {
            return Err(Error::Timeout { what: "a slow link", after: timeout });
        }
        self.inner.flush(timeout)
    }
}

fn with_each_transport(check: impl Fn(&Blocks, &dyn Rma)) {
    let (first, second) = (Blocks::new(), Blocks::new());
    check(&first, &*first.card.rma());
    check(&second, &second.windows());
    assert_clean(&first.sim);
    assert_clean(&second.sim);
}

#[test]
fn a_get_opens_each_key_once() {
    with_each_transport(|blocks, rma| {
        let (transfer, fence) = blocks.get(rma);
        assert_eq!((transfer.poll(), fence.poll(), blocks.arrived()), (Ok(true), Ok(true), 6));
        assert_eq!([Call::Open, Call::Get].map(|call| blocks.sim.calls().of(call)), [2, 6]);
        assert_eq!(transfer.wait_timeout(Duration::ZERO), Ok(()));
    });
}

#[test]
fn a_put_reaches_only_the_entries_of_its_list() {
    with_each_transport(|blocks, rma| {
        let (transfer, _) = blocks.start(&blocks.list.select([4, 0]).unwrap(), Direction::Put, rma);
        Task::new().run(transfer.unwrap()).unwrap();
        let mut expected = blocks.theirs.iter().zip([0, 2, 3, 4, 0, 6]);
        assert!(expected.all(|(block, byte)| holds(&blocks.sim, block, byte)));
    });
}

#[test]
fn shared_memory_has_moved_a_batch_when_the_call_returns() -> Result<()> {
    let access = Access::REMOTE_READ;
    // SAFETY: the only peer is the test, which only reads.
    let pool = unsafe { Pool::builder(Shm::source()).expose(Shm::domain(), access) }.build()?;
    // The empty buffers have no keys, and differ in their addresses.
    let shapes = [(5000, 256), (0, 256), (40 * MIB, 256), (0, 4096), (1, 256)];
    let buffers = || {
        shapes
            .map(|(len, alignment)| pool.alloc_with(Request::new(len).aligned(alignment)).unwrap())
    };
    let mut theirs = buffers();
    theirs.iter_mut().zip(1..).for_each(|(it, byte)| it.as_mut_slice().unwrap().fill(byte));
    let singles = theirs.each_ref().map(|it| it.describe(access).unwrap());
    assert_ne!(singles[1].address(), singles[3].address());
    let (loan, ticket) = Batch::new().read(&theirs).lend(access)?;
    for list in [loan.descriptor(), &ListDescriptor::from_descriptors(access, &singles)?] {
        let (received, mut ours) = (ListDescriptor::from_bytes(&list.to_bytes())?, buffers());
        ours.iter_mut().for_each(|it| it.as_mut_slice().unwrap().fill(0));
        // SAFETY: the list is this process's, and its loan lasts.
        let transfer = unsafe { Batch::new().write(&mut ours).get(&received, &*Shm::rma()) }?;
        for (ours, theirs) in ours.iter_mut().zip(&theirs) {
            assert!(*ours.try_as_mut_slice()? == *theirs.try_as_slice()?);
        }
        assert!(transfer.poll()? && received == *list);
    }
    complete(ticket);
    Ok(())
}

#[test]
fn a_list_that_does_not_fit_is_refused_and_its_ticket_completed() {
    let blocks = Blocks::new();
    let for_reading = ListDescriptor::from_descriptors(Access::REMOTE_READ, blocks.list.groups());
    let other = blocks.sim.domain_builder().name("other").build().unwrap();
    let cases = [
        (for_reading.unwrap(), &blocks.card, "the list gives"),
        (blocks.list.select([0; 7]).unwrap(), &blocks.card, "it has 6 buffers, and the list 7"),
        (blocks.list.part_of_each(0, 9).unwrap(), &blocks.card, "4096 bytes, and its entry 9"),
        (blocks.list.clone(), &other, "no key for \"other\""),
    ];
    for (list, card, cause) in cases {
        let (transfer, fence) = blocks.start(&list, Direction::Put, &*card.rma());
        assert_fails(transfer, cause);
        assert_eq!(fence.poll(), Ok(true));
    }
    assert_eq!(blocks.sim.calls().of(Call::Open), 0);
}

#[test]
fn a_start_that_fails_at_any_call_completes_the_ticket() {
    for call in 0..8 {
        with_each_transport(|blocks, rma| {
            blocks.sim.fail_nth(call);
            let (transfer, fence) = blocks.start(&blocks.list, Direction::Get, rma);
            assert_fails(transfer, "an injected failure");
            assert_eq!(fence.poll(), Ok(true));
        });
    }
}

#[test]
fn windows_keep_the_ticket_until_they_are_flushed() {
    let blocks = Blocks::new();
    let rma = blocks.windows().slowed();
    let (transfer, fence) = blocks.get(&rma);
    assert!(matches!(transfer.wait_timeout(BRIEFLY), Err(Error::Timeout { .. })));
    assert_eq!((transfer.poll(), fence.poll(), blocks.arrived()), (Ok(false), Ok(false), 0));
    rma.speed_up();
    assert_eq!((transfer.poll(), fence.poll(), blocks.arrived()), (Ok(true), Ok(true), 6));
}

#[test]
fn a_dropped_transfer_is_flushed_with_no_further_call() {
    let blocks = Blocks::new();
    let rma = blocks.windows().slowed();
    let (transfer, fence) = blocks.get(&rma);
    drop(transfer);
    assert_eq!(fence.wait_timeout(BRIEFLY), Ok(false));
    rma.speed_up();
    assert_eq!((fence.wait_timeout(PATIENTLY), blocks.arrived()), (Ok(true), 6));
    // Its windows are gone too.
    assert_eq!(Arc::strong_count(&rma.link), 1);
}

#[test]
fn a_start_that_fails_midway_keeps_the_ticket_until_the_rest_is_flushed() {
    let blocks = Blocks::new();
    let rma = blocks.windows().slowed();
    blocks.sim.fail_nth_of(Call::Get, 3);
    let (transfer, fence) = blocks.start(&blocks.list, Direction::Get, &rma);
    assert_fails(transfer, "an injected failure");
    assert_eq!(fence.wait_timeout(BRIEFLY), Ok(false));
    rma.speed_up();
    assert_eq!((fence.wait_timeout(PATIENTLY), blocks.arrived()), (Ok(true), 3));
}

/// How often a task that awaits `transfer` is woken in a quarter of a second, or a little more.
fn wake_ups(transfer: &mut Transfer) -> usize {
    let (task, start, mut count) = (Task::new(), Instant::now(), 0);
    while start.elapsed() < Duration::from_millis(250) {
        assert!(task.poll(transfer).is_pending());
        while !task.was_woken() {
            assert!(start.elapsed() < PATIENTLY, "it was never woken");
            std::thread::yield_now();
        }
        count += 1;
    }
    count
}

#[test]
fn a_task_sleeps_between_flushes() {
    let blocks = Blocks::new();
    let rma = blocks.windows().slowed();
    let (mut transfer, _) = blocks.get(&rma);
    assert!(wake_ups(&mut transfer) <= 200);
    rma.speed_up();
    assert_eq!((Task::new().run(transfer), blocks.arrived()), (Ok(()), 6));
}

/// A transport whose transfers never end, and whose completion has no way to wake.
#[derive(Debug)]
struct Silent;

impl Completion for Silent {
    fn wait(&self, _: Duration) -> Result<bool> {
        Ok(false)
    }
}

// SAFETY: it touches no memory.
unsafe impl Rma for Silent {
    fn domain_name(&self) -> &str {
        "sim"
    }

    unsafe fn open(&self, _: &[u8], _: RemoteAddress, _: usize) -> Result<Box<dyn Window>> {
        unreachable!("it moves lists itself")
    }

    unsafe fn transfer(
        &self,
        _: Direction,
        _: &ListDescriptor,
        _: &[Span],
        _: Ticket,
    ) -> Result<Box<dyn Completion>> {
        Ok(Box::new(Self))
    }
}

#[test]
fn a_task_sleeps_on_a_completion_that_cannot_wake_it() {
    assert!(wake_ups(&mut Blocks::new().get(&Silent).0) <= 251);
}

#[test]
fn a_failed_flush_is_reported_and_the_next_one_frees_the_ticket() {
    let blocks = Blocks::new();
    blocks.sim.fail_nth_of(Call::Flush, 1);
    let (transfer, fence) = blocks.get(&blocks.windows());
    (0..2).for_each(|_| assert_fails(transfer.poll(), "an injected failure"));
    assert_eq!(fence.poll(), Ok(true));
}

#[test]
fn a_window_that_cannot_be_flushed_abandons_the_ticket() {
    let blocks = Blocks::new();
    (0..2).for_each(|call| _ = blocks.sim.fail_nth_of(Call::Flush, call));
    let (transfer, fence) = blocks.get(&blocks.windows());
    assert_fails(transfer.poll(), "an injected failure");
    assert_eq!(fence.poll(), Err(Error::Abandoned));
}

#[test]
fn a_simulated_transfer_is_deferred_until_it_is_asked_for() {
    for finish in 0..3 {
        let blocks = Blocks::new();
        let (transfer, fence) = blocks.get(&*blocks.card.rma());
        assert_eq!((fence.poll(), blocks.arrived()), (Ok(false), 0));
        match finish {
            0 => assert_eq!(transfer.poll(), Ok(true)),
            1 => blocks.card.rma().progress().unwrap(),
            _ => drop(transfer),
        }
        assert_eq!((fence.poll(), blocks.arrived()), (Ok(true), 6));
    }
}

#[test]
fn a_paused_transfer_moves_entry_by_entry_even_if_it_is_dropped() {
    let blocks = Blocks::new();
    blocks.card.pause_transfers();
    let (transfer, fence) = blocks.get(&*blocks.card.rma());
    assert!(matches!(transfer.wait_timeout(BRIEFLY), Err(Error::Timeout { .. })));
    drop(transfer);
    blocks.card.rma().progress().unwrap();
    assert_eq!((blocks.card.advance_transfers(5), blocks.arrived()), (5, 5));
    assert_eq!((fence.poll(), blocks.card.transfers_in_flight()), (Ok(false), 1));
    assert_eq!((blocks.card.advance_transfers(5), blocks.arrived()), (1, 6));
    assert_eq!((fence.poll(), blocks.card.transfers_in_flight()), (Ok(true), 0));
}

#[test]
fn a_short_transfer_overtakes_a_long_one_and_wakes_only_its_task() {
    let blocks = Blocks::new();
    let (rma, tasks) = (blocks.card.rma(), [Task::new(), Task::new()]);
    blocks.card.pause_transfers();
    let mut long = blocks.get(&*rma).0;
    let mut short =
        blocks.start(&blocks.list.select([0]).unwrap(), Direction::Get, &*rma).0.unwrap();
    assert!(tasks[0].poll(&mut long).is_pending() && tasks[1].poll(&mut short).is_pending());
    assert_eq!(blocks.card.advance_transfers(2), 2);
    assert_eq!(tasks.each_ref().map(|task| task.was_woken()), [false, true]);
    assert_eq!((long.poll(), short.poll()), (Ok(false), Ok(true)));
    blocks.card.resume_transfers();
    assert!(tasks[0].was_woken());
    assert_eq!(tasks[0].poll(&mut long), Poll::Ready(Ok(())));
}

#[test]
fn a_simulated_transfer_fails_where_it_stands() {
    let blocks = Blocks::new();
    blocks.card.pause_transfers();
    let (transfer, fence) = blocks.get(&*blocks.card.rma());
    blocks.card.advance_transfers(2);
    assert_eq!(blocks.card.fail_transfers(), 1);
    blocks.card.resume_transfers();
    assert_fails(transfer.poll(), "an injected failure");
    assert_eq!((fence.poll(), blocks.arrived()), (Ok(true), 2));
}
