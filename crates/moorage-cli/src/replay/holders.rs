//! Who holds the live bytes at a moment of a trace.

use std::cmp::Reverse;

use foldhash::HashMap;
use moorage::ByteSize;
use serde::Serialize;

use super::words::counted;
use crate::trace::{Frame, Op, Origin, Trace};

const MOST_HOLDERS: usize = 10;
const MOST_INSIDE: usize = 5;

/// The live blocks of one call site, or where that is not known, those of one size or range of sizes.
#[derive(Clone, Serialize)]
pub(super) struct Holder {
    pub(super) name: String,
    pub(super) bytes: u64,
    blocks: usize,
    #[serde(flatten)]
    frame: Option<Frame>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size_bytes: Option<usize>,
    /// The places in libraries that hold the most on this site's behalf.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) inside: Vec<Holder>,
}

impl Holder {
    /// Its name, with the number of its blocks.
    pub(super) fn label(&self) -> String {
        let blocks = counted(self.blocks, "block");
        match self.name.strip_prefix("blocks").filter(|_| self.frame.is_none()) {
            Some(sizes) => blocks + sizes,
            None => format!("{} ({blocks})", self.name),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Group<S> {
    Site(S),
    Size(usize),
    /// The sizes with this logarithm.
    Octave(u32),
}

#[derive(Clone, Copy, Default)]
struct Held {
    bytes: u64,
    blocks: usize,
}

/// Goes through a trace once, and stops at the moments that are asked for.
pub(super) struct Holders<'a> {
    trace: &'a Trace,
    /// How many operations `live` is after.
    ops: usize,
    live: HashMap<Group<u32>, Held>,
}

impl<'a> Holders<'a> {
    pub(super) fn of(trace: &'a Trace) -> Self {
        Self { trace, ops: 0, live: HashMap::default() }
    }

    /// The largest after `ops` operations, which are at least as many as at the last call.
    pub(super) fn after(&mut self, ops: usize) -> Vec<Holder> {
        let new = &self.trace.ops[std::mem::replace(&mut self.ops, ops)..ops];
        new.iter().for_each(|&op| count(self.trace, op, &mut self.live));
        largest(self.trace, &self.live)
    }
}

fn count(trace: &Trace, op: Op, live: &mut HashMap<Group<u32>, Held>) {
    let allocation = trace.allocation_of(op);
    let group = allocation.site.map_or(Group::Size(allocation.size), Group::Site);
    let (held, size) = (live.entry(group).or_default(), allocation.size as u64);
    match op.is_free {
        false => *held = Held { bytes: held.bytes + size, blocks: held.blocks + 1 },
        true if held.blocks == 1 => drop(live.remove(&group)),
        true => *held = Held { bytes: held.bytes - size, blocks: held.blocks - 1 },
    }
}

/// Those that hold the most, with the user's own code first.
fn largest(trace: &Trace, live: &HashMap<Group<u32>, Held>) -> Vec<Holder> {
    let (mut totals, mut inside) = (HashMap::<_, Held>::default(), HashMap::<_, Vec<_>>::default());
    let by_octave = sizes_are_scattered(live);
    for (&group, &held) in live.iter().filter(|(_, held)| held.bytes > 0) {
        let group = match group {
            Group::Size(size) if by_octave => Group::Octave(size.ilog2()),
            Group::Size(size) => Group::Size(size),
            Group::Octave(octave) => Group::Octave(octave),
            Group::Site(index) => {
                let site = &trace.sites[index as usize];
                let inner = site.inner.as_ref().map(|inner| (Group::Site(inner), held));
                inside.entry(&site.frame).or_default().extend(inner);
                Group::Site(&site.frame)
            }
        };
        let total = totals.entry(group).or_default();
        *total = Held { bytes: total.bytes + held.bytes, blocks: total.blocks + held.blocks };
    }
    let mut holders = first(totals.into_iter().collect(), MOST_HOLDERS);
    for holder in &mut holders {
        let parts = holder.frame.as_ref().and_then(|frame| inside.get(frame));
        holder.inside = first(parts.cloned().unwrap_or_default(), MOST_INSIDE);
    }
    holders.sort_by_key(|it| it.frame.as_ref().is_none_or(|frame| frame.origin != Origin::User));
    holders
}

/// Whether a list of exact sizes would leave out most of their bytes.
fn sizes_are_scattered(live: &HashMap<Group<u32>, Held>) -> bool {
    let by_size = live.iter().filter(|(group, _)| matches!(group, Group::Size(_)));
    let mut bytes: Vec<_> = by_size.map(|(_, held)| held.bytes).collect();
    bytes.len() > MOST_HOLDERS && {
        let (listed, next, rest) =
            bytes.select_nth_unstable_by_key(MOST_HOLDERS, |&it| Reverse(it));
        listed.iter().sum::<u64>() < *next + rest.iter().sum::<u64>()
    }
}

fn first(mut groups: Vec<(Group<&Frame>, Held)>, count: usize) -> Vec<Holder> {
    if groups.len() > count {
        groups.select_nth_unstable_by_key(count, |&(group, held)| (Reverse(held.bytes), group));
        groups.truncate(count);
    }
    groups.sort_unstable_by_key(|&(group, held)| (Reverse(held.bytes), group));
    let holder = |(group, Held { bytes, blocks }): (Group<&Frame>, Held)| {
        let (name, frame, size_bytes) = match group {
            Group::Site(frame) => (frame.to_string(), Some(frame.clone()), None),
            Group::Size(size) => (format!("blocks of {}", ByteSize(size)), None, Some(size)),
            Group::Octave(octave) => {
                let [least, most] =
                    [1, 2].map(|times: usize| ByteSize(times.saturating_mul(1 << octave)));
                (format!("blocks of {least} to {most}"), None, None)
            }
        };
        Holder { name, bytes, blocks, frame, size_bytes, inside: Vec::new() }
    };
    groups.into_iter().map(holder).collect()
}
