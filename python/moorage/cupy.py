"""CuPy's arrays in Moorage's pools."""

import contextlib
import functools
import threading
from typing import Any

import cupy

import moorage

_OUT_OF_MEMORY = 2

_default_pools: dict[tuple[str, int], moorage.Pool] = {}
_making = threading.Lock()


def install(*, device: bool = True, pinned: bool = True) -> None:
    """Makes CuPy allocate its device memory and its pinned memory from the default pools."""
    if device:
        cupy.cuda.set_allocator(lambda nbytes: _allocate(default_pool(), nbytes))
    if pinned:
        cupy.cuda.set_pinned_memory_allocator(
            lambda nbytes: _allocate_pinned(default_pool("pinned"), nbytes)
        )


def default_pool(kind: str = "device") -> moorage.Pool:
    """The pool that `install` gives the current GPU, of "device" or "pinned" memory."""
    key = (kind, cupy.cuda.runtime.getDevice())
    if key not in _default_pools:
        vendor = "hip" if cupy.cuda.runtime.is_hip else "cuda"
        with _making:
            if key not in _default_pools:
                _default_pools[key] = moorage.Pool(f"{vendor}:{key[1]}", kind=kind)  # type: ignore[arg-type]
    return _default_pools[key]


def allocator(pool: moorage.Pool) -> Any:
    """An allocator of `pool`'s memory, for `cupy.cuda.set_allocator` or `using_allocator`.

    An array's memory is reused after the work of the stream that was current when it
    was made. Keep it alive until its work on other streams is over.
    """
    if pool.kind not in ("device", "managed") or ":" not in pool.device:
        raise moorage.InvalidArgument(f"CuPy's arrays need a GPU's memory, and not {pool!r}")
    return functools.partial(_allocate, pool)


def pinned_allocator(pool: moorage.Pool) -> Any:
    """An allocator of `pool`'s memory, for `cupy.cuda.set_pinned_memory_allocator`."""
    if pool.kind != "pinned":
        raise moorage.InvalidArgument(f"a pinned allocator needs pinned memory, and not {pool!r}")
    return functools.partial(_allocate_pinned, pool)


class _DeviceMemory:
    __slots__ = ("buffer", "stream")

    def __init__(self, buffer: moorage.Buffer, stream: moorage.Stream | None) -> None:
        self.buffer, self.stream = buffer, stream

    def __del__(self) -> None:
        # If the stream cannot be asked, as during some captures, the drop waits for the whole GPU.
        with contextlib.suppress(moorage.Error):
            self.buffer.free(self.stream)


class _PinnedMemory:
    __slots__ = ("ptr", "size", "view")

    def __init__(self, buffer: moorage.Buffer) -> None:
        # After a view, the buffer is reused only once the GPU's copies are over.
        self.view, self.ptr, self.size = memoryview(buffer), buffer.address, buffer.nbytes


# A pool reuses memory in a stream's order only if it is given the same wrapper again.
@functools.lru_cache(maxsize=64)
def _wrapped(stream: Any, gpu: int) -> moorage.Stream:
    return moorage.Stream.wrap(stream)


def _allocate(pool: moorage.Pool, nbytes: int) -> Any:
    gpu, current = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    if pool.device.rpartition(":")[2] != str(gpu):
        raise moorage.InvalidArgument(f"GPU {gpu} is current, and the allocator is of {pool!r}")
    # Moorage cannot keep an external stream alive, and any thread may drop an array.
    is_lasting = isinstance(current, cupy.cuda.Stream) and current != cupy.cuda.Stream.ptds
    stream = _wrapped(current, gpu) if is_lasting else None
    try:
        buffer = pool.alloc(nbytes, stream=stream)
    except moorage.OutOfMemory as cause:
        error = cupy.cuda.memory.OutOfMemoryError(nbytes, cause.reserved or 0, cause.limit or 0)
        raise error from cause
    # A view is fenced with the whole GPU.
    owner = _DeviceMemory(buffer, stream) if stream else buffer.__dlpack__(stream=-1)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(buffer.address, nbytes, owner, gpu), 0)


def _allocate_pinned(pool: moorage.Pool, nbytes: int) -> Any:
    try:
        return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(pool.alloc(nbytes)), 0)
    except moorage.OutOfMemory as cause:
        # On this error alone, CuPy copies without pinned memory.
        raise cupy.cuda.runtime.CUDARuntimeError(_OUT_OF_MEMORY) from cause
