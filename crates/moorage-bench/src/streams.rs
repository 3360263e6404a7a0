//! The traces with each buffer used once on a `sim` stream, against the same with no stream.

use std::hint::black_box;

use anyhow::Result;
use moorage::backend::sim::Sim;
use moorage::{Buffer, Kind, Pool, Stream};

use crate::ranges::{Placer, time_workload};
use crate::rounds::{Outcome, geometric_mean, interleave};
use crate::workload::{Traces, Workload};

struct OnStream<'a>(Pool, &'a Stream);

impl Placer for OnStream<'_> {
    type Handle = Buffer;

    #[inline(always)]
    fn alloc(&mut self, size: u64, _: u32) -> Option<Buffer> {
        let Self(pool, stream) = self;
        let mut buffer = pool.alloc_on(size as usize, stream).ok()?;
        black_box(buffer.use_on(stream).ok()?.as_mut_ptr::<u8>());
        Some(buffer)
    }

    #[inline(always)]
    fn free(&mut self, buffer: Buffer) {
        drop(buffer);
    }
}

pub(crate) fn owned(traces: &Traces) -> Result<Outcome> {
    let sim = Sim::builder().address_only().build()?;
    against_no_stream(traces, &sim, &sim.stream()?)
}

pub(crate) fn kept(traces: &Traces) -> Result<Outcome> {
    let sim = Sim::builder().address_only().build()?;
    let callers = sim.stream()?;
    // SAFETY: `callers` outlives the kept stream, and nothing is captured.
    let stream = unsafe { sim.kept_stream(callers.raw()) }?;
    // SAFETY: nothing is captured.
    unsafe { stream.report_captures() };
    against_no_stream(traces, &sim, &stream)
}

fn against_no_stream(Traces(traces): &Traces, sim: &Sim, stream: &Stream) -> Result<Outcome> {
    let pool = || Pool::builder(sim.source(Kind::Device)?).build();
    let measure = |work: &Workload| {
        let (mut on_stream, mut plain) = (OnStream(pool()?, stream), pool()?);
        interleave([&mut || time_workload(&mut on_stream, work), &mut || {
            time_workload(&mut plain, work)
        }])
    };
    let times = traces.iter().map(measure).collect::<Result<Vec<_>>>()?;
    let means = [0, 1].map(|side| geometric_mean(times.iter().map(|both| both[side])));
    Ok(Outcome::new("no stream", means))
}
