//! What must hold between steps. It is checked while no other thread takes one.

use std::ops::Range;

use moorage::backend::sim::{Call, SimDomain};
use moorage::memory::Address;
use moorage::{Access, Descriptor};

use super::buffers::{Facts, Held, stamped_offsets};
use super::shape::Failures;
use super::world::{Tenant, World};
use crate::actor::range_of;
use crate::model::Work;
use crate::oracle::join;
use crate::requests::Holdings;

fn keys_of(domain: &SimDomain) -> Vec<Range<usize>> {
    domain.registered().into_iter().map(|(span, _)| range_of(span)).collect()
}

impl Tenant {
    /// Whether the exposed domain takes the descriptor's key.
    fn accepts(&self, descriptor: &Descriptor) -> bool {
        // SAFETY: this pool made it, and the window is not used.
        unsafe { descriptor.open(&*self.required[0].rma()) }.is_ok()
    }

    #[track_caller]
    fn check_works(&self, descriptor: &Descriptor) {
        assert!(self.accepts(descriptor), "the key of {descriptor:?} has ended");
        assert!(self.pool.is_current(descriptor), "{descriptor:?} is called stale");
    }
}

impl World {
    pub(super) fn audit(&self) {
        self.check_reports();
        let has_stuck_keys = self.struck().contains(&Call::Deregister);
        for (owner, tenant) in self.tenants.iter().enumerate() {
            assert_eq!(tenant.pool.is_suspended(), tenant.history().is_asleep);
            self.check_keys(tenant, has_stuck_keys);
            self.check_buffers(owner, has_stuck_keys);
            self.check_figures(owner);
        }
        self.check_old_descriptors(has_stuck_keys);
        self.base.requests.audit(self);
        let reserved = self.tenants.iter().map(|it| it.pool.reserved()).sum();
        assert_eq!(self.budget.used(), reserved);
        assert_eq!(
            self.sim.allocated_bytes(),
            reserved + self.store.reserved() + self.base.allocated_bytes()
        );
        self.budget_bound.lock().unwrap().check(reserved, self.budget.limit());
    }

    /// The simulator reports, among much else, pages that go while a key or some work has them.
    pub(super) fn check_reports(&self) {
        assert_eq!(self.sim.violations(), [""; 0]);
        assert_eq!(*self.model.breaches.lock().unwrap(), [""; 0]);
    }

    /// Visits the buffers of a pool, and says whether each is on loan. Dropped loans count.
    pub(super) fn for_each_buffer(&self, owner: usize, mut visit: impl FnMut(&Facts, bool)) {
        let (held, transfers) = (self.held.lock().unwrap(), self.transfers.lock().unwrap());
        let lent = transfers.iter().map(|it| (&it.facts, true));
        let all = held.iter().map(|it| (&it.facts, false)).chain(lent);
        all.filter(|(it, _)| it.owner == owner).for_each(|(facts, is_lent)| visit(facts, is_lent));
        let Holdings { live, lent, .. } = self.shelved(owner);
        let lent = lent.into_iter().flat_map(|(span, block)| [(span, true), (block, false)]);
        let away = self.away_blocks(owner).into_iter().filter(|block| !live.contains(block));
        for (span, is_lent) in
            live.iter().copied().chain(away).map(|block| (block, false)).chain(lent)
        {
            visit(&Facts::bare(owner, span), is_lent);
        }
    }

    /// No key covers an unmapped page, and the watch has told of exactly the keys that there are.
    fn check_keys(&self, tenant: &Tenant, has_stuck_keys: bool) {
        let (watch, known) = &mut *tenant.watch.lock().unwrap();
        let changes = watch.changes();
        for extent in changes.removed {
            assert!(known.remove(&extent.generation()).is_some(), "{extent:?} was never added");
            let descriptor = extent.describe(Access::REMOTE_ALL).unwrap();
            assert!(has_stuck_keys || !tenant.accepts(&descriptor), "{extent:?} still works");
        }
        for extent in changes.added {
            tenant.check_works(&extent.describe(Access::REMOTE_ALL).unwrap());
            assert!(known.insert(extent.generation(), extent).is_none());
        }
        assert!(known.is_empty() || !tenant.history().is_asleep, "a sleeping pool has keys");
        for domain in &tenant.required {
            let mut keys = keys_of(domain);
            for extent in known.values() {
                let place = keys.iter().position(|key| *key == range_of(extent.span()));
                keys.swap_remove(place.expect("an extent has no key"));
            }
            assert!(has_stuck_keys || keys.is_empty(), "no extent has the keys {keys:x?}");
        }
        let keys = tenant.required.iter().chain([&tenant.preferred]).flat_map(keys_of);
        let inspector = self.sim.inspector();
        for mut run in join(keys.collect(), false) {
            while run.start < run.end {
                let mapped = inspector.inspect(Address(run.start)).unwrap();
                let mapped = mapped
                    .unwrap_or_else(|| panic!("a key covers {run:x?}, whose start is unmapped"));
                run.start = range_of(mapped.span).end;
            }
        }
    }

