//! The wire form of a list, whole and damaged.

use moorage::memory::{RemoteAddress, Vendor};
use moorage::{Access, Descriptor, Error, Kind, ListDescriptor, MemoryType};
use proptest::prelude::*;

use crate::counting::asked;

const READ: Access = Access::REMOTE_READ;
const BLOCK: u64 = 64 << 10;

/// Every later release must read this. The checksum is zlib's CRC-32.
#[rustfmt::skip]
const VERSION_1: [u8; 114] = [
    b'M', b'O', b'O', b'L', 1, 0,              // magic, version
    114, 0, 0, 0, 0, 0, 0, 0,                  // total length
    3,                                         // read and write
    3, 0, 0, 0, 2, 0, 0, 0,                    // three entries in two groups
    0, 0x10, 0, 0, 0, 0, 0, 0,                 // the shortest length
    12, 1, 2, 1,                               // shift, widths
    0x00, 0x44, 0x33, 0x22, 0x11, 0x7f, 0, 0,  // the start of each group
    0x00, 0x00, 0x01, 0, 0, 0, 0, 0,
    0, 1, 2, 0,                                // group, offset and length of each entry
    1, 0, 0, 16,
    0, 0, 0, 0,
    2, 2, 3, 0, 0, 0,                          // device memory, CUDA, device
    7, 0, 0, 0, 0, 0, 0, 0,                    // generation
    2,                                         // two keys
    3, b'u', b'c', b'x', 3, 0, 0xaa, 0xbb, 0xcc,
    3, b's', b'h', b'm', 2, 0, 1, 2,
    0, 0, 0, 0, 0, 0,                          // the host's memory
    9, 0, 0, 0, 0, 0, 0, 0,                    // generation
    0,                                         // no key
    0x95, 0x33, 0xa0, 0xa0,
];

