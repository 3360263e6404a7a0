//! What `replay` says of the requests that failed in a recorded program.

use serde_json::{Value, json};

use crate::job::{GIB, Job, MIB};
use crate::profiles::counted;
use crate::support::{data, fields, json, oom_example, replay, report_of, text, text_of};

const FIGURES: &str = "requested_bytes live_bytes reserved_bytes free_bytes largest_gap_bytes";
const VERDICT: &str = "cause moorage_would_serve";

/// Four segments of 1 GiB, each with `kept` bytes live at its start.
fn pinned_segments(kept: u64) -> Job {
    let mut job = Job::default();
    for address in (1..=4).map(|index| index * GIB) {
        job.segment(address, GIB).alloc(address, GIB, &[]).free(address).alloc(address, kept, &[]);
    }
    job
}

fn only_oom(file: Vec<u8>) -> Value {
    let [oom] = &report_of(file, "")["ooms"].as_array().unwrap().clone()[..] else { panic!() };
    oom.clone()
}

#[test]
fn the_device_that_ran_out_is_replayed_even_on_a_small_machine() {
    let file = data("oom_on_second_gpu.pickle");
    let report = json(&mut replay(&file, ""));
    assert_eq!(report["trace_devices"], json!(["cuda:1", "cuda:0"]));
    assert_eq!(
        fields(&report["ooms"][0], FIGURES),
        json!([12 * GIB, 70 * GIB, 70 * GIB, 9 * GIB, 0])
    );
    assert_eq!(fields(&report["ooms"][0], VERDICT), json!(["too_big", false]));
    assert!(
        text(&mut replay(&file, ""))
            .contains("too big: it needed 82.00 GiB at once and had 79.00 GiB")
    );

    let other = json(&mut replay(&file, "--trace-device 0"));
    assert_eq!(fields(&other, "ooms ooms_on_other_devices"), json!([[], {"cuda:1": 1}]));
}

#[test]
fn a_snapshot_from_pytorch_gives_the_figures_of_its_error_message() {
    let report = json(&mut replay(&oom_example(), "--device sim"));
    let figures = [560, 3048, 3048 + 840, 208, 240].map(|size| size * MIB);
    assert_eq!(fields(&report["ooms"][0], FIGURES), json!(figures));
    assert_eq!(fields(&report["ooms"][0], VERDICT), json!(["fragmented", true]));
    assert_eq!(report["ooms"][0]["requested_at"], "serve.py:9 in <module>");
}

#[test]
fn each_failure_has_the_figures_of_its_own_moment() {
    let mut job = pinned_segments(100 * MIB);
    job.oom(2 * GIB, MIB).free(GIB).free(2 * GIB).release(GIB).oom(5 * GIB, GIB + MIB);
    job.alloc(2 * GIB, GIB, &[]).alloc(3 * GIB + 100 * MIB, 900 * MIB, &[]);
    let ooms = &report_of(job.dump(), "")["ooms"];
    assert_eq!(fields(&ooms[0], FIGURES), json!([2 * GIB, 400 * MIB, 4 * GIB, MIB, 924 * MIB]));
    assert_eq!(fields(&ooms[0], VERDICT), json!(["fragmented", true]));
    // The idle segment does not merge with the gap of its neighbour.
    assert_eq!(fields(&ooms[1], FIGURES), json!([5 * GIB, 200 * MIB, 3 * GIB, GIB + MIB, GIB]));
    assert_eq!(fields(&ooms[1], "after_operations cause"), json!([14, "too_big"]));
}

#[test]
fn the_gaps_of_an_expandable_segment_merge() {
    let (mut job, expandable) = (Job::default(), json!({"is_expandable": true}));
    job.segment_with(GIB, GIB, expandable.clone()).segment_with(2 * GIB, GIB, expandable);
    job.alloc(GIB, 512 * MIB, &[]).oom(2 * GIB, 0).release(2 * GIB);
    assert_eq!(only_oom(job.dump())["largest_gap_bytes"], 1536 * MIB);
}

#[test]
fn moorage_is_not_credited_with_what_its_own_pages_would_hold_back() {
    let mut job = Job::default();
    job.segment(GIB, 64 * MIB);
    (0..64).for_each(|block| _ = job.alloc(GIB + block * MIB, MIB, &[]));
    (0..64).step_by(2).for_each(|block| _ = job.free(GIB + block * MIB));
    assert_eq!(
        fields(&only_oom(job.oom(16 * MIB, 0).dump()), VERDICT),
        json!(["fragmented", false])
    );
}

#[test]
fn what_a_graph_keeps_idle_is_no_room() {
    let mut job = Job::default();
    job.segment_with(GIB, 3 * GIB, json!({"segment_pool_id": [1, 0]}));
    job.alloc(GIB, 3 * GIB, &[]).free(GIB).alloc(GIB, GIB, &[]).oom(GIB, MIB);
    let report = report_of(job.dump(), "");
    let oom = fields(&report["ooms"][0], "cause moorage_would_serve largest_gap_bytes");
    assert_eq!((oom, &report["comparable"]), (json!(["too_big", false, 0]), &json!(false)));
}

#[test]
fn free_memory_that_a_cap_withheld_is_no_room() {
    let file = pinned_segments(GIB).oom(GIB, 60 * GIB).dump();
    assert_eq!(fields(&only_oom(file.clone()), VERDICT), json!(["capped", false]));
    assert!(text_of(file, "").contains("set_per_process_memory_fraction"));
    // The cap may have been high enough for an allocator without these gaps.
    let oom = only_oom(pinned_segments(MIB).oom(5 * GIB, 60 * GIB).dump());
    assert_eq!(fields(&oom, VERDICT), json!(["capped", null]));
}

