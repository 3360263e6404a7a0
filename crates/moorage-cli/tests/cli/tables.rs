//! CSV traces, as programs write them and as people save them.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use moorage_cli::trace::{LARGEST_FILE, Trace};
use proptest::prelude::*;

use crate::support::{data, parse, refused, report_of, text_of, totals};

const CLEAN: &str = "op,id,size,stream\nalloc,1,100,0\nalloc,2,50,3\nfree,1,100,3\n";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_of_saving_gives_the_clean_result() {
    let marked = format!("\u{FEFF}{CLEAN}");
    let texts = [
        marked.clone(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " , "),
        CLEAN.to_uppercase(),
        CLEAN.replace("0,", "0.0,"),
        CLEAN.trim_end().into(),
        CLEAN.replace('\n', "\n\n,,,\n  \n"),
        CLEAN.replace('\n', ",\"a, \"\"b\"\"\nc\"\n").replacen("\"a, \"\"b\"\"\nc\"", "note", 1),
        CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\", \""))).collect(),
        format!("[Run 3] \"sizes, in bytes\nsep=,\n\n{CLEAN}"),
        "Stream;;Size;Id;Op\n0;x;100;1;Alloc\n3;;50;2;alloc\n3;;;1;free\n".into(),
    ];
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    let (front, back) = CLEAN.as_bytes().split_at(20);
    let others = [
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        [gzip(front), gzip(back)].concat(),
        [b"Gr\xF6\xDFe\n", CLEAN.as_bytes()].concat(),
        [b"\x80 prices\n", CLEAN.as_bytes()].concat(),
    ];
    let clean = parse(CLEAN);
    assert_eq!((totals(&clean), clean.streams), ((2, 1, 150), 2));
    for saved in texts.map(String::into_bytes).into_iter().chain(others) {
        assert_eq!(parse(saved.clone()), clean, "{}", saved.escape_ascii());
    }
}

#[test]
fn a_bad_row_gets_its_line_and_its_cause() {
    for (row, cause) in [
        ("malloc,5,1,0", "the op \"malloc\""),
        ("alloc,five,1,0", "the id \"five\""),
        ("alloc,5", "the size is missing"),
        ("alloc,5,-1,0", "the size -1 is negative"),
        ("alloc,5,1.000,0", "the size \"1.000\""),
        ("alloc,5,1e6,0", "the size \"1e6\""),
        ("alloc,5,\"1,024\",0", "the size \"1,024\""),
        ("alloc,5,1,024,0", "it has 5 cells"),
        ("alloc,5,18446744073709551615,0", "the live bytes overflow"),
        ("alloc,5,1,\x1b[2J", "the stream \"\\u{1b}[2J\""),
        ("alloc,2,1,0", "id 2 is allocated again"),
        ("free,1,100,0", "id 1 is freed twice"),
        ("free,2,51,0", "id 2 has 50 bytes, but is freed with 51"),
        ("alloc,5,1,\"0\nalloc,6,1,0", "a quote is never closed"),
    ] {
        refused(format!("title\r\n{CLEAN}\r\n\n{row}\n"), &format!("line 8: {cause}"));
    }
    refused("op,id,size,Size\n", "line 1: two columns are named size");
    refused("id,size\n1,2\n", "no line has the columns");
    refused(" \n", "it is empty");
    refused(&gzip(CLEAN.as_bytes())[..30], "as gzip");
    refused(
        (0..2000).fold(CLEAN.to_owned(), |rows, id| rows + &format!("alloc,9{id},1,{id}\n")),
        "1024 streams",
    );
}

#[test]
fn frees_from_before_the_recording_are_counted() {
    let trace = parse("op,id,size\nfree,4,10\nalloc,4,20\nfree,5,10\nfree,4,20\n");
    assert_eq!((totals(&trace), trace.unmatched_frees), ((1, 1, 20), 2));
    assert_eq!(report_of("op,id,size\nfree,2,5\n", "")["unmatched_frees"], 1);
}

#[test]
fn rmm_logs_are_read_in_each_of_their_forms() {
    assert_eq!(totals(&Trace::read(&data("made-up.rmm.csv"), None).unwrap()), (3, 2, 2_101_152));
    let old = parse(
        "Time,Action,Pointer,Size,Stream\n1:2:3:4,allocate,0x7f00,64,0x0\n1:2:3:5,allocate failure,(nil),9,0\n\
         1:2:3:6,free,0x7F00,64,0x55\n1:2:3:7,allocate,0x7f00,32,0\n1:2:3:8,free,0x10,8,0\n1:2:3:9,allocate,0x0,0,0\n",
    );
    assert_eq!((totals(&old), old.streams, old.unmatched_frees), ((2, 1, 64), 2, 1));
}

#[test]
fn a_last_row_that_was_cut_is_dropped_and_a_whole_one_is_not() {
    let log = "Thread,Time,Action,Pointer,Size,Stream\n1,2:3,allocate,0x7f00,4096,0x55d0\n";
    for (row, whole) in [
        ("1,2:4,free,0x7f00,4096,0x55d0", (1, 1, 4096)),
        ("1,2:4,allocate,0x9f00,4096,0x55d0", (2, 0, 8192)),
    ] {
        for cut in (1..=row.len()).map(|len| &row[..len]) {
            // A stream of 0 is one that exists.
            let is_whole = cut == row || cut.ends_with("4096,0");
            let trace = parse(format!("{log}{cut}"));
            let expected = if is_whole { (whole, None) } else { ((1, 0, 4096), Some(3)) };
            assert_eq!((totals(&trace), trace.dropped_line), expected, "{cut}");
        }
    }
    assert_eq!(parse(format!("{log}\0\0\0\0")).dropped_line, Some(3));
    assert!(text_of(format!("{log}1,2:4,fr"), "").contains("Dropped the last row, on line 3"));
    refused(format!("{log}1,2:4,free,0x7f00,40\n"), "line 3");

    for cut in ["fr", "alloc,7", "free,2,5"] {
        let trace = parse(format!("{CLEAN}{cut}"));
        assert_eq!((totals(&trace), trace.dropped_line), ((2, 1, 150), Some(5)));
    }
    assert_eq!(totals(&parse(format!("{CLEAN}alloc,7,200"))), (3, 1, 250));
    for bad in ["malloc,7,200,0", "free,1,100", "alloc,7,many"] {
        refused(format!("{CLEAN}{bad}"), "line 5");
    }
}

#[test]
fn oversized_files_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(LARGEST_FILE + 1).unwrap();
    assert!(
        format!("{:#}", Trace::read(file.path(), None).unwrap_err()).contains("the limit is 1 GiB")
    );
    refused(gzip(&vec![0; 1 << 20]).repeat(1025), "limit of 1 GiB");
}

proptest! {
    #[test]
    fn damage_gives_an_error_or_a_consistent_trace(edits in prop::collection::vec((0..CLEAN.len(), any::<u8>()), 1..4)) {
        let mut bytes = CLEAN.as_bytes().to_vec();
        edits.into_iter().for_each(|(place, byte)| bytes[place] = byte);
        if let Ok(trace) = Trace::parse(bytes, None) {
            prop_assert!(trace.frees() <= trace.allocations.len());
            prop_assert!(trace.ops.iter().all(|op| usize::from(op.stream) < trace.streams));
        }
    }
}
