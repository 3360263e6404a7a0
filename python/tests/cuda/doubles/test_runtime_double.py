"""The doubles carry PyTorch's own allocator. Run it with scripts/with-runtime-double.

Kernels compute nothing there, so data is checked by copies alone.
"""

import ctypes
import io
import os
import subprocess
import sys

import pytest
import torch
from stalls import driver, libc, stalled

MIB = 1 << 20
DATA = torch.arange(MIB, dtype=torch.int32)


def handle(stream):
    return ctypes.c_void_p(stream.cuda_stream)


def test_data_survives_copies_between_devices_dlpack_and_files():
    tensor = torch.from_dlpack(DATA.cuda().clone()).to("cuda:1")
    file = io.BytesIO()
    torch.save(tensor, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.device == torch.device("cuda:1")
    assert torch.equal(loaded.cpu(), DATA)


def test_a_stalled_stream_holds_back_copies_events_and_reuse():
    side, urgent = torch.cuda.Stream(), torch.cuda.Stream(priority=-1)
    assert (side.priority, urgent.priority) == (0, -1)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    source, target = DATA.cuda(), torch.zeros(MIB, dtype=torch.int32, pin_memory=True)
    address = source.data_ptr()
    start.record(side)
    with stalled(side):
        urgent.wait_stream(side)
        with torch.cuda.stream(urgent):
            target.copy_(source, non_blocking=True)
            end.record()
        source.record_stream(urgent)
        del source
        assert DATA.cuda().data_ptr() != address
        assert not end.query() and not target.any()
    torch.cuda.synchronize()
    assert torch.equal(target, DATA) and start.elapsed_time(end) > 0


def test_the_default_stream_waits_for_blocking_streams_only():
    default, blocking = torch.cuda.default_stream(), ctypes.c_void_p()
    torch.cuda.synchronize()
    assert driver.cuStreamCreate(ctypes.byref(blocking), 0) == 0
    with stalled(torch.cuda.Stream()):
        default.record_event().synchronize()
    with stalled(torch.cuda.ExternalStream(blocking.value)):
        assert not default.record_event().query()


def test_graphs_replay_forked_copies_and_release_their_objects():
    source, side, released = DATA.cuda(), torch.cuda.Stream(), (ctypes.c_uint64 * 4)()
    libc.sem_init(released, 0, 0)
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            middle = source.clone()
        main.wait_stream(side)
        status, graph, kept = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
        out = ctypes.byref
        driver.cuStreamGetCaptureInfo_v2(handle(main), out(status), None, out(graph), None, None)
        assert driver.cuUserObjectCreate(out(kept), released, libc.sem_post, 1, 1) == 0
        assert driver.cuGraphRetainUserObject(graph, kept, 1, 1) == 0
    with torch.cuda.graph(second, pool=first.pool()):
        result = middle.clone()
    for data in DATA, DATA + 1:
        source.copy_(data)
        first.replay()
        second.replay()
        assert torch.equal(result.cpu(), data)
    assert libc.sem_trywait(released) != 0
    first.reset()
    assert libc.sem_trywait(released) == 0


def test_a_mem_pool_takes_memory_from_a_compiled_allocator(tmp_path):
    source = """
        #include <cstddef>
        extern "C" {
        int cudaMalloc(void **, size_t), cudaFree(void *);
        void *last;
        void *take(size_t size, int, void *) { cudaMalloc(&last, size); return last; }
        void give(void *address, size_t, int, void *) { cudaFree(address); }
        }"""
    library = str(tmp_path / "allocator.so")
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "take", "give")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = DATA.cuda()
    assert tensor.data_ptr() == ctypes.c_void_p.in_dll(ctypes.CDLL(library), "last").value
    assert torch.equal(tensor.cpu(), DATA)
    del tensor, pool


def test_memory_is_counted_and_runs_out():
    (free, total), allocated = torch.cuda.mem_get_info(), torch.cuda.memory_allocated()
    assert total == torch.cuda.get_device_properties(0).total_memory
    tensor = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == allocated + tensor.nbytes
    assert torch.cuda.mem_get_info()[0] == free - tensor.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(total, dtype=torch.uint8, device="cuda")


def test_autograd_allocates_gradients():
    weights = torch.randn(1000, device="cuda", requires_grad=True)
    (weights * weights + 1).relu().sum().backward()
    assert weights.grad.is_cuda and weights.grad.shape == weights.shape


def test_forked_workers_feed_pinned_batches():
    rows = DATA.cuda().cpu().view(8, -1)
    loader = torch.utils.data.DataLoader(
        rows, batch_size=2, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert torch.equal(torch.cat([it.cuda(non_blocking=True).cpu() for it in batches]), rows)


def test_a_child_process_copies_through_mapped_and_registered_memory():
    program = """if True:
        import torch
        data = torch.arange(8 << 20, dtype=torch.int32)
        assert torch.equal(data.cuda().clone().cpu(), data)
        assert torch.cuda.memory_snapshot()[0]["is_expandable"]
        assert data.pin_memory().is_pinned()"""
    settings = "expandable_segments:True,pinned_use_cuda_host_register:True"
    environment = os.environ | {"PYTORCH_ALLOC_CONF": settings}
    assert subprocess.call([sys.executable, "-c", program], env=environment) == 0


def test_a_missing_function_reports_itself(capfd):
    assert ctypes.CDLL("libcudart.so.13").cudaDeviceReset() == 801
    assert libc.cudaGetLastError() == 801
    assert "cudaDeviceReset is not implemented" in capfd.readouterr().err
