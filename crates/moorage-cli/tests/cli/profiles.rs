//! Traces of PyTorch's profiler.

use moorage_cli::trace::Trace;
use serde_json::{Value, json};

use crate::support::{data, parse, refused, text_of, totals};

fn event(time: f64, bytes: i64, address: u64, device: i64) -> Value {
    let args = json!({"Bytes": bytes, "Addr": address, "Device Type": i64::from(device >= 0), "Device Id": device, "Total Reserved": 4096 * device.max(0)});
    json!({"name": "[memory]", "ph": "i", "ts": time, "args": args})
}

/// An event of the first GPU, with the allocator's counters after it.
pub(crate) fn counted(time: u32, address: u64, bytes: i64, allocated: i64, reserved: i64) -> Value {
    let mut event = event(time.into(), bytes, address, 0);
    event["args"]["Total Allocated"] = allocated.into();
    event["args"]["Total Reserved"] = reserved.into();
    event
}

#[test]
fn frees_on_another_thread_are_inferred_when_their_bytes_are_allocated_again() {
    // The third has the address of the first, and the fourth covers the end of the second.
    let blocks = [(1000, 100), (2000, 100), (1000, 60), (2050, 500)];
    let events = blocks.map(|(address, bytes)| event(1.0, bytes, address, -1));
    let trace = parse(json!(events).to_string());
    assert_eq!((totals(&trace), trace.inferred_frees), ((4, 2, 560), 2));
    assert!(text_of(json!(events).to_string(), "").contains("Inferred 2 frees"));
}

#[test]
fn a_gpus_counter_says_whether_a_free_is_missing() {
    for (allocated, expected) in [(9600, (2, 1, 600)), (9700, (2, 0, 700))] {
        let events =
            [counted(1, 1000, 100, 9100, 1 << 21), counted(2, 900, 600, allocated, 1 << 21)];
        assert_eq!(totals(&parse(json!(events).to_string())), expected);
    }
}

#[test]
fn a_real_profile_gives_its_totals() {
    assert_eq!(
        totals(&Trace::read(&data("mlp-cpu.json.gz"), None).unwrap()),
        (211, 195, 10_158_264)
    );
}

#[test]
fn events_are_sorted_by_time_and_split_by_device() {
    let other = json!({"name": 7, "ts": "soon", "args": [1]});
    let events = [
        event(3.0, -512, 16, 1),
        other,
        event(2.5, 512, 16, 1),
        event(1.0, -8, 99, 1),
        event(1.0, 7, 16, -1),
    ];
    let file = json!({"schemaVersion": 1, "traceEvents": events}).to_string();
    let busiest = parse(file.clone());
    assert_eq!((totals(&busiest), busiest.unmatched_frees), ((1, 1, 512), 1));
    assert_eq!(
        (busiest.recorded_reserved, busiest.devices),
        (Some(4096), vec!["cuda:1".into(), "cpu".into()])
    );

    let chosen = |device| Trace::parse(file.clone().into(), Some(device));
    assert_eq!(totals(&chosen("CPU").unwrap()), (1, 0, 7));
    assert_eq!(totals(&chosen("1").unwrap()), (1, 1, 512));
    assert!(format!("{:#}", chosen("cuda:0").unwrap_err()).contains("only cuda:1, cpu"));
}

#[test]
fn unusable_profiles_say_what_they_lack() {
    refused(r#"{"traceEvents": [{"name": "add"}]}"#, "profile_memory=True");
    refused(r#"{"events": []}"#, "traceEvents");
    refused(
        r#"[{"name": "[memory]", "ts": 1, "args": {"Bytes": 8, "Device Type": 0, "Device Id": -1}}]"#,
        "no Addr",
    );
    refused("{\"traceEvents\": [\n{\"name\": \"[memory]\", \"ts\": 1, \"args\": {}}]}", "line 2");
    refused(format!(r#"{{"traceEvents": [{{"args": {}"#, "[".repeat(1_000_000)), "EOF");
}
