//! What must succeed in the first elastic worlds, so that no feature drops out of the programs unseen.

use crate::model::Tally;
use crate::steps::names;
use crate::{actor, elastic, requests};

/// Beside the steps: the forms that some of them take, and what comes of several together.
const EVENTS: &[&str] = &[
    "adopted buffers",
    "answers by number",
    "awaited loans",
    "batches in graphs",
    "cancelled batches",
    "cancelled loans",
    "copies of batches",
    "direct downloads",
    "direct uploads",
    "failed wakes",
    "forgotten guards",
    "gets",
    "guards that blocked for a loan",
    "joins of all",
    "joins of some",
    "just refusals",
    "kernels that lacked a grant",
    "launches of graphs that slept",
    "loans of frozen buffers",
    "overdrafts",
    "owners that were dropped",
    "puts",
    "recalled tickets",
    "refusals that the oracle judged",
    "refused sleeps",
    "requests that did not wait",
    "staged downloads",
    "staged uploads",
    "stale descriptors",
    "tasks that got blocks",
    "temporaries that a tenant recycled",
    "uses that were left open",
];

pub(crate) fn check(tally: &Tally) {
    let steps = names(actor::STEPS).chain(names(requests::STEPS)).chain(names(elastic::STEPS));
    let mut missing: Vec<_> = steps.chain(EVENTS.iter().copied()).collect();
    missing.retain(|kind| tally.get(kind).is_none_or(|&count| count == 0));
    assert!(missing.is_empty(), "these never succeeded: {missing:?}");
}
