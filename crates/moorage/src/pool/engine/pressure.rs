//! Serving requests for which a pool has no room, in their order of arrival.
//!
//! Such a request joins the pool's queue, which gates the pool: from then on every request queues, and
//! whatever comes free stays in the heap. Any thread in the queue may *serve* it, by climbing the ladder
//! for the head. The head then gets a block or a refusal, or stays *blocked* on pending memory.

use std::collections::BTreeMap;
use std::iter::once_with;
use std::mem::discriminant;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::batch::Standing;
use super::lease::Leased;
use super::reclaim::Scope;
use super::waiting::{Outlook, Patience};
use super::{Engine, Want, lifecycle};
use crate::error::{Awaited, Error};
use crate::pool::growth::{Shortage, drop_deferred_owners, has_deferred_owners};
use crate::pool::heap::{Effort, Need};
use crate::stream::Timeline;
use crate::sync::wait_queue::Turn;
use crate::sync::{Deadline, wake};

/// An attempt can itself change what the next one lacks, as by giving back pages that got no key. The two
/// shortages may then take turns for good, so a request looks again only this often for that cause.
const MOST_SHIFTS: usize = 4;

/// A request in a queue.
#[derive(Clone)]
pub(super) struct Queued {
    /// Its `need` has no stream, since that would be a borrow.
    want: Want<'static>,
    stream: Option<Arc<Timeline>>,
    pub(super) patience: Patience,
    /// The last epoch that it waits for on each stream of other pools, by id, when the driver is short.
    pub(super) horizons: Arc<Mutex<BTreeMap<u64, u64>>>,
    /// How often its second attempt has met another kind of shortage than its first.
    shifts: Arc<AtomicUsize>,
}

/// As many blocks as were asked for, or none.
pub(in crate::pool) type Grant = Result<Vec<Leased>, Refusal>;

/// Why a request got no block.
pub(in crate::pool) struct Refusal {
    pub(in crate::pool) shortage: Shortage,
    /// What might have served it, had it waited longer.
    pub(super) awaited: Option<Awaited>,
}

/// The head of a queue, which can be neither served nor refused yet.
pub(super) struct Blocked {
    pub(super) turn: Turn,
    pub(super) patience: Patience,
    pub(super) shortage: Shortage,
    pub(super) outlook: Outlook,
}

/// What serving leaves to be done once its lock is free, because it runs other people's code.
#[derive(Default)]
struct Aftermath {
    wakers: Vec<Waker>,
    /// Whether the head is to be served again, once the owners of adopted memory have freed that.
    drops_owners: bool,
}

impl Aftermath {
    /// Notes, and tells, whether dropping owners may cure this outcome.
    fn may_cure(&mut self, outcome: &Result<Vec<Leased>, Shortage>) -> bool {
        self.drops_owners = matches!(outcome, Err(Shortage::Driver(_))) && has_deferred_owners();
        self.drops_owners
    }
}

impl Drop for Aftermath {
    fn drop(&mut self) {
        self.wakers.drain(..).for_each(wake);
        if self.drops_owners {
            drop_deferred_owners();
        }
    }
}

impl Queued {
    pub(super) fn new(want: &Want, patience: Patience) -> Self {
        let Need { size, alignment, stream, is_reserve } = want.need;
        let need = Need { size, alignment, stream: None, is_reserve };
        Self {
            want: Want { need, len: want.len, class: want.class, count: want.count },
            stream: stream.cloned(),
            patience,
            horizons: Arc::default(),
            shifts: Arc::default(),
        }
    }

    pub(super) fn want(&self) -> Want<'_> {
        Want { need: Need { stream: self.stream.as_ref(), ..self.want.need }, ..self.want }
    }
}

impl<T: Into<Shortage>> From<T> for Refusal {
    fn from(shortage: T) -> Self {
        Self { shortage: shortage.into(), awaited: None }
    }
}

/// The shortage of an attempt that waiting might cure.
fn curable(outcome: &Result<Vec<Leased>, Shortage>) -> Option<&Shortage> {
    outcome.as_ref().err().filter(|shortage| !matches!(shortage, Shortage::Fatal(_)))
}

impl Engine {
    /// How many blocks the requests in the queue ask for.
    pub(in crate::pool) fn blocks_awaited(&self) -> usize {
        let count = |it: &Queued| if it.want.need.is_reserve { 0 } else { it.want.count };
        if self.origin.is_here() { self.waiters.total(count) } else { 0 }
    }

