//! Reading PyTorch's memory snapshots.

use moorage_cli::trace::Trace;
use serde_json::{Value, json};

use crate::job::{encode, pickle};
use crate::support::{parse, refused, totals};

const BASE: u64 = 0x7F00_0000_0000;

fn entry(action: &str, offset: u64, size: i64) -> Value {
    json!({"action": action, "addr": BASE + offset, "size": size, "stream": 0, "frames": [{"line": null}]})
}

/// Its recording starts late: one block is freed without an allocation, and one is live throughout.
fn snapshot() -> Value {
    let history = [
        entry("segment_alloc", 1 << 30, 8192),
        entry("alloc", 1 << 30, 5000),
        entry("free_requested", 512, 300),
        entry("free_completed", 512, 300),
        json!({"action": "oom", "size": 9, "device_free": 0}),
        entry("free_requested", 1 << 30, 5000),
        entry("free_completed", 1 << 30, 5000),
        entry("segment_free", 1 << 30, 8192),
        entry("alloc", 512, 20),
    ];
    let block =
        |state, size, requested| json!({"state": state, "size": size, "requested_size": requested});
    let blocks = [
        block("active_allocated", 512, 100),
        block("active_allocated", 512, 20),
        block("inactive", 3072, 0),
    ];
    let segment =
        json!({"device": 1, "address": BASE, "total_size": 4096, "stream": 0, "blocks": blocks});
    json!({"segments": [segment], "device_traces": [[entry("alloc", 0, 1)], history]})
}

#[test]
fn blocks_from_before_the_recording_are_allocated_first() {
    let trace = parse(pickle(&snapshot()));
    assert_eq!((totals(&trace), trace.preexisting), ((4, 2, 5400), 2));
    assert_eq!(trace.recorded_reserved, Some(4096 + 8192));
    assert_eq!(totals(&Trace::parse(pickle(&snapshot()), Some("cuda:0")).unwrap()), (1, 0, 1));
}

#[test]
fn a_list_of_segments_gives_its_blocks() {
    let trace = parse(pickle(&snapshot()["segments"]));
    assert_eq!((totals(&trace), trace.recorded_reserved), ((2, 0, 120), Some(4096)));
}

#[test]
fn a_free_that_a_history_lacks_is_inferred() {
    let history = [entry("alloc", 0, 100), entry("alloc", 0, 70)];
    let trace = parse(pickle(&json!({"segments": [], "device_traces": [history]})));
    assert_eq!((totals(&trace), trace.inferred_frees), ((2, 1, 100), 1));
}

#[test]
fn a_pickle_is_only_ever_data() {
    refused(&b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R."[..], "asks for a class");
    refused(&b"\x80\x02cbuiltins\nprint\n)R."[..], "asks for a class");
}

#[test]
fn nesting_and_sharing_cannot_make_reading_slow() {
    refused([&b"\x80\x04"[..], &[b'('; 5000]].concat(), "nests more than 1000");
    refused([&b"\x80\x04N"[..], &[0x85; 1_000_000], b"."].concat(), "segment 0");
    refused(&b"\x80\x02Nr\xff\xff\xff\xff."[..], "out of order");
    // A thousand devices share one history of a thousand references to one entry.
    let key = encode(&json!("device_traces"));
    let marker = encode(&json!({"action": "snapshot"}));
    let history = [&b"]\x94("[..], &marker, &b"h\x02".repeat(1000), b"e"].concat();
    refused(
        [&b"\x80\x04}"[..], &key, b"](", &history, &b"h\x01".repeat(1000), b"es."].concat(),
        "repeat",
    );
}

#[test]
fn damage_is_named() {
    let whole = pickle(&snapshot());
    (2..whole.len()).for_each(|len| refused(&whole[..len], "ends early"));
    refused(pickle(&json!({"segments": [], "device_traces": [[]]})), "no memory events");
    refused(
        pickle(&json!({"device_traces": [[entry("alloc", 0, -1)]]})),
        "entry 0 of device 0: its size",
    );
}
