//! The form of keys and greetings: a tag that says what and which version, then 64-bit words.

pub(super) type Tag = [u8; 8];

pub(super) fn encode(tag: Tag, words: &[u64]) -> Vec<u8> {
    tag.into_iter().chain(words.iter().flat_map(|word| word.to_le_bytes())).collect()
}

/// `None` unless the bytes are `tag` and exactly `N` words.
pub(super) fn decode<const N: usize>(tag: Tag, bytes: &[u8]) -> Option<[u64; N]> {
    let (words, []) = bytes.strip_prefix(&tag)?.as_chunks() else { return None };
    Some(<[[u8; 8]; N]>::try_from(words).ok()?.map(u64::from_le_bytes))
}