    /// The ladder: every way to make room without waiting, from the cheapest to the dearest.
    ///
    /// `claim` is called before anything is taken from the rivals in a budget.
    pub(super) fn climb(
        self: &Arc<Self>,
        want: &Want,
        deadline: Deadline,
        claim: impl Fn(),
    ) -> Result<Vec<Leased>, Shortage> {
        event!(debug, bytes = want.bytes(), "a pool reclaims");
        // Everything that is cached, on its way between caches, or behind finished work.
        if let Some(leased) = self.place_in_turn(want, deadline)? {
            return Ok(leased);
        }
        // Growth, paid for with as much of the pool's own idle memory as a limit asks.
        let mut outcome = self.grow_in_turn(want, Effort::Quick);
        // Behind the pool's limit there may be its budget, and behind that the driver.
        for _ in 0..3 {
            let Some(met) = curable(&outcome).filter(|it| !matches!(it, Shortage::Quota(_))) else {
                break;
            };
            let kind = discriminant(met);
            if matches!(met, Shortage::Budget) {
                claim();
            }
            outcome = self.grow_despite(met, want);
            if curable(&outcome).map(discriminant) == Some(kind) {
                break;
            }
        }
        outcome
    }

    /// Grows once idle memory has gone back: the pool's own, and then that of the pools which compete
    /// for what it lacks.
    fn grow_despite(
        self: &Arc<Self>,
        met: &Shortage,
        want: &Want,
    ) -> Result<Vec<Leased>, Shortage> {
        let is_driver = matches!(met, Shortage::Driver(_));
        // A driver does not say how much it lacks. Memory that will not go is counted as lost.
        let own = [want.bytes(), usize::MAX].into_iter().filter(|_| is_driver);
        let own = own.map(|wanted| self.give_back(wanted) != Ok(0));
        let closed = |collect: fn() -> usize| {
            once_with(move || !matches!(met, Shortage::Limit) && collect() > 0)
        };
        let open = once_with(|| self.rivals_for(met)).flatten().map(|it| it.trim(0) != Ok(0));
        let rivals =
            closed(lifecycle::collect_some).chain(open).chain(closed(lifecycle::collect_closed));
        for _ in own.chain(rivals).filter(|&gave_back| gave_back) {
            let outcome = self.grow_in_turn(want, Effort::Quick);
            if curable(&outcome).map(discriminant) != Some(discriminant(met)) {
                return outcome;
            }
        }
        // A search of every hole. It also finds what another thread gave back while we looked.
        self.grow_in_turn(want, Effort::Thorough)
    }

    /// Blocks from the memory that the pool has, for the head of the queue.
    fn place_in_turn(
        self: &Arc<Self>,
        want: &Want,
        deadline: Deadline,
    ) -> Result<Option<Vec<Leased>>, Error> {
        self.check_awake()?;
        // Memory that will not go is counted as lost, and the request may still fit.
        let _ = self.shed();
        if want.count > 1 {
            return self.reclaim_for_batch(want, Standing::InTurn, deadline);
        }
        let found = self.reclaim(want.need.stream, Scope::Thorough, deadline, || {
            let mut base = self.arenas.base().lock()?;
            let lease = self.settings.reuses.then(|| base.place(self, want, Effort::Quick));
            drop(base);
            self.with_extent(lease.flatten().map(Leased::new), want)
        });
        Ok(found?.map(|block| vec![block]))
    }

    /// Serves the queue, and gives the head if that is blocked. Whoever is left otherwise serves again.
    pub(super) fn serve(self: &Arc<Self>) -> Result<Option<Blocked>, Error> {
        let mut aftermath = Aftermath::default();
        let _serving = self.rivals.serving.lock()?;
        while let Some((turn, _)) = self.waiters.head().filter(|_| !aftermath.drops_owners) {
            let ahead = match self.rivals.claimant_before(turn, self) {
                Some(rival) => match rival.serve_head(None, &mut aftermath) {
                    Some(blocked) if matches!(blocked.shortage, Shortage::Budget) => Some(blocked),
                    _ => continue,
                },
                None => None,
            };
            if let Some(blocked) = self.serve_head(ahead.as_ref(), &mut aftermath) {
                return Ok(Some(blocked));
            }
        }
        Ok(None)
    }

