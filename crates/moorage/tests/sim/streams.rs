//! When work runs on a device without worker threads.

use std::collections::VecDeque;
use std::thread;

use moorage::backend::sim::Sim;
use moorage::memory::Span;
use moorage::stream::Queue;
use moorage::{Error, Kind};
use proptest::prelude::*;

use crate::support::*;

#[test]
fn work_runs_only_when_advanced_or_waited_for() {
    let (sim, log) = (Sim::new(), Log::default());
    let (stream, idle) = (sim.stream().unwrap(), sim.stream().unwrap());
    log.enqueue(&sim, &idle, 9);
    (0..3).for_each(|id| log.enqueue(&sim, &stream, id));
    let fence = stream.fence().unwrap();
    assert_eq!((fence.poll(), sim.queued(&stream), log.ran()), (Ok(false), 3, vec![]));
    log.enqueue(&sim, &stream, 3);

    assert_eq!(sim.advance(&stream, 2), 2);
    assert_eq!((fence.poll(), sim.queued(&stream), log.ran()), (Ok(false), 2, vec![0, 1]));
    fence.wait().unwrap();
    assert_eq!(log.ran(), [0, 1, 2]);
    assert_eq!(sim.advance(&stream, usize::MAX), 1);
    assert!(sim.finish_all());
    assert_eq!(log.ran(), [0, 1, 2, 3, 9]);
}

#[test]
fn copies_carry_bytes_through_every_kind_of_memory() {
    let sim = Sim::new();
    let stream = sim.stream().unwrap();
    let (sent, mut received) = (pattern(10_240), vec![0; 10_240]);
    let kinds = [Kind::Pinned, Kind::Device, Kind::Device, Kind::Managed];
    let chunks = kinds.map(|kind| try_chunk(&sim, kind, sent.len()).unwrap());
    let mut source = Span::host(&raw const *sent);
    for target in chunks.iter().map(|chunk| chunk.span()).chain([Span::host(&raw mut *received)]) {
        copy(&stream, target, source).unwrap();
        source = target;
    }
    stream.synchronize().unwrap();
    assert_eq!(received, sent);
    assert_clean(&sim);
}

#[test]
fn reuse_without_the_fence_corrupts_every_time() {
    let second_owner_keeps_its_bytes = |ordered| {
        let sim = Sim::new();
        let (first, second, chunk) =
            (sim.stream().unwrap(), sim.stream().unwrap(), chunk(&sim, 256));
        fill(&first, chunk.span(), 1).unwrap();
        if ordered {
            second.wait(&first.fence().unwrap()).unwrap();
        }
        fill(&second, chunk.span(), 2).unwrap();
        second.synchronize().unwrap();
        first.synchronize().unwrap();
        holds(&sim, chunk.span(), 2)
    };
    assert!(second_owner_keeps_its_bytes(true));
    assert!(!second_owner_keeps_its_bytes(false));
}

#[test]
fn a_wait_holds_a_stream_up_and_pulls_in_only_what_it_needs() {
    let (sim, log) = (Sim::new(), Log::default());
    let (producer, consumer) = (sim.stream().unwrap(), sim.stream().unwrap());
    log.enqueue(&sim, &producer, 0);
    consumer.wait(&producer.fence().unwrap()).unwrap();
    log.enqueue(&sim, &producer, 2);
    log.enqueue(&sim, &consumer, 1);
    assert_eq!(sim.advance(&consumer, 1), 0);
    assert!(sim.finish(&consumer));
    assert_eq!(log.ran(), [0, 1]);
}

#[test]
fn a_stall_blocks_later_work_until_it_is_dropped() {
    let (sim, log) = (Sim::new(), Log::default());
    let stream = sim.stream().unwrap();
    log.enqueue(&sim, &stream, 0);
    let stall = sim.stall(&stream);
    log.enqueue(&sim, &stream, 1);
    let fence = stream.fence().unwrap();
    assert_eq!(fence.wait_timeout(BRIEFLY), Ok(false));
    assert!(!sim.finish(&stream) && !sim.finish_all());
    assert_eq!(log.ran(), [0]);

    let waiter = thread::spawn(move || fence.wait_timeout(PATIENTLY));
    thread::sleep(BRIEFLY);
    drop(stall);
    assert_eq!((waiter.join().unwrap(), log.ran()), (Ok(true), vec![0, 1]));
}

#[test]
fn a_recycled_handle_does_not_inherit_the_old_work() {
    let (sim, log) = (Sim::new(), Log::default());
    let (old, other) = (sim.stream().unwrap(), sim.stream().unwrap());
    log.enqueue(&sim, &old, 0);
    let (handle, fence) = (old.raw(), old.fence().unwrap());
    assert_ne!(handle, other.raw());
    drop(old);

    let new = sim.foreign_stream().unwrap();
    assert_eq!(new.raw(), handle);
    new.synchronize().unwrap();
    assert_eq!((fence.poll(), log.ran()), (Ok(false), vec![]));
    fence.wait().unwrap();
    assert_eq!(log.ran(), [0]);
}

