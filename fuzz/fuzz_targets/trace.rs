//! Any file is refused, or gives a trace that can be replayed.

#![no_main]

use moorage_cli::trace::Trace;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(trace) = Trace::parse(bytes.into(), None) else { return };
    let (mut is_live, mut live, mut peak) = (vec![false; trace.allocations.len()], 0, 0);
    for op in &trace.ops {
        let index = op.allocation as usize;
        assert_eq!(std::mem::replace(&mut is_live[index], !op.is_free), op.is_free);
        assert!(usize::from(op.stream) < trace.streams);
        let size = trace.allocations[index].size as u64;
        live = if op.is_free { live - size } else { live + size };
        peak = live.max(peak);
    }
    assert_eq!(peak, trace.peak_live);
    assert!(trace.ooms.is_sorted_by_key(|oom| oom.after));
    assert!(trace.ooms.iter().all(|oom| oom.after <= trace.ops.len()));
    let sites =
        trace.allocations.iter().map(|it| it.site).chain(trace.ooms.iter().map(|it| it.site));
    assert!(sites.flatten().all(|site| (site as usize) < trace.sites.len()));
});
