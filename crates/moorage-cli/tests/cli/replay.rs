//! `replay`: its report, its flags and its files.

use std::fs;

use moorage::backend::sim::Sim;
use moorage::{Kind, Pool};

use crate::support::{data, example, fails, json, parse, replay};

const PEAK: u64 = 2_952_621_624;

#[test]
fn the_example_replays_with_a_tight_footprint() {
    for (flags, most) in
        [("host", 1.025), ("sim --growth segments", 1.1), ("sim --domains sim", 1.1)]
    {
        let report = json(&mut replay(&example(), &format!("--device {flags}")));
        let totals =
            ["allocations", "frees", "peak_live_bytes"].map(|key| report[key].as_u64().unwrap());
        assert_eq!(totals, [41081, 40489, PEAK]);
        let footprint = report["peak_reserved_bytes"].as_f64().unwrap() / PEAK as f64;
        assert!((1.0..most).contains(&footprint), "{report}");
        assert!(report["driver_calls"].as_u64() < Some(410), "{report}");
        // The other calls give idle segments back.
        let [registrations, calls] =
            ["registrations", "driver_calls"].map(|key| report[key].as_u64().unwrap());
        assert_eq!((calls / 2..=calls).contains(&registrations), flags.contains("domains"));
    }
}

#[test]
fn a_limit_holds_or_the_replay_says_what_was_live() {
    let report = json(&mut replay(&example(), "--device sim --limit 2.8GiB"));
    assert!(report["peak_reserved_bytes"].as_f64() <= Some(2.8 * 1_073_741_824.0));
    fails(&mut replay(&example(), "--device sim --limit 512M"), 1, "limit 512");
    fails(&mut replay(&example(), "--limit 12parsecs"), 2, "12parsecs");
}

#[test]
fn every_growth_keeps_the_stamps() {
    for device in ["host", "sim"] {
        for growth in ["pages", "segments", "pass-through"] {
            let flags = format!("--device {device} --growth {growth} --verify");
            assert_eq!(json(&mut replay(&data("mlp-cpu.json.gz"), &flags))["verified"], true);
        }
    }
}

#[test]
fn placements_honour_streams() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, out) = (folder.path().join("trace"), folder.path().join("out.csv"));
    let rows = "op,id,size,stream\nalloc,7,4096,0\nfree,7,4096,0\nalloc,-8,4096,1\nalloc,9,4096,0\nalloc,3,0,0";
    fs::write(&trace, rows).unwrap();
    json(replay(&trace, "--device sim --placements").arg(&out));
    let written = fs::read_to_string(out).unwrap();
    let rows: Vec<Vec<_>> = written.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>(), ["id", "7", "-8", "9", "3"]);
    assert!(rows[1][1] != rows[2][1] && rows[1][1..] == rows[3][1..], "{written}");
}

#[test]
fn no_file_is_lost_to_a_bad_run() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, out) = (folder.path().join("trace.csv"), folder.path().join("out"));
    fs::write(&trace, "op,id,size\nalloc,1,9000000\n").unwrap();
    fs::write(&out, "earlier").unwrap();
    fails(replay(&trace, "--device host --plot").arg(&trace), 2, "it is the trace");
    fails(replay(&trace, "--device host --plot").arg(out.join("missing/x.svg")), 2, "cannot write");
    fails(replay(&trace, "--device host --limit 1M --placements").arg(&out), 1, "out of memory");
    assert_eq!(fs::read_to_string(&out).unwrap(), "earlier");
    assert_eq!(parse(fs::read(&trace).unwrap()).peak_live, 9_000_000);
    fails(&mut replay(&folder.path().join("absent"), "--device host"), 2, "absent");
    fails(&mut replay(folder.path(), "--device host"), 2, "directory");
}

#[test]
fn names_stay_text_in_the_plot_and_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let (trace, plot) = (folder.path().join("<script>&\x1b[2J"), folder.path().join("plot.svg"));
    for rows in
        ["op,id,size\n", "op,id,size\nalloc,1,0\n", "op,id,size\nalloc,1,5\nfree,1,5\nfree,2,5\n"]
    {
        fs::write(&trace, rows).unwrap();
        let output = replay(&trace, "--device host --plot").arg(&plot).output().unwrap();
        let svg = fs::read_to_string(&plot).unwrap();
        assert!(output.status.success() && !output.stdout.contains(&0x1b), "{output:?}");
        assert!(
            svg.contains("&lt;script&gt;&amp;") && !svg.contains(['\x1b']) && !svg.contains("NaN")
        );
    }
    assert_eq!(json(&mut replay(&trace, "--device host"))["unmatched_frees"], 1);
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

    let report = json(replay(&first, "--device sim").env("MOORAGE_TRACE", &second));
    assert_eq!(
        (&report["peak_live_bytes"], &report["streams"]),
        (&(1000 + (3 << 20)).into(), &2.into())
    );
    assert_eq!(parse(fs::read(second).unwrap()), parse(fs::read(first).unwrap()));
}

#[test]
fn verifying_takes_a_key_in_each_domain() {
    let flags = "--device host --domains sim,shm --verify";
    let report = json(&mut replay(&data("mlp-cpu.json.gz"), flags));
    assert_eq!(report["domains"], serde_json::json!(["shm", "sim"]));
    assert!(report["verified"] == true && report["registrations"].as_u64() > Some(1), "{report}");
}

#[test]
fn shared_memory_cannot_grow_by_pages() {
    let flags = "--device host --domains shm --growth pages";
    fails(&mut replay(&data("mlp-cpu.json.gz"), flags), 2, "cannot grow by pages");
}

#[test]
fn registered_pages_are_tight_and_seldom_registered() {
    let report =
        json(&mut replay(&example(), "--device host --growth pages --domains sim --verify"));
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!(number("peak_reserved_bytes") <= 1.08 * PEAK as f64, "{report}");
    assert!((1.0..=0.02 * number("allocations")).contains(&number("registrations")), "{report}");
    assert!((1.0..=number("registrations")).contains(&number("peak_keys")), "{report}");
    assert!(number("peak_registered_bytes") >= PEAK as f64, "{report}");
    assert_eq!(report["domains_without_overlap"], serde_json::json!([]));
}
