//! Moving memory from the driver to the base arena, under the growth lock.
//!
//! The arena is locked only between driver calls. Before a pool passes its earlier peak it *trades*:
//! it gives back idle memory to pay for the new. It does not trade in a loop, whose next pass would
//! only want that memory again.

use std::sync::Arc;

use super::arena::Arena;
use super::batch::Standing;
use super::lease::Leased;
use super::{Engine, Want};
use crate::error::{Error, Result};
use crate::pool::growth::{Backing, Pages, Segments, Shortage, Watermark};
use crate::pool::heap::{Effort, Mixing, Need, Reach, Runs, size_of_run};
use crate::sync::CallGuard;

/// What the growth lock guards.
pub(super) struct Grower {
    pub(super) backing: Backing,
    pub(super) watermark: Watermark,
}

/// Why a pool grows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// The program has not been here before.
    Novel,
    /// It has, with just as much live.
    Loop,
    /// The pool is short of memory, and the request is at the head of its queue.
    Pressure(Effort),
}

impl Occasion {
    fn effort(self) -> Effort {
        if let Self::Pressure(effort) = self { effort } else { Effort::Quick }
    }
}

impl Grower {
    pub(super) fn new(backing: Backing) -> Self {
        Self { watermark: Watermark::of(&backing), backing }
    }
}

fn open<'a>(grower: &'a mut CallGuard<Option<Grower>>) -> Result<&'a mut Grower> {
    grower.as_mut().ok_or(Error::ShutDown)
}

impl Engine {
    /// A driver that cannot reserve addresses should fail the build. The kernel always can, so an
    /// empty pool of host memory takes none.
    pub(super) fn reserve_first_range(&self) -> Result<()> {
        let mut grower = self.grower.lock()?;
        let Backing::Pages(pages) = &mut open(&mut grower)?.backing else { return Ok(()) };
        match (!self.settings.memory.is_host()).then(|| pages.reserve_first()).flatten() {
            Some(range) => self.arenas.base().lock()?.heap.add_range(range?),
            None => Ok(()),
        }
    }

    /// The most bytes that it can add in one run, for blocks of any size.
    pub(super) fn longest_run(&self) -> Result<usize> {
        Ok(match &open(&mut self.grower.lock()?)?.backing {
            Backing::Pages(_) => usize::MAX,
            Backing::Segments(segments) if segments.serves_any_size() => segments.largest(),
            Backing::Segments(_) => 0,
        })
    }

    /// Runs `work` under the growth lock.
    pub(super) fn with_backing<T>(
        &self,
        work: impl FnOnce(&mut Backing) -> Result<T>,
    ) -> Result<T> {
        work(&mut open(&mut self.grower.lock()?)?.backing)
    }

    /// Grows for a request that has not queued. `None` means that it must, because others have.
    pub(super) fn grow_out_of_turn(
        self: &Arc<Self>,
        want: &Want,
    ) -> Result<Option<Leased>, Shortage> {
        self.grow(want, want.need.size, None)
    }

    /// Grows, out of turn, by a run with room for `count` blocks like `need`.
    pub(super) fn grow_by_run(self: &Arc<Self>, need: &Need, count: usize) -> Result<(), Shortage> {
        self.grow(&Want::reserve(count * need.size, need.alignment), need.size, None).map(drop)
    }

    /// Grows for the head of the queue, and gives back idle memory if the limits ask for that.
    pub(super) fn grow_in_turn(
        self: &Arc<Self>,
        want: &Want,
        effort: Effort,
    ) -> Result<Vec<Leased>, Shortage> {
        let grown = match want.count {
            1 => self.grow(want, want.need.size, Some(effort))?.map(|block| vec![block]),
            _ => self.grow_for_batch(want, Standing::InTurn, effort)?,
        };
        grown.ok_or(Shortage::Limit)
    }

