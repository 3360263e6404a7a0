//! Blocks and buffers in memory that a framework owns.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use moorage::backend::sim::{Call, Sim};
use moorage::memory::{Chunk, Span};
use moorage::pool::{BlockPool, BlockPoolBuilder, Budget, Growth};
use moorage::region::Domains;
use moorage::{Access, Address, Buffer, ByteSize, Kind, Quarantine, Result, Ticket, collect};

use crate::counting::asked;
use crate::process::{alone, alone_with, fork};
use crate::support::*;

/// A framework's memory. Its destructor runs `last_words`, and then frees that.
struct Tensor {
    last_words: Box<dyn FnMut() + Send>,
    chunk: Chunk,
    is_gone: Arc<AtomicBool>,
}

impl Drop for Tensor {
    fn drop(&mut self) {
        self.is_gone.store(true, SeqCst);
        (self.last_words)();
    }
}

impl Tensor {
    fn new(sim: &Sim, kind: Kind, len: usize) -> Self {
        let chunk = Chunk::new(sim.source(kind).unwrap(), len, 4096).unwrap();
        Self { last_words: Box::new(|| ()), chunk, is_gone: Arc::default() }
    }

    fn watch(&self) -> impl Fn() -> bool + use<> {
        let is_gone = Arc::clone(&self.is_gone);
        move || is_gone.load(SeqCst)
    }

    fn blocks(self, len: usize) -> BlockPoolBuilder {
        // SAFETY: the chunk keeps its span, which only the pool uses.
        unsafe { BlockPool::adopt(self.chunk.span(), self, len) }
    }

    fn buffer(self, domains: &Domains) -> Result<Buffer> {
        // SAFETY: the chunk keeps its span, which only the buffer uses.
        unsafe { Buffer::adopt(self.chunk.span(), self, domains) }
    }
}

#[test]
fn blocks_keep_the_tensors_layout_and_contents_however_it_is_aligned() -> Result<()> {
    for (skipped, len) in [(0, 4096), (1, 100), (3, 1), (7, 9993)] {
        let mut tensor = pattern(10_000);
        let span = Span::host(&raw mut tensor[skipped..]);
        // SAFETY: the vector keeps its bytes, which only the pool uses.
        let pool = unsafe { BlockPool::adopt(span, tensor, len) }.build()?;
        let count = span.len / len;
        assert_eq!((pool.block_count(), pool.span_of(count)), (Some(count), None));
        let (blocks, expected) = (pool.acquire_batch(count)?, pattern(10_000));
        for (number, (block, bytes)) in
            blocks.iter().zip(expected[skipped..].chunks(len)).enumerate()
        {
            assert_eq!((pool.number_of(block), block.as_slice()?), (Some(number), bytes));
            assert_eq!(pool.span_of(number), Some(span.part(number * len, len)?));
        }
        assert!(pool.try_acquire()?.is_none());
        assert_fails(pool.acquire_batch(count + 1), "quota");
    }
    Ok(())
}

#[test]
fn an_alignment_and_a_quota_leave_out_bytes_at_either_end() -> Result<()> {
    let tensor = Tensor::new(&Sim::new(), Kind::Device, MIB);
    let span = tensor.chunk.span().part(10, 1100)?;
    // SAFETY: the chunk keeps the span, which only the pool uses.
    let pool = unsafe { BlockPool::adopt(span, tensor, 200) }.alignment_at(256, 6).build()?;
    let starts: Vec<_> = pool.acquire_batch(3)?.iter().map(Buffer::address).collect();
    assert_eq!(starts, [240, 496, 752].map(|offset| span.address.offset(offset)));
    assert_eq!((pool.block_count(), pool.span_of(usize::MAX)), (Some(3), None));

    let few = Tensor::new(&Sim::new(), Kind::Device, MIB).blocks(KIB).quota(5).build()?;
    assert_eq!((few.block_count(), few.number_of(&pool.acquire()?)), (Some(5), None));
    let plain = BlockPool::builder(Sim::new().source(Kind::Device)?, KIB).build()?;
    assert_eq!((plain.block_count(), plain.number_of(&plain.acquire()?)), (None, None));
    Ok(())
}

