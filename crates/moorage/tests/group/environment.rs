//! Reading the variables of each launcher.

use moorage::backend::shm::{Job, LocalGroup};
use moorage::symmetric::Group;

use crate::ranks::{is_copy, this_test};
use crate::support::in_threads;

/// Runs a copy of the test for each list of variables, all at once, and returns what each said.
fn answers(environments: &[String]) -> Vec<String> {
    let commands = environments.iter().map(|variables| {
        let mut command = this_test();
        let marker = command.get_envs().map(|(name, _)| name.to_owned()).next().unwrap();
        let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        command.env_clear().env(marker, "1").envs(pairs);
        command
    });
    in_threads(commands, |mut command| String::from_utf8(command.output().unwrap().stderr).unwrap())
}

/// Rank `R` of 2, in the job `J`.
const LAUNCHERS: [&str; 4] = [
    "MOORAGE_RANK={R} MOORAGE_SIZE=2 MOORAGE_JOB={J}",
    "RANK={R} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none MASTER_PORT={J}",
    "OMPI_COMM_WORLD_RANK={R} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 \
     PMIX_NAMESPACE={J}",
    "SLURM_PROCID={R} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 \
     SLURM_JOB_ID=7 SLURM_STEP_ID={J}",
];

fn say_group() {
    match LocalGroup::from_env() {
        Ok(group) => eprint!("{} of {}", group.rank(), group.size()),
        Err(error) => eprint!("{error}"),
    }
}

#[test]
fn two_jobs_of_each_launcher_form_their_own_groups() {
    if is_copy() {
        return say_group();
    }
    for launcher in LAUNCHERS {
        let variables = |place: usize| {
            let job = format!("{}{}", std::process::id(), place / 2);
            launcher.replace("{R}", &(place % 2).to_string()).replace("{J}", &job)
        };
        assert_eq!(answers(&[0, 1, 2, 3].map(variables)), ["0 of 2", "1 of 2", "0 of 2", "1 of 2"]);
    }
}

#[test]
fn ranks_of_a_nameless_job_meet_through_their_parent() {
    if is_copy() {
        return say_group();
    }
    let ranks = [0, 1].map(|rank| format!("PMI_RANK={rank} PMI_SIZE=2 MPI_LOCALNRANKS=2"));
    assert_eq!(answers(&ranks), ["0 of 2", "1 of 2"]);
}

#[test]
fn the_innermost_launcher_counts() {
    if is_copy() {
        let job = Job::from_env().unwrap();
        return eprint!("{:?}", job.map(|job| (job.rank, job.size, job.is_local)));
    }
    let slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2";
    let cases = [
        "SLURM_PROCID=0 SLURM_NTASKS=8 RANK=3".into(),
        format!("{slurm} PMI_RANK=1 PMI_SIZE=2"),
        format!("{slurm} RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4"),
        format!("{slurm} RANK=5 WORLD_SIZE=8 MOORAGE_RANK=2 MOORAGE_SIZE=3"),
    ];
    let expected = ["None", "Some((1, 2, false))", "Some((5, 8, false))", "Some((2, 3, true))"];
    assert_eq!(answers(&cases), expected);
}

#[test]
fn odd_environments_are_explained() {
    if is_copy() {
        return say_group();
    }
    let cases = [
        ("", "0 of 1"),
        ("MOORAGE_RANK=0", "invalid MOORAGE_SIZE: it is not set"),
        ("RANK=-1 WORLD_SIZE=2", "invalid RANK: \"-1\" is not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "2 is not below"),
        ("RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", "on several machines"),
    ];
    for (answer, (_, words)) in answers(&cases.map(|case| case.0.into())).iter().zip(cases) {
        assert!(answer.contains(words), "{answer}");
    }
}
