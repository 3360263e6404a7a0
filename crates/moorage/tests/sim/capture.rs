//! Capturing graphs, and launching them.

use moorage::backend::sim::{Graph, Sim};
use moorage::stream::Queue;
use moorage::{Error, Stream};

use crate::support::*;

fn launch(graph: &Graph, stream: &Stream) {
    // SAFETY: the graphs here name only device memory, which the device checks.
    unsafe { graph.launch(stream) }.unwrap();
}

#[test]
fn captured_work_runs_once_for_each_launch() {
    let (sim, log) = (Sim::new(), Log::default());
    let (stream, other, chunk) = (sim.stream().unwrap(), sim.stream().unwrap(), chunk(&sim, 256));
    let scope = stream.capture_scope().unwrap();
    sim.begin_capture(&stream).unwrap();
    fill(&stream, chunk.span(), 3).unwrap();
    (0..2).for_each(|id| log.enqueue(&sim, &stream, id));
    let graph = sim.end_capture(&stream).unwrap();
    drop(scope);
    stream.synchronize().unwrap();
    assert!(log.ran().is_empty() && holds(&sim, chunk.span(), Sim::DIRTY));

    launch(&graph, &stream);
    launch(&graph, &other);
    assert!(sim.queued(&other) == 3 && sim.finish_all());
    assert!(log.ran() == [0, 1, 0, 1] && holds(&sim, chunk.span(), 3));
    assert_clean(&sim);
}

#[test]
fn the_fence_of_a_capture_outlasts_the_graph_and_its_launches() {
    let sim = Sim::new();
    let stream = sim.foreign_stream().unwrap();
    sim.begin_capture(&stream).unwrap();
    sim.enqueue(&stream, || ()).unwrap();
    let fence = queue(&stream).capture().unwrap().unwrap();
    let graph = sim.end_capture(&stream).unwrap();
    assert!(queue(&stream).capture().unwrap().is_none());
    assert_eq!(fence.poll(), Ok(false));
    launch(&graph, &stream);
    drop(graph);
    assert_eq!(fence.poll(), Ok(false));
    stream.synchronize().unwrap();
    assert_eq!(fence.poll(), Ok(true));
}

#[test]
fn destroying_a_stream_discards_its_capture() {
    let sim = Sim::new();
    let stream = sim.foreign_stream().unwrap();
    sim.begin_capture(&stream).unwrap();
    let fence = queue(&stream).capture().unwrap().unwrap();
    drop(stream);
    assert_eq!(fence.poll(), Ok(true));
}

#[test]
fn the_core_records_no_event_during_a_capture() {
    let sim = Sim::new();
    let stream = sim.stream().unwrap();
    sim.enqueue(&stream, || ()).unwrap();
    let earlier = stream.fence().unwrap();
    let _scope = stream.capture_scope().unwrap();
    sim.begin_capture(&stream).unwrap();
    assert!(matches!(stream.fence(), Err(Error::Busy(_))));
    assert_eq!((earlier.poll(), earlier.wait()), (Ok(false), Ok(())));
    assert_clean(&sim);
}

#[test]
fn a_capture_has_the_restrictions_of_a_real_driver() {
    let sim = Sim::new();
    let (stream, other) = (sim.foreign_stream().unwrap(), sim.stream().unwrap());
    assert_fails(sim.end_capture(&stream), "not capturing");
    sim.begin_capture(&stream).unwrap();
    assert_fails(sim.begin_capture(&stream), "already capturing");
    let outside = queue(&other).record().unwrap();
    assert_fails(queue(&stream).wait_event(&*outside), "outside its graph");

    let inside = queue(&stream).record().unwrap();
    assert_fails(inside.query(), "captured");
    assert_fails(inside.wait(None), "captured");
    assert_fails(queue(&other).wait_event(&*inside), "captured");
    assert_violations(&sim, &["sim query", "sim wait", "sim wait event"]);
}

#[test]
fn a_launch_names_the_memory_of_its_graph() {
    let sim = Sim::new();
    let (stream, chunk) = (sim.foreign_stream().unwrap(), chunk(&sim, 256));
    sim.begin_capture(&stream).unwrap();
    fill(&stream, chunk.span(), 0).unwrap();
    launch(&sim.end_capture(&stream).unwrap(), &stream);
    drop(chunk);
    stream.synchronize().unwrap();
    assert_violations(&sim, &["named by queued work", "a fill"]);
}