#[test]
fn no_trim_or_pressure_takes_the_store_away() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(4 * MIB)));
    let (tensor, card) = (Tensor::new(&sim, Kind::Pinned, 2 * MIB), sim.domain());
    let domains = Domains::new().require(card.domain());
    let pool = tensor.blocks(MIB).domains(domains).budget(&budget).build()?;
    let stream = sim.stream()?;
    pool.acquire_batch(2)?[1].fill(7, &stream)?;
    let rival = on_device(&sim, Growth::Pages).budget(&budget).build()?;
    let stall = sim.stall(&stream);
    // The store's pending block is nothing to wait for.
    assert_eq!(out_of_memory(rival.alloc(4 * MIB)).awaited, None);
    drop(stall);
    sim.finish_all();
    assert_eq!((pool.trim()?, budget.set_limit(ByteSize(MIB))?), (0, 0));
    assert_eq!(pool.acquire_batch(2)?[1].as_slice()?, vec![7; MIB]);
    assert_eq!((sim.calls().of(Call::Register), card.live_keys()), (1, 1));
    drop(pool);
    eventually(|| budget.used() == 0);
    Ok(())
}

#[test]
fn a_store_above_the_largest_registration_has_several_keys() -> Result<()> {
    let sim = Sim::new();
    let card = sim.domain_builder().max_registration(ByteSize(MIB)).build()?;
    let tensor = Tensor::new(&sim, Kind::Device, 4 * MIB);
    let start = tensor.chunk.span().address;
    let pool = tensor.blocks(300 * KIB).domains(Domains::new().require(card.domain())).build()?;
    assert_eq!((pool.block_count(), card.live_keys()), (Some(13), 5));
    let starts = pool.acquire_batch(13)?.into_iter().map(|block| block.address());
    assert!(starts.eq((0..13).map(|number| start.offset(number * 300 * KIB))));
    drop(pool);
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn the_owner_outlasts_buffers_streams_loans_and_keys() {
    alone(|| {
        let sim = Sim::new();
        let (mut tensor, card) = (Tensor::new(&sim, Kind::Device, MIB), sim.domain());
        let (is_gone, stream, seen) = (tensor.watch(), sim.stream().unwrap(), sim.clone());
        let had_no_keys = Arc::new(AtomicBool::new(false));
        let noted = Arc::clone(&had_no_keys);
        tensor.last_words = Box::new(move || noted.store(seen.registrations() == 0, SeqCst));
        // SAFETY: no peer is told of a loan.
        let domains = unsafe { Domains::new().expose(card.domain(), Access::REMOTE_READ) };
        let pool = tensor.blocks(KIB).domains(domains).build().unwrap();
        let [held, mut written, lent] = [(); 3].map(|()| pool.acquire().unwrap());
        let (loan, ticket) = lent.lend(Access::REMOTE_READ).unwrap();
        let stall = sim.stall(&stream);
        written.fill(1, &stream).unwrap();
        drop((pool, written, loan));
        assert!(collect() == 0 && !is_gone());
        complete(ticket);
        assert!(collect() == 0 && !is_gone());
        drop(stall);
        sim.finish_all();
        assert!(collect() == 0 && !is_gone());
        drop(held);
        assert!(!is_gone());
        assert!(collect() == MIB && is_gone() && had_no_keys.load(SeqCst));
        assert_all_released(&sim);
    });
}

#[test]
fn a_peer_reads_an_adopted_buffer_after_the_frameworks_work() -> Result<()> {
    let sim = Sim::new();
    let (tensor, card, stream) =
        (Tensor::new(&sim, Kind::Pinned, MIB), sim.domain(), sim.stream()?);
    let start = tensor.chunk.span().address;
    // SAFETY: the tensor outlasts the kernel, whose fence the buffer gets.
    sim.enqueue(&stream, move || unsafe { start.as_ptr::<u8>().write_bytes(5, MIB) })?;
    // SAFETY: the peer reads only what is on loan.
    let mut buffer =
        tensor.buffer(&unsafe { Domains::new().expose(card.domain(), Access::REMOTE_READ) })?;
    buffer.hold_until(stream.fence()?);
    let ((loan, ticket), mut read) = (buffer.lend(Access::REMOTE_READ)?, vec![0; MIB]);
    // SAFETY: the descriptor is the domain's own, and the bytes outlive the flush.
    unsafe {
        let window = loan.descriptor().open(&*card.rma())?;
        window.get(Span::host(&raw mut read[..]), 0)?;
        window.flush(PATIENTLY)?;
    }
    complete(ticket);
    assert!(read == vec![5_u8; MIB] && loan.wait()?.address() == start);
    assert_all_released(&sim);
    Ok(())
}

#[test]
fn no_block_is_handed_out_before_the_frameworks_earlier_work() -> Result<()> {
    let sim = Sim::new();
    let (stream, (ticket, transfer)) = (sim.stream()?, Ticket::new());
    let stall = sim.stall(&stream);
    sim.enqueue(&stream, || ())?;
    let builder = Tensor::new(&sim, Kind::Pinned, MIB).blocks(KIB);
    let pool = builder.after(stream.fence()?).after(transfer).build()?;
    assert!(pool.try_acquire()?.is_none());
    complete(ticket);
    assert!(pool.try_acquire()?.is_none());
    assert!(pool.acquire_on(&stream)?.try_as_slice().is_err());
    drop(stall);
    assert!(pool.acquire_batch(KIB)?.iter().all(|block| block.try_as_slice().is_ok()));
    let plain = BlockPool::builder(sim.source(Kind::Pinned)?, KIB);
    assert_fails(plain.after(stream.fence()?).build(), "only adopted memory");
    Ok(())
}

#[test]
fn a_failed_adoption_names_the_cause_and_drops_the_owner_at_once() {
    alone(|| {
        let sim = Sim::new();
        let card =
            sim.domain_builder().max_keys(1).max_registration(ByteSize(MIB)).build().unwrap();
        let domains = Domains::new().require(card.domain());
        let fails = |cause, adopt: &dyn Fn(Span, Tensor) -> Result<()>| {
            let tensor = Tensor::new(&sim, Kind::Device, 2 * MIB);
            let is_gone = tensor.watch();
            assert_fails(adopt(tensor.chunk.span(), tensor), cause);
            assert!(is_gone() && card.live_keys() == 0, "{cause}");
        };
        for (address, len) in [(4096, 0), (usize::MAX - 10, 100)] {
            fails("no range of memory", &|span, tensor| {
                let span = Span { address: Address(address), len, ..span };
                // SAFETY: the span is refused before anything uses it.
                unsafe { Buffer::adopt(span, tensor, &domains) }.map(drop)
            });
        }
        fails("no room for a block", &|_, it| it.blocks(3 * MIB).build().map(drop));
        fails("no room for a block", &|_, it| {
            it.blocks(2 * MIB).alignment_at(64, 1).build().map(drop)
        });
        fails("cannot be 0", &|_, it| it.blocks(0).build().map(drop));
        fails("overflow", &|_, it| it.blocks(usize::MAX).build().map(drop));
        fails("power of two", &|_, it| it.blocks(KIB).alignment(3).build().map(drop));
        fails("refused", &|_, it| it.buffer(&domains).map(drop));
        fails("refused", &|_, it| it.blocks(KIB).domains(domains.clone()).build().map(drop));
        let budget = Budget::new(ByteSize(MIB));
        fails("budget", &|_, it| it.blocks(KIB).budget(&budget).build().map(drop));
        assert_all_released(&sim);
    });
}

#[test]
fn an_abandoned_ticket_or_a_stuck_key_keeps_the_owner_for_good() -> Result<()> {
    for is_abandoned in [true, false] {
        let sim = Sim::new();
        let tensor = Tensor::new(&sim, Kind::Device, MIB);
        let is_gone = tensor.watch();
        let buffer = tensor.buffer(&Domains::new().require(sim.domain().domain()))?;
        let fault = sim.fail_nth_of(Call::Deregister, 0);
        if is_abandoned {
            drop(buffer.lend(Access::LOCAL)?)
        } else {
            drop(buffer)
        }
        eventually(|| (collect(), is_abandoned || fault.fired()).1);
        assert!(!is_gone() && sim.allocations() == 1);
    }
    Ok(())
}

#[test]
fn an_owner_may_use_moorage_and_panic_even_if_pressure_releases_it() {
    alone(|| {
        let (sim, budget) = (Sim::new(), Budget::new(ByteSize(4 * MIB)));
        let rival = on_device(&sim, Growth::Pages).budget(&budget).build().unwrap();
        let (mut tensor, used) = (Tensor::new(&sim, Kind::Device, 4 * MIB), rival.clone());
        let (has_trimmed, stream) = (Arc::new(AtomicBool::new(false)), sim.stream().unwrap());
        let noted = Arc::clone(&has_trimmed);
        tensor.last_words = Box::new(move || {
            collect();
            noted.store(used.alloc(4 * MIB).map(drop).and_then(|()| used.trim()).is_ok(), SeqCst);
            panic!("the framework's destructor fails");
        });
        let mut block = tensor.blocks(MIB).budget(&budget).build().unwrap().acquire().unwrap();
        block.fill(1, &stream).unwrap();
        drop(block);
        drop(rival.alloc(4 * MIB).unwrap());
        collect();
        assert!(has_trimmed.load(SeqCst));
        drop(rival);
        assert_all_released(&sim);
    });
}

#[test]
fn a_forked_child_never_drops_an_owner() {
    alone(|| {
        let sim = Sim::new();
        let tensors = [(); 3].map(|()| Tensor::new(&sim, Kind::Device, MIB));
        let watches = tensors.each_ref().map(Tensor::watch);
        let [one, other, last] = tensors;
        let adopted = (one.buffer(&Domains::new()), other.blocks(KIB).build(), last.blocks(KIB));
        let child = |adopted| {
            drop(adopted);
            assert!(collect() == 0 && !watches.iter().any(|is_gone| is_gone()));
        };
        drop(fork(adopted, child, |_| ()));
        collect();
        assert!(watches.iter().all(|is_gone| is_gone()));
    });
}

#[test]
fn ten_thousand_adoptions_leave_nothing_behind_and_write_no_trace() {
    let folder = format!("{}/adoptions-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let prepare = |command: &mut std::process::Command| {
        // No trace could be created, since the folder does not exist.
        command.env("MOORAGE_TRACE", folder + "/run.csv");
        // AddressSanitizer would keep freed memory resident.
        command.env("ASAN_OPTIONS", "detect_leaks=0:quarantine_size_mb=0");
    };
    alone_with(prepare, || {
        let sim = Sim::builder().address_only().build().unwrap();
        let (domains, stream) =
            (Domains::new().require(sim.domain().domain()), sim.stream().unwrap());
        let thousand = || {
            let before = asked()[1];
            for _ in 0..1000 {
                Tensor::new(&sim, Kind::Device, MIB)
                    .buffer(&domains)
                    .unwrap()
                    .fill(1, &stream)
                    .unwrap();
                sim.finish_all();
                assert!(sim.allocations() <= 2);
            }
            asked()[1] - before
        };
        let resident_pages = || {
            let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
            statm.split(' ').nth(1).unwrap().parse::<usize>().unwrap()
        };
        let [first, .., last] = [(); 10].map(|()| (thousand(), resident_pages()));
        assert!(last.0 <= first.0 + first.0 / 10 && last.1 < first.1 + 500, "{first:?} {last:?}");
        assert_all_released(&sim);
    });
}

#[test]
fn a_request_gets_the_device_memory_that_an_owner_frees() {
    alone(|| {
        let sim = Sim::builder().capacity(ByteSize(8 * MIB)).build().unwrap();
        let (pool, stream) = (on_device(&sim, Growth::Segments).build(), sim.stream().unwrap());
        let buffer = Tensor::new(&sim, Kind::Device, 6 * MIB).buffer(&Domains::new());
        buffer.unwrap().fill(1, &stream).unwrap();
        let (pool, (ticket, fence)) = (pool.unwrap(), Ticket::new());
        let mut second = Tensor::new(&sim, Kind::Device, 2 * MIB).buffer(&Domains::new()).unwrap();
        second.hold_until(fence);
        drop(second);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(BRIEFLY);
                complete(ticket);
                sim.finish_all();
            });
            assert_eq!(pool.alloc(8 * MIB).map(|buffer| buffer.len()), Ok(8 * MIB));
        });
    });
}

