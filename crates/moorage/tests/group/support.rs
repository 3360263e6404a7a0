use std::fmt::Debug;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use moorage::{Error, Result};

pub(crate) const SHORT: Duration = Duration::from_millis(200);

/// Gives each item a thread, and returns their results in order.
pub(crate) fn in_threads<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn unique_name() -> String {
    static NAMES: AtomicUsize = AtomicUsize::new(0);
    format!("test-{}-{}", std::process::id(), NAMES.fetch_add(1, Ordering::Relaxed))
}

#[track_caller]
pub(crate) fn assert_blames<T: Debug>(outcome: Result<T>, culprit: usize, words: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::Peer { rank, .. } if rank == culprit), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[track_caller]
pub(crate) fn assert_invalid<T: Debug>(outcome: Result<T>, words: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}
