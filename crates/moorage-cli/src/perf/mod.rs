//! `moorage perf`: starting or joining ranks, and giving each a heap.

mod exercise;

use std::io;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use moorage::backend::gpu::Share;
use moorage::backend::shm::{Job, LocalGroup, Shm, launch};
use moorage::backend::ucx::Ucx;
use moorage::memory::Sharing;
use moorage::symmetric::{Group, SymmetricHeap};
use moorage::{Device, Error};

use self::exercise::{Report, exercise};
use crate::output::{Output, bad_input};
use crate::place::open_device;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many ranks to start [default: 2, or those that a launcher started]
    #[arg(short = 'n', long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    ranks: Option<u16>,
    /// How ranks reach each other's memory [default: shm, unless the job spans machines]
    #[arg(long)]
    transport: Option<Transport>,
    /// host, sim, cuda:N or hip:N [default: MOORAGE_DEVICE, or the best that the transport carries]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// How GPU memory passes between processes [default: file where the driver can]
    #[arg(long)]
    share: Option<ShareFlag>,
    /// How ranks meet [default: local, unless the job spans machines]
    #[arg(long)]
    group: Option<GroupFlag>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Transport {
    Shm,
    Ucx,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum ShareFlag {
    File,
    Handle,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum GroupFlag {
    Local,
    Mpi,
}

/// What the flags and the launcher have settled.
struct Plan {
    transport: Transport,
    share: Option<ShareFlag>,
    device: Device,
}

/// `again` gives the command that repeats this one.
pub(crate) fn run(
    args: &Args,
    again: impl FnOnce() -> io::Result<Command>,
    output: Output,
) -> Result<()> {
    // A launcher that tells the size to MPI alone leaves no job to read.
    let (job, needs_mpi) = match Job::from_env() {
        Ok(job) => (job.clone(), job.is_some_and(|job| !job.is_local)),
        Err(Error::Unsupported(_)) if args.group != Some(GroupFlag::Local) => (None, true),
        Err(cause) => return Err(bad_input(cause)),
    };
    let transport =
        args.transport.unwrap_or(if needs_mpi { Transport::Ucx } else { Transport::Shm });
    let plan = Plan { transport, share: args.share, device: args.device(transport)? };
    let ranks = args.ranks.map(usize::from);
    let report = match job {
        Some(job) if ranks.is_some_and(|ranks| ranks != job.size) => {
            return Err(bad_input(format!(
                "-n differs from the {} ranks that were started",
                job.size
            )));
        }
        Some(job) if args.group.map_or(needs_mpi, |it| it == GroupFlag::Mpi) => {
            plan.over_mpi(Some(job.size), job.is_local)?
        }
        Some(job) => plan.rank(Arc::new(job.join(LocalGroup::JOIN_TIMEOUT)?), true)?,
        None if needs_mpi => plan.over_mpi(ranks, false)?,
        None if args.group == Some(GroupFlag::Mpi) => {
            return Err(bad_input("--group mpi needs mpirun"));
        }
        None if plan.device.as_sim().is_some() => plan.on_threads(ranks.unwrap_or(2))?,
        None => {
            return plan.launch(again().context("cannot find this program")?, ranks.unwrap_or(2));
        }
    };
    report.map_or(Ok(()), |report| output.print(&report))
}

impl Args {
    fn device(&self, transport: Transport) -> Result<Device> {
        let device = open_device(self.device.as_deref())?;
        let can_share = device.as_gpu().is_some() || device.as_sim().is_some();
        if device.name() == "host" || can_share && transport == Transport::Shm {
            return Ok(device);
        }
        if self.device.is_some()
            || std::env::var_os("MOORAGE_DEVICE").is_some_and(|it| !it.is_empty())
        {
            bail!("that transport cannot carry a heap in the memory of {}", device.name());
        }
        Ok(Device::host())
    }
}

impl Plan {
    /// Runs this command again as each rank, after the checks that would fail on all of them.
    fn launch(&self, command: Command, ranks: usize) -> Result<()> {
        match self.transport {
            Transport::Shm => self.sharing(true).map(drop)?,
            Transport::Ucx => Ucx::version().map(drop)?,
        }
        Ok(launch(command, ranks)?)
    }

    /// The simulated device exists in one process only.
    fn on_threads(&self, ranks: usize) -> Result<Option<Report>> {
        let groups = LocalGroup::threads(ranks)?;
        std::thread::scope(|scope| {
            let start = |group| {
                std::thread::Builder::new().spawn_scoped(scope, || self.rank(Arc::new(group), true))
            };
            let threads = groups.into_iter().map(start).collect::<Result<Vec<_>, _>>()?;
            let ended =
                threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a rank panicked"))?);
            Ok(ended.collect::<Result<Vec<_>>>()?.into_iter().flatten().next())
        })
    }

    /// `size` is how many ranks there should be, if that is known.
    #[cfg(feature = "mpi")]
    fn over_mpi(&self, size: Option<usize>, is_local: bool) -> Result<Option<Report>> {
        let timeout = LocalGroup::JOIN_TIMEOUT;
        let world = Arc::new(moorage::backend::mpi::MpiGroup::world(timeout)?);
        // Under a launcher that it does not know, MPI takes each process for a job of its own.
        if let Some(size) = size.filter(|&size| size != world.size()) {
            world.close(timeout)?;
            bail!(
                "the job has {size} ranks, but MPI finds {}; start it with the launcher of the MPI \
                 that moorage was built with",
                world.size()
            );
        }
        let report = if self.transport == Transport::Shm && !is_local {
            // A key of shared memory means nothing on another machine, so first see where ranks are.
            let local = LocalGroup::from_group(&*world, timeout);
            self.rank(Arc::new(local.context("shm needs one machine; use --transport ucx")?), true)?
        } else {
            self.rank(world.clone(), false)?
        };
        world.close(timeout)?;
        Ok(report)
    }

    #[cfg(not(feature = "mpi"))]
    fn over_mpi(&self, _: Option<usize>, _: bool) -> Result<Option<Report>> {
        bail!("this job needs MPI, and moorage was built without the `mpi` feature")
    }

    /// One rank's work. Rank 0 gets the report.
    fn rank(&self, group: Arc<dyn Group>, passes_files: bool) -> Result<Option<Report>> {
        let (builder, transport) = match self.transport {
            Transport::Shm => (SymmetricHeap::on_shared(group, self.sharing(passes_files)?), "shm"),
            Transport::Ucx => (SymmetricHeap::on_network(group, Arc::new(Ucx::open()?)), "ucx"),
        };
        let mut heap = builder.stream(&self.device.stream()?).build()?;
        let report = exercise(&mut heap, transport, self.device.name())?;
        heap.destroy()?;
        Ok((heap.rank() == 0).then_some(report))
    }

    fn sharing(&self, passes_files: bool) -> Result<Arc<dyn Sharing>> {
        Ok(match (self.device.as_gpu(), self.share) {
            (Some(gpu), Some(ShareFlag::File)) => gpu.sharing(Share::File)?,
            (Some(gpu), None) if passes_files => {
                gpu.sharing(Share::File).or_else(|_| gpu.sharing(Share::Handle))?
            }
            (Some(gpu), _) => gpu.sharing(Share::Handle)?,
            (None, Some(_)) => return Err(bad_input("--share is for CUDA and HIP devices")),
            (None, None) => match self.device.as_sim() {
                Some(sim) => sim.sharing(),
                None if passes_files => Shm::sharing(),
                None => Shm::sharing_by_key(),
            },
        })
    }
}
