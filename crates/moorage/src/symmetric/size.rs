//! The heap's size, as OpenSHMEM's environment gives it.

use crate::error::{Error, Result};
use crate::size::{ByteSize, scale, split_number};

/// Parses a size as OpenSHMEM 1.5 does: a decimal number, then perhaps `k`, `m`, `g` or `t` in either
/// case for a power of 1024. What follows that letter is ignored, and a fraction rounds up.
///
/// ```
/// # use moorage::{ByteSize, symmetric::parse_shmem_size};
/// assert_eq!(parse_shmem_size("3.1M"), Ok(ByteSize(3_250_586)));
/// assert_eq!(parse_shmem_size("20kk"), Ok(ByteSize(20_480)));
/// ```
pub fn parse_shmem_size(text: &str) -> Result<ByteSize> {
    parse("symmetric size", text)
}

fn parse(what: &'static str, text: &str) -> Result<ByteSize> {
    let refuse = |why| Error::invalid(what, format!("{text:?} {why}"));
    let (number, suffix) = split_number(text.trim());
    let shift = match suffix.trim_start().bytes().next().map(|letter| letter.to_ascii_lowercase()) {
        None => 0,
        Some(b'k') => 10,
        Some(b'm') => 20,
        Some(b'g') => 30,
        Some(b't') => 40,
        Some(_) => return Err(refuse("is not a number with k, m, g or t")),
    };
    scale(number, 1 << shift).map(ByteSize).map_err(refuse)
}

/// The specification's name wins over the deprecated one.
pub(super) fn from_environment() -> Result<Option<ByteSize>> {
    let read = |name| Some(parse(name, &std::env::var_os(name)?.to_string_lossy()));
    read("SHMEM_SYMMETRIC_SIZE").or_else(|| read("SMA_SYMMETRIC_SIZE")).transpose()
}