    /// Tries to serve the head. `ahead` is an earlier request of another pool that waits for the budget.
    fn serve_head(
        self: &Arc<Self>,
        ahead: Option<&Blocked>,
        aftermath: &mut Aftermath,
    ) -> Option<Blocked> {
        let Some((turn, request)) = self.waiters.head() else {
            aftermath.wakers.extend(self.rivals.move_claim(self, None));
            return None;
        };
        let (want, patience, changes) = (request.want(), request.patience, self.waiters.changes());
        // A request that would otherwise fail may pass one that waits only for holders.
        let defers = ahead
            .is_some_and(|it| it.outlook.has_pending() || patience.waits_for_holders())
            && (want.need.is_reserve || !self.keeps_its_memory());
        // Memory that has come free since the other looked is the other's first, so that looks again.
        let must_give_way = || {
            defers && ahead.is_some_and(|it| it.outlook.is_outdated()) && !patience.has_run_out()
        };
        let attempt = |is_last: bool| match defers {
            false => self.climb(&want, patience.end_of_polling(), || self.rivals.claim(self, turn)),
            // What the pool has idle now is of no use to the other, unless more is about to join it.
            true if !is_last && self.awaits_streams() => Err(Shortage::Budget),
            true if must_give_way() => Err(Shortage::Budget),
            true => self.place_in_turn(&want, patience.end_of_polling())?.ok_or(Shortage::Budget),
        };
        let mut outcome = attempt(!patience.may_wait());
        if aftermath.may_cure(&outcome) || (outcome.is_err() && must_give_way()) {
            return None;
        }
        let mut awaited = None;
        if let Some(shortage) = curable(&outcome).cloned().filter(|_| patience.may_wait()) {
            let outlook = self.outlook(&shortage, &request);
            let waits = patience.waits(&outlook);
            if !outlook.has_streams() || !patience.waits_for_pending(&outlook) || patience.is_task()
            {
                // Memory may have gone from pending to idle between the attempt and the outlook. A
                // thread that watches streams soon looks again anyway.
                outcome = attempt(!waits);
                if aftermath.may_cure(&outcome) || (outcome.is_err() && must_give_way()) {
                    return None;
                }
            }
            if let Some(now) = curable(&outcome) {
                if waits {
                    let claim = matches!(now, Shortage::Budget).then_some(turn);
                    aftermath.wakers.extend(self.rivals.set_claim(self, claim));
                    // A task that has left meanwhile could not take this claim with it.
                    let head = self.waiters.head().map(|(turn, _)| turn);
                    if head != Some(turn) {
                        aftermath.wakers.extend(self.rivals.move_claim(self, head));
                        return None;
                    }
                    return Some(Blocked { turn, patience, shortage: now.clone(), outlook });
                }
                let has_shifted = discriminant(now) != discriminant(&shortage)
                    && request.shifts.fetch_add(1, Relaxed) < MOST_SHIFTS;
                let is_stale = has_shifted || self.waiters.changes() != changes;
                if is_stale && !patience.has_run_out() {
                    return None;
                }
                awaited = outlook.awaited();
            }
        }
        match self.waiters.grant(turn, outcome.map_err(|shortage| Refusal { shortage, awaited })) {
            Ok(waker) => {
                self.remove_gate();
                aftermath.wakers.extend(waker);
            }
            // The waiter has left. Its blocks go back before the next is served, or that could be refused.
            Err(grant) => grant.into_iter().flatten().for_each(|it| drop(self.unplace(it, &want))),
        }
        let next = self.waiters.head().map(|(turn, _)| turn);
        aftermath.wakers.extend(self.rivals.move_claim(self, next));
        None
    }

    /// Tells whoever waits for the pool that a block has come back. It calls no driver.
    #[cold]
    pub(super) fn notify(self: &Arc<Self>) {
        if self.origin.is_here() {
            self.mark_due_if_closed();
            let claimant = self.rivals.claimant_before(Turn::MAX, self);
            let pools = claimant.as_ref().into_iter().chain([self]);
            pools.filter_map(|pool| pool.waiters.note_change()).for_each(wake);
        }
    }
}

#[cfg(all(test, not(loom)))]
#[path = "pressure_tests.rs"]
mod tests;
