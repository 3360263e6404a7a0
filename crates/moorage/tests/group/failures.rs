//! Ranks that die, dawdle or disagree.

use std::os::fd::AsFd;
use std::time::Instant;

use moorage::backend::shm::{Job, LocalGroup};
use moorage::symmetric::Group;
use moorage::{Error, Result};

use crate::ranks::{LONG, die, in_processes, is_copy, this_test};
use crate::support::{SHORT, assert_blames, assert_invalid, in_threads, unique_name};

/// Kills each of three ranks in turn, in a job of its own. No launcher ends the survivors.
fn survivors_name_the_dead(collective: impl Fn(&LocalGroup) -> Result<()>) {
    if is_copy() {
        let victim = std::env::var("VICTIM").unwrap().parse().unwrap();
        let group = LocalGroup::from_env().unwrap();
        collective(&group).unwrap();
        if Job::from_env().unwrap().unwrap().rank == victim {
            die();
        }
        let start = Instant::now();
        assert_blames(collective(&group), victim, "died");
        assert!(start.elapsed() < LONG / 2);
        return assert_blames(group.barrier(LONG.into()), victim, "died");
    }
    for victim in 0..3 {
        let name = unique_name();
        let mut commands = [this_test(), this_test(), this_test()];
        in_threads(commands.iter_mut().enumerate(), |(rank, command)| {
            command.env("MOORAGE_JOB", &name).env("MOORAGE_SIZE", "3");
            command.env("MOORAGE_RANK", rank.to_string()).env("VICTIM", victim.to_string());
            let output = command.output().unwrap();
            assert_eq!(output.status.code(), (rank != victim).then_some(0), "{output:?}");
        });
    }
}

#[test]
fn a_killed_rank_fails_an_all_gather() {
    survivors_name_the_dead(|group| group.all_gather(&[1; 100], &mut [0; 300], LONG.into()));
}

#[test]
fn a_killed_rank_fails_an_exchange_of_files() {
    survivors_name_the_dead(|group| {
        group.exchange_files(std::io::stderr().as_fd(), &mut |_, _| {}, LONG.into())
    });
}

#[test]
fn a_rank_that_drops_its_group_is_named() {
    in_threads(LocalGroup::threads(4).unwrap(), |group| {
        if group.rank() != 2 {
            assert_blames(group.barrier(LONG.into()), 2, "left the group");
        }
    });
}

#[test]
fn a_late_rank_is_named_to_all_and_to_itself() {
    let ranks = LocalGroup::threads(2).unwrap();
    let start = Instant::now();
    assert_blames(ranks[0].barrier(SHORT.into()), 1, "did not arrive within 200ms");
    assert!((SHORT..LONG / 2).contains(&start.elapsed()));
    for group in ranks.iter().rev() {
        assert_blames(group.barrier(LONG.into()), 1, "did not arrive within 200ms");
    }
}

#[test]
fn different_lengths_give_every_rank_one_error() {
    in_processes(&[3], |group| {
        let len = if group.rank() == 2 { 50_000 } else { 8 };
        let outcome = group.all_gather(&vec![0; len], &mut vec![0; 3 * len], LONG.into());
        assert_blames(outcome, 2, "gathering 50000 bytes, but rank 0 is gathering 8 bytes");
        assert_blames(group.barrier(LONG.into()), 2, "50000");
    });
}

#[test]
fn different_calls_give_every_rank_one_error() {
    in_processes(&[2], |group| {
        let outcome = match group.rank() {
            0 => group.barrier(LONG.into()),
            _ => group.exchange_files(std::io::stderr().as_fd(), &mut |_, _| {}, LONG.into()),
        };
        assert_blames(outcome, 1, "exchanging files, but rank 0 is at a barrier");
    });
}

#[test]
fn a_bad_buffer_frees_the_other_ranks() {
    let ranks = LocalGroup::threads(2).unwrap();
    assert_invalid(
        ranks[1].all_gather(&[0; 4], &mut [0; 7], LONG.into()),
        "7 bytes, not 2 times 4",
    );
    assert_blames(ranks[0].barrier(LONG.into()), 1, "an error of its own");
}

#[test]
fn running_out_of_files_frees_the_other_ranks() {
    use rustix::process::{Resource, Rlimit, setrlimit};
    in_processes(&[3], |group| {
        if group.rank() == 1 {
            setrlimit(Resource::Nofile, Rlimit { current: Some(3), maximum: Some(3) }).unwrap();
        }
        match group.exchange_files(std::io::stderr().as_fd(), &mut |_, _| {}, LONG.into()) {
            Err(Error::Exhausted { detail, .. }) if group.rank() == 1 => {
                assert!(detail.contains("ulimit -n"));
            }
            outcome => assert_blames(outcome, 1, "an error of its own"),
        }
    });
}

#[test]
fn a_forked_child_that_drops_the_group_leaves_it_whole() {
    in_processes(&[2], |group| {
        // SAFETY: the only other thread is the harness's, which holds no lock while it waits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(group);
            // SAFETY: the child ends here, without running the parent's exit handlers.
            unsafe { libc::_exit(0) };
        }
        // SAFETY: the status may be null.
        assert_eq!(unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) }, child);
        // Long enough for the peer to look for deaths.
        std::thread::sleep(SHORT * group.rank() as u32);
        group.barrier(LONG.into()).unwrap();
    });
}
