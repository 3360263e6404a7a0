//! The wire form, whole and damaged.

use moorage::backend::sim::Sim;
use moorage::memory::{RemoteAddress, Vendor};
use moorage::{Access, Descriptor, Error, Kind, MemoryType};
use proptest::prelude::*;

use crate::support::*;

/// Every later release must read this. The checksum is zlib's CRC-32.
#[rustfmt::skip]
const VERSION_1: [u8; 63] = [
    b'M', b'O', b'O', b'R', 1, 0,              // magic, version
    2, 2,                                      // device memory, CUDA
    63, 0, 0, 0,                               // total length
    3, 0, 0, 0,                                // device
    0x00, 0x44, 0x33, 0x22, 0x11, 0x7f, 0, 0,  // address
    0x10, 0, 0, 0, 1, 0, 0, 0,                 // length
    7, 0, 0, 0, 0, 0, 0, 0,                    // generation
    3, 2,                                      // read and write, two keys
    3, b'u', b'c', b'x', 3, 0, 0xaa, 0xbb, 0xcc,
    3, b's', b'h', b'm', 2, 0, 1, 2,
    0x3c, 0xce, 0x5e, 0xd8,
];

/// The golden bytes after an edit, with their length and checksum put right.
fn resealed(edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = VERSION_1[..VERSION_1.len() - 4].to_vec();
    edit(&mut bytes);
    let total = bytes.len() as u32 + 4;
    bytes[8..12].copy_from_slice(&total.to_le_bytes());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn is_refused(bytes: &[u8]) -> bool {
    matches!(Descriptor::from_bytes(bytes), Err(Error::Invalid { what: "descriptor", .. }))
}

#[test]
fn version_1_is_read_and_written_byte_for_byte() {
    let descriptor = Descriptor::from_bytes(&VERSION_1).unwrap();
    assert_eq!(descriptor.memory_type(), MemoryType::new(Kind::Device, Vendor::Cuda, 3));
    assert_eq!(descriptor.address(), RemoteAddress(0x7f11_2233_4400));
    assert_eq!((descriptor.len(), descriptor.generation()), (4 * GIB + 16, 7));
    assert_eq!(descriptor.access(), Access::REMOTE_READ | Access::REMOTE_WRITE);
    assert!(descriptor.domains().eq(["ucx", "shm"]));
    assert_eq!(descriptor.key("ucx"), Some(&[0xaa, 0xbb, 0xcc][..]));
    assert_eq!((descriptor.key("shm"), descriptor.key("verbs")), (Some(&[1, 2][..]), None));
    assert_eq!(descriptor.to_bytes(), VERSION_1);
}

#[test]
fn the_codes_of_kinds_vendors_and_rights_are_fixed() {
    use Vendor::{Cuda, Hip, OpenCl, Other, Sim, System};
    let with = |at: usize, code| Descriptor::from_bytes(&resealed(|it| it[at] = code)).unwrap();
    let kinds = [0, 1, 2, 3].map(|code| with(6, code).memory_type().kind);
    assert_eq!(kinds, [Kind::Host, Kind::Pinned, Kind::Device, Kind::Managed]);
    let vendors = [0, 1, 2, 3, 4, 5].map(|code| with(7, code).memory_type().vendor);
    assert_eq!(vendors, [System, Sim, Cuda, Hip, OpenCl, Other]);
    let rights = [1, 2, 4].map(|code| with(40, code).access());
    assert_eq!(rights, [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC]);
}

#[test]
fn the_most_keys_with_the_longest_names_make_a_round_trip() {
    let sim = Sim::new();
    let set = cards::<64>(&sim).iter().fold(Default::default(), |set, card| {
        let name = format!("{:-<255}", card.domain().name());
        expose(set, card.domain(), Access::REMOTE_ALL).rename(card.domain(), &name)
    });
    let (descriptor, ticket) = region(&sim, &set).lend(Access::REMOTE_ALL).unwrap();
    complete(ticket);
    assert_eq!(descriptor.domains().len(), 64);
    assert_eq!(Descriptor::from_bytes(&descriptor.to_bytes()), Ok(descriptor));
}

#[test]
fn every_truncation_extension_and_flipped_bit_is_refused() {
    assert!((0..VERSION_1.len()).all(|len| is_refused(&VERSION_1[..len])));
    assert!([1, 4, MIB].iter().all(|&more| is_refused(&[&VERSION_1[..], &vec![0; more]].concat())));
    for bit in 0..VERSION_1.len() * 8 {
        let mut bytes = VERSION_1;
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(is_refused(&bytes), "bit {bit}");
    }
}

#[test]
fn nonsense_under_a_good_checksum_is_named() {
    let cases: [(usize, &[u8], &str); 12] = [
        (0, b"X", "does not start with MOOR"),
        (4, &[2], "version 2, and this release reads version 1"),
        (6, &[4], "kind of memory is unknown"),
        (7, &[6], "vendor is unknown"),
        (24, &[0xff; 8], "passes the end of the address space"),
        (40, &[8], "rights are unknown"),
        (41, &[65], "65 keys"),
        (41, &[3], "truncated"),
        (41, &[1], "bytes after its last key"),
        (42, &[0], "name is empty"),
        (43, &[0xff], "not UTF-8"),
        (46, &[0xff, 0xff], "truncated"),
    ];
    for (at, new, cause) in cases {
        let bytes = resealed(|bytes| bytes[at..][..new.len()].copy_from_slice(new));
        assert_fails(Descriptor::from_bytes(&bytes), cause);
    }
}

#[test]
fn a_part_stays_inside_its_descriptor() {
    let whole = Descriptor::from_bytes(&VERSION_1).unwrap();
    let part = whole.part(16, 32).unwrap();
    assert_eq!((part.address().0 - whole.address().0, part.len()), (16, 32));
    assert_eq!(part.key("ucx"), whole.key("ucx"));
    assert!(part.part(32, 0).unwrap().is_empty());
    for (offset, len) in [(0, 33), (32, 1), (33, 0), (1, usize::MAX), (usize::MAX, 2)] {
        assert_eq!(part.part(offset, len), Err(Error::OutOfBounds { offset, len, bound: 32 }));
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(4000))]

    #[test]
    fn whatever_is_accepted_is_written_back_the_same(
        edits in prop::collection::vec((6..59_usize, any::<u8>()), 0..4),
        len in prop_oneof![Just(59), 12..80_usize],
    ) {
        let bytes = resealed(|bytes| {
            edits.iter().for_each(|&(at, value)| bytes[at] = value);
            bytes.resize(len, 0);
        });
        match Descriptor::from_bytes(&bytes) {
            Ok(descriptor) => prop_assert_eq!(descriptor.to_bytes(), bytes),
            Err(_) => prop_assert!(is_refused(&bytes)),
        }
    }
}
