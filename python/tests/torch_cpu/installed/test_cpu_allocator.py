import copy
import io
import resource

import pytest
import torch
from support import MIB, run_example, run_threads
from torch.utils.data import DataLoader, TensorDataset

import moorage


def test_training_gives_the_same_losses_bit_for_bit():
    *losses, summary = run_example("torch_training.py")
    assert losses == run_example("torch_training.py", "--without-moorage")
    assert len(set(losses)) == 12 and int(summary.split()[0]) > 1000


def test_every_tensor_is_placed_aligned_and_given_back(pool):
    before = pool.stats().live
    tensors = [torch.empty(size, dtype=torch.uint8) for size in (0, 1, 100, MIB)]
    run_threads(lambda: tensors.append(torch.ones(MIB // 4)))
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    assert pool.stats().live - before == 2 * MIB + 64 + 128
    tensors.clear()
    assert pool.stats().live == before
    moorage.torch.empty_cache()
    assert pool.trim() == 0


def test_a_loop_of_large_tensors_takes_no_page_faults_once_warm():
    def step():
        return (torch.ones(10 * MIB) * 2).sum()

    step(), step()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(10):
        step()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 500


def test_running_out_is_pytorchs_error_and_passes(pool):
    pool.set_limit(pool.stats().reserved + 16 * MIB)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="the pool is at its limit"):
            torch.empty(1 << 30)
        assert torch.ones(MIB).sum() == MIB
    finally:
        pool.set_limit(None)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 50)


def test_forked_workers_read_old_tensors_and_make_large_ones():
    images = torch.randn(96, 3, 224, 224)
    loader = DataLoader(TensorDataset(images), 32, num_workers=2, multiprocessing_context="fork")
    assert torch.equal(torch.cat([batch for (batch,) in loader]), images)


def test_tensors_are_saved_loaded_copied_resized_and_shared(pool):
    tensor, file = torch.randn(MIB), io.BytesIO()
    torch.save(tensor, file)
    before = pool.stats().live
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert pool.stats().live - before == tensor.nbytes
    lazy = tensor._lazy_clone().add_(0)
    grown = copy.deepcopy(loaded).resize_(2 * MIB)
    for same in (lazy, grown[:MIB], loaded.share_memory_()):
        assert torch.equal(same, tensor)


def test_the_profiler_sees_the_memory():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        torch.empty(MIB, dtype=torch.uint8)
    changes = {event.name: event.cpu_memory_usage for event in profile.events()}
    assert (changes["aten::empty"], changes["[memory]"]) == (MIB, -MIB)


def test_a_use_block_comes_before_the_default_pool(pool):
    chosen = moorage.Pool("host")
    with moorage.torch.use(chosen):
        inside = torch.empty(MIB, dtype=torch.uint8)
    outside = inside.clone()
    assert chosen.stats().live == outside.nbytes
