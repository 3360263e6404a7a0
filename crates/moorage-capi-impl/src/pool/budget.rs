//! Budgets.

use std::mem::MaybeUninit;

use moorage::ByteSize;
use moorage::pool::Budget;

use crate::arguments::{create, offer, required};
use crate::status::{destroy, guard, moorage_status};

/// A cap on the memory that several pools reserve together.
#[derive(Debug)]
pub struct moorage_budget(pub(crate) Budget);

/// Makes a budget of `limit` bytes.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_create(
    limit: usize,
    budget: Option<&mut MaybeUninit<*mut moorage_budget>>,
) -> moorage_status {
    create(budget, || Ok(moorage_budget(Budget::new(ByteSize(limit)))))
}

/// Ends a budget's handle.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_destroy(budget: Option<Box<moorage_budget>>) {
    destroy(budget);
}

/// The cap, in bytes. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_limit(budget: Option<&moorage_budget>) -> usize {
    budget.map_or(0, |budget| budget.0.limit())
}

/// The bytes that its pools have reserved. Null gives 0.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_used(budget: Option<&moorage_budget>) -> usize {
    budget.map_or(0, |budget| budget.0.used())
}

/// As moorage_pool_set_limit. The idle memory of its oldest pools goes back first.
#[unsafe(no_mangle)]
pub extern "C" fn moorage_budget_set_limit(
    budget: Option<&moorage_budget>,
    limit: usize,
    released: Option<&mut MaybeUninit<usize>>,
) -> moorage_status {
    guard(|| {
        offer(released, required(budget, "budget")?.0.set_limit(ByteSize(limit))?);
        Ok(())
    })
}
