//! A driver is loaded once in a process, so each test runs again in a child for each double.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output, Stdio};

use moorage_doubles::Double;

use crate::rig::Rig;

const CHILD: &str = "MOORAGE_TEST_CHILD";
const PATIENCE_SECONDS: u32 = 120;

/// The test in which the closure `F` is written.
pub(crate) fn test_of<F>() -> &'static str {
    let path = std::any::type_name::<F>();
    path.split_once("::").unwrap().1.trim_end_matches("::{{closure}}")
}

pub(crate) fn command(test: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", test, "--nocapture"]).env(CHILD, "1");
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
pub(crate) fn assert_passed(what: &str, output: &Output) {
    let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(
        output.status.success() && out.contains(" 1 passed"),
        "{what}: {}\n{err}",
        output.status
    );
}

/// Runs `body` in the child. In the parent, gives the outcome of each child that `prepare` set up.
fn run(
    test: &str,
    doubles: &[Double],
    prepare: impl Fn(Double, &mut Command),
    body: impl FnOnce(Double),
) -> Vec<(Double, Output)> {
    if env::var_os(CHILD).is_some() {
        // SAFETY: the signal only ends a child that hangs, and the limit only stops core files.
        unsafe {
            libc::alarm(PATIENCE_SECONDS);
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
        }
        body(Double::from_env().unwrap());
        return Vec::new();
    }
    let start = |&double: &Double| {
        let mut command = command(test);
        double.apply(&mut command).unwrap();
        prepare(double, &mut command);
        (double, command.output().unwrap())
    };
    doubles.iter().map(start).collect()
}

/// Runs `body` with each double on the library path, but not yet loaded.
pub(crate) fn before_loading<F: FnOnce(Double)>(
    doubles: &[Double],
    prepare: impl Fn(Double, &mut Command),
    body: F,
) {
    for (double, output) in run(test_of::<F>(), doubles, prepare, body) {
        assert_passed(double.name(), &output);
    }
}

/// Runs `body` on every double, and checks that it leaves nothing behind in the driver.
pub(crate) fn on_all(body: impl FnOnce(&Rig)) {
    on(&Double::ALL, &[], body);
}

/// As [`on_all`], on some doubles and with some of their settings.
pub(crate) fn on<F: FnOnce(&Rig)>(doubles: &[Double], settings: &[(&str, &str)], body: F) {
    let prepare = |_, command: &mut Command| {
        command.envs(settings.iter().copied());
    };
    for (double, output) in run(test_of::<F>(), doubles, prepare, |it| Rig::run(it, body)) {
        assert_passed(double.name(), &output);
    }
}

/// Checks that each double aborts `body`, with `words`.
pub(crate) fn aborts<F: FnOnce(&Rig)>(doubles: &[Double], words: &str, body: F) {
    for (double, output) in run(test_of::<F>(), doubles, |_, _| (), |it| Rig::run(it, body)) {
        let said = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{double:?}: {said}");
        assert!(said.contains(words), "{double:?}: {said}");
    }
}
