//! When `replay` compares itself with PyTorch, and on what terms.

use serde_json::json;

use crate::job::{GIB, Job, MIB, pickle};
use crate::profiles::counted;
use crate::support::{data, example, fields, json, replay, report_of, text, text_of};

const PEAKS: &str = "baseline_bytes peak_live_bytes peak_reserved_bytes comparable";
const WITH_BASELINE: &str = "peak_live_with_baseline_bytes peak_reserved_with_baseline_bytes";

#[track_caller]
fn assert_not_compared(file: Vec<u8>, words: &[&str]) {
    let (report, text) = (report_of(file.clone(), ""), text_of(file, "--fit"));
    assert_eq!(report["comparable"], false);
    assert!(!text.contains("times"), "{text}");
    assert!(words.iter().all(|words| text.contains(words)), "{text}");
}

/// It loads weights, and then takes three steps.
fn training() -> Job {
    let mut job = Job::default();
    job.segment(GIB, GIB).alloc(GIB, GIB, &[]).segment(2 * GIB, 100 * MIB);
    (0..3).for_each(|_| _ = job.alloc(2 * GIB, 64 * MIB, &[]).free(2 * GIB));
    job
}

#[test]
fn what_was_allocated_before_a_profile_counts_on_both_sides() {
    let file = data("profile_weights_loaded.json");
    let report = json(&mut replay(&file, "--device sim"));
    assert_eq!(fields(&report, PEAKS), json!([9 * GIB, GIB, GIB, true]));
    assert_eq!(fields(&report, WITH_BASELINE), json!([10 * GIB, 10 * GIB]));
    assert_eq!(text(&mut replay(&file, "--device sim")).matches("(1.000 times live)").count(), 2);
}

#[test]
fn a_baseline_counts_only_until_it_is_freed() {
    let gib = GIB as i64;
    let events =
        [counted(1, 8, -4 * gib, 5 * gib, 12 * gib), counted(2, 8, 6 * gib, 11 * gib, 12 * gib)];
    let report = report_of(json!(events).to_string(), "");
    assert_eq!(fields(&report, PEAKS), json!([9 * GIB, 6 * GIB, 6 * GIB, true]));
    assert_eq!(fields(&report, WITH_BASELINE), json!([11 * GIB, 11 * GIB]));
}

#[test]
fn the_peak_just_before_an_earlier_block_is_freed_counts() {
    let gib = GIB as i64;
    // In the second, a thread that the profile does not follow has allocated that block meanwhile.
    for (first, freed) in [(13, 4), (5, 12)] {
        let events = [
            counted(1, 8, 4 * gib, first * gib, 13 * gib),
            counted(2, 16, -freed * gib, (13 - freed).max(4) * gib, 16 * gib),
        ];
        let peak = ((13 - freed).max(4) + freed) * gib;
        assert_eq!(
            fields(&report_of(json!(events).to_string(), ""), WITH_BASELINE),
            json!([peak, peak])
        );
    }
}

#[test]
fn a_cache_from_before_a_profile_is_pointed_out_and_a_large_one_is_not_compared() {
    let profile =
        |reserved: i64| json!([counted(1, 8, 1 << 30, 1 << 30, reserved << 20)]).to_string();
    assert!(!text_of(profile(1100), "").contains("note"));
    assert!(
        text_of(profile(1536), "").contains("PyTorch had reserved 1.50 GiB when the profile began")
    );
    assert_not_compared(profile(10_240).into(), &["before the profile began"]);
}

#[test]
fn frees_that_only_the_counter_shows_are_pointed_out() {
    let events = [1, 2, 3].map(|it| counted(it, u64::from(it) << 30, 1 << 30, 10 << 30, 11 << 30));
    assert!(text_of(json!(events).to_string(), "").contains("counter shows up to 2.00 GiB freed"));
}

#[test]
fn a_profile_without_its_counter_or_its_frees_is_not_compared() {
    let mut event = counted(1, 8, 512, 0, 1 << 30);
    event["args"].as_object_mut().unwrap().remove("Total Allocated");
    assert_not_compared(json!([event]).to_string().into(), &["does not count"]);
    let events = json!([counted(1, 4096, 512, 512, 1 << 21), counted(2, 8192, 512, 512, 1 << 21)]);
    assert_not_compared(events.to_string().into(), &["lacks frees"]);
}

#[test]
fn a_snapshot_with_no_history_is_not_compared() {
    let mut one_entry = training();
    one_entry.alloc(2 * GIB, 100 * MIB, &[]);
    one_entry.history.drain(..one_entry.history.len() - 1);
    let stored =
        ["no_history.pickle", "segment_list.pickle"].map(|it| std::fs::read(data(it)).unwrap());
    let made = [pickle(&json!({"segments": training().segments()})), one_entry.dump()];
    for file in stored.into_iter().chain(made) {
        assert_not_compared(file, &["has no history", "_record_memory_history"]);
    }
    let report = json(&mut replay(&data("no_history.pickle"), "--device sim"));
    assert_eq!(fields(&report, "peak_live_bytes pytorch_reserved_bytes"), json!([GIB, 10 * GIB]));
}

#[test]
fn a_history_that_has_lost_its_start_is_not_compared() {
    let cut = |mut job: Job, entries: usize| {
        job.history.drain(..entries);
        job.dump()
    };
    let (mut with_cache, mut with_frames) = (Job::default(), Job::default());
    with_cache.segment(GIB, 10 * GIB).alloc(GIB, GIB, &[]).free(GIB);
    with_frames.segment(GIB, GIB).alloc(GIB, GIB / 2, &["a.py:f"]);
    with_frames.alloc(GIB + GIB / 2, GIB / 2, &[]).free(GIB + GIB / 2);
    for file in [cut(training(), 4), cut(training(), 5), cut(with_cache, 1), cut(with_frames, 2)] {
        assert_not_compared(file, &["ring buffer", "max_entries"]);
    }
    // A recording that began after the weights were loaded has all that PyTorch reserved for.
    for file in [training().dump(), cut(training(), 2)] {
        assert!(text_of(file, "").contains("PyTorch reserved 1.10 GiB (1.033 times live)"));
    }
}

#[test]
fn a_file_without_pytorchs_figure_is_not_compared() {
    assert_not_compared(std::fs::read(example()).unwrap(), &["no figure from PyTorch"]);
}
