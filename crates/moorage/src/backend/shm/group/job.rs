//! A process's place in a job, and the ways to a group of the job's ranks.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{env, fs};

use super::LocalGroup;
use super::launchers::{self, Launcher, RANK, SIZE, number};
use crate::backend::host::memfd;
use crate::error::{Error, Result};
use crate::symmetric::Group;
use crate::symmetric::group::collective::check_rank;

pub(super) const NAME: &str = "MOORAGE_JOB";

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
    /// Whether all of them are on this machine, as far as the launchers say.
    pub is_local: bool,
    /// Whether `is_local` is a presumption, since no launcher says.
    is_presumed: bool,
}

impl Job {
    /// Reads the variables of [`launch`](super::launch), torchrun, an mpirun, Flux or srun, in that
    /// order. `None` if none of them started this process, and [`Error::Unsupported`] if a launcher
    /// gave it a rank but no size.
    ///
    /// `MOORAGE_JOB` overrides the name. Where neither it nor the launcher names the job, the
    /// ranks must have one parent process.
    pub fn from_env() -> Result<Option<Self>> {
        let Some(launcher) = launchers::innermost()? else { return Ok(None) };
        let needed = |name| number(name)?.ok_or_else(|| Error::invalid(name, "it is not set"));
        let (rank, size) = (needed(launcher.rank)?, needed(launcher.size)?);
        check_rank(rank, size)?;
        let told = launcher.is_local(size)?;
        let given = env::var_os(NAME).map(|name| name.to_string_lossy().into_owned());
        Ok(Some(Self {
            name: given.unwrap_or_else(|| job_name(launcher)),
            rank,
            size,
            is_local: told.unwrap_or(launcher.is_presumed_local()),
            is_presumed: told.is_none(),
        }))
    }

    /// Meets the job's other ranks, if they are all on this machine. Collective.
    pub fn join(&self, timeout: Duration) -> Result<LocalGroup> {
        const INSTEAD: &str = "use MpiGroup or CallbackGroup";
        let Self { name, rank, size, .. } = self;
        match (self.is_local, self.is_presumed) {
            (true, false) => LocalGroup::join(name, *rank, *size, timeout),
            (true, true) => LocalGroup::join(name, *rank, *size, timeout).map_err(|mut error| {
                if let Error::Peer { reason, .. } = &mut error {
                    *reason += &format!("; if the ranks are on several machines, {INSTEAD}");
                }
                error
            }),
            (false, false) => Err(Error::Unsupported(format!(
                "the job's {size} ranks are on several machines; {INSTEAD}"
            ))),
            (false, true) => Err(Error::Unsupported(format!(
                "the job's {size} ranks may be on several machines; {INSTEAD}, or if they share \
                 one set {RANK} and {SIZE}"
            ))),
        }
    }
}

impl LocalGroup {
    /// Joins the [`Job`] that started this process, or is a group of one if none did. Collective.
    ///
    /// It waits for [`JOIN_TIMEOUT`](Self::JOIN_TIMEOUT).
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`] if the job's ranks are or may be on several machines. Otherwise those of
    /// [`Job::from_env`] and [`join`](Self::join).
    pub fn from_env() -> Result<Self> {
        Self::from_env_timeout(Self::JOIN_TIMEOUT)
    }

    /// As [`from_env`](Self::from_env), with another timeout. [`Duration::MAX`] is for ever.
    pub fn from_env_timeout(timeout: Duration) -> Result<Self> {
        match Job::from_env()? {
            Some(job) => job.join(timeout),
            None => Self::join("alone", 0, 1, timeout),
        }
    }

    /// The ranks of another group, which need not be able to pass files. Collective on that group.
    ///
    /// It reads no variable. If the ranks do not share a machine and a network namespace, every
    /// one of them gets [`Error::Unsupported`] at once.
    pub fn from_group(group: &dyn Group, timeout: Duration) -> Result<Self> {
        // Where `/proc` is hidden every rank says 0, and joining tells.
        let machine = hash(fs::read("/proc/sys/kernel/random/boot_id").ok());
        let network = fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino());
        let mine = [machine, network, memfd::unique()].map(u64::to_le);
        let mut all = vec![mine; group.size()];
        let (sent, received) = (bytemuck::bytes_of(&mine), bytemuck::cast_slice_mut(&mut all));
        group.all_gather(sent, received, timeout.into())?;
        if let Some(rank) = all.iter().position(|theirs| theirs[..2] != all[0][..2]) {
            return Err(Error::Unsupported(format!(
                "ranks 0 and {rank} are on different machines or in different network namespaces, \
                 so only a network can carry their heap"
            )));
        }
        Self::join(&format!("group-{:016x}", all[0][2]), group.rank(), group.size(), timeout)
    }
}

fn job_name(launcher: &Launcher) -> String {
    let values: Vec<_> = launcher.identity.iter().filter_map(env::var_os).collect();
    if values.is_empty() {
        return format!("parent-{}", std::os::unix::process::parent_id());
    }
    format!("job-{:016x}", hash(values.iter().map(|value| value.as_bytes())))
}

/// FNV-1a: the standard hasher may differ between two programs of one job.
fn hash(values: impl IntoIterator<Item = impl AsRef<[u8]>>) -> u64 {
    let add = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let add_value = |hash, value: &[u8]| value.iter().chain(&[0]).fold(hash, add);
    values.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, value| add_value(hash, value.as_ref()))
}
