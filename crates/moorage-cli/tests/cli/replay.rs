//! `replay` on each growth and with domains.

use crate::support::{EXAMPLE_PEAK as PEAK, data, example, fails, json, replay};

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
fn every_growth_keeps_the_stamps() {
    for device in ["host", "sim"] {
        for growth in ["pages", "segments", "pass-through"] {
            let flags = format!("--device {device} --growth {growth} --verify");
            assert_eq!(json(&mut replay(&data("mlp-cpu.json.gz"), &flags))["verified"], true);
        }
    }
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
