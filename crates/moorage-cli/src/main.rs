//! The `moorage` command as a program of its own.

use std::env;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    moorage_cli::run(|| env::current_exe().map(Command::new), &arguments).into()
}
