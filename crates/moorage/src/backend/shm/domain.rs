//! Keys to shared chunks.

use std::sync::Arc;

use super::locator::Locator;
use super::segment::{STAMPS, Segment};
use crate::backend::ending::Ending;
use crate::backend::host::memfd;
use crate::error::{Error, Result, check_bounds};
use crate::memory::{MemoryType, Span};
use crate::os::words::{self, Tag};
use crate::region::{Access, Domain, Registration};

pub(super) const NAME: &str = "shm";
const KEY: Tag = *b"MOORkey1";

/// Each is coded by the bit of its place.
const RIGHTS: [Access; 3] = [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC];

/// What a peer needs to map a registered span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    pub(super) locator: Locator,
    /// Where the owner maps the segment.
    pub(super) base: u64,
    pub(super) segment_len: usize,
    /// The span, which lies within the segment.
    pub(super) offset: usize,
    pub(super) len: usize,
    pub(super) access: Access,
    /// Below [`STAMPS`].
    pub(super) place: usize,
    /// What that place holds until the span is deregistered.
    pub(super) stamp: u64,
}

impl Key {
    fn encode(self) -> Vec<u8> {
        let [owner, token] = self.locator.to_words();
        let held = RIGHTS.iter().enumerate().filter(|(_, right)| self.access.contains(**right));
        let rights = held.map(|(bit, _)| 1 << bit).sum();
        let [segment_len, offset, len, place] =
            [self.segment_len, self.offset, self.len, self.place].map(|number| number as u64);
        let words = [owner, token, self.base, segment_len, offset, len, rights, place, self.stamp];
        words::encode(KEY, &words)
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        let foreign = || Error::invalid("shm key", "it is damaged, or from another version");
        let [owner, token, base, segment_len, offset, len, rights, place, stamp] =
            words::decode(KEY, bytes).ok_or_else(foreign)?;
        let [segment_len, offset, len, place] =
            [segment_len, offset, len, place].map(|number| number as usize);
        if place >= STAMPS || stamp == 0 || check_bounds(offset, len, segment_len).is_err() {
            return Err(foreign());
        }
        let held = RIGHTS.iter().enumerate().filter(|(bit, _)| rights >> bit & 1 == 1);
        let access = held.fold(Access::LOCAL, |all, (_, right)| all | *right);
        let locator = Locator::from_words([owner, token]);
        Ok(Self { locator, base, segment_len, offset, len, access, place, stamp })
    }
}

#[derive(Debug)]
pub(super) struct SharedDomain;

// SAFETY: registering writes only the page of stamps. Every operation of a window first checks its
// stamp, which deregistering erases. The name is a constant.
unsafe impl Domain for SharedDomain {
    fn name(&self) -> &str {
        NAME
    }

    fn supports(&self, memory: MemoryType) -> bool {
        memory == MemoryType::HOST
    }

    fn allows_overlap(&self) -> bool {
        true
    }

    unsafe fn register(&self, span: Span, access: Access) -> Result<Box<dyn Registration>> {
        let segment = Segment::holding(span).ok_or_else(|| {
            Error::Unsupported(format!(
                "the {} bytes at {} are not shared memory; take them from Shm::source()",
                span.len, span.address
            ))
        })?;
        let stamp = memfd::unique() | 1;
        let place = segment.add_stamp(stamp)?;
        let key = Key {
            locator: segment.locator(),
            base: segment.address().0 as u64,
            segment_len: segment.len(),
            offset: span.address.0 - segment.address().0,
            len: span.len,
            access,
            place,
            stamp,
        };
        Ok(Box::new(Stamped { segment, place, key: key.encode(), ending: Ending::default() }))
    }
}

#[derive(Debug)]
struct Stamped {
    segment: Arc<Segment>,
    place: usize,
    key: Vec<u8>,
    ending: Ending,
}

impl Registration for Stamped {
    fn key(&self) -> &[u8] {
        &self.key
    }

    fn deregister(self: Box<Self>) -> Result<()> {
        self.revoke()
    }

    fn is_revocable(&self) -> bool {
        true
    }

    fn revoke(&self) -> Result<()> {
        self.ending.once(|| self.segment.remove_stamp(self.place))
    }
}
