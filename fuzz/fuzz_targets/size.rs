//! Both size parsers refuse or accept any text, and agree on plain numbers.

#![no_main]

use moorage::ByteSize;
use moorage::symmetric::parse_shmem_size;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (ours, shmem) = (text.parse::<ByteSize>(), parse_shmem_size(text));
    if let (Ok(bytes), false) = (text.parse(), text.starts_with('+')) {
        assert_eq!((&ours, &shmem), (&Ok(ByteSize(bytes)), &Ok(ByteSize(bytes))));
    }
    assert!(ours.iter().all(|size| size.to_string().ends_with('B')));
});
