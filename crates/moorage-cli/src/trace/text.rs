//! Text as editors and spreadsheets save it.

use anyhow::{Result, ensure};

/// Drops a byte-order mark, converts UTF-16, and ends lines with LF. Other bytes are left as they
/// are, since only ASCII matters in the cells that are read.
pub(super) fn to_utf8(mut bytes: Vec<u8>) -> Result<Vec<u8>> {
    let unit: Option<fn([u8; 2]) -> u16> = match bytes[..] {
        [0xFF, 0xFE, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(u16::from_be_bytes),
        _ => None,
    };
    if let Some(unit) = unit {
        let (pairs, odd) = bytes.as_chunks();
        ensure!(odd.is_empty(), "it is UTF-16 but ends in the middle of a character");
        let characters = char::decode_utf16(pairs.iter().map(|&pair| unit(pair)));
        let text: String = characters.map(|it| it.unwrap_or(char::REPLACEMENT_CHARACTER)).collect();
        bytes = text.into_bytes();
    }
    if bytes.starts_with("\u{FEFF}".as_bytes()) {
        bytes.drain(..3);
    }
    if bytes.contains(&b'\r') {
        let mut after_return = false;
        bytes.retain_mut(|byte| {
            let repeats = std::mem::replace(&mut after_return, *byte == b'\r') && *byte == b'\n';
            if after_return {
                *byte = b'\n';
            }
            !repeats
        });
    }
    Ok(bytes)
}

/// A title such as `[run 3]` above a table is not JSON.
pub(super) fn looks_like_json(text: &[u8]) -> bool {
    let mut marks = text.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!(
        (marks.next(), marks.next()),
        (Some(b'{'), Some(b'"' | b'}')) | (Some(b'['), Some(b'{' | b'[' | b']'))
    )
}

/// Some of a file's text, short and escaped, for a message.
pub(super) fn quoted(bytes: &[u8]) -> String {
    const LONGEST: usize = 40;
    let shown = String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST)]);
    format!("{shown:?}{}", if bytes.len() > LONGEST { "…" } else { "" })
}
