//! The files that `replay` writes, and those that it must leave alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use moorage::backend::sim::Sim;
use moorage::{Kind, Pool};
use tempfile::TempDir;

use crate::job::{GIB, Job};
use crate::support::{data, fails, json, oom_example, parse, replay, stopped, text};

const ROWS: &str = "op,id,size\nalloc,1,9000000\n";

fn folder_with(name: &str, content: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join(name);
    fs::write(&file, content).unwrap();
    (folder, file)
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap()
}

/// The trace's own name, and others that lead to it.
fn names_of(trace: &Path) -> [PathBuf; 4] {
    let [soft, hard, folder] = ["soft", "hard", "folder"].map(|it| trace.with_file_name(it));
    symlink(trace.file_name().unwrap(), &soft).unwrap();
    fs::hard_link(trace, &hard).unwrap();
    symlink(".", &folder).unwrap();
    [trace.into(), soft, hard, folder.join(trace.file_name().unwrap())]
}

fn plot_of(file: impl AsRef<[u8]>, flags: &str) -> String {
    let (folder, trace) = folder_with("trace", file);
    let plot = folder.path().join("plot.svg");
    json(replay(&trace, &format!("--device sim {flags} --plot")).arg(&plot));
    read(&plot)
}

#[test]
fn no_output_may_be_the_trace_or_the_other_output() {
    let (folder, trace) = folder_with("trace.csv", ROWS);
    let names = names_of(&trace);
    for (input, output) in names.iter().flat_map(|input| names.iter().map(move |it| (input, it))) {
        for flag in ["--plot", "--placements"] {
            fails(replay(input, "--device sim").arg(flag).arg(output), 2, "it is the trace");
        }
    }
    let [out, link] = ["out", "link"].map(|it| folder.path().join(it));
    symlink(&out, &link).unwrap();
    fails(replay(&trace, "--plot").arg(&out).arg("--placements").arg(&link), 2, "another output");
    assert_eq!((read(&trace), out.exists()), (ROWS.into(), false));
}

