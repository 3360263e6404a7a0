//! Sequences of allocations and frees, made before any timing.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use moorage_cli::trace::Trace;

const EXAMPLE: &[u8] = include_bytes!("gpt2-train.csv.gz");
/// Every contender gets sizes rounded up to this, as a pool would give them.
pub(crate) const UNIT: u64 = 256;

/// Frees what the slot holds, if `size` is 0, and otherwise allocates into it.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) size: u64,
    pub(crate) slot: u32,
    pub(crate) alignment: u32,
}

pub(crate) struct Workload {
    /// Untimed.
    pub(crate) setup: Vec<Step>,
    pub(crate) steps: Vec<Step>,
    pub(crate) slots: usize,
    /// Of the sizes before rounding.
    pub(crate) peak_live: u64,
}

impl Workload {
    /// Keeps `live` blocks, and replaces a random one with a log-uniform size of 256 B to 16 MiB.
    pub(crate) fn churn(live: usize, alignments: &[u32]) -> Self {
        let mut random = fastrand::Rng::with_seed(live as u64);
        let (mut sizes, mut total, mut peak_live) = (vec![0; live], 0, 0);
        let mut fill = |slot: usize, random: &mut fastrand::Rng| {
            let size = (2f64.powf(8.0 + 16.0 * random.f64()) as u64).next_multiple_of(UNIT);
            total = total + size - std::mem::replace(&mut sizes[slot], size);
            peak_live = total.max(peak_live);
            Step {
                size,
                slot: slot as u32,
                alignment: alignments[random.usize(..alignments.len())],
            }
        };
        let setup = (0..live).map(|slot| fill(slot, &mut random)).collect();
        let replace = |_| {
            let new = fill(random.usize(..live), &mut random);
            [Step { size: 0, ..new }, new]
        };
        let steps = (0..live.max(300_000)).flat_map(replace).collect();
        Self { setup, steps, slots: live, peak_live }
    }

    /// Slots are reused, and what is live at the end is freed, so that it can run again and again.
    fn of_trace(trace: &Trace) -> Self {
        let (mut slot_of, mut vacant, mut slots) =
            (vec![None; trace.allocations.len()], Vec::new(), 0);
        let free = |slot| Step { size: 0, slot, alignment: 1 };
        let mut steps = Vec::new();
        for op in &trace.ops {
            let index = op.allocation as usize;
            let size = (trace.allocations[index].size as u64).next_multiple_of(UNIT);
            if let Some(slot) = slot_of[index].take() {
                vacant.push(slot);
                steps.push(free(slot));
            } else if size > 0 {
                let slot = vacant.pop().unwrap_or(slots);
                (slots, slot_of[index]) = (slots.max(slot + 1), Some(slot));
                steps.push(Step { size, ..free(slot) });
            }
        }
        steps.extend(slot_of.into_iter().flatten().map(free));
        Self { setup: Vec::new(), steps, slots: slots as usize, peak_live: trace.peak_live }
    }

    /// How often to run the steps in one round, so that a round is long enough to time.
    pub(crate) fn repeats(&self) -> usize {
        if self.setup.is_empty() { 400_000usize.div_ceil(self.steps.len()) } else { 1 }
    }
}

pub(crate) struct Traces(pub(crate) Vec<Workload>);

impl Traces {
    pub(crate) fn load(folder: Option<&Path>) -> Result<Self> {
        let mut traces = Vec::new();
        match folder {
            Some(folder) => read_folder(folder, &mut traces)?,
            None => traces.push(Trace::parse(EXAMPLE.to_vec(), None)?),
        }
        traces.retain(|trace| (1..1 << 39).contains(&trace.peak_live));
        ensure!(!traces.is_empty(), "the folder has no Moorage CSV with a peak below 512 GiB");
        Ok(Self(traces.iter().map(Workload::of_trace).collect()))
    }
}

fn read_folder(folder: &Path, traces: &mut Vec<Trace>) -> Result<()> {
    let entries =
        std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    for entry in entries {
        let path = entry?.path();
        let name = path.to_string_lossy();
        if path.is_dir() {
            read_folder(&path, traces)?;
        } else if name.ends_with(".csv") || name.ends_with(".csv.gz") {
            traces.extend(Some(Trace::read(&path, None)?).filter(|it| it.format == "Moorage CSV"));
        }
    }
    Ok(())
}
