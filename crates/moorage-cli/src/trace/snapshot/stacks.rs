//! Finding the site of each stack.
//!
//! A snapshot gives a frame once and then refers to it, perhaps millions of times. So each frame and
//! each name is read once, and no stack is copied.

use std::sync::Arc;

use foldhash::HashMap;

use super::pickle::{Pickle, Value};
use crate::output::printable;
use crate::trace::{Frame, Origin, Site};

/// The bytes that are kept of a name. Those of C++ templates run to thousands.
const LONGEST_NAME: usize = 300;

#[derive(Default)]
pub(super) struct Stacks<'a> {
    names: HashMap<&'a [u8], Arc<str>>,
    frames: Vec<Frame>,
    /// The rank of each frame that was read, and its index.
    by_value: HashMap<Value, Option<Ranked>>,
    site_of_stack: HashMap<Value, Option<u32>>,
    sites: HashMap<Site, u32>,
}

type Ranked = ((Origin, bool, bool), usize);

impl<'a> Stacks<'a> {
    /// The index of the site of an entry or a block, if it has frames.
    pub(super) fn site_of(&mut self, pickle: &Pickle<'a>, owner: Value) -> Option<u32> {
        // The oldest snapshots keep a block's frames in its `history`.
        let of_history =
            || pickle.get(*pickle.items(pickle.get(owner, "history")?)?.first()?, "frames");
        let stack = pickle.get(owner, "frames").or_else(of_history)?;
        if let Some(&known) = self.site_of_stack.get(&stack) {
            return known;
        }
        let site = self.choose(pickle, pickle.items(stack)?).map(|site| {
            let unseen = self.sites.len() as u32;
            *self.sites.entry(site).or_insert(unseen)
        });
        self.site_of_stack.insert(stack, site);
        site
    }

    /// `stack` starts at the innermost frame.
    fn choose(&mut self, pickle: &Pickle<'a>, stack: &[Value]) -> Option<Site> {
        let (mut best, mut inner): (Option<Ranked>, Option<Ranked>) = (None, None);
        for &value in stack {
            let Some(frame @ (rank, _)) = self.frame(pickle, value) else { continue };
            if best.is_none_or(|(known, _)| rank < known) {
                inner = best.replace(frame).filter(|((origin, ..), _)| *origin <= Origin::PyTorch);
            }
            if rank.0 == Origin::User {
                break;
            }
        }
        let frame = |(_, index): Ranked| self.frames[index].clone();
        Some(Site { frame: frame(best?), inner: inner.map(frame) })
    }

    fn frame(&mut self, pickle: &Pickle<'a>, value: Value) -> Option<Ranked> {
        if let Some(&known) = self.by_value.get(&value) {
            return known;
        }
        let text = |key| pickle.text(pickle.get(value, key)?);
        let ranked = text("filename").map(|file| {
            let function = text("name").unwrap_or_default();
            let file = self.name(&file[file.len().saturating_sub(LONGEST_NAME)..]);
            let function = self.name(&function[..function.len().min(LONGEST_NAME)]);
            let line = pickle.get(value, "line").and_then(|it| pickle.integer(it)?.try_into().ok());
            let (origin, line) = (Origin::of(&file, &function), line.unwrap_or(0));
            let frame = Frame { origin, file, line, function };
            let ranked = (frame.rank(), self.frames.len());
            self.frames.push(frame);
            ranked
        });
        self.by_value.insert(value, ranked);
        ranked
    }

    fn name(&mut self, bytes: &'a [u8]) -> Arc<str> {
        let new = || printable(&String::from_utf8_lossy(bytes)).into();
        Arc::clone(self.names.entry(bytes).or_insert_with(new))
    }

    /// By their indices.
    pub(super) fn into_sites(self) -> Vec<Site> {
        let mut sites: Vec<_> = self.sites.into_iter().collect();
        sites.sort_unstable_by_key(|&(_, index)| index);
        sites.into_iter().map(|(site, _)| site).collect()
    }
}