/// A list's bytes after an edit, with their length and checksum put right.
fn resealed(bytes: &[u8], edit: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = bytes[..bytes.len() - 4].to_vec();
    edit(&mut bytes);
    let total = bytes.len() as u64 + 4;
    bytes[6..14].copy_from_slice(&total.to_le_bytes());
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// A descriptor for reading, as a peer might send it. Its kind of memory and the bytes of its key
/// follow from `generation`.
fn descriptor(generation: u64, key_len: u16, address: u64, len: u64) -> Descriptor {
    let total = 52 + u32::from(key_len);
    let bytes = [
        &b"MOOR\x01\0"[..],
        &[generation as u8 % 4, 0],
        &total.to_le_bytes(),
        &[0; 4],
        &[address, len, generation].map(u64::to_le_bytes).concat(),
        b"\x01\x01\x03ucx",
        &key_len.to_le_bytes(),
        &vec![generation as u8; key_len.into()],
    ]
    .concat();
    Descriptor::from_bytes(&[&bytes[..], &crc32fast::hash(&bytes).to_le_bytes()].concat()).unwrap()
}

fn list_of(descriptors: &[Descriptor]) -> ListDescriptor {
    ListDescriptor::from_descriptors(READ, descriptors).unwrap()
}

/// 1024 blocks, shuffled over a dozen segments of 8 GiB.
fn scattered(key_len: u16) -> ListDescriptor {
    let block = |at: u64| {
        let (segment, place) = (at * 7 % 12, at * 40_503 % (1 << 17));
        descriptor(segment, key_len, (segment << 40) + 0x200 + place * BLOCK, BLOCK)
    };
    list_of(&(0..1024).map(block).collect::<Vec<_>>())
}

/// Why the bytes are refused. Nothing may be allocated for them but the words of the error.
#[track_caller]
fn refusal(bytes: &[u8]) -> String {
    let before = asked()[1];
    let outcome = ListDescriptor::from_bytes(bytes);
    let allocated = asked()[1] - before;
    let Err(error @ Error::Invalid { what: "list", .. }) = outcome else { panic!("{outcome:?}") };
    assert!(allocated <= 300, "{allocated} bytes were allocated before {error}");
    error.to_string()
}

/// Each group reaches from its lowest entry to the end of its highest, and gives the list's rights.
#[track_caller]
fn assert_sound(list: &ListDescriptor) {
    for (at, group) in list.groups().iter().enumerate() {
        let own = || list.entries().iter().filter(|entry| entry.group == at);
        let end = own().map(|entry| entry.address.0 + entry.len as u64).max();
        assert_eq!(own().map(|entry| entry.address).min(), Some(group.address()));
        assert_eq!(end, Some(group.address().0 + group.len() as u64));
        assert_eq!(group.access(), list.access());
    }
    assert!(list.entries().iter().all(|entry| entry.group < list.groups().len()));
    assert_eq!(ListDescriptor::from_bytes(&list.to_bytes()).as_ref(), Ok(list));
}

#[test]
fn version_1_is_read_and_written_byte_for_byte() {
    let list = ListDescriptor::from_bytes(&VERSION_1).unwrap();
    assert_eq!(list.access(), READ | Access::REMOTE_WRITE);
    let entries = list.entries().iter().map(|it| (it.group, it.address.0, it.len));
    let expected = [(0, 0x7f11_2253_5400, 4096), (1, 0x1_0000, 4112), (0, 0x7f11_2233_4400, 4096)];
    assert_eq!(entries.collect::<Vec<_>>(), expected);
    let [gpu, host] = list.groups() else { panic!("{list:?}") };
    assert_eq!(gpu.memory_type(), MemoryType::new(Kind::Device, Vendor::Cuda, 3));
    assert_eq!((gpu.address(), gpu.len()), (RemoteAddress(0x7f11_2233_4400), 0x20_2000));
    assert_eq!(gpu.key("ucx"), Some(&[0xaa, 0xbb, 0xcc][..]));
    assert_eq!(gpu.key("shm"), Some(&[1, 2][..]));
    assert_eq!((host.memory_type(), host.domains().len()), (MemoryType::HOST, 0));
    assert_eq!((gpu.generation(), host.generation()), (7, 9));
    assert_eq!(list.to_bytes(), VERSION_1);
}

#[test]
fn each_parser_names_the_bytes_of_the_other() {
    assert!(refusal(&descriptor(1, 9, 0, 1).to_bytes()).contains("it is a single descriptor"));
    let error = Descriptor::from_bytes(&VERSION_1).unwrap_err();
    assert!(error.to_string().contains("it is a list"), "{error}");
}

#[test]
fn a_request_takes_under_6_kb_however_it_is_scattered() {
    let adjacent: Vec<_> = (0..1024).map(|at| descriptor(1, 22, at * BLOCK, BLOCK)).collect();
    assert_eq!(list_of(&adjacent).to_bytes().len(), 2138);
    let list = scattered(120);
    assert_eq!(list.groups().len(), 12);
    assert!(list.to_bytes().len() <= 6000, "{} bytes", list.to_bytes().len());
    assert_sound(&list);
}

#[test]
fn the_smallest_and_the_largest_lists_make_a_round_trip() {
    assert_sound(&list_of(&[]));
    assert!(list_of(&[]).is_empty() && !scattered(1).is_empty());
    let ends = [(0, 0), (u64::MAX, 0), (0, u64::MAX), (1 << 63, 1)];
    assert_sound(&list_of(&ends.map(|(address, len)| descriptor(1, u16::MAX, address, len))));

    let most = ListDescriptor::MAX_ENTRIES;
    let one = list_of(&[descriptor(1, 9, BLOCK, BLOCK)]);
    assert_sound(&one.select(vec![0; most]).unwrap());
    let error = one.select(std::iter::repeat(0)).unwrap_err();
    assert!(error.to_string().contains("more than 1048576 entries"), "{error}");

    let groups = list_of(&(0..70_000).map(|at| descriptor(at, 0, at, 1)).collect::<Vec<_>>());
    assert_eq!(groups.groups().len(), 70_000);
    assert!(ListDescriptor::from_bytes(&groups.to_bytes()) == Ok(groups));
}

#[test]
fn every_truncation_extension_and_flipped_bit_is_refused() {
    for mut bytes in [VERSION_1.to_vec(), scattered(22).to_bytes()] {
        (0..bytes.len()).for_each(|len| _ = refusal(&bytes[..len]));
        assert!(refusal(&[&bytes[..], &[0]].concat()).contains("it states"));
        for bit in 0..bytes.len().min(200) * 8 {
            bytes[bit / 8] ^= 1 << (bit % 8);
            refusal(&bytes);
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

#[test]
fn nonsense_under_a_good_checksum_is_named() {
    let cases: [(usize, &[u8], &str); 21] = [
        (0, b"X", "does not start with MOOL"),
        (4, &[2], "version 2, and this release reads version 1"),
        (14, &[8], "rights are unknown"),
        (15, &[1, 0, 16], "1048577 entries, and the most is 1048576"),
        (15, &[0, 0, 16], "truncated"),
        (19, &[0xff; 4], "4294967295 groups for 3 entries"),
        (23, &[0xff; 8], "entry 0 passes the end of the address space"),
        (31, &[63], "entry 0 passes the end of the address space"),
        (31, &[64], "shift of 64"),
        (32, &[4], "widths of [4, 2, 1]"),
        (32, &[0, 0, 0], "widths of [0, 0, 0]"),
        (33, &[9], "widths of [1, 9, 1]"),
        (34, &[9], "widths of [1, 2, 9]"),
        (43, &[0xff; 8], "entry 1 passes the end of the address space"),
        (51, &[1], "entry 0 is in group 1, before any in group 0"),
        (55, &[0], "group 1 has no entry"),
        (59, &[2], "entry 2 is in a group that it does not have"),
        (63, &[4], "kind of memory is unknown"),
        (77, &[65], "65 keys"),
        (79, &[0xff], "not UTF-8"),
        (109, &[1], "truncated"),
    ];
    for (at, new, cause) in cases {
        let why = refusal(&resealed(&VERSION_1, |it| it[at..][..new.len()].copy_from_slice(new)));
        assert!(why.contains(cause), "{why:?} does not say {cause:?}");
    }
}

#[test]
fn a_fault_at_the_very_end_is_found_before_anything_is_allocated() {
    let bytes = resealed(&scattered(500).to_bytes(), |bytes| bytes.push(0));
    assert!(refusal(&bytes).contains("bytes after its last key"));
}

#[test]
fn the_densest_list_takes_24_bytes_for_each_on_the_wire() {
    let bytes = list_of(&[descriptor(1, 0, 0, 0)]).select([0; 4096]).unwrap().to_bytes();
    let before = asked()[1];
    assert_eq!(ListDescriptor::from_bytes(&bytes).unwrap().len(), 4096);
    assert!(asked()[1] - before <= 24 * bytes.len());
}

#[test]
fn a_list_gives_no_right_that_a_descriptor_lacks() {
    let both = ListDescriptor::from_bytes(&VERSION_1).unwrap().describe_entry(0).unwrap();
    let descriptors = [both, descriptor(1, 9, 0, 1)];
    assert_eq!(list_of(&descriptors).describe_entry(0).unwrap().access(), READ);
    let error = ListDescriptor::from_descriptors(Access::REMOTE_WRITE, &descriptors).unwrap_err();
    assert!(error.to_string().contains("descriptor 1 gives"), "{error}");
}

#[test]
fn descriptors_share_a_group_only_if_their_keys_are_the_same() {
    let list = list_of(&[9, 10, 9].map(|key_len| descriptor(1, key_len, 0, 1)));
    assert!(list.entries().iter().map(|entry| entry.group).eq([0, 1, 0]));
}

#[test]
fn a_selection_or_a_part_stays_inside_its_list() {
    let list = ListDescriptor::from_bytes(&VERSION_1).unwrap();
    let error = list.select([0, 3]).unwrap_err();
    assert!(error.to_string().contains("3 is past a list of 3 entries"), "{error}");
    for (offset, len) in [(0, 4097), (4096, 1), (usize::MAX, 2)] {
        let refused = Error::OutOfBounds { offset, len, bound: 4096 };
        assert_eq!(list.part_of_each(offset, len), Err(refused));
    }
}

/// Numbers of every width, with any count of low zeros. Two of them add up without overflow.
fn numbers() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64, 0..64).prop_map(|(bits, down, up)| (bits >> down << up) >> 1)
}

fn descriptors() -> impl Strategy<Value = Vec<Descriptor>> {
    let len = prop_oneof![Just(0), Just(BLOCK), numbers()];
    let one = (0..6_u64, numbers(), len).prop_map(|(id, at, len)| descriptor(id, 9, at, len));
    prop::collection::vec(one, 0..12)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn any_list_makes_a_round_trip(descriptors in descriptors()) {
        let list = list_of(&descriptors);
        assert_sound(&list);
        prop_assert!((0..).map_while(|at| list.describe_entry(at)).eq(descriptors));
    }

    #[test]
    fn a_selection_or_a_part_is_the_list_of_its_descriptors(
        all in descriptors(),
        indices in prop::collection::vec(0..12_usize, 0..12),
    ) {
        let is_long = |at: &usize| all.get(*at).is_some_and(|it| it.len() >= 24);
        let indices = indices.into_iter().filter(is_long);
        let chosen: Vec<_> = indices.clone().map(|at| all[at].clone()).collect();
        let selection = list_of(&all).select(indices).unwrap();
        prop_assert_eq!(&selection, &list_of(&chosen));
        let parts: Vec<_> = chosen.iter().map(|it| it.part(8, 16).unwrap()).collect();
        prop_assert_eq!(selection.part_of_each(8, 16).unwrap(), list_of(&parts));
    }

    #[test]
    fn whatever_is_accepted_is_sound(
        edits in prop::collection::vec((14..110_usize, prop_oneof![0..4_u8, any::<u8>()]), 0..4),
    ) {
        let bytes = resealed(&VERSION_1, |it| edits.iter().for_each(|&(at, new)| it[at] = new));
        match ListDescriptor::from_bytes(&bytes) {
            Ok(list) => assert_sound(&list),
            Err(_) => _ = refusal(&bytes),
        }
    }
}
