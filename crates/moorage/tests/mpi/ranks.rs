//! Running one test under mpirun.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

/// Reached only when something is wrong.
pub(crate) const LONG: Duration = Duration::from_secs(60);

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.ci/mpi.sh");

/// Calls `body` on every rank of one job of each size.
pub(crate) fn under_mpirun(sizes: &[usize], body: impl FnOnce()) {
    if env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return body();
    }
    for &size in sizes {
        let mut command = Command::new("bash");
        command.args(["-c", r#"source "$0" && mpi_run "$@""#, SCRIPT, &size.to_string()]);
        command.arg(env::current_exe().unwrap()).arg(thread::current().name().unwrap());
        let output = command.args(["--exact", "--ignored", "--nocapture"]).output().unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
        let passed = stdout.matches(" 1 passed").count();
        assert!(output.status.success() && passed == size, "{stdout}{stderr}");
    }
}
