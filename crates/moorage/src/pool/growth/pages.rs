//! Growth by pages: ranges of addresses, reserved on demand and committed where they are needed.

use std::ops::Range;

use rustix::process::{Resource, getrlimit};

use super::accounts::Charge;
use super::headroom::Headroom;
use super::large_pages::LargePages;
use super::paging::Paging;
use crate::error::{Error, Result, round_up};
use crate::memory::MemoryType;
use crate::pool::heap::{Need, Vacancy, size_of_run};

const SMALLEST_RANGE: usize = 1 << 30;
/// What a device's pool reserves when it is built. Fewer ranges pack better.
const FIRST_DEVICE_RANGE: usize = 8 << 30;
/// A new range is this many times the others together, so that a pool has few.
const RANGE_GROWTH: usize = 8;
/// The most addresses in a range for each byte that the pool may commit. Holes cost only these.
const ADDRESSES_PER_BYTE: usize = 4;
/// Where the process has a limit on its addresses, a range takes at most this share in advance.
const SHARE_OF_ADDRESS_LIMIT: usize = 64;

pub(in crate::pool) struct Pages {
    pub(in crate::pool) paging: Paging,
    page: usize,
    /// The size of the pieces that the source would like, if the pool may have large pages.
    large_page: Option<usize>,
    /// The lower of the pool's limit and its budget's, when it last grew.
    pub(in crate::pool) ceiling: Option<usize>,
    headroom: Headroom,
}

/// Where a block is to lie, and what must be committed first.
pub(in crate::pool) struct Plan {
    pub(in crate::pool) place: Range<u64>,
    pub(in crate::pool) missing: Vec<Range<u64>>,
    /// Where the uncommitted pages end of which the last missing run is a part.
    room_ends: u64,
}

/// What `ulimit -v` has set.
fn address_limit() -> Option<usize> {
    getrlimit(Resource::As).current.map(|limit| limit as usize)
}

impl Plan {
    pub(in crate::pool) fn cost(&self) -> usize {
        self.missing.iter().map(size_of_run).sum()
    }

    /// Has it commit pages above its block too, as far as there are any, until it costs `step`.
    pub(in crate::pool) fn extend_to(&mut self, step: usize, page: u64) {
        let more = (step as u64 & !(page - 1)).saturating_sub(self.cost() as u64);
        if let Some(last) = self.missing.last_mut() {
            last.end = (last.end + more).min(self.room_ends);
        }
    }
}

impl Pages {
    pub(in crate::pool) fn new(
        paging: Paging,
        large_page: Option<usize>,
        ceiling: Option<usize>,
    ) -> Self {
        let (page, headroom) = (paging.ranges.page(), Headroom::default());
        Self { paging, page, large_page, ceiling, headroom }
    }

    pub(in crate::pool) fn page(&self) -> u64 {
        self.page as u64
    }

    /// The place for `need` that takes the fewest new pages. Among equals it takes the shortest
    /// stretch, as best fit would.
    pub(in crate::pool) fn plan(&self, need: &Need, stretches: &[Vec<Vacancy>]) -> Option<Plan> {
        let (size, alignment) = (need.size as u64, need.alignment as u64);
        let places = stretches.iter().filter_map(|stretch| {
            let bounds = stretch.first()?.run.start..stretch.last()?.run.end;
            let starts = stretch.iter().flat_map(move |Vacancy { run, committed }| {
                let flush_with_end = run.end.checked_sub(size).filter(|_| *committed);
                let from_end = flush_with_end.map(|start| start & !(alignment - 1));
                [run.start.checked_next_multiple_of(alignment), from_end]
            });
            let length = size_of_run(&bounds);
            let places = (starts.flatten())
                .filter_map(move |start| Some(start..start.checked_add(size)?))
                .filter(move |place| bounds.start <= place.start && place.end <= bounds.end);
            Some(places.map(move |place| (place, stretch, length)))
        });
        let cost =
            |place, stretch| self.missing(stretch, place).map(|it| size_of_run(&it)).sum::<usize>();
        let (place, stretch, _) = (places.flatten())
            .map(|(place, stretch, length)| {
                (place.clone(), stretch, (cost(place, stretch), length))
            })
            .filter(|(_, _, (cost, _))| *cost > 0)
            .min_by_key(|(_, _, key)| *key)?;
        let missing: Vec<_> = self.missing(stretch, place.clone()).collect();
        let last = missing.last()?.start;
        let room_ends = stretch.iter().find(|vacancy| vacancy.run.contains(&last))?.run.end;
        Some(Plan { place, missing, room_ends })
    }

    /// The uncommitted pages under `place`.
    fn missing(&self, stretch: &[Vacancy], place: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let (start, end) =
            (place.start & !(self.page() - 1), place.end.next_multiple_of(self.page()));
        (stretch.iter().filter(|vacancy| !vacancy.committed))
            .map(move |vacancy| vacancy.run.start.max(start)..vacancy.run.end.min(end))
            .filter(|run| !run.is_empty())
    }

