"""PyTorch's tensors in Moorage's pools.

The first call compiles a short C++ shim against the installed PyTorch, and caches it.
"""

from moorage.torch._allocators import default_pool, empty_cache, install, use
from moorage.torch._lending import lend, lend_async

__all__ = ["default_pool", "empty_cache", "install", "lend", "lend_async", "use"]
