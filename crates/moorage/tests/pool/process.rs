//! Tests that need a process to themselves.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::{env, thread};

use moorage::backend::host::Host;
use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{Access, Error, Kind, Pool, Result};
use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getuid, setrlimit, waitpid};

use crate::support::*;

/// Runs the calling test again in a new process, where it calls `body`.
pub(crate) fn alone(body: impl FnOnce() -> Result<()>) {
    alone_with(&[], body);
}

/// As [`alone`], with more variables. Returns whether this is the first process.
pub(crate) fn alone_with(variables: &[(&str, &str)], body: impl FnOnce() -> Result<()>) -> bool {
    const MARKER: &str = "MOORAGE_TEST_ALONE";
    if env::var_os(MARKER).is_some() {
        body().unwrap();
        return false;
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture"]);
    let output = command.env(MARKER, "1").envs(variables.iter().copied()).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|b| String::from_utf8_lossy(b));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{stderr}");
    true
}

/// Gives a forked child its copy of `inherited`, and returns the parent's once the child is done.
fn fork<T>(inherited: T, child: impl FnOnce(T)) -> T {
    // SAFETY: the only other thread is the harness's, which holds no lock while it waits for us.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    if pid == 0 {
        let failed = catch_unwind(AssertUnwindSafe(|| child(inherited))).is_err();
        // SAFETY: the child ends here, without running the parent's exit handlers.
        unsafe { libc::_exit(failed.into()) };
    }
    let (_, status) = waitpid(Pid::from_raw(pid), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
    inherited
}

#[test]
fn a_forked_child_calls_no_driver_and_the_parent_carries_on() {
    alone(|| {
        let sim = Sim::new();
        let registered = on_device(&sim, Growth::Segments).require(sim.domain().domain());
        for (builder, stream) in
            [(on_device(&sim, Growth::Pages), sim.stream()?), (registered, sim.foreign_stream()?)]
        {
            let pool = builder.build()?;
            let lent = pool.alloc(64)?.lend(Access::LOCAL)?;
            let parts = (filled(&pool, 64, 7, &stream), lent, stream, pool);
            let (mut buffer, (loan, ticket), ..) =
                fork(parts, |(mut buffer, lent, stream, pool)| {
                    let (calls, held) = (sim.calls(), sim.allocations());
                    assert_eq!(pool.alloc(64 * MIB).unwrap_err(), Error::Forked);
                    assert_eq!(pool.trim(), Err(Error::Forked));
                    assert_eq!(buffer.wait(), Err(Error::Forked));
                    assert_eq!(buffer.fill(0, &stream), Err(Error::Forked));
                    drop((pool, stream, buffer, lent));
                    assert_eq!(
                        (moorage::collect(), sim.calls(), sim.allocations()),
                        (0, calls, held)
                    );
                    assert_clean(&sim);
                });
            complete(ticket);
            buffer.wait()?;
            assert!(holds(&sim, &buffer, 7) && loan.poll()?);
        }
        assert_all_released(&sim);
        Ok(())
    });
}

#[test]
fn a_forked_child_can_make_pools_of_its_own() {
    alone(|| {
        let orphan = on_host(Growth::Pages).build()?.alloc(64)?;
        fork(orphan, |orphan| {
            drop(orphan);
            let pool = on_host(Growth::Pages).build().unwrap();
            pool.alloc(64).unwrap().as_mut_slice().unwrap().fill(1);
            assert_eq!(pool.trim(), Ok(2 * MIB));
        });
        Ok(())
    });
}

#[test]
fn pinning_past_the_limit_names_it_and_the_request_and_leaks_nothing() {
    alone(|| {
        let limit = Some(64 * KIB as u64);
        setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
        if getuid().is_root() {
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
        }
        let pool = Pool::builder(Host::source(Kind::Pinned)?).build()?;
        let error = out_of_memory(pool.alloc(MIB));
        assert!(error.to_string().contains("RLIMIT_MEMLOCK") && error.reserved == 0);
        assert_eq!(error.cause, Some(Error::LockedMemoryLimit { requested: MIB, limit: 64 * KIB }));
        assert_eq!(pool.alloc(64 * KIB)?.as_mut_slice()?.len(), 64 * KIB);
        Ok(())
    });
}
