//! A pool of pages whose buffers another process reads and writes.

use moorage::backend::ucx::{Ucx, UcxRegistration};
use moorage::{Access, Buffer, Pool};

use crate::harness::*;
use crate::sleep::{elastic, while_asleep};

const MIB: usize = 1 << 20;
/// Buffers that share pages, and ones that span several.
const SIZES: [usize; 6] = [3 * MIB + 5, 100, 9 * MIB, 700_000, 7 * MIB, MIB];

fn exposed_pool(ucx: &Ucx) -> Pool {
    // SAFETY: the target touches only what is on loan to it.
    unsafe { elastic().expose(ucx.domain(), Access::REMOTE_ALL) }.build().unwrap()
}

/// A buffer, and the bytes that it should hold.
struct Filled(Buffer, Vec<u8>);

impl Filled {
    fn new(pool: &Pool, len: usize) -> Self {
        let mut buffer = pool.alloc(len).unwrap();
        let bytes = pattern(len + len % 7)[len % 7..].to_vec();
        buffer.as_mut_slice().unwrap().copy_from_slice(&bytes);
        Self(buffer, bytes)
    }
}

/// Has the target read each buffer and write other bytes to it, and then checks them all.
fn swap_all(ucx: &Ucx, target: &Target, all: Vec<Filled>) -> Vec<Filled> {
    let swap = |Filled(buffer, old)| {
        let new = [&old[13..], &old[..13]].concat();
        let (loan, ticket) = buffer.lend(Access::REMOTE_ALL).unwrap();
        assert!(target.swap(ucx, loan.descriptor(), &new) == old, "the peer read other bytes");
        // SAFETY: the target has flushed.
        unsafe { ticket.complete() };
        Filled(loan.wait().unwrap(), new)
    };
    let all: Vec<_> = all.into_iter().map(swap).collect();
    assert!(all.iter().all(|Filled(buffer, bytes)| buffer.as_slice().unwrap() == bytes));
    all
}

on_both_transports!(transfers_land_after_growth_trim_and_sleep);

fn transfers_land_after_growth_trim_and_sleep(settings: Settings) {
    isolated(settings, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let (pool, mut all) = (exposed_pool(&ucx), Vec::new());
        for len in SIZES {
            all.push(Filled::new(&pool, len));
            all = swap_all(&ucx, &target, all);
        }

        let (grown, gone) = (pool.reserved(), [all.remove(4), all.remove(2)].map(|it| it.0.span()));
        pool.trim().unwrap();
        assert!(pool.reserved() <= grown - 8 * MIB, "{:?}", pool.stats());
        all = swap_all(&ucx, &target, all);
        all.extend([8 * MIB, 5 * MIB].map(|len| Filled::new(&pool, len)));
        let is_back = |it: &Filled| gone.iter().any(|span| span.address == it.0.address());
        assert!(all.iter().any(is_back) || !ucx.domain().allows_overlap());
        all = swap_all(&ucx, &target, all);

        for _ in 0..2 {
            let old = all[0].0.describe(Access::REMOTE_ALL).unwrap();
            // SAFETY: no slice is alive.
            unsafe { while_asleep(&pool, || ()) };
            assert!(!pool.is_current(&old));
            all = swap_all(&ucx, &target, all);
        }
        drop(all);
        pool.trim().unwrap();
        assert_eq!(pool.reserved(), 0);
    });
}

#[test]
#[ignore = "needs UCX"]
fn transfers_land_where_keys_cannot_overlap() {
    transfers_land_after_growth_trim_and_sleep(&[
        ("UCX_TLS", "self,sm"),
        ("UCX_RCACHE_ENABLE", "y"),
    ]);
}

#[test]
#[ignore = "needs UCX"]
fn a_pool_grows_and_shrinks_beside_an_unflushed_get() {
    isolated(TCP, || {
        let (ucx, target) = (Ucx::open().unwrap(), Target::start(Backing::Registered));
        let (pool, window) = (exposed_pool(&ucx), target.window(&ucx));
        let (local, neighbours) = (Filled::new(&pool, MIB).0, SIZES.map(|len| pool.alloc(len)));
        // SAFETY: the buffer is kept until the flush, and the target allows everything.
        unsafe { window.get(local.span(), 0) }.unwrap();
        drop(SIZES.map(|len| pool.alloc(len).unwrap()));
        drop(neighbours);
        pool.trim().unwrap();
        assert!(pool.reserved() <= 4 * MIB, "{:?}", pool.stats());

        target.work();
        window.flush(LONG).unwrap();
        assert!(local.as_slice().unwrap() == vec![0; MIB]);
        drop(local);
        pool.trim().unwrap();
        assert_eq!(pool.reserved(), 0);
    });
}

#[test]
#[ignore = "needs UCX"]
fn a_handle_from_before_a_sleep_stays_an_object() {
    isolated(SHM, || {
        let pool = exposed_pool(&Ucx::open().unwrap());
        let buffer = pool.alloc(MIB).unwrap();
        let old = buffer.handle::<UcxRegistration>().unwrap();
        // SAFETY: no slice is alive.
        unsafe { while_asleep(&pool, || assert!(old.as_raw().is_null())) };
        assert!(old.as_raw().is_null());
        assert!(!buffer.handle::<UcxRegistration>().unwrap().as_raw().is_null());
    });
}
