import hashlib
import io

import numpy
import pytest
from support import run_threads

import moorage

NUMPY_TYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]


class Unversioned:
    """What a consumer from before DLPack 1.0 makes of a buffer."""

    def __init__(self, buffer):
        self.buffer, self.__dlpack_device__ = buffer, buffer.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.buffer.__dlpack__(stream=stream)


VIEWS = [numpy.asarray, numpy.from_dlpack, lambda buffer: numpy.from_dlpack(Unversioned(buffer))]


@pytest.fixture
def pool():
    return moorage.Pool("host")


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", NUMPY_TYPES)
def test_a_view_has_the_buffers_bytes_shape_and_type(pool, view, dtype):
    expected = numpy.arange(24).reshape(2, 3, 4).astype(dtype)
    for name in (dtype, numpy.dtype(dtype), numpy.dtype(dtype).type):
        buffer = pool.empty([2, 3, 4], name)
        buffer.upload(expected)
        array = view(buffer)
        assert (array.ctypes.data, array.dtype) == (buffer.address, expected.dtype)
        assert array.strides == expected.strides and numpy.array_equal(array, expected)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 32])
def test_odd_shapes_have_views(pool, view, shape):
    assert view(pool.empty(shape, "float32")).shape == shape


@pytest.mark.parametrize("view", [*VIEWS, memoryview, moorage.Buffer.__dlpack__])
def test_a_buffer_lives_until_its_last_view_goes_on_any_thread(pool, view):
    buffer = pool.alloc(4096)
    views = [view(buffer), view(buffer)]
    del buffer, views[0]
    assert pool.stats().live == 4096
    run_threads(views.clear)
    assert pool.stats().live == 0


def test_the_standard_library_reads_and_writes_any_buffer(pool):
    for dtype in ("float32", "bfloat16"):
        buffer = pool.empty((2, 4), dtype)
        data = bytes(range(buffer.nbytes))
        assert io.BytesIO(data).readinto(buffer) == buffer.nbytes
        assert hashlib.sha1(buffer).digest() == hashlib.sha1(data).digest()
        assert bytes(buffer) == data


def test_a_frozen_buffer_is_shared_and_never_written(pool):
    buffer = pool.zeros(16, "uint8")
    with memoryview(buffer), pytest.raises(moorage.Busy):
        buffer.freeze()
    assert buffer.freeze().is_frozen
    assert memoryview(buffer).readonly and not numpy.from_dlpack(buffer).flags.writeable
    stream = moorage.Stream("host")
    for write in (buffer.fill, lambda _: buffer.use_on(stream), lambda _: buffer.lend("write")):
        with pytest.raises(moorage.InvalidArgument, match="frozen"):
            write(1)
    with pytest.raises(TypeError):
        io.BytesIO(b"x").readinto(buffer)
    with pytest.raises(BufferError, match="DLPack 1.0"):
        buffer.__dlpack__()
    buffer.thaw()
    memoryview(buffer)[0] = 9
    assert buffer.download(nbytes=2) == b"\x09\0"


def test_a_view_waits_for_the_streams_work():
    buffer, stream = moorage.Pool("sim", kind="pinned").alloc(4096), moorage.Stream("sim")
    for byte, view in enumerate(VIEWS):
        buffer.fill(byte, stream)
        assert set(view(buffer)) == {byte}


def test_what_has_no_such_view_says_so(pool):
    on_device, on_host = moorage.Pool("sim").alloc(64), pool.alloc(64)
    for refused in (
        lambda: memoryview(on_device),
        lambda: numpy.asarray(on_device),
        on_device.__dlpack__,
        lambda: on_host.__dlpack__(copy=True),
        lambda: on_host.__dlpack__(dl_device=(2, 0)),
    ):
        with pytest.raises(moorage.NotViewable):
            refused()
    assert not hasattr(on_host, "__cuda_array_interface__")
    on_host.free()
