//! The heap's size, in OpenSHMEM's syntax and from its environment.

use std::env;

use moorage::ByteSize;
use moorage::backend::shm::Shm;
use moorage::symmetric::{SymmetricHeap, parse_shmem_size};

use crate::ranks::{is_copy, this_test};
use crate::support::*;

#[test]
fn what_the_specification_allows_is_read() {
    let cases = [
        ("0", 0),
        ("4096", 4096),
        ("20m", 20_971_520),
        ("3.1M", 3_250_586),
        (".5m", 524_288),
        ("0.5m", 524_288),
        ("20kk", 20_480),
        ("2G", 2 * GIB),
        ("1t", 1 << 40),
        ("1.5", 2),
        ("000000000000000000001.000000000000000000001k", 1025),
    ];
    for (text, bytes) in cases {
        assert_eq!(parse_shmem_size(text), Ok(ByteSize(bytes)), "{text}");
    }
}

#[test]
fn other_text_is_quoted_in_an_error() {
    for text in
        ["", "m", ".", "-1", "1.2.3", "1e3", "12x", "inf", "1é", "16777216t", &"9".repeat(50)]
    {
        assert_fails(parse_shmem_size(text), &format!("invalid symmetric size: {text:?}"));
    }
}

#[test]
fn the_environment_sizes_a_heap_unless_the_program_does() {
    if is_copy() {
        let found = the_same(in_threads(2, |group| {
            assert_eq!(run(on_shm(group.clone()), |heap| heap.capacity()), SEGMENT);
            let heap = SymmetricHeap::on_shared(group, Shm::sharing()).build();
            heap.map_or_else(|it| it.to_string(), |it| format!("{} MiB", it.capacity() / MIB))
        }));
        return assert!(found.starts_with(&env::var("EXPECTED").unwrap()), "{found}");
    }
    let cases = [
        (None, None, "64 MiB"),
        (Some("3.1M"), None, "4 MiB"),
        (Some("0"), None, "2 MiB"),
        (None, Some("6m"), "6 MiB"),
        (Some("8m"), Some("nonsense"), "8 MiB"),
        (Some("lots"), Some("6m"), "invalid SHMEM_SYMMETRIC_SIZE: \"lots\""),
    ];
    for (current, deprecated, expected) in cases {
        let mut command = this_test();
        for (name, value) in [("SHMEM_SYMMETRIC_SIZE", current), ("SMA_SYMMETRIC_SIZE", deprecated)]
        {
            command.env_remove(name).envs(value.map(|value| (name, value)));
        }
        let output = command.env("EXPECTED", expected).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(" 1 passed"), "{output:?}");
    }
}