#[test]
fn each_thread_has_its_own_stream_behind_one_handle() {
    let (sim, log) = (Sim::new(), Log::default());
    let ours = sim.per_thread_stream().unwrap();
    log.enqueue(&sim, &ours, 0);
    thread::scope(|scope| {
        scope.spawn(|| {
            let theirs = sim.per_thread_stream().unwrap();
            assert_eq!((theirs.raw(), ours.raw()), (2, 2));
            theirs.synchronize().unwrap();
        });
    });
    assert_eq!(log.ran(), []);
    sim.per_thread_stream().unwrap().synchronize().unwrap();
    assert_eq!(log.ran(), [0]);
}

#[test]
fn a_stream_refuses_what_it_cannot_do() {
    let (sim, other) = (Sim::new(), Sim::new());
    let (stream, ours, theirs) = (sim.stream().unwrap(), chunk(&sim, 512), chunk(&other, 512));
    let wrong = Error::WrongDevice {
        stream: format!("sim:{}", sim.ordinal()),
        memory: theirs.span().memory,
    };
    assert_eq!(fill(&stream, theirs.span(), 0), Err(wrong.clone()));
    assert_eq!(copy(&stream, ours.span(), theirs.span()), Err(wrong));
    assert_fails(copy(&stream, ours.span(), ours.span().part(0, 8).unwrap()), "cannot fill 512");
    let event = queue(&other.stream().unwrap()).record().unwrap();
    assert_eq!(queue(&stream).wait_event(&*event), Ok(false));
    assert_eq!(sim.queued(&stream), 0);
}

#[test]
fn a_kernel_that_waits_for_itself_gets_an_error() {
    let sim = Sim::new();
    let (stream, (send, outcome)) = (sim.stream().unwrap(), std::sync::mpsc::channel());
    let own = stream.clone();
    sim.enqueue(&stream, move || send.send(own.synchronize()).unwrap()).unwrap();
    assert!(sim.finish(&stream));
    assert!(matches!(outcome.recv().unwrap(), Err(Error::Busy(_))));
}

/// An entry of the model's queues.
#[derive(Clone, Copy)]
enum Queued {
    Kernel(usize),
    /// Until a stream has got through this many entries.
    Wait(usize, usize),
    Stall(usize),
}

proptest! {
    #[test]
    fn progress_agrees_with_plain_queues(
        steps in prop::collection::vec((0..7_u8, 0..3_usize, 0..3_usize), 0..80),
    ) {
        let (sim, log) = (Sim::new(), Log::default());
        let streams = [(); 3].map(|()| sim.stream().unwrap());
        let (mut queues, mut done) = ([const { VecDeque::new() }; 3], [0; 3]);
        let (mut stalls, mut events, mut ran) = (VecDeque::new(), Vec::new(), Vec::new());
        for (id, (step, at, other)) in steps.into_iter().enumerate() {
            match step {
                0 | 1 => {
                    log.enqueue(&sim, &streams[at], id);
                    queues[at].push_back(Queued::Kernel(id));
                }
                2 => {
                    let event = queue(&streams[other]).record().unwrap();
                    let count = done[other] + queues[other].len();
                    prop_assert_eq!(queue(&streams[at]).wait_event(&*event), Ok(true));
                    queues[at].push_back(Queued::Wait(other, count));
                    events.push((event, other, count));
                }
                3 => {
                    stalls.push_back((id, sim.stall(&streams[at])));
                    queues[at].push_back(Queued::Stall(id));
                }
                4 => drop(stalls.remove(other.min(stalls.len().saturating_sub(1)))),
                _ => {
                    sim.advance(&streams[at], 1);
                    if let Some(&Queued::Kernel(id)) = queues[at].front() {
                        ran.push(id);
                        queues[at].pop_front();
                        done[at] += 1;
                    }
                }
            }
            while let Some(open) = (0..3).find(|&at| match queues[at].front() {
                Some(&Queued::Wait(other, count)) => done[other] >= count,
                Some(Queued::Stall(id)) => stalls.iter().all(|(held, _)| held != id),
                _ => false,
            }) {
                queues[open].pop_front();
                done[open] += 1;
            }
            prop_assert_eq!(&log.ran(), &ran);
            for (event, at, count) in &events {
                prop_assert_eq!(event.query(), Ok(done[*at] >= *count));
            }
        }
        drop(stalls);
        prop_assert!(sim.finish_all() && streams.iter().all(|stream| sim.queued(stream) == 0));
    }
}
