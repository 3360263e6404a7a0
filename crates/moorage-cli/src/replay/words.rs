//! Numbers in sentences.

use moorage::ByteSize;

pub(super) fn size(bytes: u64) -> ByteSize {
    ByteSize(bytes as usize)
}

/// Such as `1 block` or `2 blocks`.
pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
