//! What orders a launch against the other work on its graph's buffers.

use std::cell::RefCell;

use moorage::backend::sim::{Call, Graph, Sim};
use moorage::stream::GraphPool;
use moorage::typed::ShadowPool;
use moorage::{Access, Buffer, Error, Kind, Pool, Result, Stream, Ticket, interruptible};

use crate::capturing::*;
use crate::support::*;

/// A graph that copies `input` to `output`.
struct Copier {
    sim: Sim,
    pool: Pool,
    stream: Stream,
    graphs: GraphPool,
    graph: Graph,
    input: Buffer,
    output: Buffer,
}

fn copier(kind: Kind) -> Result<Copier> {
    let (sim, graphs) = (Sim::new(), GraphPool::new());
    let (pool, stream) = (pool_of(&sim, kind)?, sim.stream()?);
    let (input, mut output) = (filled(&pool, 64, 1, &stream), filled(&pool, 64, 0, &stream));
    let (graph, ()) = capture_in(&graphs, &sim, &stream, || output.copy_from(&input, &stream))?;
    Ok(Copier { sim, pool, stream, graphs, graph, input, output })
}

#[test]
fn copies_with_a_slice_follow_a_launch_on_their_stream_with_no_guard() -> Result<()> {
    for kind in KINDS {
        let Copier { sim, stream, graph, mut input, output, .. } = copier(kind)?;
        launch(&graph, &stream)?;
        input.upload(0, &[2], &stream)?;
        assert_eq!(first_byte(&output, &stream)?, 1);
        launch(&graph, &stream)?;
        drop(graph);
        assert_eq!(first_byte(&output, &stream)?, 2);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn pinned_memory_that_no_graph_has_waits_for_no_stream() -> Result<()> {
    let Copier { sim, stream, graph, mut input, .. } = copier(Kind::Pinned)?;
    drop(graph);
    let _stall = sim.stall(&stream);
    input.upload(0, &[2], &stream)?;
    assert_eq!(first_byte(&input, &stream)?, 2);
    Ok(())
}

#[test]
fn a_guarded_launch_lies_between_the_uses_on_other_streams() -> Result<()> {
    for kind in KINDS {
        let Copier { sim, pool, stream, graphs, graph, mut input, output } = copier(kind)?;
        let (feeding, draining, mut results) = (sim.stream()?, sim.foreign_stream()?, Vec::new());
        for step in 2..6 {
            input.fill(step, &feeding)?;
            launch_guarded(&graphs, &graph, &stream)?;
            results.push(copy_of(&pool, &output, &draining)?);
        }
        // Each stream runs as far ahead as it can.
        for ahead in [&feeding, &stream, &draining].repeat(8) {
            sim.advance(ahead, usize::MAX);
        }
        let results = results.iter().map(|result| first_byte(result, &draining));
        assert_eq!(results.collect::<Result<Vec<_>>>()?, [2, 3, 4, 5]);
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn a_launch_follows_a_lazy_use_on_another_stream() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut input, .. } = copier(Kind::Device)?;
    input.use_on(&stream).and_then(|_guard| sim.enqueue(&stream, || ()))?;
    let other = sim.stream()?;
    launch_guarded(&graphs, &graph, &other)?;
    assert_eq!(
        (sim.advance(&other, 1), sim.advance(&stream, 1), sim.advance(&other, 1)),
        (0, 1, 1)
    );
    Ok(())
}

#[test]
fn the_cpu_waits_for_a_guarded_launch_only_where_they_conflict() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut input, output, .. } = copier(Kind::Pinned)?;
    launch_guarded(&graphs, &graph, &stream)?;
    let _later = sim.stall(&stream);
    assert_eq!(input.try_as_slice()?[0], 1);
    assert!(matches!(input.try_as_mut_slice(), Err(Error::Busy(_))));
    assert!(matches!(output.try_as_slice(), Err(Error::Busy(_))));
    let output = output.try_lend(Access::LOCAL).unwrap_err().value;
    assert_eq!(output.as_slice()?[0], 1);
    Ok(())
}

#[test]
fn a_launch_waits_for_a_transfer_into_its_buffer() -> Result<()> {
    let Copier { stream, graphs, graph: _graph, mut input, .. } = copier(Kind::Pinned)?;
    let (ticket, fence) = Ticket::new();
    input.hold_until(fence.clone());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(BRIEFLY);
            complete(ticket);
        });
        let _guard = graphs.launch_on(&stream)?;
        assert!(fence.poll()?);
        Ok(())
    })
}

#[test]
fn the_launches_of_a_graph_pool_never_overlap() -> Result<()> {
    let Copier { sim, stream, graphs, graph, .. } = copier(Kind::Device)?;
    let (other, guard) = (sim.stream()?, graphs.launch_on(&stream)?);
    launch(&graph, &stream)?;
    assert!(matches!(graphs.launch_on(&other), Err(Error::Busy(_))));
    let fence = guard.finish()?;
    launch_guarded(&graphs, &graph, &other)?;
    assert!(sim.advance(&other, 1) == 0 && !fence.poll()?);
    assert!(sim.finish(&other) && fence.poll()?);
    let refused = capture(&sim, &stream, || graphs.launch_on(&stream).map(drop));
    assert!(matches!(refused, Err(Error::Busy(_))));
    Ok(())
}

