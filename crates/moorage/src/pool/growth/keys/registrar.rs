//! Choosing, making and ending the extents of pages.

use std::cmp::Reverse;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use super::STUCK;
use super::extent::ExtentRecord;
use crate::error::Result;
use crate::memory::{Address, MemoryType, Span};
use crate::pool::growth::Accounts;
use crate::pool::heap::{Runs, overlap, size_of_run, whole_pages};
use crate::region::{Domains, Region};
use crate::sync::{lock, unshared};

pub(in crate::pool) struct Registrar {
    domains: Domains,
    memory: MemoryType,
    /// The runs whose registration could not be ended. They stay mapped for good.
    stuck: Vec<Range<u64>>,
    /// Registrations that have ended, and that buffers still have. They are dropped from here, so that
    /// no buffer's drop runs a domain's code.
    revoked: Vec<Arc<Region>>,
    /// What the pool had when it went to sleep: each run, and whether it serves any size.
    dormant: Vec<(Range<u64>, bool)>,
}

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
    pub(in crate::pool) fn new(domains: Domains, memory: MemoryType) -> Self {
        let (stuck, revoked, dormant) = Default::default();
        Self { domains, memory, stuck, revoked, dormant }
    }

    pub(in crate::pool) fn check_size(&self, size: usize) -> Result<()> {
        self.domains.check_size(self.memory, size)
    }

    pub(in crate::pool) fn stuck(&self) -> Runs {
        self.stuck.iter().cloned().collect()
    }

    /// Makes an extent.
    ///
    /// # Safety
    ///
    /// The run is mapped, and stays so while an extent or a [stuck](Self::stuck) run overlaps it.
    pub(in crate::pool) unsafe fn register(
        &mut self,
        run: Range<u64>,
        serves_any_size: bool,
        accounts: &Accounts,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.register_in(&self.domains.clone(), run, serves_any_size, accounts) }
    }

    /// # Safety
    ///
    /// As for [`register`](Self::register).
    unsafe fn register_in(
        &mut self,
        domains: &Domains,
        run: Range<u64>,
        serves_any_size: bool,
        accounts: &Accounts,
    ) -> Result<()> {
        let address = Address(run.start as usize);
        let span = Span { address, len: size_of_run(&run), memory: self.memory };
        // It stays there if a domain panics.
        self.stuck.push(run);
        // SAFETY: the caller's promise.
        let region = match unsafe { Region::borrow_or_stick(span, domains) } {
            Ok(region) => region,
            Err((cause, is_stuck)) => {
                self.stuck.pop_if(|_| !is_stuck);
                return Err(cause);
            }
        };
        accounts.count_registrations(region.registrations().count());
        let mut extent = ExtentRecord::of(&region, serves_any_size);
        *unshared(&mut extent.region) = Some(Arc::new(region));
        accounts.extents.insert(extent);
        self.stuck.pop();
        Ok(())
    }

    /// Ends the registrations of an extent that has left the table.
    fn end(&mut self, extent: &ExtentRecord) -> Result<()> {
        let Some(region) = lock(&extent.region).take() else { return Ok(()) };
        // It stays there if a domain fails or panics.
        self.stuck.push(extent.run());
        match Arc::try_unwrap(region) {
            Ok(region) => region.release()?,
            Err(borrowed) => {
                let borrowed = ManuallyDrop::new(borrowed);
                borrowed.revoke()?;
                self.revoked.push(ManuallyDrop::into_inner(borrowed));
            }
        }
        self.stuck.pop();
        Ok(())
    }

    /// Makes sure that `block` lies within an extent.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), of `mapped`, which is whole pages around the block.
    pub(in crate::pool) unsafe fn cover(
        &mut self,
        block: Range<u64>,
        mapped: Range<u64>,
        page: usize,
        accounts: &Accounts,
    ) -> Result<()> {
        let widest = accounts.extents.widest_for(size_of_run(&block), page);
        if accounts.extents.covers(&block, widest) {
            return Ok(());
        }
        let pages = whole_pages(&block, page);
        let margin = accounts.extents.step_for(accounts.reserved()).max(page);
        let margin = (margin.min((widest - size_of_run(&pages)) / 2) & !(page - 1)) as u64;
        let ample = overlap(&mapped, &(pages.start.saturating_sub(margin)..pages.end + margin));
        let [ample, least] = [ample, pages].map(|run| self.within_largest(run, &block));
        // SAFETY: both lie in `mapped`.
        unsafe {
            match self.register(ample.clone(), false, accounts) {
                Err(cause) if cause.is_exhaustion() => {}
                Ok(()) if widest == usize::MAX => {
                    // One that will not end is stuck, which does the block no harm.
                    let _ = self.end_needless(ample, accounts);
                    return Ok(());
                }
                outcome => return outcome,
            }
            if accounts.extents.covers(&block, usize::MAX) {
                return Ok(());
            }
            self.end_needless(0..u64::MAX, accounts)?;
            self.register(least, false, accounts)
        }
    }

    /// As much of `run` as all domains take, and at least `block`.
    fn within_largest(&self, run: Range<u64>, block: &Range<u64>) -> Range<u64> {
        let len = size_of_run(&run).min(self.largest().max(size_of_run(block))) as u64;
        let start = block.start.min(run.end - len);
        start..start + len
    }

    fn largest(&self) -> usize {
        self.domains.max_registration(self.memory).max(1)
    }

    /// Makes extents of `run` for blocks of any size, as few as the domains allow.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register).
    pub(in crate::pool) unsafe fn cover_for_any_size(
        &mut self,
        run: Range<u64>,
        accounts: &Accounts,
    ) -> Result<()> {
        for start in run.clone().step_by(self.largest()) {
            let part = start..start.saturating_add(self.largest() as u64).min(run.end);
            if !accounts.extents.covers(&part, 0) {
                // SAFETY: the caller's promise.
                unsafe { self.register(part, true, accounts) }?;
            }
        }
        Ok(())
    }

    /// Ends the extents in `run` that are not pinned, and lie within another.
    fn end_needless(&mut self, run: Range<u64>, accounts: &Accounts) -> Result<()> {
        for extent in accounts.extents.starting_in(run) {
            let stands_in = |other: &ExtentRecord| {
                other.generation() != extent.generation() && other.has_domains_of(&extent)
            };
            if accounts.extents.any_around(&extent.run(), stands_in)
                && accounts.extents.remove_unpinned(&extent)
            {
                self.end(&extent)?;
            }
        }
        Ok(())
    }

    /// The runs that must stay mapped for the sake of keys.
    pub(in crate::pool) fn unmovable(&self, accounts: &Accounts) -> Runs {
        let all = accounts.extents.all();
        all.iter().for_each(|extent| extent.poll_work());
        let pinned = all.iter().filter(|extent| extent.is_pinned()).map(|extent| extent.run());
        pinned.chain(self.stuck.iter().cloned()).collect()
    }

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
            Err(cause) if cause.is_exhaustion() && usual.prefers_any() => {
                register(self, &usual).map(|()| true)
            }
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
        for extent in accounts.extents.all() {
            let is_in_the_way = idle.overlaps(&extent.run()) && extent.is_pinned();
            let same = || self.domains.requiring(extent.present);
            // SAFETY: the caller's promise. After a failure the extent serves on.
            if is_in_the_way
                && unsafe { self.register_remains(&same(), &extent, idle, accounts) }.is_ok()
            {
                accounts.extents.retire(&extent);
            }
        }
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

    /// Ends the extent of a segment that has no block.
    pub(in crate::pool) fn uncover_segment(
        &mut self,
        run: &Range<u64>,
        accounts: &Accounts,
    ) -> Result<()> {
        // The heap has seen all its fences pass, so no pin that is left stands for anything.
        if let Some(pin) = accounts.extents.pin_around(run) {
            accounts.extents.remove(pin.0.generation());
            self.end(&pin.0)?;
        }
        if self.stuck().overlaps(run) { Err(STUCK) } else { Ok(()) }
    }

    /// Ends every extent, pinned or not, and reports the first failure.
    pub(in crate::pool) fn sleep(&mut self, accounts: &Accounts) -> Result<()> {
        self.revoked.retain(|region| Arc::strong_count(region) > 1);
        let ended = accounts.extents.all().into_iter().map(|extent| {
            self.dormant
                .extend((!extent.is_retired()).then(|| (extent.run(), extent.serves_any_size)));
            accounts.extents.remove(extent.generation());
            self.end(&extent)
        });
        ended.fold(Ok(()), Result::and)
    }

    /// Makes the extents again that it had before it slept, as far as they are still `mapped`.
    ///
    /// # Safety
    ///
    /// As for [`register`](Self::register), of all of `mapped`.
    pub(in crate::pool) unsafe fn wake(
        &mut self,
        mapped: &Runs,
        accounts: &Accounts,
    ) -> Result<()> {
        // The longest come first, so that a domain which runs out can do without the short ones.
        self.dormant.sort_by_key(|(run, _)| size_of_run(run));
        let barred =
            if self.domains.allow_overlap(self.memory) { Runs::default() } else { self.stuck() };
        while let Some((run, serves_any_size)) = self.dormant.last().cloned() {
            for part in mapped.within(run.clone()) {
                let is_within = |len| accounts.extents.any_around(&part, |it| it.span.len <= len);
                if is_within(size_of_run(&run)) {
                    continue;
                }
                // SAFETY: the caller's promise.
                let register =
                    |it: &mut Self| unsafe { it.register(part.clone(), serves_any_size, accounts) };
                match register(self) {
                    Ok(()) => {}
                    // A domain may refuse to overlap a key that is stuck. Better no key than no waking.
                    Err(_) if barred.overlaps(&part) => {}
                    Err(cause) if !cause.is_exhaustion() => return Err(cause),
                    Err(_) if is_within(usize::MAX) => {}
                    Err(_) => {
                        self.end_needless(0..u64::MAX, accounts).and_then(|()| register(self))?
                    }
                }
            }
            self.dormant.pop();
        }
        Ok(())
    }
}
