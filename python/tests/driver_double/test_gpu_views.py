"""A GPU's views, with no framework. Run it with `scripts/with-double cuda`."""

import asyncio
import ctypes
from types import SimpleNamespace

import numpy
import pytest
from stalls import driver, stalled
from support import MIB

import moorage


@pytest.fixture
def pool():
    return moorage.Pool("cuda:0")


def stall(stream):
    def query():
        return driver.cuStreamQuery(ctypes.c_void_p(stream.raw)) == 0

    return stalled(
        SimpleNamespace(cuda_stream=stream.raw, query=query, synchronize=stream.synchronize)
    )


def test_dlpack_orders_the_consumers_stream_unless_it_declines(pool):
    producer, consumer, other = (moorage.Stream("cuda:0") for _ in range(3))
    buffer = pool.alloc(MIB)
    with stall(producer):
        buffer.fill(1, producer)
        buffer.__dlpack__(stream=consumer.raw, max_version=(1, 0))
        buffer.__dlpack__(stream=-1)
        ordered = consumer.fence()
        other.synchronize()
        with pytest.raises(moorage.Timeout):
            ordered.wait(timeout=0.1)
    asyncio.run(asyncio.wait_for(ordered, 20))


def test_memory_that_had_a_view_is_reused_only_after_all_streams(pool):
    unrelated, plain, viewed = moorage.Stream("cuda:0"), pool.alloc(MIB), pool.alloc(2 * MIB)
    capsule = viewed.__dlpack__()
    with stall(unrelated):
        del plain, viewed
        assert pool.stats().live == 2 * MIB
        del capsule
        assert (pool.stats().live, pool.stats().pending) == (0, 2 * MIB)


def test_an_object_with_the_stream_protocol_is_a_stream(pool):
    ours, buffer = moorage.Stream("cuda:0"), pool.alloc(64)
    theirs = SimpleNamespace(__cuda_stream__=ours.__cuda_stream__)
    with stall(ours):
        buffer.fill(2, theirs)
        assert not buffer.fence().done()
    assert buffer.download() == b"\2" * 64


@pytest.mark.parametrize(
    ("kind", "device", "is_for_cpu"),
    [("device", 2, False), ("managed", 2, True), ("pinned", 1, True)],
)
def test_each_kind_has_its_views(kind, device, is_for_cpu):
    buffer = moorage.Pool("cuda:1", kind=kind).zeros((2, 3), "float16")
    assert buffer.__dlpack_device__() == (device, device - 1)
    if is_for_cpu:
        assert numpy.from_dlpack(buffer, device="cpu").tolist() == [[0] * 3] * 2
    else:
        with pytest.raises(moorage.NotViewable):
            memoryview(buffer)
    expected = {"shape": (2, 3), "typestr": "<f2", "data": (buffer.address, False), "version": 3}
    expected |= {"strides": None, "stream": None}
    assert getattr(buffer, "__cuda_array_interface__", None) == (expected if device == 2 else None)


def test_a_gpus_view_does_not_keep_its_pool_awake():
    pool = moorage.Pool("cuda:0", suspendable=True)
    buffer = pool.alloc(MIB)
    buffer.fill(3)
    capsule = buffer.__dlpack__()
    pool.suspend()
    for view in (buffer.__dlpack__, lambda: buffer.__cuda_array_interface__):
        with pytest.raises(moorage.Suspended):
            view()
    pool.resume()
    assert capsule and buffer.download() == b"\3" * MIB
