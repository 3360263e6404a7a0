//! The gaps in PyTorch's segments at each failure.
//!
//! A snapshot has the layout only at its end, so this undoes the history from there.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use super::{Action, Device, Entry, run_of};
use crate::trace::Oom;

/// An entry has the requested size, which PyTorch rounds up to this.
const SMALLEST_BLOCK: u64 = 512;

/// Runs of idle bytes that do not overlap.
#[derive(Default)]
struct Gaps {
    ends: BTreeMap<u64, u64>,
    /// The size and the start of each.
    by_size: BTreeSet<(u64, u64)>,
    bytes: u64,
}

impl Gaps {
    fn link(&mut self, Range { start, end }: Range<u64>) {
        if start < end {
            self.ends.insert(start, end);
            self.by_size.insert((end - start, start));
            self.bytes += end - start;
        }
    }

    fn unlink(&mut self, start: u64) -> Option<Range<u64>> {
        let end = self.ends.remove(&start)?;
        self.by_size.remove(&(end - start, start));
        self.bytes -= end - start;
        Some(start..end)
    }

    fn remove(&mut self, run: &Range<u64>) {
        while let Some((&start, &end)) = self.ends.range(..run.end).next_back()
            && end > run.start
            && !run.is_empty()
        {
            self.unlink(start);
            self.link(start..run.start);
            self.link(run.end..end);
        }
    }

    /// It merges with its neighbours, unless one of the `borders` lies between.
    fn add(&mut self, mut run: Range<u64>, borders: &HashSet<u64>) {
        self.remove(&run);
        if let Some((&below, &end)) = self.ends.range(..run.start).next_back()
            && end == run.start
            && !borders.contains(&end)
        {
            self.unlink(below);
            run.start = below;
        }
        let above = (!borders.contains(&run.end)).then(|| self.unlink(run.end)).flatten();
        self.link(run.start..above.map_or(run.end, |above| above.end));
    }
}

#[derive(Default)]
pub(super) struct Layout {
    common: Gaps,
    private: Gaps,
    /// The end of each segment of a private pool, by its start.
    private_segments: BTreeMap<u64, u64>,
    /// The start of each segment that is not expandable. No block crosses one.
    borders: HashSet<u64>,
    /// The true end of each block that is still live at the end, which may lie beyond its request.
    block_ends: HashMap<u64, u64>,
}

impl Layout {
    pub(super) fn at_the_end(device: &Device) -> Self {
        let mut layout = Self::default();
        for segment in &device.segments {
            let Range { start, end } = segment.run;
            layout.borders.extend((!segment.is_expandable).then_some(start));
            layout.private_segments.extend(segment.is_private.then_some((start, end)));
        }
        device.segments.iter().for_each(|segment| layout.vacate(segment.run.clone()));
        for block in &device.blocks {
            layout.occupy(&block.run);
            layout.block_ends.insert(block.run.start, block.run.end);
        }
        layout
    }

    pub(super) fn idle_in_private(&self) -> u64 {
        self.private.bytes
    }

    /// Adds to each of the device's failures what the layout was then.
    pub(super) fn measure(mut self, device: &Device, mut ooms: &mut [Oom]) {
        let ending = device.ending();
        for entry in device.history.iter().rev() {
            if ooms.is_empty() {
                return;
            }
            if let Action::Oom { .. } = entry.action
                && let Some(oom) = ooms.split_off_last_mut()
            {
                oom.largest_gap = Some(self.common.by_size.last().map_or(0, |&(size, _)| size));
                oom.kept_for_graphs = self.private.bytes;
            }
            self.undo(entry, ending);
        }
    }

    fn undo(&mut self, &Entry { action, address, size, .. }: &Entry, ending: Action) {
        let rounded = run_of(address, size.next_multiple_of(SMALLEST_BLOCK));
        match action {
            Action::Alloc => {
                let end = self.block_ends.remove(&address).unwrap_or(rounded.end);
                self.vacate(address..end);
            }
            Action::Reserve => {
                self.occupy(&run_of(address, size));
                self.borders.remove(&address);
                self.private_segments.remove(&address);
            }
            Action::Release { is_expandable } => {
                self.borders.extend((!is_expandable).then_some(address));
                self.vacate(run_of(address, size));
            }
            _ if action == ending => self.occupy(&rounded),
            _ => {}
        }
    }

    fn vacate(&mut self, run: Range<u64>) {
        let segment = self.private_segments.range(..=run.start).next_back();
        let is_private = segment.is_some_and(|(_, &end)| run.start < end);
        if !run.is_empty() {
            if is_private { &mut self.private } else { &mut self.common }.add(run, &self.borders);
        }
    }

    fn occupy(&mut self, run: &Range<u64>) {
        self.common.remove(run);
        self.private.remove(run);
    }
}
