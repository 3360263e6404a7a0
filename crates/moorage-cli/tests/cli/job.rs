//! PyTorch's memory snapshots, pickled here as Python's protocol 4 would.

use std::collections::BTreeMap;

use serde_json::{Value, json};

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;

pub(crate) fn encode(value: &Value) -> Vec<u8> {
    match value {
        Value::Bool(it) => vec![if *it { 0x88 } else { 0x89 }],
        Value::Number(number) => {
            [&b"\x8a\x08"[..], &number.as_i64().unwrap().to_le_bytes()].concat()
        }
        Value::String(text) => {
            [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes(), b"\x94"].concat()
        }
        Value::Array(items) => {
            [b"]\x94(".into(), items.iter().flat_map(encode).collect::<Vec<_>>(), b"e".into()]
                .concat()
        }
        Value::Object(fields) => {
            let pairs = fields.iter().flat_map(|(key, value)| [encode(&json!(key)), encode(value)]);
            [b"}\x94(".into(), pairs.flatten().collect::<Vec<_>>(), b"u".into()].concat()
        }
        Value::Null => b"N".into(),
    }
}

pub(crate) fn pickle(value: &Value) -> Vec<u8> {
    [&b"\x80\x04"[..], &encode(value), b"."].concat()
}

/// A program on one GPU, which keeps the history and the state that PyTorch would.
#[derive(Default)]
pub(crate) struct Job {
    pub(crate) history: Vec<Value>,
    /// The size of each and its other fields, by address.
    segments: BTreeMap<u64, (u64, Value)>,
    /// The size and the frames of each.
    blocks: BTreeMap<u64, (u64, Value)>,
}

/// `stack` has `file:function` from the innermost frame outwards.
fn frames(stack: &[&str]) -> Value {
    let frame = |text: &&str| {
        let (file, name) = text.split_once(':').unwrap();
        json!({"filename": file, "line": 7, "name": name})
    };
    stack.iter().map(frame).collect()
}

impl Job {
    fn note(&mut self, action: &str, address: u64, size: u64, frames: Value) -> &mut Self {
        let entry = json!({"action": action, "addr": address, "size": size, "frames": frames});
        self.history.push(entry);
        self
    }

    pub(crate) fn segment(&mut self, address: u64, size: u64) -> &mut Self {
        self.segment_with(address, size, json!({}))
    }

    pub(crate) fn segment_with(&mut self, address: u64, size: u64, fields: Value) -> &mut Self {
        let action = if fields["is_expandable"] == true { "segment_map" } else { "segment_alloc" };
        self.segments.insert(address, (size, fields));
        self.note(action, address, size, json!([]))
    }

    pub(crate) fn release(&mut self, address: u64) -> &mut Self {
        let (size, fields) = self.segments.remove(&address).unwrap();
        let action = if fields["is_expandable"] == true { "segment_unmap" } else { "segment_free" };
        self.note(action, address, size, json!([]))
    }

    pub(crate) fn alloc(&mut self, address: u64, size: u64, stack: &[&str]) -> &mut Self {
        self.blocks.insert(address, (size, frames(stack)));
        self.note("alloc", address, size, frames(stack))
    }

    pub(crate) fn free(&mut self, address: u64) -> &mut Self {
        let (size, _) = self.blocks.remove(&address).unwrap();
        self.note("free_requested", address, size, json!([]));
        self.note("free_completed", address, size, json!([]))
    }

    pub(crate) fn oom(&mut self, size: u64, free: u64) -> &mut Self {
        self.history.push(json!({"action": "oom", "size": size, "device_free": free}));
        self
    }

    pub(crate) fn segments(&self) -> Value {
        let segment = |(&start, (size, fields)): (&u64, &(u64, Value))| {
            let (mut blocks, mut end) = (Vec::new(), start);
            for (&address, (size, frames)) in self.blocks.range(start..start + size) {
                blocks.push(json!({"state": "inactive", "size": address - end}));
                blocks.push(json!({"state": "active_allocated", "size": size, "frames": frames}));
                end = address + size;
            }
            blocks.push(json!({"state": "inactive", "size": start + size - end}));
            let mut segment =
                json!({"device": 0, "address": start, "total_size": size, "blocks": blocks});
            segment.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            segment
        };
        self.segments.iter().map(segment).collect()
    }

    pub(crate) fn dump(&self) -> Vec<u8> {
        pickle(&json!({"segments": self.segments(), "device_traces": [self.history]}))
    }
}
