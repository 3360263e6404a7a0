//! Waiting for transfers without spending a core.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use moorage::Error;
use moorage::backend::ucx::{Ucx, UcxBuilder};
use rustix::event::epoll;
use rustix::process::Signal;
use rustix::time::{ClockId, clock_gettime};

use crate::blocks::*;
use crate::harness::*;
use crate::lists::where_the_owner_must_help;
use crate::partner::*;

where_the_owner_must_help!(
    a_task_sleeps_beside_a_progress_thread,
    a_task_sleeps_beside_an_event_loop,
    a_task_with_no_driver_makes_progress_itself,
    a_sleeping_thread_serves_peers_at_once
);

const PAUSE: Duration = Duration::from_millis(100);

struct Task {
    thread: Thread,
    wakes: AtomicUsize,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.wakes.fetch_add(1, SeqCst);
        self.thread.unpark();
    }
}

/// Polls it only when it has been woken. Gives its output and the count of wakes.
fn block_on<T>(future: impl Future<Output = T>) -> (T, usize) {
    let task = Arc::new(Task { thread: thread::current(), wakes: AtomicUsize::new(0) });
    let (waker, mut future) = (Waker::from(task.clone()), pin!(future));
    loop {
        let wakes = task.wakes.load(SeqCst);
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (output, wakes);
        }
        while task.wakes.load(SeqCst) == wakes {
            thread::park();
        }
    }
}

/// Lets things settle, and checks that this process then uses under 1% of a core.
fn assert_asleep() {
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    thread::sleep(4 * SHORT);
    let (before, start) = (used(), Instant::now());
    thread::sleep(Duration::from_secs(1));
    let used = used() - before;
    assert!(used < start.elapsed() / 100, "it used {used:?}");
}

/// Awaits a get and a put whose peer stalls for a while, and then that peer's death.
fn sleep_through_a_slow_peer(ucx: &Ucx) {
    let (link, pool) = (ucx.link().unwrap(), block_pool(ucx, Backing::Registered, 2 * BLOCKS));
    let (partner, rma) = Partner::linked(&link);
    let list = partner.lend(Backing::Registered);
    let (mut blocks, same) = (filled(&pool, BLOCKS, 0), filled(&pool, BLOCKS, THEIRS));
    rma.establish(LONG).unwrap();
    assert_asleep();
    partner.stop();
    // The put is more than the peer's queue holds.
    let transfers = [get(&mut blocks, &list, &*rma), put(&same, &list, &*rma)];
    thread::scope(|scope| {
        let tasks = transfers.map(|transfer| scope.spawn(|| block_on(transfer)));
        assert_asleep();
        partner.signal(Signal::CONT);
        tasks.into_iter().for_each(|task| assert_eq!(task.join().unwrap(), (Ok(()), 1)));
        assert!(hold(&blocks, THEIRS));

        partner.stop();
        let transfer = get(&mut blocks, &list, &*rma);
        let task = scope.spawn(|| block_on(transfer).0);
        thread::sleep(SHORT);
        partner.signal(Signal::KILL);
        assert!(matches!(task.join().unwrap(), Err(Error::Driver { .. })));
    });
    assert_eq!(block_on(link.disconnect_async()).0, Ok(()));
}

fn detecting_builder() -> UcxBuilder {
    Ucx::builder().survive_tcp_resets()
}

fn a_task_sleeps_beside_a_progress_thread(settings: Settings) {
    with_partners(settings, || {
        sleep_through_a_slow_peer(&detecting_builder().progress_thread(PAUSE).open().unwrap());
    });
}

fn a_task_sleeps_beside_an_event_loop(settings: Settings) {
    with_partners(settings, || {
        let ucx = detecting_builder().wakeups().open().unwrap();
        let (wakeups, is_over) = (ucx.wakeups().unwrap(), Arc::new(AtomicBool::new(false)));
        let must_stop = is_over.clone();
        // Edge-triggered, as tokio's is.
        let event_loop = thread::spawn(move || {
            let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
            let flags = epoll::EventFlags::IN | epoll::EventFlags::ET;
            epoll::add(&set, &wakeups, epoll::EventData::new_u64(0), flags).unwrap();
            while !must_stop.load(SeqCst) {
                let _ = epoll::wait(&set, &mut [std::mem::MaybeUninit::uninit()], None);
                wakeups.serve().unwrap();
            }
        });
        sleep_through_a_slow_peer(&ucx);
        is_over.store(true, SeqCst);
        event_loop.join().unwrap();
    });
}

fn a_task_with_no_driver_makes_progress_itself(settings: Settings) {
    with_partners(settings, || {
        assert!(matches!(Ucx::open().unwrap().wakeups(), Err(Error::Unsupported(_))));
        let ucx = Ucx::builder().wakeups().open().unwrap();
        let (partner, rma) = Partner::unlinked(&ucx, false);
        let list = partner.lend(Backing::Registered);
        let mut blocks = filled(&block_pool(&ucx, Backing::Registered, BLOCKS), BLOCKS, 0);
        // The task falls asleep, and its driver then goes without ever having served.
        let wakeups = ucx.wakeups().unwrap();
        partner.stop();
        let transfer = get(&mut blocks, &list, &*rma);
        let task = thread::spawn(|| block_on(transfer).0);
        thread::sleep(SHORT);
        drop(wakeups);
        partner.signal(Signal::CONT);
        assert_eq!(task.join().unwrap(), Ok(()));
        assert!(hold(&blocks, THEIRS));
    });
}

/// With an endless pause only UCX's own signal can wake the thread.
fn a_sleeping_thread_serves_peers_at_once(settings: Settings) {
    isolated(settings, || {
        let owner = Ucx::builder().progress_thread(Duration::MAX).open().unwrap();
        let ucx = Ucx::builder().progress_thread(Duration::MAX).open().unwrap();
        let [ours, theirs] = [&ucx, &owner].map(|it| block_pool(it, Backing::Registered, 1));
        let (mut blocks, rma) = (filled(&ours, 1, 0), connect(&ucx, &owner));
        for seed in 1..5 {
            let source = filled(&theirs, 1, seed);
            thread::sleep(SHORT);
            assert_eq!(block_on(get(&mut blocks, &list_of(&source), &*rma)).0, Ok(()));
            assert!(hold(&blocks, seed));
        }
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_disconnect_sleeps_until_the_peer_has_ended_and_can_be_cancelled() {
    with_partners(SHM, || {
        let ucx = detecting_builder().progress_thread(Duration::MAX).open().unwrap();
        let link = ucx.link().unwrap();
        let (partner, _rma) = Partner::linked(&link);
        let idle = &mut Context::from_waker(Waker::noop());
        assert!(pin!(link.disconnect_async()).poll(idle).is_pending());
        thread::scope(|scope| {
            let task = scope.spawn(|| block_on(link.disconnect_async()).0);
            let blocked = scope.spawn(|| link.disconnect(LONG));
            assert_asleep();
            assert!(!task.is_finished() && !blocked.is_finished());
            partner.signal(Signal::KILL);
            assert_eq!([task.join().unwrap(), blocked.join().unwrap()], [Ok(()), Ok(())]);
        });
    });
}
