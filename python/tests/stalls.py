"""Holding up a CUDA stream, on a GPU or on the doubles."""

import contextlib
import ctypes
import os

import pytest

driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
needs_gpu = pytest.mark.skipif("MOORAGE_DOUBLE" in os.environ, reason="needs a real GPU")

SIGEV_THREAD, LONGEST_STALL = 2, 20


@contextlib.contextmanager
def stalled(stream):
    """Fails if the block waits for the stream, rather than hang."""
    gate, timer = (ctypes.c_uint64 * 4)(), ctypes.c_void_p()
    libc.sem_init(gate, 0, 0)
    # A timer of the C library opens the gate even if the blocked call has the GIL.
    post = ctypes.cast(libc.sem_post, ctypes.c_void_p).value
    notice = (ctypes.c_uint64 * 8)(ctypes.addressof(gate), SIGEV_THREAD << 32, post)
    assert libc.timer_create(1, notice, ctypes.byref(timer)) == 0
    libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, LONGEST_STALL, 0), None)
    assert driver.cuLaunchHostFunc(ctypes.c_void_p(stream.cuda_stream), libc.sem_wait, gate) == 0
    try:
        yield
        assert not stream.query(), "the block waited for the stalled stream"
    finally:
        libc.timer_delete(timer)
        libc.sem_post(gate)
        stream.synchronize()
