//! `--limit` and `--fit`.

use std::fs;

use serde_json::json;

use crate::job::{GIB, MIB};
use crate::support::{
    EXAMPLE_PEAK, data, example, fails, fields, json, oom_example, replay, report_of, stopped,
};

#[test]
fn a_limit_holds() {
    let report = json(&mut replay(&example(), "--device sim --limit 2.8GiB"));
    assert!(report["peak_reserved_bytes"].as_f64() <= Some(2.8 * GIB as f64));
    assert_eq!(fields(&report, "completed stop"), json!([true, null]));
    fails(&mut replay(&example(), "--limit 12parsecs"), 2, "12parsecs");
}

#[test]
fn a_run_that_meets_its_limit_reports_up_to_there() {
    let folder = tempfile::tempdir().unwrap();
    let [trace, placements, plot] =
        ["trace", "out.csv", "out.svg"].map(|it| folder.path().join(it));
    let rows = [("alloc", 5, 4), ("alloc", 6, 2), ("free", 5, 4), ("alloc", 7, 16), ("free", 6, 2)];
    let rows = rows.map(|(op, id, size)| format!("{op},{id},{}\n", size * MIB));
    fs::write(&trace, format!("op,id,size\n{}", rows.concat())).unwrap();
    fs::write(&placements, "earlier").unwrap();
    let mut command = replay(&trace, "--device sim --limit 16M --fit --placements");
    let (report, message) = stopped(command.arg(&placements).arg("--plot").arg(&plot));
    assert!(
        message.contains("id 7, after 3 operations") && message.contains("limit 16"),
        "{message}"
    );
    let totals = fields(
        &report,
        "completed allocations frees trace_operations peak_live_bytes smallest_limit_bytes",
    );
    assert_eq!(totals, json!([false, 2, 1, 5, 6 * MIB, 18 * MIB]));
    let stop = fields(&report["stop"], "after_operations id requested_bytes live_bytes");
    assert_eq!(
        (stop, &report["stop"]["holders"][0]["bytes"]),
        (json!([3, 7, 16 * MIB, 2 * MIB]), &json!(2 * MIB))
    );
    let placed = fs::read_to_string(&placements).unwrap();
    assert_eq!(placed.lines().map(|line| &line[..2]).collect::<Vec<_>>(), ["id", "5,", "6,"]);
    let svg = fs::read_to_string(&plot).unwrap();
    assert!(svg.contains(">limit 16.00 MiB") && svg.contains("no room for 16.00 MiB"));

    let output = replay(&trace, "--device host --limit 16M").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("at id 7, after 3 of 5 operations"));
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_limit_is_owned_up_to_and_a_stopped_run_is_not_compared() {
    let report = json(&mut replay(&oom_example(), "--device sim --limit 4G"));
    assert!(report["notes"][0].as_str().unwrap().contains("had a limit"));
    let (report, _) = stopped(&mut replay(&oom_example(), "--device sim --limit 3G"));
    assert_eq!(fields(&report, "comparable completed"), json!([false, false]));
    assert_eq!(report["stop"]["requested_at"], "serve.py:9 in <module>");
}

#[test]
fn the_smallest_limit_works_and_a_byte_less_does_not() {
    for device in ["host", "sim"] {
        let report = json(&mut replay(&example(), &format!("--device {device} --fit")));
        let limit = report["smallest_limit_bytes"].as_u64().unwrap();
        assert!((EXAMPLE_PEAK..=EXAMPLE_PEAK * 102 / 100).contains(&limit), "{limit}");
        json(&mut replay(&example(), &format!("--device {device} --limit {limit}")));
        stopped(&mut replay(&example(), &format!("--device {device} --limit {}", limit - 1)));
    }
}

#[test]
fn the_smallest_limit_is_for_the_flags_that_were_given() {
    let file = data("mlp-cpu.json.gz");
    for flags in [
        "host",
        "sim --growth segments",
        "host --growth pass-through",
        "host --domains sim --verify",
    ] {
        let report = json(&mut replay(&file, &format!("--device {flags} --fit")));
        let limit = &report["smallest_limit_bytes"];
        assert_eq!(
            json(&mut replay(&file, &format!("--device {flags} --limit {limit}")))["completed"],
            true
        );
    }
    assert_eq!(report_of("op,id,size\nalloc,1,0\n", "--fit")["smallest_limit_bytes"], 0);
}

#[test]
fn memory_that_another_stream_has_freed_counts_towards_a_limit() {
    let step = |id: u64| format!("alloc,{id},{GIB},{}\nfree,{id},{GIB},{}\n", id % 3, id % 3);
    let rows = "op,id,size,stream\n".to_owned() + &(0..50).map(step).collect::<String>();
    assert_eq!(report_of(rows, "--fit")["smallest_limit_bytes"], GIB);
}

#[test]
fn a_trace_that_is_too_large_for_the_default_device_is_simulated() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, format!("op,id,size\nalloc,1,{}\n", 16u64 << 40)).unwrap();
    let report = json(&mut replay(file.path(), ""));
    assert_eq!(fields(&report, "device completed"), json!(["sim", true]));
    assert!(report["notes"][0].as_str().unwrap().contains("simulated"));
    let (report, _) = stopped(&mut replay(file.path(), "--device host"));
    assert!(report["stop"]["explanation"].as_str().unwrap().contains("--device sim"));
}
