//! Buffers that are allocated and dropped during a capture.

use std::time::Duration;

use moorage::backend::sim::{Call, Sim};
use moorage::pool::{BlockPool, Growth, Request};
use moorage::stream::GraphPool;
use moorage::typed::{Array, ShadowPool};
use moorage::{Awaited, Buffer, ByteSize, Kind, Pool, Result, Stream};

use crate::capturing::*;
use crate::support::*;

fn large_sim() -> Sim {
    Sim::builder().address_only().build().unwrap()
}

/// Each layer reads the last one's result, through a scratch buffer.
fn layers(pool: &Pool, stream: &Stream, sizes: &[usize]) -> Result<()> {
    let mut result = pool.alloc_on(sizes[0], stream)?;
    drop(result.use_on(stream)?);
    for &size in sizes {
        let (mut scratch, mut next) =
            (pool.alloc_on(size / 3, stream)?, pool.alloc_on(size, stream)?);
        drop((result.read_on(stream)?, scratch.use_on(stream)?, next.use_on(stream)?));
        result = next;
    }
    Ok(())
}

/// A first pass gives back pages as it goes, which a loop soon stops doing.
fn eager_loop(pool: &Pool, stream: &Stream, sizes: &[usize]) -> Result<()> {
    (0..3).try_for_each(|_| layers(pool, stream, sizes))
}

/// The sizes of 32 layers.
fn shapes() -> [Vec<usize>; 3] {
    [vec![48 * MIB; 32], [12, 36, 12, 48].map(|size| size * MIB).repeat(8), vec![600 * KIB; 32]]
}

#[test]
fn a_graph_takes_the_memory_of_its_eager_run() -> Result<()> {
    let sim = large_sim();
    let theirs = sim.foreign_stream()?;
    // SAFETY: `theirs` is dropped last, and no graph is launched.
    let (owned, kept) = (sim.stream()?, unsafe { sim.kept_stream(theirs.raw()) }?);
    for sizes in &shapes() {
        let peak_of = |run: &dyn Fn(&Pool) -> Result<()>| {
            let pool = pool_of(&sim, Kind::Device)?;
            run(&pool).map(|()| pool.stats().peak_reserved)
        };
        let eager = peak_of(&|pool| eager_loop(pool, &owned, sizes))?;
        let scoped = peak_of(&|it| capture(&sim, &owned, || layers(it, &owned, sizes)).map(drop))?;
        let unannounced = [&theirs, &kept].map(|stream| {
            peak_of(&|it| capture_unannounced(&sim, stream, || layers(it, stream, sizes)).map(drop))
        });
        for captured in [Ok(scoped)].into_iter().chain(unannounced) {
            let captured = captured?;
            assert!(captured * 10 <= eager * 11, "{captured} for {eager}: {sizes:?}");
        }
    }
    assert_clean(&sim);
    Ok(())
}

#[test]
fn graphs_share_their_temporaries_only_in_one_graph_pool() -> Result<()> {
    for (sizes, growth) in GROWTHS.iter().flat_map(|&it| shapes().map(|sizes| (sizes, it))) {
        let sim = large_sim();
        let (pool, stream) = (on_device(&sim, growth).build()?, sim.stream()?);
        eager_loop(&pool, &stream, &sizes)?;
        stream.synchronize()?;
        let (eager, shared, mut graphs) = (pool.reserved(), GraphPool::new(), Vec::new());
        for _ in 0..8 {
            let stream = sim.stream()?;
            graphs.push(capture_in(&shared, &sim, &stream, || layers(&pool, &stream, &sizes))?);
            assert!(sim.finish_all());
        }
        assert!(pool.reserved() * 10 <= eager * 11, "{} for {eager}", pool.reserved());
        let (held, before) = (pool.stats().pending, pool.reserved());
        let apart = capture(&sim, &stream, || layers(&pool, &stream, &sizes))?;
        assert!(pool.stats().pending >= held + sizes.iter().max().unwrap());

        drop((apart, shared, graphs.drain(1..)));
        pool.trim()?;
        assert!(pool.stats().pending == held && pool.reserved() <= before);
        drop(graphs);
        pool.trim()?;
        assert_eq!(pool.reserved(), 0);
        assert_clean(&sim);
    }
    Ok(())
}

