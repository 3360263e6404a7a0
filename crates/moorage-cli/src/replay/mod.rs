//! `moorage replay`.

mod diagnosis;
mod files;
mod fit;
mod holders;
mod keys;
mod player;
mod plot;
mod report;
mod setup;
mod trial;
mod words;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use moorage::{ByteSize, Limit};

use self::files::Outputs;
use self::player::Played;
use self::report::Report;
use self::setup::{GrowthFlag, Memory, Setup};
use crate::output::{Output, bad_input, printable};
use crate::place::Place;
use crate::trace::Trace;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A Moorage CSV, PyTorch snapshot, PyTorch profile or RMM log, plain or gzipped
    file: PathBuf,
    #[command(flatten)]
    place: Place,
    /// The kind of memory [default: the device's own]
    #[arg(long, value_name = "KIND")]
    memory: Option<Memory>,
    /// How the pool grows [default: segments with --domains, or else pages where it can]
    #[arg(long)]
    growth: Option<GrowthFlag>,
    /// The most to reserve, such as 512M or 1.5GiB. K, M, G and KiB… count in 1024s, kB… in 1000s
    #[arg(long, value_name = "SIZE")]
    limit: Option<ByteSize>,
    /// Also find the smallest --limit under which the trace completes
    #[arg(long)]
    fit: bool,
    /// Stamp each buffer's ends, and check them before its free. Take its key in each domain
    #[arg(long)]
    verify: bool,
    /// Write the CSV id,address,size, in allocation order
    #[arg(long, value_name = "OUT")]
    placements: Option<PathBuf>,
    /// Draw bytes and addresses over time, with the failures and the largest holders
    #[arg(long, value_name = "OUT.svg")]
    plot: Option<PathBuf>,
    /// Which of the file's devices to replay: cpu, cuda:N or N [default: one that ran out of
    /// memory, or else the busiest]
    #[arg(long, value_name = "NAME")]
    trace_device: Option<String>,
}

/// What came of replaying a trace on one device.
struct Findings {
    setup: Setup,
    played: Played,
    /// With `--fit`.
    smallest_limit: Option<Result<usize, Box<moorage::OutOfMemory>>>,
}

pub(crate) fn run(args: &Args, output: Output) -> Result<()> {
    let device = args.place.device()?;
    let trace = Trace::read(&args.file, args.trace_device.as_deref()).map_err(bad_input)?;
    let outputs = Outputs::prepare(args)?;
    let mut notes = Vec::from_iter(outputs.note.clone());
    let mut found = Findings::on(Setup::new(args, device)?, args, &trace, outputs.recording())?;
    if found.lacked_memory() && args.place.is_default() && args.memory.is_none() && !args.verify {
        let device = found.setup.device.name();
        notes.push(format!("The trace did not fit on {device}, so it ran on a simulated GPU."));
        let setup = Setup::new(args, setup::simulated_gpu()?)?;
        found = Findings::on(setup, args, &trace, outputs.recording())?;
    }
    let name = printable(&args.file.file_name().unwrap_or_default().to_string_lossy());
    let report = Report::new(name, args, &trace, &found, notes)?;
    outputs.write(&trace, &found.played, &report)?;
    output.print(&report)?;
    match (&report.stop, &found.smallest_limit) {
        (Some(stop), _) => Err(anyhow!(
            "id {}, after {} operations: {}",
            stop.id,
            stop.after_operations,
            stop.error
        )),
        (None, Some(Err(refusal))) => Err(anyhow!("no limit lets the trace complete: {refusal}")),
        _ => Ok(()),
    }
}

impl Findings {
    fn on(setup: Setup, args: &Args, trace: &Trace, recording: Option<&Path>) -> Result<Self> {
        let has_files = args.placements.is_some() || args.plot.is_some();
        let keeps_history = has_files || trace.baseline.changes().len() > 1;
        let played = setup.play(trace, args.limit, recording, keeps_history)?;
        let smallest_limit = args.fit.then(|| fit::smallest_limit(&setup, trace)).transpose()?;
        Ok(Self { setup, played, smallest_limit })
    }

    /// Whether the device ran out, and not the limit.
    fn lacked_memory(&self) -> bool {
        self.played.refusal.as_ref().is_some_and(|it| it.met == Limit::Driver)
            || matches!(self.smallest_limit, Some(Err(_)))
    }
}
