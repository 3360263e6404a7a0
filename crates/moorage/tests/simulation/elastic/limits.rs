//! Moving limits and trimming, and whether a pool holds or refuses more than it must.

use std::ops::Range;
use std::sync::Mutex;

use moorage::memory::Span;
use moorage::{Address, ByteSize, Error, Limit, Result};

use super::actor::Actor;
use super::buffers::Facts;
use super::requests::Away;
use super::shape::{Failures, LARGE_PAGE, PAGE};
use super::world::{NO_LIMIT, World};
use crate::actor::range_of;
use crate::oracle::join;
use crate::requests::Host;

/// The most that a pool or a budget may hold: its limit, or what it has held since that was lowered.
pub(super) struct Bound(usize);

impl Bound {
    pub(super) const NONE: Self = Self(usize::MAX);

    #[track_caller]
    pub(super) fn check(&mut self, held: usize, limit: usize) {
        assert!(held <= self.0, "it grew to {held}, above its limit of {limit}");
        self.0 = held.max(limit);
    }
}

impl World {
    /// The memory that a buffer may keep from the driver.
    fn pinned_by(&self, facts: &Facts, is_lent: bool) -> Vec<Range<usize>> {
        let (shape, bytes) = (&self.shape, facts.range());
        // A block is a little longer than its buffer, and a large page less than twice the usual.
        let (end, slack) = (bytes.end + bytes.len() / 32, 2 * LARGE_PAGE - PAGE);
        let slack = if shape.large_pages { slack } else { 0 };
        let pages = |run: Range<usize>| {
            run.start / PAGE * PAGE - slack..run.end.next_multiple_of(PAGE) + slack
        };
        let pins_key = is_lent || facts.given.is_some() || shape.exclusive[facts.owner];
        let keys = self.tenants[facts.owner].required[0].registered();
        let keys = keys.into_iter().map(|(span, _)| range_of(span));
        let pinned =
            keys.filter(|key| pins_key && key.start <= bytes.start && bytes.end <= key.end);
        pinned.chain(std::iter::once(bytes.start..end)).map(pages).collect()
    }

    /// The most that a pool needs, once all work has finished.
    pub(super) fn pinned_bytes(&self, owner: usize) -> usize {
        let mut runs = Vec::new();
        self.for_each_buffer(owner, |facts, is_lent| runs.extend(self.pinned_by(facts, is_lent)));
        let mut widened = Vec::new();
        self.for_each_away(owner, |&mut Away { span, margin, .. }| {
            let span = Span {
                address: Address(span.address.0 - margin),
                len: span.len + 2 * margin,
                ..span
            };
            widened.extend((margin > 0).then(|| Facts::bare(owner, span)));
        });
        runs.extend(widened.iter().flat_map(|facts| self.pinned_by(facts, false)));
        let tenant = &self.tenants[owner];
        // The keys of a sleeping pool no longer show where its segments are.
        if self.shape.exclusive[owner] && tenant.history().is_asleep && !runs.is_empty() {
            return tenant.pool.stats().suspended;
        }
        join(runs, true).iter().map(Range::len).sum()
    }
}

