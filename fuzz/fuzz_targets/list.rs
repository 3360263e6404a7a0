//! A list that parses is sound, is in proportion to its bytes, and makes a round trip.

#![no_main]

use moorage::{Descriptor, ListDescriptor};

fn check(bytes: &[u8]) {
    let Ok(list) = ListDescriptor::from_bytes(bytes) else { return };
    assert!(list.groups().len() <= list.len() && list.len() <= bytes.len());

    // Where each group starts and ends, going by its entries.
    let mut ranges = vec![(u64::MAX, 0); list.groups().len()];
    for entry in list.entries() {
        let (start, end) = &mut ranges[entry.group];
        *start = entry.address.0.min(*start);
        *end = (entry.address.0 + entry.len as u64).max(*end);
    }
    for (group, range) in list.groups().iter().zip(ranges) {
        assert_eq!((group.address().0, group.address().0 + group.len() as u64), range);
        assert_eq!(group.access(), list.access());
        assert_eq!(Descriptor::from_bytes(&group.to_bytes()).as_ref(), Ok(group));
    }

    // Another writer may have chosen wider columns.
    let again = list.to_bytes();
    assert!(again.len() <= bytes.len());
    assert_eq!(ListDescriptor::from_bytes(&again).as_ref(), Ok(&list));
    assert_eq!(list.select(0..list.len()).as_ref(), Ok(&list));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // With a right frame and checksum, the input reaches the fields.
    let total = (bytes.len() as u64 + 18).to_le_bytes();
    let framed = [b"MOOL\x01\0", &total[..], bytes].concat();
    check(&[&framed[..], &crc32fast::hash(&framed).to_le_bytes()].concat());
});
