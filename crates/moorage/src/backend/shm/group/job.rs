//! What launchers tell a process about its place in a job.

use std::env;
use std::os::unix::ffi::OsStrExt;

use crate::error::{Error, Result};
use crate::symmetric::group::collective::check_rank;

pub(super) const RANK: &str = "MOORAGE_RANK";
pub(super) const SIZE: &str = "MOORAGE_SIZE";
pub(super) const NAME: &str = "MOORAGE_JOB";

/// The variables of one launcher.
struct Launcher {
    rank: &'static str,
    size: &'static str,
    spread: Spread,
    /// Together these tell the job from any other on the machine.
    identity: &'static [&'static str],
}

/// The variable that shows whether a job has several machines.
enum Spread {
    Never,
    RanksHere(&'static str),
    Machines(&'static str),
}

/// Innermost first: srun may start mpirun or torchrun, and any of them may start ours.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { rank: RANK, size: SIZE, spread: Spread::Never, identity: &[] },
    Launcher {
        rank: "RANK",
        size: "WORLD_SIZE",
        spread: Spread::RanksHere("LOCAL_WORLD_SIZE"),
        identity: &[
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_RUN_ID",
            "TORCHELASTIC_RESTART_COUNT",
        ],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        size: "OMPI_COMM_WORLD_SIZE",
        spread: Spread::RanksHere("OMPI_COMM_WORLD_LOCAL_SIZE"),
        // Open MPI 4 has only 16 bits of the launcher in its namespace; the folder has its pid.
        identity: &["PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"],
    },
    // The mpirun of MPICH and of Intel MPI.
    Launcher {
        rank: "PMI_RANK",
        size: "PMI_SIZE",
        spread: Spread::RanksHere("MPI_LOCALNRANKS"),
        identity: &[],
    },
    Launcher {
        rank: "SLURM_PROCID",
        // Unlike SLURM_NTASKS, it is not set for the batch script itself.
        size: "SLURM_STEP_NUM_TASKS",
        spread: Spread::Machines("SLURM_STEP_NUM_NODES"),
        identity: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in the job that a launcher started.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Job {
    /// The same on every rank of one machine, and unlike that of any other job there.
    pub name: String,
    /// This rank, below `size`.
    pub rank: usize,
    /// How many ranks there are.
    pub size: usize,
    /// Whether all of them are on this machine, as far as the launcher says.
    pub is_local: bool,
}

impl Job {
    /// Reads the variables of [`launch`](super::launch), torchrun, mpirun or srun, in that order.
    /// `None` if none of them started this process.
    ///
    /// `MOORAGE_JOB` overrides the name. Where neither it nor the launcher names the job, the
    /// ranks must have one parent process.
    pub fn from_env() -> Result<Option<Self>> {
        let Some(launcher) = LAUNCHERS.iter().find(|launcher| launcher.is_in_use()) else {
            return Ok(None);
        };
        let needed = |name| number(name)?.ok_or_else(|| Error::invalid(name, "it is not set"));
        let (rank, size) = (needed(launcher.rank)?, needed(launcher.size)?);
        check_rank(rank, size)?;
        let is_local = match launcher.spread {
            Spread::Never => true,
            Spread::RanksHere(name) => number(name)?.is_none_or(|ranks| ranks == size),
            Spread::Machines(name) => number(name)?.is_none_or(|machines| machines == 1),
        };
        let given = env::var_os(NAME).map(|name| name.to_string_lossy().into_owned());
        Ok(Some(Self { name: given.unwrap_or_else(|| launcher.job_name()), rank, size, is_local }))
    }
}

impl Launcher {
    fn is_in_use(&self) -> bool {
        let is_set = |name| env::var_os(name).is_some();
        match self.rank {
            // Half of our own pair is a mistake to report.
            RANK => is_set(RANK) || is_set(SIZE),
            // srun can set these too, and then says more through its own.
            "PMI_RANK" => [self.rank, self.size, "MPI_LOCALNRANKS"].into_iter().all(is_set),
            _ => is_set(self.rank) && is_set(self.size),
        }
    }

    fn job_name(&self) -> String {
        let values: Vec<_> = self.identity.iter().filter_map(env::var_os).collect();
        if values.is_empty() {
            return format!("parent-{}", std::os::unix::process::parent_id());
        }
        // FNV-1a: the standard hasher may differ between two programs of one job.
        let bytes = values.iter().flat_map(|value| value.as_bytes().iter().chain(&[0]));
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        format!("job-{hash:016x}")
    }
}

fn number(name: &'static str) -> Result<Option<usize>> {
    let Some(text) = env::var_os(name) else { return Ok(None) };
    let number = text.to_str().and_then(|text| text.parse().ok());
    number.map(Some).ok_or_else(|| Error::invalid(name, format!("{text:?} is not a whole number")))
}
