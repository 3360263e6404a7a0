//! The `moorage` command. Its flags and JSON are its interface; this library is not one.

#[doc(hidden)]
pub mod trace;

mod check;
mod info;
mod output;
mod perf;
mod place;
mod replay;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process;

use clap::{Parser, Subcommand};

use crate::output::{BadInput, Output, printable};

/// Memory pools for GPUs, CPUs and network cards.
#[derive(Parser)]
#[command(name = "moorage", version)]
#[command(
    after_help = "Exit status: 0 success, 1 the job failed, 2 bad usage or unreadable input."
)]
struct Cli {
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List devices and domains, why each absent one is absent, and system limits
    Info,
    /// Run the conformance checks on this machine's hardware
    Check(check::Args),
    /// Run a recorded workload through a real pool, and say why it ran out of memory
    Replay(replay::Args),
    /// Start ranks, or join those that mpirun started; allocate, move and verify data
    Perf(perf::Args),
}

/// Runs the command, and gives its exit status. `program` says how `perf` starts it again, which
/// differs under Python.
#[doc(hidden)]
pub fn run(program: impl FnOnce() -> io::Result<process::Command>, arguments: &[OsString]) -> u8 {
    let cli = Cli::parse_from(std::iter::once("moorage".into()).chain(arguments.to_vec()));
    let output = Output { json: cli.json };
    let again = || {
        let mut command = program()?;
        command.args(arguments);
        Ok(command)
    };
    let outcome = match cli.command {
        Command::Info => info::run(output),
        Command::Check(args) => check::run(&args, output),
        Command::Perf(args) => perf::run(&args, again, output),
        Command::Replay(args) => replay::run(&args, output),
    };
    let Err(error) = outcome else { return 0 };
    let _ = writeln!(io::stderr(), "moorage: {}", printable(&format!("{error:#}")));
    if error.is::<BadInput>() { 2 } else { 1 }
}
