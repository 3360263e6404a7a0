//! How ranks learn that they make the same call, and that it works for all of them.

use std::sync::Arc;
use std::time::Duration;

use moorage_range::RangeAllocator;

use super::group::collective::Lockstep;
use super::group::{Group, Patience};
use super::network::Network;
use crate::error::{Error, Result};
use crate::region::WIRE_VERSION;

/// The version of the messages in this file. It stays first in a frame, whose length is fixed.
const PROTOCOL_VERSION: u16 = 1;
const VERSIONS: u64 = (PROTOCOL_VERSION as u64) << 32
    | (WIRE_VERSION as u64) << 16
    | RangeAllocator::PLACEMENT_VERSION as u64;
/// Far above any key or address, and small enough to allocate for every rank.
const LONGEST_MESSAGE: usize = 1 << 20;

/// The name of each collective, and of its two arguments. A call's code is its place here.
const CALLS: [[&str; 3]; 12] = [
    ["create", "", ""],
    ["connect", "", ""],
    ["grow", "size", ""],
    ["attach", "", ""],
    ["malloc", "size", "alignment"],
    ["calloc", "size", "alignment"],
    ["alloc_many", "count", "checksum"],
    ["realloc", "offset", "size"],
    ["free", "offset", ""],
    ["barrier", "", ""],
    ["destroy", "", ""],
    ["make_symmetric", "size", ""],
];

#[derive(Clone, Copy)]
pub(super) enum Call {
    Create,
    Connect,
    Grow,
    Attach,
    Malloc,
    Calloc,
    AllocMany,
    Realloc,
    Free,
    Barrier,
    Destroy,
    MakeSymmetric,
}

/// Versions, call, heap and history, two arguments, and the outcome. One cache line holds it.
type Frame = [u64; 6];

/// The outcome of a rank whose heap is poisoned. That of any other failure is 1, and of success 0.
const POISONED: u64 = 2;

/// A group, with what the heap adds to each of its collectives.
#[derive(Clone, Debug)]
pub(super) struct Council {
    pub(super) group: Arc<dyn Group>,
    pub(super) network: Option<Arc<dyn Network>>,
    pub(super) timeout: Duration,
    /// A checksum of which heap this is, and of every placement so far.
    pub(super) history: u64,
    /// Poisoned once the ranks may be out of step, or a transfer may still be in flight. Clones
    /// share it.
    lockstep: Arc<Lockstep>,
    frames: Vec<Frame>,
}