#[test]
fn the_replay_does_not_record_over_its_trace() {
    let (folder, trace) = folder_with("run.1.csv", ROWS);
    let [first, out] = ["run.csv", "out"].map(|it| folder.path().join(it));
    fs::write(&first, "of the first pool").unwrap();
    for name in names_of(&trace).into_iter().chain([first.clone(), out.clone()]) {
        let mut command = replay(&trace, "--device sim --fit --placements");
        let report = json(command.arg(&out).env("MOORAGE_TRACE", name));
        assert!(report["notes"][0].as_str().unwrap().contains("MOORAGE_TRACE was ignored"));
    }
    assert_eq!((read(&trace), read(&first)), (ROWS.into(), "of the first pool".into()));
    assert!(read(&out).starts_with("id,address,size\n1,"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 6);
}

#[test]
fn a_recorded_trace_replays_as_it_ran() {
    let folder = tempfile::tempdir().unwrap();
    let (first, second) = (folder.path().join("first.csv"), folder.path().join("second.csv"));
    let sim = Sim::new();
    let pool = Pool::builder(sim.source(Kind::Device).unwrap()).trace(&first).build().unwrap();
    let (kept, stream) = (pool.alloc(1000).unwrap(), sim.stream().unwrap());
    pool.alloc_on(3 << 20, &stream).unwrap().fill(0, &stream).unwrap();
    drop((kept, pool));
    assert_eq!(fs::read(&first).unwrap(), fs::read(data("recorded-v1.csv")).unwrap());

    let report = json(replay(&first, "--device sim --fit").env("MOORAGE_TRACE", &second));
    assert_eq!(
        (&report["peak_live_bytes"], &report["streams"]),
        (&(1000 + (3 << 20)).into(), &2.into())
    );
    assert_eq!(parse(fs::read(second).unwrap()), parse(fs::read(first).unwrap()));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
}

#[test]
fn a_failed_run_leaves_earlier_files_as_they_were() {
    let (folder, trace) = folder_with("trace.csv", ROWS);
    let [out, recorded, bad] = ["out", "recorded", "bad"].map(|it| folder.path().join(it));
    [&out, &recorded, &bad].into_iter().for_each(|file| fs::write(file, "earlier").unwrap());
    let run = |trace: &Path, flags: &str| {
        let mut command = replay(trace, flags);
        command.arg("--placements").arg(&out).env("MOORAGE_TRACE", &recorded);
        command
    };
    fails(&mut run(&bad, "--device host"), 2, "no line has the columns");
    fails(&mut run(&folder.path().join("absent"), "--device host"), 2, "absent");
    fails(&mut run(folder.path(), "--device host"), 2, "directory");
    fails(&mut run(&trace, "--device host --domains shm --growth pages"), 2, "cannot grow");
    fails(
        run(&trace, "--device host").arg("--plot").arg(out.join("missing/x.svg")),
        2,
        "cannot write",
    );
    fails(&mut run(&trace, "--device host --plot /dev/full"), 1, "cannot write /dev/full");
    assert!(stopped(&mut run(&trace, "--device host --limit 1M")).1.contains("stays as it was"));
    assert_eq!([read(&out), read(&recorded)], ["earlier"; 2]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
}

#[test]
fn an_output_keeps_its_link_and_its_permissions_and_may_be_a_pipe() {
    let (folder, trace) = folder_with("trace.csv", ROWS);
    let [out, link] = ["out", "link"].map(|it| folder.path().join(it));
    fs::write(&out, "earlier").unwrap();
    fs::set_permissions(&out, Permissions::from_mode(0o640)).unwrap();
    symlink("out", &link).unwrap();
    json(replay(&trace, "--device sim --placements").arg(&link));
    assert!(link.is_symlink() && read(&out).starts_with("id,address,size\n"));
    assert_eq!(fs::metadata(&out).unwrap().permissions().mode() & 0o777, 0o640);
    assert!(
        text(&mut replay(&trace, "--device sim --placements /dev/stdout"))
            .starts_with("id,address")
    );
}

#[test]
fn an_output_that_is_the_redirected_standard_output_loses_nothing() {
    let (folder, trace) = folder_with("trace.csv", ROWS);
    let log = folder.path().join("log");
    fs::write(&log, "before\n").unwrap();
    let appending = fs::File::options().append(true).open(&log).unwrap();
    text(replay(&trace, "--device sim --placements /dev/stdout").stdout(appending));
    assert!(
        read(&log).starts_with("before\nid,address,size\n") && read(&log).contains("peak live")
    );
    fails(replay(&trace, "--plot").arg(folder.path().join("new/")), 2, "names a folder");
}

#[test]
fn placements_honour_streams() {
    let rows = "op,id,size,stream\nalloc,7,4096,0\nfree,7,4096,0\nalloc,-8,4096,1\nalloc,9,4096,0\nalloc,3,0,0";
    let (folder, trace) = folder_with("trace", rows);
    let out = folder.path().join("out.csv");
    json(replay(&trace, "--device sim --placements").arg(&out));
    let written = read(&out);
    let rows: Vec<Vec<_>> = written.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["id", "7", "-8", "9", "3"]);
    assert!(rows[1][1] != rows[2][1] && rows[1][1..] == rows[3][1..], "{written}");
}

#[test]
fn the_plot_has_both_footprints_the_limits_the_failure_and_the_holders() {
    let svg = plot_of(fs::read(oom_example()).unwrap(), "--limit 3.5G --fit");
    for words in [
        ">Moorage reserved<",
        ">PyTorch reserved<",
        ">limit 3.50 GiB<",
        ">smallest limit 3.21 GiB<",
        ">the job's memory 4.00 GiB<",
        ">peak live 3.21 GiB<",
        ">no room for 560.00 MiB<",
        ">serve.py:11 in &lt;module&gt; (4 blocks)<",
    ] {
        assert!(svg.contains(words), "{words}: {svg}");
    }
}

#[test]
fn the_plot_of_a_million_events_is_small() {
    let rows = |index: u64| {
        let failure = if index.is_multiple_of(50) { "allocate failure,0x0,9999999\n" } else { "" };
        format!("allocate,{:#x},{}\nfree,{index:#x},\n{failure}", index + 100, index % 5000 + 1)
    };
    let svg = plot_of(
        "Action,Pointer,Size\n".to_owned() + &(1..=500_000).map(rows).collect::<String>(),
        "",
    );
    assert!(svg.contains("of 500000 buffers") && svg.len() < 2_000_000, "{}", svg.len());
}

#[test]
fn names_stay_text_in_the_plot_and_the_terminal() {
    let name = "<script>&\x1b[2J\u{202E}\u{9B}\n";
    let (mut job, frame) = (Job::default(), format!("{name}.py:{name}"));
    job.segment(GIB, GIB)
        .alloc(GIB, GIB, &[&format!("/site-packages/{frame}"), &frame])
        .oom(GIB, 0);
    let tables = ["op,id,size\n", "op,id,size\nalloc,1,0\n", "op,id,size\nalloc,1,5\nfree,1,5\n"];
    for content in tables.map(Vec::from).into_iter().chain([job.dump()]) {
        let (folder, trace) = folder_with(name, content);
        let plot = folder.path().join("plot.svg");
        let printed = ["", "--json"]
            .map(|flag| text(replay(&trace, &format!("--device sim {flag} --plot")).arg(&plot)));
        let svg = read(&plot);
        assert!(
            svg.contains("&lt;script&gt;&amp;") && !svg.contains("<script") && !svg.contains("NaN")
        );
        assert!(!(printed.concat() + &svg).contains(['\x1b', '\u{202E}', '\u{9B}']));
    }
}
