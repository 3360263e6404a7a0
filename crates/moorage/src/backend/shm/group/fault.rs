//! Why a group broke, in one word that every rank can read.

use std::num::NonZeroU64;
use std::time::Duration;

use crate::error::Error;

/// A cause in the top byte, then 16 bits of rank, then a number that depends on the cause.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fault(pub(super) NonZeroU64);

const GONE: u64 = 1;
const LATE: u64 = 2;
const FAILED: u64 = 3;
const TWICE: u64 = 4;
const OTHER_SIZE: u64 = 5;
const OTHER_VERSION: u64 = 6;
const MOST_DETAIL: u64 = (1 << 40) - 1;

impl Fault {
    fn new(cause: u64, rank: usize, detail: u64) -> Self {
        let word = cause << 56 | u64::from(rank as u16) << 40 | detail.min(MOST_DETAIL);
        Self(NonZeroU64::new(word).unwrap_or(NonZeroU64::MAX))
    }

    pub(super) fn gone(rank: usize) -> Self {
        Self::new(GONE, rank, 0)
    }

    pub(super) fn late(rank: usize, timeout: Duration) -> Self {
        Self::new(LATE, rank, timeout.as_micros().try_into().unwrap_or(u64::MAX))
    }

    pub(super) fn failed(rank: usize) -> Self {
        Self::new(FAILED, rank, 0)
    }

    pub(super) fn twice(rank: usize) -> Self {
        Self::new(TWICE, rank, 0)
    }

    pub(super) fn other_size(rank: usize, size: u64) -> Self {
        Self::new(OTHER_SIZE, rank, size)
    }

    pub(super) fn other_version() -> Self {
        Self::new(OTHER_VERSION, 0, 0)
    }
}

impl From<Fault> for Error {
    fn from(Fault(word): Fault) -> Self {
        let word = word.get();
        let detail = word & MOST_DETAIL;
        let reason = match word >> 56 {
            GONE => "died or left the group".into(),
            LATE => format!("did not arrive within {:?}", Duration::from_micros(detail)),
            TWICE => "joined twice; do two jobs have one name?".into(),
            OTHER_SIZE => format!("expects {detail} ranks, and rank 0 does not"),
            OTHER_VERSION => {
                return Self::invalid("group", "its ranks run different versions of Moorage");
            }
            _ => "gave up after an error of its own".into(),
        };
        Self::Peer { rank: usize::from((word >> 40) as u16), reason }
    }
}
