//! PyTorch's memory snapshots, pickled here as Python's protocol 4 would.

use moorage_cli::trace::Trace;
use serde_json::{Value, json};

use crate::support::{parse, refused, totals};

const BASE: u64 = 0x7F00_0000_0000;

fn encode(value: &Value) -> Vec<u8> {
    match value {
        Value::Number(number) => {
            [&b"\x8a\x08"[..], &number.as_i64().unwrap().to_le_bytes()].concat()
        }
        Value::String(text) => [&[0x8C, text.len() as u8], text.as_bytes(), b"\x94"].concat(),
        Value::Array(items) => {
            [b"]\x94(".into(), items.iter().flat_map(encode).collect::<Vec<_>>(), b"e".into()]
                .concat()
        }
        Value::Object(fields) => {
            let pairs = fields.iter().flat_map(|(key, value)| [encode(&json!(key)), encode(value)]);
            [b"}\x94(".into(), pairs.flatten().collect::<Vec<_>>(), b"u".into()].concat()
        }
        _ => b"N".into(),
    }
}

fn pickle(value: &Value) -> Vec<u8> {
    [&b"\x80\x04"[..], &encode(value), b"."].concat()
}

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
fn a_pickle_is_only_ever_data() {
    refused(&b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R."[..], "asks for a class");
    refused(&b"\x80\x02cbuiltins\nprint\n)R."[..], "asks for a class");
}

#[test]
fn nesting_and_sharing_cannot_make_reading_slow() {
    refused([&b"\x80\x04"[..], &[b'('; 5000]].concat(), "nests more than 1000");
    refused([&b"\x80\x04N"[..], &[0x85; 1_000_000], b"."].concat(), "no device_traces");
    // A thousand devices share one history of a thousand references to one entry.
    let marker = encode(&json!({"action": "snapshot"}));
    let history =
        [&b"]r\0\0\0\x01("[..], &marker, b"r\0\0\0\x02", &b"j\0\0\0\x02".repeat(1000), b"e"]
            .concat();
    let key = encode(&json!("device_traces"));
    refused(
        [&b"\x80\x04}"[..], &key, b"](", &history, &b"j\0\0\0\x01".repeat(1000), b"es."].concat(),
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