#[test]
fn an_rmm_log_gives_what_it_knows_and_no_more() {
    let report = json(&mut replay(&data("rmm_cut_short.csv"), "--device sim"));
    let oom = &report["ooms"][0];
    assert_eq!(fields(oom, FIGURES), json!([99_000_000_000u64, 30_000_000, null, null, null]));
    assert_eq!(fields(oom, VERDICT), json!(["probably_too_big", null]));

    let log = "Action,Pointer,Size\nallocate,0x10,90000000\nfree,0x10,90000000\nallocate failure,(nil),50000000\n";
    assert_eq!(fields(&only_oom(log.into()), VERDICT), json!(["fragmented", true]));
}

#[test]
fn a_profile_has_failures_too() {
    let gib = GIB as i64;
    let profile = |requested: i64, reserved: i64| {
        let mut failure = counted(2, 0, requested, 10 * gib, reserved);
        failure["name"] = "[OutOfMemory]".into();
        let gpus = json!([{"id": 0, "totalGlobalMem": 16 * GIB}]);
        let events = [counted(1, 4096, gib, 10 * gib, reserved), failure];
        only_oom(json!({"deviceProperties": gpus, "traceEvents": events}).to_string().into())
    };
    let oom = profile(2 * gib, 14 * gib);
    assert_eq!(fields(&oom, FIGURES), json!([2 * GIB, 10 * GIB, 14 * GIB, null, null]));
    assert_eq!(fields(&oom, VERDICT), json!(["fragmented", true]));
    assert_eq!(fields(&profile(5 * gib, 14 * gib), VERDICT), json!(["probably_too_big", null]));
    assert_eq!(fields(&profile(7 * gib, 14 * gib), VERDICT), json!(["too_big", false]));
}

#[test]
fn what_is_freed_after_a_failure_is_no_room_for_it() {
    let (mib, all) = (MIB as i64, 8256 * MIB as i64);
    let block = |index: i64| (1 << 40) + (index * mib) as u64;
    let mut events: Vec<_> =
        (0..64).map(|it| counted(1, block(it), mib, all - (63 - it) * mib, all)).collect();
    events.extend((0..32).map(|it| counted(2, block(2 * it), -mib, all - (it + 1) * mib, all)));
    events.push(counted(3, 0, 16 * mib, all - 32 * mib, all));
    events[96]["name"] = "[OutOfMemory]".into();
    events.push(counted(4, 8, -2048 * mib, all - 2080 * mib, all));
    let oom = only_oom(json!(events).to_string().into());
    assert_eq!(
        fields(&oom, "baseline_bytes cause moorage_would_serve"),
        json!([8 * GIB, "fragmented", null])
    );
}

#[test]
fn moorage_must_also_get_to_a_failure_in_the_memory_that_a_log_shows() {
    let row =
        |action: &str, block: u64, size: u64| format!("{action},{:#x},{}\n", block + 1, size * MIB);
    let mut rows: Vec<_> = (0..64).map(|block| row("allocate", block, 1)).collect();
    rows.extend((0..64).step_by(2).map(|block| row("free", block, 1)));
    rows.extend([row("allocate", 99, 30), row("free", 99, 30)]);
    rows.extend((1..64).step_by(2).map(|block| row("free", block, 1)));
    let log = format!("Action,Pointer,Size\n{}{}", rows.concat(), row("allocate failure", 0, 40));
    assert_eq!(fields(&only_oom(log.into()), VERDICT), json!(["fragmented", null]));
}

#[test]
fn a_request_for_which_pytorch_wants_a_larger_segment_is_not_too_big() {
    let oom = only_oom(pinned_segments(GIB).oom(2 * MIB, 12 * MIB).dump());
    assert_eq!(fields(&oom, VERDICT), json!(["fragmented", true]));
    let explanation = oom["explanation"].as_str().unwrap();
    assert!(explanation.contains("for 20.00 MiB") && explanation.contains("close to full"));
}

#[test]
fn all_of_many_failures_are_listed() {
    let row = |index| format!("allocate,{index:#x},512\nallocate failure,0x0,{index}\n");
    let log = "Action,Pointer,Size\n".to_owned() + &(1..=500).map(row).collect::<String>();
    let ooms = report_of(log.clone(), "")["ooms"].clone();
    assert_eq!(fields(&ooms[250], "requested_bytes live_bytes"), json!([251, 251 * 512]));
    assert_eq!(
        (ooms.as_array().unwrap().len(), &ooms[499]["holders"][0]["blocks"]),
        (500, &json!(500))
    );
    assert_eq!(text_of(log, "").matches("The job ran out of memory").count(), 3);
}

#[test]
fn the_manuals_example_is_what_the_command_prints() {
    let manual = std::fs::read_to_string(data("../../../../docs/command-line.md")).unwrap();
    let shown = manual.split("```").find_map(|block| block.strip_prefix("text\n")).unwrap();
    let output = replay(&oom_example(), "--device sim --fit").output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let untimed: Vec<_> = printed.lines().filter(|line| !line.starts_with("time ")).collect();
    assert_eq!(untimed, shown.lines().collect::<Vec<_>>());
}
