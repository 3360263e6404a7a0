//! Running one test as several processes.

use std::io::Read;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use moorage::Result;
use moorage::backend::shm::{LocalGroup, launch};

/// Reached only when something is wrong.
pub(crate) const LONG: Duration = Duration::from_secs(60);

const MARKER: &str = "MOORAGE_TEST_COPY";

/// Whether this process came from [`this_test`].
pub(crate) fn is_copy() -> bool {
    env::var_os(MARKER).is_some()
}

/// Runs the calling test again, and no other.
pub(crate) fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg(thread::current().name().unwrap()).env(MARKER, "1");
    command.args(["--exact", "--include-ignored", "--nocapture"]);
    command
}

/// What the launcher says of `size` copies of the calling test, and how many passed.
pub(crate) fn launch_copies(size: usize) -> (Result<()>, usize) {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut command = this_test();
    command.stdout(writer);
    let outcome = launch(command, size);
    let mut output = String::new();
    reader.read_to_string(&mut output).unwrap();
    (outcome, output.matches(" 1 passed").count())
}

/// Calls `body` on every rank of one job of each size.
pub(crate) fn in_processes(sizes: &[usize], body: impl FnOnce(LocalGroup)) {
    if is_copy() {
        return body(LocalGroup::from_env().unwrap());
    }
    for &size in sizes {
        assert_eq!(launch_copies(size), (Ok(()), size));
    }
}

/// Ends this process as `kill -9` does.
pub(crate) fn die() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
        .unwrap();
}