/// A graph cannot give back the pages between its temporaries, as an eager run does.
#[test]
fn sizes_that_never_repeat_cost_a_graph_more_but_a_second_graph_nothing() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    let sizes: Vec<_> = (0..32).map(|_| random.usize(MIB..100 * MIB)).collect();
    let sim = large_sim();
    let (pool, stream, shared) = (pool_of(&sim, Kind::Device)?, sim.stream()?, GraphPool::new());
    let capture = || capture_in(&shared, &sim, &stream, || layers(&pool, &stream, &sizes));
    let (_first, reserved) = (capture()?, pool.reserved());
    let most_live = sizes.windows(2).map(|pair| pair[0] + pair[1] + pair[1] / 3).max().unwrap();
    assert!(reserved * 2 <= most_live * 3, "{reserved} for {most_live}");
    let _second = capture()?;
    assert_eq!(pool.reserved(), reserved);
    Ok(())
}

#[test]
fn a_graph_pool_whose_graphs_are_gone_starts_afresh() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream, graphs) =
        (fixed(&sim, Growth::Pages, 2 * MIB), sim.stream()?, GraphPool::new());
    for _ in 0..3 {
        let scratch = || pool.alloc_on(2 * MIB, &stream)?.fill(1, &stream);
        let graph = capture_in(&graphs, &sim, &stream, scratch)?;
        assert_eq!(pool.stats().pending, 2 * MIB);
        drop(graph);
        assert_eq!(pool.stats().pending, 0);
    }
    Ok(())
}

#[test]
fn a_chain_of_reused_temporaries_gives_each_launch_its_result() -> Result<()> {
    for (kind, len) in KINDS.into_iter().flat_map(|kind| [(kind, 300), (kind, 2 * MIB)]) {
        let sim = Sim::new();
        let (pool, stream) = (pool_of(&sim, kind)?, sim.stream()?);
        let (mut input, mut addresses) = (pool.alloc(len)?, Vec::new());
        let (graph, output) = capture(&sim, &stream, || {
            (0..10).try_fold(copy_of(&pool, &input, &stream)?, |last, _| {
                addresses.push(last.address());
                copy_of(&pool, &last, &stream)
            })
        })?;
        addresses.sort();
        addresses.dedup();
        assert_eq!(addresses.len(), 2);
        let bystanders = [0; 4].map(|_| filled(&pool, len, 99, &stream));
        for step in 1..=3 {
            input.upload(0, &[step], &stream)?;
            launch(&graph, &stream)?;
            assert_eq!(first_byte(&output, &stream)?, step);
        }
        assert!(bystanders.iter().all(|it| first_byte(it, &stream) == Ok(99)));
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn contents_from_outside_the_graph_last_although_their_buffer_is_dropped() -> Result<()> {
    type Constant = fn(&Pool, &Stream, &Stream) -> Result<Buffer>;
    let by_cpu: Constant = |pool, stream, _| {
        let mut buffer = pool.alloc_on(4096, stream)?;
        buffer.as_mut_slice()?.fill(7);
        Ok(buffer)
    };
    let by_pointer: Constant = |pool, stream, _| {
        let buffer = pool.alloc_on(4096, stream)?;
        // SAFETY: the buffer is pinned, and nothing else uses it.
        unsafe { buffer.address().as_ptr::<u8>().write(7) };
        Ok(buffer)
    };
    let by_another_stream: Constant = |pool, stream, other| {
        let mut buffer = pool.alloc_on(4096, stream)?;
        buffer.fill(7, other).map(|()| buffer)
    };
    for constant in [None, Some(by_cpu), Some(by_pointer), Some(by_another_stream)] {
        let sim = Sim::new();
        let (pool, stream, other) = (pool_of(&sim, Kind::Pinned)?, sim.stream()?, sim.stream()?);
        let (earlier, mut output) = (filled(&pool, 4096, 7, &stream), pool.alloc(4096)?);
        let (graph, ()) = capture(&sim, &stream, || {
            let mut input = constant.map_or(Ok(earlier), |make| make(&pool, &stream, &other))?;
            output.copy_from(&input, &stream)?;
            // A guard for writing does not show that the graph makes the contents.
            drop(input.use_on(&stream)?);
            drop(input);
            (0..3).try_for_each(|_| pool.alloc_on(4096, &stream)?.fill(0, &stream))
        })?;
        for _ in 0..2 {
            launch(&graph, &stream)?;
            assert_eq!(first_byte(&output, &stream)?, 7);
        }
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn one_graphs_result_lasts_for_the_next_that_reads_it() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream, graphs) = (pool_of(&sim, Kind::Device)?, sim.stream()?, GraphPool::new());
    let mut output = pool.alloc(4096)?;
    let (first, between) =
        capture_in(&graphs, &sim, &stream, || Ok(filled(&pool, 4096, 7, &stream)))?;
    let (second, ()) = capture_in(&graphs, &sim, &stream, || {
        output.copy_from(&{ between }, &stream)?;
        pool.alloc_on(4096, &stream)?.fill(0, &stream)
    })?;
    [&first, &second, &second].into_iter().try_for_each(|graph| launch(graph, &stream))?;
    assert_eq!(first_byte(&output, &stream)?, 7);
    Ok(())
}

#[test]
fn a_result_that_was_dropped_after_its_capture_serves_the_next_of_its_graph_pool() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream, graphs) =
        (fixed(&sim, Growth::Pages, 2 * MIB), sim.stream()?, GraphPool::new());
    let mut all = Vec::new();
    for _ in 0..3 {
        let result = || Ok(filled(&pool, 2 * MIB, 7, &stream));
        let (graph, result) = capture_in(&graphs, &sim, &stream, result)?;
        launch_guarded(&graphs, &graph, &stream)?;
        assert_eq!(first_byte(&result, &stream)?, 7);
        all.push(graph);
    }
    Ok(())
}

