//! Starting ranks, and ending them.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Instant;

use moorage::Error;
use moorage::backend::shm::{LocalGroup, launch};
use moorage::symmetric::Group;

use crate::ranks::{LONG, die, is_copy, launch_copies, this_test};
use crate::support::{assert_blames, assert_invalid};

fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

#[test]
fn a_failed_rank_ends_the_others() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut command = shell("[ $MOORAGE_RANK != 1 ] || exit 3; exec sleep 60");
    command.stdout(writer);
    let start = Instant::now();
    assert_blames(launch(command, 3), 1, "exit status: 3");
    // The pipe ends with the last rank.
    reader.read_to_end(&mut Vec::new()).unwrap();
    assert!(start.elapsed() < LONG / 2);
}

#[test]
fn a_killed_rank_is_blamed_and_not_those_that_followed() {
    if is_copy() {
        let group = LocalGroup::from_env().unwrap();
        if group.rank() == 2 {
            die();
        }
        std::process::exit(group.barrier(LONG.into()).is_err().into());
    }
    assert_blames(launch_copies(3).0, 2, "SIGKILL");
}

#[test]
fn ranks_end_with_their_launcher() {
    if is_copy() {
        return launch(shell("printf . >&2; exec sleep 60"), 2).unwrap();
    }
    let mut launcher = this_test().stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut ranks = launcher.stderr.take().unwrap();
    ranks.read_exact(&mut [0; 2]).unwrap();
    let start = Instant::now();
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    ranks.read_to_end(&mut Vec::new()).unwrap();
    assert!(start.elapsed() < LONG / 2);
}

#[test]
fn bad_arguments_are_refused() {
    assert_invalid(launch(shell("true"), 0), "number of ranks");
    let error = launch(Command::new("/no/such/program"), 2).unwrap_err();
    assert!(matches!(&error, Error::Unavailable { name, .. } if name.contains("/no/such/program")));
}
