//! Functions that no driver has, with which a test counts calls and makes them fail.
//! The last one serves the double of the runtime.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::Mutex;

use crate::access::Sort;
use crate::device::gpu_numbered;
use crate::entry::entries;
use crate::state::{lock, state};
use crate::status::{Outcome, Status};
use crate::stream::synchronize_device;

struct Ledger {
    calls: BTreeMap<&'static str, usize>,
    failures: Vec<Failure>,
}

struct Failure {
    part: String,
    skip: usize,
    status: Status,
}

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { calls: BTreeMap::new(), failures: Vec::new() });

/// Counts a call, and fails it if a test has asked for that.
pub(crate) fn count(name: &'static str) -> Outcome {
    let mut ledger = lock(&LEDGER);
    *ledger.calls.entry(name).or_default() += 1;
    let Some(place) = ledger.failures.iter().position(|it| name.contains(&it.part)) else {
        return Ok(());
    };
    let failure = &mut ledger.failures[place];
    if failure.skip > 0 {
        failure.skip -= 1;
        return Ok(());
    }
    Err(ledger.failures.remove(place).status)
}

/// How many calls so far had `part` in their names.
#[unsafe(no_mangle)]
unsafe extern "C" fn moorage_double_calls(part: *const c_char) -> usize {
    // SAFETY: the caller passes a C string.
    let part = unsafe { CStr::from_ptr(part) }.to_string_lossy();
    lock(&LEDGER).calls.iter().filter(|(name, _)| name.contains(&*part)).map(|(_, n)| n).sum()
}

/// Lets `skip` calls with `part` in their names pass, then answers one with `status` instead.
#[unsafe(no_mangle)]
unsafe extern "C" fn moorage_double_fail(part: *const c_char, skip: usize, status: Status) {
    lock(&LEDGER).failures.clear();
    // SAFETY: the caller passes a C string.
    unsafe { moorage_double_fail_too(part, skip, status) }
}

/// The same, beside the failures that are still to come and not in their place.
#[unsafe(no_mangle)]
unsafe extern "C" fn moorage_double_fail_too(part: *const c_char, skip: usize, status: Status) {
    // SAFETY: the caller passes a C string.
    let part = unsafe { CStr::from_ptr(part) }.to_string_lossy().into_owned();
    lock(&LEDGER).failures.push(Failure { part, skip, status });
}

/// How many allocations, registrations, ranges, mappings, handles, streams and events are live.
#[unsafe(no_mangle)]
extern "C" fn moorage_double_live() -> usize {
    let state = state();
    // Memory whose free is queued is as good as gone.
    let blocks = state.blocks.values().filter(|block| block.sort != Sort::Freeing).count();
    let memory = blocks + state.ranges.len() + state.physicals.len();
    memory + state.streams.len() - state.default_streams.len() + state.events.len()
}

entries! {
    // Waits for a GPU's work as a free may. Unlike `cuCtxSynchronize`, it spoils no capture.
    fn moorage_double_drain(device: i32) {
        synchronize_device(gpu_numbered(device)?)
    }
}
