//! Who `replay` says holds the memory.

use serde_json::{Value, json};

use crate::job::{GIB, Job, MIB, encode, pickle};
use crate::support::{fields, parse, report_of};

const LINEAR: &str = "/v/lib/python3.12/site-packages/torch/nn/modules/linear.py:forward";
const MODEL: &str = "/v/lib/python3.12/site-packages/transformers/opt.py:forward";

fn listed(holders: &Value) -> Value {
    holders.as_array().unwrap().iter().map(|it| fields(it, "name bytes blocks")).collect()
}

#[test]
fn a_stack_is_named_by_the_innermost_of_the_users_frames() {
    let user = "/home/a/train.py:step";
    for (stack, name) in [
        (
            &["??:torch::unwind::unwind()", "Blas.cpp:mm", LINEAR, user, "main.py:main"][..],
            "/home/a/train.py:7 in step",
        ),
        (
            &["/src/pytorch/torch/optim/adam.py:step", "/usr/lib/python3.9/copy.py:copy", user],
            "/home/a/train.py:7 in step",
        ),
        (&["/tmp/torchinductor_a/x.py:call", "<frozen runpy>:run", "<stdin>:f"], "<stdin>:7 in f"),
        (&["v\\Lib\\site-packages\\torch\\a.py:f", "b\\a.py:g"], "b\\a.py:7 in g"),
        (
            &[MODEL, "<string>:<module>", "/v/bin/serve:<module>"],
            "transformers/opt.py:7 in forward",
        ),
        (&["??:<unknown>"], "native code"),
        (&["module.py:_call_impl", "model.py:forward"], "model.py:7 in forward"),
        (&["/home/a/torch/net.py:f", user], "/home/a/torch/net.py:7 in f"),
        (
            &[LINEAR, MODEL, "/usr/lib/python3.12/threading.py:run"],
            "transformers/opt.py:7 in forward",
        ),
        (
            &["??:at::empty(long)", "??:at::mul(long)", ":generated::MulBackward0::apply(x)"],
            "generated::MulBackward0::apply",
        ),
        (&["??:torch::unwind::unwind()", "??:at::mul(long)", "??:clone"], "at::mul"),
    ] {
        let trace = parse(Job::default().alloc(GIB, 512, stack).dump());
        assert_eq!(trace.sites[0].frame.to_string(), name);
    }
}

#[test]
fn the_users_code_comes_first_at_the_peak_and_at_a_failure() {
    let mut job = Job::default();
    job.segment(GIB, GIB).alloc(GIB, 300 * MIB, &["??:SumBackward0::apply()"]);
    job.alloc(GIB + 300 * MIB, 100 * MIB, &[LINEAR, MODEL, "train.py:step"]);
    job.alloc(GIB + 400 * MIB, 60 * MIB, &[LINEAR, "train.py:step"]);
    job.alloc(GIB + 500 * MIB, 200 * MIB, &["data.py:load"]).alloc(GIB + 700 * MIB, MIB, &[]);
    let report = report_of(job.free(GIB + 500 * MIB).free(GIB).oom(GIB, 0).dump(), "");
    let (step, sized) =
        (json!(["train.py:7 in step", 160 * MIB, 2]), json!(["blocks of 1.00 MiB", MIB, 1]));
    let at_peak = json!([
        ["data.py:7 in load", 200 * MIB, 1],
        step,
        ["SumBackward0::apply", 300 * MIB, 1],
        sized
    ]);
    assert_eq!(listed(&report["holders"]), at_peak);
    assert_eq!(listed(&report["ooms"][0]["holders"]), json!([step, sized]));
    let holder = &report["holders"][1];
    assert_eq!(fields(holder, "file line function origin"), json!(["train.py", 7, "step", "user"]));
    let inside = json!([
        ["transformers/opt.py:7 in forward", 100 * MIB, 1],
        ["torch/nn/modules/linear.py:7 in forward", 60 * MIB, 1]
    ]);
    assert_eq!(listed(&holder["inside"]), inside);
}

#[test]
fn blocks_with_no_entry_are_named_by_their_own_frames() {
    let mut job = Job::default();
    job.segment(GIB, GIB).alloc(GIB, MIB, &["a.py:f"]);
    let mut oldest = job.segments();
    let block = oldest[0]["blocks"][1].as_object_mut().unwrap();
    let frames = block.remove("frames");
    block.insert("history".into(), json!([{"frames": frames}]));
    for segments in [job.segments(), oldest] {
        let holders = &report_of(pickle(&segments), "")["holders"];
        assert_eq!(listed(holders), json!([["a.py:7 in f", MIB, 1]]));
    }
}

#[test]
fn without_frames_blocks_are_grouped_by_size_or_by_ranges_of_sizes() {
    let holders = |sizes: &mut dyn Iterator<Item = u64>| {
        let rows: String =
            sizes.enumerate().map(|(id, size)| format!("alloc,{id},{size}\n")).collect();
        listed(&report_of(format!("op,id,size\n{rows}"), "")["holders"])
    };
    let repeated = holders(&mut [100, 250, 100, 0, 100].into_iter());
    assert_eq!(repeated, json!([["blocks of 100 B", 300, 3], ["blocks of 250 B", 250, 1]]));
    assert_eq!(holders(&mut (64..128)), json!([["blocks of 64 B to 128 B", 6112, 64]]));
}

#[test]
fn a_stack_that_entries_share_is_read_once() {
    // 100,000 entries refer to one list, which refers 100,000 times to one frame with a long name.
    let frame = encode(&json!({"filename": "??", "name": "x".repeat(1 << 20)}));
    // Each opcode 0x94 gives a value the next number, and `j` refers to one.
    let references_to_next = |file: &[u8]| {
        let number = file.iter().filter(|&&byte| byte == 0x94).count() as u32;
        [&b"j"[..], &number.to_le_bytes()].concat().repeat(100_000)
    };
    let texts = |texts: &[&str]| texts.iter().flat_map(|it| encode(&json!(it))).collect::<Vec<_>>();
    let mut file =
        [b"\x80\x04}(", &*texts(&["segments"]), b"]", &texts(&["device_traces"]), b"]]("].concat();
    file.extend(
        [b"}(", &*texts(&["action", "alloc", "addr"]), b"K\x08", &texts(&["size"]), b"K\x08"]
            .concat(),
    );
    file.extend(texts(&["frames"]));
    file.extend([b"](", &*frame, &references_to_next(&file), b"eu"].concat());
    file.extend([b"\x94", &*references_to_next(&file), b"eau."].concat());
    let trace = parse(file);
    assert_eq!((trace.allocations.len(), trace.sites.len()), (100_001, 1));
    assert!(trace.sites[0].frame.function.len() < 1000);
}
