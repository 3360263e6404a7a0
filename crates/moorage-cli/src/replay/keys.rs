//! What a pool's keys cost a domain at their worst.

use moorage::Pool;
use moorage::pool::{Extent, KeyWatch};

/// What each domain has registered.
#[derive(Clone, Copy, Default)]
pub(super) struct Registered {
    pub(super) keys: usize,
    /// A page counts once for each key, as it does against the limit on locked memory.
    pub(super) bytes: usize,
}

pub(super) struct KeyMeter {
    watch: KeyWatch,
    now: Registered,
    pub(super) peak: Registered,
}

impl KeyMeter {
    pub(super) fn new(pool: &Pool) -> Self {
        Self { watch: pool.watch_keys(), now: Registered::default(), peak: Registered::default() }
    }

    /// Call it after each allocation.
    pub(super) fn sample(&mut self) {
        let (changes, Self { now, peak, .. }) = (self.watch.changes(), self);
        let bytes = |extents: &[Extent]| extents.iter().map(|it| it.span().len).sum::<usize>();
        now.keys = now.keys + changes.added.len() - changes.removed.len();
        now.bytes = now.bytes + bytes(&changes.added) - bytes(&changes.removed);
        *peak = Registered { keys: peak.keys.max(now.keys), bytes: peak.bytes.max(now.bytes) };
    }
}
