"""CuPy does not run on the doubles, so these need a GPU."""

from types import SimpleNamespace

import cupy
import cupyx
import numpy
import pytest
from stalls import stalled
from support import MIB

import moorage


@pytest.fixture(autouse=True)
def pool():
    moorage.cupy.install()
    return moorage.cupy.default_pool()


def stall(stream):
    methods = {"query": lambda: stream.done, "synchronize": stream.synchronize}
    return stalled(SimpleNamespace(cuda_stream=stream.ptr, **methods))


def test_arrays_and_pinned_arrays_come_from_the_default_pools(pool):
    pinned, before = moorage.cupy.default_pool("pinned"), pool.stats().live
    staging = cupyx.empty_pinned(MIB, "float32")
    staging[:] = 2
    array = cupy.asarray(staging) * 3
    assert pinned.stats().live >= staging.nbytes and pool.stats().live - before == array.nbytes
    assert float(array.sum()) == 6 * MIB and cupy.empty(0).size == 0
    del array
    assert pool.stats().live == before


def test_an_array_dropped_during_stalled_work_goes_only_to_its_own_stream(pool):
    pool.warm_up("64MiB")
    side, target = cupy.cuda.Stream(non_blocking=True), cupy.zeros(MIB, "int32")
    with side:
        source = cupy.arange(MIB, dtype="int32")
    address = source.data.ptr
    cupy.cuda.Device().synchronize()
    with stall(side):
        target.data.copy_from_device_async(source.data, source.nbytes, side)
        del source
        others = [cupy.empty(MIB, "int32") for _ in range(8)]
        assert address not in [other.data.ptr for other in others]
    assert numpy.array_equal(target.get(), numpy.arange(MIB))


def test_a_pool_of_your_own_runs_out_with_cupys_error_and_sleeps():
    pool = moorage.Pool("cuda:0", limit="8MiB", suspendable=True)
    with cupy.cuda.using_allocator(moorage.cupy.allocator(pool)), cupy.cuda.Stream.ptds:
        array = cupy.arange(MIB, dtype="int32")
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(2 * MIB, "int32")
    pool.suspend()
    pool.resume()
    assert numpy.array_equal(array.get(), numpy.arange(MIB))


@pytest.mark.parametrize("view", [cupy.from_dlpack, cupy.asarray])
def test_cupy_views_a_buffer_after_the_work_on_its_stream(pool, view):
    buffer, side = pool.empty((4, 256), cupy.uint8), cupy.cuda.Stream(non_blocking=True)
    buffer.fill(2, side)
    array = view(buffer)
    array += 1
    assert array.data.ptr == buffer.address and buffer.download() == b"\3" * 1024


def test_a_graph_keeps_its_arrays():
    source, side = cupy.arange(MIB, dtype="int32"), cupy.cuda.Stream(non_blocking=True)
    (source + 1).get()
    with side:
        side.begin_capture()
        output = source + 1 + 1 + 1
        graph = side.end_capture()
    bystanders = [cupy.zeros(MIB, "int32") for _ in range(8)]
    graph.launch()
    assert numpy.array_equal(output.get(), numpy.arange(MIB) + 3)
    assert not any(bystander.any() for bystander in bystanders)