impl Actor<'_> {
    /// Whether it gave back all that it should. Replacing a key takes another for a moment.
    #[track_caller]
    fn gave_back(&self, outcome: Result<usize>) -> bool {
        let lacks_keys = |it: &Error| it.is_exhaustion() && self.world.shape.max_keys.is_some();
        outcome.as_ref().err().filter(|it| !lacks_keys(it)).inspect(|cause| self.excuse(cause));
        outcome.is_ok()
    }

    pub(super) fn trim(&mut self) -> Option<()> {
        let keep = ByteSize(if self.random.bool() { 0 } else { self.random.usize(..32 * PAGE) });
        let pool = if self.random.u8(..8) == 0 { &self.world.store } else { &self.tenant().pool };
        self.gave_back(pool.trim_to(keep)).then_some(())
    }

    /// With no work left, a trim leaves only what is pinned, and `collect` no more above a limit.
    pub(super) fn settle(&mut self) -> Option<()> {
        let (world, pool, collects) = (self.world, &self.tenant().pool, self.random.bool());
        assert!(world.finish_all());
        let (failures, limit) = (world.struck().len(), pool.limit().filter(|_| collects));
        let is_done = match limit {
            Some(_) => {
                moorage::collect();
                // It would not report that it lacked keys.
                world.shape.max_keys.is_none()
            }
            None => self.gave_back(pool.trim()),
        };
        let is_unharmed = world.damage() < Failures::GivingBack && world.struck().len() == failures;
        if is_done && self.is_alone && is_unharmed {
            let most = world.pinned_bytes(self.owner).max(limit.unwrap_or(0));
            assert!(pool.reserved() <= most, "it may hold {most}, and has {:?}", pool.stats());
        }
        is_done.then_some(())
    }

    fn set_limit(
        &self,
        limit: ByteSize,
        bound: &Mutex<Bound>,
        set: impl FnOnce(ByteSize) -> Result<usize>,
        held: impl Fn() -> usize,
    ) -> Option<()> {
        let mut bound = bound.lock().unwrap();
        let is_done = self.gave_back(set(limit));
        *bound = Bound(held().max(limit.0));
        if bound.0 > limit.0 {
            self.world.count("overdrafts");
        }
        is_done.then_some(())
    }

    fn set_pool_limit(&self, limit: ByteSize) -> Option<()> {
        let (pool, bound) = (&self.tenant().pool, &self.tenant().bound);
        self.set_limit(limit, bound, |it| pool.set_limit(it), || pool.reserved())
    }

    fn set_budget(&self, limit: ByteSize) -> Option<()> {
        let (budget, bound) = (&self.world.budget, &self.world.budget_bound);
        self.set_limit(limit, bound, |it| budget.set_limit(it), || budget.used())
    }

    pub(super) fn move_limit(&mut self) -> Option<()> {
        let limit = self.random.usize(..=self.tenant().pool.reserved() * 5 / 4);
        self.set_pool_limit(ByteSize(limit))
    }

    pub(super) fn move_budget(&mut self) -> Option<()> {
        let limit = self.random.usize(..=self.world.budget.used() * 5 / 4);
        self.set_budget(ByteSize(limit))
    }

    pub(super) fn lift_limits(&mut self) -> Option<()> {
        self.set_pool_limit(NO_LIMIT).and(self.set_budget(NO_LIMIT))
    }

    /// Whether `own` bytes in this pool, and `all` in both, are too many for that limit.
    pub(super) fn is_met(&self, met: Limit, own: usize, all: usize) -> bool {
        let (world, shape) = (self.world, &self.world.shape);
        // The base, and the store if it is device memory.
        let others = world.sim.device_bytes() - world.budget.used();
        match met {
            Limit::Pool => self.tenant().pool.limit().is_some_and(|limit| own > limit),
            Limit::Budget => all > self.world.budget.limit(),
            _ => all + others > shape.capacity || shape.max_keys.is_some(),
        }
    }

    /// A request may be refused only if what is pinned leaves no room for its pages.
    pub(super) fn judge_refusal(&self, cause: &Error, len: usize) {
        let (world, Error::OutOfMemory(error)) = (self.world, cause) else { return };
        // Without a key to spare, a pool cannot give back the pages between two buffers.
        if self.is_exact() && world.shape.max_keys.is_none() {
            let pinned = |owner: usize| match world.tenants[owner].history().is_asleep {
                true => 0,
                false => world.pinned_bytes(owner),
            };
            let own = pinned(self.owner) + len.next_multiple_of(PAGE);
            let is_met = self.is_met(error.met, own, own + pinned(1 - self.owner));
            assert!(is_met, "with {own} bytes it would have had room: {error:?}");
            world.count("just refusals");
        }
    }

    /// Drops all buffers, after which each pool can wake and give everything back.
    pub(super) fn empty_the_pools(mut self) {
        let world = self.world;
        self.client().give_all_back();
        for owner in 0..world.tenants.len() {
            self.owner = owner;
            self.end_transfers();
            while self.drop_buffer().is_some() {}
            self.lift_limits();
            assert!(world.finish_all());
            self.wake();
            let (pool, damage) = (&self.tenant().pool, world.damage());
            let (trimmed, stats) = (pool.trim(), pool.stats());
            assert_eq!((stats.live, stats.pending), (0, 0), "{stats:?}");
            assert!(damage >= Failures::GivingBack || (trimmed.is_ok() && stats.reserved == 0));
            assert!(damage >= Failures::GivingBack || !pool.is_suspended());
            if !pool.is_suspended() {
                // A key that awaits a failed stream keeps its pages, though they are not in doubt.
                let keys = self.tenant().required[0].registered();
                let keys = join(keys.into_iter().map(|(span, _)| range_of(span)).collect(), true);
                let under_keys: usize = keys.iter().map(Range::len).sum();
                let kept = if damage == Failures::Streams { under_keys } else { 0 };
                let is_explained = stats.quarantined > 0 || stats.reserved <= kept;
                assert!(is_explained && stats.quarantined <= stats.reserved, "{stats:?}");
            }
            world.audit();
        }
    }
}
