//! Any file that can be read is replayed, explained and drawn without a panic.

#![no_main]

use moorage_cli::trace::Trace;

/// A simulated pool still keeps books for each page.
const MOST_BYTES: u64 = 1 << 37;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| -> libfuzzer_sys::Corpus {
    if !Trace::parse(bytes.into(), None).is_ok_and(|trace| trace.peak_live <= MOST_BYTES) {
        return libfuzzer_sys::Corpus::Reject;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let extra = ["--json", "--fit", "--limit=8M", "--growth=segments"][bytes.len() % 4];
    let flags = ["replay", "--device=sim", "--plot=/dev/null", "--placements=/dev/null", extra];
    let arguments: Vec<_> = flags.into_iter().map(Into::into).chain([file.path().into()]).collect();
    let status = moorage_cli::run(|| unreachable!("only perf starts a program"), &arguments);
    assert!(status == 0 || (status == 1 && extra == "--limit=8M"), "{status}");
    libfuzzer_sys::Corpus::Keep
});
