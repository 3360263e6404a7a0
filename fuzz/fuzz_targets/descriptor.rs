//! A descriptor that parses writes the same bytes again.

#![no_main]

use moorage::Descriptor;

fn check(bytes: &[u8]) {
    if let Ok(descriptor) = Descriptor::from_bytes(bytes) {
        assert_eq!(descriptor.to_bytes(), bytes);
        assert_eq!(descriptor.part(0, descriptor.len()).as_ref(), Ok(&descriptor));
        assert!(descriptor.domains().all(|name| descriptor.key(name).is_some()));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // With a right frame and checksum, the input reaches the fields.
    if let Some((types, rest)) = bytes.split_first_chunk::<2>() {
        let total = (rest.len() as u32 + 16).to_le_bytes();
        let framed = [b"MOOR\x01\0", &types[..], &total, rest].concat();
        check(&[&framed[..], &crc32fast::hash(&framed).to_le_bytes()].concat());
    }
});
