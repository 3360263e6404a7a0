//! Choosing the extent for a block that lies within none.

use std::ops::Range;

use super::Registrar;
use crate::error::Result;
use crate::pool::growth::Accounts;
use crate::pool::heap::{overlap, size_of_run, whole_pages};

impl Registrar {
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
            match self.register(least, false, accounts) {
                Err(cause) if cause.is_exhaustion() && self.reinstate_around(&block, accounts) => {
                    Ok(())
                }
                outcome => outcome,
            }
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
}