#[test]
fn a_store_does_not_wait_behind_a_rival_to_which_it_can_give_nothing() -> Result<()> {
    let (sim, budget, task) = (Sim::new(), Budget::new(ByteSize(4 * MIB)), Task::new());
    let store = Tensor::new(&sim, Kind::Device, 2 * MIB).blocks(MIB).budget(&budget).build()?;
    let rival = BlockPool::builder(sim.source(Kind::Device)?, 2 * MIB).budget(&budget).build()?;
    let (_held, stream) = (rival.acquire()?, sim.stream()?);
    let _stall = sim.stall(&stream);
    store.acquire()?.fill(1, &stream)?;
    let mut waiting = rival.acquire_async();
    assert!(task.poll(&mut waiting).is_pending());
    assert!(Task::new().poll(&mut store.acquire_async()).is_ready());
    Ok(())
}

#[test]
fn a_store_counts_as_no_help_when_quarantine_is_judged() -> Result<()> {
    let (sim, budget) = (Sim::new(), Budget::new(ByteSize(4 * MIB)));
    let store = Tensor::new(&sim, Kind::Device, 2 * MIB).blocks(MIB).budget(&budget).build()?;
    let rival = BlockPool::builder(sim.source(Kind::Device)?, 2 * MIB).budget(&budget).build()?;
    let _held = store.acquire()?;
    drop(store.acquire()?.lend(Access::LOCAL)?);
    assert_eq!(out_of_memory(rival.acquire_batch(2)).quarantine, None);
    drop(rival.acquire()?.lend(Access::LOCAL)?);
    assert_eq!(out_of_memory(rival.acquire_timeout(BRIEFLY)).quarantine, Some(Quarantine::ForGood));
    Ok(())
}

#[test]
fn absurd_sizes_beside_a_store_are_errors() -> Result<()> {
    let sim = Sim::builder().address_only().capacity(ByteSize(1 << 42)).build()?;
    let tiny_blocks = Tensor::new(&sim, Kind::Device, 1 << 41).blocks(1);
    assert_fails(tiny_blocks.after(Ticket::new().1).build(), "records");

    let mut tensor = vec![0_u8; 16 * MIB];
    // SAFETY: the vector keeps its bytes, which only the pool uses.
    let _store =
        unsafe { BlockPool::adopt(Span::host(&raw mut tensor[..]), tensor, MIB) }.build()?;
    for growth in GROWTHS {
        assert!(on_host(growth).build()?.alloc(usize::MAX - 8 * MIB).is_err());
    }
    Ok(())
}