    /// Reserves a small range in advance. `None` if the process has no addresses to spare.
    pub(in crate::pool) fn reserve_first(&mut self) -> Option<Result<Range<u64>>> {
        let size = FIRST_DEVICE_RANGE.min(self.most_in_advance()) & !(self.page - 1);
        let is_worth_it = size > self.page && address_limit().is_none();
        is_worth_it
            .then(|| self.paging.ranges.reserve(size))
            .filter(|it| !it.as_ref().is_err_and(Error::is_exhaustion))
    }

    /// Reserves a range, unless it has one.
    pub(in crate::pool) fn reserve_if_none(&mut self) -> Option<Result<Range<u64>>> {
        let has_none = self.paging.ranges.all().next().is_none();
        has_none.then(|| self.reserve(self.page, self.page))
    }

    /// Opens every range to `peer`, later ones too, or on failure none.
    pub(in crate::pool) fn grant_access(&mut self, peer: MemoryType) -> Result<()> {
        self.paging.ranges.grant_access(peer)
    }

    /// Reserves another range before it is needed, if the process has `size` addresses to spare.
    pub(in crate::pool) fn reserve_ahead(&mut self, size: usize) -> Option<Range<u64>> {
        let is_worth_it = size < self.most_in_advance() && address_limit().is_none();
        is_worth_it.then(|| self.reserve(size, self.page).ok()).flatten()
    }

    /// Reserves another range, with room for `size` bytes at `alignment`.
    pub(in crate::pool) fn reserve(&mut self, size: usize, alignment: usize) -> Result<Range<u64>> {
        let padded = size.saturating_add(alignment.max(self.page));
        let least = round_up(padded, self.page).map_err(|_| Self::no_addresses(size))?;
        let held: usize = self.paging.ranges.all().map(|(_, size)| size).sum();
        let ample = held.max(least).saturating_mul(RANGE_GROWTH).max(SMALLEST_RANGE);
        // Each range wastes a page and a remainder, so even under a limit they grow with the pool.
        let mut ample = ample.min(self.most_in_advance().max(held / RANGE_GROWTH));
        loop {
            let size = (ample & !(self.page - 1)).max(least);
            match self.paging.ranges.reserve(size) {
                // Asking for much less, and not for all that is left, leaves the program some.
                Err(cause) if cause.is_exhaustion() && size > least => ample /= RANGE_GROWTH,
                added => return added,
            }
        }
    }

    fn no_addresses(requested: usize) -> Error {
        let detail = "no address space is that large".into();
        Error::Exhausted { call: "reserving addresses", requested, detail }
    }

    /// The largest range that a pool reserves, unless one request needs more or it has many such.
    fn most_in_advance(&self) -> usize {
        let limit = address_limit().map(|limit| limit / SHARE_OF_ADDRESS_LIMIT);
        let most = self.ceiling.into_iter().chain(self.paging.ranges.source.capacity()).min();
        let useful = most
            .unwrap_or(usize::MAX)
            .saturating_mul(ADDRESSES_PER_BYTE)
            .max(16 * self.page.min(SMALLEST_RANGE));
        useful.min(limit.unwrap_or(1 << 44))
    }

    /// Gives up the ranges of which nothing is committed, but for a small one. `forget` is told of
    /// each first.
    pub(in crate::pool) fn release_empty_ranges(
        &mut self,
        mut forget: impl FnMut(u64) -> Result<()>,
    ) {
        let small = FIRST_DEVICE_RANGE.min(self.most_in_advance());
        let ranges = &mut self.paging.ranges;
        let kept = ranges.all().find(|&(_, size)| size <= small).map(|(start, _)| start);
        ranges.release_empty(|start| Some(start) != kept && forget(start).is_ok());
    }

    /// Fails if the source is known to lack the room for `plan`.
    pub(in crate::pool) fn check_headroom(&mut self, plan: &Plan) -> Result<()> {
        self.headroom.check(&*self.paging.ranges.source, plan.cost(), self.page)
    }

    /// Notes that the first of `missing`, which are what is left of a plan, could not be committed.
    pub(in crate::pool) fn note_failure(&mut self, missing: &[Range<u64>], cause: &Error) {
        self.headroom.note_failure(
            &*self.paging.ranges.source,
            missing.iter().map(size_of_run).sum(),
            cause,
        );
    }

    pub(in crate::pool) fn forget_failure(&mut self) {
        self.headroom.forget_failure();
    }

    /// Commits `run` for blocks of `block_size` at `place`, and gives the large pages that it has.
    ///
    /// # Safety
    ///
    /// `run` is one that a plan found missing, and has not been committed since. No large page is
    /// ever decommitted in part.
    pub(in crate::pool) unsafe fn commit(
        &mut self,
        run: &Range<u64>,
        place: &Range<u64>,
        block_size: usize,
        charge: &mut Charge,
    ) -> Result<Vec<Range<u64>>> {
        let large = self.large_page.and_then(|size| LargePages::of(size, self.page, self.ceiling));
        let pieces = large.and_then(|large| large.cut(run, place, block_size));
        // SAFETY: the caller's promise.
        unsafe { self.paging.ranges.commit(run, pieces.as_deref(), charge) }
    }
}
