//! Gets and puts of whole lists.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};

use moorage::backend::ucx::Ucx;
use moorage::region::Direction;
use moorage::{Access, Buffer, Error, Ticket};

use crate::blocks::*;
use crate::harness::*;

on_every_path!(blocks_move_in_any_order, a_list_ends_however_busy_the_connection);
on_both_transports!(an_empty_list_ends_at_once);

macro_rules! where_the_owner_must_help {
    ($($test:ident),*) => {$(
        mod $test {
            crate::harness::on_both_transports!(@ $test: shm SHM_WITHOUT_CMA, tcp TCP);
        }
    )*};
}
pub(crate) use where_the_owner_must_help;

where_the_owner_must_help!(
    a_put_ends_only_once_it_has_arrived,
    a_dropped_transfer_keeps_its_blocks_until_it_ends,
    a_waker_may_call_the_worker,
    a_waker_on_the_progress_thread_may_wait_for_a_transfer,
    a_registration_that_only_merged_neighbours_share_can_end,
    a_worker_that_is_dropped_midway_quarantines_the_blocks
);

fn blocks_move_in_any_order(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let (pool, rma) = (block_pool(&ucx, backing, 80), connect(&ucx, &owner));
        let theirs = block_pool(&owner, backing, 80);
        // Adjacent on both sides, on one side alone, and on neither.
        let orders: [fn(&mut [Buffer]); 4] =
            [|_| (), |it| it.rotate_left(5), |it| it.reverse(), fastrand::shuffle];
        for (seed, reorder) in orders.into_iter().enumerate() {
            let (source, mut blocks) = (filled(&theirs, 80, seed), filled(&pool, 80, 100));
            reorder(&mut blocks);
            finish(&owner, get(&mut blocks, &list_of(&source), &*rma));
            assert!(hold(&blocks, seed));
            drop(source);
            let mut target = filled(&theirs, 80, 100);
            reorder(&mut target);
            finish(&owner, put(&blocks, &list_of(&target), &*rma));
            assert!(hold(&target, seed));
        }
    });
}

fn an_empty_list_ends_at_once(settings: Settings) {
    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let (list, rma) = (list_of(&[]), connect(&ucx, &owner));
        assert_eq!(get(&mut [], &list, &*rma).poll(), Ok(true));
        assert_eq!(put(&[], &list, &*rma).poll(), Ok(true));
    });
}

fn a_list_ends_however_busy_the_connection(settings: Settings, backing: Backing) {
    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let (pool, rma) = (block_pool(&ucx, backing, 8), connect(&ucx, &owner));
        let source = filled(&block_pool(&owner, backing, 8), 8, 1);
        let (mut blocks, other) = (filled(&pool, 8, 0), Exposed::new(&owner, backing, 4096));
        let (list, window, scratch) = (list_of(&source), other.open(&*rma), leaked(4096));
        let is_done_under_load = |transfer: moorage::region::Transfer| {
            drive(&[&owner], || {
                // SAFETY: the local bytes are never freed or read.
                unsafe { window.get(scratch, 0) }.unwrap();
                transfer.poll().unwrap()
            });
        };
        is_done_under_load(get(&mut blocks, &list, &*rma));
        assert!(hold(&blocks, 1));
        blocks.reverse();
        is_done_under_load(put(&blocks, &list, &*rma));
        drive(&[&owner], || window.flush(SHORT / 50).is_ok());
        assert!(hold(&source.into_iter().rev().collect::<Vec<_>>(), 1));
    });
}

fn a_put_ends_only_once_it_has_arrived(settings: Settings) {
    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let [ours, theirs] = [&ucx, &owner].map(|it| block_pool(it, Backing::Registered, 2));
        let (target, rma) = (filled(&theirs, 1, 0), connect(&ucx, &owner));
        finish(&owner, put(&filled(&ours, 1, 1), &list_of(&target), &*rma));
        let transfer = put(&filled(&ours, 1, 2), &list_of(&target), &*rma);
        assert!(matches!(transfer.wait_timeout(SHORT), Err(Error::Timeout { .. })));
        finish(&owner, transfer);
        assert!(hold(&target, 2));
    });
}

fn a_dropped_transfer_keeps_its_blocks_until_it_ends(settings: Settings) {
    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let [ours, theirs] = [&ucx, &owner].map(|it| block_pool(it, Backing::Registered, 8));
        let source = filled(&theirs, 8, 1);
        drop(get(&mut filled(&ours, 8, 0), &list_of(&source), &*connect(&ucx, &owner)));
        (0..100).for_each(|_| ucx.progress().unwrap());
        assert_eq!(free_blocks(&ours), 0);
        drive(&[&ucx, &owner], || free_blocks(&ours) == 8);
    });
}

fn a_waker_may_call_the_worker(settings: Settings) {
    struct Progressing(Ucx, AtomicBool);

    impl Wake for Progressing {
        fn wake(self: Arc<Self>) {
            self.0.progress().unwrap();
            self.1.store(true, SeqCst);
        }
    }

    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let [ours, theirs] = [&ucx, &owner].map(|it| block_pool(it, Backing::Registered, 1));
        let source = filled(&theirs, 1, 1);
        let transfer = get(&mut filled(&ours, 1, 0), &list_of(&source), &*connect(&ucx, &owner));
        let task = Arc::new(Progressing(ucx.clone(), AtomicBool::new(false)));
        let (waker, mut block) = (Waker::from(task.clone()), pin!(ours.acquire_async()));
        assert!(block.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        assert!(!task.1.load(SeqCst));
        finish(&owner, transfer);
        assert!(task.1.load(SeqCst));
    });
}

