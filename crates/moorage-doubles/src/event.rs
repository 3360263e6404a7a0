//! Events.

use std::sync::Arc;

use moorage::stream::{Event, Queue};

use crate::entry::{Out, entries};
use crate::state::{State, state};
use crate::status::*;

#[derive(Clone)]
enum Recorded {
    /// It reads as complete.
    Never,
    At(Arc<dyn Event>),
    /// With the capture's graph.
    InCapture(usize),
}

pub(crate) struct EventRecord {
    gpu: usize,
    recorded: Recorded,
}

impl State {
    fn event(&mut self, handle: usize) -> &mut EventRecord {
        let event = self.events.get_mut(&handle);
        event.unwrap_or_else(|| crash(format!("event {handle:#x} was destroyed, or never made")))
    }

    /// An event's point, for the CPU to ask about.
    fn point(&mut self, handle: usize) -> Outcome<Option<Arc<dyn Event>>> {
        self.refuse_during_capture()?;
        match self.event(handle).recorded.clone() {
            Recorded::Never => Ok(None),
            Recorded::At(point) => Ok(Some(point)),
            Recorded::InCapture(graph) => {
                Err(self.capture_of(graph).map_or(CAPTURED_EVENT, |it| it.spoil(CAPTURED_EVENT)))
            }
        }
    }
}

entries! {
    fn cuEventCreate | hipEventCreateWithFlags(out: Out<usize>, _flags: u32) {
        let mut state = state();
        let (gpu, handle) = (state.current()?, state.handle());
        state.events.insert(handle, EventRecord { gpu, recorded: Recorded::Never });
        out.set(handle)
    }

    fn cuEventDestroy_v2 | hipEventDestroy(handle: usize) {
        let mut state = state();
        state.event(handle);
        state.events.remove(&handle);
        Ok(())
    }

    fn cuEventRecord | hipEventRecord(handle: usize, stream: usize) {
        let mut state = state();
        let gpu = state.event(handle).gpu;
        let line = state.ordered(stream)?;
        require(line.gpu == gpu, INVALID_HANDLE)?;
        let recorded = match &line.capture {
            Some(capture) => Recorded::InCapture(capture.graph),
            None => Recorded::At(simulated(line.queue().record())?),
        };
        state.event(handle).recorded = recorded;
        Ok(())
    }

    fn cuEventQuery | hipEventQuery(handle: usize) {
        let point = state().point(handle)?;
        point.map_or(Ok(()), |point| require(simulated(point.query())?, NOT_READY))
    }

    fn cuEventSynchronize | hipEventSynchronize(handle: usize) {
        let point = state().point(handle)?;
        point.map_or(Ok(()), |point| simulated(point.wait(None)).map(drop))
    }

    fn cuStreamWaitEvent | hipStreamWaitEvent(stream: usize, handle: usize, flags: u32) {
        require(flags == 0, INVALID_VALUE)?;
        let mut state = state();
        let recorded = state.event(handle).recorded.clone();
        let line = state.ordered(stream)?;
        match recorded {
            Recorded::Never => Ok(()),
            Recorded::At(point) => {
                line.refuse_if_capturing(CAPTURE_ISOLATION)?;
                simulated(line.queue().wait_event(&*point)).map(drop)
            }
            Recorded::InCapture(graph) => {
                require(line.capture.as_ref().is_some_and(|it| it.graph == graph), NOT_SUPPORTED)
            }
        }
    }
}
