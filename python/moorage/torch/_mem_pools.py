"""`use` of a GPU's pool beside PyTorch's own CUDA allocator, by way of a `MemPool`.

PyTorch then takes whole segments from the pool, places the tensors in them, and keeps the idle ones.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import moorage
from moorage import _frameworks
from moorage.torch import _shim


@dataclass
class _Route:
    pool: weakref.ref[moorage.Pool]
    mem_pool: Any
    is_in_use: bool = False
    """PyTorch lets only one block at a time have a MemPool."""


# PyTorch may abort if a MemPool is destroyed during a capture or inside another's block. So they
# are kept here, and never left to the garbage collector.
_routes: list[_Route] = []
_lock = threading.RLock()


@functools.cache
def _allocator() -> Any:
    shim = _shim.for_cuda()
    return torch._C._cuda_customAllocator(
        _shim.address_of(shim.moorage_shim_allocate_segment),
        _shim.address_of(shim.moorage_shim_free_segment),
    )


def release(*, everything: bool = False) -> None:
    """Destroys the MemPools of the pools that are gone, or all, unless that is unsafe now."""
    with _lock:
        if not any(route.is_in_use for route in _routes) and not _frameworks.is_capturing():
            _routes[:] = [route for route in _routes if route.pool() and not everything]


@contextlib.contextmanager
def routed_to(pool: moorage.Pool) -> Iterator[None]:
    allocator = _allocator()
    torch.cuda.init()
    # The MemPool would come before the graph's own, and give its temporaries to other tensors.
    if torch.cuda.is_current_stream_capturing():
        raise moorage.Unsupported("use() inside a graph capture needs install(cuda=True)")
    with _lock:
        release()
        route = next((it for it in _routes if it.pool() is pool and not it.is_in_use), None)
        if not route:
            with torch.cuda.device(pool.device):
                route = _Route(weakref.ref(pool), torch.cuda.MemPool(allocator))
            _routes.append(route)
        route.is_in_use = True
    try:
        with torch.cuda.use_mem_pool(route.mem_pool, pool.device):
            yield
    finally:
        route.is_in_use = False
