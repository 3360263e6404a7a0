"""The memory layer for programs that move data between GPUs, CPUs and network cards."""

from moorage._c_api import get_include, get_library
from moorage._native import Pool, __version__

__all__ = ["Pool", "__version__", "get_include", "get_library"]
