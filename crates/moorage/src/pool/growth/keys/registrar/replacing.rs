//! Taking the extents off idle pages, while every block keeps one.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use super::Registrar;
use crate::error::Result;
use crate::pool::growth::{Accounts, ExtentRecord};
use crate::pool::heap::{Runs, overlap};
use crate::region::Domains;

/// The parts of an extent outside `leaving` for which no other can stand in.
fn remains_of(extent: &ExtentRecord, leaving: &Runs, accounts: &Accounts) -> Vec<Range<u64>> {
    let stands_in = |it: &ExtentRecord| {
        it.span.len <= extent.span.len && it.has_domains_of(extent) && !leaving.overlaps(&it.run())
    };
    let mut parts = leaving.outside(extent.run());
    parts.retain(|part| !extent.is_retired() && !accounts.extents.any_around(part, stands_in));
    parts
}

impl Registrar {
    /// Replaces each extent that overlaps `leaving` by what is left of it. Those for which that
    /// fails, or that have been pinned meanwhile, are added to `unmovable`. It reports the first failure.
    ///
    /// # Safety
    ///
    /// No block lies on `leaving`.
    pub(in crate::pool) unsafe fn uncover(
        &mut self,
        leaving: &Runs,
        unmovable: &mut Runs,
        accounts: &Accounts,
    ) -> Result<()> {
        let mut affected = accounts.extents.all();
        affected.retain(|extent| leaving.overlaps(&extent.run()));
        // Those that leave nothing come first, since they make room in a domain that is full. Then
        // what is left of the long ones may stand in for what is left of the short ones.
        let leaves_some = |it: &ExtentRecord| !remains_of(it, leaving, accounts).is_empty();
        affected.sort_by_cached_key(|it| (leaves_some(it), Reverse(it.span.len)));
        let mut outcome = Ok(());
        for extent in affected {
            // SAFETY: the caller's promise.
            let replaced = unsafe { self.replace(&extent, leaving, accounts) };
            if replaced != Ok(true) {
                unmovable.add(extent.run());
            }
            outcome = outcome.and(replaced.map(drop));
        }
        self.stuck.iter().for_each(|run| unmovable.add(run.clone()));
        outcome
    }

    /// Returns whether the extent has ended, which it does not if it is pinned.
    ///
    /// # Safety
    ///
    /// No block lies on `leaving`.
    unsafe fn replace(
        &mut self,
        extent: &ExtentRecord,
        leaving: &Runs,
        accounts: &Accounts,
    ) -> Result<bool> {
        let (usual, same) = (self.domains.clone(), self.domains.requiring(extent.present));
        // SAFETY: the caller's promise.
        let register = |it: &mut Self, domains| unsafe {
            it.register_remains(domains, extent, leaving, accounts)
        };
        // A preferred domain that is full may have room once the old key is gone.
        let is_second_try_due = match register(self, &same) {
            Err(_) if usual.prefers_any() => register(self, &usual).map(|()| true),
            outcome => outcome.map(|()| false),
        }?;
        if !accounts.extents.remove_unpinned(extent) {
            return Ok(false);
        }
        self.end(extent)?;
        if is_second_try_due {
            // Another refusal stays noted, as a preferred domain's is.
            let _ = register(self, &same);
            self.end_needless(extent.run(), accounts)?;
        }
        Ok(true)
    }

    /// Retires the pinned extents that overlap `idle`. New pins would otherwise keep those pages mapped
    /// for as long as the pool has any loan out.
    ///
    /// # Safety
    ///
    /// No block lies on `idle`.
    pub(in crate::pool) unsafe fn retire_over(&mut self, idle: &Runs, accounts: &Accounts) {
        // Under an extent that is retired already, pages stay whatever becomes of the others.
        let waiting: Runs = self.retired.iter().map(|extent| extent.run()).collect();
        let in_the_way: Runs = idle.iter().flat_map(|run| waiting.outside(run)).collect();
        for extent in accounts.extents.all() {
            if in_the_way.overlaps(&extent.run()) && extent.is_pinned() {
                let same = self.domains.requiring(extent.present);
                // SAFETY: the caller's promise. After a failure the extent serves on.
                if unsafe { self.register_remains(&same, &extent, idle, accounts) }.is_ok() {
                    accounts.extents.retire(&extent);
                    self.retired.push(extent);
                }
            }
        }
    }

    /// Ends the retired extents that have no pin left.
    pub(in crate::pool) fn end_retired(&mut self, accounts: &Accounts) -> Result<()> {
        let mut outcome = Ok(());
        for place in (0..self.retired.len()).rev() {
            if accounts.extents.remove_unpinned(&self.retired[place]) {
                let extent = self.retired.swap_remove(place);
                outcome = outcome.and(self.end(&extent));
            }
        }
        outcome
    }

    /// Has a retired extent around `block` serve again, and returns whether there was one.
    pub(super) fn reinstate_around(&mut self, block: &Range<u64>, accounts: &Accounts) -> bool {
        let has_block = |it: &Arc<ExtentRecord>| overlap(&it.run(), block) == *block;
        let place = self.retired.iter().position(has_block);
        place.is_some_and(|place| accounts.extents.reinstate(&self.retired.swap_remove(place)))
    }

    /// Gives the blocks of an extent others to lie within.
    ///
    /// # Safety
    ///
    /// No block lies on `leaving`.
    unsafe fn register_remains(
        &mut self,
        domains: &Domains,
        extent: &ExtentRecord,
        leaving: &Runs,
        accounts: &Accounts,
    ) -> Result<()> {
        remains_of(extent, leaving, accounts).into_iter().try_for_each(|part| {
            // SAFETY: the part is mapped, being under an extent, and is not leaving.
            unsafe { self.register_in(domains, part, extent.serves_any_size, accounts) }
        })
    }
}