    /// `block_size` is below the size of `want` where that is a run for several blocks.
    fn grow(
        self: &Arc<Self>,
        want: &Want,
        block_size: usize,
        in_turn: Option<Effort>,
    ) -> Result<Option<Leased>, Shortage> {
        let mut grower = self.grower.lock()?;
        let Grower { backing, watermark } = open(&mut grower)?;
        self.check_awake()?;
        // Other threads can take the new memory first, but each round makes the pool larger.
        loop {
            let mut base = self.arenas.base().lock()?;
            let occasion = match in_turn {
                Some(effort) => Occasion::Pressure(effort),
                None if self.is_gated() => return Ok(None),
                None if base.heap.repeats(want.need.size) => Occasion::Loop,
                None => Occasion::Novel,
            };
            match occasion {
                Occasion::Pressure(_) => base.heap.allow(Mixing::All),
                Occasion::Loop => base.heap.allow(Mixing::Large),
                Occasion::Novel => base.heap.history().note_novelty(),
            }
            let effort = occasion.effort();
            let placed = self.settings.reuses.then(|| base.place(self, want, effort)).flatten();
            drop(base);
            if let Some(lease) = placed {
                match self.cover(Leased::new(lease), want, |work| work(backing))? {
                    None => continue,
                    covered => return Ok(covered),
                }
            }
            let before = self.accounts.driver_calls();
            let grown = match backing {
                Backing::Pages(pages) => {
                    self.add_pages(pages, watermark, want, block_size, occasion)?
                }
                Backing::Segments(it) => match it.part_for(&want.need) {
                    Some(part) => Some(self.reserve_in_parts(it, want, part)?),
                    None => self.add_segment(it, watermark, want, occasion)?,
                },
            };
            if self.accounts.driver_calls() > before {
                event!(debug, bytes = want.need.size, reserved = self.reserved(), "a pool grew");
            }
            if let Some(leased) = grown
                && let Some(covered) = self.cover(leased, want, |work| work(backing))?
            {
                return Ok(Some(covered));
            }
        }
    }

    /// The bytes to give back before growing by `more`. `has_idle` says whether any could be.
    fn excess(
        &self,
        watermark: &mut Watermark,
        need: &Need,
        more: usize,
        occasion: Occasion,
        has_idle: impl FnOnce(&Arena) -> bool,
    ) -> Result<usize> {
        let mut base = self.arenas.base().lock()?;
        let in_use = base.heap.in_use().saturating_add(need.size);
        let excess = watermark.excess(self.reserved(), more, in_use);
        Ok(match occasion {
            Occasion::Pressure(_) => more.saturating_sub(self.accounts.room()),
            Occasion::Novel
                if excess > 0
                    && has_idle(&base)
                    && !base.heap.history().repeats_sizes(need.size) =>
            {
                watermark.note_trade();
                excess
            }
            _ => 0,
        })
    }

