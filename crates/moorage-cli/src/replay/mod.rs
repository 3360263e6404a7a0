//! `moorage replay`.

mod files;
mod keys;
mod player;
mod plot;
mod report;

use std::path::PathBuf;
use std::sync::Arc;

use crate::trace::Trace;
use anyhow::Result;
use moorage::backend::sim::Sim;
use moorage::device::Transport;
use moorage::pool::Growth;
use moorage::{ByteSize, Device, Kind, Pool};

use self::files::OutputFile;
use self::player::Player;
use self::report::Report;
use crate::output::{Output, bad_input, printable};
use crate::place::Place;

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
    /// Stamp each buffer's ends, and check them before its free. Take its key in each domain
    #[arg(long)]
    verify: bool,
    /// Write the CSV id,address,size, in allocation order
    #[arg(long, value_name = "OUT")]
    placements: Option<PathBuf>,
    /// Draw bytes and addresses over time
    #[arg(long, value_name = "OUT.svg")]
    plot: Option<PathBuf>,
    /// Which of the file's devices to replay: cpu, cuda:N or N [default: the busiest]
    #[arg(long, value_name = "NAME")]
    trace_device: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Memory {
    Host,
    Pinned,
    Device,
    Managed,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum GrowthFlag {
    Pages,
    Segments,
    PassThrough,
}

pub(crate) fn run(args: &Args, output: Output) -> Result<()> {
    let mut device = args.place.device()?;
    if device.as_sim().is_some() && !args.verify {
        device = Sim::builder().address_only().build()?.into();
    }
    let trace = Trace::read(&args.file, args.trace_device.as_deref()).map_err(bad_input)?;
    let [placements, plot] = OutputFile::prepare([&args.placements, &args.plot], &args.file)?;
    let transports = args.place.transports(&device)?;
    let pool = args.pool(&device, &transports)?;
    let domains: Vec<_> = transports.into_iter().map(|it| it.domain).collect();
    let mut player = Player::new(&trace, &device, &pool, &domains)?;
    (player.verify, player.keep_history) = (args.verify, placements.is_some() || plot.is_some());
    let played = player.play()?;
    let name = printable(&args.file.file_name().unwrap_or_default().to_string_lossy());
    if let Some(file) = placements {
        file.write(|out| files::write_placements(out, &trace, &played.history))?;
    }
    if let Some(file) = plot {
        file.write(|out| plot::draw(out, &name, &trace, &played.history))?;
    }
    output.print(&Report::new(name, &trace, &device, &pool, &domains, &played, args.verify))
}

impl Args {
    fn pool(&self, device: &Device, transports: &[Transport]) -> Result<Pool> {
        let kind = self.memory.map_or(device.native_kind(), |memory| match memory {
            Memory::Host => Kind::Host,
            Memory::Pinned => Kind::Pinned,
            Memory::Device => Kind::Device,
            Memory::Managed => Kind::Managed,
        });
        let exclusive = transports.iter().find(|it| it.is_exclusive);
        let source = exclusive.and_then(|it| it.source.clone());
        if let (Some(transport), Some(GrowthFlag::Pages)) = (exclusive, self.growth)
            && source.as_ref().is_some_and(|it| it.page_size().is_none())
        {
            return Err(bad_input(format!(
                "the domain {} registers only its own memory, which cannot grow by pages; use \
                 --growth segments",
                transport.domain.name()
            )));
        }
        let source = source.filter(|source| source.memory_type().kind == kind);
        let mut builder = Pool::builder(source.map_or_else(|| device.source(kind), Ok)?);
        for transport in transports {
            builder = builder.require(Arc::clone(&transport.domain));
        }
        if let Some(limit) = self.limit {
            builder = builder.limit(limit);
        }
        let builder = match self.growth {
            Some(GrowthFlag::Pages) => builder.growth(Growth::Pages),
            Some(GrowthFlag::Segments) => builder.growth(Growth::Segments),
            Some(GrowthFlag::PassThrough) => builder.growth(Growth::PassThrough),
            None => builder,
        };
        Ok(builder.build()?)
    }
}
