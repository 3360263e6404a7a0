//! Acting as another user, which takes root.

use std::thread;

use rustix::process::Uid;

/// On Linux, each thread has its own user.
pub(crate) fn as_nobody<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    let change_and_run = || {
        rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
        body()
    };
    thread::scope(|scope| scope.spawn(change_and_run).join().unwrap())
}