    /// Commits the fewest pages that make room for `want`, and places it there.
    fn add_pages(
        self: &Arc<Self>,
        pages: &mut Pages,
        watermark: &mut Watermark,
        want: &Want,
        block_size: usize,
        occasion: Occasion,
    ) -> Result<Option<Leased>, Shortage> {
        // Each request starts afresh. A failure out of turn gets one more try, since another pool may
        // have grown just then.
        let is_in_turn = matches!(occasion, Occasion::Pressure(_));
        if !is_in_turn {
            pages.forget_failure();
        }
        let (need, page) = (&want.need, pages.page());
        pages.ceiling = self.accounts.ceiling();
        if let Some(registrar) = pages.paging.registrar.as_ref().filter(|_| !need.is_reserve) {
            registrar.check_size(need.size)?;
        }
        let reach = match occasion {
            Occasion::Loop => Reach::Top,
            Occasion::Pressure(Effort::Thorough) => Reach::Everywhere,
            _ => Reach::Promising,
        };
        let stretches = self.arenas.base().lock()?.heap.stretches(need, reach, page);
        let Some(mut plan) = pages.plan(need, &stretches) else {
            let range = pages.reserve(need.size, need.alignment)?;
            self.arenas.base().lock()?.heap.add_range(range)?;
            return Ok(None);
        };
        // A new range reorders the heap's search, which must not happen inside a loop. So there are
        // always addresses left for what a second pass may add.
        let ahead = plan.cost().saturating_add(self.reserved() / 2);
        let at_top = stretches[0].iter().filter(|it| !it.committed).map(|it| size_of_run(&it.run));
        if occasion == Occasion::Novel
            && at_top.sum::<usize>() < ahead
            && let Some(range) = pages.reserve_ahead(ahead)
        {
            self.arenas.base().lock()?.heap.add_range(range)?;
            return Ok(None);
        }
        let place = Runs::from_iter([plan.place.clone()]);
        let has_idle = |base: &Arena| base.heap.has_idle_pages(page, &place, Effort::Quick);
        let excess = self.excess(watermark, need, plan.cost(), occasion, has_idle)?;
        let takes_steps = pages.paging.registrar.is_some() && !is_in_turn;
        let step = if takes_steps { self.extents().step_for(self.reserved()) } else { 0 };
        if excess > 0 {
            // Memory that will not go is counted as lost, and the request may still fit.
            let _ = self.give_back_pages(
                &mut pages.paging,
                excess.max(step),
                plan.place.clone(),
                occasion.effort(),
            );
        }
        // An idle large page that the block would only begin to use must not be why it is refused.
        if occasion == Occasion::Pressure(Effort::Thorough)
            && plan.cost() > self.accounts.room()
            && self.arenas.base().lock()?.heap.cuts_large_page(&plan.place)
        {
            // A full domain fails this again and again, so only pages that are gone count as progress.
            let before = (self.reserved(), self.accounts.lost());
            let _ = self.give_back_pages(&mut pages.paging, usize::MAX, 0..0, Effort::Thorough);
            if (self.reserved(), self.accounts.lost()) != before {
                return Ok(None);
            }
        }
        if !need.is_reserve {
            plan.extend_to(step.min(self.accounts.room()), page);
        }
        let (mut charge, mut placed) = (self.accounts.charge(plan.cost())?, None);
        pages.check_headroom(&plan)?;
        for (count, run) in (1..).zip(&plan.missing) {
            // SAFETY: the plan found the run missing, and the growth lock has kept it so. The heap
            // gives up large pages only whole.
            let committed = unsafe { pages.commit(run, &plan.place, block_size, &mut charge) };
            if let (Err(cause), true) = (&committed, is_in_turn) {
                pages.note_failure(&plan.missing[count - 1..], cause);
            }
            let (large_pages, mut base) = (committed?, self.arenas.base().lock()?);
            let at = (base.heap.add_pages(run.clone(), large_pages)?, plan.place.start);
            if count == plan.missing.len() {
                placed = base.place_at(self, want, at);
            }
        }
        Ok(placed.map(Leased::new))
    }

    /// Adds a segment, and places `want` at its start.
    fn add_segment(
        self: &Arc<Self>,
        segments: &mut Segments,
        watermark: &mut Watermark,
        want: &Want,
        occasion: Occasion,
    ) -> Result<Option<Leased>, Shortage> {
        let need = &want.need;
        let similar = self.arenas.base().lock()?.heap.bytes_made_for(need.size);
        let plan = segments.plan(need, similar)?;
        let more =
            if matches!(occasion, Occasion::Pressure(_)) { plan.least } else { plan.preferred };
        let excess =
            self.excess(watermark, need, more, occasion, |it| it.heap.has_idle_segments())?;
        let wanted = match occasion {
            _ if !self.settings.reuses => usize::MAX,
            // Idle segments that suit no request at a peak would only be split and pinned later.
            Occasion::Novel if excess > 0 => usize::MAX,
            _ => excess,
        };
        if wanted > 0 {
            // Memory that will not go is counted as lost, and the request may still fit.
            let _ = self.give_back_segments(segments, wanted, occasion.effort());
        }
        let alignment = need.alignment.max(self.settings.alignment);
        let segment = segments.obtain(need, plan, alignment, &self.accounts)?;
        let (start, mut base) = (segment.run.start, self.arenas.base().lock()?);
        if occasion == Occasion::Novel {
            base.heap.sort_strictly();
        }
        let in_loop = occasion == Occasion::Loop && segments.serves_any_size();
        let at = (base.heap.add_segment(segment, in_loop)?, start);
        let placed = base.place_at(self, want, at);
        Ok(placed.map(Leased::new))
    }
}
