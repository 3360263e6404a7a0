//! Byte sizes as people type and read them.

use std::fmt;
use std::str::FromStr;

use crate::error::Error;

/// A number of bytes that parses from text and prints in binary units.
///
/// | Suffix, in any letter case | Meaning |
/// |---|---|
/// | none, `B` | bytes |
/// | `K`, `M`, `G`, `T`, `P`, alone or followed by `i` or `iB` | powers of 1024 |
/// | `KB`, `MB`, `GB`, `TB`, `PB` | powers of 1000 |
///
/// A space may precede the suffix. A fraction rounds up to a whole byte.
///
/// ```
/// use moorage::ByteSize;
///
/// assert_eq!("1.5GiB".parse(), Ok(ByteSize::mib(1536)));
/// assert_eq!("2 gb".parse(), Ok(ByteSize(2_000_000_000)));
/// assert_eq!(ByteSize::kib(1536).to_string(), "1.50 MiB");
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub usize);

const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

impl ByteSize {
    /// `count` times 2<sup>10</sup> bytes, saturating.
    pub const fn kib(count: usize) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// `count` times 2<sup>20</sup> bytes, saturating.
    pub const fn mib(count: usize) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// `count` times 2<sup>30</sup> bytes, saturating.
    pub const fn gib(count: usize) -> Self {
        Self(count.saturating_mul(1 << 30))
    }
}

impl From<usize> for ByteSize {
    fn from(bytes: usize) -> Self {
        Self(bytes)
    }
}

impl FromStr for ByteSize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let refuse = |reason: &str| Error::invalid("size", format_args!("{text:?} {reason}"));
        let (number, suffix) = split_number(text.trim());
        if number.is_empty() {
            return Err(refuse("does not start with a digit; write a size such as 512M"));
        }
        let unit = unit(suffix.trim_start()).ok_or_else(|| {
            refuse("has an unknown unit; use B, K, M, G, T or P, as in 512M, 1.5GiB or 2GB")
        })?;
        if unit == 1 && number.contains('.') {
            return Err(refuse("is a fraction without a unit; write plain bytes as digits only"));
        }
        scale(number, unit).map(Self).map_err(refuse)
    }
}

/// Splits `text` after its leading digits and decimal points.
pub(crate) fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

fn unit(suffix: &str) -> Option<usize> {
    let suffix = suffix.to_ascii_uppercase();
    if matches!(suffix.as_str(), "" | "B") {
        return Some(1);
    }
    let (power, rest) =
        (1..).zip(PREFIXES).find_map(|(power, p)| Some((power, suffix.strip_prefix(p)?)))?;
    match rest {
        "" | "I" | "IB" => Some(1024_usize.pow(power)),
        "B" => Some(1000_usize.pow(power)),
        _ => None,
    }
}

/// Multiplies a decimal number by `unit` exactly, rounding up.
pub(crate) fn scale(number: &str, unit: usize) -> Result<usize, &'static str> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return Err("is not a number");
    }
    let value = |digit: u8| usize::from(digit - b'0');
    let part = fraction.bytes().rfold(0, |sum, digit| (sum + value(digit) * unit).div_ceil(10));
    whole
        .bytes()
        .try_fold(0_usize, |sum, digit| sum.checked_mul(10)?.checked_add(value(digit)))
        .and_then(|whole| whole.checked_mul(unit)?.checked_add(part))
        .ok_or("does not fit in 64 bits")
}

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = (self.0.max(1).ilog2() as usize / 10).min(PREFIXES.len());
        if power == 0 {
            return f.pad(&format!("{} B", self.0));
        }
        let value = self.0 as f64 / (1_u64 << (10 * power)) as f64;
        f.pad(&format!("{value:.2} {}iB", PREFIXES[power - 1]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_what_people_type() {
        for (text, bytes) in [
            ("0", 0),
            (" 4096 ", 4096),
            ("7b", 7),
            ("512M", 512 << 20),
            ("512 mi", 512 << 20),
            ("1.5GiB", 3 << 29),
            ("2 gb", 2_000_000_000),
            (".5k", 512),
            ("3.1M", 3_250_586),
            ("1.000000000000000000000000000001K", 1025),
            ("18446744073709551615", usize::MAX),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
    }

    #[test]
    fn refusals_name_the_cause() {
        for (text, cause) in [
            ("", "digit"),
            ("-1", "digit"),
            ("1,5G", "unknown unit"),
            ("1kbxyz", "unknown unit"),
            ("1.024", "without a unit"),
            ("1.2.3G", "not a number"),
            (".G", "not a number"),
            ("18446744073709551616", "64 bits"),
            ("16384P", "64 bits"),
        ] {
            let message = text.parse::<ByteSize>().unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    #[test]
    fn prints_binary_units() {
        assert_eq!(ByteSize(0).to_string(), "0 B");
        assert_eq!(ByteSize(1023).to_string(), "1023 B");
        assert_eq!(ByteSize::gib(20).to_string(), "20.00 GiB");
        assert_eq!(ByteSize(usize::MAX).to_string(), "16384.00 PiB");
    }
}
