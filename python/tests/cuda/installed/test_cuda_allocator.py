import io

import pytest
import torch
from stalls import driver, needs_gpu, stalled
from support import MIB, Card, run_example
from torch.utils.data import DataLoader, TensorDataset

import moorage

DATA = torch.arange(MIB, dtype=torch.int32)


def empty(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def overlaps(address, tensor):
    return abs(address - tensor.data_ptr()) < tensor.nbytes


def test_a_tensor_dropped_during_a_stalled_copy_goes_only_to_its_own_stream():
    pool = moorage.Pool("cuda:0", limit=DATA.nbytes, patience=0)
    side, target = torch.cuda.Stream(), torch.zeros_like(DATA).pin_memory()
    with moorage.torch.use(pool):
        with torch.cuda.stream(side):
            source = DATA.cuda()
        address = source.data_ptr()
        with stalled(side):
            with torch.cuda.stream(side):
                target.copy_(source, non_blocking=True)
            del source
            with pytest.raises(torch.OutOfMemoryError, match="pending 4.00 MiB"):
                empty(4)
            with torch.cuda.stream(side):
                assert empty(4).data_ptr() == address
    assert torch.equal(target, DATA)


def test_record_stream_holds_a_tensor_and_holds_up_no_stream(pool):
    pool.warm_up("64MiB")
    side, target = torch.cuda.Stream(), torch.zeros_like(DATA).pin_memory()
    source, zeros = DATA.cuda(), torch.zeros_like(DATA).pin_memory()
    address = source.data_ptr()
    with stalled(side):
        source[8:].record_stream(side)
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        del source
        others = [zeros.cuda(non_blocking=True) for _ in range(8)]
        torch.cuda.current_stream().synchronize()
        assert not any(overlaps(address, other) for other in others)
    assert torch.equal(target, DATA)
    del others
    torch.cuda.empty_cache()
    assert pool.stats().pending == 0


def test_a_pinned_tensor_dropped_during_a_stalled_copy_is_not_reused():
    pinned = moorage.torch.default_pool("pinned")
    pinned.warm_up("64MiB")
    side, source, target = torch.cuda.Stream(), DATA.pin_memory(), torch.empty_like(DATA).cuda()
    assert source.is_pinned() and pinned.stats().live >= source.nbytes
    with stalled(side):
        with torch.cuda.stream(side):
            target[8:].copy_(source[8:], non_blocking=True)
        del source
        assert pinned.stats().pending == DATA.nbytes
        others = [torch.zeros_like(DATA).pin_memory() for _ in range(8)]
    assert torch.equal(target.cpu()[8:], DATA[8:]) and not others[0].any()


def test_pinned_tensors_take_little_more_than_their_bytes():
    tensors = [torch.empty(size * MIB + 1, dtype=torch.uint8, pin_memory=True) for size in (33, 65)]
    reserved = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    assert reserved == moorage.torch.default_pool("pinned").stats().reserved
    assert 1 <= reserved / sum(tensor.nbytes for tensor in tensors) < 1.07


def test_the_figures_count_as_pytorchs_do(pool):
    torch.cuda.reset_peak_memory_stats()
    before, total = (
        torch.cuda.memory_allocated(),
        torch.cuda.memory_stats()["allocation.all.allocated"],
    )
    small, large = torch.empty(1, device="cuda"), empty(64)
    assert torch.cuda.memory_allocated() - before == 64 * MIB + 512
    assert torch.accelerator.memory_allocated() == torch.cuda.memory_allocated()
    assert torch.cuda.memory_reserved() == pool.stats().reserved >= 64 * MIB
    del small, large
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.all.current"] == before
    assert stats["allocated_bytes.all.peak"] - before == 64 * MIB + 512
    assert stats["allocation.all.allocated"] - total == 2
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 32 * MIB < torch.cuda.max_memory_reserved()
    assert torch.cuda.get_allocator_backend() == "moorage"
    assert "Allocated memory" in torch.cuda.memory_summary()


def test_the_memory_fraction_and_the_gpus_size_give_pytorchs_error():
    total, refusals = torch.cuda.mem_get_info()[1], torch.cuda.memory_stats()["num_ooms"]
    fraction = (torch.cuda.memory_reserved() + 256 * MIB) / total
    torch.cuda.set_per_process_memory_fraction(fraction)
    try:
        assert torch.cuda.get_per_process_memory_fraction() == fraction
        held = empty(200)
        with pytest.raises(
            torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 200"
        ):
            empty(200)
        del held
        empty(200)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    empty(400)
    with pytest.raises(torch.OutOfMemoryError):
        empty(total // MIB + 1)
    assert torch.cuda.memory_stats()["num_ooms"] == refusals + 2


@pytest.mark.skipif(not hasattr(driver, "moorage_double_calls"), reason="needs the driver's double")
def test_a_warm_tensor_on_the_default_stream_costs_the_driver_no_event_and_no_question():
    def calls():
        return [driver.moorage_double_calls(part) for part in (b"Capture", b"Event", b"cuMem")]

    empty(1), empty(8)
    before = calls()
    for _ in range(100):
        empty(1), empty(8)
    assert calls() == before


def test_tensors_sleep_and_wake_at_their_addresses():
    sleeper = moorage.Pool("cuda:0", domains=[Card()], suspendable=True)
    with moorage.torch.use(sleeper):
        weights, dropped = DATA.cuda(), empty(64)
    assert sleeper.stats().live == weights.nbytes + dropped.nbytes
    free = torch.cuda.mem_get_info()[0]
    sleeper.suspend()
    assert sleeper.stats().reserved == 0 and torch.cuda.mem_get_info()[0] >= free + 60 * MIB
    del dropped
    sleeper.resume()
    assert torch.equal(weights.cpu(), DATA) and sleeper.stats().live == weights.nbytes


def test_a_loan_follows_the_stream_and_outlasts_its_tensor():
    lender = moorage.Pool("cuda:0", domains=[Card()])
    side, source = torch.cuda.Stream(), DATA.pin_memory()
    with moorage.torch.use(lender), torch.cuda.stream(side):
        tensor = torch.empty_like(DATA, device="cuda")
        address = tensor.data_ptr()
        tensor.copy_(source, non_blocking=True)
        with moorage.torch.lend(tensor):
            assert side.query()
            del tensor
            assert not overlaps(address, torch.empty_like(DATA, device="cuda"))
    side.synchronize()
    torch.cuda.empty_cache()
    assert lender.stats().live == 0


def test_a_tensor_outlives_its_external_stream(pool):
    ours = moorage.Stream("cuda:0")
    with torch.cuda.stream(torch.cuda.ExternalStream(ours.raw)):
        tensor = DATA.cuda()
    live = pool.stats().live
    del ours
    del tensor
    torch.cuda.empty_cache()
    assert (pool.stats().live, pool.stats().pending) == (live - DATA.nbytes, 0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_are_copied_between_gpus():
    other = DATA.cuda().to("cuda:1")
    assert moorage.torch.default_pool("cuda:1").stats().live == DATA.nbytes
    assert torch.equal(other.cuda(0).cpu(), DATA)


def test_loaders_files_and_the_profiler_work():
    images, file = torch.randn(64, 3, 224, 224), io.BytesIO()
    loader = DataLoader(TensorDataset(images), 32, num_workers=2, pin_memory=True)
    torch.save([batch.cuda(non_blocking=True) for (batch,) in loader], file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded[0].is_cuda and torch.equal(torch.cat([it.cpu() for it in loaded]), images)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        empty(1)
    assert any(record.nbytes() == MIB for record in profile.kineto_results.events())


def test_what_is_not_supported_raises():
    tensor = empty(1)
    for unsupported in (
        torch.cuda.memory_snapshot,
        torch.cuda.memory._record_memory_history,
        lambda: torch._C._cuda_attach_out_of_memory_observer(print),
        lambda: torch._C._cuda_getCheckpointState(0, (0, 1)),
        tensor.untyped_storage()._share_cuda_,
        lambda: torch.cuda.MemPool(moorage.torch._mem_pools._allocator()),
    ):
        with pytest.raises(RuntimeError, match="support|cannot have an allocator"):
            unsupported()


@needs_gpu
def test_training_on_the_gpu_gives_the_same_losses_bit_for_bit(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    *losses, summary = run_example("torch_training.py", "--device", "cuda")
    assert losses == run_example("torch_training.py", "--device", "cuda", "--without-moorage")
    assert len(set(losses)) == 12 and int(summary.split()[0]) > 100
