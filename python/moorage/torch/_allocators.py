"""Which pool PyTorch's tensors come from."""

import contextlib
import ctypes
from collections.abc import Iterator

import torch

import moorage
from moorage.torch import _mem_pools, _shim, _storages

installed: set[str] = set()
"""Of "cpu", "pinned" and "cuda"."""


def _hook_cpu(*, places_all: bool) -> None:
    _shim.call(_shim.for_cpu().moorage_shim_hook_cpu, places_all)
    _storages.route_to_cpu_allocator()


def install(
    *, cpu: bool | None = None, pinned: bool | None = None, cuda: bool | None = None
) -> None:
    """Replaces PyTorch's allocators for good, so that Moorage places every tensor from now on.

    It replaces those that you set to True. If there are none, it replaces all that this machine
    has, but for those that you set to False. For CUDA, call it before the first use of a GPU.
    """
    asked = {"cpu": cpu, "pinned": pinned, "cuda": cuda}
    wanted = {name for name, choice in asked.items() if choice}
    if not wanted:
        wanted = {name for name, choice in asked.items() if choice is None}
        if wanted - {"cpu"} and not (_shim.has_cuda() and torch.cuda.is_available()):
            wanted &= {"cpu"}
    wanted -= installed
    # All that is likely to fail comes before the first change.
    if "cuda" in wanted and torch.cuda.is_initialized():
        raise moorage.Busy(
            "PyTorch has started CUDA, and keeps its allocator: call install() before the first "
            "use of a GPU, or with cuda=False"
        )
    if wanted - {"cpu"}:
        _shim.for_cuda()
    if "cuda" in wanted:
        _shim.call(_shim.for_cuda().moorage_shim_install_cuda)
        installed.add("cuda")
    if "pinned" in wanted:
        _shim.call(_shim.for_cuda().moorage_shim_hook_pinned, True)
        installed.add("pinned")
    if "cpu" in wanted:
        _hook_cpu(places_all=True)
        installed.add("cpu")


@contextlib.contextmanager
def use(pool: moorage.Pool) -> Iterator[moorage.Pool]:
    """Puts the tensors that this thread makes inside into `pool`, if they are of its device.

    A pool of host memory takes CPU tensors, and one of pinned memory takes pinned ones too. They
    can then be lent, and do not keep the pool from sleeping. Touching one while it sleeps is
    invalid, and may crash the process. That goes for what PyTorch itself keeps from inside, such
    as the workspace of a stream's first matrix product.

    Tensors that exist stay where they are, even after `.to("cpu")`: use `copy.deepcopy` or `clone`.
    """
    if not isinstance(pool, moorage.Pool):
        raise TypeError(f"use() takes a moorage.Pool, not {type(pool).__name__}")
    is_of_cuda, is_for_cpu = pool._is_of_cuda, pool.kind in ("host", "pinned")
    if not (is_of_cuda or pool.device == "host"):
        raise moorage.Unsupported(f"moorage.torch has no tensors of {pool.device}")
    if pool.is_suspended:
        raise moorage.Suspended("the pool is suspended; `resume` wakes it")
    shim = _shim.for_cpu()
    if is_for_cpu:
        _hook_cpu(places_all=False)
    if is_for_cpu and is_of_cuda:
        _shim.call(_shim.for_cuda().moorage_shim_hook_pinned, False)
    with contextlib.ExitStack() as stack:
        choice = shim.moorage_shim_begin_use(ctypes.c_void_p(pool.c_handle))
        stack.callback(shim.moorage_shim_end_use, ctypes.c_void_p(choice))
        if not is_for_cpu and "cuda" not in installed:
            stack.enter_context(_mem_pools.routed_to(pool))
        yield pool


def default_pool(place: str | torch.device) -> moorage.Pool:
    """The pool that `install` gave "cpu", "pinned" or a GPU, for its figures and its limit."""
    name = "pinned" if place == "pinned" else torch.device(place).type
    if name not in installed:
        raise moorage.InvalidArgument(f"install() has not replaced the {name} allocator")
    pool = ctypes.c_void_p()
    if name == "cpu":
        _shim.call(_shim.for_cpu().moorage_shim_default_cpu_pool, ctypes.byref(pool))
    elif name == "pinned":
        _shim.call(_shim.for_cuda().moorage_shim_default_pinned_pool, ctypes.byref(pool))
    else:
        index = torch.device(place).index
        index = torch.cuda.current_device() if index is None else index
        _shim.call(_shim.for_cuda().moorage_shim_default_cuda_pool, index, ctypes.byref(pool))
    return moorage.Pool._of_shim(pool.value or 0)


def empty_cache() -> None:
    """As `torch.cuda.empty_cache`, and for the CPU and pinned allocators too.

    It also gives back to their pools the idle segments that PyTorch's own allocator has kept from
    `use` blocks.
    """
    _mem_pools.release(everything=True)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
    if "cpu" in installed:
        default_pool("cpu").trim()