#[test]
fn an_input_on_a_temporarys_bytes_is_refused_and_the_error_names_the_way_round() -> Result<()> {
    for kind in KINDS {
        let sim = Sim::new();
        let (pool, stream) = (pool_of(&sim, kind)?, sim.stream()?);
        let (graph, (scratch, lasting, plain, mut input)) = capture(&sim, &stream, || {
            let scratch = filled(&pool, 4096, 0, &stream).address();
            let lasting = pool.alloc_with(Request::new(4096).on(&stream).lasting())?;
            Ok((scratch, lasting, pool.alloc(4096)?, pool.alloc_on(4096, &stream)?))
        })?;
        assert!(
            input.address() == scratch
                && lasting.address() != scratch
                && plain.address() != scratch
        );
        assert_fails(input.upload(0, &[1], &stream), "before the capture, or as a lasting buffer");
        assert_fails(input.fill(1, &stream), "each launch overwrites");
        // A guard may only be fencing the graph's own work, which went unguarded.
        drop((input.use_on(&stream)?, graph));
        input.upload(0, &[1], &stream)?;
        assert_clean(&sim);
    }
    Ok(())
}

#[test]
fn arrays_with_contents_and_shadow_objects_avoid_a_temporarys_bytes() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (pool_of(&sim, Kind::Pinned)?, sim.stream()?);
    let mut objects = ShadowPool::new(pool.clone(), pool.clone())?;
    let (graph, (scratch, array, object)) = capture(&sim, &stream, || {
        let scratch = filled(&pool, MIB, 0, &stream).address().0;
        Ok((scratch, Array::from_slice(&pool, &[7u8], &stream)?, objects.alloc::<u64>(&stream)?))
    })?;
    launch(&graph, &stream)?;
    stream.synchronize()?;
    assert_eq!(array.to_vec(&stream)?, [7]);
    assert!(!(scratch..scratch + MIB).contains(&object.address().0));
    Ok(())
}

#[test]
fn a_buffer_on_a_temporarys_bytes_holds_them_for_the_graph_even_if_it_is_never_used() -> Result<()>
{
    let sim = Sim::new();
    let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.stream()?);
    let (graph, mut unused) = capture(&sim, &stream, || {
        drop(filled(&pool, 2 * MIB, 0, &stream));
        pool.alloc_on(2 * MIB, &stream)
    })?;
    unused.wait()?;
    drop(unused);
    assert_eq!((pool.trim()?, pool.stats().pending), (0, 2 * MIB));
    drop(graph);
    assert_eq!(pool.trim()?, 2 * MIB);
    Ok(())
}