#[test]
fn a_guard_costs_the_same_for_any_number_of_buffers() -> Result<()> {
    let calls = |count: usize| -> Result<_> {
        let (sim, graphs) = (Sim::new(), GraphPool::new());
        let (pool, stream, other) = (pool_of(&sim, Kind::Device)?, sim.stream()?, sim.stream()?);
        let mut buffers: Vec<_> = (0..count).map(|_| pool.alloc(64)).collect::<Result<_>>()?;
        let mut fill = |stream| buffers.iter_mut().try_for_each(|it| it.fill(0, stream));
        let (graph, ()) = capture_in(&graphs, &sim, &stream, || fill(&stream))?;
        fill(&other)?;
        let before = sim.calls();
        launch_guarded(&graphs, &graph, &stream)?;
        Ok([Call::Record, Call::WaitEvent].map(|call| sim.calls().of(call) - before.of(call)))
    };
    assert_eq!((calls(1)?, calls(100)?), ([1, 1], [1, 1]));
    Ok(())
}

#[test]
fn a_forgotten_guard_keeps_others_from_the_buffers_until_the_graph_is_gone() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut output, .. } = copier(Kind::Pinned)?;
    std::mem::forget(graphs.launch_on(&stream)?);
    launch(&graph, &stream)?;
    assert_fails(output.as_slice(), "a launch guard that has not ended");
    assert_fails(output.use_on(&sim.stream()?), "a launch guard");
    drop((output.use_on(&stream)?, graph));
    assert!(sim.finish_all());
    assert_eq!(output.as_slice()?[0], 1);
    Ok(())
}

#[test]
fn a_result_on_shared_bytes_is_ordered_against_the_other_graphs_of_its_pool() -> Result<()> {
    let (sim, graphs) = (Sim::new(), GraphPool::new());
    let (pool, stream, other) = (pool_of(&sim, Kind::Device)?, sim.stream()?, sim.stream()?);
    let (first, ()) =
        capture_in(&graphs, &sim, &stream, || pool.alloc_on(64, &stream)?.fill(1, &stream))?;
    let (second, result) =
        capture_in(&graphs, &sim, &stream, || Ok(filled(&pool, 64, 2, &stream)))?;
    launch_guarded(&graphs, &second, &stream)?;
    let copy = copy_of(&pool, &result, &other)?;
    launch_guarded(&graphs, &first, &stream)?;
    assert!(sim.finish(&stream));
    assert_eq!((first_byte(&copy, &other)?, first_byte(&result, &other)?), (2, 1));
    Ok(())
}

#[test]
fn a_launch_waits_for_nothing_on_a_buffer_whose_graph_is_gone() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut input, .. } = copier(Kind::Device)?;
    let (other, ()) = capture_in(&graphs, &sim, &stream, || sim.enqueue(&stream, || ()))?;
    drop(graph);
    input.hold_until(Ticket::new().1);
    launch_guarded(&graphs, &other, &stream)?;
    assert_eq!(sim.queued(&stream), 1);
    Ok(())
}

#[test]
fn an_abandoned_transfer_stops_the_launches_only_until_the_graphs_are_replaced() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut input, mut output, .. } = copier(Kind::Device)?;
    input.hold_until(Ticket::new().1);
    assert_eq!(launch_guarded(&graphs, &graph, &stream), Err(Error::Abandoned));
    drop(graph);
    let (graph, ()) = capture_in(&graphs, &sim, &stream, || output.fill(1, &stream))?;
    launch_guarded(&graphs, &graph, &stream)
}

#[test]
fn a_launch_does_not_wait_for_its_own_graph_once_shadow_objects_are_dropped() -> Result<()> {
    let (sim, graphs) = (Sim::new(), GraphPool::new());
    let (device, pinned) = (pool_of(&sim, Kind::Device)?, pool_of(&sim, Kind::Pinned)?);
    let (mut objects, stream) = (ShadowPool::new(device, pinned.clone())?, sim.stream()?);
    let object = objects.alloc::<u64>(&stream)?;
    let (graph, ()) = capture_in(&graphs, &sim, &stream, || {
        objects.upload(object, &stream).and_then(|()| objects.use_on(&stream).map(drop))
    })?;
    objects.free(object, &stream)?;
    launch_guarded(&graphs, &graph, &stream)?;
    assert!(sim.finish_all() && pinned.stats().pending > 0);
    Ok(())
}

#[test]
fn streams_that_come_and_go_do_not_make_launches_dearer() -> Result<()> {
    let Copier { sim, graphs, graph, mut input, .. } = copier(Kind::Device)?;
    for _ in 0..20 {
        input.fill(2, &sim.stream()?)?;
        let before = sim.calls().of(Call::WaitEvent);
        launch_guarded(&graphs, &graph, &sim.foreign_stream()?)?;
        assert!(sim.calls().of(Call::WaitEvent) - before <= 2);
    }
    Ok(())
}

