//! The `moorage` command.

mod check;
mod info;
mod output;
mod perf;
mod place;
mod replay;

use std::io::Write;
use std::process::ExitCode;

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
    /// Run a recorded workload through a real pool
    Replay(replay::Args),
    /// Start ranks, or join those that mpirun started; allocate, move and verify data
    Perf(perf::Args),
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let output = Output { json: cli.json };
    let outcome = match cli.command {
        Command::Info => info::run(output),
        Command::Check(args) => check::run(&args, output),
        Command::Perf(args) => perf::run(&args, output),
        Command::Replay(args) => replay::run(&args, output),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "moorage: {}", printable(&format!("{error:#}")));
    ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
}
