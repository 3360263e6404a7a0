//! Tests that need a process to themselves.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::{env, thread};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getuid, setrlimit, waitpid};

const MARKER: &str = "MOORAGE_TEST_ALONE";

/// Runs the calling test again in a new process, where it calls `body`.
pub(crate) fn alone(body: impl FnOnce()) {
    alone_with(|_| {}, body);
}

/// Like [`alone`], but `prepare` may first change how the process starts.
pub(crate) fn alone_with(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    if env::var_os(MARKER).is_some() {
        return body();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        thread::current().name().unwrap(),
        "--exact",
        "--include-ignored",
        "--nocapture",
    ]);
    prepare(command.env(MARKER, "1"));
    let output = command.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
}

/// Sets `RLIMIT_MEMLOCK`, and gives up being root, who may ignore it. Call it only when [`alone`].
pub(crate) fn limit_locked_memory(bytes: usize) {
    let limit = Some(bytes as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    give_up_root();
}

/// Becomes an ordinary user, if need be. Call it only when [`alone`].
pub(crate) fn give_up_root() {
    if getuid().is_root() {
        // io_uring counts for each user, so take an id that no other test has.
        let user = 40_000 + std::process::id() % 20_000;
        // SAFETY: the call takes no pointer.
        assert_eq!(unsafe { libc::setuid(user) }, 0);
    }
}

/// Gives a forked child its copy of `inherited`, and returns the parent's once the child has
/// succeeded. `meanwhile` runs in the parent first. Call it only when [`alone`].
pub(crate) fn fork<T>(inherited: T, child: impl FnOnce(T), meanwhile: impl FnOnce(&T)) -> T {
    let (mut wait, go) = std::io::pipe().unwrap();
    // SAFETY: the only other thread is the harness's, which holds no lock while it waits for us.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        drop(go);
        let _ = std::io::copy(&mut wait, &mut std::io::sink());
        let failed = catch_unwind(AssertUnwindSafe(|| child(inherited))).is_err();
        // SAFETY: the child ends here, without running the parent's exit handlers.
        unsafe { libc::_exit(failed.into()) };
    }
    meanwhile(&inherited);
    drop(go);
    let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
    inherited
}
