//! Which addresses lie under a pool's keys.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use moorage::Pool;
use moorage::memory::Span;
use moorage::pool::KeyWatch;

use crate::arguments::lock;

/// A copy of a pool's extents, which is made when it is first asked for.
#[derive(Debug, Default)]
pub(crate) struct RegisteredRuns(Mutex<Option<Box<Known>>>);

#[derive(Debug)]
struct Known {
    watch: KeyWatch,
    /// By start and generation, the end of each. Those of pages overlap.
    extents: BTreeMap<(usize, u64), usize>,
    /// Their union, in order.
    runs: Vec<Range<usize>>,
}

impl RegisteredRuns {
    /// Whether `pool`, which is always the same, has registered any of `span`. Logarithmic in its
    /// extents, and linear after they have changed.
    pub(crate) fn overlap(&self, pool: &Pool, span: Span) -> bool {
        let mut known = lock(&self.0);
        let known = known.get_or_insert_with(|| {
            Box::new(Known { watch: pool.watch_keys(), extents: BTreeMap::new(), runs: Vec::new() })
        });
        known.refresh();
        let next = known.runs.partition_point(|run| run.end <= span.address.0);
        span.len > 0 && known.runs.get(next).is_some_and(|it| it.start < span.address.0 + span.len)
    }
}

impl Known {
    fn refresh(&mut self) {
        let changes = self.watch.changes();
        if changes.added.is_empty() && changes.removed.is_empty() {
            return;
        }
        for extent in changes.removed {
            self.extents.remove(&(extent.span().address.0, extent.generation()));
        }
        for extent in changes.added {
            let Span { address, len, .. } = extent.span();
            self.extents.insert((address.0, extent.generation()), address.0 + len);
        }
        self.runs.clear();
        for (&(start, _), &end) in &self.extents {
            match self.runs.last_mut() {
                Some(last) if start <= last.end => last.end = last.end.max(end),
                _ => self.runs.push(start..end),
            }
        }
    }
}