    fn check_buffers(&self, owner: usize, has_stuck_keys: bool) {
        let (tenant, history) = (&self.tenants[owner], self.tenants[owner].history());
        let keys = tenant.required.each_ref().map(keys_of);
        self.for_each_buffer(owner, |facts, is_lent| {
            if history.is_asleep {
                assert!(!is_lent, "a pool sleeps during a loan");
                return assert!(facts.works.iter().all(Work::is_done), "a pool sleeps under work");
            }
            let bytes = facts.range();
            let has_it = |key: &Range<usize>| key.start <= bytes.start && bytes.end <= key.end;
            // Where keys are exclusive, one that is stuck may keep its pages from getting a new one.
            let may_lack = has_stuck_keys && self.shape.exclusive[owner];
            let is_keyed = keys.iter().all(|it| it.iter().any(has_it));
            assert!(is_keyed || may_lack, "{bytes:x?} lies in no key");
            if is_lent || facts.works.iter().all(Work::is_done) {
                self.check_stamp(facts, facts.span.address);
            }
        });
        for Held { buffer, facts, .. } in &*self.held.lock().unwrap() {
            let Some(given) = facts.given.as_ref().filter(|_| facts.owner == owner) else {
                continue;
            };
            if given.sleeps == history.sleeps {
                tenant.check_works(&given.descriptor);
                assert_eq!(buffer.describe(Access::REMOTE_ALL).as_ref(), Ok(&given.descriptor));
            }
        }
        let transfers = self.transfers.lock().unwrap();
        let lent = transfers.iter().filter(|it| it.facts.owner == owner);
        lent.for_each(|transfer| tenant.check_works(&transfer.lent.descriptor));
    }

    /// Checks the contents of a buffer, which are mapped at `address`.
    pub(super) fn check_stamp(&self, facts: &Facts, address: Address) {
        let discards = self.tenants[facts.owner].history().discards;
        let stamp = facts.stamp.filter(|it| it.discards == discards && self.shape.has_bytes);
        for offset in stamped_offsets(facts.span) {
            let mut found = [0];
            self.sim.read(address.offset(offset), &mut found).unwrap();
            assert!(stamp.is_none_or(|it| found == [it.byte]), "{:?} lost its bytes", facts.span);
        }
    }

    /// A descriptor is current exactly while its key works, and one that is stale stays so. A key that
    /// could not be ended is stale and works, so its pages must stay mapped.
    fn check_old_descriptors(&self, has_stuck_keys: bool) {
        for seen in &mut *self.seen.lock().unwrap() {
            let (tenant, descriptor) = (&self.tenants[seen.owner], &seen.given.descriptor);
            let is_needed = tenant.history().sleeps == seen.given.sleeps
                && !seen.works.iter().all(Work::is_done);
            if is_needed || tenant.pool.is_current(descriptor) {
                assert!(!seen.was_stale, "a stale descriptor is current again");
                tenant.check_works(descriptor);
            } else {
                assert!(has_stuck_keys || !tenant.accepts(descriptor), "a stale key works");
                if !std::mem::replace(&mut seen.was_stale, true) {
                    self.count("stale descriptors");
                }
            }
        }
    }

    /// A census lists exactly the loans that are out, and counts no byte twice.
    pub(super) fn check_census(&self, owner: usize) {
        let (it, transfers) = (self.tenants[owner].pool.census(), self.transfers.lock().unwrap());
        let own = transfers.iter().filter(|it| it.facts.owner == owner && it.is_loan);
        let lent =
            own.map(|it| it.facts.span).chain(self.shelved(owner).lent.into_iter().map(|it| it.0));
        let listed: usize = it.loans.iter().map(|loan| loan.bytes).sum();
        // An abandoned loan is not listed.
        let is_exact = self.damage() < Failures::Streams;
        assert!(!is_exact || listed == lent.map(|span| span.len).sum(), "{it:?}");
        let on_streams: usize = it.pending_on_streams.iter().map(|it| it.bytes).sum();
        let quarantined =
            it.quarantined_by_tickets + it.quarantined_by_streams + it.quarantined_by_driver;
        let counted =
            it.live + it.cached + it.free + on_streams + it.pending_on_tickets + quarantined;
        assert_eq!(counted, it.reserved + it.suspended, "{it:?}");
    }

    fn check_figures(&self, owner: usize) {
        let (tenant, damage) = (&self.tenants[owner], self.damage());
        let stats = tenant.pool.stats();
        let (held, transfers) = (self.held.lock().unwrap(), self.transfers.lock().unwrap());
        let lent = transfers.iter().filter(|it| it.loan.is_some()).map(|it| &it.facts);
        let live = held.iter().map(|it| &it.facts).chain(lent).filter(|it| it.owner == owner);
        let shelved = self.shelved(owner).live;
        let least: usize =
            live.clone().map(|it| it.span).chain(shelved.clone()).map(|it| it.len).sum();
        // A graph's dropped temporary counts too, while a later one has some of its bytes.
        let mut away = self.away_blocks(owner);
        away.retain(|block| !shelved.contains(block) && self.model.has_owner_in(range_of(*block)));
        let most = live
            .map(|it| it.span)
            .chain(shelved)
            .chain(away)
            .map(|it| it.len + (it.len / 32).max(256))
            .sum();
        assert!((least..=most).contains(&stats.live), "{least} bytes are live, not {stats:?}");
        let in_use = stats.live + stats.pending + stats.quarantined + stats.cached;
        assert!(in_use + stats.largest_gap <= stats.reserved + stats.suspended, "{stats:?}");
        assert!(stats.reserved <= stats.peak_reserved, "{stats:?}");
        assert!(stats.quarantined == 0 || damage >= Failures::GivingBack, "{stats:?}");
        match tenant.history().is_asleep {
            true => assert!(stats.reserved == 0 || damage >= Failures::GivingBack, "{stats:?}"),
            false => assert_eq!(stats.suspended, 0),
        }
        let limit = tenant.pool.limit().unwrap_or(usize::MAX);
        tenant.bound.lock().unwrap().check(stats.reserved, limit);
    }
}
