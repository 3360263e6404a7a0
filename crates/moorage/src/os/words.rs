//! The form of keys and greetings: a tag that says what and which version, then 64-bit words.

pub(crate) type Tag = [u8; 8];

pub(crate) fn encode(tag: Tag, words: &[u64]) -> Vec<u8> {
    tag.into_iter().chain(words.iter().flat_map(|word| word.to_le_bytes())).collect()
}

/// `None` unless the bytes are `tag` and exactly `N` words.
pub(crate) fn decode<const N: usize>(tag: Tag, bytes: &[u8]) -> Option<[u64; N]> {
    decode_head(tag, bytes).and_then(|(words, rest)| rest.is_empty().then_some(words))
}

/// The `N` words after `tag`, and the bytes after those.
pub(crate) fn decode_head<const N: usize>(tag: Tag, bytes: &[u8]) -> Option<([u64; N], &[u8])> {
    let (head, rest) = bytes.strip_prefix(&tag)?.split_at_checked(N * 8)?;
    Some((<[[u8; 8]; N]>::try_from(head.as_chunks().0).ok()?.map(u64::from_le_bytes), rest))
}
