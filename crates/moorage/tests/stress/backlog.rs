//! No operation costs more beside a large backlog than beside a small one.

use moorage::backend::sim::Sim;
use moorage::{Access, Result};

use crate::backlogs::{self, Operation};
use crate::counting::asked;
use crate::order::{blocks, ready};
use crate::process::alone;
use crate::support::*;

const SMALL: usize = 50;
const LARGE: usize = 5000;
const RUNS: usize = 101;

/// The driver calls of one run, its heap allocations, and their bytes. Each is the median, which a
/// table's doubling does not move.
fn cost(set_up: fn(&Sim, usize) -> Operation, size: usize) -> [usize; 3] {
    let sim = Sim::builder().address_only().build().unwrap();
    let mut operation = set_up(&sim, size);
    let counts = || [sim.calls().total(), asked()[0], asked()[1]];
    let runs = [(); RUNS].map(|()| {
        let (before, (), after) = (counts(), operation(), counts());
        [0, 1, 2].map(|count| after[count] - before[count])
    });
    drop(operation);
    sim.finish_all();
    moorage::collect();
    assert_clean(&sim);
    [0, 1, 2].map(|count| {
        let mut all = runs.map(|run| run[count]);
        *all.select_nth_unstable(RUNS / 2).1
    })
}

macro_rules! costs_no_more {
    ($($operation:ident,)*) => {
        mod costs_no_more_with_a_hundred_times_the_backlog {
            $(#[test]
            fn $operation() {
                super::compare(super::backlogs::$operation);
            })*
        }
    };
}

/// In a process of its own, since a pool that grows also sweeps the closed pools of other tests.
fn compare(set_up: fn(&Sim, usize) -> Operation) {
    alone(|| {
        let (usual, large) = (cost(set_up, SMALL), cost(set_up, LARGE));
        let slack = [1, 4, KIB];
        let is_alike = (0..3).all(|count| large[count] <= 2 * usual[count] + slack[count]);
        assert!(is_alike, "calls, allocations and bytes went from {usual:?} to {large:?}");
    });
}

costs_no_more! {
    growth_beside_pending_blocks,
    growth_beside_busy_streams,
    reuse_on_one_of_many_busy_streams,
    a_window_of_pending_blocks,
    a_use_beside_unfinished_events,
    a_window_of_loans,
    a_refusal_beside_loans,
    a_window_of_tickets_on_one_buffer,
    a_loan_beside_quarantined_blocks,
    a_turn_in_a_line_of_tasks,
    growth_beside_small_holes,
    growth_beside_holes_in_segments,
    a_commit_and_a_trim_beside_unmapped_holes,
    a_request_at_the_limit_beside_unmapped_holes,
    a_refusal_beside_unmapped_holes,
    growth_beside_pools_that_their_buffers_outlive,
    growth_beside_closed_pools_with_busy_streams,
    growth_beside_a_closed_pool_with_many_busy_streams,
    a_tight_budget_beside_closed_pools,
    a_miss_beside_idle_entries,
    a_miss_beside_held_entries,
    a_miss_beside_entries_on_loan,
    a_miss_beside_invalidated_entries_on_loan,
}

#[test]
fn the_first_request_after_thousands_of_tickets_were_abandoned_has_none_of_them_to_clear() {
    alone(|| {
        let [usual, large] = [SMALL, LARGE].map(|size| {
            let pool = blocks(&Sim::new(), 64).quota(size).build().unwrap();
            let send = |_| pool.acquire().unwrap().lend(Access::LOCAL).unwrap().1;
            drop((0..size).map(send).collect::<Vec<_>>());
            let (before, refused) = (asked()[0], pool.try_acquire().unwrap().is_none());
            let allocations = asked()[0] - before;
            assert_eq!((refused, pool.stats().quarantined), (true, size * 64));
            allocations
        });
        assert!(large <= usual, "{usual} allocations became {large}");
    });
}

#[test]
fn the_first_eviction_passes_over_none_of_the_entries_that_were_busy_all_along() {
    alone(|| {
        for set_up in
            [backlogs::a_miss_beside_held_entries, backlogs::a_miss_beside_entries_on_loan]
        {
            let [usual, large] = [SMALL, LARGE].map(|size| {
                let mut miss = set_up(&Sim::builder().address_only().build().unwrap(), size);
                let before = asked()[0];
                (0..20).for_each(|_| miss());
                asked()[0] - before
            });
            assert!(large <= 2 * usual, "{usual} allocations became {large}");
        }
    });
}

#[test]
fn a_block_that_comes_back_wakes_one_task_of_thousands() -> Result<()> {
    let pool = blocks(&Sim::new(), 64).quota(1).build()?;
    let mut held = pool.acquire()?;
    let mut line: Vec<_> = (0..LARGE).map(|_| (Task::new(), pool.acquire_async())).collect();
    assert!(line.iter_mut().all(|(task, future)| task.poll(future).is_pending()));
    for turn in 0..RUNS {
        drop(held);
        let (task, future) = &mut line[turn];
        assert!(task.was_woken());
        held = ready(task.poll(future));
        assert!(!line.iter().any(|(task, _)| task.was_woken()));
    }
    Ok(())
}

#[test]
fn only_the_first_of_the_tasks_that_wait_for_a_stream_is_woken_to_watch_it() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (blocks(&sim, 64).quota(1).build()?, sim.stream()?);
    pool.acquire()?.fill(1, &stream)?;
    let mut line: Vec<_> = (0..SMALL).map(|_| (Task::new(), pool.acquire_async())).collect();
    assert!(line.iter_mut().all(|(task, future)| task.poll(future).is_pending()));
    let awake: Vec<_> = (0..SMALL).filter(|&place| line[place].0.was_woken()).collect();
    assert_eq!(awake, [0]);
    Ok(())
}
