//! Checks of what a test double can only assume about a driver. `scripts/gpu-check` runs each in a
//! process of its own, since a fault on a GPU ends the context.
//!
//! Without an argument it lists the checks. `MOORAGE_DEVICE` chooses the GPU.

mod driver;
mod graphs;
mod growth;
mod machine;
mod nccl;
mod peers;
mod registered;
mod sharing;
mod sleep;
mod streams;
mod waking;

use anyhow::{Context, Result};

use crate::machine::{Machine, Skipped};

const MIB: usize = 1 << 20;

/// A check gives a line that says what it saw.
type Check = fn(&Machine) -> Result<String>;

const CHECKS: &[(&str, Check)] = &[
    ("stream-order", streams::order),
    ("stream-lifetime", streams::lifetime),
    ("stream-cost", streams::cost),
    ("stream-all", streams::all),
    ("stream-green", streams::green),
    ("copy-pinned", streams::pinned_copy),
    ("copy-upload", streams::upload),
    ("copy-batch", streams::batched_copy),
    ("wake-task", waking::task),
    ("wake-beside", waking::beside_other_streams),
    ("flush", streams::flush),
    ("graph-earlier-work", graphs::earlier_work),
    ("graph-temporaries", graphs::temporaries),
    ("graph-branches", graphs::branches),
    ("graph-download", graphs::download),
    ("graph-release", graphs::release),
    ("peer-copy", peers::copy),
    ("peer-graph", peers::graph),
    ("peer-access", peers::access),
    ("oversized", growth::oversized),
    ("grow-and-trim", growth::grow_and_trim),
    ("sleep-and-wake", sleep::sleep_and_wake),
    ("registered-ucx", registered::ucx),
    ("registered-verbs", registered::verbs),
    ("share-pages", sharing::pages),
    ("share-segments", sharing::segments),
    ("nccl-pages", nccl::pages),
];

fn main() -> Result<()> {
    let Some(wanted) = std::env::args().nth(1) else {
        CHECKS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    };
    if wanted == sharing::IMPORTER {
        println!("{}", sharing::import(&Machine::open()?)?);
        return Ok(());
    }
    let found = CHECKS.iter().find(|(name, _)| *name == wanted);
    let (_, check) = found.with_context(|| format!("no check is called {wanted:?}"))?;
    match check(&Machine::open()?) {
        Ok(seen) => println!("ok: {seen}"),
        Err(error) => println!("skipped: {}", error.downcast::<Skipped>()?),
    }
    Ok(())
}
