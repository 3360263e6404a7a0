//! Starting the ranks of a job on this machine.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

use super::{check_size, job, launchers};
use crate::backend::host::memfd;
use crate::error::{Error, Result};
use crate::sync::Deadline;

/// How long the other ranks have to report a failure and end by themselves.
const GRACE: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(2);

/// Runs `size` copies of `command` as one job, and waits for them all.
///
/// Each finds the others with [`LocalGroup::from_env`](super::LocalGroup::from_env). When one
/// fails, the rest have a second to end and are then killed, and [`Error::Peer`] names it and its
/// status. They are also killed if this process dies. Nothing reads a piped output.
pub fn launch(mut command: Command, size: usize) -> Result<()> {
    check_size(size)?;
    command.env(job::NAME, format!("launch-{:016x}", memfd::unique()));
    command.env(launchers::SIZE, size.to_string());
    let launcher = getpid();
    let follow_launcher = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(launcher) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(follow_launcher) };

    let mut running = Running(Vec::new());
    for rank in 0..size {
        let child = command.env(launchers::RANK, rank.to_string()).spawn().map_err(|cause| {
            let name = format!("the program {:?}", command.get_program());
            Error::Unavailable { name, reason: cause.to_string() }
        })?;
        running.0.push((rank, child));
    }

    let (mut failures, mut deadline) = (Vec::new(), Deadline::NEVER);
    while !running.0.is_empty() && !deadline.has_passed() {
        std::thread::sleep(NAP);
        let was_well = failures.is_empty();
        running.reap(&mut failures)?;
        if was_well && !failures.is_empty() {
            deadline = Deadline::after(GRACE);
        }
    }
    // Peers can notice a crash, and exit, before the kernel has finished with the crashed rank.
    let cause = failures.iter().find(|(_, status)| status.signal().is_some()).or(failures.first());
    cause.map_or(Ok(()), |&(rank, status)| {
        Err(Error::Peer { rank, reason: format!("ended with {status}") })
    })
}

/// Ranks that have not been seen to end. Dropping it kills them.
struct Running(Vec<(usize, Child)>);

impl Running {
    fn reap(&mut self, failures: &mut Vec<(usize, ExitStatus)>) -> Result<()> {
        let mut outcome = Ok(());
        self.0.retain_mut(|(rank, child)| {
            match child.try_wait() {
                Ok(None) => return true,
                Ok(Some(status)) => failures.extend((!status.success()).then_some((*rank, status))),
                // Someone else reaped it, so its id is no longer ours to kill.
                Err(cause) => outcome = Err(Error::os("waitpid", cause)),
            }
            false
        });
        outcome
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.0.retain_mut(|(_, child)| child.kill().is_ok());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}
