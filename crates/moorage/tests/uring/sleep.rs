//! Putting a pool of host memory to sleep, for the tests of each transport.

use moorage::backend::host::Host;
use moorage::pool::{Contents, Growth, PoolBuilder};
use moorage::{Kind, Pool};

/// A pool of host pages that can sleep.
pub(crate) fn elastic() -> PoolBuilder {
    Pool::builder(Host::source(Kind::Host).unwrap()).growth(Growth::Pages).suspendable()
}

/// Suspends `pool` with its contents, runs `meanwhile`, and wakes it.
///
/// # Safety
///
/// Nothing refers to the pool's bytes.
pub(crate) unsafe fn while_asleep(pool: &Pool, meanwhile: impl FnOnce()) {
    let store = Pool::builder(Host::source(Kind::Host).unwrap()).build().unwrap();
    let contents = Contents::Keep { store: &store, stream: &Host::stream() };
    // SAFETY: the caller's promise.
    unsafe { pool.suspend_unchecked(contents) }.unwrap();
    assert_eq!(pool.reserved(), 0);
    meanwhile();
    pool.resume().unwrap();
}
