import ctypes
import os
import pickle

import numpy
import pytest
from support import MIB, run_python

import moorage


def test_a_buffer_is_live_until_it_is_dropped():
    pool = moorage.Pool("host", kind="host", limit="64MiB")
    raw = pool.alloc(4096)
    x = numpy.from_dlpack(pool.empty((256, 1024), "float32"))
    assert (pool.device, pool.kind, pool.limit) == ("host", "host", 64 * MIB)
    assert (len(raw), raw.shape, raw.dtype) == (4096, (4096,), "uint8")
    assert (x.shape, x.dtype, pool.stats().live) == ((256, 1024), numpy.float32, MIB + 4096)
    address = raw.address
    del raw, x
    assert pool.stats().live == 0
    assert pool.alloc(4096).address == address


def test_importing_it_imports_no_other_library():
    loaded = run_python("import sys, moorage; moorage.nixl.Domain; print(*sys.modules)").split()
    assert not {"numpy", "torch", "cupy", "asyncio"}.intersection(loaded)


def test_running_out_is_a_memory_error_with_the_figures():
    pool = moorage.Pool("host", limit="8MiB")
    kept = pool.alloc("6MiB")
    with pytest.raises(MemoryError, match="the pool is at its limit") as raised:
        pool.alloc(4 * MIB)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert type(error) is moorage.OutOfMemory
        assert (error.requested, error.live, error.limit) == (4 * MIB, kept.nbytes, 8 * MIB)


def test_limits_move_and_idle_memory_goes_back():
    pool = moorage.Pool("host")
    pool.warm_up("32MiB")
    assert pool.limit is None and pool.stats().reserved >= 32 * MIB
    assert pool.set_limit("16MiB") >= 16 * MIB and pool.stats().reserved <= 16 * MIB
    with pytest.raises(moorage.OutOfMemory):
        pool.alloc("17MiB")
    pool.set_limit(None)
    pool.alloc("17MiB")
    assert pool.trim(keep="4MiB") > 0 and 0 < pool.stats().reserved <= 4 * MIB
    assert pool.trim() > 0 and pool.stats().reserved == 0


def test_pools_of_a_budget_take_each_others_idle_memory():
    budget = moorage.Budget("16MiB")
    first, second = (moorage.Pool("host", budget=budget) for _ in range(2))
    held = first.alloc("12MiB")
    with pytest.raises(moorage.OutOfMemory, match="budget"):
        second.alloc("12MiB")
    del held
    second.alloc("12MiB")
    assert first.stats().reserved <= 4 * MIB and 12 * MIB <= budget.used <= budget.limit
    assert budget.set_limit(0) >= 12 * MIB and budget.used == 0


@pytest.mark.parametrize("device", ["host", "sim"])
def test_zeros_are_zeros_on_bytes_that_were_used(device):
    pool = moorage.Pool(device)
    pool.alloc(4096).fill(7)
    assert pool.zeros(1024, "int32").download() == bytes(4096)
    pool.alloc(4096).fill(7)
    assert pool.alloc(4096, zeroed=True, stream=moorage.Stream(device)).download() == bytes(4096)


def test_a_buffer_outlives_its_pool():
    buffer = moorage.Pool("host").zeros(MIB, "uint8")
    assert buffer.download(offset=MIB - 2) == b"\0\0"
    del buffer
    assert moorage.collect() >= MIB


def test_with_frees_a_buffer_unless_it_has_a_view():
    pool = moorage.Pool("host")
    with pool.alloc(64) as buffer, memoryview(buffer), pytest.raises(moorage.Busy, match="view"):
        buffer.free()
    assert pool.stats().live == 0
    with pytest.raises(moorage.InvalidArgument, match="freed"):
        memoryview(buffer)


def test_a_view_that_an_exception_leaves_behind_does_not_hide_it():
    with pytest.raises(KeyboardInterrupt), moorage.Pool("host").alloc(64) as buffer:
        raise KeyboardInterrupt(memoryview(buffer))


def test_the_c_api_has_the_same_pools():
    pool, library = moorage.Pool("host"), ctypes.CDLL(moorage.get_library())
    address, handle = ctypes.c_void_p(), ctypes.c_void_p(pool.c_handle)
    size = ctypes.c_size_t
    assert (
        library.moorage_pool_malloc(handle, size(MIB), size(), None, 0, ctypes.byref(address)) == 0
    )
    assert pool.stats().live == MIB
    assert {"moorage.h", "moorage.hpp"} <= set(os.listdir(moorage.get_include()))


def test_a_trace_is_one_that_the_command_replays(tmp_path):
    trace = tmp_path / "run.csv"
    moorage.Pool("host", trace=trace).alloc(MIB)
    moorage.collect()
    code = "import sys; from moorage.__main__ import main; sys.exit(main())"
    assert "1.00 MiB" in run_python(code, "replay", str(trace), "--device", "host")


def test_a_forked_child_gets_an_error_from_its_parents_pool():
    code = """
        import os, moorage
        pool = moorage.Pool("host")
        buffer = pool.zeros(64, "uint8")
        if os.fork() == 0:
            try:
                pool.alloc("64MiB")
            except moorage.Forked:
                print(bytes(buffer) == bytes(64), moorage.Pool("host").alloc(64).nbytes)
        else:
            assert os.wait()[1] == 0
    """
    assert run_python(code) == "True 64\n"
