//! Making and ending the extents of pages. `covering.rs` chooses new ones for blocks, and
//! `replacing.rs` for what stays when pages go.

mod covering;
mod replacing;

use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Arc;

use super::STUCK;
use super::extent::ExtentRecord;
use crate::error::Result;
use crate::memory::{Address, MemoryType, Span};
use crate::pool::growth::Accounts;
use crate::pool::heap::{Runs, size_of_run};
use crate::region::{Domains, Region};
use crate::sync::{lock, unshared};

pub(in crate::pool) struct Registrar {
    domains: Domains,
    memory: MemoryType,
    /// The runs whose registration could not be ended. They stay mapped for good.
    stuck: Vec<Range<u64>>,
    /// The extents that live on only for their pins.
    retired: Vec<Arc<ExtentRecord>>,
    /// Registrations that have ended, and that buffers still have. They are dropped from here, so that
    /// no buffer's drop runs a domain's code.
    revoked: Vec<Arc<Region>>,
    /// What the pool had when it went to sleep: each run, and whether it serves any size.
    dormant: Vec<(Range<u64>, bool)>,
}

impl Registrar {
    pub(in crate::pool) fn new(domains: Domains, memory: MemoryType) -> Self {
        let (stuck, retired, revoked, dormant) = Default::default();
        Self { domains, memory, stuck, retired, revoked, dormant }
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

    /// Ends the extents in `run` that are not pinned, and lie within another.
    fn end_needless(&mut self, run: Range<u64>, accounts: &Accounts) -> Result<()> {
        self.end_retired(accounts)?;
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
        self.retired.clear();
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