#[test]
fn scopes_may_end_in_any_order() -> Result<()> {
    let (sim, graphs) = (Sim::new(), GraphPool::new());
    let (pool, stream) = (pool_of(&sim, Kind::Pinned)?, sim.foreign_stream()?);
    let (first, second) = (graphs.capture_on(&stream)?, graphs.capture_on(&stream)?);
    drop(first);
    let result = || Ok(filled(&pool, 64, 1, &stream));
    let (graph, inside) = capture_unannounced(&sim, &stream, result)?;
    drop(second);
    let (_other, outside) = capture_unannounced(&sim, &stream, result)?;
    launch_guarded(&graphs, &graph, &stream)?;
    assert!(inside.try_as_slice().is_err() && outside.try_as_slice().is_ok());
    Ok(())
}

#[test]
fn a_loan_follows_a_launch_that_comes_while_it_waits() -> Result<()> {
    thread_local!(static MEANWHILE: RefCell<Option<Box<dyn FnOnce()>>> = RefCell::default());
    let Copier { sim, stream, graphs, graph, input, .. } = copier(Kind::Device)?;
    let (first, graph) = (sim.stall(&stream), std::rc::Rc::new(graph));
    launch_guarded(&graphs, &graph, &stream)?;
    let (again, on) = (graph.clone(), stream.clone());
    MEANWHILE.set(Some(Box::new(move || {
        launch_guarded(&graphs, &again, &on).unwrap();
        drop(first);
    })));
    let go_on = || MEANWHILE.take().map(|launch| launch()).is_some_and(|()| false);
    let (_loan, ticket) = interruptible(go_on, || input.lend(Access::LOCAL))?;
    assert_eq!(sim.queued(&stream), 0);
    complete(ticket);
    Ok(())
}

#[test]
fn two_graph_pools_take_turns_on_a_buffer_that_one_of_them_writes() -> Result<()> {
    let Copier { sim, pool, stream, graphs, graph, mut input, output } = copier(Kind::Device)?;
    let (readers, other, mut result) = (GraphPool::new(), sim.stream()?, pool.alloc(64)?);
    let (reader, ()) = capture_in(&readers, &sim, &other, || result.copy_from(&output, &other))?;
    launch_guarded(&readers, &reader, &other)?;
    input.fill(2, &stream)?;
    let guard = graphs.launch_on(&stream)?;
    launch(&graph, &stream)?;
    assert_fails(readers.launch_on(&other), "a graph pool with the same buffer");
    guard.finish()?.wait()?;
    assert_eq!((sim.queued(&other), first_byte(&result, &other)?), (0, 0));

    input.fill(3, &stream)?;
    launch_guarded(&graphs, &graph, &stream)?;
    drop((graphs, input, output));
    launch_guarded(&readers, &reader, &other)?;
    assert_eq!(first_byte(&result, &other)?, 3);
    assert_clean(&sim);
    Ok(())
}

#[test]
fn two_graph_pools_overlap_while_their_living_graphs_only_read_the_same_buffer() -> Result<()> {
    let Copier { sim, stream, graphs, graph: _graph, mut input, .. } = copier(Kind::Device)?;
    let (others, other) = (GraphPool::new(), sim.stream()?);
    let both = || graphs.launch_on(&stream).and_then(|_guard| others.launch_on(&other).map(drop));
    let _reader = capture_in(&others, &sim, &other, || input.read_on(&other).map(drop))?;
    both()?;
    let writer = capture_in(&others, &sim, &other, || input.fill(1, &other))?;
    assert!(matches!(both(), Err(Error::Busy(_))));
    drop(writer);
    both()
}

#[test]
fn a_launch_is_refused_only_beside_a_conflicting_guard_on_another_stream() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut input, output, .. } = copier(Kind::Device)?;
    let (other, launch) = (sim.stream()?, || launch_guarded(&graphs, &graph, &stream));
    input.use_on(&other).map(|_guard| assert_fails(launch(), "a guard on a buffer"))?;
    let (first, second) = (output.read_on(&other)?, output.read_on(&other)?);
    drop(first);
    assert_fails(launch(), "a guard on a buffer");
    drop(second);
    input.read_on(&other).and_then(|_guard| launch())?;
    input.use_on(&stream).and_then(|_guard| launch())
}

#[test]
fn a_launch_follows_a_forgotten_guard_once_its_buffer_has_ended_that() -> Result<()> {
    let Copier { sim, stream, graphs, graph, mut input, output, .. } = copier(Kind::Device)?;
    let other = sim.stream()?;
    std::mem::forget((input.use_on(&other)?, output.read_on(&other)?, output.read_on(&other)?));
    sim.enqueue(&other, || ())?;
    drop((input, output));
    launch_guarded(&graphs, &graph, &stream)?;
    stream.synchronize()?;
    assert_eq!(sim.queued(&other), 0);
    Ok(())
}
