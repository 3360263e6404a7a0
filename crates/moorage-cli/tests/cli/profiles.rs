//! Traces of PyTorch's profiler.

use moorage_cli::trace::Trace;
use serde_json::{Value, json};

use crate::support::{data, parse, refused, totals};

fn event(time: f64, bytes: i64, address: u64, device: i64) -> Value {
    let args = json!({"Bytes": bytes, "Addr": address, "Device Type": i64::from(device >= 0), "Device Id": device, "Total Reserved": 4096 * device.max(0)});
    json!({"name": "[memory]", "ph": "i", "ts": time, "args": args})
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
