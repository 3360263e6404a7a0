//! The key of a shared loan, and what the two ends of a connection say.
//!
//! The importer asks to [`Map`](Request::Map) a range. The owner refuses, or sends the parts in
//! batches, each after the first on a request for [`More`](Request::More). When the importer has
//! unmapped it says that it is [`Done`](Request::Done), and the owner answers by hanging up.
//!
//! The digit of each tag is its version.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::SocketAddrUnix;

use crate::error::{Error, Result};
use crate::memory::{Export, ExportedPart};
use crate::os::socket::{self, LONGEST_MESSAGE};
use crate::os::words::{self, Tag};
use crate::region::{Access, Descriptor};

/// The domain under which a descriptor carries the key.
pub(super) const DOMAIN: &str = "share";

/// The parts that are on their way at once. They fit in a socket's buffer, and the kernel counts
/// their files against the sender's limit.
pub(super) const BATCH: usize = 16;

/// The most bytes of a driver's handle, or of the reason for a refusal.
const LONGEST_TAIL: usize = LONGEST_MESSAGE / 2;

const KEY: Tag = *b"MOORshr1";
const MAP: Tag = *b"MOORmap1";
const MORE: Tag = *b"MOORmor1";
const DONE: Tag = *b"MOORdon1";
const PART: Tag = *b"MOORprt1";
const REFUSAL: Tag = *b"MOORref1";

/// A random number that names one loan, and that only its descriptor tells.
pub(super) type Secret = [u64; 2];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Key {
    /// The random number in the [`address`] of the pool's socket.
    pub(super) socket: u64,
    pub(super) secret: Secret,
}

impl Key {
    pub(super) fn encode(self) -> Vec<u8> {
        words::encode(KEY, &[self.socket, self.secret[0], self.secret[1]])
    }

    pub(super) fn of(descriptor: &Descriptor) -> Result<Self> {
        let absent = "it has no key for sharing, which a loan of a `shareable` pool has if it gives \
                      remote rights and is not empty";
        let bytes = descriptor.key(DOMAIN).ok_or_else(|| Error::invalid("descriptor", absent))?;
        let foreign = || Error::invalid("share key", "it is damaged, or from another version");
        let [socket, secret @ ..] = words::decode::<3>(KEY, bytes).ok_or_else(foreign)?;
        Ok(Self { socket, secret })
    }
}

pub(super) fn address(socket: u64) -> Result<SocketAddrUnix> {
    socket::address(&format!("share/{socket:016x}"))
}

/// The bytes that an importer wants, at the owner's addresses.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wanted {
    pub(super) secret: Secret,
    pub(super) address: usize,
    pub(super) len: usize,
    pub(super) access: Access,
}

/// What an importer says.
#[derive(Clone, Copy, Debug)]
pub(super) enum Request {
    Map(Wanted),
    More,
    Done,
}

impl Request {
    pub(super) fn encode(self) -> Vec<u8> {
        match self {
            Self::Map(Wanted { secret: [low, high], address, len, access }) => {
                words::encode(MAP, &[low, high, address as u64, len as u64, access.bits().into()])
            }
            Self::More => MORE.into(),
            Self::Done => DONE.into(),
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        match Tag::try_from(bytes) {
            Ok(MORE) => return Some(Self::More),
            Ok(DONE) => return Some(Self::Done),
            _ => {}
        }
        let [secret @ .., address, len, access] = words::decode::<5>(MAP, bytes)?;
        let access = Access::from_bits(access.try_into().ok()?)?;
        Some(Self::Map(Wanted { secret, address: address as usize, len: len as usize, access }))
    }
}

/// A part's message, and the file that goes with it. `left` more parts follow.
pub(super) fn encode_part(
    part: &ExportedPart,
    left: usize,
) -> Result<(Vec<u8>, Option<BorrowedFd<'_>>)> {
    let head =
        words::encode(PART, &[left, part.object_len, part.offset, part.len].map(|it| it as u64));
    match &part.object {
        Export::File(file) => Ok((head, Some(file.as_fd()))),
        Export::Bytes(handle) if handle.len() <= LONGEST_TAIL => {
            Ok(([&head[..], handle].concat(), None))
        }
        Export::Bytes(handle) => Err(Error::Unsupported(format!(
            "the source's handle has {} bytes, and the most is {LONGEST_TAIL}",
            handle.len()
        ))),
    }
}

/// The sorts of refusal, each of which the importer turns into its own sort of error.
const BAD_DESCRIPTOR: u64 = 1;
const EXHAUSTED: u64 = 2;
const OTHER: u64 = 3;

pub(super) fn encode_refusal(cause: &Error) -> Vec<u8> {
    let (sort, reason) = match cause {
        Error::Invalid { what: "descriptor", reason } => (BAD_DESCRIPTOR, reason.clone()),
        Error::Exhausted { detail, .. } => (EXHAUSTED, detail.clone()),
        _ => (OTHER, cause.to_string()),
    };
    words::encode(REFUSAL, &[sort]).into_iter().chain(reason.bytes().take(LONGEST_TAIL)).collect()
}

/// The owner's answer to a request for `requested` bytes: a part, and how many more follow.
pub(super) fn decode_answer(
    bytes: &[u8],
    file: Option<OwnedFd>,
    requested: usize,
) -> Result<(ExportedPart, usize)> {
    if let Some((head, handle)) = words::decode_head(PART, bytes) {
        let [left, object_len, offset, len] = head.map(|word| word as usize);
        let object = file.map_or_else(|| Export::Bytes(handle.into()), Export::File);
        return Ok((ExportedPart::new(object, object_len, offset, len), left));
    }
    let ([sort], reason) = words::decode_head(REFUSAL, bytes).ok_or_else(garbled)?;
    let reason = String::from_utf8_lossy(reason).into_owned();
    Err(match sort {
        BAD_DESCRIPTOR => Error::invalid("descriptor", reason),
        EXHAUSTED => Error::Exhausted { call: "the loan's owner", requested, detail: reason },
        _ => unavailable(format!("its owner could not export it: {reason}")),
    })
}

pub(super) fn garbled() -> Error {
    unavailable("its owner's answer is damaged, or from another version")
}

pub(super) fn unavailable(reason: impl Into<String>) -> Error {
    Error::Unavailable { name: "the shared loan".into(), reason: reason.into() }
}