pub(super) fn mix(checksum: u64, word: u64) -> u64 {
    (checksum.rotate_left(23) ^ word).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

impl Council {
    pub(super) fn new(
        group: Arc<dyn Group>,
        network: Option<Arc<dyn Network>>,
        timeout: Duration,
    ) -> Self {
        let frames = vec![Frame::default(); group.size()];
        Self { group, network, timeout, history: 0, lockstep: Arc::default(), frames }
    }

    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        self.lockstep.check()
    }

    pub(super) fn poisoned_by(&self, cause: Error) -> Error {
        self.lockstep.poison(cause)
    }

    /// Poisons the heap for a cause that every rank knows of. The group is not called again.
    pub(super) fn ended_by(&self, cause: Error) -> Error {
        self.lockstep.end(cause)
    }

    /// Runs one of the group's collectives. If that fails or panics, every later one fails.
    pub(super) fn collective(
        &self,
        run: impl FnOnce(&dyn Group, Patience) -> Result<()>,
    ) -> Result<()> {
        // A transport's failure shows in the transfer that it concerns.
        let progress = || drop(self.network.as_ref().map(|network| network.progress()));
        let progress = self.network.as_ref().map(|_| &progress as &dyn Fn());
        let patience = Patience { timeout: self.timeout, progress };
        self.lockstep.run(|| run(&*self.group, patience)).map_err(|cause| self.ended_by(cause))
    }

    /// Gives `local` back if every rank makes this call and none has failed. Otherwise every rank
    /// gets the same error.
    pub(super) fn agree<T>(
        &mut self,
        call: Call,
        arguments: [u64; 2],
        local: Result<T>,
    ) -> Result<T> {
        let [first, second] = arguments;
        let outcome = if self.check().is_err() { POISONED } else { local.is_err().into() };
        let mine: Frame = [VERSIONS, call as u64, self.history, first, second, outcome];
        let mut frames = std::mem::take(&mut self.frames);
        let all = bytemuck::cast_slice_mut(&mut frames);
        let wire = mine.map(u64::to_le);
        let gathered =
            self.collective(|it, patience| it.all_gather(bytemuck::bytes_of(&wire), all, patience));
        self.frames = frames;
        gathered?;
        if outcome == 0 && self.frames.iter().all(|frame| *frame == wire) {
            return local;
        }
        Err(self.explain(self.check().and(local).err()))
    }

    #[cold]
    fn explain(&self, local: Option<Error>) -> Error {
        let frames: Vec<_> = self.frames.iter().map(|frame| frame.map(u64::from_le)).collect();
        let first_to_differ =
            |words: usize| frames.iter().position(|it| it[..words] != frames[0][..words]);
        let differs =
            |rank: usize| Error::Peer { rank, reason: difference(&frames[rank], &frames[0]) };
        if let Some(rank) = first_to_differ(1) {
            return self.ended_by(differs(rank));
        }
        if let Some(rank) = first_to_differ(3) {
            return differs(rank);
        }
        // A rank that failed may have no arguments to give, so its failure is the cause.
        let poisoned = frames.iter().position(|frame| frame[5] == POISONED);
        let Some(rank) = poisoned.or_else(|| frames.iter().position(|frame| frame[5] != 0)) else {
            return differs(first_to_differ(5).unwrap_or(0));
        };
        let text = local.as_ref().map(Error::to_string).unwrap_or_default();
        let error = match (self.gather(text.as_bytes()), local) {
            (Err(cause), _) => cause,
            (Ok(texts), Some(shared)) if texts.iter().all(|it| it == text.as_bytes()) => shared,
            (Ok(texts), _) => {
                let (call, cause) =
                    (names(&frames[rank])[0], String::from_utf8_lossy(&texts[rank]));
                Error::Peer { rank, reason: format!("failed in {call}: {cause}") }
            }
        };
        if poisoned.is_some() { self.ended_by(error) } else { error }
    }

    /// Every rank's message. They may differ in length.
    pub(super) fn gather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lengths = vec![[0; 8]; self.group.size()];
        let len = (mine.len() as u64).to_le_bytes();
        self.collective(|it, patience| it.all_gather(&len, lengths.as_flattened_mut(), patience))?;
        let lengths: Vec<_> =
            lengths.into_iter().map(|it| u64::from_le_bytes(it) as usize).collect();
        if let Some(rank) = lengths.iter().position(|&len| len > LONGEST_MESSAGE) {
            return Err(Error::Peer {
                rank,
                reason: format!("has a message of {} bytes", lengths[rank]),
            });
        }
        // The tag keeps a message of another heap on this group away from a driver.
        let tag = self.history.to_le_bytes();
        let longest = tag.len() + lengths.iter().fold(0, |longest, &len| len.max(longest));
        let (mut padded, mut all) = ([&tag, mine].concat(), vec![0; longest * lengths.len()]);
        padded.resize(longest, 0);
        self.collective(|it, patience| it.all_gather(&padded, &mut all, patience))?;
        let untag = |(rank, (message, len)): (usize, (&[u8], usize))| {
            let astray =
                || self.ended_by(Error::Peer { rank, reason: "is on another heap".into() });
            Ok(message.strip_prefix(&tag).ok_or_else(astray)?[..len].into())
        };
        all.chunks(longest).zip(lengths).enumerate().map(untag).collect()
    }

    /// Checks that every rank describes its heap as rank 0 does.
    pub(super) fn compare(&self, description: &str) -> Result<()> {
        let all = self.gather(description.as_bytes())?;
        let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) else { return Ok(()) };
        let [theirs, first] = [rank, 0].map(|rank| String::from_utf8_lossy(&all[rank]));
        Err(Error::Peer { rank, reason: format!("creates {theirs}, where rank 0 creates {first}") })
    }

    /// Every rank's word.
    pub(super) fn gather_word(&self, mine: u64) -> Result<Vec<u64>> {
        let (mine, mut all) = (mine.to_le_bytes(), vec![[0; 8]; self.group.size()]);
        self.collective(|it, patience| it.all_gather(&mine, all.as_flattened_mut(), patience))?;
        Ok(all.into_iter().map(u64::from_le_bytes).collect())
    }
}

fn names(frame: &Frame) -> [&'static str; 3] {
    CALLS.get(frame[1] as usize).copied().unwrap_or(["an unknown collective", "", ""])
}

fn describe(frame: &Frame) -> String {
    let [call, arguments @ ..] = names(frame);
    let named = arguments.iter().zip(&frame[3..5]).filter(|(name, _)| !name.is_empty());
    let named: Vec<_> = named.map(|(name, value)| format!("{name} {value}")).collect();
    format!("{call}({})", named.join(", "))
}

fn difference(theirs: &Frame, first: &Frame) -> String {
    let versions = |frame: &Frame| {
        let [protocol, wire, placement] = [32, 16, 0].map(|shift| (frame[0] >> shift) as u16);
        format!("protocol {protocol}, wire {wire} and placement {placement}")
    };
    if theirs[0] != first[0] {
        format!("has the versions {}, where rank 0 has {}", versions(theirs), versions(first))
    } else if theirs[1] == first[1] && theirs[2] != first[2] {
        format!(
            "called {} on another heap than rank 0, or on one that has diverged",
            describe(theirs)
        )
    } else {
        format!("called {}, where rank 0 called {}", describe(theirs), describe(first))
    }
}
