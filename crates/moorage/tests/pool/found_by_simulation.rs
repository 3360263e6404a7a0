//! Faults that the simulation found, each in its plainest form.

use moorage::backend::sim::Sim;
use moorage::pool::Growth;
use moorage::{ByteSize, Result};

use crate::support::*;

const PAGE: usize = 64 * KIB;

#[test]
fn a_request_is_refused_if_a_full_domain_keeps_an_idle_large_page() -> Result<()> {
    let sim =
        Sim::builder().page_size(ByteSize(PAGE)).large_page_size(ByteSize(4 * PAGE)).build()?;
    let card = sim.domain_builder().max_keys(1).build()?;
    let pool =
        on_device(&sim, Growth::Pages).step(ByteSize(PAGE)).require(card.domain()).build()?;
    drop(pool.alloc(8 * PAGE)?);
    pool.trim_to(ByteSize(8 * PAGE))?;
    let _first = pool.alloc(PAGE)?;
    pool.set_limit(ByteSize(8 * PAGE))?;
    out_of_memory(pool.alloc(8 * PAGE));
    assert_clean(&sim);
    Ok(())
}