fn a_waker_on_the_progress_thread_may_wait_for_a_transfer(settings: Settings) {
    struct Running(Mutex<Option<Box<dyn FnOnce() + Send>>>);

    impl Wake for Running {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().take().into_iter().for_each(|task| task());
        }
    }

    isolated(settings, || {
        let ucx = Ucx::builder().progress_thread(SHORT).open().unwrap();
        let (owner, (done, is_done)) = (Ucx::open().unwrap(), mpsc::channel());
        let [ours, theirs] = [&ucx, &owner].map(|it| block_pool(it, Backing::Registered, 2));
        let (source, rma) = (filled(&theirs, 1, 1), connect(&ucx, &owner));
        let (list, mut blocks) = (list_of(&source), filled(&ours, 1, 0));
        let mut first = pin!(get(&mut blocks, &list, &*rma));
        let task = move || done.send(get(&mut blocks, &list, &*rma).wait_timeout(LONG)).unwrap();
        let waker = Waker::from(Arc::new(Running(Mutex::new(Some(Box::new(task))))));
        assert!(first.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        // The owner is too slow for the first eager look of a wait.
        let answer = || {
            std::thread::sleep(SHORT / 10);
            owner.progress().unwrap();
            is_done.try_recv().ok()
        };
        assert_eq!(std::iter::repeat_with(answer).flatten().next(), Some(Ok(())));
    });
}

fn a_registration_that_only_merged_neighbours_share_can_end(settings: Settings) {
    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let mut source = filled(&block_pool(&owner, Backing::Registered, 2), 2, 1);
        source.sort_by_key(Buffer::address);
        let (bytes, rma) = (leaked(4 * BLOCK), connect(&ucx, &owner));
        let part = |first, count| bytes.part(first * BLOCK, count * BLOCK).unwrap();
        // SAFETY: the bytes are never freed, and the list is the owner's.
        let ([_front, _back, middle], transfer) = unsafe {
            let register = |first| ucx.domain().register(part(first, 2), Access::LOCAL).unwrap();
            let (all, local) = ([0, 2, 1].map(register), [part(1, 1), part(2, 1)]);
            (all, list_of(&source).transfer(Direction::Get, &local, &*rma, Ticket::new().0))
        };
        std::thread::scope(|scope| {
            let ending = scope.spawn(|| middle.deregister());
            std::thread::sleep(SHORT);
            finish(&owner, transfer.unwrap());
            assert_eq!(ending.join().unwrap(), Ok(()));
        });
    });
}

fn a_worker_that_is_dropped_midway_quarantines_the_blocks(settings: Settings) {
    use moorage::{Kind, backend::host::Host, pool::BlockPool};

    isolated(settings, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let source = filled(&block_pool(&owner, Backing::Registered, 1), 1, 1);
        let pool = BlockPool::builder(Host::source(Kind::Host).unwrap(), BLOCK).build().unwrap();
        drop(get(&mut filled(&pool, 1, 0), &list_of(&source), &*connect(&ucx, &owner)));
        drop(ucx);
        assert_eq!(pool.stats().quarantined, BLOCK);
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_key_is_unpacked_once_and_a_freed_segment_is_let_go() {
    isolated(SHM, || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let (pool, rma) = (block_pool(&ucx, Backing::Registered, 4), connect(&ucx, &owner));
        let (mut blocks, theirs) = (filled(&pool, 4, 0), block_pool(&owner, Backing::Allocated, 4));
        drive(&[&owner], || rma.establish(SHORT).is_ok());
        let (source, before) = (filled(&theirs, 4, 1), resources()[1]);
        for _ in 0..3 {
            finish(&owner, get(&mut blocks, &list_of(&source), &*rma));
            assert_eq!(resources()[1], before + 1);
        }
        let list = list_of(&source);
        // SAFETY: the list is the owner's.
        let open = |at| unsafe { list.describe_entry(at).unwrap().open(&*rma) }.unwrap();
        let windows: Vec<_> = (0..4).map(open).collect();
        assert_eq!(resources()[1], before + 1);
        drop((windows, source, theirs));
        assert_eq!(resources()[1], before);
        drive(&[&ucx], || {
            std::thread::sleep(SHORT);
            resources()[1] == before - 1
        });
    });
}

/// A segment in the place of a freed one has the same address and descriptor, and so the same key.
#[test]
#[ignore = "needs UCX"]
fn a_cached_key_never_reaches_a_segment_that_was_replaced() {
    isolated(&[("UCX_TLS", "self,posix")], || {
        let [ucx, owner] = [(); 2].map(|()| Ucx::open().unwrap());
        let (pool, rma) = (block_pool(&ucx, Backing::Registered, 4), connect(&ucx, &owner));
        let mut blocks = filled(&pool, 4, 0);
        for seed in 1..10 {
            let source = filled(&block_pool(&owner, Backing::Allocated, 4), 4, seed);
            finish(&owner, get(&mut blocks, &list_of(&source), &*rma));
            assert!(hold(&blocks, seed));
            drop(source);
            moorage::pool::collect();
        }
    });
}