#[test]
fn a_block_pool_reuses_temporaries_too() -> Result<()> {
    let sim = Sim::new();
    let blocks = BlockPool::builder(sim.source(Kind::Device)?, 4096).quota(1).build()?;
    let stream = sim.stream()?;
    let scratch = |byte| blocks.acquire_on(&stream)?.fill(byte, &stream);
    let graph = capture(&sim, &stream, || (0..5).try_for_each(scratch))?;
    assert!(blocks.try_acquire()?.is_none());
    drop(graph);
    assert!(blocks.try_acquire()?.is_some());
    Ok(())
}

#[test]
fn a_request_waits_for_a_graph_as_for_a_ticket_and_polls_nothing() -> Result<()> {
    let sim = Sim::new();
    let builder = on_device(&sim, Growth::Pages).limit(ByteSize(2 * MIB));
    let (impatient, patient) = (
        builder.clone().ticket_patience(Duration::ZERO).build()?,
        builder.ticket_patience(PATIENTLY).build()?,
    );
    let stream = sim.stream()?;
    let scratch = |pool: &Pool| pool.alloc_on(2 * MIB, &stream)?.fill(0, &stream);
    let graph = capture(&sim, &stream, || scratch(&impatient).and(scratch(&patient)))?;
    let before = sim.calls().of(Call::Query);
    assert_eq!(out_of_memory(impatient.alloc_on(1, &stream)).awaited, Some(Awaited::Tickets));
    assert_eq!(sim.calls().of(Call::Query), before);
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| patient.alloc(2 * MIB));
        std::thread::sleep(BRIEFLY);
        drop(graph);
        waiter.join().unwrap().map(drop)
    })
}

#[test]
fn temporaries_outlive_their_pool_until_the_graph_is_gone() -> Result<()> {
    let sim = Sim::new();
    let (pool, stream) = (pool_of(&sim, Kind::Device)?, sim.stream()?);
    let (graph, ()) = capture(&sim, &stream, || pool.alloc_on(MIB, &stream)?.fill(0, &stream))?;
    drop(pool);
    moorage::collect();
    launch(&graph, &stream)?;
    drop(graph);
    assert!(sim.allocated_bytes() > 0 && sim.finish_all());
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn an_output_that_is_dropped_after_a_fence_serves_its_graph_pool_once_that_has_passed() -> Result<()>
{
    let sim = Sim::new();
    let (pool, stream) = (fixed(&sim, Growth::Pages, 4 * MIB), sim.stream()?);
    let (shared, (ticket, fence)) = (GraphPool::new(), moorage::Ticket::new());
    let next = || capture_in(&shared, &sim, &stream, || Ok(filled(&pool, 2 * MIB, 1, &stream)));
    let (_first, output) = next()?;
    let address = output.address();
    output.drop_after([fence]);
    let (_second, other) = next()?;
    assert_ne!(other.address(), address);
    complete(ticket);
    assert_eq!(next()?.1.address(), address);
    Ok(())
}

#[test]
fn a_later_graph_reuses_an_output_only_if_that_is_passed_to_it_in_one_pool() -> Result<()> {
    for (is_passed, is_one_pool) in [(true, true), (false, true), (true, false)] {
        let sim = Sim::new();
        let (pool, stream) = (fixed(&sim, Growth::Pages, 6 * MIB), sim.stream()?);
        let first = GraphPool::new();
        let second = if is_one_pool { first.clone() } else { GraphPool::new() };
        let (forward, mut saved) =
            capture_in(&first, &sim, &stream, || Ok(filled(&pool, 2 * MIB, 1, &stream)))?;
        let address = saved.address();
        let (backward, (result, next)) = capture_in(&second, &sim, &stream, || {
            assert!(!is_passed || saved.pass_to_capture(&stream)? == is_one_pool);
            let result = copy_of(&pool, &saved, &stream)?;
            drop(saved);
            Ok((result, filled(&pool, 2 * MIB, 2, &stream)))
        })?;
        assert_eq!(next.address() == address, is_passed && is_one_pool);
        [&forward, &backward].into_iter().try_for_each(|graph| launch(graph, &stream))?;
        assert_eq!(first_byte(&result, &stream)?, 1);
        assert_clean(&sim);
    }
    Ok(())
}
